#!/usr/bin/env bash
# Everything that needs a GPU, on the installed build: scripts/gpu.sh [tests] [sanitizer] [benchmarks]
# `memcheck`, `racecheck` and `initcheck` are the sanitizer's parts. FAMILIES="fps knn" narrows them.
set -euo pipefail
shopt -s nullglob
cd "$(dirname "$0")/.."
PYTHON=${PYTHON:-python}
FAMILIES=${FAMILIES:-radius periodic fps knn knn_screen knn_minkowski topk pairwise scatter voxel gather_reduce}

tests() {
  "$PYTHON" -m pytest -q -m cuda
}

# Without torch's caching allocator, an overrun leaves its allocation and is seen.
# initcheck must see torch's kernels too, or it takes all that they write for unset.
sanitize() {
  local ours=(--kernel-name kns=pyg_knn --kernel-name kns=DeviceRadixSort --kernel-name kns=DeviceScan)
  [ "$1" != initcheck ] || ours=()
  PYTORCH_NO_CUDA_MEMORY_CACHING=1 compute-sanitizer --tool "$1" --error-exitcode 1 "${ours[@]}" \
    "$PYTHON" -m pytest -q -m "cuda and not slow" -k "$2" "${@:3}"
}

# Numerical derivatives would take minutes, and reach no kernel that the rest do not.
memcheck() {
  for family in $FAMILIES; do
    sanitize memcheck "not derivatives" tests/test_"$family".py \
      tests/test_"$family"_{case,gradient}[s].py
  done
  sanitize memcheck "test_batch or bipartite or paper_layer" tests/test_batch.py tests/test_conv.py
}

# The slower tools get the tests that between them reach every kind of kernel.
sample() {
  for family in $FAMILIES; do
    sanitize "$1" "hard_clouds or cosine or long_rows or ase_agrees \
      or list_size and (-33] or -129] or -513]) or dimension and (-4- or -9-) \
      or degrees or each_depth or composites and dtype0 or values_and_gradients \
      or hard_features and (gauss or equal) or slab_count and (-65] or -257]) \
      or exact_orders and gauss and -1] or hard_rows and specials or test_cdist and (-2- or -3-) \
      or many_tiles or many_axes or ragged_tiles or among_few" "tests/test_$family.py"
  done
  sanitize "$1" "paper_layer and mlp" tests/test_conv.py
}

racecheck() { sample racecheck; }
initcheck() { sample initcheck; }

sanitizer() {
  memcheck
  racecheck
  initcheck
}

benchmarks() {
  "$PYTHON" -m benchmarks --device cuda
}

"$PYTHON" -m pyg_knn
"$PYTHON" -c "import torch; assert torch.cuda.is_available(), 'torch sees no GPU'"
[ $# -gt 0 ] || set -- tests sanitizer benchmarks
for step in "$@"; do "$step"; done
