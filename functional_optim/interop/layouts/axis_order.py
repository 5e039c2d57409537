"""Working out a leaf's axes: which are stacked, along which it is split or fused, and their order."""

import math
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from functional_optim.base.types import Shape
from functional_optim.interop.layouts.tensor_mapping import Form
from functional_optim.interop.layouts.tensor_names import TORCH_NAMES, Source, TensorNames
from functional_optim.interop.weights import Weight, class_names

_KERNELS = ("kernel", "lora_a", "lora_b")  # Flax stores these as (inputs, outputs)


class Leaf(NamedTuple):
    """A JAX leaf, with what the user said about it in `axes=` and `stacked=`."""

    path: str
    shape: Shape
    axes: Shape | None
    stacked: Shape
    in_flat_dict: bool

    @property
    def key(self) -> str:
        """The last key of its path."""
        return self.path.rpartition(".")[2]


class Choice(NamedTuple):
    """How a leaf's tensors are laid out: the axis along which they are cut or joined, and the form."""

    axis: int
    part: range | None
    form: Form


def stack_axes(leaf: Leaf, lengths: Sequence[int]) -> Shape | None:
    """The leaf's axis for each number in torch's names, or `None` if its shape does not have `lengths`.

    They are those of `stacked=`, and then the first that remain.
    """
    rank = len(leaf.shape)
    given = [axis + rank * (axis < 0) for axis in leaf.stacked]
    axes = (*given, *(axis for axis in range(rank) if axis not in given))[: len(lengths)]
    valid = len({*axes}) == len(lengths) and all(0 <= axis < rank for axis in axes)
    return axes if valid and [leaf.shape[axis] for axis in axes] == list(lengths) else None


def one_slice(leaf: Leaf, stack: Shape) -> Leaf:
    """The leaf without its stacked axes."""
    return leaf._replace(shape=tuple(size for axis, size in enumerate(leaf.shape) if axis not in stack))


def has_shape_of(leaf: Leaf, source: Source, known: TensorNames) -> bool:
    """Whether the leaf has the source's shape in a usual order, apart from axes of size 1."""
    stack = stack_axes(leaf, [len(numbers) for numbers in source.numbers()])
    if stack is None:
        return False
    weight, layer = known.weights[source.first], one_slice(leaf, stack)
    for order in usual_orders(layer, source.first, weight):
        if _squeezed(weight.shape[axis] for axis in order) == _squeezed(layer.shape):
            return True
    return False


def _squeezed(shape: Iterable[int]) -> list[int]:
    return [size for size in shape if size != 1]


def usual_orders(leaf: Leaf, name: str, weight: Weight) -> list[Shape]:
    """The orders of the tensor's axes that the two frameworks' conventions leave open."""
    same = tuple(range(len(weight.shape)))
    if leaf.axes is not None:
        return [leaf.axes] if len(leaf.axes) == len(same) else []
    if len(same) < 2 or (leaf.in_flat_dict and leaf.path == name):
        return [same]
    flax = (*same[2:], 1, 0)
    layer = weight.layers[name]
    kinds = set(class_names(layer))
    if "_ConvTransposeNd" in kinds:
        return []
    if leaf.key in _KERNELS and not name.endswith(leaf.key):
        if layer is None or kinds & {"Linear", "_ConvNd", "MultiheadAttention"}:
            return [flax]
        return [same] if "Conv1D" in kinds else [same, flax]  # transformers' Conv1D is (in, out) already
    key = name.rpartition(".")[2]
    is_torchs = leaf.key == key or (leaf.key == "weight" and key.endswith("_proj_weight"))
    return [same] if is_torchs or leaf.key in TORCH_NAMES else [same, flax]


def _split_first(leaf: Leaf, source: Shape, axes: Shape) -> Form:
    return Form(source, tuple(leaf.shape[i] for i in np.argsort(axes)), axes, leaf.shape)


