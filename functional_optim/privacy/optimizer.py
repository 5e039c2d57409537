"""The private optimizer that users hold."""

import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import Literal, overload

import jax
import jax.numpy as jnp
import numpy as np

from functional_optim.base.dtypes import widened
from functional_optim.base.messages import listing
from functional_optim.base.outlines import has_outlines, outline_of
from functional_optim.base.paths import flatten
from functional_optim.base.patterns import select_some
from functional_optim.base.types import Grads, Params, Pattern, PyTree, Scalar, Tree
from functional_optim.engine.optimizer import Optimizer, config_of
from functional_optim.engine.options import ByValue, known
from functional_optim.engine.resolution import Resolved, resolve
from functional_optim.jax_compat.factoring.blocks import Block
from functional_optim.jax_compat.mesh_axes import manual_axes
from functional_optim.privacy import guards
from functional_optim.privacy.accounting import Accountant, epsilon_of, whole
from functional_optim.privacy.batches import Batch, checked_batch, poisson_batches
from functional_optim.privacy.differentiation import per_example_gradients
from functional_optim.privacy.mechanism import Mechanism, layers_of
from functional_optim.privacy.per_example import Backward, Examples, PerExample, only_rows
from functional_optim.privacy.stamps import implausible_size, make_stamp, stamps_of
from functional_optim.privacy.state import (
    NOTHING_SPENT,
    Prior,
    PrivateState,
    check_none_refused,
    check_state,
    init_state,
    on_host,
)
from functional_optim.privacy.step import private_step


