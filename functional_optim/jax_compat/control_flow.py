"""The equations that run other jaxprs: calls, branches and loops."""

import weakref
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Literal, NamedTuple, TypeAlias

import jax
from jax.sharding import NamedSharding

from functional_optim.jax_compat.jaxprs import has_floats, holds
from functional_optim.jax_compat.mesh_axes import behind_barrier
from functional_optim.jax_compat.primitives import name_of

Run: TypeAlias = Callable[..., tuple[list[Any], Any]]
"""A function that replaces a body. It returns the body's results, and *notes*: any further tree of arrays."""

_CALLS = {"jit", "remat2", "shard_map", "call", "closed_call", "eval_jaxpr"}
_CALLS |= {"compute_on", "xla_metadata_call"}
_BODIES = ("jaxpr", "call_jaxpr", "branches", "body_jaxpr", "cond_jaxpr")


class Control(NamedTuple):
    """How an equation runs its bodies. It holds no jaxpr, and is hashable.

    Attributes:
        kind: What sort of equation it is.
        name: The primitive's name.
        settings: Its other parameters.
        first: How many leading operands go to no body: a branch's index, or a loop condition's constants.
        consts: How many of a loop's other operands come before the carry.
        carry: How many values a loop carries.
        length: A scan's number of iterations.
        reverse: Whether a scan starts at the end.
    """

    kind: Literal["call", "branch", "scan", "while"]
    name: str
    settings: tuple[tuple[str, Any], ...]
    first: int = 0
    consts: int = 0
    carry: int = 0
    length: Any = 0
    reverse: bool = False

    @property
    def manual_axes(self) -> frozenset[Any]:
        """The mesh axes that a `shard_map` binds, and none for anything else."""
        return dict(self.settings).get("newly_manual_axes", frozenset())

    @property
    def is_plain_call(self) -> bool:
        """Whether the body can stand in the call's place, with the same types and on the same devices."""
        return self.name in ("jit", "remat2", "call", "closed_call", "eval_jaxpr")

    @property
    def devices(self) -> tuple[tuple[Any, int], ...]:
        """The name and size of each axis that a `shard_map` binds, in the order of its stacked notes."""
        sizes = dict(self.settings)["mesh"].shape
        return tuple((axis, size) for axis, size in sizes.items() if axis in self.manual_axes)

    def splits(self, side: Literal["in_specs", "out_specs"], position: int) -> tuple[tuple[Any, ...], ...]:
        """The axes along which a `shard_map` splits each leading dimension of an operand or a result."""
        spec = dict(self.settings)[side][position]
        entries = getattr(spec, "partitions", spec) or [None]
        splits = []
        for entry in entries:
            axes = entry if isinstance(entry, tuple) else (entry,)
            splits.append(tuple(axis for axis in axes if axis in self.manual_axes))
        return tuple(splits)

    @property
    def by_platform(self) -> bool:
        """Whether a branch is chosen by the platform."""
        return dict(self.settings).get("branches_platforms") is not None


def control_of(eqn: Any) -> tuple[Control, Sequence[Any]] | None:
    """Returns how an equation runs its bodies and those bodies, if it is a call, a branch or a loop."""
    name, params = name_of(eqn), eqn.params
    if name == "RematTraced":
        remat = params["_prim"]
        options = ("prevent_cse", getattr(remat, "prevent_cse", True)), ("policy", remat.policy)
        return Control("call", "remat2", options), [remat.jaxpr]
    if name == "functional_optim_dispatch":
        return Control("call", name, ()), [_portable(params["choice"], [atom.aval for atom in eqn.invars])]
    if name not in _CALLS and name not in ("cond", "scan", "while"):
        return None
    settings = (("primitive", eqn.primitive), *(item for item in params.items() if item[0] not in _BODIES))
    if name == "cond":
        return Control("branch", name, settings, 1), params["branches"]
    if name == "while":
        body = params["body_jaxpr"]
        counts = params["cond_nconsts"], params["body_nconsts"], len(body.out_avals)
        return Control("while", name, settings, *counts), [body]
    bodies = [params["jaxpr"] if "jaxpr" in params else params["call_jaxpr"]]
    if name != "scan":
        return Control("call", name, settings), bodies
    if "num_carry" in params:  # later releases keep the counts in a tree of the operands
        consts, carry = params["num_consts"], params["num_carry"]
    else:
        consts, carry, _ = map(len, params["ft_in"].unpack())
    return Control("scan", name, settings, 0, consts, carry, params["length"], params["reverse"]), bodies


def inlined_body(eqn: Any) -> Any:
    """The jaxpr that an equation runs once in its own place, if it does and that has floats in it."""
    if eqn.primitive.name in ("custom_jvp_call", "custom_vjp_call"):
        return eqn.params.get("call_jaxpr")
    if eqn.primitive.name == "functional_optim_dispatch":  # only `run_or_replace` gives it a body
        return eqn.params.get("body")
    control, bodies = control_of(eqn) or (None, ())
    return bodies[0] if control and control.is_plain_call and has_floats(bodies[0]) else None


_portables: weakref.WeakKeyDictionary[Any, Any] = weakref.WeakKeyDictionary()


def _portable(choice: Any, types: Iterable[Any]) -> Any:
    """The function that takes the place of our own step's primitive under differentiation."""
    if choice not in _portables:
        _portables[choice] = jax.make_jaxpr(lambda *operands: choice.portable(*operands))(*types)
    return _portables[choice]


