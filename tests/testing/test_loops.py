"""`compare_loops` on what the recipes lack: changing shapes, each kind of draw, gaps, and misuse."""

import copy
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
nn = torch.nn
pytestmark = pytest.mark.usefixtures("x32")

X = np.random.default_rng(0).normal(size=(5, 3)).astype("float32")


def verdict(report):
    return report.step, report.kind, report.path, report.cause


def torch_loop(names=("model", "optimizer"), steps=2, extra=lambda model: 0, decay=None):
    torch.manual_seed(0)
    model = nn.ModuleDict({"body": nn.Linear(3, 2, bias=False), "teacher": nn.Linear(3, 2, bias=False)})
    model["teacher"].requires_grad_(False)
    optimizer = torch.optim.AdamW(model["body"].parameters())
    average = copy.deepcopy(model["body"])
    run = {"model": model, "optimizer": optimizer, "average": average}
    yield {name: run[name] for name in names}
    for _ in range(steps):
        optimizer.zero_grad()
        loss = model["body"](torch.tensor(X)).sin().mean() + extra(model)
        loss.backward()
        optimizer.step()
        with torch.no_grad():  # which is still in force while the other runs take their turn
            if decay:
                average.weight.lerp_(model["body"].weight, 1 - decay)
            yield {"loss": loss, **{name: run[name] for name in names}}


OPT = fo.adamw(frozen="teacher.*")


@functools.partial(jax.jit, static_argnums=2, donate_argnums=(0, 1))
def step(params, state, distil):
    def loss_of(p):
        return jnp.sin(X @ p["body.weight"].T).mean() + (
            1e-9 * (X @ p["teacher.weight"].T).sum() if distil else 0
        )

    loss, grads = fo.value_and_grad(loss_of)(params)
    return *OPT.step(params, grads, state), loss


def jax_loop(start, steps=2, distil=False, decay=0):
    params = {name: jnp.array(x.numpy()) for name, x in torch_start().state_dict().items()}
    state, average, losses = OPT.init(params), params["body.weight"].copy(), {}
    for number in range(steps + 1):
        if number:
            params, state, losses["loss"] = step(params, state, distil)
            average += (1 - decay) * (params["body.weight"] - average)
        run = {"model": params, "optimizer": (params, OPT, state), "average": {"weight": average}}
        yield losses | {name: run[name] for name in start}


def torch_start():
    return next(torch_loop())["model"]


def compare(theirs=None, ours=None, **arguments):
    loops = functools.partial(torch_loop, **theirs or {}), functools.partial(jax_loop, **ours or {})
    return testing.compare_loops(*loops, **arguments)


def test_a_right_loop_passes_and_leaves_the_process_as_it_was():
    before = torch.get_rng_state(), np.random.get_state()[1].copy(), jax.random.normal
    report = compare()
    report.check()
    assert len(report.distances) == len(report.rounding) == 3
    assert torch.is_grad_enabled() and torch.get_rng_state().equal(before[0])
    assert (np.random.get_state()[1] == before[1]).all() and jax.random.normal is before[2]


@pytest.mark.parametrize(
    ("theirs", "ours", "subject", "name"),
    [
        ({"names": ["model"]}, {}, "options", "model.body.weight"),
        ({"names": []}, {}, "unyielded", "model.body.weight"),
        ({"decay": 0.5}, {}, "unyielded", "average.weight"),
        (
            {"extra": lambda model: 1e-9 * model["teacher"](torch.tensor(X)).sum()},
            {},
            "unread",
            "model.teacher.weight",
        ),
        (
            {"names": ["model", "optimizer", "average"], "decay": 0.9999},
            {"decay": 0.99995},
            "resolution",
            "average",
        ),
    ],
)
def test_what_was_not_checked_fails_until_it_is_waived(theirs, ours, subject, name):
    report = compare(theirs, ours)
    assert report.ok and len(report.unchecked) == 1 and repr(name) in report.unchecked[0], report
    with pytest.raises(AssertionError, match=f"waive='{subject}'"):
        report.check()
    compare(theirs, ours, waive=name).check()


def test_a_frozen_model_that_both_read_is_no_gap():
    compare({"extra": lambda model: 1e-9 * model["teacher"](torch.tensor(X)).sum()}, {"distil": True}).check()


