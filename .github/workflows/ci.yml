name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    name: torch ${{ matrix.torch }}, Python ${{ matrix.python }}
    runs-on: ubuntu-24.04
    timeout-minutes: 60
    strategy:
      fail-fast: false
      matrix:
        include:
          # The CUDA kernels include no PyTorch header, so one job is enough for them, the linters and the wheel.
          - { torch: 2.14.1, python: "3.11", everything: true }
          - { torch: 2.8.0, python: "3.11" }
          - { torch: 2.11.0, python: "3.12" }
          - { torch: 2.13.0, python: "3.11" }
          - { torch: 2.16.0, python: "3.13" }
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - name: Make room for torch, and install ccache
        run: |
          sudo rm -rf /usr/local/lib/android /usr/share/dotnet
          sudo apt-get update
          sudo apt-get install --yes ccache
      - uses: actions/cache@v4
        with:
          path: |
            ~/.cache/ccache
            build/standin
            ~/.cache/safe_ops
          key: build-${{ matrix.torch }}-${{ hashFiles('csrc/**', 'tests/standin/**') }}
          restore-keys: build-${{ matrix.torch }}-
      - name: Lint, test, and build a wheel
        if: matrix.everything
        run: .ci/run
      - name: Test
        if: ${{ !matrix.everything }}
        run: |
          echo "torch==${{ matrix.torch }}" > "$RUNNER_TEMP/constraints.txt"
          PIP_CONSTRAINT="$RUNNER_TEMP/constraints.txt" ./run test --ignore tests/native/test_cuda_kernels.py
