"""The one chart: how each runtime compares with jitted jnp on a selection of cases."""

import textwrap
from collections.abc import Sequence
from pathlib import Path

from matplotlib.figure import Figure
from matplotlib.ticker import LogLocator

from benchmarks.cases import OURS, Result

_SIZE = 20
_SHOWN = (
    "dequantize uint8 per tensor",
    "dequantize int8 per axis NHWC",
    "quantize int8 per tensor",
    "quantize int8 per axis NHWC",
    "cast float32 to bfloat16",
    "cast float32 to float8_e4m3fn",
    "cast float32 to float4_e2m1fn",
    "dequantize int4 blocks, last axis",
    "calibrate and quantize int4 blocks, last axis",
    "stochastic quantize to int8",
    "fake_quantize int8 per tensor, forward",
    "int4 (out, in), 1 row",
    "int4 (out, in), 16 rows",
    "int4 (out, in), 256 rows",
)
# A runtime's colour, and its marker, which tells it apart without colour too.
_STYLES = {OURS: ("#1764ab", "o"), "onnxruntime": ("#e08214", "s"), "torch": ("#7a7a7a", "^")}


def draw(results: Sequence[Result], setup: str, path: Path) -> None:
    by_name = {r.case.name: r for r in results if r.case.size in (_SIZE, None)}
    shown = [by_name[name] for name in _SHOWN if name in by_name]
    if not shown:
        raise SystemExit(f"No chart: it shows cases at 2^{_SIZE} values, and none of them ran.")

    figure = Figure(figsize=(9, 1.8 + 0.33 * len(shown)), layout="constrained")
    axes = figure.subplots()
    for name, (color, marker) in _STYLES.items():
        points = [
            (_baseline(result) / seconds, row)
            for row, result in enumerate(shown)
            if (seconds := result.seconds.get(name))
        ]
        if not points:
            continue
        axes.scatter(*zip(*points, strict=True), c=color, marker=marker, label=name, zorder=3)
        if name == OURS:
            for ratio, row in points:
                axes.plot([1, ratio], [row, row], color=color, linewidth=1.5)
                axes.text(ratio, row - 0.22, f"{ratio:.1f}x", color=color, ha="center", size=8)

    axes.axvline(1, color="black", linewidth=0.8)
    axes.set_xscale("log")
    axes.xaxis.set_major_locator(LogLocator(subs=(1, 2, 5)))
    axes.minorticks_off()
    axes.xaxis.set_major_formatter("{x:g}x")
    axes.set_xlabel("Speed relative to the best jitted jnp (for matmul, with float32 weights)")
    axes.set_yticks(range(len(shown)), [_row_label(result) for result in shown])
    axes.set_ylim(len(shown) - 0.5, -0.8)
    axes.tick_params(left=False)
    axes.grid(color="#e8e8e8")
    axes.spines[["top", "right", "left"]].set_visible(False)
    figure.legend(loc="outside upper right", ncols=len(_STYLES), frameon=False)
    note = f"2^{_SIZE} values, or 4096 x 4096 weights. {setup}."
    figure.supxlabel(textwrap.fill(note, 150), size=8, color="#555555")
    figure.savefig(path, dpi=130)


def _baseline(result: Result) -> float:
    return result.seconds.get("jnp") or result.seconds["float32 jnp"]


def _row_label(result: Result) -> str:
    return result.case.name if result.case.size else f"matmul {result.case.name}"
