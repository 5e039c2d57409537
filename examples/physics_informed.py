"""Solves a damped oscillator's equation with a small network, first with Adam and then with LBFGS.

The loss is the equation's residual, so the network sees no solution. PyTorch makes the same run from the same
weights, in float64. The plot goes to physics_informed.png.

    python examples/physics_informed.py
"""

import argparse
import itertools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
import torch
from matplotlib.figure import Figure
from tqdm import trange

import functional_optim as fo

DAMPING, FREQUENCY = 1.5, 10.0  # u'' + 2 * DAMPING * u' + FREQUENCY**2 * u = 0, with u(0) = 1 and u'(0) = 0
TIMES = np.linspace(0, 1, 48)
ADAM = {"lr": 3e-3}
LBFGS: dict[str, Any] = {"max_iter": 20, "history_size": 50, "line_search_fn": "strong_wolfe"}

Layers = list[list[jax.Array]]
Array = TypeVar("Array", jax.Array, torch.Tensor)


def initial_layers() -> list[list[np.ndarray]]:
    """A kernel and a bias for each layer."""
    rng = np.random.default_rng(0)
    sizes = itertools.pairwise([1, 16, 16, 1])
    return [[rng.normal(size=(m, n)) / np.sqrt(m), rng.normal(size=n) / 2] for m, n in sizes]


def network(layers: list[list[Array]], t: Array, tanh: Callable[[Array], Array]) -> Array:
    """The solution at each time of `t`, for arrays or for tensors."""
    x = 4 * t[:, None] - 2
    for kernel, bias in layers[:-1]:
        x = tanh(x @ kernel + bias)
    return (x @ layers[-1][0] + layers[-1][1])[:, 0]


def residual_loss(u: Array, speed: Array, acceleration: Array) -> Array:
    """How far a curve is from solving the equation, and from its initial conditions."""
    residual = (acceleration + 2 * DAMPING * speed) / FREQUENCY**2 + u
    return (residual**2).mean() + 0.1 * ((u[0] - 1) ** 2 + (speed[0] / FREQUENCY) ** 2)


def with_jax(adam_steps: int, lbfgs_steps: int) -> tuple[list[tuple[int, float]], np.ndarray]:
    """Returns the loss after each number of gradient evaluations, and the solution."""
    times = jnp.asarray(TIMES)

    @fo.value_and_grad
    def closure(layers: Layers) -> jax.Array:
        def derivative(f: Callable[[jax.Array], jax.Array]) -> Callable[[jax.Array], jax.Array]:
            return lambda t: jax.jvp(f, (t,), (jnp.ones_like(t),))[1]

        def u(t: jax.Array) -> jax.Array:
            return network(layers, t, jnp.tanh)

        return residual_loss(u(times), derivative(u)(times), derivative(derivative(u))(times))

    adam, lbfgs = fo.adam(**ADAM), fo.lbfgs(**LBFGS)

    @jax.jit
    def adam_step(layers: Layers, state: fo.State) -> tuple[Layers, fo.State, jax.Array]:
        loss, grads = closure(layers)
        return *adam.step(layers, grads, state), loss

    @jax.jit
    def lbfgs_step(layers: Layers, state: fo.LBFGSState) -> tuple[Layers, fo.LBFGSState, jax.Array]:
        return lbfgs.step(layers, closure, state)

    layers, curve = jax.device_put(initial_layers()), []
    state = adam.init(layers)
    for step in trange(adam_steps, desc="JAX, Adam"):
        layers, state, loss = adam_step(layers, state)
        curve.append((step, float(loss)))
    history = lbfgs.init(layers)
    for _ in trange(lbfgs_steps, desc="JAX, LBFGS"):
        evaluations = adam_steps + int(history.func_evals)
        layers, history, loss = lbfgs_step(layers, history)
        curve.append((evaluations, float(loss)))
    return curve, np.asarray(network(layers, times, jnp.tanh))


def with_torch(adam_steps: int, lbfgs_steps: int) -> tuple[list[tuple[int, float]], np.ndarray]:
    """The same in PyTorch."""
    layers = [[torch.tensor(array, requires_grad=True) for array in layer] for layer in initial_layers()]
    params, t = list(itertools.chain(*layers)), torch.tensor(TIMES, requires_grad=True)
    adam, lbfgs = torch.optim.Adam(params, **ADAM), torch.optim.LBFGS(params, **LBFGS)

    def closure() -> torch.Tensor:
        adam.zero_grad()
        u = network(layers, t, torch.tanh)
        (speed,) = torch.autograd.grad(u.sum(), t, create_graph=True)
        (acceleration,) = torch.autograd.grad(speed.sum(), t, create_graph=True)
        loss = residual_loss(u, speed, acceleration)
        loss.backward()
        return loss.detach()

    curve = [(step, float(adam.step(closure))) for step in trange(adam_steps, desc="PyTorch, Adam")]
    for _ in trange(lbfgs_steps, desc="PyTorch, LBFGS"):
        evaluations = adam_steps + lbfgs.state[params[0]].get("func_evals", 0)
        curve.append((evaluations, float(lbfgs.step(closure))))
    return curve, network(layers, t, torch.tanh).detach().numpy()


def main() -> None:
    """Makes both runs, and draws them."""
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--adam-steps", type=int, default=500)
    parser.add_argument("--lbfgs-steps", type=int, default=30)
    args = parser.parse_args()
    jax.config.update("jax_enable_x64", True)
    torch.set_num_threads(1)
    turn = np.sqrt(FREQUENCY**2 - DAMPING**2)
    exact = np.exp(-DAMPING * TIMES) * (np.cos(turn * TIMES) + DAMPING / turn * np.sin(turn * TIMES))

    figure = Figure(figsize=(9, 3.6), layout="constrained")
    losses, solutions = figure.subplots(1, 2)
    solutions.plot(TIMES, exact, color="0.8", linewidth=6, label="exact")
    for name, train, style in (("functional_optim", with_jax, "-"), ("PyTorch", with_torch, "--")):
        curve, solution = train(args.adam_steps, args.lbfgs_steps)
        losses.semilogy(*np.transpose(curve), style, label=name)
        solutions.plot(TIMES, solution, style, label=name)
        print(
            f"{name}: loss {curve[args.adam_steps][1]:.6e} after Adam and {curve[-1][1]:.1e} with LBFGS; "
            f"largest error {np.abs(solution - exact).max():.1e}"
        )
    losses.axvline(args.adam_steps, color="0.6", linewidth=1)
    losses.set(xlabel="gradient evaluations", ylabel="loss", title="Adam, then LBFGS from the vertical line")
    solutions.set(xlabel="t", ylabel="u(t)", title="A damped oscillator")
    for axes in (losses, solutions):
        axes.grid(alpha=0.3)
        axes.legend()
    figure.savefig("physics_informed.png", dpi=100)


if __name__ == "__main__":
    main()
