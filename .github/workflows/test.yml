name: test

on:
  push:
    branches: [main]
  pull_request:
  schedule:
    - cron: "17 5 * * 1" # Mondays
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: true

env:
  # PyPI's torch is a CUDA build of several GB. pip prefers the same version's +cpu build, and
  # with only this page of PyTorch's CPU index, all other packages still come from PyPI.
  PIP_FIND_LINKS: https://download.pytorch.org/whl/cpu/torch/

jobs:
  make:
    strategy:
      fail-fast: false
      matrix:
        # Only the schedule tries Keras's nightly, so that a change there blocks no pull request.
        target: ${{ fromJSON(github.event_name == 'schedule' && '["nightly-keras"]' || '["test-all", "install-check"]') }}
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
          cache: pip
          cache-dependency-path: requirements-dev.txt
      - run: make ${{ matrix.target }}

  wheel:
    if: github.event_name != 'schedule'
    strategy:
      fail-fast: false
      matrix:
        machine: [ubuntu-22.04, ubuntu-22.04-arm, macos-15]
    runs-on: ${{ matrix.machine }}
    timeout-minutes: 45
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.11"
      - run: make wheel-check
      - uses: actions/upload-artifact@v4
        with:
          name: wheel-${{ matrix.machine }}
          path: dist/*.whl

  newest-jax:
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.x"
      # Keras needs h5py, which may have no wheel for the newest Python yet.
      - run: sudo apt-get update && sudo apt-get install --yes libhdf5-dev
      - run: make newest-jax
