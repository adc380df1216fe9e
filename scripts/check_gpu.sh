#!/bin/bash
# Builds, tests, sanitizes and benchmarks on a GPU, with no network. Each step has a time limit, and together they
# stay under 10 minutes. A step that fails does not stop the later ones, unless it is the build.
#
# Usage: scripts/check_gpu.sh [LOG]
# It needs torch, setuptools, ninja, tqdm, pytest and hypothesis, and g++. PYTHON picks the interpreter.
set -uo pipefail
log=$(realpath -m "${1:-${OUT:-.}/check_gpu.log}")
cd "$(dirname "$0")/.." || exit
python=${PYTHON:-python3}
export PYTHONPATH=$PWD${PYTHONPATH:+:$PYTHONPATH} SAFE_OPS_NATIVE=required
unset TORCH_CUDA_ARCH_LIST # the kernels are compiled as they are used
verdicts=() workers=()
if "$python" -c 'import xdist' 2>/dev/null; then workers=(--numprocesses=8); fi

step() {
  local name=$1 limit=$2 start=$SECONDS verdict=passed
  shift 2
  echo "== $name"
  timeout --kill-after=2 "$limit" "$@"
  case $? in
    0) ;;
    124 | 137) verdict="FAILED: out of time" ;;
    *) verdict=FAILED ;;
  esac
  verdicts+=("$(printf '%-12s %4d s  %s' "$name" $((SECONDS - start)) "$verdict")")
  [[ $verdict == passed ]]
}

sanitizer() {
  local candidate
  for candidate in compute-sanitizer "${CUDA_HOME:-/usr/local/cuda}/bin/compute-sanitizer"; do
    command -v "$candidate" && return
  done
}

steps() {
  step gpu 15 "$python" -c 'import torch; print(torch.__version__, torch.cuda.get_device_name())' || return
  step build 100 "$python" setup.py --quiet build_ext --inplace || return
  step check 40 "$python" -m safe_ops check --device cuda
  step tests 210 "$python" -m pytest -q "${workers[@]}" -m cuda --tb=short --continue-on-collection-errors
  # With torch's caching allocator, an access past the end of a tensor would still land in allocated memory.
  for tool in memcheck racecheck; do
    [[ $(sanitizer) ]] || { verdicts+=("$tool: skipped, for want of compute-sanitizer") && continue; }
    step $tool 35 env PYTORCH_NO_CUDA_MEMORY_CACHING=1 "$(sanitizer)" --tool $tool --error-exitcode 1 \
      --kernel-name kns=safe_ops "$python" -m safe_ops check --device cuda
  done
  step kernels 85 "$python" scripts/kernel_times.py
  step bench 60 "$python" -m safe_ops bench --device cuda --op bn_relu bn_add_relu --peers compile \
    --shape 128,256,56,56 16,256,14,14 --layout channels_last --dtype bfloat16
}

{
  steps
  printf '%s\n' "== summary" "${verdicts[@]}"
  [[ ${verdicts[*]} != *FAILED* ]]
} 2>&1 | tee "$log"
