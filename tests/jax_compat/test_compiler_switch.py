"""What tests/compiler.py assumes of JAX. If it failed, no test might see the compiler that users have."""

import jax
import jax.extend.backend

from tests.compiler import compiler


def test_xla_reads_its_flags_again_and_jit_keeps_the_programs_apart():
    levels = []

    @jax.jit
    def record():
        options = jax.extend.backend.get_compile_options(1, 1).executable_build_options.debug_options
        levels.append(options.xla_backend_optimization_level)

    for quick in (True, False, True):
        with compiler(quick):
            record()
    assert levels == [0, 3]
