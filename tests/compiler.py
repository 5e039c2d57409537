"""Switches between the CPU compiler that users have and settings of XLA that compile much faster.

The quick settings skip LLVM's optimizations. Their code is slower, and it does not fuse a multiplication
with an addition, so its last bit can differ. A test for which that matters is marked `usual_compiler`.
"""

import contextlib
import os

import jax
import jaxlib.version

# Each flag has its usual value and its quick one. An unknown flag would end the process.
FLAGS = {"xla_backend_optimization_level": (3, 0), "xla_cpu_parallel_codegen_split_count": (32, 1)}
if jaxlib.version.__version_info__ < (0, 11):
    FLAGS["xla_cpu_use_fusion_emitters"] = ("true", "false")

# With `xla_flags_reset`, XLA reads the variable again for each compilation. Subprocesses inherit it.
GIVEN = os.environ["XLA_FLAGS"] = f"--xla_flags_reset=true {os.environ.get('XLA_FLAGS', '')}"

# This is part of every `jit` cache key, so neither compiler's programs are reused for the other.
_is_quick = jax.make_user_context(False)


@contextlib.contextmanager
def compiler(quick):
    before = os.environ["XLA_FLAGS"]
    os.environ["XLA_FLAGS"] = " ".join([*(f"--{name}={pair[quick]}" for name, pair in FLAGS.items()), GIVEN])
    try:
        with _is_quick(quick):
            yield
    finally:
        os.environ["XLA_FLAGS"] = before
