"""A clean build of the wheel. It runs only when it is named."""

import importlib.util
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

from benchmarks.cases import Case, Contest, Scope


def build_wheel() -> Contest:
    command = [sys.executable, "-m", "pip", "wheel", "--quiet", "--no-deps"]
    if importlib.util.find_spec("scikit_build_core"):
        # Otherwise the time includes fetching the build tools.
        command.append("--no-build-isolation")
    with tempfile.TemporaryDirectory() as folder:
        command += ["--wheel-dir", folder, f"-Cbuild-dir={folder}/build", Path(__file__).parents[2]]
        start = time.perf_counter()
        subprocess.run(command, env=os.environ | {"JAXQUANT_REQUIRE_KERNELS": "1"}, check=True)
        return Contest({}, facts={"seconds": time.perf_counter() - start})


def cases(scope: Scope) -> Iterator[Case]:
    yield Case("clean build", None, build_wheel)
