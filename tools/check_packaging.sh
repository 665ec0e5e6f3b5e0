#!/usr/bin/env bash
# Installs jaxquant into a new environment in each way that users do, and runs the quickstart from
# outside the checkout. It needs `python` with the package `build`, and takes the committed source.
#
#   tools/check_packaging.sh [wheel] [sdist] [git] [no-compiler]     # by default, all
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$scratch"
git clone -q "$checkout" source
python -m build -q --sdist --outdir . source > /dev/null

install_and_run() {
  python -m venv --clear --without-pip environment
  python -m pip --python environment/bin/python install -q --no-compile "$1"
  environment/bin/python source/examples/quickstart.py > output 2> warnings ||
    { cat output warnings && false; }
}

expect_kernels() {
  install_and_run "$1"
  grep 'scalar *identical' output
  [ "$(grep -c Warning warnings)" = 0 ]
}

[ $# -gt 0 ] || set -- wheel sdist git no-compiler
for way; do
  echo "Installing: $way"
  case $way in
    wheel)
      python -m build -q --wheel --outdir . source > /dev/null
      expect_kernels ./jaxquant-*-py3-none-*.whl
      ;;
    sdist) expect_kernels ./jaxquant-*.tar.gz ;;
    git) expect_kernels "git+file://$scratch/source" ;;
    no-compiler)
      CXX=no-such-compiler PIP_NO_CACHE_DIR=1 install_and_run ./source
      grep 'There are no kernels' output
      [ "$(grep -c 'Warning: jaxquant runs on its JAX backend.*compiler' warnings)" = 1 ]
      ;;
    *) echo "There is no way called '$way'." >&2 && exit 2 ;;
  esac
done
