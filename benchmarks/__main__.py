"""Times jaxquant beside its peers."""

import argparse
import os
import sys
from pathlib import Path

import jax
import numpy as np

import jaxquant as jq
from benchmarks import report
from benchmarks.cases import Case, Result, Scope
from benchmarks.suites import (
    affine,
    attention,
    build,
    casts,
    checkpoints,
    deploying,
    formats,
    jax_backend,
    matmul,
    model,
    one_row,
    overhead,
    recipes,
    training,
    unchanged,
)
from benchmarks.timing import Effort, measure

SUITES = {
    module.__name__.rpartition(".")[2]: module
    for module in (
        affine,
        casts,
        formats,
        training,
        recipes,
        matmul,
        one_row,
        attention,
        jax_backend,
        model,
        unchanged,
        checkpoints,
        overhead,
        deploying,
        build,
    )
}
DEFAULT_SUITES = [name for name in SUITES if name not in ("deploying", "build")]
SMALLEST_SIZE = 12
ROUNDS = 5
PATIENCE = 12  # Seconds


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="suites:\n" + "\n".join(f"  {n:<12}{m.__doc__}" for n, m in SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help="default: all but deploying and build")
    add("--filter", action="append", metavar="TEXT", help="cases whose name holds TEXT; repeatable")
    add("--sizes", nargs="+", type=int, metavar="N", help="2^N values, instead of a suite's sizes")
    add(
        "--backend",
        choices=("auto", *jq.available_backends()),
        default=os.environ.get("JAXQUANT_BACKEND") or "auto",
        help="avx2 also binds XLA and torch",
    )
    add("--llama-cpp", type=Path, metavar="FOLDER", help="where llama-bench is, for `model`")
    add("--rounds", type=int, help=f"turns for each contender (default: up to {ROUNDS})")
    add("--turn", type=float, default=12, metavar="MS", help="the length of a turn (default: 12)")
    add("--quick", action="store_true", help="a smoke run, whose times mean nothing")
    add("--list", action="store_true", help="print the names of the cases and stop")
    add("--json", type=Path, metavar="FILE", help="write the results as JSON")
    add("--markdown", type=Path, metavar="FILE", help="write the tables that are printed")
    add("--chart", type=Path, metavar="FILE", help="draw the chart; needs matplotlib")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.suites if name not in SUITES]:
        parser.error(f"there is no suite {unknown[0]!r}; the choices are {', '.join(SUITES)}")
    if min(arguments.sizes or [SMALLEST_SIZE]) < SMALLEST_SIZE:
        parser.error(f"--sizes must be at least {SMALLEST_SIZE}")
    if arguments.rounds is not None and arguments.rounds < 1:
        parser.error("--rounds must be at least 1")
    if arguments.llama_cpp and not (arguments.llama_cpp / "llama-bench").is_file():
        parser.error(f"--llama-cpp is {arguments.llama_cpp}, which holds no llama-bench")
    return arguments


def hold_others_to_avx2() -> None:
    """onnxruntime and XLA's YNNPACK kernels have no such setting."""
    os.environ["XLA_FLAGS"] = f"{os.environ.get('XLA_FLAGS', '')} --xla_cpu_max_isa=AVX2".strip()
    os.environ.update(ONEDNN_MAX_CPU_ISA="AVX2", ATEN_CPU_CAPABILITY="avx2")


def selected_cases(arguments: argparse.Namespace) -> list[tuple[str, Case]]:
    sizes = arguments.sizes or ([SMALLEST_SIZE] if arguments.quick else None)
    scope = Scope(sizes, arguments.quick, arguments.backend, arguments.llama_cpp)
    return [
        (suite, case)
        for suite in arguments.suites or DEFAULT_SUITES
        for case in SUITES[suite].cases(scope)
        if any(text in case.name for text in arguments.filter or [""])
    ]


def run(cases: list[tuple[str, Case]], backend: str, effort: Effort) -> dict[str, list[Result]]:
    results: dict[str, list[Result]] = {}
    for number, (suite, case) in enumerate(cases, 1):
        print(f"[{number}/{len(cases)}] {case.label}: ", end="", file=sys.stderr, flush=True)
        try:
            result = measure(case, backend, effort)
        except NotImplementedError as refusal:
            print(refusal, file=sys.stderr)
            continue
        print(report.progress_line(result), file=sys.stderr)
        results.setdefault(suite, []).append(result)
    return results


def main() -> None:
    # The peers run on the CPU, and a cache on disk would hide the compile times.
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_enable_compilation_cache", False)
    # Until a large block has been freed, glibc hands every result back to the system, and the
    # first cases would time page faults.
    np.empty(30 << 20, np.uint8)
    arguments = parse_arguments()
    if arguments.backend == "avx2":
        hold_others_to_avx2()
    cases = selected_cases(arguments)
    if not cases:
        raise SystemExit("No case matches the filter. --list prints their names.")
    if arguments.list:
        print(*dict.fromkeys(f"{suite}: {case.name}" for suite, case in cases), sep="\n")
        return
    if arguments.chart:
        # Before the run, so that a missing matplotlib does not waste it.
        from benchmarks import chart

    if arguments.quick:
        effort = Effort(1, 0)
    elif arguments.rounds:
        effort = Effort(arguments.rounds, arguments.turn / 1e3)
    else:
        effort = Effort(ROUNDS, arguments.turn / 1e3, PATIENCE)
    backend = arguments.backend
    results = run(cases, backend, effort)

    setup = report.describe_setup(jq.available_backends()[-1] if backend == "auto" else backend)
    setup += ". A smoke run, whose times mean nothing" if arguments.quick else ""

    markdown = report.as_markdown(setup, results)
    print(f"\n{markdown}", end="")
    if arguments.markdown:
        arguments.markdown.write_text(markdown, encoding="utf-8")
    if arguments.json:
        arguments.json.write_text(report.as_json(setup, results))
    if arguments.chart:
        chart.draw([result for rows in results.values() for result in rows], setup, arguments.chart)
    if refused := len(cases) - sum(map(len, results.values())):
        raise SystemExit(f"{refused} of the cases did not run, for want of a fused kernel.")


if __name__ == "__main__":
    main()