@dataclasses.dataclass(frozen=True, eq=False)
class PrivateOptimizer(ByValue):
    """An optimizer wrapped in DP-SGD: immutable, and equal and hashable by value. See `make_private`.

    Examples:
        >>> from functional_optim import privacy
        >>> dp = privacy.make_private(
        ...     fo.sgd(), noise_multiplier=1.0, max_grad_norm=1.0, sample_rate=0.5, expected_batch_size=4
        ... )
        >>> state = dp.init({"w": jnp.ones(3)})
        >>> next(iter(dp.batches(jnp.ones((8, 3)), state, physical_batch_size=6))).data.shape
        (6, 3)
    """

    optimizer: Optimizer
    _mechanism: Mechanism
    _poisson_sampling: bool
    _frozen: Pattern | None
    _prior: Prior = NOTHING_SPENT

    def __setstate__(self, attributes: dict[str, object]) -> None:
        """A pickle of format 1 or 2 has no `_prior`, and must still equal a new optimizer."""
        vars(self).update(attributes, _prior=attributes.get("_prior", NOTHING_SPENT))

    def init(self, params: PyTree, key: jax.Array | None = None) -> PrivateState:
        """Returns the state for `params`, from which all noise and sampling follow. Keep it secret.

        If this optimizer was read from a checkpoint, the state starts with that checkpoint's budget.

        Args:
            params: The parameters.
            key: Leave it out for a real run. Each call, also of a compiled function, then draws a fresh
                secret from the operating system. Of several processes, all must call this, and all get the
                same one. Pass a key only to repeat an experiment: whoever knows it can remove the noise.
        """
        _check_not_per_device("init")
        if has_outlines(params):
            return outline_of(lambda params: self.init(params, key), params)
        resolved = resolve(config_of(self.optimizer), params)
        layers_of(self._mechanism.bounds, self._trained(resolved), resolved.params.paths)
        return init_state(self.optimizer.init(params), resolved, key, self._prior)

    def batches(
        self, data: PyTree, state: PrivateState, *, physical_batch_size: int, steps: int | None = None
    ) -> Iterator[Batch]:
        """Draws the Poisson samples of the steps that follow `state`, as batches of one fixed size.

        A sample that is larger is split, and a smaller one, even an empty one, is padded and masked. Pass
        each batch through `forward`, `backward` and `step`, in order.

        Args:
            data: A tree of arrays, with the examples along the first axis.
            state: The newest state. A restored one gets the samples that the run would have got. It is an
                error if `step` has refused any call.
            physical_batch_size: The rows of each batch. It affects the memory use, but not the result.
            steps: The number of logical steps. By default an epoch: `1 / sample_rate`, rounded.
        """
        check_state(state)
        if not self._poisson_sampling:
            raise ValueError("poisson_sampling is False; expected True, since batches draws Poisson samples.")
        size = whole("physical_batch_size", physical_batch_size, 1)
        rate = float(self._mechanism.sample_rate)
        steps = round(1 / rate) if steps is None else whole("steps", steps, 0)
        check_none_refused(state, "batches")
        seed, start = on_host((state.sampling_key, state.steps), state, "batches")
        return poisson_batches(data, rate, size, seed.tolist(), range(int(start), int(start) + steps))

    @overload
    def forward(
        self,
        example_loss: Callable[[Params, PyTree], Scalar],
        params: Params,
        batch: Batch | PyTree,
        state: PrivateState,
        *,
        has_aux: Literal[False] = False,
    ) -> tuple[jax.Array, Backward]: ...

    @overload
    def forward(
        self,
        example_loss: Callable[[Params, PyTree], tuple[Scalar, Tree]],
        params: Params,
        batch: Batch | PyTree,
        state: PrivateState,
        *,
        has_aux: bool,
    ) -> tuple[tuple[jax.Array, Tree], Backward]: ...

    def forward(
        self,
        example_loss: Callable[[Params, PyTree], object],
        params: Params,
        batch: Batch | PyTree,
        state: PrivateState,
        *,
        has_aux: bool = False,
    ) -> tuple[jax.Array | tuple[jax.Array, PyTree], Backward]:
        """Returns the batch's mean loss, which is not private, and `backward`.

        `backward(grads)` takes the gradients so far, or `None`, and returns a tree like `params` whose leaves
        hold per-example gradients. With Poisson sampling it raises ValueError unless they were cleared.

        Args:
            example_loss: A function of the parameters and one example that returns a scalar.
            params: The parameters.
            batch: A `Batch`, which is a Poisson sample. A tree of arrays with the examples along the first
                axis trains too, but `epsilon` has no figure for it unless `poisson_sampling` is false.
            state: The state that the gradients' `step` will get.
            has_aux: `example_loss` returns `(loss, aux)`, and the first result is `(loss, aux)` too, with a
                row of `aux` for each row of the batch.
        """
        check_state(state)
        _check_not_per_device("forward")
        declared = isinstance(batch, Batch)
        resolved, batch = resolve(config_of(self.optimizer), params), checked_batch(batch)
        flat = resolved.params
        losses, aux, factors = per_example_gradients(
            example_loss, flat, self._trained(resolved), batch, state, has_aux
        )
        if declared or not self._poisson_sampling:  # otherwise no epsilon rests on the size
            self._check_size(batch, len(losses))
        loss, rows = _assemble(losses, factors, batch, state.steps, state.pieces, declared=declared)
        guards.record_descent([part.stamp for part in rows.values()], state, calls=0)

        def backward(grads: Grads = None) -> Grads:
            if self._poisson_sampling:
                guards.check_cleared(grads)
            earlier = guards.private_leaves(grads, flat)
            # A leaf that the caller froze in the earlier gradients stays frozen until the step.
            trained = earlier.keys() & rows.keys() if earlier else rows.keys()
            leaves = {}
            for path, param in flat.by_path().items():
                if path in trained:
                    earlier_parts = earlier[path].parts if earlier else ()
                    parts = (*earlier_parts, rows[path])
                    leaves[path] = PerExample(parts, np.shape(param), jnp.result_type(param))
            return flat.rebuild(map(leaves.get, flat.paths))

        return ((loss, aux) if has_aux else loss), backward

    def zero_grad(self, grads: Grads = None, set_to_none: bool = True) -> Grads:
        """Returns `None`. As in Opacus, per-example gradients are dropped whatever `set_to_none` says."""
        return None

    def step(self, params: Params, grads: Grads, state: PrivateState) -> tuple[Params, PrivateState]:
        """Clips and adds the examples' gradients. If the logical batch is complete, adds noise and steps.

        Gradients that the guarantee would not cover, such as those that an earlier step has used, raise
        ValueError. Where that shows only while a compiled program runs, nothing changes but `state.refused`,
        and the next call of `batches` or `epsilon` raises.
        """
        check_state(state)
        leaves = guards.private_leaves(grads, flatten(params))
        if not leaves:
            raise ValueError(
                "step got no gradients; expected those that backward returned. An empty batch needs its "
                "forward and backward too."
            )
        mechanism, poisson = self._mechanism, self._poisson_sampling
        guards.check_stamps(stamps_of(leaves), state, mechanism, poisson)
        params, new_state = private_step(self.optimizer, mechanism, poisson, params, leaves, state)
        guards.record_descent([new_state.steps], state, calls=1)
        return params, new_state

    def epsilon(self, state: PrivateState, delta: float, accountant: Accountant = "rdp") -> float:
        """Returns the epsilon that the steps in `state` have spent, at the settings that each was taken with.

        It raises if `step` has refused a call, or if a step's batch was no Poisson sample and
        `poisson_sampling` is true.

        Args:
            state: The state.
            delta: The guarantee's delta. Choose it well below one over the number of examples, since a run
                that publishes a share delta of them outright meets the guarantee.
            accountant: `"rdp"`, or the tighter and slower `"pld"`.
        """
        return epsilon_of(spent(self, state), delta, accountant)

    def _check_size(self, batch: Batch, length: int) -> None:
        """A compiled step cannot raise, but an unmasked batch's size is known while it is traced."""
        expected = known(self._mechanism.expected_batch_size)
        if batch.mask is not None or batch.position is not None or expected is None:
            return
        too_many, _ = implausible_size(length, expected, np)
        if too_many:
            raise ValueError(
                f"The batch holds {length} examples and no mask, which a sample with an expected size of "
                f"{expected:g} would never do. Correct expected_batch_size, or mask the padding."
            )

    def _trained(self, resolved: Resolved) -> list[str]:
        """The paths that neither our `frozen=` nor the optimizer's selects."""
        params = resolved.params
        frozen = set() if self._frozen is None else set(select_some(self._frozen, params, "frozen"))
        frozen.update(index for index, owner in enumerate(resolved.owners) if owner is None)
        if len(frozen) == len(params.paths):
            raise ValueError(f"frozen= matches every parameter; expected some of {listing(params.paths)}.")
        return [path for index, path in enumerate(params.paths) if index not in frozen]


