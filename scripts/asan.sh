#!/usr/bin/env bash
# The CPU tests under AddressSanitizer and UBSan, on a build of their own. Arguments go to pytest.
set -euo pipefail
cd "$(dirname "$0")/.."
PYTHON=${PYTHON:-python}
site=$(mktemp -d)
trap 'rm -rf "$site"' EXIT

export LDFLAGS="-fsanitize=address,undefined" PYG_KNN_CPU_ONLY=1
export PYG_KNN_CXXFLAGS="$LDFLAGS -fno-sanitize-recover=all -O1 -g1"
"$PYTHON" setup.py -q build --build-lib "$site" --build-temp "$site/objects"
cp -r tests benchmarks examples docs ./*.md LICENSE pyproject.toml "$site"

# libstdc++ must be loaded with the sanitizer for exceptions to work. Python frees little at exit.
cd "$site"
LD_PRELOAD="$(g++ -print-file-name=libasan.so) $(g++ -print-file-name=libstdc++.so)" \
  ASAN_OPTIONS=detect_leaks=0:allocator_may_return_null=1 \
  "$PYTHON" -m pytest -q --capture=sys -m "not cuda and not slow" "$@"
