"""Times one DP-SGD step beside Opacus and jax_privacy, on an MLP and a small CNN.

A step is the forward pass, per-example gradients, clipping, noise and SGD, in float32. All sides start from
the same weights and batch, and must agree on a step without noise before they are timed.

    python -m benchmarks.private_step [--model mlp|cnn] [--batch-size 256] [--rounds 9]
"""

import argparse
import copy
import functools
import secrets
import sys
import warnings
from collections.abc import Callable
from typing import Any
from unittest import mock

import jax
import jax.numpy as jnp
import jax_privacy
import numpy as np
import optax
import torch
from opacus.grad_sample import GradSampleModule, GradSampleModuleFastGradientClipping
from opacus.optimizers import DPOptimizer, DPOptimizerFastGradientClipping
from opacus.utils.fast_gradient_clipping_utils import DPLossFastGradientClipping
from torch import nn

import functional_optim as fo
from benchmarks.timing import Contender, report
from functional_optim import privacy
from functional_optim.jax_compat import cpu_windows

LR, CLIP = 0.1, 1.0

Params = dict[str, Any]
Step = Callable[[], Params]
"""Queues a step, and returns the parameters in the layout of its own framework."""


def torch_model(name: str) -> nn.Module:
    """An MLP of 269,322 parameters, or the CNN of Opacus' MNIST example, of 26,010."""
    if name == "mlp":
        dense = (nn.Linear(784, 256), nn.ReLU(), nn.Linear(256, 256), nn.ReLU(), nn.Linear(256, 10))
        return nn.Sequential(nn.Flatten(), *dense)
    return nn.Sequential(
        *(nn.Conv2d(1, 16, 8, 2, padding=3), nn.ReLU(), nn.MaxPool2d(2, 1)),
        *(nn.Conv2d(16, 32, 4, 2), nn.ReLU(), nn.MaxPool2d(2, 1)),
        *(nn.Flatten(), nn.Linear(512, 32), nn.ReLU(), nn.Linear(32, 10)),
    )


def to_jax(params: Params) -> Params:
    """torch's weights in Flax's layouts."""
    axes = {1: (0,), 2: (1, 0), 4: (2, 3, 1, 0)}
    return {name: jnp.array(p.detach().numpy().transpose(axes[p.ndim])) for name, p in params.items()}


def jax_loss(model: nn.Module, params: Params, example: Any) -> jax.Array:
    """The same network in JAX, on one image with its channels last."""
    x, label = example
    x = x[None]
    for index, layer in model.named_children():
        if isinstance(layer, nn.Linear):
            x = x @ params[f"{index}.weight"] + params[f"{index}.bias"]
        elif isinstance(layer, nn.Conv2d):
            padding, layout = [(p, p) for p in layer.padding], ("NHWC", "HWIO", "NHWC")
            weight, bias = params[f"{index}.weight"], params[f"{index}.bias"]
            x = (
                jax.lax.conv_general_dilated(x, weight, layer.stride, padding, dimension_numbers=layout)
                + bias
            )
        elif isinstance(layer, nn.MaxPool2d):
            x = jax.lax.reduce_window(x, -jnp.inf, jax.lax.max, (1, 2, 2, 1), (1, 1, 1, 1), "VALID")
        elif isinstance(layer, nn.Flatten):
            x = x.transpose(0, 3, 1, 2).reshape(1, -1)
        else:
            x = jax.nn.relu(x)
    return -jax.nn.log_softmax(x[0])[label]


def jax_runner(step: Callable[..., Any], params: Params, state: Any, images: Any, labels: Any) -> Step:
    """Compiles `step` with donation, and threads its results through the calls."""
    compiled, carry = jax.jit(step, donate_argnums=(0, 1)), [params, state]
    batch = (jnp.asarray(images.transpose(0, 2, 3, 1)), jnp.asarray(labels, jnp.int32))

    def run() -> Params:
        *carry[:], _ = compiled(*carry, batch)
        return carry[0]

    return run


def ours(model: nn.Module, noise: float, images: Any, labels: Any) -> Step:
    """With a mask, as the sampler's batches have."""
    dp = privacy.make_private(
        fo.sgd(lr=LR),
        noise_multiplier=noise,
        max_grad_norm=CLIP,
        sample_rate=0.01,
        expected_batch_size=len(labels),
    )

    def step(params: Params, state: Any, batch: Any) -> Any:
        batch = privacy.Batch(batch, mask=batch[1] >= 0)
        loss, backward = dp.forward(functools.partial(jax_loss, model), params, batch, state)
        return *dp.step(params, backward(None), state), loss

    params = to_jax(dict(model.named_parameters()))
    return jax_runner(step, params, dp.init(params), images, labels)


