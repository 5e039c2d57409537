"""Adam for embedding tables, which touches only the rows that a gradient lists."""

from collections.abc import Mapping
from typing import ClassVar, Literal, Unpack

import jax

from functional_optim.base.types import Hyperparameter, Slots
from functional_optim.engine.constructor import Common, build, constructor
from functional_optim.engine.optimizer import Optimizer
from functional_optim.engine.options import Domain, Options, Range
from functional_optim.rules.adam import Adam, adam_coefficients
from functional_optim.rules.arithmetic import Number

_POSITIVE = Range(lambda x: x > 0, "a positive number")


class SparseAdam(Adam):
    """Adam on the listed rows. The table has one step count, and eps is added before the bias correction.

    See https://docs.pytorch.org/docs/stable/generated/torch.optim.SparseAdam.html.
    """

    kernel = "adam"
    takes_dense = False
    domains: ClassVar[Mapping[str, Domain]] = {**Adam.domains, "lr": _POSITIVE, "eps": _POSITIVE}

    def init(self, param: jax.Array, options: Options) -> Slots:
        if param.ndim == 0:
            raise ValueError("it is a scalar; expected a table with rows.")
        return super().init(param, options)

    def coefficients(self, options: Options, step: jax.Array, scalars: Slots) -> dict[str, Number]:
        c = adam_coefficients({**options, "weight_decay": 0.0}, step, decoupled=False)
        # With the correction in the step size, Adam's update adds eps to the uncorrected root.
        return {**c, "step_size": c["step_size"] / c["root_correction"], "root_correction": 1.0}

    def sparse(self, options: Options) -> Literal["rows", "dense"]:
        return "rows"

    def needs_params(self, options: Options) -> bool:
        return False


@constructor
def sparse_adam(
    lr: Hyperparameter = 1e-3,
    betas: tuple[Hyperparameter, Hyperparameter] = (0.9, 0.999),
    eps: Hyperparameter = 1e-8,
    maximize: bool = False,
    **common: Unpack[Common],
) -> Optimizer:
    """`torch.optim.SparseAdam`. Its gradients must be `fo.Rows`, as `fo.grad(loss, sparse=...)` gives them.

    A row that is not listed keeps its value and its moments. `Optimizer` describes the arguments that all
    constructors share.

    Args:
        lr: The learning rate.
        betas: The decay rates of the first and second moments.
        eps: Added to the root of the uncorrected second moment.
        maximize: Ascends instead of descending.

    Examples:
        >>> opt, table = fo.sparse_adam(lr=0.5), jnp.ones((3, 1))
        >>> table, state = opt.step(table, fo.Rows([2], jnp.ones((1, 1))), opt.init(table))
        >>> table.round(4).tolist()
        [[1.0], [1.0], [0.5]]
    """
    return build(SparseAdam(), common, lr=lr, betas=betas, eps=eps, maximize=maximize)
