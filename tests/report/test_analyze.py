"""`analyze`, against figures that can be worked out by hand, and its tables and plots."""

import io
import json
import math
import re
import sys
import tracemalloc

import jax
import matplotlib.pyplot as plt
import numpy as np
import pytest

import jaxquant as jq
from jaxquant._report import measure

LARGEST = float(np.finfo(np.float32).max)
# One shape throughout, so that each scheme compiles once.
W = np.random.default_rng(0).standard_normal((2, 4), np.float32)
AWKWARD = {
    "zeros": np.zeros_like(W),
    "constant": np.full_like(W, 7),
    "huge": W / np.abs(W).max() * np.float32(LARGEST),
    "subnormal": W * np.float32(1e-42),
    "masked": np.where(W > 0, W, -np.inf),
    "nan": np.full_like(W, np.nan),
    "empty": W[:0],
}


@pytest.fixture(autouse=True)
def figures_without_a_screen():
    plt.switch_backend("agg")
    yield
    plt.close("all")


def test_every_figure_of_a_small_case():
    x = [[7.0, -7.0, 0.25, 0.0], [1.5, 2.0, math.nan, math.inf]]
    (record,) = jq.analyze(x, "int4").records
    assert record == {
        "path": "",
        "scheme": "int4",
        "size": 8,
        "bits_per_value": 4 + 32 / 8,
        "sqnr_db": pytest.approx(10 * math.log10((98 + 0.0625 + 2.25 + 4) / (0.0625 + 0.25))),
        "max_error": 0.5,
        "clipped": 0,
        "flushed": 1 / 6,
        "code_use": 4 / 16,
        "nonfinite": 2 / 8,
    }
    assert json.loads(json.dumps(record)) == record


def test_clipping_follows_the_method():
    x = np.array([[1, 2, 3, 4], [5, 6, 7, 100]], np.float32)
    (record,) = jq.analyze(x, "int4", method="percentile", percentile=80).records
    assert (record["clipped"], record["max_error"]) == (1 / 8, 93)


@pytest.mark.parametrize(
    "scheme", ["nvfp4", jq.Codebook([-1, 0, 1]), "int32", jq.Scheme("uint4", block_size=3)], ids=str
)
def test_sqnr_is_that_of_fake_quantize(scheme):
    x = W.astype(np.float64)
    noise = np.sum((np.asarray(jq.fake_quantize(W, scheme), np.float64) - x) ** 2)
    (record,) = jq.analyze(W, scheme).records
    assert 10 ** (-record["sqnr_db"] / 10) == pytest.approx(noise / np.sum(x**2), rel=1e-9, abs=0)


def test_a_tree_has_a_record_for_each_matrix_and_scheme():
    tree = {"a": W, "b": [10 * W], "bias": W[0], "ids": W.astype(int), "f": abs}
    report = jq.analyze(tree, {"small": "int4", "mx": "mxfp4"})
    names = [(record["path"], record["scheme"]) for record in report.records]
    assert names == [("a", "small"), ("a", "mx"), ("b/0", "small"), ("b/0", "mx")]
    total, worst = report.totals[0], report.records[2]
    assert (total["path"], total["size"], total["max_error"]) == (None, 16, worst["max_error"])
    assert total["sqnr_db"] == pytest.approx(worst["sqnr_db"], abs=1e-3)
    assert total["code_use"] == worst["code_use"]


def test_schemes_that_print_alike_each_have_a_record():
    even = np.linspace(-1, 1, 17)
    books = [jq.Codebook(even), jq.Codebook(even**3)]
    first, second = jq.analyze(W, [*books, books[0]]).records
    assert second["scheme"] == f"{first['scheme']} #2"
    assert [first["sqnr_db"], second["sqnr_db"]] == [
        jq.analyze(W, book).records[0]["sqnr_db"] for book in books
    ]


@pytest.mark.parametrize(
    ("shape", "scheme"),
    [((7, 4), jq.Scheme("uint4", block_size=(2, 4))), ((2, 21), jq.Scheme("nvfp4", block_size=3))],
    ids=["rows", "columns"],
)
def test_measuring_in_pieces_changes_nothing(shape, scheme, monkeypatch):
    x = np.geomspace(1e-3, 1e3, math.prod(shape), dtype=np.float32).reshape(shape)
    x[1, 1] = np.nan
    whole = measure.measure(x, scheme, "percentile", 75)
    monkeypatch.setattr(measure, "_PIECE_SIZE", 16)
    for actual, expected in zip(measure.measure(x, scheme, "percentile", 75), whole, strict=True):
        np.testing.assert_allclose(actual, expected, rtol=1e-12)


