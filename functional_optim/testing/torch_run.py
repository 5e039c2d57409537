"""A private copy of the torch run, which can be stepped and captured in the JAX tree's layout."""

from __future__ import annotations

import contextlib
import copy
import dataclasses
import pickle
import random
import warnings
from collections.abc import Callable, Iterator
from typing import Any, TypeAlias, TypeVar

import jax
import numpy as np

from functional_optim.base.messages import listing
from functional_optim.base.types import PyTree
from functional_optim.interop.layouts.layout import Layout, mapping_of
from functional_optim.interop.layouts.tensor_mapping import Link
from functional_optim.interop.state.param_groups import TorchGroup, as_list, groups_of, inner_optimizer
from functional_optim.interop.tensors import is_tensor, to_numpy, to_tensor
from functional_optim.interop.torch_optimizers import FACTORS, SCALARS
from functional_optim.interop.torch_types import Module, Tensor
from functional_optim.interop.weights import is_module, read_weights
from functional_optim.testing.options import is_own_class
from functional_optim.testing.precision import is_array
from functional_optim.testing.snapshot import Leaf, Snapshot, torch_snapshot
from functional_optim.testing.torch_operations import Handler, handled_by

TorchModel = TypeVar("TorchModel", bound="Module")
Objects = TypeVar("Objects")
TorchLoss: TypeAlias = Callable[[TorchModel, PyTree], "Tensor | tuple[Tensor, object]"]
"""The loss in torch, of the model and a batch. It may also return `aux`."""


def copy_of(objects: Objects) -> Objects:
    """A deep copy of a nest of modules, optimizers, schedulers and tensors."""
    import torch

    memo: dict[int, Any] = {}
    members = jax.tree.leaves(objects)
    # The older weight norm leaves a weight with a history in its module, which torch refuses to copy.
    for model in filter(is_module, members):
        for layer in model.modules():
            for value in vars(layer).values():
                if is_tensor(value) and not value.is_leaf:
                    memo[id(value)] = value.detach().clone()
    copied = copy.deepcopy(objects, memo)
    # torch copies only an optimizer's groups and state, and a recipe's own class may have more.
    for optimizer in (member for member in members if isinstance(member, torch.optim.Optimizer)):
        attributes = vars(memo[id(optimizer)])
        for name, value in vars(optimizer).items():
            if name not in attributes and name != "step":  # a scheduler puts a hook there
                attributes[name] = copy.deepcopy(value, memo)
    return copied


