name: Release

# Run by hand, it builds and checks the wheels and attaches nothing.
on:
  release:
    types: [published]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  plan:
    runs-on: ubuntu-24.04
    outputs:
      matrix: ${{ steps.releases.outputs.matrix }}
    steps:
      - uses: actions/checkout@v4
      - id: releases
        run: |
          matrix=$(python3 scripts/releases.py)
          echo "matrix=$matrix" >> "$GITHUB_OUTPUT"

  build:
    name: Build for torch ${{ matrix.torch }}, Python ${{ matrix.python }}
    needs: plan
    runs-on: ubuntu-24.04
    # Torch's own wheels need glibc 2.28, so ours run wherever they do. The image sets AUDITWHEEL_PLAT to match.
    container: quay.io/pypa/manylinux_2_28_x86_64
    timeout-minutes: 45
    strategy:
      matrix: ${{ fromJSON(needs.plan.outputs.matrix) }}
    steps:
      - uses: actions/checkout@v4
      - run: |
          python${{ matrix.python }} -m venv "$RUNNER_TEMP/venv"
          export PATH="$RUNNER_TEMP/venv/bin:$PATH"
          pip install --no-cache-dir torch==${{ matrix.torch }} --requirement scripts/wheel_requirements.txt
          scripts/build_wheel.sh dist
      - uses: actions/upload-artifact@v4
        with:
          name: torch-${{ matrix.torch }}-python-${{ matrix.python }}
          path: dist/*.whl
          if-no-files-found: error

  check:
    name: Check on torch ${{ matrix.torch }}, Python ${{ matrix.python }}
    needs: [plan, build]
    runs-on: ubuntu-24.04
    timeout-minutes: 30
    strategy:
      fail-fast: false
      matrix: ${{ fromJSON(needs.plan.outputs.matrix) }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: ${{ matrix.python }}
      - uses: actions/download-artifact@v4
        with:
          pattern: torch-*-python-${{ matrix.python }}
          merge-multiple: true
          path: dist
      - run: python scripts/check_install.py wheel --torch torch==${{ matrix.torch }} --wheels dist
        env:
          PIP_NO_CACHE_DIR: "1"

  attach:
    if: github.event_name == 'release'
    needs: check
    runs-on: ubuntu-24.04
    permissions:
      contents: write
    steps:
      - uses: actions/download-artifact@v4
        with:
          merge-multiple: true
          path: dist
      - run: gh release upload --clobber "$GITHUB_REF_NAME" dist/*.whl
        env:
          GH_REPO: ${{ github.repository }}
          GH_TOKEN: ${{ github.token }}
