"""Seeing each operation of a function while it runs.

The function gets no tracers of ours, so its values are as concrete as they would be without us.
"""

import contextlib
import functools
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple, Protocol

import jax
from jax.extend import core

from functional_optim.jax_compat.control_flow import Control


class Operation(NamedTuple):
    """A primitive that is being applied. It has those fields of an equation that say what it does."""

    primitive: Any
    params: dict[str, Any]
    invars: Sequence["Operand"]


class Operand(NamedTuple):
    """The type of an operation's operand, and its value if that is a NumPy or Python scalar."""

    aval: Any
    val: Any = None


def _operand(value: Any) -> Operand:
    aval = jax.typeof(value)
    is_literal = not isinstance(value, jax.Array) and getattr(aval, "shape", None) == ()
    return Operand(aval, value if is_literal and isinstance(aval, jax.core.ShapedArray) else None)


class Observer(Protocol):
    """Runs a function's operations in JAX's place. What it does itself is not intercepted."""

    def operation(self, operation: Operation, operands: Sequence[Any], run: Callable[..., Any]) -> list[Any]:
        """Returns the results, which `run(operands)` would give."""

    def alias(self, values: Sequence[Any], copies: Sequence[Any]) -> None:
        """Is called when JAX replaces `values` with `copies`, which are new objects with the same values."""

    def shard_map(self, control: Control, body: Callable[..., Any], operands: Sequence[Any]) -> list[Any]:
        """Returns the results of a `shard_map`, whose `body` is intercepted as well."""


@contextlib.contextmanager
def intercepted(observer: Observer) -> Iterator[None]:
    """Hands the operations in its body to `observer`."""
    with core.take_current_trace() as parent, core.set_current_trace(_trace_type()(parent, observer)):
        yield


def differentiation() -> Any:
    """A token that identifies the running differentiation. Call this in the function given to `jax.vjp`."""
    with core.take_current_trace() as trace:
        return trace.tag


def has_tangent(value: Any, differentiation: Any) -> bool:
    """Whether a value carries a tangent of this differentiation."""
    return isinstance(value, jax.core.Tracer) and getattr(value._trace, "tag", None) is differentiation


def without_tangent(value: Any) -> Any:
    """Removes the tangent that `has_tangent` found. Unlike `stop_gradient`, it keeps an outer `grad`'s."""
    return value.primal


@functools.cache
def _trace_type() -> type:
    class Intercepting(jax.core.Trace):
        def __init__(self, parent: Any, observer: Observer) -> None:
            super().__init__()
            self.parent_trace, self.observer, self.requires_low = parent, observer, parent.requires_low

        def __getattr__(self, name: str) -> Any:
            return getattr(self.parent_trace, name)

        def stage_value(self, value: Any) -> Any:
            staged = self.parent_trace.stage_value(value)
            self.observer.alias([value], [staged])
            return staged

        def process_primitive(self, primitive: Any, operands: Any, params: Any, /) -> Any:
            def run(operands: Sequence[Any]) -> list[Any]:
                results = primitive.bind(*operands, **params)
                return list(results) if primitive.multiple_results else [results]

            with core.set_current_trace(self.parent_trace):
                invars = list(map(_operand, operands))
                results = self.observer.operation(Operation(primitive, params, invars), operands, run)
            return results if primitive.multiple_results else results[0]

        def process_custom_jvp_call(self, primitive: Any, /, *arguments: Any, **params: Any) -> Any:
            return self.process_primitive(primitive, arguments[-1], {**params, "subfuns": arguments[:-1]})

        process_custom_vjp_call = process_custom_jvp_call

        def process_call(self, primitive: Any, function: Any, operands: Any, params: Any, /) -> Any:
            with core.set_current_trace(self):
                return function.call_wrapped(*operands)

        def process_shard_map(self, primitive: Any, function: Any, operands: Any, /, **params: Any) -> Any:
            out_specs: list[Any] = []  # JAX reads these after it has run the body
            trees = []

            def body(*blocks: Any) -> list[Any]:
                with intercepted(self.observer):
                    tree, specs = function(*blocks).unpack_aux()
                out_specs.extend(specs)
                trees.append(tree.map(lambda _: None))
                return list(tree)

            control = Control("call", primitive.name, (*params.items(), ("out_specs", out_specs)))
            with core.set_current_trace(self.parent_trace):
                results = self.observer.shard_map(control, body, operands)
            return trees[0].update(results)

    return Intercepting
