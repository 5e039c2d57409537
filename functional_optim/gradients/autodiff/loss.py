"""A loss function: checking its arguments and result, and running its forward pass under the tape."""

import functools
import numbers
from collections.abc import Callable, Collection, Sequence
from typing import Any, Protocol, TypeAlias

import jax
import jax.numpy as jnp

from functional_optim.base.dtypes import is_numeric
from functional_optim.base.messages import describe
from functional_optim.base.paths import Flat, flatten
from functional_optim.base.patterns import check_pattern, first_matches
from functional_optim.base.types import Pattern, PyTree
from functional_optim.gradients.autodiff.backward import Backward
from functional_optim.gradients.autodiff.nnx_modules import lifted, position_and_filter
from functional_optim.gradients.autodiff.parts.tables import Table
from functional_optim.gradients.autodiff.presence.tape import Tape
from functional_optim.gradients.autodiff.savings.choice import NO_SAVINGS, Savings
from functional_optim.gradients.autodiff.traced_pass import Recording
from functional_optim.gradients.leaves import Maybe
from functional_optim.gradients.rows import Rows
from functional_optim.jax_compat import requirements
from functional_optim.jax_compat.interception import intercepted
from functional_optim.jax_compat.jaxprs import is_differentiable


class _DiffState(Protocol):
    """An `nnx.DiffState`, described without importing Flax."""

    @property
    def argnum(self) -> int: ...


Argnums: TypeAlias = int | _DiffState | Sequence[int | _DiffState]


class Loss:
    """A function, and what to differentiate it with respect to. The paths in `skipped` are frozen too."""

    def __init__(
        self,
        f: Callable[..., Any],
        argnums: Argnums,
        has_aux: bool,
        frozen: Pattern | None = None,
        sparse: Pattern | None = None,
        savings: Savings | None = None,
        *,
        skipped: Collection[str] = (),
        allow_int: bool = False,
        holomorphic: bool = False,
        graph: bool | None = None,
        graph_updates: bool | None = None,
    ) -> None:
        if not callable(f):
            raise TypeError(f"f is {describe(f)}; expected a function.")
        self.f, self.has_aux, self.several = f, has_aux, isinstance(argnums, tuple | list | range)
        given = argnums if isinstance(argnums, tuple | list | range) else [argnums]
        self.argnums = list(map(position_and_filter, given))
        if not all(isinstance(i, numbers.Integral) and not isinstance(i, bool) for i, _ in self.argnums):
            raise TypeError(f"argnums is {argnums!r}; expected an integer, an nnx.DiffState, or several.")
        self.frozen = [] if frozen is None else [check_pattern(frozen)]
        self.sparse = [] if sparse is None else [check_pattern(sparse)]
        self.savings, self.allow_int, self.holomorphic = savings or Savings(), allow_int, holomorphic
        self.skipped = skipped
        self.as_modules = graph is False or graph_updates is False
        if self.as_modules and any(chosen is not None for _, chosen in self.argnums):
            raise ValueError("argnums has a DiffState; expected neither graph=False nor graph_updates=False.")

    def forward(self, args: Sequence[Any], kwargs: dict[str, Any]) -> tuple[Any, Backward]:
        """Runs the loss, and returns its result and its backward pass."""
        savings = _usable(self.savings)
        filters = self._filters(len(args))
        with lifted({**dict(enumerate(args)), **kwargs}, filters, self.as_modules) as arguments:

            def loss_of(params: PyTree) -> tuple[Any, Any]:
                given = arguments.entered(
                    dict(zip(filters, params if self.several else [params], strict=True))
                )
                result = self.f(*(given[i] for i in range(len(args))), **{key: given[key] for key in kwargs})
                loss, aux = _checked(result, self.has_aux, self.holomorphic)
                return loss, arguments.leaving(aux)

            trained = tuple(arguments.trained.values())
            flat = flatten(trained if self.several else trained[0])
            positions = self._positions(flat)
            sparse = self._sparse(flat, positions)
            loss, carried, backward = _differentiate(loss_of, flat, positions, sparse, savings)
            aux = arguments.left(carried)
        return (loss, aux) if self.has_aux else loss, backward

    def _filters(self, count: int) -> dict[int, Any]:
        positions = [position for position, _ in self.argnums]
        if not all(-count <= position < count for position in positions):
            raise TypeError(
                f"argnums names the positions {positions}, and the call has {count} positional arguments; "
                "expected each of those to be passed by position."
            )
        filters = {position % count: chosen for position, chosen in self.argnums}
        if len(filters) < len(positions):
            raise ValueError(f"argnums names the positions {positions}; expected each argument once.")
        return filters

    def _positions(self, flat: Flat) -> tuple[int, ...]:
        frozen = first_matches(self.frozen, flat, "frozen")
        positions = []
        for i, leaf in enumerate(flat.leaves):
            if i in frozen or flat.paths[i] in self.skipped:
                continue
            if is_differentiable(leaf):
                positions.append(i)
                continue
            is_allowed = self.allow_int and (is_numeric(leaf) or isinstance(leaf, jax.Array))
            if not _is_fixed(leaf) and not is_allowed:
                raise TypeError(
                    f"The parameter {flat.paths[i]!r} is {describe(leaf)}; expected a floating-point or "
                    "complex array. Name what is not trained in frozen=, or pass it in another argument."
                )
        return tuple(positions)

    def _sparse(self, flat: Flat, positions: Sequence[int]) -> frozenset[int]:
        matched = first_matches(self.sparse, flat, "sparse")
        for position in matched.keys() & positions:
            if not getattr(flat.leaves[position], "shape", ()):
                raise ValueError(
                    f"sparse= matches {flat.paths[position]!r}, which is a scalar; expected an array."
                )
        return frozenset(i for i, position in enumerate(positions) if position in matched)


