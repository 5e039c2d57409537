"""The arguments `moment_dtype` and `master_weights`, and the form that they declare for each leaf."""

import contextlib
import itertools
from collections.abc import Collection, Mapping
from typing import Any, Literal, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np

from functional_optim.base.dtypes import is_inexact, working_dtype
from functional_optim.base.stacks import Stack
from functional_optim.base.types import Shape, Slots
from functional_optim.engine.options import Options, boolean
from functional_optim.engine.rule import Rule, SlotKind
from functional_optim.engine.storage.encoding import ENCODINGS, Encoding, Slot, is_companion
from functional_optim.engine.storage.encodings.floats import Floats
from functional_optim.engine.storage.form import Form
from functional_optim.engine.storage.masters import MASTER_NAMES, MASTERS, NoMaster


class Storage(NamedTuple):
    """The arguments that say how a group's state is stored."""

    moment_dtype: np.dtype | None = None
    master_weights: bool | Literal["compact"] = False

    @staticmethod
    def checked(**arguments: Any) -> dict[str, Any]:
        """Returns some of these arguments in their stored form, or raises."""
        if (dtype := arguments.get("moment_dtype")) is not None:
            arguments["moment_dtype"] = dtype = jnp.dtype(dtype)
            if dtype not in ENCODINGS:
                known = ", ".join(sorted(str(key) for key in ENCODINGS if key is not None))
                raise ValueError(f"moment_dtype is {dtype}; expected {known}, or None for float32 and wider.")
        if isinstance(master := arguments.get("master_weights"), str):
            if master not in MASTERS:
                raise ValueError(f"master_weights is {master!r}; expected True, False or 'compact'.")
        elif "master_weights" in arguments:
            arguments["master_weights"] = boolean("master_weights", master)
        return arguments

    @property
    def encoding(self) -> type[Encoding]:
        """The encoding of all leaves but those that stay in floats."""
        return ENCODINGS[self.moment_dtype]

    def check(self, rule: Rule, options: Options, where: str) -> None:
        """Raises ValueError unless the slots that `rule` declares are sound in this storage."""
        try:
            self._check_kinds(rule, options, _kinds(rule, options))
        except ValueError as error:
            raise ValueError(f"{type(rule).__name__} cannot train {where}: {error}") from None

    def form(
        self,
        rule: Rule,
        options: Options,
        param: jax.ShapeDtypeStruct,
        stack: Stack,
        slots: Slots,
        saved: Slots | None = None,
    ) -> Form:
        """The form of a leaf for which the rule made `slots`. Raises ValueError if it cannot be stored.

        The first release stored a rule's integer slots as floats. Such a slot in `saved` stays so.
        """
        for name in slots:
            if name in MASTER_NAMES or is_companion(name):
                raise ValueError(
                    f"its slot {name!r} has a name that the engine reserves; expected another name."
                )
        if self.master_weights == "compact" and param.dtype.itemsize < 4 and param.dtype != jnp.bfloat16:
            raise ValueError(
                f"it is {param.dtype}; master_weights='compact' expects bfloat16. "
                "Give it master_weights=True."
            )
        floats = {name for arrays in (slots, saved or {}) for name in arrays if is_inexact(arrays[name])}
        kinds, work = _kinds(rule, options), working_dtype(param.dtype)
        described = tuple(
            Slot(name, kinds.get(name, "other"), slot.shape, work if name in floats else slot.dtype)
            for name, slot in sorted(slots.items())
        )
        self._check_kinds(rule, options, {slot.name: slot.kind for slot in described})
        return self._form(described, param.shape, param.dtype, stack)

    def _check_kinds(self, rule: Rule, options: Options, kinds: Mapping[str, SlotKind]) -> None:
        try:
            self.encoding.check(rule, options, kinds)
        except ValueError as error:
            raise ValueError(f"{error} Give it moment_dtype=None, which a fo.Group can set too.") from None

    def _form(self, slots: tuple[Slot, ...], shape: Shape, dtype: np.dtype, stack: Stack) -> Form:
        encoding = None
        if slots and working_dtype(dtype) == jnp.float32:  # float64 and complex leaves stay in floats
            encoding = self.encoding.for_leaf(slots, shape, stack)
        master = MASTERS[self.master_weights] if dtype != working_dtype(dtype) else NoMaster
        return Form(encoding or Floats(slots), master(shape, dtype))


def _kinds(rule: Rule, options: Options) -> Mapping[str, SlotKind]:
    kinds = rule.slot_kinds(options)
    for name, kind in kinds.items():
        if kind not in get_args(SlotKind):
            raise ValueError(f"slot_kinds has {kind!r} for {name!r}; expected one of {get_args(SlotKind)}.")
    return kinds


def newest_format(names: Collection[str]) -> int:
    """The newest format that this release writes for slots whose arrays have these names."""
    formats = []
    for encoding in ENCODINGS.values():
        if not encoding.suffixes or any(name.endswith(encoding.suffixes) for name in names):
            formats.append(encoding.format)
    return max(formats)


def recognised(path: str, param: jax.Array, stack: Stack, stored: Slots) -> Form:
    """The form of a leaf whose optimizer is not at hand: the one that would store exactly these arrays."""
    shape, dtype = np.shape(param), jnp.result_type(param)
    codes = {name: array for name, array in stored.items() if name not in MASTER_NAMES}
    for storage in itertools.starmap(Storage, itertools.product(ENCODINGS, MASTERS)):
        with contextlib.suppress(ValueError):  # the encoding holds no such slots
            form = storage._form(storage.encoding.slots_in(codes, working_dtype(dtype)), shape, dtype, stack)
            if form.mismatch(path, stored) is None:
                return form
    found = ", ".join(f"{name} as {array.dtype}{list(array.shape)}" for name, array in stored.items())
    raise ValueError(
        f"The state of {path!r} holds {found}; expected the arrays that some moment_dtype and master_weights "
        f"store for a parameter of {dtype}{list(shape)}. Restore it in the dtypes that it was saved in."
    )
