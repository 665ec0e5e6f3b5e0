# Installs what the stages need, and puts an environment with the oldest JAX first on the PATH.

# Each stage starts many Pythons, which would all compile JAX's source again.
unset PYTHONDONTWRITEBYTECODE
export PIP_DISABLE_PIP_VERSION_CHECK=1 PIP_COMPILE=0
# Every build has the same flags and the same relative paths, so only the first one compiles.
export CMAKE_CXX_COMPILER_LAUNCHER=ccache CCACHE_BASEDIR=$PWD SKBUILD_BUILD_DIR=build/wheel
export JAXQUANT_REQUIRE_KERNELS=1 SKBUILD_CMAKE_DEFINE=JAXQUANT_WERROR=ON
# pip trusts the system's certificates too.
export UV_SYSTEM_CERTS=1

is_x86() { [ "$(uname -m)" = x86_64 ]; }

# install STAGE...
install() {
  local packages=(g++ make git ccache) sudo=() dependencies
  if is_x86; then packages+=(qemu-user); fi
  if [[ " $* " = *" arm "* ]]; then packages+=(g++-aarch64-linux-gnu); fi
  if [[ " $* " = *" sanitizers "* ]]; then packages+=(clang libclang-rt-dev); fi
  if [[ " $* " = *" avx512 "* ]]; then packages+=(clang libsimde-dev); fi
  [ "$(id -u)" = 0 ] || sudo=(sudo)
  if [ "$(dpkg-query -Wf '${db:Status-Status}\n' "${packages[@]}" 2>&1 | sort -u)" != installed ]; then
    "${sudo[@]}" apt-get -qq update
    "${sudo[@]}" apt-get -qq -y install --no-install-recommends "${packages[@]}" > /dev/null
  fi

  python3.11 -m venv build/ci
  export VIRTUAL_ENV=$PWD/build/ci PATH=$PWD/build/ci/bin:$PATH
  pip install -q 'uv>=0.13,<1'
  install_dependencies &
  dependencies=$!
  rm -rf build/dist build/wheel
  uv build --wheel --out-dir build/dist &> build/wheel.log || { cat build/wheel.log && false; }
  wait $dependencies
  uv pip install -q --no-deps --reinstall build/dist/*.whl
  if [[ " $* " = *" oldest_jax "* ]]; then install_llama_cpp; fi
}

install_dependencies() {
  # uv does not read pip's settings, which may offer a build of torch without CUDA.
  pip install -q --no-deps torch==2.13.0
  uv pip install -q -r pyproject.toml --all-extras jax==0.10.2 jaxlib==0.10.2 cmake ninja
}

# Last on the PATH, so that the programs of its libraries shadow nothing.
install_llama_cpp() {
  export PATH=$PATH:$PWD/build/llama.cpp/bin
  command -v llama-results > /dev/null && return
  micromamba create -q -y -p "$PWD/build/llama.cpp" -c conda-forge 'llama.cpp>=9222=cpu*' && return
  # Not every mirror has it for Arm. The tests then show as skipped.
  ! is_x86
}

# Prints the prefix of Python 3.13.
newer_python() {
  pyenv prefix 3.13 2> /dev/null && return
  micromamba create -q -y -p "$PWD/build/python3.13" -c conda-forge python=3.13 >&2 || return
  echo "$PWD/build/python3.13"
}