def ours_as_written(*args: Any) -> Step:
    """Ours with the model's own convolutions and poolings, which shows what `cpu_windows` gains."""
    return mock.patch.object(cpu_windows, "equivalent", lambda *_: None)(ours(*args))


def with_jax_privacy(
    model: nn.Module, noise: float, images: Any, labels: Any, micro: int | None = None
) -> Step:
    """Its clipped_grad and Gaussian privatizer, and optax."""
    grad = jax_privacy.clipped_grad(
        functools.partial(jax_loss, model),
        l2_clip_norm=CLIP,
        keep_batch_dim=False,
        normalize_by=len(labels),
        return_values=True,
        microbatch_size=micro,
    )
    privatizer = jax_privacy.noise_addition.gaussian_privatizer(
        stddev=noise * grad.sensitivity(), prng_key=jax.random.key(secrets.randbits(31))
    )
    optimizer = optax.chain(privatizer, optax.sgd(LR))

    def step(params: Params, state: Any, batch: Any) -> Any:
        grads, aux = grad(params, batch)
        updates, state = optimizer.update(grads, state, params)
        return optax.apply_updates(params, updates), state, aux.values.mean()

    params = to_jax(dict(model.named_parameters()))
    return jax_runner(step, params, optimizer.init(params), images, labels)


def with_opacus(model: nn.Module, noise: float, images: Any, labels: Any, ghost: bool = False) -> Step:
    """Its default hooks, or its ghost clipping."""
    model = copy.deepcopy(model)
    options = {"noise_multiplier": noise, "max_grad_norm": CLIP, "expected_batch_size": len(labels)}
    sgd, criterion = torch.optim.SGD(model.parameters(), lr=LR), nn.CrossEntropyLoss()
    if ghost:
        module = GradSampleModuleFastGradientClipping(model, max_grad_norm=CLIP)
        optimizer = DPOptimizerFastGradientClipping(sgd, **options)
        criterion = DPLossFastGradientClipping(module, optimizer, criterion)
    else:
        module, optimizer = GradSampleModule(model), DPOptimizer(sgd, **options)
    inputs, targets = torch.from_numpy(images), torch.from_numpy(labels)

    def run() -> Params:
        optimizer.zero_grad()
        criterion(module(inputs), targets).backward()
        optimizer.step()
        return dict(model.named_parameters())

    return run


SIDES: dict[str, Callable[..., Step]] = {
    "functional_optim": ours,
    "functional_optim, convolutions as written": ours_as_written,
    "jax_privacy": with_jax_privacy,
    "jax_privacy, microbatches of 8": functools.partial(with_jax_privacy, micro=8),
    "Opacus": with_opacus,
    "Opacus, ghost clipping": functools.partial(with_opacus, ghost=True),
}


def compare(name: str, batch_size: int, rounds: int) -> bool:
    """Checks that the sides agree, and races them. Returns whether all of them ran."""
    torch.manual_seed(0)
    model, generator = torch_model(name), np.random.default_rng(0)
    batch = (
        generator.standard_normal((batch_size, 1, 28, 28), np.float32),
        generator.integers(0, 10, batch_size),
    )
    expected = to_jax(with_opacus(model, 0.0, *batch)())
    for side, make in SIDES.items():
        found = make(model, 0.0, *batch)()
        for path, value in (to_jax(found) if side.startswith("Opacus") else found).items():
            np.testing.assert_allclose(value, expected[path], atol=2e-6, rtol=0, err_msg=f"{side}: {path}")

    builders = {side: lambda make=make: Contender(make(model, 1.0, *batch)) for side, make in SIDES.items()}
    return report(f"A private step: {name}, batch of {batch_size}", builders, rounds)


def main() -> None:
    """Runs the comparison on the CPU."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=["mlp", "cnn"])
    parser.add_argument("--batch-size", type=int, default=256)
    parser.add_argument("--rounds", type=int, default=9)
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    warnings.filterwarnings("ignore", "Full backward hook")
    ran = [
        compare(name, args.batch_size, args.rounds)
        for name in ([args.model] if args.model else ["mlp", "cnn"])
    ]
    sys.exit(not all(ran))


if __name__ == "__main__":
    main()
