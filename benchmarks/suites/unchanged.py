"""Models that know nothing of jaxquant, under `quantized`: GPT-2, ResNets, MiniLM and attention."""

from collections.abc import Callable, Iterator
from functools import cache, lru_cache, partial
from itertools import product
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import jaxquant as jq
from benchmarks.cases import OURS, Case, Contender, Contest, Scope
from benchmarks.contenders import jitted, memory_read, onnx_session, tree_bytes
from benchmarks.data import normal

FLOAT, READ = "float32", "reading the float32 weights"
# Whether each keeps its weights to 7 bits.
ONNX_PEERS = {"onnxruntime, 7 bits": True, "onnxruntime, 8 bits": False}
DECODED_TOKENS, SCORED_TOKENS = 32, 512
HEADS, POSITIONS, HEAD_WIDTH = 32, 4096, 128
LAYOUTS = {"(heads, time, dim)": "htd", "(time, heads, dim)": "thd"}
PER_ROW = jq.Scheme("int8", axis=0)
# A scale for each head at each position, so that the cache can grow.
CACHE_SCHEME = jq.Scheme("int8", axis=(0, 1))


class Program:
    """A function that is compiled once for its arguments."""

    def __init__(self, function: Callable[..., jax.Array], *arguments: Any) -> None:
        # Flat, since walking a framework's tree in each call would count against both sides.
        self._leaves, tree = jax.tree.flatten(jax.device_put(arguments))
        flat = jax.jit(lambda *leaves: function(*tree.unflatten(leaves)))
        self._compiled = flat.lower(*self._leaves).compile()

    def __call__(self) -> jax.Array:
        return self._compiled(*self._leaves).block_until_ready()

    @property
    def megabytes(self) -> float:
        """Of its arguments and XLA's temporaries."""
        memory = self._compiled.memory_analysis()
        return (memory.argument_size_in_bytes + memory.temp_size_in_bytes) / 1e6


def sizes(ours: Program, floats: Program) -> dict[str, float]:
    return {"MB in all": ours.megabytes, f"{FLOAT} MB in all": floats.megabytes}


def decoding(activations: str | None, quick: bool) -> Contest:
    """Greedy decoding in one call. Times are for a token."""
    from examples import gpt2

    if quick:
        model, text = gpt2.GPT2(256, context=8, depth=2, width=64, heads=2), np.arange(8)
        shapes = jax.eval_shape(model.init, jax.random.key(0), text, text)
        params = random_like(shapes["params"])
    else:
        model, text = gpt2.GPT2(), gpt2.load_tokenizer().encode(gpt2.FIXED_TEXT).ids
        params = gpt2.load_params(model)
    text = np.int32(text[:SCORED_TOKENS])
    logits, write = partial(gpt2.all_logits, model), partial(gpt2.generate, model)
    small = jq.quantize_model(logits, params, text, weights={"positions/*": None, "*": "int8"})
    on_kernels = partial(jq.quantized, activations=activations, strict=True)

    tokens = text[: DECODED_TOKENS + 1]
    ours, floats = Program(on_kernels(write), small, tokens, 1), Program(write, params, tokens, 1)
    # The texts part at the first token that differs, so the perplexities are the check.
    per_token = partial(Contender, values=None, repeats=len(tokens) - 1)
    entries = {
        OURS: partial(per_token, ours),
        FLOAT: partial(per_token, floats),
        # XLA copies each float layer out of its stack. This is the limit for any float model.
        READ: memory_read(tree_bytes(params)),
    }
    scores = {
        "perplexity": gpt2.perplexity(on_kernels(logits), small, text),
        f"{FLOAT} perplexity": gpt2.perplexity(logits, params, text),
    }
    return Contest(entries, facts=sizes(ours, floats) | scores)


def random_like(shapes: Any) -> Any:
    """Positive values, since some are variances."""
    return jax.tree.map(lambda leaf: jnp.asarray(np.abs(normal(*leaf.shape)) / 16), shapes)


class ResNet:
    def __init__(self, depth: int, quick: bool) -> None:
        from flax import nnx

        from benchmarks import resnet50
        from examples import resnet18

        if quick:
            shapes = nnx.eval_shape(lambda: resnet18.ResNet18(nnx.Rngs(0), widths=(16, 32)))
            self.model, self.images = random_like(shapes), normal(8, 16, 16, 3)
            self.data = [(self.images,)]
        else:
            self.model = {18: resnet18, 50: resnet50}[depth].load_model()
            self.data = resnet18.calibration_batches()
            views = [resnet18.views(resnet18.PHOTOGRAPHS / name) for name in resnet18.TEST]
            self.images = np.concatenate([batch[:2] for batch in views])
        self.classify, self.static = resnet18.classify, resnet18.STATIC
        self.quantized, self.onnx = cache(self._quantized), cache(self._onnx)

    def _quantized(self, ranges: str) -> Any:
        static = {"activations": self.static, "data": self.data} if ranges == "static" else {}
        return jq.quantize_model(self.classify, self.model, self.images, weights="int8", **static)

    def _onnx(self, seven_bits: bool) -> bytes:
        from benchmarks.onnx_resnet import int8_model

        return int8_model(self.model, [batch for (batch,) in self.data], seven_bits)

    def on_onnxruntime(self, seven_bits: bool, images: np.ndarray) -> Contender:
        session = onnx_session(self.onnx(seven_bits))
        feed = {session.get_inputs()[0].name: images}
        return Contender(lambda: session.run(None, feed)[0], spins=True)


