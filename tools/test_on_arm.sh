#!/usr/bin/env bash
# Runs tests with aarch64 Python, JAX and the NEON kernels, emulated on an x86-64 Debian.
#
#   tools/test_on_arm.sh [pytest arguments]     # by default, each test of the kernels, sampled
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
  python -m pip install -q --no-compile --target "$root/packages" --python-version "$version" \
    --platform manylinux2014_aarch64 --platform=manylinux_2_2{7,8}_aarch64 --only-binary :all: \
    "jax==$(python -c 'import jax; print(jax.__version__)')" \
    chex gfloat hypothesis optax pytest pytest-xdist tqdm
  # Natively, many times faster than the emulated Python would.
  /usr/bin/python3 -m compileall -qq -j 0 -x '/tests?/' "$root/packages" "$root/usr/lib/python$version"
  touch "$root/complete"
fi

tools/build_kernels.sh "$build/kernels" -DCMAKE_SYSTEM_NAME=Linux \
  -DCMAKE_SYSTEM_PROCESSOR=aarch64 -DCMAKE_CXX_COMPILER=aarch64-linux-gnu-g++

# Python starts its workers by this name, so they are emulated too. Nothing here needs pointer
# authentication or SVE, which are the slowest features to emulate.
cat > "$root/usr/bin/emulated" <<END
#!/bin/sh
exec qemu-aarch64 -cpu max,pauth=off,sve=off -L "$root" -0 "\$0" "$root/usr/bin/python$version" "\$@"
END
chmod +x "$root/usr/bin/emulated"
export PYTHONPATH=$build/kernels/site:$root/packages
unset PYTHONDONTWRITEBYTECODE
"$root/usr/bin/emulated" -c 'import jaxquant; assert "neon" in jaxquant.available_backends()'

if [ $# = 0 ]; then
  # XLA's code is not under test, and compiling it takes most of the time.
  export XLA_FLAGS=--xla_backend_optimization_level=0
  # The oracles that are left out are not installed for Arm.
  set -- tests/ops/{convert,calibrate,products} tests/backends/test_{handlers,threads}.py \
    --ignore-glob='*'{onnxruntime,torch,litert}'*' --backend neon
fi
"$root/usr/bin/emulated" -m pytest -q -n auto "$@"
