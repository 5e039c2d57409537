"""Patterns select the same leaves wherever they are taken, and names in them stay text."""

import ast
import itertools

import jax.numpy as jnp
import pytest

import functional_optim as fo
from functional_optim import privacy
from functional_optim.base.paths import flatten
from functional_optim.base.patterns import select

NAMES = ["w[0]", "w0", "C*", "Cp", "a?", "ab", "[!x]", "y", "["]
PARAMS = dict.fromkeys(NAMES, jnp.ones(2))


def unmoved(opt, grads=PARAMS):
    new, _ = opt.step(PARAMS, grads, opt.init(PARAMS))
    return {name for name in NAMES if new[name][0] == 1}


def absent(grads):
    return {name for name in NAMES if grads[name] is None}


def total(params, *_):
    return sum(leaf.sum() for leaf in params.values())


def privately_frozen(pattern):
    dp = privacy.make_private(
        fo.sgd(),
        noise_multiplier=1.0,
        max_grad_norm=1.0,
        sample_rate=1.0,
        expected_batch_size=1,
        frozen=pattern,
    )
    return absent(dp.forward(total, PARAMS, jnp.ones(1), dp.init(PARAMS))[1]())


SELECTIONS = {
    "frozen": lambda pattern: unmoved(fo.sgd(0.1, frozen=pattern)),
    "group": lambda pattern: unmoved(fo.sgd(0.1, groups=[fo.Group(pattern, lr=0.0)])),
    "grad": lambda pattern: absent(fo.grad(total, frozen=pattern)(PARAMS)),
    "freeze": lambda pattern: absent(fo.freeze(PARAMS, pattern)),
    "carry": lambda pattern: absent(fo.absent_like(PARAMS, frozen=pattern)),
    "average": lambda pattern: absent(fo.swa(frozen=pattern).init(PARAMS).params),
    "private": privately_frozen,
}


@pytest.mark.parametrize("selected", SELECTIONS.values(), ids=SELECTIONS)
def test_a_path_selects_itself_alone(selected):
    names = ["w[0]", "C*", "a?", "[!x]", "["]
    assert selected(names) == set(names)
    assert selected("w*") == {"w[0]", "w0"}


@pytest.mark.parametrize("selected", SELECTIONS.values(), ids=SELECTIONS)
def test_each_glob_of_a_list_must_match(selected):
    with pytest.raises(ValueError, match=r"'trnuk\.\*'.* matches no"):
        selected(["y", "trnuk.*"])


def test_every_path_of_special_characters_selects_itself_and_its_subtree():
    keys = ["".join(key) for length in (1, 2, 3) for key in itertools.product("a*?[]!", repeat=length)]
    flat = flatten({key: {"b": 1.0, "c": 1.0} for key in keys})
    for key in keys:
        assert [flat.paths[i] for i in select(f"{key}.b", flat)] == [f"{key}.b"]
        assert [flat.paths[i] for i in select(f"{key}.*", flat)] == [f"{key}.b", f"{key}.c"]


def test_the_path_of_an_absent_gradient_freezes_no_other():
    assert absent(fo.freeze({**PARAMS, "w[0]": None}, "w[0]")) == {"w[0]"}
    assert fo.freeze({"w[0]": None, "w0": {"k": 1.0}}, "w[0].k")["w0"] == {"k": 1.0}


def test_the_error_for_a_mask_lists_all_its_paths():
    with pytest.raises(TypeError, match="tree of booleans") as error:
        fo.sgd(frozen=dict.fromkeys(NAMES, True))
    assert sorted(ast.literal_eval(str(error.value).partition("selects: ")[2][:-1])) == sorted(NAMES)


@pytest.mark.parametrize(
    "use",
    [
        lambda params: fo.sgd(groups=[fo.Group("enc.*", lr=0.1), fo.Group("*.w", lr=0.2)]).init(params),
        lambda params: fo.sgd(stacked={"enc.*": 0, "*.w": (0, 1)}).init(params),
        lambda params: fo.absent_like(params, rows={"enc.*": 1, "*.w": 2}),
    ],
    ids=["groups", "stacked", "rows"],
)
def test_a_pattern_that_earlier_ones_overrule_is_refused(use):
    with pytest.raises(ValueError, match=r"'\*\.w' of .* has no effect.*'enc\.\*' takes 'enc\.w'"):
        use({"enc": {"w": jnp.ones((2, 2))}})


def test_a_pattern_may_repeat_what_an_earlier_one_says():
    state = fo.sgd(stacked={"enc.*": 0, "*.w": 0}).init({"enc": {"w": jnp.ones((3, 2))}})
    assert state.steps.shape == (3,)
