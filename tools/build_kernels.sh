#!/usr/bin/env bash
# Builds the kernel library alone, with warnings as errors. With FOLDER/site on PYTHONPATH, it is
# found before the installed one.
#
#   tools/build_kernels.sh FOLDER [CMake arguments]
set -euo pipefail
build=$1
shift
if command -v ccache > /dev/null; then export CMAKE_CXX_COMPILER_LAUNCHER=ccache; fi
cmake -S "$(dirname "$0")/../ffi" -B "$build" --log-level=WARNING -DCMAKE_BUILD_TYPE=Release \
  -DJAXQUANT_WERROR=ON -DPython_EXECUTABLE="$(command -v python)" "$@"
cmake --build "$build" --parallel "$(getconf _NPROCESSORS_ONLN)" > /dev/null
cmake --install "$build" --prefix "$build/site"
