"""`Rows` against live sparse tensors."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings

import functional_optim as fo
from functional_optim.backends.choice import pretend
from functional_optim.jax_compat.lowering import Target
from tests.support import require

torch = require("torch")

from tests.equivalence.lockstep import constructor, iterations, programs  # noqa: E402
from tests.equivalence.partial_lockstep import SPARSE_CASES, Tables  # noqa: E402


@pytest.mark.sample(every=3)
@pytest.mark.filterwarnings("ignore:Sparse invariant checks")
@pytest.mark.parametrize("case", SPARSE_CASES, ids=str)
@settings(max_examples=6)
@given(program=programs)
def test_float64(case, program):
    Tables(case).run(program)


def test_the_accelerators_program():
    with pretend(Target("cuda")):
        Tables(SPARSE_CASES[1]).run(iterations(12))


@pytest.mark.sweep
@pytest.mark.usual_compiler
def test_float32(x32):
    Tables(SPARSE_CASES[0], np.float32).run(iterations(12))


def test_rows_that_start_from_none_and_grow():
    everything = ("backward", ["matrix", "scalar", "vector"])
    program = [
        everything,
        ("step",),
        everything,
        ("clip", 0.5, 2.0),
        ("step",),
        ("zero_grad", False),
        ("step",),
    ]
    Tables(SPARSE_CASES[0], carry=False).run(program)


def test_an_embedding_beside_adamw_under_a_scaler():
    rng = np.random.default_rng(0)
    params = {"table": rng.normal(size=(20, 3)), "w": rng.normal(size=3)}
    table = torch.nn.Embedding.from_pretrained(torch.tensor(params["table"]), freeze=False, sparse=True)
    w = torch.nn.Parameter(torch.tensor(params["w"]))
    theirs = [torch.optim.SparseAdam(table.parameters(), lr=0.1), torch.optim.AdamW([w], lr=0.05)]
    opt, scaler = fo.adamw(lr=0.05, groups=[fo.Group("table", fo.sparse_adam(lr=0.1))]), fo.GradScaler()

    @jax.jit
    def step(params, state, scaler_state, ids):
        def loss(p):
            return scaler.scale(jnp.tanh(p["table"][ids] @ p["w"]).sum(), scaler_state)

        return scaler.step(opt, params, fo.grad(loss, sparse="table")(params), state, scaler_state)

    carry = params, opt.init(params), scaler.init()
    for ids in rng.integers(20, size=(10, 2, 3)):
        carry = step(*carry, ids)
        (table(torch.tensor(ids)) @ w).tanh().sum().backward()
        for optimizer in theirs:
            optimizer.step()
            optimizer.zero_grad()
    np.testing.assert_allclose(carry[0]["table"], table.weight.detach(), rtol=0, atol=1e-12)
    np.testing.assert_allclose(carry[0]["w"], w.detach(), rtol=0, atol=1e-12)


@pytest.mark.parametrize(
    ("name", "options", "sparse"),
    [
        ("SparseAdam", {}, False),
        ("Adagrad", {"weight_decay": 0.1}, True),
        ("SGD", {"weight_decay": 0.1}, True),
        ("Adam", {}, True),
        ("RMSprop", {}, True),
    ],
)
def test_what_torch_refuses_is_refused_by_name(name, options, sparse):
    tensor = torch.nn.Parameter(torch.ones(3, 2))
    tensor.grad = torch.ones(3, 2).to_sparse(1) if sparse else torch.ones(3, 2)
    with pytest.raises(RuntimeError, match="(?i)sparse"):
        getattr(torch.optim, name)([tensor], **options).step()
    opt, params = constructor(name)(**options), {"table": jnp.ones((3, 2))}
    grads = {"table": fo.Rows([0, 1, 2], params["table"])} if sparse else params
    with pytest.raises((TypeError, ValueError), match="'table'"):
        opt.step(params, grads, opt.init(params))
