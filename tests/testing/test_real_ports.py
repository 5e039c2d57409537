"""The kit on what real ports have: buffers, stacks, tables, several optimizers and half precision."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import functional_optim as fo
from functional_optim import interop, testing
from tests.support import require

torch = require("torch")
linen = require("flax.linen")
nn = torch.nn

BATCHES = list(np.random.default_rng(0).normal(1, 2, size=(2, 6, 3)))


def verdict(report):
    return report.step, report.kind, report.path, report.cause


def with_batch_norm(with_buffers=True, **options):
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(3, 4), nn.BatchNorm1d(4))
    norm = linen.BatchNorm(**{"use_running_average": False, **options})
    port = linen.Sequential([linen.Dense(4), norm])
    like = port.init(jax.random.key(0), BATCHES[0].astype("float32"))

    def jax_loss(params, x, stats=like["batch_stats"]):
        y, changed = port.apply({"params": params, "batch_stats": stats}, x, mutable=["batch_stats"])
        return jnp.sin(y).mean(), (changed, y)

    def torch_loss(model, x):
        return (y := model(x)).sin().mean(), y

    arguments = {
        "layout": interop.Layout(like["params"]),
        "buffers": like["batch_stats"] if with_buffers else None,
    }
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    return testing.compare(model, optimizer, torch_loss, jax_loss, fo.sgd(0.1), BATCHES, **arguments)


@pytest.mark.parametrize(("momentum", "weight"), [(0.99, 0.01), (0.1, 0.9)])
def test_the_wrong_batch_norm_momentum_is_named(momentum, weight, x32):
    report = with_batch_norm(momentum=momentum)
    assert verdict(report) == (1, "buffer", "layers_1.mean", "batch-norm-momentum")
    assert f"weight of {weight}, and torch 0.1" in report.message and "momentum=0.9." in report.message


def test_the_right_momentum_passes_and_the_report_says_what_it_accepted_and_skipped(x32):
    report = with_batch_norm(momentum=0.9)
    assert report.ok and "biased variance" in report.notes[0]
    assert not report.unchecked
    report = with_batch_norm(with_buffers=False, momentum=0.99)
    assert report.ok and "Not checked: the buffers '1.running_mean', '1.running_var'" in report.message


def test_a_buffer_that_the_port_does_not_update():
    model = nn.Linear(3, 1, bias=False)
    model.register_buffer("seen", torch.zeros(3))

    def torch_loss(model, x):
        model.seen = model.seen + x.sum(0)
        return model(x).sum()

    def compare(update):
        def jax_loss(params, x, buffers):
            return (x @ params["weight"].T).sum(), update(buffers, x)

        run = model, torch.optim.SGD(model.parameters()), torch_loss
        return testing.compare(*run, jax_loss, fo.sgd(), BATCHES, buffers={"seen": np.zeros(3)})

    report = compare(lambda buffers, x: {"seen": buffers["seen"] + x.sum(0)})
    assert report.ok and not report.unchecked and not report.notes
    assert verdict(compare(lambda buffers, x: buffers)) == (1, "buffer", "seen", "stale-buffer")
    with pytest.raises(TypeError, match="returned 0 trees like buffers="):
        compare(lambda buffers, x: x)


def experts(opt, flagged):
    """Three experts in a `ModuleList`, and in JAX one stack along axis 1. Each batch uses one."""
    torch.manual_seed(0)
    model = nn.ModuleDict({"experts": nn.ModuleList(nn.Linear(3, 2, bias=False) for _ in range(3))}).double()
    layout = interop.Layout({"experts": {"kernel": np.zeros((3, 3, 2))}}, stacked={"*": 1})

    def value_and_grad(loss):
        def run(params, batch):
            value, grads = fo.value_and_grad(loss)(params, batch)
            return value, fo.mask(grads, (jnp.arange(3) == batch[1])[None]) if flagged else grads

        return run

    return testing.compare(
        model,
        torch.optim.AdamW(model.parameters()),
        lambda model, batch: model["experts"][batch[1]](batch[0]).sin().sum(),
        lambda params, batch: jnp.sin(batch[0] @ params["experts"]["kernel"][:, batch[1]]).sum(),
        opt,
        [(BATCHES[0], np.array(index)) for index in (0, 1, 0)],
        layout=layout,
        value_and_grad=value_and_grad,
    )


def test_a_stack_is_compared_slice_by_slice_and_only_the_missing_steps_are_advised():
    report = experts(fo.adamw(stacked={"*": 1}), flagged=True)
    assert report.ok and report.distances[-1] < 1e-15
    assert report.unchecked == ("the training of 'experts.kernel[2]', which no batch gave a gradient",)
    report = experts(fo.adamw(stacked={"*": 1}), flagged=False)
    assert verdict(report) == (1, "presence", "experts.kernel[1]", "zeros-for-none")
    assert "fo.mask" in report.message
    assert not any(advice in report.message for advice in ("stacked=", "value_and_grad", "fo's optimizers"))
    report = experts(optax.adamw(1e-3, weight_decay=1e-2), flagged=False)
    assert "stacked={'experts.kernel': (1,)}" in report.message and "fo's optimizers" in report.message


def test_advice_leaves_out_what_the_port_already_does():
    model = nn.ParameterDict({"a": torch.ones(1), "b": torch.ones(1)})
    run = model, torch.optim.AdamW(model.parameters()), lambda model, _: model["a"].sum()

    def advice(loss, **arguments):
        return testing.compare(*run, loss, fo.adamw(), [np.array(True)], **arguments).message

    message = advice(lambda p, first: jnp.where(first, p["a"], p["b"]).sum())
    assert "lax.cond" in message and "value_and_grad" not in message and "fo's optimizers" not in message
    message = advice(lambda p, _: p["a"].sum(), value_and_grad=jax.value_and_grad)
    assert "fo.value_and_grad" in message and "fo's optimizers" not in message


def test_rows_and_several_optimizers_with_their_schedulers():
    torch.manual_seed(0)
    model = nn.ModuleDict(
        {"table": nn.Embedding(5, 3, sparse=True), "head": nn.Linear(3, 1, bias=False)}
    ).double()
    optimizers = [
        torch.optim.SparseAdam(model["table"].parameters(), 0.1),
        torch.optim.NAdam(model["head"].parameters()),
    ]
    schedulers = [torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5) for optimizer in optimizers]

    def value_and_grad(_):
        def run(params, ids):
            loss = lambda rows, head: jnp.sin(rows @ head.T).sum()  # noqa: E731
            value, (rows, head) = jax.value_and_grad(loss, (0, 1))(
                params["table.weight"][ids], params["head.weight"]
            )
            return value, {"table.weight": fo.Rows(ids, rows), "head.weight": head}

        return run

    def compare(lr):
        opt = fo.nadam(
            groups=[fo.Group("table.*", fo.sparse_adam(lr))], scheduler=fo.schedulers.ExponentialLR(0.5)
        )
        run = model, optimizers, lambda model, ids: model["head"](model["table"](ids)).sin().sum()
        batches = np.array([[1, 3, 1], [0, 1, 4]])
        return testing.compare(*run, None, opt, batches, scheduler=schedulers, value_and_grad=value_and_grad)

    assert compare(0.1).ok
    report = compare(0.2)
    assert (
        verdict(report) == (1, "update", "table.weight", "hyperparameters") and "lr is 0.2" in report.message
    )


def linear(dtype=torch.float32, torch_loss=None, cast=lambda x: x, scale=1.0, **options):
    torch.manual_seed(0)
    model = nn.Linear(3, 8, bias=False).to(dtype)

    def jax_loss(params, x):
        return scale * jnp.square(cast(x) @ cast(params["weight"]).T).astype(x.dtype).mean()

    run = (
        model,
        torch.optim.Adam(model.parameters()),
        torch_loss or (lambda model, x: model(x).square().mean()),
    )
    return testing.compare(*run, jax_loss, fo.adam(**options), BATCHES)


def to_bfloat16(x):
    return x.astype(jnp.bfloat16)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_parameters_are_compared_as_sharply_as_float32(dtype, x32):
    report = linear(dtype, master_weights=True)
    assert report.ok and not report.notes and "both sides stepped in float32" in report.unchecked[0]
    assert linear(dtype, scale=1.001).cause == "scale"


def test_a_port_that_computes_in_half_precision_widens_the_tolerance_but_not_for_the_optimizer(x32):
    report = linear(torch.bfloat16, cast=to_bfloat16)
    assert report.ok and "jax_loss computes in half precision" in report.notes[0]
    assert linear(torch.bfloat16, cast=to_bfloat16, lr=1.01e-3).cause == "hyperparameters"


def test_rounded_moments_are_not_taken_for_other_options(x32):
    assert "moment_dtype=bfloat16 rounds the moments" in linear(moment_dtype=jnp.bfloat16).message


def test_a_pass_under_autocast_must_be_waived(x32):
    def torch_loss(model, x):
        with torch.autocast("cpu", torch.bfloat16):
            return model(x).float().square().mean()

    report = linear(torch_loss=torch_loss, cast=to_bfloat16)
    assert report.ok
    with pytest.raises(AssertionError, match="hide in the rounding of bfloat16(.|\n)*half-precision"):
        report.check()


def test_products_are_exact_during_a_comparison_and_the_settings_come_back(request):
    seen = []

    def torch_loss(model, x):
        seen.append((torch.backends.cuda.matmul.fp32_precision, torch.backends.cudnn.conv.fp32_precision))
        return model(x).square().mean()

    def cast(x):
        seen.append(jax.config.jax_default_matmul_precision)
        return x

    matmul = torch.backends.cuda.matmul
    request.addfinalizer(functools.partial(setattr, matmul, "fp32_precision", matmul.fp32_precision))
    matmul.fp32_precision = "tf32"
    with jax.default_matmul_precision("tensorfloat32"):
        assert linear(torch_loss=torch_loss, cast=cast).ok
    assert set(seen) == {("ieee", "ieee"), "highest"}
    assert torch.backends.cuda.matmul.fp32_precision == torch.backends.cudnn.conv.fp32_precision == "tf32"
