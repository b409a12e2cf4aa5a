#!/usr/bin/env bash
# Everything that needs a GPU, on the installed build: scripts/gpu.sh [tests] [sanitizer] [benchmarks]
set -euo pipefail
cd "$(dirname "$0")/.."
PYTHON=${PYTHON:-python}

tests() {
  "$PYTHON" -m pytest -q -m cuda
}

# Without torch's caching allocator, an overrun leaves its allocation and is seen.
sanitize() {
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool "$1" --error-exitcode 1 \
    --target-processes all \
    --kernel-name kns=pyg_knn --kernel-name kns=DeviceRadixSort --kernel-name kns=DeviceScan \
    "$PYTHON" -m pytest -q -m "cuda and not slow" -k "$2" \
    tests/test_{knn,radius,periodic}{,_cases}.py tests/test_{fps,batch}.py
}

sanitizer() {
  sanitize memcheck "" &
  local memcheck=$!
  sanitize racecheck "hard_clouds or list_size or dimension or cosine or long_rows or ase_agrees"
  wait "$memcheck"
}

benchmarks() {
  "$PYTHON" -m benchmarks --device cuda
}

"$PYTHON" -m pyg_knn
"$PYTHON" -c "import torch; assert torch.cuda.is_available(), 'torch sees no GPU'"
[ $# -gt 0 ] || set -- tests sanitizer benchmarks
for step in "$@"; do "$step"; done