def can_be_linearized(jaxpr: Any) -> bool:
    """Whether `jax.linearize` can take a jaxpr that `jax.vjp` can, and inside a custom derivative."""

    def has_only_vjp(eqn: Any) -> bool:
        rule = getattr(eqn.params.get("_prim"), "lin", None)
        return getattr(rule, "__qualname__", None) in ("VJPHiPrimitive.lin", "HiPrim.lin")

    allowed = ("DebugEffect", "OrderedDebugEffect", "NamedAxisEffect")
    has_other_effect = any(type(effect).__name__ not in allowed for effect in jaxpr.effects)
    return not has_other_effect and not holds(jaxpr, has_only_vjp)


def rerun_branch(control: Control, branches: Sequence[Callable[[], Any]], index: Any) -> Any:
    """Runs one of `branches`, chosen as the equation chooses among its own: by `index` or by platform."""
    if not control.by_platform:
        return jax.lax.switch(index, branches)
    platforms = dict(control.settings)["branches_platforms"]  # a switch would compile the others' too
    named = {name: branches[i] for i, names in enumerate(platforms) for name in names or ("default",)}
    return jax.lax.platform_dependent(**named)


def rerun(control: Control, run: Run, operands: Sequence[Any]) -> tuple[list[Any], Any]:
    """Runs a call or a scan with `run` for its body.

    A scan stacks the notes of its iterations, and a `shard_map` those of its devices.
    """
    return _RERUNS.get(control.name, _inline)(control, dict(control.settings), run, operands)


def _inline(control: Control, params: dict[str, Any], run: Run, operands: Sequence[Any]) -> Any:
    def constrained(values: Sequence[Any], key: str) -> list[Any]:
        return [
            jax.lax.with_sharding_constraint(value, sharding)
            if isinstance(sharding, NamedSharding) and sharding.mesh.are_all_axes_auto
            else value
            for value, sharding in zip(values, params.get(key, [None] * len(values)), strict=True)
        ]

    results, notes = run(*constrained(operands, "in_shardings"))
    return constrained(results, "out_shardings"), notes


def _remat(control: Control, params: dict[str, Any], run: Run, operands: Sequence[Any]) -> Any:
    prevent_cse = params["prevent_cse"]
    if not params.get("differentiated"):
        return jax.checkpoint(run, prevent_cse=prevent_cse, policy=params["policy"])(*operands)
    # This is the recomputation, which JAX lowers to its body behind a barrier.
    pinned = [prevent_cse] * len(operands) if isinstance(prevent_cse, bool) else prevent_cse
    held = {i: operand for i, operand in enumerate(operands) if pinned[i]}
    held = behind_barrier(held)
    return run(*(held.get(i, operand) for i, operand in enumerate(operands)))


def _scan(control: Control, params: dict[str, Any], run: Run, operands: Sequence[Any]) -> Any:
    start, end = control.consts, control.consts + control.carry

    def iteration(carry: list[Any], slices: Sequence[Any]) -> Any:
        results, notes = run(*operands[:start], *carry, *slices)
        return results[: control.carry], (results[control.carry :], notes)

    carry, (stacked, notes) = scan_trees(control, iteration, list(operands[start:end]), operands[end:])
    return carry + stacked, notes


def scan_trees(control: Control, iteration: Callable[[Any, Any], Any], carry: Any, slices: Any) -> Any:
    """`lax.scan` with the length, the direction and the unrolling of a scan's equation."""
    length = control.length if isinstance(control.length, int) else None  # it refuses a symbolic one
    return jax.lax.scan(iteration, carry, slices, length, control.reverse, dict(control.settings)["unroll"])


def _shard_map(control: Control, params: dict[str, Any], run: Run, operands: Sequence[Any]) -> Any:
    mesh, axes, out_specs = params["mesh"], control.manual_axes, params["out_specs"]
    # A list is not copied, since interception.py fills it only while the body runs.
    out_specs = out_specs if isinstance(out_specs, list) else list(out_specs)

    def shard(*blocks: Any) -> Any:
        results, notes = run(*blocks)
        return results, jax.tree.map(lambda note: note[None], notes)

    return jax.shard_map(
        shard,
        mesh=mesh,
        in_specs=tuple(params["in_specs"]),
        out_specs=(out_specs, jax.P(tuple(axis for axis in mesh.axis_names if axis in axes))),
        axis_names=axes,
        check_vma=params["check_vma"],
    )(*operands)


def _rebound(control: Control, params: dict[str, Any], run: Run, operands: Sequence[Any]) -> Any:
    jaxpr, outline = jax.make_jaxpr(run, return_shape=True)(*operands)
    primitive = params.pop("primitive")
    if spaces := params.get("out_memory_spaces"):
        params["out_memory_spaces"] = (
            *spaces,
            *[jax.memory.Space.Device] * (len(jaxpr.out_avals) - len(spaces)),
        )
    return jax.tree.unflatten(jax.tree.structure(outline), primitive.bind(*operands, jaxpr=jaxpr, **params))


_RERUNS = {"remat2": _remat, "scan": _scan, "shard_map": _shard_map}
_RERUNS |= {"compute_on": _rebound, "xla_metadata_call": _rebound}
