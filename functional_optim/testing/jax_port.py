"""The JAX side of a comparison: its compiled functions, and its values slice by slice."""

import dataclasses
import functools
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
import optax

from functional_optim.base.paths import flatten
from functional_optim.base.types import Grads, PyTree
from functional_optim.engine.optimizer import Optimizer
from functional_optim.engine.state import State
from functional_optim.gradients import differentiation
from functional_optim.gradients.leaves import Maybe, is_gradient, value_of
from functional_optim.gradients.rows import Rows, replaced
from functional_optim.interop.layouts.tensor_mapping import TensorMap
from functional_optim.interop.tensors import chosen_sharding
from functional_optim.jax_compat.stepping import Stepper, has_half_precision, up_to_first_output, values_read
from functional_optim.testing.options import slices_of
from functional_optim.testing.precision import is_array
from functional_optim.testing.snapshot import Snapshot, sliced_snapshot

Loss: TypeAlias = Callable[..., jax.Array | tuple[jax.Array, PyTree]]
"""The port's loss, of the parameters, a batch and perhaps buffers. It may also return `aux`."""

ValueAndGrad: TypeAlias = Callable[[Callable[..., jax.Array]], Callable[..., tuple[jax.Array, Grads]]]


class _Compiled:
    """A jitted function of parameters and inputs. An input that is no array, such as a name, is static."""

    def __init__(self, function: Callable[[PyTree, PyTree], PyTree]) -> None:
        @functools.partial(jax.jit, static_argnums=(2, 3))
        def compiled(
            params: PyTree,
            arrays: list[jax.Array | None],
            others: tuple[Hashable, ...],
            treedef: jax.tree_util.PyTreeDef,
        ) -> PyTree:
            leaves = (other if array is None else array for array, other in zip(arrays, others, strict=True))
            return function(params, treedef.unflatten(leaves))

        self._compiled = compiled

    @staticmethod
    def _split(
        inputs: PyTree,
    ) -> tuple[list[jax.Array | None], tuple[Hashable, ...], jax.tree_util.PyTreeDef]:
        leaves, treedef = jax.tree.flatten(inputs)
        arrays = [leaf if is_array(leaf) else None for leaf in leaves]
        return arrays, tuple(None if is_array(leaf) else leaf for leaf in leaves), treedef

    def __call__(self, params: PyTree, inputs: PyTree) -> PyTree:
        return self._compiled(params, *self._split(inputs))

    def traced(self, params: PyTree, inputs: PyTree) -> tuple[Any, list[jax.Array], PyTree]:
        """The jaxpr, its operands, of which the parameters come first, and an outline of its result."""
        arrays, others, treedef = self._split(inputs)
        traced = self._compiled.trace(params, arrays, others, treedef)
        return traced.jaxpr, list(map(jnp.asarray, jax.tree.leaves((params, arrays)))), traced.out_info


def take_step(
    opt: Optimizer | optax.GradientTransformation, params: PyTree, grads: Grads, state: PyTree
) -> tuple[PyTree, PyTree]:
    """The parameters and the state after one step of our optimizer or of another."""
    if isinstance(opt, Optimizer):
        return opt.step(params, grads, state)
    updates, state = opt.update(grads, state, params)
    return optax.apply_updates(params, updates), state


