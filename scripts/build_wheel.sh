#!/usr/bin/env bash
# Builds a release's wheel, by way of an sdist, for the Python and the torch of the current environment, which also
# needs the tools in wheel_requirements.txt. The argument is the folder to put it in.
set -euo pipefail
wheels=$(realpath "${1:?usage: scripts/build_wheel.sh FOLDER}")
cd "$(dirname "$0")/.."
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# A binary serves one build of torch, and the wheel's version names it, as in 0.1.0+torch2.8.0.cu128.
label=$(python -c 'import torch; print("torch" + torch.__version__.replace("+", "."))')
printf '[egg_info]\ntag_build = +%s\n' "$label" >"$scratch/setup.cfg"
DIST_EXTRA_CONFIG=$scratch/setup.cfg SAFE_OPS_NATIVE=required python -m build --no-isolation --outdir "$scratch" .

# This tags the wheel with the oldest glibc that it runs on, and fails if that is newer than AUDITWHEEL_PLAT allows.
# Torch's libraries and its OpenMP stay out, since a second copy would have its own dispatcher and its own threads.
auditwheel repair --exclude 'libtorch*.so' --exclude 'libc10*.so' --exclude 'libgomp*' --wheel-dir "$wheels" "$scratch"/*.whl
