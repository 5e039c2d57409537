"""Text that travels in a traced program, for `memory_report` to read. It compiles to nothing."""

import json
from collections.abc import Mapping
from typing import Any

import jax
import jax.ad_checkpoint

from functional_optim.jax_compat.jaxprs import equations

_PREFIX = "functional_optim.whole_gradients "


def with_remarks(value: jax.Array, remarks: Mapping[str, str]) -> jax.Array:
    """`value`, by way of an equation that holds `remarks`. The program must go on to use the result."""
    return jax.ad_checkpoint.checkpoint_name(value, _PREFIX + json.dumps(dict(remarks)))


def remarks_in(jaxpr: Any) -> dict[str, str] | None:
    """All remarks in a jaxpr, or `None` if it has no equation of `with_remarks`."""
    names = [
        eqn.params.get("name") or getattr(eqn.params.get("_prim"), "name", None) for eqn in equations(jaxpr)
    ]
    decoded = [json.loads(str(name).removeprefix(_PREFIX)) for name in names if str(name).startswith(_PREFIX)]
    return {path: text for remarks in decoded for path, text in remarks.items()} if decoded else None
