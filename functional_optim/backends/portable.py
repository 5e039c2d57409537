"""The back end that works on every device and under every transformation. The others refine it."""

import collections
import functools
import operator
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from typing import Any, ClassVar, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np

from functional_optim.backends.interface import Backend, Leaf, Norm, Origins, Place, Update, Updated, Vectors
from functional_optim.backends.parts import Step, in_parts, largest_part, parts_of
from functional_optim.backends.rows import as_dense, update_rows
from functional_optim.backends.spreading import Matrices, transformed
from functional_optim.backends.windowed import in_window, within_window
from functional_optim.base.dtypes import is_finite, no_update, update_between, widened
from functional_optim.base.sharding import keep_shardings, partitioned_by_compiler, resharded_like
from functional_optim.base.stacks import Stack
from functional_optim.gradients.clipping import squared_magnitude
from functional_optim.jax_compat.gates import gated, zeros_unless

Entry: TypeAlias = int | tuple[np.ndarray, jax.Array]
"""A position in the vectors, or an array and the index at which it holds one."""


def entries_of(vectors: Any, entry: Entry, stack: Stack) -> Any:
    """One leaf's entries of a tree of vectors, in the shape of its stack."""
    start = jax.lax.dynamic_slice_in_dim(*entry, 1).reshape(()) if isinstance(entry, tuple) else entry

    def read(vector: jax.Array) -> jax.Array:
        if not vector.ndim:
            return vector
        sliced = jax.lax.dynamic_slice_in_dim(vector, start, stack.size, allow_negative_indices=False)
        return sliced.reshape(stack.shape + vector.shape[1:])

    return jax.tree.map(read, vectors)


def batches(kinds: Iterable[Hashable], size: Callable[[Any], int]) -> Iterator[list[int]]:
    """Splits the positions in `kinds` into lists that are each of one kind, and at most `size(kind)` long."""
    alike = collections.defaultdict(list)
    for i, kind in enumerate(kinds):
        alike[kind].append(i)
    for kind, same in alike.items():
        yield from (same[at : at + size(kind)] for at in range(0, len(same), size(kind)))


