#!/usr/bin/env bash
# Trains with every recipe in docs/recipes.md, in one process and in two, and prints each saving. It installs
# ultralytics, which the tests leave out for its size and its licence, in a folder of its own.
set -euo pipefail
cd "$(dirname "$0")/.."

./run quick --collect-only tests/project >/dev/null
extra=$PWD/build/recipes
if [ ! -d "$extra/ultralytics" ]; then
  .venv/bin/pip install --quiet --target "$extra" --no-deps ultralytics ultralytics-thop opencv-python-headless polars \
    polars-runtime-32
fi
export PYTHONPATH="$extra" YOLO_OFFLINE=true
YOLO_CONFIG_DIR=$extra .venv/bin/python -c 'import ultralytics'  # the test would only skip
# The recipes are slow tests, but need only the quick tests' build.
exec ./run quick -m slow --numprocesses=0 -rP --show-capture=stdout tests/ecosystem/test_{recipes,processes}.py "$@"
