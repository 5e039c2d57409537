"""Names for our containers, under which `jax.export` serialises a step that takes or returns them."""

import json

import jax

from functional_optim.averaging import Average
from functional_optim.engine.state import State
from functional_optim.engine.step import Metrics
from functional_optim.gradients.leaves import Maybe
from functional_optim.gradients.rows import RowBuffer, Rows
from functional_optim.quasi_newton.history import History
from functional_optim.quasi_newton.iteration import LBFGSState
from functional_optim.scaler import ScalerState

for _tuple in (State, ScalerState, Average, LBFGSState, History, Metrics):
    jax.export.register_namedtuple_serialization(
        _tuple, serialized_name=f"functional_optim.{_tuple.__name__}"
    )

for _node in (Maybe, Rows, RowBuffer):
    jax.export.register_pytree_node_serialization(
        _node,
        serialized_name=f"functional_optim.{_node.__name__}",
        serialize_auxdata=lambda static: json.dumps(static).encode(),
        deserialize_auxdata=json.loads,
    )
