#!/usr/bin/env bash
# Runs the kernels' tests under AddressSanitizer and UBSan, with every buffer at a guard page.
#
#   tools/sanitize.sh g++|clang++ [more pytest arguments, such as --all-cases]
#
# It needs Linux, CMake, and `python` with ".[test]" installed.
set -euo pipefail
cd "$(dirname "$0")/.."
compiler=$1
shift
build=$PWD/build/sanitize-$(basename "$compiler")

flags="-O1 -fsanitize=address,undefined -fno-sanitize-recover=all"
if "$compiler" --version | grep -q clang; then
  flags+=" -shared-libasan"
  runtime=$("$compiler" -print-file-name="libclang_rt.asan-$(uname -m).so")
else
  runtime=$("$compiler" -print-file-name=libasan.so)
fi
tools/build_kernels.sh "$build" -DCMAKE_CXX_COMPILER="$compiler" -DCMAKE_BUILD_TYPE=Sanitize \
  -DCMAKE_CXX_FLAGS="$flags"
headers=$(python -c 'import jax; print(jax.ffi.include_dir())')
"$compiler" -std=c++17 -shared -fPIC -Iffi -isystem "$headers" tests/helpers/guard_pages.cc \
  ffi/handlers/formats.cc -o "$build/guard_pages.so"

# XLA's code is not under test, and is slow to compile on the sanitizer's allocator. Its programs
# name the handlers and do not hold them, so they serve any later run, with either compiler.
export XLA_FLAGS=--xla_backend_optimization_level=0 JAX_COMPILATION_CACHE_DIR=$PWD/build/sanitize-xla
export JAX_PERSISTENT_CACHE_MIN_COMPILE_TIME_SECS=0
# Python leaks on purpose, and the runtime must find the C++ library to intercept exceptions.
export ASAN_OPTIONS=detect_leaks=0:malloc_context_size=0 PYTHONPATH=$build/site:tests/helpers
LD_PRELOAD="$runtime $("$compiler" -print-file-name=libstdc++.so)"
export LD_PRELOAD
python -c 'from jaxquant._backends.cpu.library import library; print(library().handle)' |
  grep -F "$build"
# One worker may read an entry of the cache while another writes it. It then compiles for itself.
GUARD_PAGES=$build/guard_pages.so python -m pytest -q -n auto --capture=sys -p guard_pages \
  -W 'ignore:Error reading persistent compilation cache' \
  --backend={scalar,neon,avx2,avx512} --one-in=5 tests/backends/test_{handlers,threads}.py \
  tests/ops/convert/test_{array_lengths,group_layouts,known_traps,requantize_values}.py \
  tests/ops/products --ignore-glob='*_peer.py' "$@"
