"""Compiles steps for an H100 on a machine without one, and counts what they would launch.

    pip install ".[cuda-compile]" && python -m benchmarks.h100

This needs a CUDA toolkit whose `nvcc` is on PATH. The counts are the compiler's output, and say nothing
about time. Import this module before JAX starts a backend.
"""

import argparse
import json
import os
import re
import shutil
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import optax
from jax.experimental import topologies

import functional_optim as fo
from benchmarks.models import Shapes, gpt2_small, small_leaves

# NVIDIA's published figures for the H100 SXM, under the names of XLA's target description.
_DEVICE = {
    "core_count": 132,
    "fpus_per_core": 128,
    "clock_rate_ghz": 1.98,
    "device_memory_size": 84_942_979_072,
    "memory_bandwidth": 3_352_320_000_000,
    "l2_cache_size": 50 << 20,
    "threads_per_warp": 32,
    "threads_per_block_limit": 1024,
    "threads_per_core_limit": 2048,
    "registers_per_block_limit": 1 << 16,
    "registers_per_core_limit": 1 << 16,
    "shared_memory_per_block": 48 << 10,
    "shared_memory_per_block_optin": 227 << 10,
    "shared_memory_per_core": 228 << 10,
    **{f"block_dim_limit_{a}": n for a, n in zip("xyz", (2**31 - 1, 65535, 65535), strict=True)},
    **{f"thread_dim_limit_{a}": n for a, n in zip("xyz", (1024, 1024, 64), strict=True)},
    **dict.fromkeys(("driver_version", "runtime_version", "compile_time_toolkit_version"), "13.0.0"),
    "name": "NVIDIA H100 80GB HBM3",
}

jax.config.update("jax_platforms", "cpu")
if _nvcc := shutil.which("nvcc"):
    os.environ["XLA_FLAGS"] = (
        f"{os.environ.get('XLA_FLAGS', '')} --xla_gpu_cuda_data_dir={Path(_nvcc).resolve().parents[1]}"
    )


def h100_devices(count: int = 1) -> Sequence[Any]:
    """Devices that can be compiled for, though not run on."""
    fields = " ".join(f"{name}: {json.dumps(value)}" for name, value in _DEVICE.items())
    capability = "cuda_compute_capability { major: 9 feature_extension: ACCELERATED_FEATURES }"
    target = (
        f'platform_name: "CUDA" device_description_str: "{_DEVICE["name"]}" '
        f"dnn_version_info {{ major: 9 minor: 10 }} gpu_device_info {{ {fields} {capability} }}"
    )
    return topologies.get_topology_desc("h100", "cuda", target_config=target, topology=f"1x1x{count}").devices


def compile_step(step: Callable[..., Any], *args: Any) -> jax.stages.Compiled:
    """Compiles `step(params, grads, state, ...)` for one H100, with the parameters and the state donated."""
    place = jax.NamedSharding(jax.sharding.Mesh(h100_devices(), "device"), jax.P())
    outlines = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=place), args)
    return jax.jit(step, donate_argnums=(0, 2)).lower(*outlines).compile()


def launches(compiled: jax.stages.Compiled) -> dict[str, int]:
    """Counts a program's kernels, copies and conditionals, and the bytes of its temporaries."""
    entry = compiled.as_text().partition("\nENTRY")[2]
    found = re.findall(r"(\S+) = .*? (fusion|custom-call|copy|conditional)\(", entry)
    return {
        "kernels": sum(kind in ("fusion", "custom-call") for _, kind in found),
        "copies": sum("copy" in name + kind for name, kind in found),
        "conditionals": sum(kind == "conditional" for _, kind in found),
        "temporary bytes": compiled.memory_analysis().temp_size_in_bytes,
    }


def _ours(dtype: Any = jnp.float32, shapes: Shapes | None = None, **options: Any) -> tuple[Any, ...]:
    opt = fo.adamw(**options)
    params = [jax.ShapeDtypeStruct(shape, dtype) for shape in shapes or gpt2_small()]
    grads = [fo.Maybe(param, jax.ShapeDtypeStruct((), bool)) for param in params]
    return opt.step, params, grads, jax.eval_shape(opt.init, params)


def _scaled() -> tuple[Any, ...]:
    opt, scaler = fo.adamw(max_grad_norm=1.0, master_weights=True), fo.GradScaler()
    _, params, grads, state = _ours(jnp.float16, master_weights=True)
    return (lambda *args: scaler.step(opt, *args)), params, grads, state, jax.eval_shape(scaler.init)


def _optax() -> tuple[Any, ...]:
    opt, params = optax.adamw(1e-3), _ours()[1]

    def step(params: Any, grads: Any, state: Any) -> Any:
        updates, state = opt.update(grads, state, params)
        return optax.apply_updates(params, updates), state

    return step, params, params, jax.eval_shape(opt.init, params)


STEPS: dict[str, Callable[[], tuple[Any, ...]]] = {
    "adamw": _ours,
    "clipped": lambda: _ours(max_grad_norm=1.0, skip_nonfinite=True),
    "master-weights": lambda: _ours(jnp.bfloat16, master_weights=True),
    "bfloat16-moments": lambda: _ours(moment_dtype=jnp.bfloat16),
    "loss-scaled": _scaled,
    "300-small-leaves": lambda: _ours(shapes=small_leaves(300)),
    "optax": _optax,
}


def main() -> None:
    parser = argparse.ArgumentParser(description="Compiles steps for an H100, most on GPT-2 small's shapes.")
    parser.add_argument("steps", nargs="*", default=list(STEPS), help=f"any of {', '.join(STEPS)}")
    for name in parser.parse_args().steps:
        print(json.dumps({"step": name, **launches(compile_step(*STEPS[name]()))}), flush=True)


if __name__ == "__main__":
    main()
