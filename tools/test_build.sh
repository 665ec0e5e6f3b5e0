#!/usr/bin/env bash
# Runs the kernels' tests on a build that JAX cannot load as it is. The build lives in a process of
# its own, with every buffer at a guard page, and JAX loads a stand-in that passes each call on.
#
#   tools/test_build.sh BUILD [more pytest arguments]
#
#   arm          NEON under qemu. It needs g++-aarch64-linux-gnu and qemu-user.
#   avx512       AVX-512 and VNNI, from AVX2 instructions. It needs clang and libsimde-dev.
#   g++          AddressSanitizer and UBSan.
#   clang++      The same with Clang. It needs clang and libclang-rt-dev.
#
# All need Linux, CMake, and `python` with ".[test]" installed.
set -euo pipefail
cd "$(dirname "$0")/.."
name=$1
shift
build=$PWD/build/$name
sources=tests/helpers/remote_kernels
mkdir -p "$build/stand_in/jaxquant_kernels"

# A compiler for which every processor has AVX-512, since SIMDe stands in for it.
write_emulating_compiler() {
  cat > "$1" <<END
#!/usr/bin/env bash
flags=('-D__builtin_cpu_supports(feature)=true' -w)
for argument; do
  case \$argument in
    -mavx512f) flags+=(-include "$PWD/$sources/emulated_avx512.h") ;;
    -mavx512vnni) flags+=(-DJQ_EMULATES_VNNI) ;;
    -mavx512*) ;;
    *) flags+=("\$argument") ;;
  esac
done
exec clang++ "\${flags[@]}" -O1
END
  chmod +x "$1"
}

flags="" launcher="" options=()
case $name in
  arm)
    compiler=aarch64-linux-gnu-g++ backends=(neon)
    options=(-DCMAKE_SYSTEM_NAME=Linux -DCMAKE_SYSTEM_PROCESSOR=aarch64)
    # Nothing here needs pointer authentication or SVE, which are the slowest features to emulate.
    launcher="qemu-aarch64 -cpu max,pauth=off,sve=off -L /usr/aarch64-linux-gnu"
    ;;
  avx512)
    compiler=$build/compiler backends=(avx512)
    write_emulating_compiler "$compiler"
    ;;
  g++ | clang++)
    compiler=$name backends=(scalar neon avx2 avx512)
    # Forced inlining would have each access instrumented hundreds of times, which takes ten times
    # as long to compile and finds the same faults.
    flags="-Dalways_inline=unused -fsanitize=address,undefined -fno-sanitize-recover=all"
    if [ "$name" = g++ ]; then flags+=" -Og"; else flags+=" -O1 -fno-inline"; fi
    options=(-DCMAKE_BUILD_TYPE=Sanitize -DCMAKE_CXX_FLAGS="$flags")
    ;;
  *) echo "The builds are arm, avx512, g++ and clang++, not '$name'." >&2 && exit 2 ;;
esac
tools/build_kernels.sh "$build" -DCMAKE_CXX_COMPILER="$compiler" "${options[@]}"

library=$build/site/jaxquant_kernels/libjaxquant_kernels.so
common=(-std=c++17 -Wall -Wextra -Werror -pthread -isystem "$build/include")
"$compiler" "${common[@]}" $flags "$sources/server.cc" -ldl -o "$build/server"
sed -nE 's/.*HANDLER_SYMBOL\((jaxquant_\w+).*/JQ_HANDLER(\1)/p
  s/^extern "C" const char\* (jaxquant_\w+)\(\).*/JQ_STRING(\1)/p
  /^extern "C" int jaxquant_interface_version/p' ffi/handlers/*.cc > "$build/symbols.h"
c++ "${common[@]}" -shared -fPIC -I "$build" "$sources/stand_in.cc" \
  -DJQ_SERVER="\"$launcher '$build/server' '$library'\"" \
  -o "$build/stand_in/jaxquant_kernels/libjaxquant_kernels.so"

export PYTHONPATH=$build/stand_in
# Without this, a build that fails to load would only skip its tests.
python -c 'import sys
from jaxquant._backends.cpu.library import library
print(library().failure or f"Testing {library().runnable}")
assert sys.argv[1] in str(library().handle) and {*sys.argv[2:]} & {*library().runnable}' \
  "$build" "${backends[@]}"

# With pytest's usual capture, a sanitizer's report would be lost with the process.
python -m pytest -q -n auto --capture=sys "${backends[@]/#/--backend=}" \
  tests/ops tests/backends/test_{handlers,threads}.py --ignore-glob='*_peer*' "$@"