class JaxPort:
    """The port's functions. `opt` is ours or any optax transformation.

    Their `inputs` are the batch, or the pair of the batch and the buffers if the loss takes those.

    Attributes:
        slices: Our optimizer, resolved against the parameters; `None` for another.
        has_aux: Whether the loss has been seen to return more than the loss and the buffers.
    """

    def __init__(
        self,
        loss: Loss,
        takes_buffers: bool,
        value_and_grad: ValueAndGrad | None,
        opt: Optimizer | optax.GradientTransformation,
        params: PyTree,
        mapping: TensorMap,
    ) -> None:
        self.opt, self.mapping, self.has_aux = opt, mapping, False
        self.slices = slices_of(opt, params)
        self._cuts = {path: mapping.stack(path) for path in mapping.links}

        def whole_loss(params: PyTree, inputs: PyTree) -> Any:
            return loss(params, *inputs) if takes_buffers else loss(params, inputs)

        def only_loss(params: PyTree, inputs: PyTree) -> jax.Array:
            result = whole_loss(params, inputs)
            self.has_aux |= isinstance(result, tuple) and not takes_buffers
            return result[0] if isinstance(result, tuple) else result

        def next_buffers(params: PyTree, inputs: PyTree) -> PyTree:
            batch, buffers = inputs
            return self._buffers_in(loss(params, batch, buffers), buffers)

        default = jax.value_and_grad if self.slices is None else differentiation.value_and_grad
        differentiate = default if value_and_grad is None else value_and_grad
        self._backward = _Compiled(differentiate(only_loss))
        self._our_backward = _Compiled(differentiation.value_and_grad(only_loss))
        self.next_buffers = _Compiled(next_buffers)
        self.aux = _Compiled(lambda params, inputs: whole_loss(params, inputs)[1:])
        self.step = jax.jit(functools.partial(take_step, opt))

    def _buffers_in(self, result: object, buffers: PyTree) -> PyTree:
        """The one part of the loss' `aux` that has the structure of `buffers`."""
        paths = flatten(buffers).paths

        def is_buffers(node: object) -> bool:
            return flatten(node).paths == paths

        parts = jax.tree.leaves(list(result[1:]), is_leaf=is_buffers) if isinstance(result, tuple) else []
        trees = list(filter(is_buffers, parts))
        if len(trees) != 1:
            raise TypeError(
                f"jax_loss returned {len(trees)} trees like buffers=; expected (loss, aux), where aux is or "
                "holds the new buffers once."
            )
        self.has_aux |= len(parts) > 1
        return jax.tree.unflatten(jax.tree.structure(buffers), jax.tree.leaves(trees[0]))

    def backward(self, params: PyTree, inputs: PyTree) -> tuple[np.ndarray, PyTree]:
        """The loss and its gradients."""
        loss, grads = self._backward(params, inputs)
        return np.asarray(loss), grads

    def backward_without_half(self, params: PyTree, inputs: PyTree) -> tuple[np.ndarray, PyTree] | None:
        """`backward` with float32 in place of half precision, or `None` if the port has none."""
        jaxpr, operands, outline = self._backward.traced(params, inputs)
        if not has_half_precision(jaxpr):
            return None
        loss, grads = jax.tree.unflatten(
            jax.tree.structure(outline), Stepper(widen=True).run(jaxpr, operands)
        )
        return np.asarray(loss), grads

    def run_through(self, params: PyTree, inputs: PyTree, stepper: Stepper) -> None:
        """Runs all that the port computes on its way to the loss through `stepper`."""
        jaxpr, operands, _ = self._backward.traced(params, inputs)
        stepper.run(up_to_first_output(jaxpr), operands)

    def reads(self, params: PyTree, inputs: PyTree) -> tuple[set[str], list[np.ndarray]]:
        """The paths of the parameters that the loss reads, and the other arrays that it does."""
        jaxpr, operands, _ = self._backward.traced(params, inputs)
        paths = flatten(params).paths
        read = values_read(jaxpr, [*paths, *operands[len(paths) :]])
        return {x for x in read if isinstance(x, str)}, [x for x in read if not isinstance(x, str)]

    def advice_on_zeros(self, params: PyTree, inputs: PyTree, label: str) -> str:
        """The steps that the port has not yet taken towards skipping the parameter at `label`."""
        link = next(link for link in self.mapping.all_links() if link.label == label)
        steps = []
        _, our_grads = self._our_backward(params, inputs)
        if self.snapshot(params, our_grads)[label].grad is None:
            steps.append("take gradients with fo.value_and_grad, and leave them as they are")
        elif link.stack:
            steps.append("give each slice of this leaf a flag with fo.mask")
        else:
            steps.append("reach it only in a branch of lax.cond or lax.switch, or flag it with fo.mask")
        if self.slices is None:
            steps.append("step with one of fo's optimizers")
        if link.stack and (self.slices is None or not {*link.stack} <= {*self.slices.stack(link).axes}):
            steps.append(f"give the optimizer stacked={{{link.path!r}: {link.stack}}}")
        return f"To skip it, {'; and '.join(steps)}."

    def snapshot(self, params: PyTree, grads: Grads = None, state: optax.OptState | None = None) -> Snapshot:
        """The run under the links' labels. An optax state gives Adam's moments, under torch's names."""
        snapshot = sliced_snapshot(params, grads, state if isinstance(state, State) else None, self._cuts)
        for link in self.mapping.all_links():
            if self.slices and self.slices.owner(link) is None:  # a frozen leaf's gradient is ignored
                snapshot[link.label] = dataclasses.replace(snapshot[link.label], grad=None)
        moments = adam_moments(state)
        for path in moments.get("exp_avg", {}).keys() & self.mapping.links.keys():
            arrays = {name: np.array(leaves[path]) for name, leaves in moments.items()}
            for link in self.mapping.links[path]:
                slots = {name: link.within(array) for name, array in arrays.items()}
                snapshot[link.label] = dataclasses.replace(snapshot[link.label], slots=slots)
        return snapshot


def adam_moments(state: optax.OptState | None) -> dict[str, dict[str, Any]]:
    """The leaves of each moment of `optax.scale_by_adam` inside a state, under torch's name for it."""
    moments: dict[str, dict[str, Any]] = {}
    for node in jax.tree.leaves(state, is_leaf=lambda node: isinstance(node, optax.ScaleByAdamState)):
        if isinstance(node, optax.ScaleByAdamState):
            moments.setdefault("exp_avg", {}).update(flatten(node.mu).by_path())
            moments.setdefault("exp_avg_sq", {}).update(flatten(node.nu).by_path())
    return moments


def with_values(tree: PyTree, mapping: TensorMap, values: Mapping[str, np.ndarray | None]) -> PyTree:
    """Parameters or gradients, with the `values` under the links' labels wherever both have one.

    Each leaf keeps its kind, its flag and its indices.
    """

    def replace(path: str, leaf: Any) -> Any:
        known = {}
        for link in mapping.links.get(path, ()):
            if (value := values.get(link.label)) is not None:
                known[link.label] = value
        if leaf is None or not known:
            return leaf
        old, dtype = value_of(leaf), next(iter(known.values())).dtype
        array = np.zeros(mapping.shapes[path], dtype) if isinstance(old, Rows) else np.array(old, dtype)
        for link in mapping.links[path]:
            if link.label in known:
                link.within(array)[...] = known[link.label]
        if isinstance(old, Rows):
            new: Rows | jax.Array = _rows_of(array, old)
        else:
            new = jax.device_put(array, chosen_sharding(old))
        return Maybe(new, leaf.present) if isinstance(leaf, Maybe) else new

    flat = flatten(tree, is_gradient)
    return flat.rebuild(map(replace, flat.paths, flat.leaves))


def _rows_of(dense: np.ndarray, like: Rows) -> Rows:
    """`dense` at the indices of `like`. A repeated index has the whole row at its first place."""
    indices = np.ravel(like.indices)
    rows, places = np.unique(indices, return_index=True)
    inside = (rows >= 0) & (rows < len(dense))
    values = np.zeros((len(indices), *dense.shape[1:]), dense.dtype)
    values[places[inside]] = dense[rows[inside]]
    return replaced(like, values=values.reshape(np.shape(like.values)))
