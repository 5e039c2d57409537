"""A file of Opacus: carrying the budget that its run has spent into a private state, and back."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from functional_optim.base.messages import describe, listing
from functional_optim.base.types import PyTree
from functional_optim.engine.optimizer import Optimizer
from functional_optim.engine.state import State
from functional_optim.interop.formats.interface import Format, Run
from functional_optim.interop.opacus_runs import (
    AnyOptimizer,
    AnyState,
    check_reads_as_plain,
    check_takes_plain_steps,
    inner_run,
)
from functional_optim.interop.refusals import Ignore, check_ignored
from functional_optim.interop.saved.nodes import nodes_in
from functional_optim.privacy import PrivateOptimizer, PrivateState, make_private
from functional_optim.privacy.optimizer import spent
from functional_optim.privacy.state import Prior

History: TypeAlias = Sequence[tuple[float, float, int]]
"""An accountant's rows: a noise multiplier, a sample rate, and the steps taken with them."""

HAS_ACCOUNTANT = "it records a privacy budget"
_NEEDED = ("max_grad_norm", "expected_batch_size", "noise_multiplier", "sample_rate")
_POISSON = "poisson_sampling"  # our own entry in the accountant's state, which Opacus ignores


class OpacusFile(Format):
    """The accountant, and the schedulers of the noise and of the clipping, at any depth."""

    @staticmethod
    def detect(source: Mapping[str, Any]) -> bool:
        return find_accountant(source) is not None

    def check(self, arguments: Mapping[str, Any], ignore: Ignore, *, writing: bool) -> None:
        private, accountant = arguments.get("private"), find_accountant(self.content) or {}
        if not writing and not isinstance(private, Mapping):
            if private is None:
                check_reads_as_plain(HAS_ACCOUNTANT, private)
            return
        _check_history(accountant)
        unknown = accountant.keys() - {"history", "mechanism", _POISSON}
        check_ignored(unknown, ignore, "The accountant's state also holds {}, which may count in its budget.")
        keys = [key for key, _ in nodes_in(self.content)]
        noise = [key for key in keys if key.endswith("noise_scheduler_state_dict")]
        clipping = [key for key in keys if key.endswith("grad_clip_scheduler_state_dict")]
        if not isinstance(private, Mapping):
            check_ignored(noise + clipping, ignore, "The schedule in {} would stay where it is.")
            return
        if noise and "noise_multiplier" not in private:
            raise ValueError(
                "The checkpoint has a 'noise_scheduler_state_dict', whose schedule does not cross; "
                "expected a noise_multiplier in private=. To change it later, call make_private again and "
                "keep the state."
            )
        check_ignored(
            clipping, ignore, "The schedule in {} does not cross, so max_grad_norm would stay fixed."
        )

    def record(self, run: Run) -> None:
        record_budget(find_accountant(self.content) or {}, run.opt, run.state, run.arguments.get("private"))
        run.parts["private"] = False  # the budget is settled, and to_torch writes the rest


def _check_history(accountant: Mapping[str, Any]) -> None:
    if accountant.get("mechanism") not in ("rdp", "prv", "gdp"):
        raise ValueError(
            f"The accountant's mechanism is {accountant.get('mechanism')!r}; expected 'rdp', 'prv' or 'gdp', "
            "whose histories count steps with Gaussian noise. For a plain run, pass private=False."
        )
    history: Any = accountant.get("history")
    for row in history if isinstance(history, list) else [history]:
        is_row = isinstance(row, list | tuple) and len(row) == 3
        if not (is_row and row[0] >= 0 and 0 < row[1] <= 1 and row[2] >= 0 and row[2] == int(row[2])):
            raise ValueError(
                f"The accountant's history has {row!r}; expected rows of a noise multiplier, a sample rate "
                "and a number of steps. For a plain run, pass private=False."
            )


def find_accountant(checkpoint: Mapping[str, Any]) -> dict[str, Any] | None:
    """The state dict of Opacus' accountant, under any key and at any depth."""
    accountants = {
        key: node
        for key, node in nodes_in(checkpoint)
        if isinstance(node, dict)
        and (node.keys() >= {"history", "mechanism"} or key.endswith("privacy_accountant_state_dict"))
    }
    if len(accountants) > 1:
        raise ValueError(
            f"The checkpoint records a privacy budget under each of {listing(accountants)}; expected one. "
            "Load the file, and pass the dict of one private run."
        )
    return next(iter(accountants.values()), None)


