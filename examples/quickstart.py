"""A short tour of jaxquant. It runs offline, and fails if any two backends differ by a bit."""

import textwrap

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxquant as jq

SCHEMES = {
    "int8, a scale for each row": jq.Scheme("int8", axis=0),
    "fp8, a scale for each row": jq.Scheme("float8_e4m3fn", axis=0),
    "int4, blocks of 32": jq.Scheme("int4", block_size=32),
    "nf4": jq.Scheme("nf4"),
    "nvfp4": jq.Scheme("nvfp4"),
    "mxfp4": jq.Scheme("mxfp4"),
}


def relative_error(approximate: jax.Array, exact: jax.Array) -> float:
    return float(jnp.linalg.norm(approximate - exact) / jnp.linalg.norm(exact))


def classifier(params: dict[str, jax.Array], images: jax.Array) -> jax.Array:
    """A small convolutional network. Nothing in it is there for jaxquant."""
    layout = ("NHWC", "HWIO", "NHWC")
    x = lax.conv_general_dilated(images, params["filters"], (2, 2), "SAME", None, None, layout)
    x = jax.nn.relu(x).reshape(len(images), -1)
    x = jax.nn.gelu(x @ params["hidden"] + params["bias"])
    return jnp.einsum("bi,ci->bc", x, params["classes"])


def run_a_model(random: np.random.Generator) -> None:
    print("1. Quantize a whole model, and run its own code on the result\n")
    shapes = {"filters": (3, 3, 3, 32), "hidden": (2048, 256), "bias": (256,), "classes": (10, 256)}
    params = {name: jnp.float32(random.normal(0, 0.05, shape)) for name, shape in shapes.items()}
    images = jnp.float32(random.standard_normal((8, 16, 16, 3)))

    small = jq.quantize_model(classifier, params, images, weights="int8")
    logits = jax.jit(jq.quantized(classifier))(small, images)
    print(textwrap.indent(str(jq.explain(classifier, small, images)), "   "))

    before, after = (sum(leaf.nbytes for leaf in jax.tree.leaves(p)) for p in (params, small))
    error = relative_error(logits, jax.jit(classifier)(params, images))
    print(f"\n   {before:,} bytes became {after:,}, and the logits moved by {error:.2%}.")


def compare_formats(weights: jax.Array, x: jax.Array) -> None:
    print(
        f"\n2. Quantize {weights.shape} float32 weights ({weights.nbytes:,} bytes) and multiply\n"
    )
    print(f"   {'':<28}{'bytes':>9}{'bits a value':>14}{'weight error':>14}{'output error':>14}")
    for name, scheme in SCHEMES.items():
        q = jq.quantize(weights, scheme)
        bits = 8 * q.nbytes / weights.size
        weight_error = relative_error(jq.dequantize(q), weights)
        output_error = relative_error(x @ q.T, x @ weights.T)
        print(f"   {name:<28}{q.nbytes:>9,}{bits:>14.2f}{weight_error:>14.2%}{output_error:>14.2%}")


def compare_with_plain_jnp() -> None:
    x, scale = jnp.full(64, 2.25), jnp.float32(0.3)
    print("\n3. Where plain jnp gives another answer\n")
    print(f"   In float32, 2.25 / 0.3 is {np.float32(2.25) / np.float32(0.3)!s}. Its code is")
    print(f"     {jnp.round(x[0] / scale):.0f} from jnp.round(x / scale) on a scalar,")
    print(f"     {jnp.round(x / scale)[0]:.0f} from the same line on an array,")
    print(f"     {jq.quantize(x, 'int8', scale).codes[0]} from jq.quantize, whatever the shape.")

    large, fp8 = jnp.float32(465), jnp.float8_e4m3fn
    print(
        f"   465 as fp8 is {large.astype(fp8)} from astype, and {jq.cast(large, fp8)} from jq.cast."
    )


def all_bytes(backend: str, weights: jax.Array) -> list[bytes]:
    """The codes, the scales and the dequantized values of every scheme."""
    with jq.use_backend(backend, strict=True):
        quantized = [jq.quantize(weights, scheme) for scheme in SCHEMES.values()]
        results = jax.tree.leaves([quantized, [jq.dequantize(q) for q in quantized]])
    return [np.asarray(result).tobytes() for result in results]


def backends_agree(weights: jax.Array) -> bool:
    print("\n4. The same bits on every backend, with infinities, NaN and subnormals mixed in\n")
    awkward = np.array(weights)
    awkward[0, :5] = np.inf, -np.inf, np.nan, -0.0, 3e38
    awkward[1] *= 1e-38
    # The kernels run on the CPU, even where JAX prefers an accelerator.
    on_cpu = jax.device_put(awkward, jax.devices("cpu")[0])

    reference, *kernels = jq.available_backends()
    expected = all_bytes(reference, on_cpu)
    print(f"   {reference:<8}{sum(map(len, expected)):,} bytes of codes, scales and values")
    agreed = {kernel: all_bytes(kernel, on_cpu) == expected for kernel in kernels}
    for kernel, same in agreed.items():
        print(f"   {kernel:<8}{'identical' if same else 'DIFFERENT'}")
    if not kernels:
        print("   There are no kernels to compare with. `python -m jaxquant` says why.")
    return all(agreed.values())


def main() -> None:
    random = np.random.default_rng(0)
    run_a_model(random)
    # Heavier tails than a normal distribution's, as trained weights have.
    weights = jnp.asarray(0.02 * random.standard_t(6, (512, 1024)), jnp.float32)
    compare_formats(weights, jnp.asarray(random.standard_normal((8, 1024)), jnp.float32))
    compare_with_plain_jnp()
    if not backends_agree(weights):
        raise SystemExit("The backends disagree, which is a bug in jaxquant.")


if __name__ == "__main__":
    main()
