"""Builds the CPU kernel. It is optional: without a compiler the package installs and uses XLA."""

from pathlib import Path

import jaxlib
from setuptools import Extension, setup

NATIVE = Path("functional_optim/backends/native")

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
            py_limited_api=True,
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
