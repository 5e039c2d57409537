"""Comparing the options with which two loops have stepped, although they are seen only at the yields."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Mapping, Sequence

from functional_optim.engine.options import Options
from functional_optim.interop.layouts.tensor_mapping import Link
from functional_optim.interop.state.param_groups import TorchGroup
from functional_optim.interop.torch_types import LiveOptimizer
from functional_optim.testing.loops.optimizers import Member, Pairing
from functional_optim.testing.loops.running import OptimizerStep
from functional_optim.testing.options import NamedOptions, in_words, is_own_class
from functional_optim.testing.trial_steps import Trained
from functional_optim.testing.trials import OptionCheck, OtherOptions


class LoopOptions:
    """Keeps each torch optimizer's first and last step since it was last yielded.

    What the port used for its last step has to be worked out backwards, which a scheduler with a state of its
    own does not allow. What it was about to use at the earlier yield is stale if the loop has set a rate
    since. So it is enough if either agrees with what torch used.
    """

    def __init__(self, rtol: float) -> None:
        self._rtol, self._check = rtol, OptionCheck(rtol)
        self._first: dict[LiveOptimizer, OptimizerStep] = {}
        self._last: dict[LiveOptimizer, OptimizerStep] = {}
        self._groups: dict[int, TorchGroup] = {}
        self._skipped: set[int] = set()
        self._upcoming: dict[str, tuple[NamedOptions, list[Link]]] = {}

    @property
    def obstacles(self) -> Mapping[str, str]:
        """See `OptionCheck`."""
        return self._check.obstacles

    def observe(self, steps: Sequence[OptimizerStep]) -> None:
        """Takes in torch's steps since the last yield."""
        self._groups, self._skipped = {}, set()
        for step in steps:
            self._first.setdefault(step.optimizer, step)
            self._last[step.optimizer] = step
            self._groups |= step.groups
            self._skipped.update(id(param) for param in step.held if id(param) not in step.groups)

    def steps_of(self, paths: Mapping[int, str]) -> tuple[dict[str, TorchGroup], set[str]]:
        """The group of each parameter that those steps have updated, and the ones that they have skipped."""
        groups = {paths[param]: group for param, group in self._groups.items() if param in paths}
        return groups, {paths[param] for param in self._skipped if param in paths}

    def end_step(self, pairings: Sequence[Pairing]) -> None:
        """Keeps what the port's optimizers are about to use."""
        for pairing in pairings:
            self._first.pop(pairing.optimizer, None)
            self._last.pop(pairing.optimizer, None)
            if named := pairing.named_options(self._rtol):
                self._upcoming |= {member.path: (named, member.links) for member in pairing.members}

    def _stepped(self, pairing: Pairing) -> Iterator[tuple[Member, TorchGroup, Options | None]]:
        """Each parameter of torch's last step, with its group and the port's options that differ."""
        if pairing.optimizer not in self._last:
            return
        first, last = self._first[pairing.optimizer].groups, self._last[pairing.optimizer].groups
        named = pairing.named_options(self._rtol, steps_back=1)
        for member in pairing.members:
            if id(member.tensor) not in last:
                continue
            group = last[id(member.tensor)]
            differing = _differing(named, member.links, group) if named else None
            if differing and member.path in self._upcoming and id(member.tensor) in first:
                earlier = _differing(*self._upcoming[member.path], first[id(member.tensor)]) or {}
                differing = {name: value for name, value in differing.items() if name in earlier}
            yield member, group, differing

    def has_stepped_once(self, optimizer: LiveOptimizer) -> bool:
        """Whether it has taken exactly one step since it was last yielded."""
        return optimizer in self._last and self._last[optimizer] is self._first[optimizer]

    def named(self, pairings: Sequence[Pairing]) -> set[str]:
        """The parameters whose options all agree by name."""
        paths = set()
        for pairing in pairings:
            for member, group, differing in self._stepped(pairing):
                if differing == {} and not is_own_class(group.source):  # `None` is for optax
                    paths.add(member.path)
        return paths

    def by_name(self, pairings: Sequence[Pairing]) -> OtherOptions | None:
        """A parameter of one of torch's own classes whose options differ, and how they do."""
        for pairing in pairings:
            if is_own_class(pairing.optimizer):
                continue
            for member, group, differing in self._stepped(pairing):
                if differing:
                    return OtherOptions(member.path, in_words(differing, group))
        return None

    def in_doubt(self, pairings: Sequence[Pairing], path: str) -> str:
        """How a parameter's options differ in only one of the two views, which counts once its step does."""
        for pairing in pairings:
            for member, group, _ in self._stepped(pairing):
                if member.path != path:
                    continue
                named = pairing.named_options(self._rtol, steps_back=1)
                first = self._first[pairing.optimizer].groups.get(id(member.tensor))
                if path in self._upcoming and first and (other := _differing(*self._upcoming[path], first)):
                    return in_words(other, first)
                if named and (other := _differing(named, member.links, group)):
                    return in_words(other, group)
        return ""

    def port_rate(self, pairings: Sequence[Pairing], path: str) -> float | None:
        """See `OptionCheck.rate`."""
        for pairing in pairings:
            for member, group, differing in self._stepped(pairing):
                if member.path == path:
                    trained = Trained(path, member.tensor, member.read, 0.0, 0.0, group, differing)
                    return self._check.rate(pairing.port, trained)
        return None

    def by_trial(
        self,
        pairings: Sequence[Pairing],
        allowed_and_moved: Callable[[str], tuple[float, float]],
        again: bool = False,
    ) -> OtherOptions | None:
        """The same for the other optimizers. With `again`, earlier trials are repeated."""
        check = OptionCheck(self._rtol) if again else self._check
        for pairing in pairings:
            trained = []
            for member, group, differing in self._stepped(pairing):
                allowed, moved = allowed_and_moved(member.path)
                trained.append(
                    Trained(member.path, member.tensor, member.read, allowed, moved, group, differing)
                )
            if (other := check.difference(pairing.optimizer, pairing.port, trained)) is not None:
                return other
        return None


def _differing(named: NamedOptions, links: list[Link], group: TorchGroup) -> Options | None:
    """`NamedOptions.differing` for the first of a parameter's leaves whose options do not all agree."""
    for link in links:
        if (options := named.differing(link, group)) != {}:
            return options
    return {}
