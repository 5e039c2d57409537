"""Life-cycle programs for stacks, against a `ModuleList`, and for `Rows`, against sparse tensors."""

import jax
import numpy as np

import functional_optim as fo
from functional_optim.testing.snapshot import Leaf
from tests.equivalence.lockstep import SHAPES, Case, Lockstep, _accumulate, torch

SPARSE_CASES = [
    Case("SparseAdam", {"lr": 0.1}),
    Case("SparseAdam", {"lr": 0.1, "betas": (0.3, 0.6), "eps": 1e-3, "maximize": True}),
    Case("SGD", {"lr": 0.1}),
    Case("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.5, "maximize": True}),
    Case("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True}),
    Case("Adagrad", {"lr": 0.1}),
    Case("Adagrad", {"lr": 0.1, "lr_decay": 0.1, "initial_accumulator_value": 0.2, "maximize": True}),
]


def _array(tensor):
    return (tensor.to_dense() if tensor.is_sparse else tensor).detach().numpy().copy()


class _InParts(Lockstep):
    """Each leaf of `leaves` has a shape and stacked axes. torch has a parameter for each slice.

    With `carry`, the gradients are summed into `fo.absent_like`. Without, they start from `None`.
    """

    leaves: dict
    sparse: tuple

    def __init__(self, case, dtype=np.float64, carry=True):
        self.case, self.dtype, self.rng, self.done = case, np.dtype(dtype), np.random.default_rng(0), []
        self.shapes = {name: shape for name, (shape, _) in self.leaves.items()}
        values = {name: self.draw(name) for name in self.leaves}
        self.tensors = {
            key: torch.nn.Parameter(torch.tensor(part)) for key, part in self.split(values).items()
        }
        self.modules = torch.nn.ModuleList(torch.nn.ParameterList([p]) for p in self.tensors.values())
        self.theirs = case.theirs(self.modules.parameters())
        stacked = {name: axes for name, (_, axes) in self.leaves.items() if axes}
        self.opt = case.ours(stacked=stacked)
        self.params = jax.device_put(values)
        self.state, self.take_step = self.opt.init(self.params), self.opt.step
        told = {"stacked": stacked, "rows": {self.sparse: 100}}
        self.grads = self.empty = fo.absent_like(self.params, **told) if carry else None

    def stack(self, name):
        shape, axes = self.leaves[name]
        return tuple(shape[axis] for axis in axes)

    def split(self, tree):
        """Each slice of each leaf, under the leaf's name and the slice's index."""
        return {
            (name, index): np.moveaxis(np.asarray(leaf), axes, range(len(axes)))[index]
            for name, leaf in tree.items()
            for axes in [self.leaves[name][1]]
            for index in np.ndindex(self.stack(name))
        }

    def flags(self, name, flags):
        """Flags of the stack's shape, in the form that `Maybe` takes."""
        shape, axes = self.leaves[name]
        axes = [axis % len(shape) for axis in axes]
        return flags.reshape(
            [shape[axis] if axis in axes else 1 for axis in range(max(axes, default=-1) + 1)]
        )

    def draw_rows(self, name, present):
        """Six entries: some repeated, some unused and NaN, one perhaps zero, and at times none used."""
        length, *row = self.shapes[name]
        indices = self.rng.choice([-1, -1, *range(length if self.rng.random() < 0.9 else 0)], 6)
        values = self.rng.standard_normal((6, *row)).astype(self.dtype)
        values[0] *= self.rng.random() < 0.7
        used = (indices >= 0) & present
        values[~used] = np.nan
        return fo.Maybe(fo.Rows(indices, values, length), np.bool_(present)), indices[used], values[used]

    def backward(self, names):
        # The programs name three leaves. Each of ours follows one of them.
        chosen = {name: list(SHAPES)[i % 3] in names for i, name in enumerate(self.leaves)}
        new = {name: self.backward_into(name, present) for name, present in chosen.items()}
        if self.empty is None:
            new = {name: grad if chosen[name] else None for name, grad in new.items()}
            new.update({name: new[name] and new[name].value for name in self.sparse})
        self.grads = _accumulate(self.grads, new)

    def zero_grad(self, set_to_none):
        super().zero_grad(set_to_none)
        self.grads = self.empty if set_to_none else self.grads

    def run(self, program):
        """Compares after each step and at the end. That covers the gradients too, at a third of the cost."""
        for operation in program:
            self.done.append(operation)
            getattr(self, operation[0])(*operation[1:])
            if operation == ("step",):
                self.check()
        self.check()
        return self

    def snapshots(self):
        dense, present = _densify(self.grads, self.params)
        counts = jax.device_get(self.opt.step_counts(self.params, self.state))
        grads, flags = self.split(dense), self.split(self.spread(present))
        slots = {
            slot: self.split({k: v for k, v in tree.items() if v is not None})
            for slot, tree in self.state.slots.items()
        }
        scalars = jax.device_get(self.state.scalars)
        found, expected = {}, {}
        for place, (key, param) in enumerate(sorted(self.split(self.params).items())):
            own = {slot: parts[key] for slot, parts in slots.items() if key in parts}
            own.update({name: vector[place] for name, vector in scalars.items()})
            grad = grads[key] if flags[key].any() else None
            found[str(key)] = Leaf(param, grad, int(counts[key[0]][key[1]]), own)
            expected[str(key)] = self.their_leaf(self.tensors[key])
        return found, expected

    def spread(self, present):
        return {
            name: np.broadcast_to(np.reshape(flag, flag.shape + (1,) * (len(shape) - flag.ndim)), shape)
            for name, flag in jax.device_get(present).items()
            for shape in [self.shapes[name]]
        }

    def their_leaf(self, tensor):
        state = self.theirs.state.get(tensor, {})
        listed = tensor.grad is not None and not (tensor.grad.is_sparse and tensor.grad._nnz() == 0)
        return Leaf(
            _array(tensor),
            _array(tensor.grad) if listed else None,
            None if self.case.name in ("SGD", "Muon") else int(state.get("step", 0)),
            {name: _array(slot) for name, slot in state.items() if name != "step" and slot is not None},
        )


_densify = jax.jit(fo.densify)


class Stacks(_InParts):
    """Stacks along several axes, with flags or with `Rows`, beside a plain leaf."""

    MATRICES = {
        "experts": ((3, 6, 4), (0,)),
        "grid": ((2, 3, 2, 4), (0, 2)),
        "heads": ((4, 3, 5), (0,)),
        "layers": ((3, 2, 7), (1,)),
        "plain": ((6, 4), ()),
    }
    OTHERS = {"gains": ((3,), (0,)), "trailing": ((5, 2), (-1,))}
    sparse = ("heads",)

    def __init__(self, case, *args, **options):
        self.leaves = self.MATRICES | ({} if case.name == "Muon" else self.OTHERS)
        super().__init__(case, *args, **options)

    def backward_into(self, name, present):
        if name in self.sparse:
            grad, indices, values = self.draw_rows(name, present)
            for index, value in zip(indices, values, strict=True):
                self.tensors[name, (index,)].backward(torch.tensor(value))
            return grad
        value, flags = self.draw(name), np.asarray((self.rng.random(self.stack(name)) < 0.6) & present)
        for key, part in self.split({name: value}).items():
            if flags[key[1]]:
                self.tensors[key].backward(torch.tensor(part))
        flags = self.flags(name, flags)
        return fo.Maybe(np.where(self.spread({name: flags})[name], value, np.nan), flags)

    def zero_grad(self, set_to_none):
        super().zero_grad(set_to_none)
        for (name, _), tensor in self.tensors.items():
            if name in self.sparse:  # zeroed Rows list no slice
                tensor.grad = None


class Tables(_InParts):
    """Tables whose rows are scalars, vectors and matrices."""

    leaves = {"bias": ((5,), ()), "table": ((9, 4), ()), "wide": ((4, 2, 3), ())}
    sparse = tuple(leaves)

    def backward_into(self, name, present):
        grad, indices, values = self.draw_rows(name, present)
        if present:
            sparse = torch.sparse_coo_tensor(indices[None], values, self.shapes[name], check_invariants=True)
            self.tensors[name, ()].backward(sparse)
        return grad

    def clip(self, max_norm, norm_type):
        """torch has no norm of a sparse tensor, so its norm of the dense ones is given to its clipping."""
        grads = [p.grad.to_dense() for p in self.tensors.values() if p.grad is not None]
        expected = torch.nn.utils.get_total_norm(grads, norm_type)
        torch.nn.utils.clip_grads_with_norm_(self.tensors.values(), max_norm, expected, foreach=False)
        self.grads, norm = fo.clip_grad_norm(self.grads, max_norm, norm_type)
        np.testing.assert_allclose(norm, expected, rtol=self.tolerance())