class Portable(Backend):
    """Plain XLA. It computes every update, and selects the old values where `go` is false."""

    leaves_per_reduction: ClassVar[int] = 1

    def update(
        self, task: Update, vectors: Vectors, leaves: Sequence[Leaf], origins: Origins
    ) -> list[Updated]:
        largest = largest_part(leaves, self.devices or 1)
        if task.stages and self.devices and self.devices > 1:
            leaves = self._with_stages_run(task, vectors, leaves, self.devices)
        # The entry is an argument, so that leaves of one shape are traced once.
        one_leaf = self._traced_once(functools.partial(self._update_leaf, task, largest))
        results = {
            i: one_leaf(task.places[i]._replace(entry=0), visible, entry, leaf)
            for i, leaf, visible, entry in self.visit(task.places, vectors, leaves, origins)
        }
        return [results[i] for i in range(len(leaves))]

    def _with_stages_run(
        self, task: Update, vectors: Vectors, leaves: Sequence[Leaf], devices: int
    ) -> list[Leaf]:
        """The leaves with their `transformed` matrices, each of which one device has computed whole."""
        assert task.stages is not None
        prepare = self._traced_once(functools.partial(_prepared, task.stages.prepare))
        transform = jax.jit(task.stages.transform, inline=self.embedded)
        matrices = {}
        for i, (place, leaf) in enumerate(zip(task.places, leaves, strict=True)):
            if leaf.param.size:
                entries = entries_of(vectors, place.entry, place.stack)
                entries, part, stack = within_window(entries, leaf, place.stack)
                array = prepare(Place(0, stack, place.skipped), entries, part)
                # Left free, the compiler would move the gradient and the state, and not this smaller array.
                matrices[i] = Matrices(keep_shardings(array, _most_sharded(part)), stack.axes, entries.values)

        # Single matrices of one kind go together, one to a device. A stack is a kind of its own.
        def kind(i: int) -> Hashable:
            array, axes, _ = matrices[i]
            is_single = all(array.shape[axis] == 1 for axis in axes)
            return (jax.typeof(array), axes, leaves[i].param.dtype) if is_single else i

        positions = list(matrices)
        results: dict[int, jax.Array] = {}
        for batch in batches(map(kind, positions), lambda _: devices):
            group = [positions[at] for at in batch]
            if arrays := transformed(transform, [matrices[i] for i in group]):
                results.update(zip(group, arrays, strict=True))
        return [leaf._replace(transformed=results.get(i)) for i, leaf in enumerate(leaves)]

    def _traced_once(self, function: Callable[..., Any]) -> Callable[..., Any]:
        # In a part of a GPU's program that runs on the host, XLA aborts on a function that is called twice.
        return jax.jit(function, static_argnums=0, inline=self.embedded)

    def visit(
        self, places: Sequence[Place], vectors: Vectors, leaves: Sequence[Leaf], origins: Origins
    ) -> Iterator[tuple[int, Leaf, Vectors, Entry]]:
        """Yields each leaf's position, its arrays, the vectors that it reads, and its entry in those."""
        # XLA reuses one compiled loop for all leaves of a shape, but only if it has not folded each leaf's
        # entry into the loop as a constant. It folds a scalar, even behind a barrier if the program is
        # sharded, but it does not fold an array. So the entry is read from an array, at an index that is
        # always 0 but that XLA cannot know.
        number = (
            next(vector for vector in jax.tree.leaves(vectors) if vector.ndim).ravel()[:1].astype("float32")
        )
        zero = jnp.any(number < number).astype("uint32")
        for i, (place, leaf) in enumerate(zip(places, leaves, strict=True)):
            yield i, leaf, vectors, (np.array([place.entry, place.entry + 1], "uint32"), zero)

    def skips(self, task: Update, place: Place, leaf: Leaf) -> bool:
        """Whether `skipping` is to guard this leaf. If not, its update is computed whatever `go` says."""
        return False

    def skipping(self, go: jax.Array, take: Callable[[Leaf], Updated], leaf: Leaf, old: Updated) -> Updated:
        """Returns `take(leaf)` if `go` is true, and otherwise `old`, without the work."""
        raise NotImplementedError(f"{type(self).__name__} skips leaves, and so must define skipping.")

    def apart(self, update: Callable[[Leaf], Updated], part: Leaf, is_true: jax.Array) -> Updated:
        """Returns `update(part)`, in a way that keeps XLA from fusing it with the writes of its results."""
        return update(part)  # the barrier that follows is enough

    def _update_leaf(
        self, task: Update, largest: int, place: Place, vectors: Vectors, entry: Any, leaf: Leaf
    ) -> Updated:
        entries = entries_of(vectors, entry, place.stack)
        if (window := leaf.window) is None:
            return self._update_shards(task, largest, place, entries, leaf)

        def update_part(entries: Vectors, part: Leaf, stack: Stack) -> Updated:
            # A part is small beside its leaf, so it is not cut again, and is not worth a loop that skips it.
            skipped = "rarely" if place.skipped == "often" else place.skipped
            update = functools.partial(self._update_shards, task, None, Place(0, stack, skipped), entries)
            return self.apart(update, part, is_true=window.start >= 0)

        return in_window(update_part, entries, leaf, place.stack)

    def _update_shards(
        self, task: Update, largest: int | None, place: Place, entries: Vectors, leaf: Leaf
    ) -> Updated:
        def run(entries: Vectors, leaf: Leaf) -> Updated:
            # A stack may be sharded over its slices, and a gather from it would need a collective.
            if leaf.indices is not None and not (self.sharded and place.stack.axes):
                return update_rows(task, place.stack, entries, leaf)
            return self._update_dense(task, largest, place, entries, _densified(leaf))

        leaf = _sharded_like_state(leaf)
        return partitioned_by_compiler(run, (entries, leaf), like=(leaf.param, leaf.slots))

    def _update_dense(
        self, task: Update, largest: int | None, place: Place, entries: Vectors, leaf: Leaf
    ) -> Updated:
        """`largest` is the most elements to update at once, or `None` to take the leaf whole."""

        def unchanged(leaf: Leaf) -> Updated:
            if task.as_updates:
                return no_update(leaf.param, leaf.form.update_dtype), leaf.slots
            return leaf.param, leaf.slots

        def updated(entries: Vectors, leaf: Leaf, stack: Stack) -> Updated:
            new, slots = task.apply(entries, leaf, stack)
            if task.as_updates:
                return update_between(leaf.param, new, leaf.form.update_dtype), slots
            return new, slots

        def selected(entries: Vectors, leaf: Leaf, stack: Stack) -> Updated:
            def select(new: jax.Array, old: jax.Array) -> jax.Array:
                return jnp.where(
                    stack.within(new.ndim, leaf.param.ndim).against(entries.go, new.ndim), new, old
                )

            new = updated(entries, _zeroed_where_skipped(entries, leaf, stack), stack)
            return jax.tree.map(select, new, unchanged(leaf))

        def over_leaf(step: Step, leaf: Leaf) -> Updated:
            if largest is not None and self.devices and (parts := parts_of(leaf, largest, self.devices)):
                return in_parts(step, parts, entries, leaf, place.stack, unchanged(leaf))
            return step(entries, leaf, place.stack)

        if place.skipped == "never":
            return over_leaf(updated, leaf)
        if self.skips(task, place, leaf):
            return self.skipping(entries.go, functools.partial(over_leaf, updated), leaf, unchanged(leaf))
        return over_leaf(selected, leaf)

    def norm(
        self, task: Norm, grads: Sequence[jax.Array], present: jax.Array, factor: jax.Array | None
    ) -> tuple[jax.Array, jax.Array]:
        kinds = [
            (grad.shape, grad.dtype, place.stack) for grad, place in zip(grads, task.places, strict=True)
        ]
        reduce = self._traced_once(_reduce)
        parts = []
        for batch in batches(kinds, lambda _: self.leaves_per_reduction):
            stack, entries = task.places[batch[0]].stack, [task.places[i].entry for i in batch]
            parts.append(reduce(stack, [grads[i] for i in batch], entries, present, factor))
        squares, finite = jnp.zeros((), task.dtype), jnp.ones((), bool)
        if task.squares:
            squares = jnp.sum(jnp.stack([part.astype(task.dtype) for part, _ in parts]))
        if task.finite:
            finite = jnp.all(jnp.stack([part for _, part in parts]))
        return squares, finite