class TorchRun:
    """A copy of a torch model with its optimizers and schedulers.

    Attributes:
        real: The precision of all its tensors.
        aux: What the last loss returned besides its value.
        links: The links to the JAX tree, under their labels.
    """

    def __init__(self, objects: tuple[Module, object, object], layout: Layout, real: np.dtype) -> None:
        model, optimizers, schedulers = objects
        self.model, self.optimizers, self.schedulers = copy_of(
            (model, [*map(inner_optimizer, as_list(optimizers))], as_list(schedulers or []))
        )
        self.real = real
        self.weights = read_weights(self.model)
        self.mapping = mapping_of(layout, self.weights)
        self.links = {link.label: link for link in self.mapping.all_links()}
        first = next(
            param for param in self.model.parameters() if param.is_floating_point() or param.is_complex()
        )
        self.device = first.device
        self.aux: list[object] = []
        self._dtype = to_tensor(np.zeros((), real)).dtype
        is_cast = first.dtype.to_real() != self._dtype or any(p.itemsize < 4 for p in self.model.parameters())
        for tensor in (*self.model.parameters(), *self.model.buffers()):
            tensor.grad, tensor.data = None, self._cast(tensor.data)
        for optimizer in self.optimizers:
            # A recipe's own class may have chosen a narrower dtype for its state.
            if is_own_class(optimizer) and not is_cast:
                continue
            for entry in optimizer.state.values():
                entry.update(
                    {name: self._cast(x) for name, x in entry.items() if name != "step" and is_tensor(x)}
                )
        self._groups = {id(p): group for group in groups_of(self.optimizers) for p in group.options["params"]}

    def _cast(self, tensor: Tensor) -> Tensor:
        if tensor.is_complex():
            return tensor.to(self._dtype.to_complex())
        return tensor.to(self._dtype) if tensor.is_floating_point() else tensor

    @contextlib.contextmanager
    def _own_precision(self) -> Iterator[None]:
        """Makes the tensors that the loss and the optimizer create as precise as the model."""
        import torch

        before = torch.get_default_dtype()
        torch.set_default_dtype(self._dtype)
        try:
            with torch.enable_grad():
                yield
        finally:
            torch.set_default_dtype(before)

    def _generator_states(self) -> tuple[object, ...]:
        import torch

        of_torch = (
            torch.cuda.get_rng_state(self.device) if self.device.type == "cuda" else torch.get_rng_state()
        )
        return of_torch.numpy().tobytes(), pickle.dumps(np.random.get_state()), random.getstate()

    def backward(self, loss_fn: TorchLoss[Module], batch: PyTree, *handlers: Handler | None) -> np.ndarray:
        """Replaces the gradients with those of `batch`, computed through `handlers`. Returns the loss."""
        batch = jax.tree.map(lambda x: self._cast(to_tensor(x)).to(self.device) if is_array(x) else x, batch)
        self.model.zero_grad(set_to_none=True)
        seeds = self._generator_states()
        with self._own_precision(), handled_by(*handlers):
            result = loss_fn(self.model, batch)
            loss, *self.aux = result if isinstance(result, tuple) and result else [result]
            if not is_tensor(loss) or loss.numel() != 1:
                raise TypeError(
                    f"torch_loss returned {result!r}; expected a tensor with one element, or (loss, aux)."
                )
            if loss.requires_grad:
                loss.backward()
        if seeds != self._generator_states():
            advice = (
                "Turn dropout off, and put any other noise"
                if self.dropouts(training=True)
                else "Put the noise"
            )
            raise ValueError(
                f"torch_loss draws random numbers, which JAX cannot repeat. {advice} in the batches, or "
                "use compare_loops, which replays the draws."
            )
        if loss.requires_grad and all(param.grad is None for param in self.model.parameters()):
            raise ValueError("torch_loss must use the model that it is passed, which is a copy.")
        return to_numpy(loss).reshape(())

    def dropouts(self, training: bool) -> list[str]:
        """The names of the layers with a rate of dropout that are in training mode, or that are not."""
        layers = self.model.named_modules()
        return [name for name, layer in layers if layer.training is training and has_dropout(layer)]

    def step(self, before_step: Callable[[Module], object] | None, handler: Handler | None = None) -> None:
        """Steps the optimizers and then the schedulers."""
        with self._own_precision(), warnings.catch_warnings():
            # A copied optimizer lacks the hook that its scheduler looks for, and torch warns of that.
            warnings.filterwarnings("ignore", "Seems like `optimizer.step")
            with handled_by(handler):
                if before_step is not None:
                    before_step(self.model)
                for optimizer in self.optimizers:
                    optimizer.step()
            for scheduler in self.schedulers:
                scheduler.step()

    def take_values(self, other: TorchRun) -> None:
        """Copies the parameters and the buffers from another run of the same model."""
        tensors = ([*run.model.parameters(), *run.model.buffers()] for run in (self, other))
        for ours, theirs in zip(*tensors, strict=True):
            ours.data = theirs.data.to(ours.dtype, copy=True)

    def take_gradients(self, other: TorchRun) -> None:
        """Copies the gradients from another run of the same model."""
        for ours, theirs in zip(self.model.parameters(), other.model.parameters(), strict=True):
            ours.grad = None if theirs.grad is None else theirs.grad.to(ours.dtype, copy=True)

    def groups(self) -> dict[str, TorchGroup]:
        """For each link whose tensor an optimizer holds, its group with a copy of the options."""
        copies = {
            group: TorchGroup(
                group.source, copy.deepcopy({**group.options, "params": None}), group.state_keys
            )
            for group in set(self._groups.values())
        }
        groups = {label: self._groups.get(id(link.weights[0].tensor)) for label, link in self.links.items()}
        return {label: copies[group] for label, group in groups.items() if group is not None}

    def values(self) -> dict[str, np.ndarray]:
        """The parameters, under the links' labels and in the JAX tree's layout."""
        values = {}
        for label, link in self.links.items():
            values[label] = link.to_jax([to_numpy(weight.tensor) for weight in link.weights])
        return values

    def snapshot(self) -> Snapshot:
        """The run in the JAX tree's layout, by the links' labels, without the state of a recipe's class."""
        known = [optimizer for optimizer in self.optimizers if not is_own_class(optimizer)]
        leaves = torch_snapshot({weight.name: weight.tensor for weight in self.weights}, known or None)
        for weight in self.weights:
            group = self._groups.get(id(weight.tensor))
            if group is None or group.source not in known:
                leaves[weight.name] = dataclasses.replace(leaves[weight.name], step=None)
        snapshot = {}
        for label, link in self.links.items():
            snapshot[label] = _laid_out(link, [leaves[weight.name] for weight in link.weights])
        return snapshot


def has_dropout(layer: Module) -> bool:
    """Whether a layer has a rate of dropout that is not 0."""
    rate = getattr(layer, "p" if "Dropout" in type(layer).__name__ else "dropout", 0)
    return isinstance(rate, float) and rate > 0


def _laid_out(link: Link, leaves: list[Leaf]) -> Leaf:
    first = leaves[0]
    if len({(leaf.grad is None, leaf.step, *leaf.slots) for leaf in leaves}) > 1:
        raise ValueError(
            f"The leaf {link.label!r} fuses {listing(weight.name for weight in link.weights)}, of which "
            "torch skips some and steps others. One leaf cannot follow that, so give them separate leaves."
        )
    slots = {}
    for name, slot in first.slots.items():
        is_laid_out = slot.shape == first.param.shape or (name in FACTORS and link.keeps_matrix)
        if name in SCALARS or not is_laid_out:
            slots[name] = slot
        else:
            slots[link.torch_name(name)] = link.slot_to_jax(name, [leaf.slots[name] for leaf in leaves])
    grads = [leaf.grad for leaf in leaves if leaf.grad is not None]
    return Leaf(
        link.to_jax([leaf.param for leaf in leaves]), link.to_jax(grads) if grads else None, first.step, slots
    )
