"""The generated losses in PyTorch, as its users write them: with `if`, `for` and lists of parameters."""

import numpy as np

from tests.autodiff.programs import LAYERS, ROWS
from tests.support import require

torch = require("torch")

FLAT = {"round": torch.round, "sign": torch.sign, "floor": torch.floor, "zero": lambda x: x * 0}


class Quantize(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, offset):
        return torch.round(x + offset)

    @staticmethod
    def backward(ctx, g):
        return g, None


class Relay(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x, y):
        ctx.factor = torch.cos(x)
        return ctx.factor * y

    @staticmethod
    def backward(ctx, g):
        return None, g * ctx.factor


class Tangent(torch.autograd.Function):
    """What a `custom_jvp` that keeps only its first tangent does. Like PyTorch's own operations, and unlike a
    `custom_vjp`, it hands `None` on as `None`."""

    @staticmethod
    def forward(ctx, x, other, rounds):
        ctx.set_materialize_grads(False)
        return torch.round(x + other) if rounds else x.clone()

    @staticmethod
    def backward(ctx, g):
        return g, None, None


def in_torch(tree, p, h, route, own):
    def run(tree, h=h, shift=0, own=own):
        return in_torch(tree, p, h, route + shift, own)

    def lookup(ids):
        return torch.nn.functional.embedding(
            torch.tensor(ids, dtype=torch.long), p["table"], sparse=True
        ).sum(0)

    match tree:
        case ("h", _):
            return h
        case ("param", name):
            return p[name]
        case ("complex", _):
            return (p["z"] * p["z"] * (1 + 2j)).real
        case ("row", entry):
            return lookup([route[entry] % ROWS])
        case ("rows", entry):
            return lookup([route[entry] % ROWS, route[0] % ROWS])
        case ("layer", entry):
            return p["stack"][route[entry] % LAYERS]
        case ("slice", _):
            return own
        case ("empty", "leaf"):
            return h + p["empty"].sum()
        case ("empty", "part"):
            return h + p["h"][:0].sum()
        case ("empty", "lookup"):
            return h + lookup([])
        case ("add", x, y):
            return run(x) + run(y)
        case ("mul", x, y):
            return torch.sin(run(x)) * run(y)
        case ("then", x, y):
            return run(y, run(x))
        case ("switch" | "cond", entry, *branches):
            return run(branches[route[entry] % len(branches)])
        case ("scan", length, reverse, use_outputs, x, y):
            carry, outputs = (h, p["a"]), []
            for i in reversed(range(length)) if reverse else range(length):
                outputs.append(run(y, carry[0], i))
                carry = (run(x, carry[1], i), carry[0])
            return carry[0] + sum(outputs) if use_outputs else carry[0]
        case ("layers", reverse, x):
            for i in reversed(range(LAYERS)) if reverse else range(LAYERS):
                h = run(x, h, i, p["stack"][i])
            return h
        case ("fori", length, x):
            for i in range(length):
                h = run(x, h, i)
            return h
        case ("jit" | "remat", x):
            return run(x)
        case ("vmap", x):
            return run(x) + run(x, shift=1)
        case ("ref", entry, x, y):
            total = torch.zeros_like(h)
            total += run(x)
            if route[entry] % 2 == 0:
                total += run(y)
            return total
        case ("detach", x):
            return run(x).detach()
        case ("compare", x):
            return (run(x) > 0) * h
        case ("flat", name, x):
            return FLAT[name](run(x))
        case ("quantize", x, y):
            return Quantize.apply(run(x), run(y))
        case ("relay", x, y):
            return Relay.apply(run(x), run(y))
        case ("ste", x, y):
            return Tangent.apply(run(x), run(y), True)
        case ("pick", entry, x, y):
            return (run(x), run(y))[route[entry] % 2]
    raise AssertionError(tree)


def torch_presence(program, route):
    """Whether each leaf has a gradient, and which rows of the table and which layers of the stack do."""
    p = {name: torch.tensor(value, requires_grad=True) for name, value in program.params.items()}
    p["stack"] = [torch.tensor(layer, requires_grad=True) for layer in program.params["stack"]]
    loss = torch.sin(in_torch(program.tree, p, torch.ones(2, dtype=p["a"].dtype), route, None)).sum()
    if loss.requires_grad:
        loss.backward()
    layers = np.array([layer.grad is not None for layer in p.pop("stack")])
    present = {name: tensor.grad is not None for name, tensor in p.items()} | {"stack": layers.any()}
    listed = p["table"].grad.coalesce().indices()[0].tolist() if present["table"] else []
    return present, {"table": np.isin(np.arange(ROWS), listed), "stack": layers}
