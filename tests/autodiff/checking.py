"""Checks generated losses against `jax.grad` and PyTorch: `python -m tests.autodiff.checking FIRST END`."""

import sys
import traceback

import jax
import jax.numpy as jnp
import numpy as np

import functional_optim as fo
from functional_optim.gradients.autodiff.loss import Loss
from functional_optim.gradients.autodiff.savings.choice import Savings
from functional_optim.gradients.leaves import unzeroed
from tests.autodiff.programs import SPARSE, jax_loss, program, uses

STEP = fo.sgd(1.0, stacked={"table": 0, "stack": 0})


def with_savings_off(loss, drawn):
    """`fo.grad` with each saving that could apply to a program switched off, and with both."""
    has_rows = drawn.sparse and uses(drawn.tree, "row", "rows", "layer", "empty")
    has_switch = uses(drawn.tree, "switch", "cond")

    def with_savings(savings):
        return lambda *args: Loss(loss, 0, False, None, drawn.sparse, savings).forward(args, {})[1]()

    choices = [Savings(rows, shares) for rows in {True, not has_rows} for shares in {True, not has_switch}]
    return [with_savings(each) for each in choices if not all(each)]


def spelled_out(grads, params):
    """The dense values as a step reads them, whether each leaf is present, and which of its parts are."""
    dense, parts = fo.densify(unzeroed(grads), params)
    present = {}
    for name, grad in grads.items():
        present[name] = jnp.any(grad.present) if isinstance(grad, fo.Maybe) else jnp.array(grad is not None)
    if isinstance(grads["stack"], fo.Rows) or isinstance(getattr(grads["stack"], "value", None), fo.Rows):
        present["stack"] = parts["stack"].any()
    return dense, present, {name: parts[name] for name in SPARSE}


def assert_close(found, expected):
    # Sums in another order differ in their last bits, and a few layers of sines amplify that.
    tolerance = 1e-11 if expected["a"].dtype == "float64" else 1e-4
    for name, value in expected.items():
        scale = max(1.0, np.abs(value).max(initial=0))
        np.testing.assert_allclose(found[name], value, rtol=0, atol=tolerance * scale, err_msg=name)


def has_parts(tree, mapped=False, in_branch=False):
    """False if a mapped branch looks up no ids, which counts as a use of the whole table."""
    if tree == ("empty", "lookup") and in_branch:
        return False
    mapped, in_branch = mapped or tree[0] == "vmap", in_branch or (mapped and tree[0] in ("switch", "cond"))
    return all(has_parts(part, mapped, in_branch) for part in tree if isinstance(part, tuple))


def check_presence(drawn, found, expected):
    (present, parts), (their_present, their_parts) = found, expected
    assert {name: bool(flag) for name, flag in present.items()} == their_present
    for name in SPARSE if drawn.sparse and has_parts(drawn.tree) else ():
        np.testing.assert_array_equal(
            np.broadcast_to(parts[name], their_parts[name].shape), their_parts[name], name
        )


def second_derivative(gradients, order, outer):
    def penalty(p, route):
        return sum(jnp.sin(g.real).sum() for g in fo.densify(gradients(p, route), p)[0].values())

    if order == "forward":
        return lambda p, route: jax.jvp(lambda p: fo.densify(gradients(p, route), p)[0], (p,), (p,))[1]
    return lambda p, route: fo.densify(outer(penalty)(p, route), p)[0]


def in_torch_convention(transform):
    return lambda f: lambda *args: jax.tree.map(jnp.conj, transform(f)(*args))


def check_program(seed, twin=None):
    """Checks one loss inside and outside `jit`, with each saving on and off. `twin` gives torch's flags."""
    drawn = program(seed)
    loss, params = jax_loss(drawn.tree), jax.tree.map(jnp.asarray, drawn.params)
    traced_once, reference = jax.jit(loss, inline=True), in_torch_convention(jax.grad)
    # An inlined jit gives the same equations each time, and with them JAX's caches spare most of the tracing.
    jaxpr = jax.make_jaxpr(traced_once)(params, drawn.routes[0])
    replayed = lambda p, route: jax.core.eval_jaxpr(jaxpr.jaxpr, jaxpr.consts, *jax.tree.leaves(p), route)[0]  # noqa: E731
    others = with_savings_off(replayed, drawn)
    direct = fo.grad(jax.jit(loss) if seed % 2 else loss, sparse=drawn.sparse)

    @jax.jit
    def everything(p, route):
        grads = direct(p, route)
        found = {"expected": reference(replayed)(p, route), "first": [spelled_out(grads, p)]}
        found["first"] += [spelled_out(each(p, route), p) for each in others]
        if seed % 4 == 0:
            found["stepped"] = STEP.step(p, grads, STEP.init(p))
        if drawn.order != "first":
            found["second"] = second_derivative(direct, drawn.order, fo.grad)(p, route)
            found["expected second"] = second_derivative(reference(replayed), drawn.order, reference)(
                p, route
            )
        return found

    for i, route in enumerate(drawn.routes):
        found = jax.device_get(everything(params, route))
        if i == 0:
            for each in (fo.grad(loss, sparse=drawn.sparse), *others):
                found["first"].append(jax.jit(spelled_out)(each(params, jnp.asarray(route)), params))
        presence = twin(drawn, route) if twin else None
        for dense, *flags in found["first"]:
            assert_close(dense, found["expected"])
            jax.tree.map(np.testing.assert_array_equal, flags, list(found["first"][0][1:]))
        if presence:
            check_presence(drawn, found["first"][0][1:], presence)
        if "second" in found:
            assert_close(found["second"], found["expected second"])
        if "stepped" in found:
            stepped, state = found["stepped"]
            assert_close(stepped, jax.tree.map(np.subtract, drawn.params, found["expected"]))
            counts, parts = STEP.step_counts(params, state), found["first"][0][2]
            assert all(np.all(counts[name] == parts[name]) for name in SPARSE)


def jax_refuses(seed):
    drawn = program(seed)
    reference = in_torch_convention(jax.grad)
    gradients = reference(jax_loss(drawn.tree))
    if drawn.order != "first":
        gradients = second_derivative(gradients, drawn.order, reference)
    try:
        jax.jit(gradients).lower(drawn.params, drawn.routes[0])
    except Exception:
        return True
    return False


if __name__ == "__main__":
    import tests.conftest  # noqa: F401
    from tests.autodiff.torch_twin import torch_presence
    from tests.compiler import compiler

    failed = []
    with compiler(quick=True):
        for seed in range(*map(int, sys.argv[1:])):
            try:
                check_program(seed, torch_presence)
            except Exception:
                if jax_refuses(seed):
                    print(f"seed {seed}: jax.grad fails on it too", flush=True)
                    continue
                failed.append(seed)
                print(f"seed {seed}: {program(seed).tree}\n{traceback.format_exc(-2)}", flush=True)
            if seed % 50 == 49:
                jax.clear_caches()  # the process would run out of memory maps
                print(f"through seed {seed}: {len(failed)} failed", flush=True)
    sys.exit(f"failed: {failed}" if failed else 0)
