"""Builds the CPU kernel. It is optional: without a compiler the package installs and uses XLA."""

import sys
import sysconfig
from pathlib import Path

import jaxlib
from setuptools import Extension, setup

NATIVE = Path("functional_optim/backends/native")
# One wheel can serve all of these Pythons. Free-threaded ones take no such wheel, and from 3.15 on the kernel
# is built against headers that the oldest supported JAX cannot load.
STABLE_ABI = sys.version_info < (3, 15) and not sysconfig.get_config_var("Py_GIL_DISABLED")

setup(
    ext_modules=[
        Extension(
            "functional_optim.backends._native",  # loaded with ctypes, so it fits every Python
            sources=sorted(path.as_posix() for path in NATIVE.glob("*.cc")),
            depends=sorted(path.as_posix() for path in NATIVE.iterdir()),
            include_dirs=[str(Path(jaxlib.__file__).parent / "include")],
            # Without fused multiply-adds, every instruction set gives the same bits.
            extra_compile_args=["-std=c++17", "-O3", "-g0", "-w", "-ffp-contract=off", "-fvisibility=hidden"],
            language="c++",
            optional=True,
            py_limited_api=STABLE_ABI,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}} if STABLE_ABI else {},
)
