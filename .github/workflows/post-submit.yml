# The long checks: on main, every night, and on a pull request that has the label `conformance`.
name: Post-submit

on:
  push:
    branches: [main]
  schedule:
    - cron: "17 3 * * *"
  pull_request:
    types: [labeled, opened, reopened, synchronize]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: post-submit-${{ github.event_name }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  conformance:
    name: Conformance, ${{ matrix.upstream }} JAX and OpenVINO
    if: github.event_name != 'pull_request' || contains(github.event.pull_request.labels.*.name, 'conformance')
    runs-on: ubuntu-24.04
    timeout-minutes: 360
    strategy:
      fail-fast: false
      matrix:
        include:
          - { upstream: oldest, python: "3.11" }
          - { upstream: newest, python: "3.13" }
          - { upstream: nightly, python: "3.13" }
    env:
      UPSTREAM: ${{ matrix.upstream }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: mamba-org/setup-micromamba@v2 # fetches the Python that runs Intel's compiler
      - id: upstream
        run: make upstream
      - name: Check out JAX's tests
        uses: actions/checkout@v4
        with:
          repository: jax-ml/jax
          ref: ${{ steps.upstream.outputs.jax_ref }}
          path: build/jax
      - name: Conformance with ${{ steps.upstream.outputs.versions }}
        run: make conformance JAX_TESTS=build/jax
      - name: Name the versions that failed
        if: failure()
        env:
          VERSIONS: ${{ steps.upstream.outputs.versions || 'releases that could not be installed' }}
        run: echo "::error title=Conformance, $UPSTREAM::Failed with $VERSIONS"

  long-tests:
    name: make ${{ matrix.target }}
    if: github.event_name != 'pull_request' || contains(github.event.pull_request.labels.*.name, 'conformance')
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        target: [export, leaks, sanitize, test-grids, test-keras-hub, test-qwix, test-torchax]
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - run: make ${{ matrix.target }}
