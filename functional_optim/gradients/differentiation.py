"""Gradients that are absent where the loss does not reach."""

import dataclasses
import functools
import weakref
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import partial_eval

from functional_optim.base.dtypes import is_numeric
from functional_optim.base.messages import check_inexact, describe
from functional_optim.base.paths import PyTree, flatten
from functional_optim.gradients.flow import Plan, plan_of
from functional_optim.gradients.leaves import Maybe, zeroed_while_absent
from functional_optim.gradients.lifecycle import accumulate
from functional_optim.gradients.reach import NEVER, SOMETIMES, forks, runtime_reach, static_reach
from functional_optim.gradients.recording import record
from functional_optim.gradients.structure import Described, described
from functional_optim.jax_compat.mesh_axes import is_uniform


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Backward:
    """The backward pass that `forward` returns. It is a pytree, so it can leave one `jit` and enter another.

    Attributes:
        pull: Takes the loss's cotangent, and returns the gradients at `reached`.
        seed: That cotangent.
        flags: The flag of each gradient that is a `Maybe`, under its leaf's position.
        reached: The positions of the leaves that get a gradient.
        treedef: The parameters' structure.
        exclusive: The positions of the leaves that are absent unless the branch that uses them is taken.
        axes: The named axes along which the flags were combined.
    """

    pull: Callable[[jax.Array], Any]
    seed: jax.Array
    flags: dict[int, jax.Array]
    reached: tuple[int, ...] = dataclasses.field(metadata={"static": True})
    treedef: Any = dataclasses.field(metadata={"static": True})
    exclusive: frozenset[int] = dataclasses.field(default=frozenset(), metadata={"static": True})
    axes: frozenset[Any] = dataclasses.field(default=frozenset(), metadata={"static": True})

    def __call__(self, grads: PyTree = None) -> PyTree:
        """Returns `grads` with the loss's gradients added, as `fo.accumulate` adds them."""
        leaves: list[Any] = [None] * self.treedef.num_leaves
        if any(isinstance(self.flags[position], jax.core.Tracer) for position in self.exclusive):
            found = described(jax.make_jaxpr(lambda: self.pull(self.seed))())
        else:
            found = [Described(value, None) for value in self.pull(self.seed)[0]]
        for position, gradient in zip(self.reached, found, strict=True):
            leaves[position] = self._leaf(position, gradient)
        new = self.treedef.unflatten(leaves)
        return new if grads is None else accumulate(grads, new)

    def _leaf(self, position: int, gradient: Described) -> Any:
        if position not in self.flags:
            return gradient.dense
        shared = gradient.shared
        if shared and position in self.exclusive and is_uniform(shared.taken, self.axes):
            return zeroed_while_absent(shared.value, self.flags[position])
        return Maybe(gradient.dense, self.flags[position])


def forward(
    f: Callable[..., Any], params: PyTree, /, *args: Any, has_aux: bool = False, **kwargs: Any
) -> tuple[Any, Backward]:
    """Runs the forward pass of `f(params, *args, **kwargs)`, and returns the loss and its backward pass.

    `grads = backward(grads)` then does what PyTorch's `loss.backward()` does: it adds the gradients that
    `grad` would return to `grads`, which may be `None` or left out.

    Args:
        f: Returns a real scalar, or a pair of that and anything else under `has_aux`.
        params: What to differentiate with respect to.
        *args: Further arguments of `f`, of any type.
        has_aux: Whether `f` returns `(loss, aux)`. If so, the result is `(loss, aux), backward`.
        **kwargs: Keyword arguments of `f`.

    Example:
        >>> loss, backward = forward(lambda p: p["w"] ** 2, {"w": 3.0, "idle": 1.0})
        >>> grads = backward(backward(None))
        >>> float(grads["w"]), grads["idle"]
        (12.0, None)
    """
    return _forward(lambda params: f(params, *args, **kwargs), params, has_aux)