def test_the_host_needs_less_memory_than_the_input_takes(monkeypatch):
    monkeypatch.setattr(measure, "_PIECE_SIZE", 1 << 13)
    x = np.tile(W, (256, 256))
    jq.analyze(x, "int4")  # Compiles.
    tracemalloc.start()
    jq.analyze(x, "int4")
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < x.nbytes


def test_torch_tensors_and_masked_arrays():
    torch = pytest.importorskip("torch")
    tensor = torch.from_numpy(W).bfloat16()
    expected = jq.analyze(tensor.float().numpy(), "int4").totals
    assert jq.analyze(tensor, "int4").totals == jq.analyze({"w": tensor}, "int4").totals == expected
    with pytest.warns(UserWarning, match="`w` is a masked array"):
        jq.analyze({"w": np.ma.masked_less(W, 0)}, "int4")


def test_vectors_count_when_there_is_nothing_else():
    assert [r["path"] for r in jq.analyze({"v": W[0], "s": W[0, 0, ...]}, "int4").records] == [
        "s",
        "v",
    ]


@pytest.mark.parametrize("scheme", ["int4", "mxfp4"])
def test_awkward_data(scheme):
    records = {record["path"]: record for record in jq.analyze(AWKWARD, scheme).records}
    for name in "zeros", "nan", "empty":
        assert (records[name]["sqnr_db"], records[name]["max_error"]) == (math.inf, 0)
    assert records["nan"]["nonfinite"] == 1
    assert math.isnan(records["empty"]["bits_per_value"])
    assert records["constant"]["code_use"] == 1 / 16
    assert (records["subnormal"]["flushed"], records["subnormal"]["sqnr_db"]) == (1, 0)
    assert 10 < records["huge"]["sqnr_db"] < 40
    assert 10 < records["masked"]["sqnr_db"] < 40


def test_the_text_table():
    x = np.array([[7, -7, 0.25, 0], [1.5, 2, 1, 1]], np.float32)
    assert repr(jq.analyze({"w": x, "exact": np.round(x)}, "int4")).splitlines() == [
        "array  scheme  groups  bits  SQNR dB  max error  clipped  flushed  code use",
        "(all)  int4    one     8.00     28.4        0.5    0.00%    6.25%       31%",
        "exact  int4    one     8.00      inf          0    0.00%    0.00%       31%",
        "w      int4    one     8.00     25.3        0.5    0.00%   12.50%       31%",
    ]


def test_the_table_shows_the_groups_of_each_scheme():
    schemes = {
        "by axis 0": jq.Scheme("int4", axis=0),
        "blocks of 32": "mxfp4",
        "blocks of 2 on axis 0": jq.Scheme("int4", axis=0, block_size=2),
        "one a layer": jq.Scheme("int4", batch_dims=1),
    }
    for line, groups in zip(str(jq.analyze(W, schemes)).splitlines()[1:], schemes, strict=True):
        assert re.split("  +", line)[:2] == [groups, groups]


def test_a_tied_array_counts_once_in_the_totals():
    report = jq.analyze({"embed": W, "head": W, "other": 2 * W}, "int4")
    assert (len(report.records), report.totals[0]["size"]) == (3, 2 * W.size)


def test_stacked_gains_and_matrices_beside_stacks_are_pointed_out():
    tree = {"w": np.stack([W, W]), "gain": W, "embed": W.T}
    with pytest.warns(UserWarning, match="The arrays at 'gain' count as matrices"):
        jq.analyze(tree, "int4")
    with pytest.warns(UserWarning, match="The matrices at 'embed' are no stacks"):
        (record,) = jq.analyze(tree, jq.Scheme("int4", batch_dims=1)).records
    assert record["path"] == "w"


def test_a_long_table_keeps_the_worst_rows():
    lines = str(jq.analyze([AWKWARD["constant"]] * 39 + [W], "int4")).splitlines()
    assert [line.split()[0] for line in lines[1:3]] == ["(all)", "39"]
    assert len(lines) == 12
    assert lines[-1].endswith("`.records` has all 40.")


def test_names_are_escaped():
    report = jq.analyze({"<script>\n": W}, {"a&b": "int4"})
    assert "<script>" not in report._repr_html_()
    assert "&lt;script&gt;" in report._repr_html_()
    assert "a&amp;b" in report._repr_html_()
    assert len(str(report).splitlines()) == 2


