"""A rate for each of many groups: torch's values, from a program that does not grow with the groups."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import functional_optim as fo
from tests.schedulers.cases import METRICS, Case, simple
from tests.support import require

torch = require("torch")
pytestmark = pytest.mark.filterwarnings("ignore:.*lr_scheduler.step")
STEPS, FUNCTIONS = 12, [lambda e: 0.9 + e / 200, lambda e: 1 / (1 + e // 4)]


def combined(name, parts, *args):
    return Case(name, lambda make: make(name, [part.build(make) for part in parts], *args))


def cases(count):
    """Schedulers for `count` groups, with a list wherever torch takes one."""

    def each(value):
        return [value * 0.98**i for i in range(count)]

    functions = [FUNCTIONS[i % 3 == 0] for i in range(count)]
    warm_up, cosine = simple("LinearLR", 0.1, total_iters=4), simple("CosineAnnealingLR", 9, 0.01)
    cycle = simple("CyclicLR", each(0.03), each(0.4), 3, base_momentum=each(0.8))
    one_cycle = simple("OneCycleLR", each(0.3), 20, max_momentum=each(0.95))
    chain = combined("ChainedScheduler", [warm_up, cosine])
    return {
        "chain": chain,
        "cycle in a chain": combined("ChainedScheduler", [cycle, simple("ExponentialLR", 0.9)]),
        "products in a chain": combined("ChainedScheduler", [warm_up, simple("MultiplicativeLR", functions)]),
        "functions in a sequence": combined("SequentialLR", [simple("LambdaLR", functions), cosine], [5]),
        "chain in a sequence": combined("SequentialLR", [chain, simple("SWALR", each(0.05), 3)], [6]),
        "one cycle in a sequence": combined("SequentialLR", [warm_up, one_cycle], [4]),
        "one cycle": one_cycle,
        "plateau": simple("ReduceLROnPlateau", factor=0.5, patience=0, min_lr=each(0.02)),
    }


def rates(count):
    return [0.1 * 0.95**i for i in range(count)]


def optimizer(name, count, per_epoch=False):
    scheduler = cases(count)[name].ours()
    scheduler = fo.schedulers.PerEpoch(scheduler, 2) if per_epoch else scheduler
    groups = [fo.Group(str(i), lr=lr) for i, lr in enumerate(rates(count))]
    return fo.sgd(momentum=0.9, groups=groups, scheduler=scheduler, fused=False)


NAMES = [(name, False) for name in cases(1)] + [("cycle in a chain", True)]


@pytest.mark.parametrize(("name", "per_epoch"), NAMES)
def test_the_program_is_as_long_for_forty_groups_as_for_four(name, per_epoch):
    def scheduling_lines(count):
        params, opt = [jnp.ones(2)] * count, optimizer(name, count, per_epoch)
        plain = fo.sgd(momentum=0.9, groups=[fo.Group("0", lr=0.5)], fused=False)
        texts = (
            jax.jit(o.step).lower(params, params, jax.eval_shape(o.init, params)).as_text()
            for o in (opt, plain)
        )
        scheduled, unscheduled = (text.count("\n") for text in texts)
        return scheduled - unscheduled

    assert scheduling_lines(40) < scheduling_lines(4) + 36  # less than a line for each further group


@pytest.mark.parametrize(("name", "per_epoch"), NAMES)
def test_every_group_steps_as_in_torch(name, per_epoch):
    count, is_fed = 5, name == "plateau"
    tensors = [torch.ones((), dtype=torch.float64, requires_grad=True) for _ in range(count)]
    groups = [{"params": [x], "lr": lr} for x, lr in zip(tensors, rates(count), strict=True)]
    theirs = torch.optim.SGD(groups, momentum=0.9)
    scheduler, expected = cases(count)[name].theirs(theirs), []
    for step in range(STEPS):
        for x in tensors:
            x.grad = x.detach().cos()
        theirs.step()
        expected.append([x.item() for x in tensors])
        if not per_epoch or step % 2:
            scheduler.step(*[METRICS[step]] * is_fed)

    opt, params = optimizer(name, count, per_epoch), [jnp.ones(())] * count

    def step(carry, metric):
        params, state = opt.step(carry[0], jax.tree.map(jnp.cos, carry[0]), carry[1])
        return (params, opt.step_scheduler(state, metric) if is_fed else state), jnp.stack(params)

    found = jax.lax.scan(step, (params, opt.init(params)), METRICS[:STEPS])[1]
    np.testing.assert_allclose(found, expected, atol=1e-13, rtol=0)
