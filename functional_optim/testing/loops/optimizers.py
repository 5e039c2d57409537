"""Pairing the optimizers that two loops yield: their moments, their step counts and their options."""

from __future__ import annotations

import dataclasses
import functools
import itertools
import operator
import sys
from collections.abc import Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from functional_optim.base.dtypes import is_inexact
from functional_optim.base.messages import describe
from functional_optim.base.paths import flatten, unboxed
from functional_optim.base.types import PyTree
from functional_optim.engine.state import State
from functional_optim.interop.layouts.tensor_mapping import Link
from functional_optim.interop.state.param_groups import as_list, inner_optimizer
from functional_optim.interop.tensors import to_numpy
from functional_optim.interop.torch_optimizers import SCALARS
from functional_optim.interop.torch_types import LiveOptimizer, Tensor
from functional_optim.testing.jax_port import adam_moments
from functional_optim.testing.loops.gradients import Slots
from functional_optim.testing.loops.port_values import Holder, PortValues, is_nnx_module
from functional_optim.testing.loops.running import parameters_of
from functional_optim.testing.loops.torch_values import TorchValues, Values
from functional_optim.testing.options import NamedOptions, is_own_class, slices_of
from functional_optim.testing.precision import is_array
from functional_optim.testing.rounding import epsilon_of
from functional_optim.testing.snapshot import sliced_snapshot
from functional_optim.testing.torch_operations import tensors_in
from functional_optim.testing.trial_steps import PortOptimizer


class Member(NamedTuple):
    """A parameter of a torch optimizer, with its place in the port's.

    Attributes:
        renamed: The path of each of its leaves in the tree that the port's optimizer trains.
    """

    path: str
    tensor: Tensor
    holder: Holder
    renamed: Mapping[str, str]

    @property
    def links(self) -> list[Link]:
        """Its links to that tree."""
        holders = self.holder.mapping.holders[self.holder.weight]
        return [dataclasses.replace(link, path=self.renamed[link.path]) for link, _ in holders]

    def _its_leaves(self, leaves: Mapping[str, Any]) -> dict[str, Any]:
        return {path: leaves[other] for path, other in self.renamed.items() if other in leaves}

    def read(self, leaves: Mapping[str, Any]) -> np.ndarray:
        """Its values in torch's layout, from the leaves of a tree like that one."""
        return self.holder.mapping.tensor(self.holder.weight, self._its_leaves(leaves))

    def slots(self, slots: Mapping[str, Mapping[str, Any]]) -> dict[str, np.ndarray]:
        """Its state under torch's names, from such leaves for each slot."""
        return self.holder.mapping.slots(
            self.holder.weight, {name: self._its_leaves(x) for name, x in slots.items()}
        )


class NarrowState(NamedTuple):
    """A part of an optimizer's state, with a dtype that is narrower than its parameters'."""

    name: str
    dtype: np.dtype

    @property
    def epsilon(self) -> float:
        """The distance between two of its values, as a share of the largest."""
        if jnp.issubdtype(self.dtype, jnp.inexact):
            return float(jnp.finfo(self.dtype).eps)
        return 1 / jnp.iinfo(self.dtype).max


class Pairing:
    """A torch optimizer, and one of the port's that trains some of the same parameters.

    Attributes:
        members: Those parameters, as far as they were yielded.
    """

    def __init__(
        self, optimizer: LiveOptimizer, port: PortOptimizer, theirs: TorchValues, ours: PortValues
    ) -> None:
        self.optimizer, self.port = optimizer, port
        self.slices = slices_of(port.opt, port.params)
        self.members: list[Member] = []
        finder = _LeafFinder(flatten(port.params).by_path())
        for tensor in parameters_of(optimizer):
            if (holder := ours.holders.get(id(tensor))) is None:
                continue
            paths = [link.path for link, _ in holder.mapping.holders[holder.weight]]
            renamed = {path: finder.find(f"{holder.name}.{path}", holder.leaves[path]) for path in paths}
            if None in renamed.values():
                continue
            member = Member(theirs.paths[id(tensor)], tensor, holder, renamed)  # type: ignore[arg-type]
            if self.slices is None or self.slices.owner(member.links[0]) is not None:
                self.members.append(member)

    def state(self) -> Values:
        """The port's moments and step counts. Of an optax state, only Adam's moments are known."""
        params, _, state = self.port
        slots: dict[str, dict[str, Any]] = {}
        if self.slices is not None:
            uncut = dict.fromkeys(flatten(params).paths, ())
            for path, leaf in sliced_snapshot(params, None, state, uncut).items():
                for name in leaf.slots.keys() - SCALARS:
                    slots.setdefault(name, {})[path] = leaf.slots[name]
        for name, leaves in adam_moments(state).items():
            slots.setdefault(name, {}).update(leaves)
        values: Values = {}
        for member in self.members:
            if self.slices is not None:
                counts = np.abs(np.asarray(state.steps))[self.slices.entries(member.links[0])]
                values["state", member.path, "step"] = np.array(counts.max())
            for name, slot in member.slots(slots).items():
                values["state", member.path, name] = np.array(slot)
        return values

    def unnamed_slots(self) -> dict[str, Slots]:
        """For each parameter, the arrays of its shape in both states, whatever they are called."""
        if self.slices is not None and not is_own_class(self.optimizer):
            return {}  # `state` has paired them all
        trees = _trees_like(self.port.params, self.port.state)
        slots = {}
        for member in self.members:
            ours = {}
            for name, leaves in trees.items():
                if all(is_inexact(leaves.get(path)) for path in member.renamed.values()):
                    ours[name] = np.array(member.read(leaves))
            tensors = tensors_in(self.optimizer.state.get(member.tensor, {}))
            theirs = [to_numpy(x) for x in tensors if x.shape == member.tensor.shape]
            slots[member.path] = Slots(ours, theirs)
        return slots

    def narrow_state(self) -> NarrowState | None:
        """A part of the port's state that rounds more coarsely than the parameters, if there is one."""
        params = flatten(self.port.params).by_path()
        for name, leaves in _trees_like(self.port.params, self.port.state).items():
            for path, leaf in leaves.items():
                # A scalar may be a count or a rate that merely has the shape of a lone parameter.
                if leaf.ndim and leaf.dtype != bool and leaf.itemsize < params[path].itemsize:
                    return NarrowState(name, leaf.dtype)
        return None

    def named_options(self, rtol: float, steps_back: int = 0) -> NamedOptions | None:
        """The options of the port's next step, or of its last one. `None` for an optax transformation."""
        if self.slices is None:
            return None
        eps = epsilon_of(to_numpy(self.members[0].tensor.new_zeros(())))
        return NamedOptions(
            self.slices, self.port.earlier().state if steps_back else self.port.state, eps, rtol
        )