def with_budget(
    accountant: Mapping[str, Any] | None, private: object, params: PyTree, opt: Optimizer, state: State
) -> tuple[PrivateOptimizer, PrivateState]:
    """Returns the private optimizer that `private` describes, and a state that holds the budget spent."""
    if not isinstance(private, Mapping):
        raise TypeError(
            f"private is {describe(private)}; expected a dict of make_private's arguments, or False."
        )
    if accountant is None:
        raise ValueError(
            "private= is given, but there is no 'privacy_accountant_state_dict', so the budget that was "
            "spent is unknown. Save the run with PrivacyEngine.save_checkpoint."
        )
    history = accountant["history"]
    last = dict(zip(("noise_multiplier", "sample_rate"), history[-1], strict=False)) if history else {}
    if last.get("noise_multiplier") == 0:  # a run goes on without noise only if the caller says so
        last = {}
    if private.get("poisson_sampling") is False and "sample_rate" in last and "sample_rate" not in private:
        raise ValueError(
            f"The last sample rate in the history is {last['sample_rate']:g}. Without Poisson sampling a "
            "step may sum several batches, and Opacus then records that many times the rate; expected a "
            "sample_rate in private=, which is that of one batch."
        )
    arguments = {**last, **private}
    if missing := [name for name in _NEEDED if name not in arguments]:
        raise ValueError(
            f"private= lacks {listing(missing)}, which the checkpoint and its history do not give."
        )
    key = arguments.pop("key", None)
    # The optimizer holds the budget, so that a later call of its `init` does not forget it.
    rows = tuple((float(noise), float(rate), int(count)) for noise, rate, count in history)
    prior = Prior(rows, unsampled=accountant.get(_POISSON) is False)
    dp = dataclasses.replace(make_private(opt, **arguments), _prior=prior)
    return dp, dp.init(params, key)._replace(inner=state)


def record_budget(accountant: dict[str, Any], opt: AnyOptimizer, state: AnyState, private: object) -> None:
    """Brings an accountant's history up to the run. Raises if the result would understate what was spent."""
    old, inner = accountant["history"], inner_run(opt, state)[1]
    if isinstance(opt, PrivateOptimizer) and isinstance(state, PrivateState):
        if int(state.pieces):
            raise ValueError(
                "The private state is in the middle of a logical step; expected one between steps."
            )
        # The ledger has single precision. A setting that Opacus already has keeps its own value.
        exact = {np.float32(x): x for row in old for x in row[:2]}
        new = [
            (exact.get(noise, float(noise)), exact.get(rate, float(rate)), count)
            for noise, rate, count in spent(opt, state)
        ]
        advice = (
            "Continue that run with from_checkpoint(private=...), or pass an earlier checkpoint as like=."
        )
        _check_covers(new, old, "like", advice)
        if state.ledger.has_unsampled_steps():
            accountant[_POISSON] = False
    else:
        check_takes_plain_steps(HAS_ACCOUNTANT, private)
        new = [*old, (0.0, 1.0, max(int(inner.count) - _steps(old), 1))]  # no noise, so no finite epsilon
    if accountant.get("mechanism") == "gdp" and len(new) > 1:
        raise ValueError(
            f"The run has steps at {len(new)} settings of the noise and the rate; expected one, since "
            "Opacus' 'gdp' accountant would leave all but the last out of the budget. Pass a checkpoint of "
            "its 'rdp' or 'prv' accountant as like=."
        )
    accountant["history"] = new


def check_keeps_budget(old: Mapping[str, Any], new: Mapping[str, Any], name: str) -> None:
    """Raises if the checkpoint `old` records steps that `new`, which would replace it, lacks."""
    if before := find_accountant(old):
        after = find_accountant(new) or {"history": []}
        _check_covers(after["history"], before["history"], name, "Save under another name.")


def _steps(history: History) -> int:
    return sum(int(count) for _, _, count in history)


def _check_covers(new: History, old: History, holder: str, advice: str) -> None:
    """Raises unless each old step has a new one of its own, with no more noise and no lower a rate.

    Equal rows cannot be asked for, since a full ledger merges rows into the least private of their settings.
    """
    by_rate = sorted(new, key=lambda row: row[1])
    unclaimed = [count for _, _, count in by_rate]
    # The least noise comes first, since the fewest rows can stand for it.
    for noise, rate, count in sorted(old, key=lambda row: row[0]):
        for i, (own_noise, own_rate, _) in enumerate(by_rate):
            if np.float32(own_noise) <= np.float32(noise) and np.float32(own_rate) >= np.float32(rate):
                claimed = min(count, unclaimed[i])
                count, unclaimed[i] = count - claimed, unclaimed[i] - claimed
        if count:
            raise ValueError(
                f"The privacy budget in {holder} would shrink: it records {_steps(old)} steps, and this "
                f"run's {_steps(new)} private steps lack {count} of those at noise_multiplier={noise:g} and "
                f"sample_rate={rate:g}. {advice}"
            )
