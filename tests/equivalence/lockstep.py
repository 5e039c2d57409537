"""Runs one program of life-cycle operations in PyTorch and here, and compares after each operation."""

import dataclasses
import functools

import jax
import numpy as np
from hypothesis import strategies as st

import functional_optim as fo
from functional_optim.testing.snapshot import first_difference, jax_snapshot, torch_snapshot
from tests.support import require, torch_in_double

torch = require("torch")

SHAPES = {"matrix": (6, 4), "scalar": (), "vector": (37,)}
MATRICES = {"matrix": (6, 4), "scalar": (1, 1), "vector": (3, 7)}


def constructor(name):
    return fo.sparse_adam if name == "SparseAdam" else getattr(fo, name.lower())


@dataclasses.dataclass
class Case:
    """One of torch's optimizer classes, with arguments that both sides get."""

    name: str
    options: dict
    fused: bool | None = None

    def __str__(self):
        shown = [f"{k}={v}" for k, v in self.options.items() if k != "lr"] + ["xla"] * (self.fused is False)
        return "-".join([self.name, *shown]).replace(" ", "")

    def ours(self, **shared):
        return constructor(self.name)(**self.options, **shared, fused=self.fused)

    def theirs(self, params):
        return getattr(torch.optim, self.name)(params, **self.options)