def _forms(leaf: Leaf, source: Shape, orders: Sequence[Shape]) -> list[Form]:
    """The forms that fit, of which there should be one."""
    rank = len(leaf.shape)
    forms = [Form(source, source, order, leaf.shape) for order in orders]
    if leaf.axes is not None and len(leaf.axes) == rank > len(source):
        forms = [_split_first(leaf, source, leaf.axes)]
    fitting = [form for form in forms if form.fits]
    is_settled = bool(fitting) and len(orders) == 1
    if leaf.axes is None and len(source) == 2 and len(_squeezed(leaf.shape)) > 2 and not is_settled:
        # Heads first: (heads, inputs, head size), from a matrix whose inputs are its last axis or its first.
        heads: dict[Shape, Shape] = {
            (1, 0): (*range(rank - 2), rank - 1, rank - 2),
            (0, 1): (*range(1, rank - 1), 0, rank - 1),
        }
        for order in orders if len(orders) > 1 or leaf.key in _KERNELS else ():
            if leaf.shape[-2] == source[order[0]] and (form := _split_first(leaf, source, heads[order])).fits:
                fitting.append(form)
    return fitting[:1] if len(_squeezed(leaf.shape)) < 2 else fitting


def _cuts(shapes: Sequence[Shape], share: range | None) -> Iterator[tuple[int, range | None, Shape]]:
    """Yields each axis along which the tensors can be joined, or `share` of the elements be cut out."""
    first = shapes[0]
    if len(shapes) == 1 and share is None:
        yield 0, None, first
        return
    for axis in range(len(first)):
        others = {(*shape[:axis], *shape[axis + 1 :]) for shape in shapes}
        stride = math.prod((*first[:axis], *first[axis + 1 :])) or 1
        if share is None and len(others) == 1 and all(len(shape) == len(first) for shape in shapes):
            yield axis, None, (*first[:axis], sum(shape[axis] for shape in shapes), *first[axis + 1 :])
        elif share is not None and share.start % stride == share.stop % stride == 0:
            part = range(share.start // stride, share.stop // stride)
            yield axis, part, (*first[:axis], len(part), *first[axis + 1 :])


def _outputs_axis(name: str, weight: Weight, is_split: bool) -> int | None:
    """The axis of a layer's outputs, along which projections are fused, if that is known."""
    kinds = class_names(weight.layers[name])
    if "Conv1D" in kinds:
        return len(weight.shape) - 1
    is_known = {"Linear", "_ConvNd"} & {*kinds} or name.endswith("in_proj_weight")
    return 0 if is_known or (len(weight.shape) <= 2 and not is_split) else None


def choose(leaf: Leaf, names: Sequence[str], known: TensorNames, share: range | None) -> Choice:
    """Returns the one way in which the tensors called `names`, or `share` of one, make a leaf or a slice."""
    weight, shapes = known.weights[names[0]], [known.weights[name].shape for name in names]
    orders = usual_orders(leaf, names[0], weight)
    choices = []
    for axis, part, source in _cuts(shapes, share):
        # Without its module, a matrix that is cut along its last axis may be transformers' Conv1D.
        is_doubtful = axis == 1 and len(source) == 2 and leaf.axes is None and weight.layers[names[0]] is None
        forms = _forms(leaf, source, [(0, 1), (1, 0)] if is_doubtful else orders)
        choices += [Choice(axis, part, form) for form in forms]
    outputs = _outputs_axis(names[0], weight, share is not None)
    choices = [choice for choice in choices if choice.axis == outputs] or choices
    if len(choices) == 1:
        return choices[0]
    theirs = ", and ".join(f"{name!r} has {shape}" for name, shape in zip(names, shapes, strict=True))
    if share is None and (size := sum(map(math.prod, shapes))) != math.prod(leaf.shape):
        raise ValueError(
            f"The leaf {leaf.path!r} has shape {leaf.shape}, and torch's {theirs}: {math.prod(leaf.shape)} "
            f"elements against {size}. Build the torch model in the leaf's size, or name another partner "
            "with Layout(names=...)."
        )
    if len({choice.axis for choice in choices}) > 1:
        cause = "It fits along more than one axis. Pass the torch module, which tells the kind of layer"
    elif choices:
        cause = "It fits both as it is and transposed"
    elif orders:
        cause = f"It does not fit with the axes in the order {' or '.join(map(str, orders))}"
    elif leaf.axes is not None and len(leaf.axes) == len(leaf.shape) > len(weight.shape):
        cause = f"No split of the tensor's axes gives that shape in the order {leaf.axes}"
    elif leaf.axes is not None:
        cause = f"The axes {leaf.axes} are for another number of dimensions"
    else:
        cause = "Libraries lay out a transposed convolution in several ways, some of them mirrored"
    raise ValueError(
        f"The leaf {leaf.path!r} has shape {leaf.shape}, and torch's {theirs}. {cause}. "
        f"Give the order with Layout(axes={{{leaf.path!r}: ...}}), or another partner with names=."
    )
