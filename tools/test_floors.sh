#!/usr/bin/env bash
# Installs the oldest release that pyproject.toml admits of each dependency, with those of the extras
# `files`, `checkpoints` and `plot`, and runs the tests that use them. It needs uv and Python 3.11.
#
#   tools/test_floors.sh [WHEEL]   # by default, it builds the checkout
set -euo pipefail
checkout=$(cd "$(dirname "$0")/.." && pwd)
package=$(realpath "${1:-$checkout}")
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT
cd "$checkout"
unset PYTHONPATH PYTHONDONTWRITEBYTECODE

export VIRTUAL_ENV=$scratch/environment
uv venv -q --python 3.11 "$VIRTUAL_ENV"
# Without --no-deps, one package could lift another above its floor, which would then go untested.
uv pip compile -q pyproject.toml --extra checkpoints --extra plot --resolution lowest-direct \
  --no-deps --no-header --no-annotate | tee "$scratch/floors.txt"
# Warnings are errors in tests, and pyparsing 3.3 deprecates what old matplotlibs call.
uv pip install -q -r "$scratch/floors.txt" "$package" 'pyparsing<3.3' \
  equinox gfloat gguf hypothesis onnxruntime optax pytest

tests=(
  tests/arguments/test_inputs.py tests/types/test_format_oracles.py # NumPy and ml_dtypes
  tests/io/native/test_save_and_load.py tests/io/test_compressed_tensors_writer.py # safetensors
  tests/io/test_checkpoint_folders.py tests/cli/test_command_folders.py # huggingface_hub
  tests/io/test_checkpoint_limits.py # regex
  tests/io/test_onnx_weights.py # onnx
  tests/cli/test_command.py # tqdm
  tests/report/test_{analyze,compare}.py # matplotlib
)
"$VIRTUAL_ENV/bin/pytest" -q --limit=1000 "${tests[@]}" -k 'not report or plot or drawn'