def test_the_plot_puts_values_on_their_grid_and_the_worst_array_first():
    exact = np.array([[0, 15, 15, 15], [-30, 0, 0, 0]], np.float32)
    tree = {"exact": exact, "$\\worst$": W}
    figure = jq.analyze(tree, jq.Scheme("uint4", block_size=3)).plot()
    figure.savefig(io.BytesIO())
    values, _, layers = figure.axes
    assert [line[0, 0] for line in values.collections[0].get_segments()] == list(range(16))
    shares, edges, _ = values.patches[0].get_data()
    assert shares[(edges[1:] < -0.5) | (edges[:-1] > 15.5)].sum() == 0
    assert shares[edges[1:] > 14.5].sum() >= 5 / 16
    assert [label.get_text() for label in layers.get_yticklabels()] == ["\\$\\worst\\$", "exact"]


def test_a_float_grid_has_a_log_axis_with_even_bins():
    x = np.array([[448, 1, 1, 1], [1, -(2**-9), 0, 0]], np.float32)
    values, errors, _ = jq.analyze(x, "float8_e4m3fn").plot().axes
    shares, edges, _ = values.patches[0].get_data()
    assert values.get_xscale() == "symlog"
    widths = np.diff(values.xaxis.get_transform().transform(edges))
    np.testing.assert_allclose(widths, widths[0])
    assert shares[np.searchsorted(edges, [1, 448]) - 1].tolist() == [4 / 8, 1 / 8]
    lines = [line[0, 0] for line in values.collections[0].get_segments()]
    assert lines[len(lines) // 2 :] == [0, *2.0 ** np.arange(-6, 9)]
    assert errors.yaxis.get_major_formatter().format_ticks([0, 0.025, 0.05, 3 * 0.025]) == [
        "0%",
        "2.5%",
        "5%",
        "7.5%",
    ]


def test_learned_scales_replace_calibration():
    x = np.array([[0, 1, 2, 3], [4, 5, 6, 30]], np.float32)
    learned = jq.QParams(np.float32(1), zero_point=np.float32(1.9))

    def max_errors(*arguments, scales):
        return [record["max_error"] for record in jq.analyze(*arguments, scales=scales).records]

    assert max_errors(x, "uint4", scales=learned) == [17]
    tree = {"a": [x], "b": x, "bias": x[1], "gain": x[1]}
    assert max_errors(tree, "uint4", scales={"a": [learned], "b": None}) == [17, 1]
    assert max_errors(tree, "uint4", scales={"a/0": learned, "bias": 1.0}) == [17, 1, 15]
    both = {"learned": "uint4", "minmax": "uint4"}
    assert max_errors(x, both, scales={"learned": learned}) == [17, 1]
    with pytest.raises(ValueError, match="parameters at 'c', but the paths"):
        jq.analyze(tree, "uint4", scales={"c": learned})
    with pytest.raises(ValueError, match="a dict by their names, 'learned', 'minmax'"):
        jq.analyze(x, both, scales=learned)
    with pytest.raises(TypeError, match="`scales` is traced"):
        jax.jit(lambda scale: jq.analyze(x, "int4", scales=scale))(1.0)


@pytest.mark.parametrize("data", [AWKWARD, AWKWARD["empty"]], ids=["all", "empty"])
def test_awkward_data_can_be_drawn(data):
    figure = jq.analyze(data, ["int4", "mxfp4"]).plot()
    figure.savefig(io.BytesIO(), dpi=30)
    assert [axes.get_title() for axes in figure.axes[:3]] == ["int4", "mxfp4", "Error"]


def test_without_matplotlib_the_error_names_the_extra(monkeypatch):
    monkeypatch.delitem(sys.modules, "jaxquant._report.plots", raising=False)
    monkeypatch.setitem(sys.modules, "matplotlib.pyplot", None)
    with pytest.raises(ImportError, match=r"needs matplotlib.*jaxquant\[plot\]"):
        jq.analyze(W, "int4").plot()


def test_wrong_arguments_are_explained():
    with pytest.raises(ValueError, match="at least one scheme"):
        jq.analyze(W, [])
    with pytest.raises(ValueError, match="hold a float array"):
        jq.analyze({"name": "mlp"}, "int4")
    with pytest.raises(ValueError, match=r"(?s)`axis` is 2.*'w'"):
        jq.analyze({"w": W}, jq.Scheme("int4", axis=2))
    with pytest.raises(TypeError, match=r"outside `jax\.jit`"):
        jax.jit(lambda x: jq.analyze(x, "int4"))(W)