def test_a_run_that_has_become_nan_proves_nothing():
    def theirs():
        weight = nn.Parameter(torch.ones(1))
        yield {"weight": weight}
        optimizer = torch.optim.SGD([weight])
        (weight * np.nan).sum().backward()
        optimizer.step()
        yield {"weight": weight}

    report = testing.compare_loops(
        theirs, lambda start: iter([{"weight": 1.0}, {"weight": np.nan}]), waive="options"
    )
    assert "the training of 'weight', in which torch has NaN" in report.unchecked


def test_loops_of_other_lengths_differ():
    assert verdict(compare(ours={"steps": 1})) == (2, "value", None, "order")
    assert verdict(compare({"steps": 1})) == (2, "value", None, "order")


def test_what_cannot_be_compared_is_refused():
    rng, model = np.random.default_rng(0), torch_start()
    with pytest.raises(ValueError, match="torch_loop gives other numbers"):
        compare({"extra": lambda model: rng.normal()})
    with pytest.raises(ValueError, match="share the parameter 'model.body.weight'"):
        testing.compare_loops(lambda: iter([{"model": model}]), jax_loop)
    with pytest.raises(ValueError, match="yielded only once"):
        compare({"steps": 0}, {"steps": 0})
    with pytest.raises(ValueError, match="expected the model in the same dict"):
        compare({"names": ["optimizer"]})
    with pytest.raises(ValueError, match="layouts has 'modle'"):
        compare(layouts={"modle": interop.Layout})
    with pytest.raises(TypeError, match="expected the generator function itself"):
        testing.compare_loops(torch_loop(), jax_loop)
    with pytest.raises(TypeError, match="expected a dict of names"):
        testing.compare_loops(lambda: iter([1.0]), jax_loop)
    with pytest.raises(TypeError, match=r"expected \(params, opt, state\)"):
        testing.compare_loops(
            torch_loop, lambda start: (run | {"optimizer": run["optimizer"][2]} for run in jax_loop(start))
        )


@pytest.mark.parametrize(
    ("rows", "source", "expected"),
    [
        ([0, 2, 2, 4], [0, 2, -1, 4], (None, None)),
        ([0, 2, 2, 4], [0, 2, 2, 4], (2, "points")),
        ([0, 2, 4], [0, 2, 4], (2, "points")),
    ],
)
def test_parameters_that_change_their_shape(rows, source, expected):
    def theirs():
        points = nn.Parameter(torch.tensor(X))
        optimizer = torch.optim.Adam([points], 0.1)
        for action in ("start", "step", "edit", "step"):
            if action == "step":
                points.grad = points.detach().cos()
                optimizer.step()
            if action == "edit":
                entry = optimizer.state.pop(points)
                points = optimizer.param_groups[0]["params"][0] = nn.Parameter(points[[0, 2, 2, 4]])
                for name in ("exp_avg", "exp_avg_sq"):
                    entry[name] = entry[name][[0, 2, 2, 4]] * torch.tensor([[1], [1], [0], [1]])
                optimizer.state[points] = entry
            yield {"points": points, "optimizer": optimizer}

    def ours(start):
        opt, params = fo.adam(0.1), {"xyz": jnp.array(X)}
        state = opt.init(params)
        for action in ("start", "step", "edit", "step"):
            if action == "step":
                params, state = opt.step(params, jax.tree.map(jnp.cos, params), state)
            if action == "edit":
                edited = {"xyz": params["xyz"][np.array(rows)]}
                params, state = edited, opt.extend(state, params, edited, rows={"xyz": source})
            yield {"points": params["xyz"], "optimizer": (params, opt, state)}

    report = testing.compare_loops(theirs, ours)
    assert (report.step, report.path) == expected and not report.unchecked, report


