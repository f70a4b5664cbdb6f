# The tests on real hardware. Off until the repository variable NPU_RUNNER is `true`.
name: NPU

# Never `pull_request`: that would run a fork's code on the owner's machine.
on:
  push:
    branches: [main]
  workflow_dispatch:

permissions:
  contents: read

concurrency:
  group: npu-${{ github.ref }}

jobs:
  npu:
    name: Tests on an NPU
    if: vars.NPU_RUNNER == 'true'
    runs-on: [self-hosted, linux, x64, npu]
    timeout-minutes: 180
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.13"
      - name: Install
        run: |
          python -m venv .venv
          .venv/bin/pip install --quiet 'pip>=25.1'
          .venv/bin/pip install --quiet --group test --editable .
      - id: doctor
        run: .venv/bin/jax-npu doctor --require-npu
      - run: .venv/bin/jax-npu selftest
      # Without CI=true, the tests that need Wine skip.
      - run: env -u CI .venv/bin/pytest --device npu
        if: ${{ !cancelled() && steps.doctor.outcome == 'success' }}
