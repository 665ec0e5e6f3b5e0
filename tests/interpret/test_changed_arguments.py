"""What a function does to its arguments under `quantized` is kept, and no tracer gets out."""

import dataclasses

import jax
import jax.numpy as jnp
import pytest
from jax import lax
from models import assert_close, floats

import jaxquant as jq

X = jnp.asarray(floats(3, 64))
W, V = (jq.quantize(floats(16, 64, seed=seed), jq.Scheme("int8", axis=0)) for seed in (0, 1))

CHANGES = {
    "replace": lambda s: s.update(x=s["x"] @ s["w"].T),
    "add": lambda s: s.update(new={"y": s["x"] @ s["w"].T}),
    "remove": lambda s: s.pop("x"),
    "rename": lambda s: s.update(y=s.pop("x")),
    "count": lambda s: s.update(step=s["step"] + 1),
    "append": lambda s: s["seen"].append(s["x"] @ s["w"].T),
    "swap": lambda s: s.update(w=s["v"], v=s["w"]),
    "swap in a call": lambda s: s.update(w=jax.jit(lambda v: v)(s["v"])),
    "transpose": lambda s: s.update(w=s["w"].T),
    "cast": lambda s: s.update(w=s["w"].astype(jnp.bfloat16)),
    "roll": lambda s: s.update(w=jnp.concatenate([s["w"][1:], s["w"][:1]])),
    "flip in a loop": lambda s: s.update(w=lax.fori_loop(0, 3, lambda _, w: w[::-1], s["w"])),
    "flip if": lambda s: s.update(w=lax.cond(s["x"][0, 0] < 9, jnp.flipud, jnp.asarray, s["w"])),
}


@pytest.mark.parametrize("name", CHANGES)
def test_changes_are_those_on_floats(name):
    def state(w, v):
        return {"w": w, "v": v, "x": X, "step": 0, "seen": [X]}

    actual, expected = state(W, V), state(jq.dequantize(W), jq.dequantize(V))
    jq.quantized(CHANGES[name])(actual)
    CHANGES[name](expected)
    assert_close(*jax.tree.map(jnp.asarray, (jq.dequantize_tree(actual), expected)))


def test_a_weight_that_only_passes_through_stays_the_same_object():
    def fn(state):
        state["w"] = lax.scan(lambda _, row: (None, row), None, jax.jit(lambda w: w)(state["w"]))[1]

    for w in W, jq.add_adapters(W, 2, jax.random.key(0)):
        state = {"w": w}
        jq.quantized(fn, strict=True)(state)
        assert state["w"] is w


@jax.tree_util.register_pytree_node_class
class Counter:
    def __init__(self, total, calls=0):
        self._total, self.calls = total, calls

    def tree_flatten(self):
        return [self._total], self.calls

    @classmethod
    def tree_unflatten(cls, calls, children):
        return cls(*children, calls)


def test_an_object_keeps_its_new_arrays_and_static_fields():
    def fn(w, counter):
        counter._total += X @ w.T
        counter.calls += 1

    jq.quantized(fn)(W, counter := Counter(jnp.ones((3, 16))))
    assert_close(counter._total, 1 + X @ W.T)
    assert counter.calls == 1


@pytest.mark.filterwarnings("ignore:Using 'Module.sow")
def test_a_flax_module_keeps_what_it_sows():
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class Layer(nnx.Module):
        def __init__(self):
            self.w, self.is_warm = nnx.Param(W), False

        def __call__(self, x):
            self.sow(nnx.Intermediate, "outputs", x @ self.w[...].T)
            self.is_warm = True

    layer, run = Layer(), jq.quantized(lambda layer, x: layer(x))
    run(layer, X)
    run(layer, 2 * X)
    assert_close(layer.outputs.get_value(), (X @ W.T, 2 * X @ W.T))
    assert layer.is_warm
    assert layer.w.get_value().data is W.data


def test_a_change_that_cannot_be_made_is_refused():
    @jax.tree_util.register_dataclass
    @dataclasses.dataclass(frozen=True)
    class Frozen:
        x: jax.Array

    with pytest.raises(TypeError, match="changes a Frozen"):
        jq.quantized(lambda w, box: object.__setattr__(box, "x", X @ w.T))(W, Frozen(X))


class Cache:
    def __init__(self, *layers):
        self.layers = list(layers)


@pytest.mark.parametrize(
    ("fn", "message"),
    [
        (lambda w, _: Cache({"keys": X @ w.T}), "returns arrays in a Cache"),
        (lambda w, _: lambda: w, "returns arrays in a function"),
        (lambda w, _: Counter(0, Cache(w)), "returns arrays in a static field"),
        (lambda w, cache: cache.layers.append(X @ w.T), "stores arrays in a Cache"),
    ],
)
def test_no_tracer_gets_out(fn, message):
    with pytest.raises(TypeError, match=message):
        jq.quantized(fn)(W, Cache())


def test_an_object_may_hold_the_tracers_of_an_outer_jit():
    def outer(x):
        y, cache = jq.quantized(lambda w, cache: (cache.layers[0] @ w.T, cache))(W, Cache(x))
        return y, cache.layers[0]

    assert_close(jax.jit(outer)(X), (X @ W.T, X))
