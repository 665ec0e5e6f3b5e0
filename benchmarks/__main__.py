"""Times jaxquant beside its peers."""

import argparse
import contextlib
import os
import sys
from pathlib import Path

import jax
import numpy as np

import jaxquant as jq
from benchmarks import report
from benchmarks.cases import Case, Result, Scope
from benchmarks.suites import basic, build, decode, formats, matmul, overhead, training
from benchmarks.timing import Effort, measure

SUITES = {
    module.__name__.rpartition(".")[2]: module
    for module in (basic, formats, training, matmul, decode, overhead, build)
}
DEFAULT_SUITES = [name for name in SUITES if name != "build"]
SMALLEST_SIZE = 12


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python -m benchmarks",
        description=__doc__,
        epilog="suites:\n" + "\n".join(f"  {n:<10}{m.__doc__}" for n, m in SUITES.items()),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    add = parser.add_argument
    add("suites", nargs="*", metavar="SUITE", help="default: all but build")
    add("--filter", action="append", metavar="TEXT", help="cases whose name holds TEXT; repeatable")
    add("--sizes", nargs="+", type=int, metavar="N", help="2^N values, instead of a suite's sizes")
    add("--backend", choices=("auto", *jq.available_backends()), help="binds jaxquant, not peers")
    add("--rounds", type=int, default=5, help="turns that each contender gets (default: 5)")
    add("--turn", type=float, default=12, metavar="MS", help="the length of a turn (default: 12)")
    add("--quick", action="store_true", help="a smoke run, whose times mean nothing")
    add("--list", action="store_true", help="print the names of the cases and stop")
    add("--json", type=Path, metavar="FILE", help="write the results as JSON")
    add("--markdown", type=Path, metavar="FILE", help="write the tables that are printed")
    add("--chart", type=Path, metavar="FILE", help="draw the chart; needs matplotlib")
    arguments = parser.parse_args()
    if unknown := [name for name in arguments.suites if name not in SUITES]:
        parser.error(f"there is no suite {unknown[0]!r}; the choices are {', '.join(SUITES)}")
    if min(arguments.sizes or [SMALLEST_SIZE]) < SMALLEST_SIZE or arguments.rounds < 1:
        parser.error(f"--sizes must be at least {SMALLEST_SIZE}, and --rounds at least 1")
    return arguments


def selected_cases(arguments: argparse.Namespace) -> list[tuple[str, Case]]:
    sizes = arguments.sizes or ([SMALLEST_SIZE] if arguments.quick else None)
    return [
        (suite, case)
        for suite in arguments.suites or DEFAULT_SUITES
        for case in SUITES[suite].cases(Scope(sizes, arguments.quick))
        if any(text in case.name for text in arguments.filter or [""])
    ]


def run(cases: list[tuple[str, Case]], effort: Effort) -> dict[str, list[Result]]:
    results: dict[str, list[Result]] = {}
    for number, (suite, case) in enumerate(cases, 1):
        print(f"[{number}/{len(cases)}] {case.label}: ", end="", file=sys.stderr, flush=True)
        result = measure(case, effort)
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
    cases = selected_cases(arguments)
    if not cases:
        raise SystemExit("No case matches the filter. --list prints their names.")
    if arguments.list:
        print(*dict.fromkeys(f"{suite}: {case.name}" for suite, case in cases), sep="\n")
        return
    if arguments.chart:
        # Before the run, so that a missing matplotlib does not waste it.
        from benchmarks import chart

    effort = Effort(1, 0) if arguments.quick else Effort(arguments.rounds, arguments.turn / 1e3)
    with jq.use_backend(arguments.backend) if arguments.backend else contextlib.nullcontext():
        results = run(cases, effort)

    backend = arguments.backend or os.environ.get("JAXQUANT_BACKEND") or "auto"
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


if __name__ == "__main__":
    main()