def test_an_idle_head_under_optax_and_a_train_state():
    train_state = require("flax.training.train_state")

    def theirs():
        model = nn.ParameterDict({"used": torch.ones(2), "idle": torch.ones(2)})
        optimizer = torch.optim.AdamW(model.parameters(), weight_decay=0.1)
        yield {"model": model, "optimizer": optimizer}
        model["used"].sum().backward()
        optimizer.step()
        yield {"model": model, "optimizer": optimizer}

    def ours(start):
        params = {"used": jnp.ones(2), "idle": jnp.ones(2)}
        run = train_state.TrainState.create(
            apply_fn=None, params=params, tx=optax.adamw(1e-3, weight_decay=0.1)
        )
        yield {"model": run, "optimizer": run}
        run = jax.jit(lambda run: run.apply_gradients(grads={"used": jnp.ones(2), "idle": jnp.zeros(2)}))(run)
        yield {"model": run, "optimizer": run}

    assert verdict(testing.compare_loops(theirs, ours)) == (1, "presence", "model.idle", "zeros-for-none")


def test_each_kind_of_draw_is_replayed_and_a_jitted_function_then_draws_its_own_again():
    def theirs():
        yield {}
        chances = torch.tensor([0.2, 0.3, 0.5])
        yield {
            "normal": torch.normal(torch.ones(3), 2.0),
            "uniform": torch.empty(2).uniform_(-1, 3),
            "threshold": torch.rand(9) < 0.3,
            "mask": torch.bernoulli(chances.expand(4, 3)),
            "integers": torch.randint(2, 50, (4,)),
            "choice": torch.multinomial(chances, 5, replacement=True),
            "sample": torch.randperm(20)[:3],
            "gumbel": -torch.empty(3).exponential_().log(),
            "mapped": torch.randn(2, 4),
            "at once": torch.stack([torch.randn(5) for _ in range(3)]),
            "recomputed": torch.randn(6),
        }

    @jax.jit
    def draw(key):
        keys, random, chances = iter(jax.random.split(key, 11)), jax.random, jnp.array([0.2, 0.3, 0.5])
        return {
            "normal": 1 + 2 * random.normal(next(keys), (3,)),
            "uniform": random.uniform(next(keys), (2,), minval=-1, maxval=3),
            "threshold": random.bernoulli(next(keys), 0.3, (9,)),
            "mask": random.bernoulli(next(keys), chances, (4, 3)),
            "integers": random.randint(next(keys), (4,), 2, 50),
            "choice": random.choice(next(keys), 3, (5,), p=chances),
            "sample": random.choice(next(keys), 20, (3,), replace=False),
            "gumbel": random.gumbel(next(keys), (3,)),
            "mapped": jax.vmap(lambda key: random.normal(key, (4,)))(random.split(next(keys))),
            "at once": random.normal(next(keys), (3, 5)),
            "recomputed": jax.grad(jax.checkpoint(lambda x, key: x @ random.normal(key, (6,))))(
                jnp.ones(6), next(keys)
            ),
        }

    plain = jax.jit(lambda key: jax.random.normal(key, (7,)))
    key = jax.random.key(0, impl="rbg")  # which compiles faster
    own = plain(key)

    def ours(start):
        yield {}
        plain(jax.random.fold_in(key, 1))
        yield draw(key)

    testing.compare_loops(theirs, ours).check()
    np.testing.assert_array_equal(plain(key), own)


def compare_draws(theirs, ours):
    def torch_draws():
        torch.manual_seed(0)
        yield {}
        yield {"drawn": theirs()}

    return testing.compare_loops(torch_draws, lambda start: ({"drawn": ours()} if n else {} for n in (0, 1)))


def test_a_mask_may_be_drawn_as_what_is_kept_or_dropped_but_with_no_other_probability():
    def mask(chance):
        return jax.random.bernoulli(jax.random.key(0), chance, (9,))

    compare_draws(lambda: torch.rand(9) > 0.3, lambda: mask(0.7)).check()
    compare_draws(lambda: torch.rand(9) > 0.3, lambda: ~mask(0.3)).check()
    compare_draws(lambda: (0.7 + torch.rand(9)).floor_(), lambda: 1.0 * mask(0.7)).check()
    compare_draws(lambda: torch.rand(9) > 0.5, lambda: mask(0.5)).check()
    assert compare_draws(lambda: torch.rand(9) < 0.3, lambda: mask(0.3001)).cause == "draws"


def test_one_key_for_two_kinds_of_draw_and_a_sampler_that_is_not_replayed_are_named():
    key = jax.random.key(0)
    report = compare_draws(
        lambda: torch.rand(9) + torch.randn(9),
        lambda: jax.random.uniform(key, (9,)) + jax.random.normal(key, (9,)),
    )
    assert report.cause == "draws" and "a key that it has used before" in report.message
    report = compare_draws(np.random.laplace, lambda: jax.random.laplace(key))
    assert report.cause == "draws" and "jax.random.laplace" in report.message


