"""`target=`: keeps a model's schemes to those that `save_checkpoint` can write in a format."""

from collections.abc import Sequence
from typing import Any

from jaxquant._ptq.matrices import FALLBACK, Roles
from jaxquant._types.formats import IntFormat
from jaxquant._types.model_schemes import activation_scheme, weight_scheme
from jaxquant._types.names import CODE_FORMATS, VALUE_DTYPES
from jaxquant._types.scheme import Scheme, named_axes

TARGETS = GGUF, COMPRESSED_TENSORS = "gguf", "compressed-tensors"
# For rows that are no multiple of a preset's long blocks. These are llama-quantize's choices.
GGUF_FALLBACKS = {
    **dict.fromkeys(["binary", "ternary", "q2_k", "q3_k"], "q4_0"),
    **{"q4_k": "q5_0", "q5_k": "q5_1", "q6_k": "q8_0", "iq4_xs": "iq4_nl"},
}
_GGUF_NAMES = [*GGUF_FALLBACKS, "mxfp4", "iq4_nl", "q4_0", "q4_1", "q5_0", "q5_1", "q8_0"]
_GGUF_NAMES += ["int4", "int5", "int8"]
_GGUF_BLOCK = 32
_MX_NAMES = "mxfp4", "mxfp8"
# What `bits` chooses from. All have fast kernels, and for a target, in its runtimes too.
_GGUF_CHOICES = "q2_k", "q3_k", "iq4_xs", "q4_k", "q5_0", "q6_k", "q8_0"
_GROUPS_OF_INT4 = [Scheme("int4", block_size=n, scale_dtype="float16") for n in (128, 64, 32)]


def default_weights(target: str | None, has_budget: bool) -> Any:
    if has_budget:
        return [*_GROUPS_OF_INT4, "int8"] if target == COMPRESSED_TENSORS else _GGUF_CHOICES
    return "q8_0" if target == GGUF else "int8"


def check_target_activations(target: str, activations: Any, spread_outliers: bool) -> None:
    """llama.cpp itself rounds inputs to blocks of int8."""
    if activations is None:
        return
    is_int8 = activation_scheme(activations) == activation_scheme("int8")
    if spread_outliers or not (target == GGUF and is_int8):
        choices = "None or 'int8'" if target == GGUF else "None"
        raise ValueError(
            f"A file for `target={target!r}` holds only weights, so `activations` must be "
            f"{choices}, without `spread_outliers`. It is {activations!r}."
        )


def writable(target: str, asked: Sequence[Scheme], path: str, x: Any, roles: Roles) -> list[Scheme]:
    """For each scheme, the nearest one that the format holds. Empty if `x` must stay float."""
    if roles.inputs != (x.ndim - 1,) or x.ndim > (3 if target == GGUF else 2):
        raise ValueError(
            f"`target={target!r}` takes matrices as (out, in), but {path!r} has the shape "
            f"{x.shape} with inputs along {roles.inputs}. Lay it out so, or give it a rule of None."
        )
    if target == GGUF:
        found = [_for_gguf(scheme, x.shape[-1]) for scheme in asked]
        return [] if x.shape[-1] % _GGUF_BLOCK else list(dict.fromkeys(found))
    found = [_for_compressed_tensors(scheme, x.shape[-1]) for scheme in asked]
    # Its runtimes take embeddings only as floats.
    return [] if roles.is_table else list(dict.fromkeys(found))


def whole_block(scheme: Scheme) -> int:
    """How many inputs the longest block spans, be it one of values or of their scales."""
    if not isinstance(scheme.block_size, int):
        return 1
    return scheme.block_size * (whole_block(scheme.scale_scheme) if scheme.scale_scheme else 1)


def _for_gguf(scheme: Scheme, inputs: int) -> Scheme:
    names = {weight_scheme(name, in_blocks=True): name for name in reversed(_GGUF_NAMES)}
    if scheme == FALLBACK:
        return weight_scheme("q8_0")
    if scheme not in names:
        raise ValueError(
            f"GGUF has no type for {scheme}, so with `target='gguf'`, `weights` must hold only "
            f"{', '.join(_GGUF_NAMES)}."
        )
    if inputs % whole_block(scheme):
        return weight_scheme(GGUF_FALLBACKS.get(names[scheme], names[scheme]))
    return scheme


def _for_compressed_tensors(scheme: Scheme, inputs: int) -> Scheme:
    format, groups = scheme._code_format, named_axes(scheme, 2)
    is_integer = isinstance(format, IntFormat) and 2 <= format.bits <= 8
    has_codes = is_integer or format == CODE_FORMATS["float8_e4m3fn"]
    is_plain = not (scheme.offset or scheme.scale_scheme or scheme._has_two_levels)
    is_mx = scheme in [*map(weight_scheme, _MX_NAMES), *map(Scheme, _MX_NAMES)]
    if not (is_mx or (has_codes and is_plain and scheme.scale_dtype in VALUE_DTYPES)):
        raise ValueError(
            f"`target='compressed-tensors'` cannot take {scheme}. `weights` must hold integers of "
            f"2 to 8 bits or float8_e4m3fn with float scales, 'mxfp4' or 'mxfp8'. For 'nvfp4', "
            f"whose scales fused layers must share, use `jaxquant.convert_checkpoint`."
        )
    return FALLBACK if inputs % groups.get(-1, 1) and groups.get(-2, 1) == 1 else scheme
