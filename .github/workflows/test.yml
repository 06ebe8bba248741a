name: test

on:
  push:
    branches: [main]
  pull_request:
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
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
        target: [test-all, install-check]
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