def _trees_like(params: PyTree, state: PyTree) -> dict[str, dict[str, Any]]:
    """The leaves of each part of a state that mirrors the parameters, under the path of that part."""
    shapes = {path: np.shape(leaf) for path, leaf in flatten(params).by_path().items()}
    trees: dict[str, dict[str, Any]] = {}
    for path, leaf in flatten(state).by_path().items():
        keys = path.split(".")
        for cut in range(len(keys) + 1):
            part, inner = ".".join(keys[:cut]), ".".join(keys[cut:])
            if is_array(leaf) and shapes.get(inner) == leaf.shape:
                trees.setdefault(part, {})[inner] = leaf
    return trees


class _LeafFinder:
    """Finds a yielded array in the tree that an optimizer trains: the same object, or else an equal one."""

    def __init__(self, leaves: Mapping[str, Any]) -> None:
        self._leaves = leaves
        self._by_identity: dict[int, list[str]] = {}
        for path, leaf in leaves.items():
            self._by_identity.setdefault(id(leaf), []).append(path)

    @functools.cached_property
    def _by_value(self) -> dict[int, list[str]]:
        paths: dict[int, list[str]] = {}
        for path, leaf in self._leaves.items():
            paths.setdefault(_hash_of(leaf), []).append(path)
        return paths

    def find(self, name: str, leaf: Any) -> str | None:
        def shared_keys(path: str) -> int:
            are_equal = map(operator.eq, reversed(name.split(".")), reversed(path.split(".")))
            return len(list(itertools.takewhile(bool, are_equal)))

        paths = self._by_identity.get(id(leaf))
        if paths is None:
            paths = self._by_value.get(_hash_of(leaf), [])
        # Equal leaves, such as biases of zeros, are told apart by how their paths end.
        return max(paths, key=shared_keys, default=None)


def _hash_of(leaf: Any) -> int:
    return hash((np.shape(leaf), np.asarray(leaf).tobytes()))


def pairings_of(theirs: TorchValues, ours: PortValues) -> list[Pairing]:
    """Pairs the optimizers that were yielded under one name. Either side may have a list of them."""
    pairings = []
    for name, value in ours.optimizers.items():
        optimizers = [inner_optimizer(optimizer) for optimizer in as_list(theirs.items[name])]
        held = []
        for optimizer in optimizers:
            held += [ours.holders[id(p)] for p in parameters_of(optimizer) if id(p) in ours.holders]
        yielded = value if isinstance(value, list) else [value]  # a tuple is one optimizer
        ports = [_port_optimizer(name, each, held) for each in yielded]
        candidates = [Pairing(optimizer, port, theirs, ours) for optimizer in optimizers for port in ports]
        sharing = [pairing for pairing in candidates if pairing.members]
        if not sharing:
            raise ValueError(
                f"No parameter that torch's {name!r} trains was yielded beside it and is trained by the "
                f"port's {name!r}; expected the model in the same dict."
            )
        pairings += sharing
    return pairings


def _port_optimizer(name: str, value: Any, held: list[Holder]) -> PortOptimizer:
    modules = {id(holder.value): holder.value for holder in held if is_nnx_module(holder.value)}
    if isinstance(value, tuple) and len(value) == 3 and hasattr(value[1], "update"):
        params, opt, state = value
    elif hasattr(value, "params") and hasattr(value, "tx"):
        params, opt, state = value.params, value.tx, value.opt_state
    elif hasattr(value, "wrt") and len(modules) == 1:
        params = sys.modules["flax.nnx"].state(*modules.values(), value.wrt)
        opt, state = value.tx, value.opt_state
    else:
        raise TypeError(
            f"jax_loop yielded {describe(value)} as {name!r}; expected (params, opt, state), a TrainState, "
            "or an nnx.Optimizer beside the one module that it trains."
        )
    if is_nnx_module(params):
        nnx = sys.modules["flax.nnx"]
        params = nnx.state(params, nnx.Param)
    state = unboxed(state)
    if isinstance(getattr(state, "optimizer", None), State):  # it has a loss scaler's state beside it
        state = state.optimizer
    return PortOptimizer(
        jax.tree.map(lambda leaf: leaf if is_array(leaf) else None, unboxed(params)), opt, state
    )
