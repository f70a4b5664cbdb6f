name: Checks

on:
  pull_request:
  push:
    branches: [main]

permissions:
  contents: read

concurrency:
  group: checks-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

env:
  JAX_NPU_WERROR: "ON"

jobs:
  make:
    name: make ${{ matrix.targets }} (Python ${{ matrix.python }})
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        # Python 3.11 gets the oldest supported JAX, which is the last to run on it; later ones get the newest.
        include:
          - { python: "3.11", targets: lint lint-includes lint-workflows }
          - { python: "3.11", targets: test test-long }
          # Flax may lag behind the newest JAX, so the libraries get the newest that they can work with.
          - { python: "3.13", targets: upstream test UPSTREAM=newest ARGS=--ignore=tests/end_to_end/test_libraries.py }
          - { python: "3.13", targets: upstream test-driver UPSTREAM=newest }
          - { python: "3.13", targets: test ARGS=tests/end_to_end/test_libraries.py }
          - { python: "3.11", targets: bazel-test }
          - { python: "3.11", targets: windows-test }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: mamba-org/setup-micromamba@v2 # fetches actionlint, Bazel and the Python that runs Intel's compiler
      - run: make ${{ matrix.targets }}
