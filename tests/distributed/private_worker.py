"""One of two processes that start a private run with no key. It saves the keys that it got."""

import sys
from pathlib import Path

import jax
import numpy as np

import functional_optim as fo
from functional_optim import privacy
from tests.distributed.worker import example

if __name__ == "__main__":
    directory, process_id, port, _ = sys.argv[1:]
    example.connect(2, int(process_id), int(port))
    dp = privacy.make_private(
        fo.sgd(), noise_multiplier=1.0, max_grad_norm=1.0, sample_rate=0.5, expected_batch_size=4
    )
    mesh = jax.make_mesh((4,), ("data",), (jax.sharding.AxisType.Auto,))
    local = np.zeros(4, np.float32)
    sharded = jax.device_put(local, jax.NamedSharding(mesh, jax.P("data")))
    states = dp.init(local), dp.init(sharded), jax.jit(dp.init)(sharded)
    keys = [key.addressable_data(0) for state in states for key in (state.noise_key, state.sampling_key)]
    np.save(Path(directory) / f"{process_id}.npy", keys)
    try:
        jax.jit(dp.init)(local)
    except ValueError as error:
        print("refused", error)
