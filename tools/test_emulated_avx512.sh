#!/usr/bin/env bash
# Runs the tests of the AVX-512 builds, with and without VNNI, on a processor that has only AVX2.
#
#   tools/test_emulated_avx512.sh [more pytest arguments]
#
# It needs CMake, the packages clang and libsimde-dev, and `python` with ".[test]" installed.
set -euo pipefail
cd "$(dirname "$0")/.."
build=$PWD/build/emulated-avx512

mkdir -p "$build"
cat > "$build/compiler" <<END
#!/usr/bin/env bash
flags=('-D__builtin_cpu_supports(feature)=true' -w)
for argument; do
  case \$argument in
    -mavx512f) flags+=(-include "$PWD/tests/helpers/emulated_avx512.h") ;;
    -mavx512vnni) flags+=(-DJQ_EMULATES_VNNI) ;;
    -mavx512*) ;;
    *) flags+=("\$argument") ;;
  esac
done
exec clang++ "\${flags[@]}" -O1
END
chmod +x "$build/compiler"
tools/build_kernels.sh "$build" -DCMAKE_CXX_COMPILER="$build/compiler"

export PYTHONPATH=$build/site XLA_FLAGS=--xla_backend_optimization_level=0
python -m pytest -q -n auto --backend avx512 --one-in 4 tests/ops/{convert,calibrate,products} "$@"
