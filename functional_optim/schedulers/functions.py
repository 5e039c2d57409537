"""The schedulers that take a function."""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeAlias

from functional_optim.engine.options import Domain
from functional_optim.engine.user_functions import call
from functional_optim.schedulers.arguments import ForEachGroup, function
from functional_optim.schedulers.arithmetic import compounded
from functional_optim.schedulers.curve import Curve, Values

Functions: TypeAlias = Callable[[Any], Any] | Sequence[Callable[[Any], Any]]


@dataclasses.dataclass(frozen=True, eq=False)
class LambdaLR(Curve):
    """Uses `lr_lambda(index)` times the rate.

    A function that JAX cannot trace, such as one with `if` or `math.cos`, is called on the host at each step.
    """

    lr_lambda: Functions
    last_epoch: int = -1

    domains: ClassVar[Mapping[str, Domain]] = {"lr_lambda": ForEachGroup(function)}

    def multiplier(self, epoch: Any) -> Any:
        return call(self.lr_lambda, epoch, "lr_lambda").value


@dataclasses.dataclass(frozen=True, eq=False)
class MultiplicativeLR(Curve):
    """Multiplies the rate by `lr_lambda(index)` at every step. The function is treated as in `LambdaLR`."""

    lr_lambda: Functions
    last_epoch: int = -1

    domains: ClassVar[Mapping[str, Domain]] = {"lr_lambda": ForEachGroup(function)}

    @property
    def closed(self) -> bool:
        return False

    def follow(self, values: Values, epoch: Any) -> Values:
        return {**values, "lr": compounded(values["lr"], call(self.lr_lambda, epoch, "lr_lambda"), epoch)}

    def begin(self, values: Values) -> Values:
        return values

    def restart(self, values: Values) -> Values:
        return self.follow(values, 0)