resnet_for = lru_cache(maxsize=1)(ResNet)


def classifying(depth: int, ranges: str, batch: int, quick: bool) -> Contest:
    """Int8 weights and activations. onnxruntime's ranges are always static."""
    net = resnet_for(depth, quick)
    images, on_kernels = (
        net.images[:batch],
        jq.quantized(net.classify, activations="int8", strict=True),
    )
    ours = Program(on_kernels, net.quantized(ranges), images)
    floats = Program(net.classify, net.model, images)
    entries = {OURS: partial(Contender, ours), FLOAT: partial(Contender, floats)}
    for name, seven_bits in ONNX_PEERS.items():
        entries[name] = partial(net.on_onnxruntime, seven_bits, images)
    return Contest(entries, tolerance=0.2, facts=sizes(ours, floats))


def embedding(batch: int) -> Contest:
    """Int8 weights and activations, with dynamic ranges. Ours are for each token."""
    from benchmarks import minilm

    params, tokens = minilm.load_params(), minilm.sample_tokens(batch)
    weights = {"embeddings.*": None, "*": "int8"}
    small = jq.quantize_model(minilm.embed, params, tokens, weights=weights)
    ours = Program(jq.quantized(minilm.embed, activations=PER_ROW, strict=True), small, tokens)
    floats = Program(minilm.embed, params, tokens)

    def on_onnxruntime(seven_bits: bool) -> Contender:
        session, feed = onnx_session(minilm.int8_model(seven_bits)), minilm.onnx_inputs(tokens)
        return Contender(lambda: session.run(None, feed)[0].mean(1), spins=True)

    entries = {OURS: partial(Contender, ours), FLOAT: partial(Contender, floats)}
    entries |= {name: partial(on_onnxruntime, seven) for name, seven in ONNX_PEERS.items()}
    return Contest(entries, tolerance=0.3, facts=sizes(ours, floats))


def attend(layout: str, query: jax.Array, keys: jax.Array, values: jax.Array) -> jax.Array:
    scores = jnp.einsum(f"hd,{layout}->ht", query * HEAD_WIDTH**-0.5, keys)
    return jnp.einsum(f"ht,{layout}->hd", jax.nn.softmax(scores), values)


def attend_by_sums(layout: str, query: jax.Array, keys: jax.Array, values: jax.Array) -> jax.Array:
    """The same with no dot, for which XLA would transpose a cache that has time first."""
    time = layout.index("t")
    scores = (jnp.expand_dims(query * HEAD_WIDTH**-0.5, time) * keys).sum(-1, keepdims=True)
    return (jax.nn.softmax(scores, time) * values).sum(time)


def attending(layout: str, positions: int) -> Contest:
    """One query for each head, over a full cache."""
    shape = [{"h": HEADS, "t": positions, "d": HEAD_WIDTH}[axis] for axis in layout]
    query, full = normal(HEADS, HEAD_WIDTH), [normal(*shape, seed=seed) for seed in (1, 2)]
    packed, function = [jq.quantize(x, CACHE_SCHEME) for x in full], partial(attend, layout)
    ours = Program(jq.quantized(function, strict=True), query, *packed)
    floats = Program(function, query, *full)
    entries = {
        OURS: partial(Contender, ours),
        FLOAT: partial(Contender, floats),
        f"{FLOAT} by sums": jitted(partial(attend_by_sums, layout), query, *full),
    }
    return Contest(entries, tolerance=0.03, facts=sizes(ours, floats))


def cases(scope: Scope) -> Iterator[Case]:
    def case(name: str, *contest: Any) -> Case:
        return Case(name, None, partial(*contest), fused=True)

    quick = scope.quick
    yield case("GPT-2, int8 weights, decode", decoding, None, quick)
    if not quick:
        yield case("GPT-2, int8 weights and activations, decode", decoding, "int8", quick)
    for ranges, batch in product(["dynamic", "static"], [1] if quick else [1, 8]):
        name = f"ResNet-18, {ranges} int8, batch {batch}"
        yield case(name, classifying, 18, ranges, batch, quick)
    if not quick:
        yield case("ResNet-50, static int8, batch 1", classifying, 50, "static", 1, quick)
        for batch in 1, 8:
            yield case(f"MiniLM, dynamic int8, batch {batch}", embedding, batch)
    for name, layout in LAYOUTS.items():
        yield case(f"attention, int8 cache {name}", attending, layout, 64 if quick else POSITIONS)
