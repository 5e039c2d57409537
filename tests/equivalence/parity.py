"""Measures the distance from PyTorch, and prints docs/parity.md.

python -m tests.equivalence.parity > docs/parity.md
"""

import jax
import numpy as np
import torch

from functional_optim.testing.snapshot import gaps, pairs
from tests.equivalence.lockstep import CASES, Lockstep, constructor, iterations
from tests.equivalence.partial_lockstep import SPARSE_CASES, Tables
from tests.lbfgs import problems as lbfgs
from tests.schedulers import cases as schedulers

STEPS = 100
INTRODUCTION = f"""\
# What matches PyTorch

`python -m tests.equivalence.parity > docs/parity.md` wrote this page, with torch {torch.__version__} and jax
{jax.__version__} on a CPU.

An optimizer's row is the largest distance in any parameter or slot over {STEPS} steps, across the test
suite's configurations. Both sides get the same gradients, which are often absent and sometimes zero. A
scheduler's row is the largest distance in the learning rates, momenta and parameters of two groups. Distances
are relative for values above 1. The tests hold float64 to the tolerance shown, and float32 to 8 roundings for
each operation so far.

| torch | here | float64 | tolerance | float32 |
| --- | --- | --- | --- | --- |"""
NOTES = """\

- Muon orthogonalises in bfloat16, in torch and here, so another order of summation can tip a rounding. Its
  momentum buffer is held to 1e-12.
- LBFGS amplifies rounding, so its row has only short runs, and its tolerance is
  [a multiple of torch's distance from itself](lbfgs.md#how-close-it-is-to-torch).
- torch keeps NAdam's `mu_product` and ASGD's `eta` and `mu` in its default dtype. The float64 figures are
  under `torch.set_default_dtype(torch.float64)`.
- Apex needs CUDA, so `fo.fused_adam` is checked against torch's Adam and AdamW where they agree, and
  against worked values elsewhere."""


def largest_distance(case, dtype):
    run = Tables(case, dtype) if case.name == "SparseAdam" else Lockstep(case, dtype, flags=True)
    largest = 0.0
    for operation in iterations(STEPS):
        for pair in pairs(*run.run([operation]).snapshots()):
            largest = max(
                largest, np.max(gaps(pair.found, pair.expected) / np.maximum(np.abs(pair.expected), 1))
            )
    return largest


def main():
    jax.config.update("jax_enable_x64", True)
    print(INTRODUCTION)
    every = CASES + [case for case in SPARSE_CASES if case.name == "SparseAdam"]
    for name in dict.fromkeys(case.name for case in every):
        cases = [case for case in every if case.name == name]
        double = max(largest_distance(case, np.float64) for case in cases)
        with jax.enable_x64(False):
            single = max(largest_distance(case, np.float32) for case in cases)
        bound = "`lr / 32` a step" if name == "Muon" else "1e-12"
        print(f"| `{name}` | `fo.{constructor(name).__name__}` | {double:.1g} | {bound} | {single:.1g} |")
    distances = []
    for name, options, steps in lbfgs.CASES:
        runs = (run(lbfgs.PROBLEMS[name], options, steps)[0] for run in (lbfgs.our_run, lbfgs.torch_run))
        distances.append(lbfgs.distance(*runs)[-1])
    print(f"| `LBFGS` | `fo.lbfgs` | {max(distances):.1g} | 100 times torch's own | |")
    for case in (*schedulers.CASES, schedulers.SWALR):
        distance = schedulers.largest_difference(case)
        print(f"| `{case.name}` | `fo.schedulers.{case.name}` | {distance:.1g} | 1e-12 | |")
    print(NOTES)


if __name__ == "__main__":
    main()
