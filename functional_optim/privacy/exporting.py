"""Names for private training's containers, under which `jax.export` serialises a step that has them."""

import json

import jax

from functional_optim.privacy.batches import Batch, Position
from functional_optim.privacy.per_example import Examples, PerExample
from functional_optim.privacy.state import Ledger, PrivateState

for _tuple in (Batch, Examples, Ledger, Position, PrivateState):
    jax.export.register_namedtuple_serialization(
        _tuple, serialized_name=f"functional_optim.privacy.{_tuple.__name__}"
    )

jax.export.register_pytree_node_serialization(
    PerExample,
    serialized_name="functional_optim.privacy.PerExample",
    serialize_auxdata=lambda shape: json.dumps(shape).encode(),
    deserialize_auxdata=lambda data: tuple(json.loads(data)),
)