_ADAMS = [
    Case("Adam", {"lr": 0.1}),
    Case("Adam", {"lr": 0.1, "weight_decay": 0.1, "amsgrad": True, "maximize": True, "betas": (0.3, 0.6)}),
    Case("Adam", {"lr": 0.1, "weight_decay": 0.1, "decoupled_weight_decay": True, "betas": (0.0, 0.0)}),
    Case("AdamW", {"lr": 0.1, "eps": 1e-3}),
]
CASES = [
    *_ADAMS,
    *(dataclasses.replace(case, fused=False) for case in _ADAMS),
    Case("SGD", {"lr": 0.1, "weight_decay": 0.1}),
    Case("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.5, "maximize": True}),
    Case("SGD", {"lr": 0.1, "momentum": 0.9, "nesterov": True, "weight_decay": 0.1}),
    Case("SGD", {"lr": 0.1, "momentum": 0.9, "dampening": 0.5, "weight_decay": 0.1}, fused=False),
    Case("Adagrad", {"lr": 0.1, "lr_decay": 0.1, "weight_decay": 0.1, "maximize": True}, fused=False),
    Case("Adamax", {"lr": 0.1, "weight_decay": 0.1, "eps": 1e-3}),
    Case("NAdam", {"lr": 0.1, "weight_decay": 0.1, "momentum_decay": 0.1}),
    Case("RAdam", {"lr": 0.1, "weight_decay": 0.1, "decoupled_weight_decay": True, "eps": 1e-3}),
    Case("RAdam", {"lr": 0.1, "betas": (0.5, 0.9)}),
    Case("RMSprop", {"lr": 0.01, "momentum": 0.9, "centered": True, "weight_decay": 0.1, "eps": 1e-3}),
    Case("Adagrad", {"lr": 0.1, "lr_decay": 0.1, "initial_accumulator_value": 0.2, "weight_decay": 0.1}),
    Case("Adadelta", {"rho": 0.8, "weight_decay": 0.1}),
    Case("ASGD", {"lr": 0.1, "lambd": 0.1, "t0": 2, "weight_decay": 0.1}),
    Case("Rprop", {"lr": 0.1, "step_sizes": (0.04, 0.15)}),
    Case("Adafactor", {"lr": 0.5, "weight_decay": 0.1, "d": 1.1}),
    Case("Muon", {"lr": 0.02}),
    Case("Muon", {"lr": 0.02, "nesterov": False, "adjust_lr_fn": "match_rms_adamw", "ns_steps": 3}),
]

_subsets = st.sets(st.sampled_from(sorted(SHAPES))).map(sorted)
_backward = st.tuples(st.just("backward"), _subsets)
_step = st.just(("step",))
_operation = st.one_of(
    _backward,
    _step,
    st.tuples(st.just("zero_grad"), st.booleans()),
    st.tuples(st.just("clip"), st.sampled_from([0.5, 100.0]), st.sampled_from([2.0, np.inf])),
)
# Whole iterations are mixed in, or few programs would step often enough to leave the first-step cases.
_iteration = st.tuples(_backward, _step, st.tuples(st.just("zero_grad"), st.booleans())).map(list)
programs = st.lists(_iteration | _operation.map(lambda op: [op]), min_size=6, max_size=20).map(
    lambda chunks: [operation for chunk in chunks for operation in chunk]
)


def iterations(count, seed=0):
    """A fixed program in which each leaf is often absent, and sometimes zero."""
    rng = np.random.default_rng(seed)
    for _ in range(count):
        yield "backward", [name for name in SHAPES if rng.random() < 0.7]
        yield ("step",)
        yield "zero_grad", bool(rng.random() < 0.7)


@functools.partial(jax.jit, static_argnums=1)
def _zero_grad(grads, set_to_none):
    return fo.zero_grad(grads, set_to_none)


_accumulate = jax.jit(fo.accumulate)


class Lockstep:
    """Both runs. With `flags`, absence is a `Maybe` that holds NaN; without, it is `None`."""

    def __init__(self, case, dtype=np.float64, flags=False, opt=None, shapes=None):
        self.case, self.dtype, self.flags = case, np.dtype(dtype), flags
        self.rng = np.random.default_rng(0)
        self.shapes = shapes or (MATRICES if case.name == "Muon" else SHAPES)
        values = {name: self.draw(name) for name in self.shapes}
        self.tensors = {name: torch.tensor(value, requires_grad=True) for name, value in values.items()}
        self.theirs = case.theirs(list(self.tensors.values()))
        self.opt = opt or case.ours()
        self.params, self.grads = jax.device_put(values), None
        self.state = self.opt.init(self.params)
        self.take_step = self.opt.step
        self.done = []

    def draw(self, name):
        real, imaginary = self.rng.standard_normal((2, *self.shapes[name]))
        return np.asarray(real + 1j * imaginary if self.dtype.kind == "c" else real, self.dtype)

    def backward(self, names):
        new = {name: self.draw(name) for name in names}
        for name, grad in new.items():
            self.tensors[name].backward(torch.tensor(grad))
        if self.flags:
            blank = {name: np.full(shape, np.nan, self.dtype) for name, shape in self.shapes.items()}
            new = {name: fo.Maybe(new.get(name, blank[name]), np.bool_(name in new)) for name in blank}
        self.grads = _accumulate(self.grads, {name: new.get(name) for name in self.shapes})

    def zero_grad(self, set_to_none):
        self.theirs.zero_grad(set_to_none)
        self.grads = _zero_grad(self.grads, set_to_none)

    def clip(self, max_norm, norm_type):
        expected = torch.nn.utils.clip_grad_norm_(self.tensors.values(), max_norm, norm_type)
        self.grads, norm = fo.clip_grad_norm(self.grads, max_norm, norm_type)
        np.testing.assert_allclose(norm, expected, rtol=self.tolerance())

    def step(self):
        with torch_in_double():
            self.theirs.step()
        self.params, self.state = self.take_step(self.params, self.grads, self.state)

    def tolerance(self):
        """1e-12 in float64. In float32, an operation rounds about eight times, and the errors can add up."""
        precision = np.finfo(self.dtype)
        return 1e-12 if precision.bits == 64 else 8 * float(precision.eps) * max(len(self.done), 1)

    def snapshots(self):
        return jax_snapshot(self.params, self.grads, self.state), torch_snapshot(self.tensors, self.theirs)

    def check(self):
        found, expected = self.snapshots()
        if self.case.name == "Muon":
            # Both sides orthogonalise in bfloat16. Another order of summation can round one entry the other
            # way, by 2**-8, and later rounds magnify that about eightfold. The buffers keep the full bound.
            slack = self.theirs.defaults["lr"] * 2**-5 * self.done.count(("step",))
            for name, leaf in found.items():
                np.testing.assert_allclose(leaf.param, expected[name].param, rtol=0, atol=float(slack))
                found[name] = dataclasses.replace(leaf, param=expected[name].param)
        difference = first_difference(found, expected, rtol=self.tolerance(), atol=self.tolerance())
        assert difference is None, f"{difference} After {self.done}"

    def run(self, program):
        for operation in program:
            self.done.append(operation)
            getattr(self, operation[0])(*operation[1:])
            self.check()
        return self