def test_a_slip_in_a_parameter_that_is_replaced_before_the_yield_is_one_of_shape():
    def theirs():
        rows = nn.Parameter(torch.tensor(X))
        optimizer = torch.optim.SGD([rows], 0.5)
        yield {"rows": rows}
        rows.grad = torch.ones_like(rows)
        optimizer.step()
        rows = optimizer.param_groups[0]["params"][0] = nn.Parameter(rows[[0, 1]])
        yield {"rows": rows}

    assert (
        testing.compare_loops(theirs, lambda start: iter([{"rows": X}, {"rows": X[1:3] - 0.5}])).cause
        == "shape"
    )


def warming_up(offset=1, decay=lambda count: 0.01 / (1 + count)):
    return optax.inject_hyperparams(optax.adamw)(lambda count: 1e-8 * (count + offset), weight_decay=decay)


@pytest.mark.parametrize(
    ("opt", "step"),
    [
        (warming_up(), None),
        (warming_up(offset=0), 1),
        (warming_up(offset=1.01), 1),
        (warming_up(decay=0.01), 2),
        (optax.MultiSteps(warming_up(decay=1e-4), 2), 1),
    ],
)
def test_optax_is_checked_where_the_steps_are_too_small_to_move_a_weight(opt, step):
    def theirs():
        weight = nn.Parameter(torch.tensor(X))
        optimizer = torch.optim.AdamW([weight])
        for count in range(3):
            yield {"weight": weight, "optimizer": optimizer}
            optimizer.param_groups[0].update(lr=1e-8 * (count + 1), weight_decay=0.01 / (1 + count))
            weight.grad = torch.tensor(X)
            optimizer.step()

    def ours(start):
        params, update = {"weight": jnp.array(X)}, jax.jit(opt.update)
        state = opt.init(params)
        for _ in range(3):
            yield {"weight": params["weight"], "optimizer": (params, opt, state)}
            for _ in range(2 if isinstance(opt, optax.MultiSteps) else 1):
                updates, state = update({"weight": X}, state, params)
                params = optax.apply_updates(params, updates)

    report = testing.compare_loops(theirs, ours)
    assert (report.step, report.cause) == (step, step and "hyperparameters"), report


def test_a_counter_that_is_yielded_as_a_value_is_no_gap():
    def theirs():
        model = nn.Identity()
        model.register_buffer("calls", torch.tensor(0))
        for _ in range(3):
            yield {"calls": model.calls}
            model.calls += 1

    testing.compare_loops(theirs, lambda start: ({"calls": count} for count in range(3))).check()


@pytest.mark.parametrize(
    ("terms", "nudge", "is_rounding"),
    [
        ([1.1, -1.0999999], 0, True),
        ([1.1, -1.0999], 0, False),
        ([5.1e-8, 5.1e-8], 0, False),  # as small as the first sum, and far below its neighbour's rounding
        ([1.1, -1.0999999], 1e-4, False),  # a twin's reversed step excuses nothing in the neighbour
    ],
)
def test_only_its_own_rounding_may_reverse_an_elements_step_of_adam(terms, nudge, is_rounding):
    terms = np.float32([[5.1, 5.1], terms])

    def theirs():
        weight = nn.Parameter(torch.ones(2))
        optimizer = torch.optim.Adam([weight])
        yield {"weight": weight, "optimizer": optimizer}
        weight.grad = torch.tensor(terms).sum(1)
        optimizer.step()
        yield {"weight": weight, "optimizer": optimizer}

    def ours(start):
        opt, params = fo.adam(), {"weight": jnp.ones(2)}
        state = opt.init(params)
        yield params | {"optimizer": (params, opt, state)}
        params, state = opt.step(params, {"weight": jnp.asarray(terms.sum(1) * np.float32([1, -1]))}, state)
        params = {"weight": params["weight"].at[0].add(nudge)}
        yield params | {"optimizer": (params, opt, state)}

    assert testing.compare_loops(theirs, ours).ok == is_rounding
