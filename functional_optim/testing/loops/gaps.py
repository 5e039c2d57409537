"""Finding what `compare_loops` has left unchecked."""

from __future__ import annotations

import hashlib
from collections.abc import Collection, Hashable, Iterable, Iterator, Mapping

import numpy as np

from functional_optim.interop.tensors import is_tensor, to_numpy, view_of
from functional_optim.interop.torch_types import LiveOptimizer, Module, Tensor
from functional_optim.interop.weights import is_module
from functional_optim.testing.coverage import NAN, Coverage
from functional_optim.testing.loops.gradients import Slots
from functional_optim.testing.loops.running import parameters_of
from functional_optim.testing.loops.twins import Follower
from functional_optim.testing.torch_operations import storage_of
from functional_optim.testing.torch_run import has_dropout


def _digest(tensor: Tensor) -> bytes:
    return hashlib.sha256(np.ascontiguousarray(view_of(tensor)).tobytes()).digest()


class LoopGaps:
    """Watches the reference run: every module that it calls or keeps in a variable, and every optimizer.

    Attributes:
        frozen_step: The last step that has read a parameter which nothing had changed.
    """

    def __init__(self) -> None:
        self._layers: dict[Module, str] = {}
        self._optimizers: dict[LiveOptimizer, None] = {}
        self._names: dict[int, str] = {}  # of the tensors outside any module
        self._undropped: dict[Module, bool] = {}  # whether a dropout has only run in evaluation mode
        # By place, which is a layer and an attribute, since a loop may put a new tensor there.
        self._first: dict[Hashable, bytes] = {}  # a digest of the first value
        self._compared: set[Hashable] = set()
        # By the `id` of a parameter.
        self._stepped: set[int] = set()
        self._paired: set[int] = set()  # stepped by an optimizer that was compared
        self._alive: list[Tensor] = []  # so that no other tensor gets the same id
        # By the path of a parameter.
        self._visible: dict[str, dict[str, bool]] = {}  # under its model: whether a step exceeded rounding
        self._shown: dict[str, bool] = {}  # whether a slip in its gradient would have shown
        self._agreeing: dict[str, bool] = {}  # whether its two unnamed states share an array
        self._frozen: dict[str, tuple[Hashable, Tensor]] = {}
        self.frozen_step = 0

    def _tensors(self) -> Iterator[tuple[Hashable, str, Tensor, bool]]:
        """The place, the name and the tensor of each parameter and buffer, and whether it is a parameter."""
        seen = set()
        for layer, prefix in self._layers.items():
            for is_parameter, tensors in ((True, layer._parameters), (False, layer._buffers)):
                for name, tensor in tensors.items():
                    if tensor is not None and id(tensor) not in seen and name != "num_batches_tracked":
                        seen.add(id(tensor))
                        yield (layer, name), f"{prefix}.{name}", tensor, is_parameter
        for optimizer in self._optimizers:
            for tensor in parameters_of(optimizer):
                if id(tensor) not in seen:
                    unnamed = f"a parameter of shape {list(tensor.shape)} in {type(optimizer).__name__}"
                    yield id(tensor), self._names.get(id(tensor), unnamed), tensor, True

    def observe(
        self, run: Follower, read: Collection[Hashable], compared: Iterable[Tensor], paired: Iterable[Tensor]
    ) -> None:
        """Takes in one step.

        Args:
            run: The reference, which has just yielded.
            read: The storages that it has computed with.
            compared: Its tensors that were compared.
            paired: Its parameters whose optimizers were.
        """
        self._find_modules(run)
        for optimizer, groups, _ in run.loop.optimizer_steps:
            self._optimizers[optimizer] = None
            self._stepped.update(groups)
        self._paired.update(self._stepped.intersection(map(id, paired)))
        for layer in filter(has_dropout, run.loop.called):
            self._undropped[layer] = self._undropped.get(layer, True) and not layer.training

        compared_ids, frozen = set(map(id, compared)), {}
        for place, name, tensor, is_parameter in self._tensors():
            is_new = place not in self._first
            if is_new:
                self._first[place] = _digest(tensor)
                self._alive.append(tensor)
            if id(tensor) in compared_ids and place not in self._compared and run.loop.steps_taken:
                if is_new or self._has_changed(place, tensor):
                    self._compared.add(place)
            elif place in self._compared:
                continue
            is_untrained = is_parameter and id(tensor) not in self._stepped
            if is_untrained and storage_of(tensor) in read and not self._has_changed(place, tensor):
                frozen[name] = place, tensor
        if frozen:
            self._frozen, self.frozen_step = frozen, run.loop.steps_taken

    def frozen(self) -> dict[str, np.ndarray]:
        """The values of the parameters that `frozen_step` has read, and that have never changed."""
        values = {}
        for name, (place, tensor) in self._frozen.items():
            if id(tensor) not in self._stepped and not self._has_changed(place, tensor):
                values[name] = to_numpy(tensor)
        return values

    def _find_modules(self, run: Follower) -> None:
        """Names each module as it was yielded, or else by its variable, or else by its class."""
        variables = run.loop.variables()
        self._layers |= run.modules
        roots = [(name, value) for name, value in variables.items() if is_module(value)]
        roots += [(type(layer).__name__, layer) for layer in run.loop.called]
        for name, root in roots:
            if root in self._layers:
                continue
            for inner, layer in root.named_modules(prefix=name):
                self._layers.setdefault(layer, inner)
        self._names |= {id(value): name for name, value in variables.items() if is_tensor(value)}
        self._names |= run.values.paths

    def _has_changed(self, place: Hashable, tensor: Tensor) -> bool:
        return place in self._first and _digest(tensor) != self._first[place]

    def observe_steps(self, names: Collection[str], visible: Mapping[str, bool]) -> None:
        """Takes in the parameters that have moved, and whether each step stood out of its rounding."""
        for path, is_visible in visible.items():
            name = max((name for name in names if f"{path}.".startswith(f"{name}.")), key=len)
            steps = self._visible.setdefault(name, {})
            steps[path] = steps.get(path, False) or is_visible

    def observe_gradients(self, shown: Mapping[str, bool], slots: Mapping[str, Slots]) -> None:
        """Takes in the result of `Measurement.shown_gradients`, and the states that names cannot pair."""
        for path, is_shown in shown.items():
            self._shown[path] = self._shown.get(path, False) or is_shown
        # Two states that agree at first may part later, so it is their last yield that counts.
        self._agreeing |= {path: each.agree() for path, each in slots.items()}

    def _blurred_models(self) -> list[str]:
        """Those whose steps mostly hide in rounding. A few such are usual, as for a bias before a norm."""
        blurred = []
        for name, steps in self._visible.items():
            clear = [path for path, is_visible in steps.items() if is_visible or self._agreeing.get(path)]
            if 2 * len(clear) < len(steps):
                blurred.append(name)
        return blurred

    def record(self, coverage: Coverage) -> None:
        """Tells `coverage` what was not checked, after a run in which all steps agreed."""
        held = {id(param) for each in self._optimizers for param in parameters_of(each)}
        names: dict[str, list[str]] = {subject: [] for subject in ("unyielded", "buffers", "options", "idle")}
        nonfinite = []
        for place, name, tensor, is_parameter in self._tensors():
            if is_parameter and tensor.is_floating_point() and tensor.isnan().any():
                nonfinite.append(name)
            if id(tensor) in self._paired:
                continue
            if id(tensor) in self._stepped or self._has_changed(place, tensor):
                if place not in self._compared:
                    names["unyielded" if is_parameter else "buffers"].append(name)
                elif id(tensor) in self._stepped:
                    names["options"].append(name)
            elif id(tensor) in held and tensor.requires_grad and place not in self._compared:
                names["idle"].append(name)
        advice = "Yield them from both loops"
        coverage.lacks("unyielded", f"the weights {{}}, which torch changes. {advice}", names["unyielded"])
        coverage.lacks("buffers", f"the buffers {{}}, which torch updates. {advice}", names["buffers"])
        coverage.lacks("options", "the optimizer of {}. Yield it beside its model", names["options"])
        coverage.lacks("idle", "the training of {}, which no step gave a gradient", names["idle"])
        if all(self._undropped.values()):
            coverage.lacks(
                "dropout", "dropout, which is off in {}", [self._layers[x] for x in self._undropped]
            )
        text = "the steps of {}, which hardly exceed their rounding. Compare in float64, or yield more often"
        coverage.lacks("resolution", text, self._blurred_models())
        unshown = [
            path for path, is_shown in self._shown.items() if not (is_shown or self._agreeing.get(path))
        ]
        text = (
            "the gradients of {}, which neither the steps nor the optimizer's state show to 1%. "
            "Yield them from both loops; or, if the rate is small, compare in float64"
        )
        coverage.lacks("resolution", text, unshown)
        coverage.lacks("resolution", NAN, nonfinite)
