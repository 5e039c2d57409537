name: CI

on:
  push:
    branches: [main]
    tags: ["v*"]
  pull_request:
  schedule:
    - cron: "17 4 * * 1" # .ci/run also installs JAX's newest release, so this finds what a release breaks
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-24.04
    timeout-minutes: 120
    steps:
      - uses: actions/checkout@v5
        with:
          fetch-depth: 0 # .ci/run installs from a clone of the checkout
      - uses: actions/setup-python@v6
        with:
          python-version: | # the last one becomes python3
            3.12
            3.11
      - name: Install nvcc, for the steps that are compiled for an H100
        run: |
          python3 -m pip install --target "$RUNNER_TEMP/cuda" "nvidia-cuda-nvcc==13.*"
          echo "$RUNNER_TEMP/cuda/nvidia/cu13/bin" >> "$GITHUB_PATH"
      - run: .ci/run ${{ github.event_name == 'schedule' && '--everything' || '' }}

  install:
    strategy:
      fail-fast: false
      matrix:
        include:
          - { os: ubuntu-24.04, python: "3.13", path: cpu-kernel }
          - { os: ubuntu-24.04, python: "3.14t", path: cpu-kernel }
          - { os: ubuntu-24.04, python: "3.15", path: cpu-kernel }
          - { os: macos-15, python: "3.13", path: cpu-kernel }
          - { os: windows-2025, python: "3.13", path: xla }
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: ${{ matrix.python }}
      - run: python -m pip install .
      - run: python .ci/check_install.py ${{ matrix.path }}

  wheels:
    if: github.event_name != 'pull_request'
    strategy:
      fail-fast: false
      matrix:
        os: [ubuntu-24.04, ubuntu-24.04-arm, macos-15]
    runs-on: ${{ matrix.os }}
    steps:
      - uses: actions/checkout@v5
      - uses: actions/setup-python@v6
        with:
          python-version: "3.13"
      - run: pipx run cibuildwheel==4.4.0 --output-dir wheelhouse
      - uses: actions/upload-artifact@v5
        with:
          name: wheels-${{ matrix.os }}
          path: wheelhouse/*.whl
