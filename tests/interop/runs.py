"""A small torch model, and training loops that give both frameworks the same gradients."""

import contextlib
import copy
import functools

import jax
import jax.numpy as jnp
import numpy as np

from functional_optim import Maybe
from functional_optim.testing import first_difference, torch_snapshot
from tests.support import require

torch = require("torch")
nn = torch.nn


def make_model(seed=0, bias=True):
    """Its layers are not in alphabetical order, and two have the same square shape."""
    torch.manual_seed(seed)
    sizes = {"trunk": (3, 4), "second": (4, 4), "first": (4, 4), "idle": (4, 2)}
    return nn.ModuleDict({name: nn.Linear(*size, bias=bias) for name, size in sizes.items()}).double()


def two_groups(model, named=False, **options):
    """Biases first, so that the ids do not follow the model's order."""
    pairs = list(model.named_parameters())
    groups = [[pair if named else pair[1] for pair in pairs if pair[1].ndim == ndim] for ndim in (1, 2)]
    return [{"params": groups[0], **options}, {"params": groups[1]}]


def is_present(name, step):
    """`idle` has no gradient before step 7, and `first` has one at every other step."""
    return step >= 7 if "idle" in name else "first" not in name or step % 2 == 0


def train_torch(model, optimizer, steps, after=None):
    for step in steps:
        for name, param in model.named_parameters():
            param.grad = torch.sin(3 * param.detach() + step) if is_present(name, step) else None
        for each in optimizer if isinstance(optimizer, list) else [optimizer]:
            each.step()
        if after is not None:
            after(step)


@functools.partial(jax.jit, donate_argnums=(1, 2))
def _step(opt, params, state, step):
    def gradient(keys, param):
        name = jax.tree_util.keystr(keys)
        present = step >= 7 if "idle" in name else jnp.logical_or("first" not in name, step % 2 == 0)
        return Maybe(jnp.sin(3 * param + step), present)

    return opt.step(params, jax.tree.map_with_path(gradient, params), state)


def train_jax(params, opt, state, steps, after=None):
    for step in steps:
        params, state = _step(opt, params, state, step)
        if after is not None:
            state = after(step, state)
    return params, state


def capture(model, optimizer):
    model.zero_grad()
    return torch_snapshot(dict(model.named_parameters()), optimizer)


def assert_same_run(found, expected, atol=1e-12):
    """Compares two pairs of a model and an optimizer, and which parameters have an entry."""
    found, expected = capture(*found), capture(*expected)
    difference = first_difference(found, expected, rtol=0, atol=atol)
    assert difference is None, str(difference)
    for name, leaf in expected.items():
        assert (found[name].step, found[name].slots.keys()) == (leaf.step, leaf.slots.keys()), name


def assert_equal_trees(found, expected):
    """Exact equality of nested state dicts."""
    if isinstance(expected, dict):
        assert found.keys() == expected.keys()
        for key in expected:
            assert_equal_trees(found[key], expected[key])
    elif isinstance(expected, list | tuple):
        assert len(found) == len(expected)
        for pair in zip(found, expected, strict=True):
            assert_equal_trees(*pair)
    elif torch.is_tensor(expected):
        assert found.dtype == expected.dtype and torch.equal(found, expected)
    else:
        assert found == expected


@contextlib.contextmanager
def unchanged(*objects):
    before = copy.deepcopy([each.state_dict() for each in objects])
    yield
    assert_equal_trees([each.state_dict() for each in objects], before)


def assert_moments(state, model, optimizer):
    """Each moment of a flat state is that of the parameter of its name."""
    held = {id(param) for group in optimizer.param_groups for param in group["params"]}
    for name, param in model.named_parameters():
        expected = optimizer.state.get(param, {}).get("exp_avg", torch.zeros_like(param)).numpy()
        np.testing.assert_array_equal(
            state.slots["exp_avg"][name], expected if id(param) in held else None, name
        )


def names_by_id(model, optimizer):
    names = {param: name for name, param in model.named_parameters()}
    return [names[param] for group in optimizer.param_groups for param in group["params"]]


def saved(model, optimizer):
    return copy.deepcopy({"model": model.state_dict(), "optimizer": optimizer.state_dict()})


def trained(groups=lambda model: model.named_parameters(), kind=torch.optim.AdamW, steps=3, **options):
    model = make_model()
    optimizer = kind(groups(model), **options)
    train_torch(model, optimizer, range(steps))
    return model, optimizer
