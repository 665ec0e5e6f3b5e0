#!/usr/bin/env bash
# Runs tests with aarch64 Python, JAX and the NEON kernels, emulated on an x86-64 Debian.
#
#   tools/test_on_arm.sh [pytest arguments]     # by default, the conformance tests on NEON
#   tools/test_on_arm.sh --short                # a few tests of each kernel
#
# It needs CMake, the packages g++-aarch64-linux-gnu and qemu-user, and `python` with jax and pip.
set -euo pipefail
cd "$(dirname "$0")/.."
build=$PWD/build/arm
root=$build/root
version=$(/usr/bin/python3 -c 'import sys; print("%d.%d" % sys.version_info[:2])')

if [ ! -e "$root/complete" ]; then
  # With state folders of its own, apt fetches everything and leaves this system as it is.
  mkdir -p "$build"/apt/{lists,archives}/partial "$root"
  touch "$build/apt/status"
  apt=(apt-get -qq -y -o APT::Architecture=arm64 -o APT::Architectures=arm64
    -o Dir::State="$build/apt" -o Dir::State::status="$build/apt/status"
    -o Dir::Cache="$build/apt" -o APT::Sandbox::User="$(id -un)" -o Debug::NoLocking=1)
  "${apt[@]}" update
  "${apt[@]}" install --download-only --no-install-recommends "python$version" libstdc++6
  for package in "$build"/apt/archives/*.deb; do dpkg -x "$package" "$root"; done
  python -m pip install -q --target "$root/packages" --python-version "$version" \
    --platform manylinux2014_aarch64 --platform=manylinux_2_2{7,8}_aarch64 --only-binary :all: \
    "jax==$(python -c 'import jax; print(jax.__version__)')" \
    chex gfloat hypothesis pytest pytest-xdist tqdm
  touch "$root/complete"
fi

tools/build_kernels.sh "$build/kernels" -DCMAKE_SYSTEM_NAME=Linux \
  -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++

# Python starts its workers by this name, so they are emulated too.
cat > "$root/usr/bin/emulated" <<END
#!/bin/sh
exec qemu-aarch64 -L "$root" -0 "\$0" "$root/usr/bin/python$version" "\$@"
END
chmod +x "$root/usr/bin/emulated"
export PYTHONPATH=$build/kernels/site:$root/packages
"$root/usr/bin/emulated" -c 'import jaxquant; assert "neon" in jaxquant.available_backends()'

[ $# -gt 0 ] || set -- tests/{convert,calibrate} -m conformance --ignore-glob='*onnxruntime*' --backend neon --all-cases
if [ "$1" = --short ]; then
  set -- tests/convert/test_{acl_vectors,array_lengths,known_traps,format_codes}.py \
    tests/backends/test_handlers.py tests/products/test_float_matmul.py --backend neon \
    -k 'convert or every_build or any_number_of_rows'
fi
"$root/usr/bin/emulated" -m pytest -q -n auto "$@"
