"""What a notebook shows of a `QArray` and of a quantizer, and plots in the user's own axes."""

import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from models import floats

import jaxquant as jq


def cells(shown):
    rows = re.findall("<tr>(.*?)</tr>", shown._repr_html_())
    return [re.findall(r">([^<]+)</t", row) for row in rows[1:]]


def test_a_qarray_shows_codes_values_and_scales():
    q = jq.quantize([[-1.0, 3.5, 14.0], [0, 0, 0]], jq.Scheme("int4", block_size=2))
    assert cells(q) == [
        ["[0, 0]", "1110", "-1", "0.5"],
        ["[0, 1]", "0111", "3.5", "0.5"],
        ["[0, 2]", "0111", "14", "2"],
    ]
    assert cells(jq.quantize(-2.0, "float8_e4m3fn", 1.0)) == [["[]", "11000000", "-2", "1"]]
    assert jax.eval_shape(lambda: q)._repr_html_() is None


@pytest.mark.sampled
@pytest.mark.parametrize("scheme", ["q4_k", "nvfp4", jq.Scheme("uint3", axis=0)], ids=str)
def test_any_layout_shows_its_own_values(scheme):
    q = jq.quantize(floats(8, 256), scheme)
    for shown in q, q.T:
        values = [float(row[2]) for row in cells(shown)]
        np.testing.assert_allclose(values, jq.dequantize(shown)[0, :6], 1e-4)


def test_a_quantizer_and_a_codebook_have_short_labels():
    table = jq.Scheme(jq.Codebook(np.linspace(-1, 1, 16) ** 3), axis=0)
    tree = jq.add_quantizers(
        jnp.inner, floats(4, 32), floats(32), weights=table, activations="mxfp8"
    )
    assert repr(tree) == (
        "WithActivations(LearnedScales(float32[4,32], Scheme(Codebook(<16 from -1 to 1>), "
        "axis=0)), 'mxfp8', dynamic ranges)"
    )
    assert "Codebook(&lt;16 from" in tree._repr_html_()
    assert cells(tree) == cells(jq.merge_quantizers(tree))


def test_plots_go_into_the_axes_that_are_given():
    figure = pytest.importorskip("matplotlib.figure").Figure()
    a, b, c, d = figure.subplots(4)
    w = floats(4, 4)
    report, found = jq.analyze(w, "int4"), jq.compare(jnp.inner, w, 2 * w, [w])
    assert report.plot(ax=a) is report.plot(ax={"values of int4": b}) is found.plot(ax=c) is figure
    found.plot(ax={"inputs": d})
    titles = [axes.get_title()[:6] for axes in figure.axes]
    assert titles == ["Scheme", "int4", "MSE of", "params"]
    with pytest.raises(ValueError, match="'sqnr', 'errors'"):
        report.plot(ax={"shares": a})
    with pytest.raises(TypeError, match="matplotlib Axes"):
        found.plot(ax=figure)
