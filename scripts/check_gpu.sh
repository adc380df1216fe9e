#!/bin/bash
# Checks and measures safe_ops on a GPU, with no network. The steps come in order of worth, and each result is written
# as it comes. A step that fails does not stop the later ones, unless it is the build.
#
# Usage: scripts/check_gpu.sh [--steps STEP,...] [--seconds N] [--stand-in] [LOG]
#   --steps     Runs only these, besides build and compile: first-use, check, models, kernels, tests, memcheck,
#               racecheck, bench.
#   --seconds   Ends within this time (default: 580), and names the steps that are left for another run.
#   --stand-in  Rehearses on tests/standin, at small sizes and with no limit of its own. The times mean nothing.
#
# It needs torch, setuptools, ninja, tqdm, pytest and hypothesis, and g++. PYTHON picks the interpreter, and
# PYTEST_ADDOPTS narrows the tests.
set -uo pipefail

# Each step's limit, in seconds, allows for a cold disk and a few cores. It is there to stop a hang.
order=(first-use compile check models kernels tests memcheck racecheck bench)
declare -A limits=([build]=540 [gpu]=120 [first-use]=90 [compile]=240 [check]=90 [models]=240 [kernels]=120 [tests]=540
  [memcheck]=180 [racecheck]=180 [bench]=240)
grace=10 # for an interrupted step to print what it has

refuse() {
  echo "check_gpu.sh: $1" >&2
  exit 2
}

chosen=("${order[@]}") seconds="" stand_in="" log=${OUT:-.}/check_gpu.log
while (($#)); do
  case $1 in
    --steps) IFS=, read -ra chosen <<<"${2:-}" && shift ;;
    --seconds) [[ ${2:-} =~ ^[1-9][0-9]*$ ]] || refuse "--seconds needs a whole number" && seconds=$2 && shift ;;
    --stand-in) stand_in=1 ;;
    -*) refuse "unknown option $1. The options are --steps STEP,..., --seconds N and --stand-in" ;;
    *) log=$1 ;;
  esac
  shift
done
for name in "${chosen[@]:-}"; do
  [[ " ${order[*]} " == *" $name "* ]] || refuse "there is no step '$name'. The steps are: ${order[*]}"
done

log=$(realpath -m "$log")
cd "$(dirname "$0")/.." || exit
python=${PYTHON:-python3}
export PYTHONPATH=$PWD:$PWD/tests${PYTHONPATH:+:$PYTHONPATH} PYTHONUNBUFFERED=1 SAFE_OPS_NATIVE=required
cores=$(env -u OMP_NUM_THREADS nproc)
sanitizer=$(PATH=$PATH:${CUDA_HOME:-/usr/local/cuda}/bin command -v compute-sanitizer)

if [[ $stand_in ]]; then
  on_gpu=("$python" -m standin) seconds=${seconds:-86400}
  for name in "${!limits[@]}"; do limits[$name]=$seconds; done
  models=(--small --rounds 1) kernels=(--shape 2,16,8,8 --steps 2) bench=(--shape 2,16,8,8 --rounds 2 --peers)
else
  on_gpu=("$python") seconds=${seconds:-580}
  models=() kernels=() bench=(--shape 128,256,56,56 16,256,14,14 --peers compile)
fi

verdicts=() left=()

record() {
  verdicts+=("$(printf '%-10s %4d s  %s' "$@")")
  echo "-- ${verdicts[-1]}"
}

# Runs a command as the step $name.
limited() {
  local start=$SECONDS limit=$((seconds - grace - SECONDS)) verdict=passed late="cut short"
  if ((limit < 1)); then
    left+=("$name")
    return 1
  elif ((limits[\$name] < limit)); then
    limit=${limits[$name]} late="FAILED: out of time"
  fi
  echo "== $name"
  timeout --signal=INT --kill-after=$grace "$limit" "$@" </dev/null || {
    ((SECONDS - start < limit)) && verdict=FAILED || verdict=$late
  }
  [[ $verdict == "cut short" ]] && left+=("$name")
  record "$name" $((SECONDS - start)) "$verdict"
  [[ $verdict == passed ]]
}

tests() {
  local workers=()
  # The stand-in's workers would each want a core of their own for the interpreter.
  if [[ ! $stand_in ]] && "$python" -c 'import xdist' 2>/dev/null; then
    workers=(--numprocesses=$((cores < 12 ? cores : 12)) --dist=worksteal) # each takes a share of the GPU's memory
  fi
  OMP_NUM_THREADS=1 limited "${on_gpu[@]}" -m pytest -q "${workers[@]}" -m cuda --tb=short --disable-warnings \
    --continue-on-collection-errors
}

sanitize() {
  local under=("$sanitizer" --tool "$name" --error-exitcode 1 --kernel-name kns=safe_ops)
  if [[ $stand_in ]]; then
    under=() # it checks addresses and shuffles threads itself
  elif [[ ! $sanitizer ]]; then
    record "$name" 0 "skipped, for want of compute-sanitizer"
    return
  fi
  # With torch's caching allocator, an access past the end of a tensor would still land in allocated memory.
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 limited "${under[@]}" "${on_gpu[@]}" -m safe_ops check --device cuda
}

step() {
  local name=$1
  case $name in
    # The first import compiles the extension for this machine alone, which is the quickest build.
    build) limited "$python" -m safe_ops info ;;
    gpu) limited "${on_gpu[@]}" -c 'import torch; print(torch.__version__, torch.cuda.get_device_name())' ;;
    first-use) limited "${on_gpu[@]}" scripts/first_use.py ;;
    compile) limited "${on_gpu[@]}" scripts/compile_kernels.py ;;
    check) limited "${on_gpu[@]}" -m safe_ops check --device cuda ;;
    models) limited "${on_gpu[@]}" scripts/model_steps.py "${models[@]}" ;;
    kernels) KINETO_LOG_LEVEL=6 limited "${on_gpu[@]}" scripts/kernel_times.py "${kernels[@]}" --peers ;;
    tests) tests ;;
    memcheck | racecheck) sanitize ;;
    bench)
      limited "${on_gpu[@]}" -m safe_ops bench --device cuda --op bn_relu bn_add_relu --layout channels_last \
        --dtype bfloat16 "${bench[@]}"
      ;;
  esac
}

{
  if step build && step gpu; then
    for each in "${order[@]}"; do
      if [[ " compile ${chosen[*]} " == *" $each "* ]]; then step "$each"; fi
    done
  elif ((${#left[@]})); then
    left=("${chosen[@]}")
  fi
  printf '%s\n' "== summary" "${verdicts[@]}"
  ((${#left[@]})) && (IFS=, && echo "Out of time. For the rest: scripts/check_gpu.sh --steps ${left[*]}")
  [[ ${verdicts[*]} != *FAILED* && ${#left[@]} == 0 ]]
} 2>&1 | tee "$log"
