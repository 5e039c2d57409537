"""Losses that both libraries can evaluate, and runs of LBFGS on them."""

from typing import Any, NamedTuple

import jax
import numpy as np

import functional_optim as fo

RNG = np.random.default_rng(0)
X, Y = RNG.normal(size=(16, 3)), RNG.normal(size=16)


class Problem(NamedTuple):
    """`loss` takes `torch` or `jax.numpy`, the parameters, and the number of the step."""

    loss: Any
    start: dict[str, np.ndarray]


def rosenbrock(xp, p, step):
    return (100 * (p["y"] - p["x"] ** 2) ** 2 + (1 - p["x"]) ** 2).sum()


def network(xp, p, step):
    error = xp.tanh(xp.asarray(X) @ p["w"] + p["b"]) @ p["v"] - xp.asarray(Y)
    return (error**2).mean() + 0.01 * (p["w"] ** 2).sum()


def ripples(xp, p, step):
    """Many dips and a kink, which take the line search through all of its branches."""
    return (xp.sin(9 * p["x"]) + 0.1 * p["x"] ** 2 + xp.abs(p["x"] - 0.3)).sum() + (p["y"] ** 4).sum()


def far_bowl(xp, p, step):
    """The first trial is far too short."""
    return ((p["x"] - 300) ** 2 + 0.1 * xp.abs(p["x"] - 200) ** 2.5).sum() / 1000


PROBLEMS = {
    "rosenbrock": Problem(rosenbrock, {"x": np.array([-1.2, 0.5]), "y": np.array([1.0, -0.5])}),
    "network": Problem(network, {"w": RNG.normal(size=(3, 4)), "b": np.zeros(4), "v": RNG.normal(size=4)}),
    "ripples": Problem(ripples, {"x": RNG.normal(size=3) * 3, "y": RNG.normal(size=2)}),
    "far bowl": Problem(far_bowl, {"x": np.array([1.0, 40.0])}),
}


def our_run(problem, options, steps):
    """After each step: the parameters and the loss as one vector, and the two counts so far."""
    opt = fo.lbfgs(**options)

    def step(carry, number):
        closure = fo.value_and_grad(lambda p: problem.loss(jax.numpy, p, number))
        params, state, loss = opt.step(carry[0], closure, carry[1])
        return (params, state), (
            [params[name] for name in problem.start],
            loss,
            state.n_iter,
            state.func_evals,
        )

    run = jax.jit(lambda params: jax.lax.scan(step, (params, opt.init(params)), np.arange(steps))[1])
    params, losses, *counts = run(problem.start)
    return np.hstack([np.reshape(x, (steps, -1)) for x in (*params, losses)]), np.transpose(counts).tolist()


def torch_run(problem, options, steps, nudge=None):
    """The same for torch. `nudge` is a seed for moving each element of each gradient by one rounding."""
    import torch

    params = {name: torch.tensor(value, requires_grad=True) for name, value in problem.start.items()}
    optimizer, rows, counts = torch.optim.LBFGS(params.values(), **options), [], []
    rng = np.random.default_rng(nudge)
    for number in range(steps):

        def closure(number=number):
            optimizer.zero_grad()
            loss = problem.loss(torch, params, number)
            loss.backward()
            for p in params.values():
                if nudge is not None and p.grad is not None:
                    p.grad *= 1 + torch.finfo(p.dtype).eps * torch.tensor(rng.choice([-1.0, 1.0], p.shape))
            return loss.detach() * (
                1 + (nudge is not None) * torch.finfo(loss.dtype).eps * rng.choice([-1, 1])
            )

        loss = optimizer.step(closure)
        state = optimizer.state[next(iter(params.values()))]
        rows.append(np.hstack([x.detach().numpy().ravel() for x in (*params.values(), loss)]))
        counts.append([state["n_iter"], state["func_evals"]])
    return np.array(rows), counts


def distance(found, expected):
    """The largest difference so far at each step, relative for values above 1."""
    return np.maximum.accumulate(np.max(np.abs(found - expected) / np.maximum(np.abs(expected), 1), axis=1))


def sensitivity(problem, options, steps):
    """How far torch ends from itself, at each step, when its losses and gradients are one rounding off."""
    exact = torch_run(problem, options, steps)[0]
    return np.max([distance(torch_run(problem, options, steps, seed)[0], exact) for seed in range(3)], axis=0)


WOLFE = {"line_search_fn": "strong_wolfe"}
CASES = [
    ("rosenbrock", {**WOLFE, "max_iter": 5}, 2),
    ("rosenbrock", {"lr": 0.2, "max_iter": 7, "history_size": 3}, 4),
    ("rosenbrock", {**WOLFE, "max_iter": 1}, 12),
    ("network", {**WOLFE, "max_iter": 8, "history_size": 5}, 5),
    ("network", {"lr": 0.5, "max_iter": 9, "max_eval": 4}, 6),
    ("network", {**WOLFE, "tolerance_grad": 0.05, "lr": 30.0}, 3),
    ("network", {**WOLFE, "tolerance_change": 3e-3}, 4),
    ("ripples", {**WOLFE, "max_iter": 3, "max_eval": 40, "lr": 5.0}, 4),
    ("ripples", {**WOLFE, "max_iter": 4, "max_eval": 3}, 6),
    ("far bowl", {**WOLFE, "lr": 0.1, "max_iter": 1, "max_eval": 20}, 3),
    ("far bowl", {**WOLFE, "lr": 0.1, "max_eval": 2}, 3),
]


if __name__ == "__main__":
    jax.config.update("jax_enable_x64", True)
    for name, *arguments in CASES:
        ours = distance(*(run(PROBLEMS[name], *arguments)[0] for run in (our_run, torch_run)))
        own = sensitivity(PROBLEMS[name], *arguments)
        print(f"{name:10}  sensitivity {own[-1]:.1e}  our distance / sensitivity {max(ours / own):.1f}")