def value_and_grad(f: Callable[..., Any], *, has_aux: bool = False) -> Callable[..., tuple[Any, PyTree]]:
    """`jax.value_and_grad` for the first argument, with the gradients of `grad`.

    Args:
        f: Returns a real scalar, or a pair of that and anything else under `has_aux`.
        has_aux: Whether `f` returns `(loss, aux)`. If so, the result is `(loss, aux), grads`.
    """
    if not callable(f):
        raise TypeError(f"f is {describe(f)}; expected a function.")

    @functools.wraps(f, updated=())
    def with_gradients(params: PyTree, /, *args: Any, **kwargs: Any) -> tuple[Any, PyTree]:
        value, backward = _forward(lambda params: f(params, *args, **kwargs), params, has_aux)
        return value, backward()

    return with_gradients


def grad(f: Callable[..., Any], *, has_aux: bool = False) -> Callable[..., Any]:
    """`jax.grad` for the first argument, with gradients that are absent where PyTorch's would be.

    A leaf's gradient is an array where the loss always reaches it, `None` where it never does, and a `Maybe`
    where a `lax.cond` or `lax.switch` decides. Complex gradients are JAX's: the conjugates of PyTorch's.

    Args:
        f: Returns a real scalar, or a pair of that and anything else under `has_aux`.
        has_aux: Whether `f` returns `(loss, aux)`. If so, the result is `grads, aux`.

    Example:
        >>> grads = grad(lambda p: p["a"] * 0)({"a": 1.0, "b": 1.0})
        >>> float(grads["a"]), grads["b"]
        (0.0, None)
    """
    with_value = value_and_grad(f, has_aux=has_aux)

    @functools.wraps(f, updated=())
    def gradients(params: PyTree, /, *args: Any, **kwargs: Any) -> Any:
        value, grads = with_value(params, *args, **kwargs)
        return (grads, value[1]) if has_aux else grads

    return gradients


class _Pass(NamedTuple):
    """A forward pass that has run. `reach` has an entry for each input; `pull` serves those reached."""

    loss: jax.Array
    aux: Any
    pull: Callable[[jax.Array], Any]
    plan: Plan
    reach: list[int]
    decisions: Any


def _forward(f: Callable[[PyTree], Any], params: PyTree, has_aux: bool) -> tuple[Any, Backward]:
    flat = flatten(params)
    # Equinox keeps activation functions among a model's leaves.
    positions = [i for i, leaf in enumerate(flat.leaves) if not callable(leaf)]
    for i in positions:
        what = f"The parameter {flat.paths[i]!r}"
        check_inexact(flat.leaves[i], what, " Pass what is not trained in another argument.")

    def on_leaves(*values: Any) -> tuple[Any, Any]:
        given = dict(zip(positions, values, strict=True))
        return _checked(f(flat.rebuild(given.get(i, leaf) for i, leaf in enumerate(flat.leaves))), has_aux)

    values = [flat.leaves[i] for i in positions]
    traced = _trace(on_leaves, values)
    done = _run_directly(on_leaves, values) if traced is None else _run_traced(*traced, values)
    undecided = tuple(i for i, flag in enumerate(done.reach) if flag == SOMETIMES)
    flags = runtime_reach(done.plan, undecided, done.decisions) if undecided else []
    forked = forks(done.plan) if undecided else []
    backward = Backward(
        done.pull,
        jax.lax.full_like(done.loss, 1),
        {positions[i]: flag for i, flag in zip(undecided, flags, strict=True)},
        tuple(positions[i] for i in _reached(done.reach)),
        flat.treedef,
        frozenset(positions[i] for i in undecided if not forked[i]),
        done.plan.axes,
    )
    return (done.loss, done.aux) if has_aux else done.loss, backward


def _checked(result: Any, has_aux: bool) -> tuple[Any, Any]:
    is_pair = isinstance(result, tuple | list) and len(result) == 2
    if has_aux and not is_pair:
        raise TypeError(f"The function returned {describe(result)}; expected (loss, aux), as has_aux is set.")
    loss, aux = result if has_aux else (result, None)
    if not (
        is_numeric(loss) and jnp.shape(loss) == () and jnp.issubdtype(jnp.result_type(loss), jnp.floating)
    ):
        advice = " For a pair (loss, aux), pass has_aux=True." if is_pair and not has_aux else ""
        raise TypeError(f"The loss is {describe(loss)}; expected a real floating-point scalar.{advice}")
    return loss, aux


def _reached(reach: Sequence[int]) -> list[int]:
    return [i for i, flag in enumerate(reach) if flag != NEVER]


