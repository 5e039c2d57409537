"""Names for private training's containers, under which `jax.export` serialises a step that has them."""

import json

import jax

from functional_optim.privacy.batches import Batch, Origin, Position
from functional_optim.privacy.per_example import Examples, PerExample
from functional_optim.privacy.state import Ledger, PrivateState

for _tuple in (Batch, Examples, Ledger, Origin, PrivateState):
    jax.export.register_namedtuple_serialization(
        _tuple, serialized_name=f"functional_optim.privacy.{_tuple.__name__}"
    )

for _node in (PerExample, Position):
    jax.export.register_pytree_node_serialization(
        _node,
        serialized_name=f"functional_optim.privacy.{_node.__name__}",
        serialize_auxdata=lambda static: json.dumps(static).encode(),
        deserialize_auxdata=lambda data: tuple(json.loads(data)),
    )
