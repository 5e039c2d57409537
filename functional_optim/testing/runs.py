"""Private copies of the two training runs, which can be stepped and captured."""

import contextlib
import copy
import dataclasses
import functools
import warnings
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from functional_optim.base.paths import PyTree, flatten
from functional_optim.engine.optimizer import Optimizer
from functional_optim.engine.state import State
from functional_optim.gradients.leaves import Maybe, is_gradient, value_of
from functional_optim.interop.layout import Layout, links_of
from functional_optim.interop.tensors import is_tensor, to_numpy, to_tensor
from functional_optim.interop.weights import read_weights
from functional_optim.testing.snapshot import Leaf, Snapshot, jax_snapshot, torch_snapshot


def _is_array(leaf: Any) -> bool:
    return is_tensor(leaf) or isinstance(leaf, np.ndarray | np.generic | jax.Array)


def plain_batch(batch: Any, real: np.dtype) -> PyTree:
    """A batch with NumPy arrays for its tensors, and its floating-point values in the precision `real`."""

    def convert(leaf: Any) -> Any:
        if isinstance(leaf, Mapping):  # such as a tokenizer's, which JAX does not look into
            return plain_batch(dict(leaf), real)
        if not _is_array(leaf):
            return leaf
        array = to_numpy(leaf)
        if not jnp.issubdtype(array.dtype, jnp.inexact):
            return array
        return array.astype(np.result_type(real, np.complex64) if array.dtype.kind == "c" else real)

    return jax.tree.map(convert, batch)


class TorchRun:
    """A copy of a torch model, optimizer and scheduler, in the precision `real`."""

    def __init__(self, objects: tuple[Any, Any, Any], layout: Layout, real: np.dtype) -> None:
        self.model, self.optimizer, self.scheduler = copy.deepcopy(objects)
        self.real = real
        self.links = links_of(layout, read_weights(self.model))
        self.device = self.links[0].weight.tensor.device
        self._dtype = to_tensor(np.zeros((), real)).dtype
        for tensor in (*self.model.parameters(), *self.model.buffers()):
            tensor.grad, tensor.data = None, self._cast(tensor.data)
        for entry in self.optimizer.state.values():
            entry.update(
                {name: self._cast(x) for name, x in entry.items() if name != "step" and is_tensor(x)}
            )
        self._groups = {id(p): group for group in self.optimizer.param_groups for p in group["params"]}
        if self._groups.keys() - set(map(id, self.model.parameters())):
            raise ValueError(
                "The torch optimizer trains a tensor that is not in the model; expected its own."
            )

    def _cast(self, tensor: Any) -> Any:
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

    def _generator_state(self) -> Any:
        import torch

        return torch.cuda.get_rng_state(self.device) if self.device.type == "cuda" else torch.get_rng_state()

    def backward(self, loss_fn: Callable[[Any, Any], Any], batch: PyTree) -> float:
        """Replaces the gradients with those of `batch`, and returns the loss."""
        batch = jax.tree.map(lambda x: self._cast(to_tensor(x)).to(self.device) if _is_array(x) else x, batch)
        self.model.zero_grad(set_to_none=True)
        seed = self._generator_state()
        with self._own_precision():
            loss = loss_fn(self.model, batch)
            if not is_tensor(loss) or loss.numel() != 1:
                raise TypeError(f"torch_loss returned {loss!r}; expected a tensor with one element.")
            if not seed.equal(self._generator_state()):
                raise ValueError(
                    "torch_loss draws random numbers, which JAX cannot repeat. Turn dropout off, as with "
                    "model.eval(), and put any other noise in the batches."
                )
            if loss.requires_grad:
                loss.backward()
                if all(param.grad is None for param in self.model.parameters()):
                    raise ValueError("torch_loss must use the model that it is passed, which is a copy.")
        return loss.item()

    def step(self, before_step: Callable[[Any], Any] | None) -> None:
        """Steps the optimizer and then the scheduler."""
        with self._own_precision(), warnings.catch_warnings():
            warnings.filterwarnings(
                "ignore", "Seems like `optimizer.step"
            )  # a copy loses the scheduler's hook
            if before_step is not None:
                before_step(self.model)
            self.optimizer.step()
            if self.scheduler is not None:
                self.scheduler.step()

    def take(self, other: "TorchRun", attribute: str) -> None:
        """Copies each parameter's `"data"` or `"grad"` from another run of the same model."""
        for ours, theirs in zip(self.model.parameters(), other.model.parameters(), strict=True):
            value = getattr(theirs, attribute)
            setattr(ours, attribute, None if value is None else self._cast(value).clone())

    def options(self) -> dict[str, dict[str, Any]]:
        """A copy of the group of each leaf that the optimizer holds."""
        copies = {id(g): copy.deepcopy({**g, "params": None}) for g in self.optimizer.param_groups}
        groups = {link.path: self._groups.get(id(link.weight.tensor)) for link in self.links}
        return {path: copies[id(group)] for path, group in groups.items() if group is not None}

    def values(self) -> dict[str, np.ndarray]:
        """The parameters, under the JAX tree's paths and in its layout."""
        return {link.path: link.to_jax(to_numpy(link.weight.tensor)) for link in self.links}

    def snapshot(self) -> Snapshot:
        """The whole run, under the JAX tree's paths and in its layout."""
        leaves = torch_snapshot({link.path: link.weight.tensor for link in self.links}, self.optimizer)
        return {
            link.path: Leaf(
                link.to_jax(leaf.param),
                None if leaf.grad is None else link.to_jax(leaf.grad),
                leaf.step if id(link.weight.tensor) in self._groups else None,
                link.slots(leaf.slots, link.to_jax),
            )
            for link, leaf in zip(self.links, leaves.values(), strict=True)
        }


