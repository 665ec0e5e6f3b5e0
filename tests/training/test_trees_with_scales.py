"""`quantize_tree` takes parameters that were learned by hand."""

import numpy as np
import pytest

import jaxquant as jq

W = np.float32([[1, 2], [3, 254]])


@pytest.mark.parametrize("scales", [{"a": {"w": jq.QParams(4.0, 1)}}, {"a/w": jq.QParams(4.0, 1)}])
def test_given_parameters_are_used_and_the_rest_calibrated(scales):
    small = jq.quantize_tree({"a": {"w": W}, "b": W.copy()}, "int8", scales=scales)
    assert small["a"]["w"].codes.tolist() == [[1, 1], [2, 65]]
    assert small["b"].scale.item() == 2


def test_a_lone_array_takes_its_scale_as_it_is():
    assert jq.quantize_tree(W, "int8", scales=4.0).scale.item() == 4


def test_tied_arrays_share_what_one_is_given():
    tied, given = {"a": W, "b": W}, jq.QParams(4.0)
    for scales in {"b": given}, {"a": given, "b": given}:
        small = jq.quantize_tree(tied, "int8", scales=scales)
        assert small["a"] is small["b"] and small["a"].scale.item() == 4
    apart = jq.quantize_tree(tied, "int8", scales={"a": 4.0, "b": 8.0})
    assert [q.scale.item() for q in apart.values()] == [4, 8]


def test_parameters_that_would_go_unused_are_an_error():
    with pytest.raises(ValueError, match=r"at 'b', but .* quantizes are 'a'"):
        jq.quantize_tree({"a": W, "b": W[0]}, "int8", scales={"b": 1.0})