def _is_fixed(leaf: Any) -> bool:
    """Whether a leaf is frozen by default: a function, as in Equinox, a mask, or a quantised weight."""
    if not is_numeric(leaf):
        return callable(leaf)
    if not hasattr(leaf, "dtype"):  # a Python bool suggests a module that was not filtered, so we refuse it
        return False
    return leaf.dtype == jnp.bool_ or (jnp.issubdtype(leaf.dtype, jnp.integer) and leaf.dtype.itemsize < 4)


def _checked(result: Any, has_aux: bool, holomorphic: bool) -> tuple[Any, Any]:
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if has_aux and not is_pair:
        raise TypeError(f"The function returned {describe(result)}; expected (loss, aux), as has_aux is set.")
    loss, aux = result if has_aux else (result, None)
    kind = jnp.complexfloating if holomorphic else jnp.floating
    if not (is_numeric(loss) and jnp.shape(loss) == () and jnp.issubdtype(jnp.result_type(loss), kind)):
        if holomorphic:
            raise TypeError(
                f"The loss is {describe(loss)}; expected a complex scalar, as holomorphic is set."
            )
        advice = " For a pair (loss, aux), pass has_aux=True." if is_pair and not has_aux else ""
        raise TypeError(f"The loss is {describe(loss)}; expected a real floating-point scalar.{advice}")
    return loss, aux


def _differentiate(
    f: Callable[[PyTree], tuple[Any, Any]],
    flat: Flat,
    positions: tuple[int, ...],
    sparse: frozenset[int],
    savings: Savings,
) -> tuple[jax.Array, Any, Backward]:
    """Runs `f`, which returns a loss and anything else, under `jax.vjp` for the leaves at `positions`."""
    # `jax.vjp` returns only trees of arrays, so all else leaves `taped` through this dict.
    aside: dict[str, Any] = {}

    def taped(*values: Any) -> Any:
        tape = Tape(values, dict.fromkeys(sparse, Table.WHOLE), savings.switch_for)
        given = dict(zip(positions, values, strict=True))
        with intercepted(tape):
            loss, aux = f(flat.rebuild(given.get(i, leaf) for i, leaf in enumerate(flat.leaves)))
        # Only the tracers of `aux` go through JAX, which would refuse its other objects.
        leaves, aside["treedef"] = jax.tree.flatten(aux)
        traced = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.core.Tracer)}
        aside["leaves"] = [None if i in traced else leaf for i, leaf in enumerate(leaves)]
        plan, notes = tape.result(loss, list(traced.values()))
        paths = tuple(flat.paths[i] for i in positions)
        aside["recording"] = Recording(flat.treedef, positions, paths, sparse, plan, tape.axes, savings)
        return loss, (traced, notes)

    loss, pull, (traced, notes) = jax.vjp(taped, *(flat.leaves[i] for i in positions), has_aux=True)
    aux = aside["treedef"].unflatten(traced.get(i, leaf) for i, leaf in enumerate(aside["leaves"]))
    loss = jnp.asarray(loss)
    return loss, aux, Backward(pull, jax.lax.full_like(loss, 1), notes, aside["recording"])


def _usable(savings: Savings) -> Savings:
    """The savings that work under this JAX. Raises if presence itself cannot be found."""
    if missing := requirements.missing(requirements.PRESENCE):
        raise requirements.cannot_find_presence(f"it has no {', '.join(missing)}")
    try:
        _rehearse(NO_SAVINGS)
    except Exception as error:
        raise requirements.cannot_find_presence(f"a trial gave {error!r}") from error
    return savings.available(_rehearse)


@functools.cache
def _rehearse(savings: Savings) -> None:
    """Traces a small loss whose answer is known, once in a process, and raises if the answer is another.

    JAX can keep a name and change its meaning. Without this, a renamed primitive would silently make every
    gradient present.
    """

    def loss(params: PyTree, index: jax.Array) -> tuple[jax.Array, None]:
        used, detached, first, second, table, layers = params
        total = jax.lax.switch(index, [lambda: first * used, lambda: second * used])
        scanned, _ = jax.lax.scan(lambda h, w: (h * w * jax.lax.stop_gradient(detached), None), total, layers)
        return (scanned * jax.lax.dynamic_slice_in_dim(table, index, 1)).sum(), None

    def kinds(params: PyTree, index: jax.Array) -> None:
        f = functools.partial(loss, index=index)
        _, _, backward = _differentiate(f, flatten(params), tuple(range(6)), frozenset([4]), savings)
        grads = backward([*[None] * 5, params[5]] if savings.consumers else None)
        seen = []
        for grad in grads:
            seen.append(type(grad).__name__ if isinstance(grad, Maybe | Rows) else grad is not None)
        if seen != [True, False, "Maybe", "Maybe", "Rows", True]:
            raise ValueError(f"gradients of the kinds {seen}")

    params = [jax.ShapeDtypeStruct((2,), jnp.float32)] * 6
    jax.eval_shape(kinds, params, jax.ShapeDtypeStruct((), jnp.int32))