class JaxPort:
    """The JAX side's two compiled functions. `opt` is ours or any optax transformation."""

    def __init__(self, loss_and_grads: Callable[[PyTree, Any], Any], opt: Any) -> None:
        self.opt = opt

        @functools.partial(jax.jit, static_argnums=(2, 3))
        def backward(params: PyTree, arrays: list[Any], others: tuple[Any, ...], treedef: Any) -> Any:
            leaves = (other if array is None else array for array, other in zip(arrays, others, strict=True))
            return loss_and_grads(params, treedef.unflatten(leaves))

        def step(params: PyTree, grads: PyTree, state: Any) -> Any:
            if isinstance(opt, Optimizer):
                return opt.step(params, grads, state)
            updates, state = opt.update(grads, state, params)
            return optax.apply_updates(params, updates), state

        self._backward = backward
        self.step = jax.jit(step)

    def backward(self, params: PyTree, batch: PyTree) -> tuple[float, PyTree]:
        """The loss and its gradients. What is not an array in `batch`, such as a task's name, is static."""
        leaves, treedef = jax.tree.flatten(batch)
        arrays = [leaf if _is_array(leaf) else None for leaf in leaves]
        others = tuple(None if _is_array(leaf) else leaf for leaf in leaves)
        loss, grads = self._backward(params, arrays, others, treedef)
        return float(loss), grads


def with_values(tree: PyTree, values: Mapping[str, np.ndarray | None]) -> PyTree:
    """Parameters or gradients, with other values wherever both have one. Each leaf keeps its kind."""

    def replace(path: str, leaf: Any) -> Any:
        if leaf is None or values.get(path) is None:
            return leaf
        old = value_of(leaf)
        new = jax.device_put(values[path], old.sharding if getattr(old, "committed", False) else None)
        return Maybe(new, leaf.present) if isinstance(leaf, Maybe) else new

    flat = flatten(tree, is_gradient)
    return flat.rebuild(map(replace, flat.paths, flat.leaves))


def port_snapshot(params: PyTree, grads: PyTree, state: Any) -> Snapshot:
    """`jax_snapshot` for any optax state, from which it takes Adam's moments under torch's names."""
    if isinstance(state, State):
        return jax_snapshot(params, grads, state)
    snapshot = jax_snapshot(params, grads)
    for node in jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, optax.ScaleByAdamState)):
        if isinstance(node, optax.ScaleByAdamState):
            means, squares = flatten(node.mu).by_path(), flatten(node.nu).by_path()
            for path in means.keys() & snapshot.keys():
                slots = {"exp_avg": np.array(means[path]), "exp_avg_sq": np.array(squares[path])}
                snapshot[path] = dataclasses.replace(snapshot[path], slots=slots)
    return snapshot
