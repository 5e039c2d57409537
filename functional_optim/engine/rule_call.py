"""Applying a rule to the leaves of one group, in XLA or through a kernel."""

import functools
import types
from collections.abc import Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp

from functional_optim.backends import native_kernel as cpu
from functional_optim.backends.accelerator import entries, for_merged_kernels, hidden
from functional_optim.base.dtypes import working_dtype
from functional_optim.base.sharding import partitioned_by_compiler, resharded_like
from functional_optim.engine.rule import Rule, Slots
from functional_optim.engine.state import MASTER
from functional_optim.engine.stochastic_rounding import round_stochastically
from functional_optim.jax_compat.lowering import dispatch


class Shared(NamedTuple):
    """What all leaves of a step share. The vectors have an entry for every leaf of the tree."""

    go: jax.Array
    scale: jax.Array | None
    seeds: jax.Array | None


class Work(NamedTuple):
    """The leaves to update, with their rows in the vectors, and whether `go` can be false for them."""

    rows: Sequence[int]
    guarded: Sequence[bool]
    params: list[jax.Array]
    grads: list[jax.Array]
    slots: list[Slots]


def _apply_rule(
    rule: Rule, values: dict[str, Any], scale: Any, seed: Any, param: jax.Array, grad: jax.Array, slots: Slots
) -> tuple[jax.Array, Slots]:
    """Runs `rule` in float32 or wider, and rounds its results to the dtypes that they are stored in."""
    work = working_dtype(param.dtype)
    real = jnp.finfo(work).dtype

    def narrow(value: Any) -> Any:
        is_float = isinstance(value, jax.Array) and jnp.issubdtype(value.dtype, jnp.floating)
        return value.astype(real) if is_float else value

    c = types.SimpleNamespace(**jax.tree.map(narrow, values))

    def run(param: jax.Array, grad: jax.Array, slots: Slots) -> tuple[jax.Array, Slots]:
        grad = grad if scale is None else grad * scale.astype(real)
        return rule.update(param, -grad if values.get("maximize") else grad, slots, c)

    moments = {name: slot for name, slot in slots.items() if name != MASTER}
    inputs = jax.tree.map(lambda x: x.astype(work), (slots.get(MASTER, param), grad, moments))
    if work == real:
        new, new_moments = run(*inputs)
    else:
        parts = (run(*jax.tree.map(part, inputs)) for part in (jnp.real, jnp.imag))
        new, new_moments = jax.tree.map(jax.lax.complex, *parts)
    found, expected = jax.tree.map(jnp.shape, ((new, new_moments), (param, moments)))
    if found != expected:
        raise ValueError(f"{type(rule).__name__}.update returned the shapes {found}; expected {expected}.")
    stored = {MASTER: new.astype(work)} if MASTER in slots else {}
    for index, name in enumerate(sorted(moments)):
        moment = new_moments[name].astype(work)
        stored[name] = moment if moments[name].dtype == work else round_stochastically(moment, seed, index)
    return new.astype(param.dtype), stored


def update_group(
    rule: Rule, values: dict[str, Any], shared: Shared, work: Work, *, kernel: bool, as_updates: bool
) -> tuple[list[jax.Array], list[Slots]]:
    """Returns the leaves' new values (or their differences, under `as_updates`) and slots.

    Args:
        rule: The group's rule.
        values: Its options and coefficients.
        shared: The step's packed flags, gradient scale and seeds.
        work: The leaves.
        kernel: Whether to use the C++ Adam kernel where the program allows it.
        as_updates: Whether to return what optax's `apply_updates` would add.
    """
    flat_values, values_tree = jax.tree.flatten(values)
    constants = [None if isinstance(value, jax.Array) else value for value in flat_values]
    arrays = [value for value in flat_values if isinstance(value, jax.Array)]
    rows, guarded = work.rows, work.guarded

    def joined(arrays: Sequence[jax.Array]) -> dict[str, Any]:
        supply = iter(arrays)
        return jax.tree.unflatten(
            values_tree, [next(supply) if value is None else value for value in constants]
        )

    # Jitted, so that leaves of one shape are traced once.
    @functools.partial(jax.jit, static_argnums=0)
    def one_leaf(guard: str | None, arrays: Any, shared: Shared, param: Any, grad: Any, slots: Slots) -> Any:
        # Where the state is sharded more finely than the parameter, each device updates its part of both.
        model = next((slot for slot in slots.values() if slot.shape == param.shape), param)
        param, grad = resharded_like(param, model), resharded_like(grad, model)

        def take(grad: jax.Array) -> Any:
            new, new_slots = partitioned_by_compiler(
                lambda arrays, *rest: _apply_rule(rule, joined(arrays), *rest),
                (arrays, shared.scale, shared.seeds, param, grad, slots),
                like=(param, slots),
            )
            return (new - param if as_updates else new), new_slots

        def leave(_: jax.Array) -> Any:
            return (no_update(param) if as_updates else param), slots

        if guard is None:
            return take(grad)
        if guard == "branch":
            return jax.lax.cond(shared.go, take, leave, grad)
        # Zeroing the gradient keeps an absent NaN out of derivatives too.
        taken = take(jnp.where(shared.go, grad, 0))
        return jax.tree.map(functools.partial(jnp.where, shared.go), taken, leave(grad))

    def in_xla(target: str, arrays: Any, shared: Shared, params: Any, grads: Any, slots: Any) -> Any:
        vectors = arrays, shared
        if target == "accelerator":
            leaves = for_merged_kernels(vectors, rows, params, slots)
        else:
            hide = [target == "cpu" and not guard for guard in guarded]  # a branch hides its operands itself
            leaves = (
                (i, params[i], entries(vectors, hidden(row) if hide[i] else row))
                for i, row in enumerate(rows)
            )
        # A select fuses into one pass on an accelerator, where a branch can wait for the host. On the CPU a
        # select copies the state, and a branch works in place.
        guard = "branch" if target == "cpu" else "select"
        new_params, new_slots = list(params), list(slots)
        for i, param, own in leaves:
            leaf = param, grads[i], slots[i]
            new_params[i], new_slots[i] = one_leaf(guard if guarded[i] else None, *own, *leaf)
        return new_params, new_slots

    def on_cpu(arrays: Any, shared: Shared, params: Any, grads: Any, slots: Any, *, order: Any) -> Any:
        if not kernel:
            return in_xla("cpu", arrays, shared, params, grads, slots)
        return cpu.adam(joined(arrays), *shared, rows, params, grads, slots, order=order[3])

    return dispatch(
        (arrays, shared, work.params, work.grads, work.slots),
        like=(work.params, work.slots),
        portable=functools.partial(in_xla, "any"),
        accelerator=functools.partial(in_xla, "accelerator"),
        cpu=on_cpu,
    )


def no_update(param: jax.Array) -> jax.Array:
    """Negative zeros: the one update whose addition changes no bit of any parameter."""
    return jnp.full_like(param, complex(-0.0, -0.0) if jnp.iscomplexobj(param) else -0.0, param.dtype)