def _trace(f: Callable[..., Any], values: Sequence[Any]) -> tuple[Any, Callable[[Any], Any]] | None:
    """Returns the jaxpr of `f`, and a function from its outputs after the loss to `aux`.

    Returns `None` if no jaxpr can stand in for `f`. Nothing has been computed by then.
    """
    found: dict[str, Any] = {}

    def flat_f(*values: Any) -> list[Any]:
        found["trace"] = weakref.ref(core.find_top_trace(()))
        loss, aux = f(*values)
        leaves, found["treedef"] = jax.tree.flatten(aux)
        found["fixed"] = {i: leaf for i, leaf in enumerate(leaves) if not isinstance(leaf, jax.core.Tracer)}
        return [loss, *(leaf for i, leaf in enumerate(leaves) if i not in found["fixed"])]

    def aux_from(outputs: Sequence[Any]) -> Any:
        fixed, treedef, supply = found["fixed"], found["treedef"], iter(outputs)
        return treedef.unflatten(fixed[i] if i in fixed else next(supply) for i in range(treedef.num_leaves))

    def both_passes(*values: Any) -> Any:
        done = _run_traced(jaxpr, aux_from, values)
        return done.loss, done.pull(done.loss)

    try:
        jaxpr = jax.make_jaxpr(flat_f)(*values)
    except Exception:  # f needs concrete values, or it is at fault and will raise again
        return None
    if plan_of(jaxpr).custom and (trace := found["trace"]()) is not None:
        # Something still holds a value of the finished trace. A custom rule that does so cannot run.
        try:
            constants = list(_constants(jax.make_jaxpr(both_passes)(*values)))
        except Exception:
            return None
        if any(getattr(constant, "_trace", None) is trace for constant in constants):
            return None
    return jaxpr, aux_from


def _constants(jaxpr: Any) -> Iterator[Any]:
    yield from getattr(jaxpr, "consts", ())
    for eqn in jaxpr.eqns:
        for param in eqn.params.values():
            for value in param if isinstance(param, tuple) else (param,):
                if isinstance(value, core.Jaxpr | core.ClosedJaxpr):
                    yield from _constants(value)


def _run_traced(jaxpr: Any, aux_from: Callable[[Any], Any], values: Sequence[Any]) -> _Pass:
    plan = plan_of(jaxpr)
    reach = static_reach(plan)
    reached = _reached(reach)

    def run(active: Sequence[Any]) -> Any:
        given = dict(zip(reached, active, strict=True))
        inputs = [given.get(i, value) for i, value in enumerate(values)]
        if SOMETIMES in reach:
            (loss, *rest), decisions = record(jaxpr, *inputs)
        else:
            (loss, *rest), decisions = core.jaxpr_as_fun(jaxpr)(*inputs), None
        return loss, (rest, decisions)

    loss, pull, (rest, decisions) = jax.vjp(run, [values[i] for i in reached], has_aux=True)
    return _Pass(jnp.asarray(loss), aux_from(rest), pull, plan, reach, decisions)


def _run_directly(f: Callable[..., Any], values: Sequence[Any]) -> _Pass:
    """Runs `f` as `jax.grad` would, and follows its linearization, which lacks the steps of slope zero."""
    loss, linear, aux = jax.linearize(f, *values, has_aux=True)
    jaxpr = jax.make_jaxpr(linear)(*values)
    plan = plan_of(jaxpr)
    reach = static_reach(plan)
    decisions = None
    if SOMETIMES in reach:  # the linearization holds the branch indices; run only what reads them
        whole, outline = jax.make_jaxpr(lambda *values: record(jaxpr, *values)[1], return_shape=True)(*values)
        needed, _ = partial_eval.dce_jaxpr(whole.jaxpr, [True] * len(whole.out_avals), instantiate=True)
        taken = jax.core.eval_jaxpr(needed, whole.consts, *values)
        decisions = jax.tree.unflatten(jax.tree.structure(outline), taken)
    transposed = jax.linear_transpose(linear, *values)

    def pull(seed: jax.Array) -> Any:
        gradients = transposed(seed)
        return ([gradients[i] for i in _reached(reach)],)

    return _Pass(jnp.asarray(loss), aux, jax.tree_util.Partial(pull), plan, reach, decisions)
