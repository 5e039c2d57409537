#!/usr/bin/env bash
# Runs the device's tests and the benchmark straight from a checkout, with nothing to build or download.
# It needs jax, optax, torch, chex, hypothesis, pytest and pytest-xdist. Without a GPU it runs on the CPU.
set -uo pipefail
cd "$(dirname "$0")/.."
python=${PYTHON:-python3}
cores=$(getconf _NPROCESSORS_ONLN)
export XLA_PYTHON_CLIENT_PREALLOCATE=false

"$python" -m pytest -q -n "$((cores < 8 ? cores : 8))" -m "not huge" --usual-compiler \
  tests/equivalence tests/engine tests/gradients
tests=$?
"$python" -m benchmarks "$@" || exit
exit "$tests"