def _check_not_per_device(caller: str) -> None:
    if axes := manual_axes():
        raise ValueError(
            f"{caller} was called inside shard_map or pmap, over {listing(map(str, axes))}, where JAX adds "
            "up different examples' gradients before they are clipped. Shard the batch under jit."
        )


def spent(dp: PrivateOptimizer, state: PrivateState) -> list[tuple[np.float32, np.float32, int]]:
    """The noise multiplier, rate and number of the steps so far. Raises if they give no true epsilon."""
    check_state(state)
    check_none_refused(state, "epsilon")
    ledger, steps = on_host((state.ledger, state.steps), state, "epsilon")
    if ledger.steps.sum() < steps:
        raise ValueError(
            f"state.ledger accounts for {ledger.steps.sum()} steps; expected all {steps} of state.steps. "
            "Restore the whole state, and not some of its fields."
        )
    if dp._poisson_sampling and ledger.has_unsampled_steps():
        raise ValueError(
            "Some steps took plain arrays, or ran under poisson_sampling=False; expected Poisson samples, "
            "without which epsilon could be too small. Pass forward each batch of dp.batches whole, or as "
            "batch._replace(data=...). Build a privacy.Batch only for a Poisson sample that you draw "
            "yourself. For Opacus' customary figure, which is no proven bound, pass poisson_sampling=False "
            "to make_private."
        )
    return [(noise, rate, int(count)) for noise, rate, count in zip(*ledger, strict=True) if count]


@functools.partial(jax.jit, inline=True, static_argnames="declared")
def _assemble(
    losses: jax.Array,
    factors: dict[str, tuple[Block, ...]],
    batch: Batch,
    steps: jax.Array,
    pieces: jax.Array,
    declared: bool,
) -> tuple[jax.Array, dict[str, Examples]]:
    """The mean loss of the real examples, which is 0 if there are none, and their stamped gradients."""
    real = jnp.ones_like(losses, bool) if batch.mask is None else jnp.asarray(batch.mask)
    total = jnp.sum(only_rows(real, widened(losses)))
    loss = total / jnp.maximum(jnp.sum(real), 1).astype(total.dtype)
    stamp = make_stamp(steps, pieces, batch, real, declared)
    rows = {path: Examples(blocks, real, stamp) for path, blocks in factors.items()}
    return loss.astype(losses.dtype), rows