def _most_sharded(leaf: Leaf) -> jax.Array:
    return next((slot for slot in leaf.slots.values() if slot.shape == leaf.param.shape), leaf.param)


def _sharded_like_state(leaf: Leaf) -> Leaf:
    """Where the state is sharded more finely than the parameter, each device updates its part of both."""
    model = _most_sharded(leaf)
    grad = resharded_like(leaf.grad, model) if leaf.indices is None else leaf.grad
    return leaf._replace(param=resharded_like(leaf.param, model), grad=grad)


def _densified(leaf: Leaf) -> Leaf:
    if leaf.indices is None:
        return leaf
    return leaf._replace(grad=as_dense(leaf.indices, leaf.grad, leaf.param), indices=None)


def _zeroed_where_skipped(entries: Vectors, leaf: Leaf, stack: Stack) -> Leaf:
    # Zeroing the gradient keeps an absent NaN out of derivatives too. The gate tells an outer `fo.grad` that
    # a skipped leaf does not depend on its gradient, which may be another's buffer.
    grad = zeros_unless(stack.against(entries.go, leaf.grad.ndim), gated(entries.go.any(), leaf.grad))
    return leaf._replace(grad=grad)


def _prepared(
    prepare: Callable[[Vectors, Leaf, Stack], jax.Array], place: Place, entries: Vectors, leaf: Leaf
) -> jax.Array:
    """`Stages.prepare`, on the gradient that the leaf's update will get."""

    def run(entries: Vectors, leaf: Leaf) -> jax.Array:
        leaf = _densified(leaf)
        if place.skipped != "never":
            leaf = _zeroed_where_skipped(entries, leaf, place.stack)
        return prepare(entries, leaf, place.stack)

    leaf = _sharded_like_state(leaf)
    return partitioned_by_compiler(run, (entries, leaf), like=leaf.param)


def _reduce(
    stack: Stack, grads: list[jax.Array], entries: list[int], present: jax.Array, factor: jax.Array | None
) -> tuple[jax.Array, jax.Array]:
    flags = [stack.against(entries_of(present, entry, stack), grads[0].ndim) for entry in entries]
    values = [widened(zeros_unless(flag, grad)) for grad, flag in zip(grads, flags, strict=True)]
    scaled = (value if factor is None else value * factor.astype(value.dtype) for value in values)
    # Finiteness is not read from the norm, which a finite gradient can overflow.
    checks = (is_finite(grad) | ~flag for grad, flag in zip(grads, flags, strict=True))
    finite = functools.reduce(operator.and_, checks)
    return jnp.sum(functools.reduce(operator.add, map(squared_magnitude, scaled))), jnp.all(finite)
