#!/usr/bin/env bash
# Checks jaxquant on this machine's NVIDIA GPU, and then times it.
#
#   pip install ".[test]" "jax[cuda13]" && tools/check_gpu.sh
#
# With torch for CUDA installed, its int4 and fp8 products are timed too.
set -euo pipefail
cd "$(dirname "$0")/.."
export XLA_PYTHON_CLIENT_PREALLOCATE=false # Several processes share the GPU.

# Without a GPU, this says what is missing. The tests would only be skipped.
python -c 'import jaxquant; jaxquant.use_backend("cuda")'
status=0
python -m pytest -q -n auto --maxprocesses 8 --all-cases --backend cuda tests/backends/cuda || status=1
python -m pytest -q -n auto --maxprocesses 8 --all-cases --backend jax -m conformance || status=1
python tools/exhaustive_on_device.py || status=1
for backend in cuda jax; do python -m benchmarks.gpu --backend $backend; done
exit $status
