#!/usr/bin/env bash
# Installs jaxquant in each way that users do, and runs it from outside the checkout. It needs uv
# and `python`, and takes the files that git does not ignore, committed or not.
#
#   tools/check_packaging.sh [wheel] [sdist] [git] [no-compiler] [flags] [pythons]   # by default, all
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
# Wherever pip unpacks the source, ccache sees the same relative paths.
export TMPDIR=$scratch CCACHE_BASEDIR=$scratch SKBUILD_BUILD_DIR=build/wheel PIP_NO_CACHE_DIR=1
unset JAXQUANT_REQUIRE_KERNELS VIRTUAL_ENV

git init -q source
git -C "$checkout" ls-files -z --cached --others --exclude-standard |
  tar -C "$checkout" -c --null --ignore-failed-read -T - | tar -C source -x
git -C source add --all
git -C source -c user.name=test -c user.email=test@example.com commit -qm "A copy"
uv build -q --sdist --out-dir . source
# It starts empty, so the first install shows that jaxquant names all that it needs.
python -m venv --without-pip environment

install() {
  rm -rf source/build
  uv pip uninstall -q -p environment jaxquant
  python -m pip --python environment/bin/python install -q --no-compile "$1"
}

run() { environment/bin/python "$@" > output 2> warnings || { cat output warnings && false; }; }

expect_kernels() {
  install "$1"
  run -W error -c 'import jaxquant as jq
with jq.use_backend("scalar", strict=True):
    assert jq.cast([300.0], "uint8").tolist() == [255]'
}

# build_wheel FOLDER
build_wheel() {
  rm -rf source/build "$1"
  JAXQUANT_REQUIRE_KERNELS=1 uv build --wheel --out-dir "$1" source &> "$1.log" || return
  python -m zipfile -e "$1"/*.whl "$1/files"
}

wheel() {
  build_wheel plain || { cat plain.log && false; }
  expect_kernels plain/jaxquant-*-py3-none-*.whl
  run source/examples/quickstart.py
  grep 'scalar *identical' output
  [ "$(grep -c Warning warnings)" = 0 ]
}

no_compiler() {
  CXX=no-such-compiler install ./source
  run source/examples/quickstart.py
  grep 'There are no kernels' output
  [ "$(grep -c 'Warning: jaxquant runs on its JAX backend.*compiler' warnings)" = 1 ]
}

# Flags that change arithmetic or instructions leave the library as it is, to the byte.
flags() {
  local library=files/jaxquant_kernels/libjaxquant_kernels.so
  local fast="-Ofast -ffast-math -funsafe-math-optimizations -ffinite-math-only -ffp-contract=fast"
  fast+=" -fassociative-math -freciprocal-math -fno-signed-zeros -fno-trapping-math"
  fast+=" -fsingle-precision-constant -march=native"
  [ "$(uname -m)" != x86_64 ] || fast+=" -mavx2 -mfma -mrecip -mfpmath=387 -mpc32"
  [ -e plain ] || build_wheel plain || { cat plain.log && false; }
  CXX="c++ -ffast-math" CXXFLAGS=$fast LDFLAGS=$fast build_wheel fast || { cat fast.log && false; }
  cmp {plain,fast}/$library

  printf '#!/bin/sh\nexec c++ "$@" -ffast-math\n' > wrapper && chmod +x wrapper
  if CXX=$PWD/wrapper build_wheel wrapped; then echo "A fast-math compiler built it." && false; fi
  tr -s ' \n' ' ' < wrapped.log | grep -o 'is set to fast math'
}

# On each Python, the build finds a jaxlib, and it is the oldest that a user can have there.
pythons() {
  python -c 'import sys, tomllib
print(*tomllib.load(sys.stdin.buffer)["build-system"]["requires"], sep="\n")' \
    < source/pyproject.toml > build.in
  local version resolve built oldest
  for version in 3.11 3.12 3.13 3.14 3.15; do
    resolve=(uv pip compile -q --no-deps --only-binary :all: --python-version "$version")
    built=$("${resolve[@]}" build.in | grep ^jaxlib)
    oldest=$(grep -o 'jaxlib>=[0-9.]*' source/pyproject.toml |
      "${resolve[@]}" --resolution lowest - | grep ^jaxlib)
    echo "Python $version builds on $built, and runs from $oldest"
    [ "$built" = "$oldest" ]
  done
}

[ $# -gt 0 ] || set -- wheel sdist git no-compiler flags pythons
for way; do
  echo "Checking: $way"
  case $way in
    wheel | flags | pythons) "$way" ;;
    sdist) expect_kernels ./jaxquant-*.tar.gz ;;
    git) expect_kernels "git+file://$scratch/source" ;;
    no-compiler) no_compiler ;;
    *) echo "There is no check called '$way'." >&2 && exit 2 ;;
  esac
done
