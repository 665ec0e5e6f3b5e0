"""`Scheme`: everything about a quantization that is known before the data is."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable
from functools import cached_property, lru_cache
from typing import Any, Literal, NamedTuple

import numpy as np
from jax.typing import DTypeLike

from jaxquant._types.checks import check_choice, check_flag, check_integer
from jaxquant._types.formats import (
    Codebook,
    CodeFormat,
    DenseCodebook,
    FloatFormat,
    IntFormat,
    Trellis,
)
from jaxquant._types.groups import Extents
from jaxquant._types.levels import code_values
from jaxquant._types.names import CODE_FORMATS, DTYPES, FORMAT_NAMES, VALUE_DTYPES, dtype_name
from jaxquant._types.presets import NF4, PRESETS

# Under "minmax", which only `compat` uses, the zero point is a float32 minimum.
Formula = Literal["divide", "reciprocal", "fused", "minmax"]


class Convention(NamedTuple):
    formula: Formula
    rounding: str


CONVENTIONS = {
    "onnx": Convention("divide", "nearest_even"),
    "torch": Convention("reciprocal", "nearest_even"),
    "fbgemm": Convention("fused", "nearest_even"),
    "tflite": Convention("divide", "nearest_away"),
}
E8M0 = DTYPES["float8_e8m0fnu"]
SCALE_DTYPES = ("float32", "float16", "bfloat16", "float8_e4m3fn", "float8_e8m0fnu")
_SCALE_RULES = ("floor", "ceil", "signed", "absmean", "search")
_ODD_WIDTHS = (1, 3, 5)
_NAMED_FORMATS = {**CODE_FORMATS, "nvfp4": CODE_FORMATS["float4_e2m1fn"], "nf4": NF4}
_DEFAULTS: dict[str, Any] = {
    "axis": None,
    "block_size": None,
    "symmetric": None,
    "narrow_range": False,
    "scale_dtype": "float32",
    "scale_rule": "floor",
    "convention": "onnx",
    "batch_dims": 0,
    "offset": False,
    "scale_scheme": None,
    "dense": False,
    "divide_by_tensor_scale": False,
}
# An argument that is left out. Unlike one that is given its usual value, it yields to a preset.
_DEFAULT: Any = ...


@dataclasses.dataclass(frozen=True, init=False, repr=False)
class Scheme:
    """Chooses a format for the codes, and which values share a scale. Frozen and hashable.

    Args:
      format: A dtype, a format's name such as `"int3"`, a `FloatFormat`, a `Codebook`, or a preset
        such as `"mxfp4"`, `"nf4"` or `"q4_k"`, which fills in the arguments that are left out.
      axis: Alone, one scale for each index along it (an int or a tuple). None is one scale.
      block_size: Blocks run along `axis` (default -1) and every other index has its own. The last
        block may be short. Tuples of both give tiles.
      symmetric: Whether calibration centres the range on zero. The default is True, except for
        unsigned integers and under an `offset`.
      narrow_range: Drop the lowest integer code. Like the other flags, it is off by default.
      scale_dtype: float32 (the default), float16, bfloat16, float8_e4m3fn or float8_e8m0fnu.
      scale_rule: Under `"ceil"`, e8m0 scales and those of nvfp4 round up, so that nothing clips.
        Under `"floor"`, the default, they round as OCP MX and NVIDIA have it. `"search"` gives
        each block of nvfp4 the best of six scales, by its squared error. For others:
        `"signed"` maps a group's extreme value to the format's longer side, by the scale's sign,
        and `"absmean"` takes the group's mean magnitude, which is the default for a trellis. A
        function gets one group as a float32 vector, and returns the magnitude that its range is
        to reach, or a pair `(low, high)`.
      convention: Whose formula gives the codes: `"onnx"`, `"torch"`, `"fbgemm"` or `"tflite"`.
      batch_dims: Leading axes to treat as `vmap` would. `axis` counts after them.
      offset: In place of a zero point, each group has a float that is added after scaling.
      scale_scheme: Quantizes the scales and offsets, in blocks of them along the same axis.
      dense: Store integer or codebook codes of 1, 3 or 5 bits without padding.
      divide_by_tensor_scale: For nvfp4: the tensor scale divides, as in compressed-tensors.

    Example:
      >>> jq.Scheme("mxfp4", axis=0)
      Scheme('float4_e2m1fn', axis=0, block_size=32, scale_dtype='float8_e8m0fnu')
    """

    format: str | FloatFormat | Codebook
    axis: int | tuple[int, ...] | None
    block_size: int | tuple[int, ...] | None
    symmetric: bool
    narrow_range: bool
    scale_dtype: np.dtype
    scale_rule: Any  # A name, or a function.
    convention: str
    batch_dims: int
    # The defaults serve pickles that were made before these fields were.
    offset: bool = False
    scale_scheme: Scheme | None = None
    dense: bool = False
    divide_by_tensor_scale: bool = False

    def __init__(
        self,
        format: DTypeLike | FloatFormat | Codebook,
        *,
        axis: int | tuple[int, ...] | None = None,
        block_size: int | tuple[int, ...] | None = _DEFAULT,
        symmetric: bool | None = None,
        narrow_range: bool = _DEFAULT,
        scale_dtype: DTypeLike | None = None,
        scale_rule: str | Callable[..., Any] = _DEFAULT,
        convention: str = "onnx",
        batch_dims: int = 0,
        offset: bool = _DEFAULT,
        scale_scheme: Scheme | None = _DEFAULT,
        dense: bool = _DEFAULT,
        divide_by_tensor_scale: bool = False,
    ) -> None:
        preset = PRESETS.get(format, {}) if isinstance(format, str) else {}
        if preset and block_size is None:
            raise ValueError(
                f"`block_size` is None, but the preset {format!r} has blocks. Leave it out for "
                f"blocks of {preset['block_size']}, give a size, or name a format without blocks."
            )

        def filled(name: str, given: Any) -> Any:
            return preset.get(name, _DEFAULTS[name]) if given is _DEFAULT else given

        if scale_scheme is _DEFAULT:
            scale_scheme = Scheme(**preset["scale_scheme"]) if "scale_scheme" in preset else None
        axis, block_size = _check_groups(axis, filled("block_size", block_size))
        scale_dtype = filled("scale_dtype", _DEFAULT if scale_dtype is None else scale_dtype)
        scale_name = dtype_name(scale_dtype) or scale_dtype
        vars(self)["format"] = _check_format(preset.get("format", format))
        scale_rule = (
            preset.get("scale_rule", self._usual_rule) if scale_rule is _DEFAULT else scale_rule
        )
        vars(self).update(
            axis=axis,
            block_size=block_size,
            narrow_range=check_flag("narrow_range", filled("narrow_range", narrow_range)),
            scale_dtype=DTYPES[check_choice("scale_dtype", scale_name, SCALE_DTYPES)],
            scale_rule=_check_scale_rule(scale_rule),
            convention=check_choice("convention", convention, CONVENTIONS),
            batch_dims=check_integer("batch_dims", batch_dims, minimum=0),
            offset=check_flag("offset", filled("offset", offset)),
            scale_scheme=_check_scale_scheme(scale_scheme),
            divide_by_tensor_scale=check_flag("divide_by_tensor_scale", divide_by_tensor_scale),
        )
        # Other widths have no padding to lose, and equal layouts should compare equal.
        dense = check_flag("dense", filled("dense", dense))
        is_padded = self._bare_format.bits in _ODD_WIDTHS and not self._is_trellis
        vars(self)["dense"] = dense and is_padded
        default = self._symmetric_by_default
        vars(self)["symmetric"] = check_flag(
            "symmetric", default if symmetric is None else symmetric
        )
        self._check_consistency()

    @property
    def values(self) -> tuple[float, ...]:
        """The format's finite values before any scale, in increasing order. Zero occurs once.

        int32 has too many, and raises a ValueError.

        Example:
          >>> jq.Scheme("int3", narrow_range=True).values
          (-3.0, -2.0, -1.0, 0.0, 1.0, 2.0, 3.0)
        """
        format = self._code_format
        if format.bits > 16:
            raise ValueError(f"`values` lists formats of up to 16 bits, not {self.format!r}.")
        if isinstance(format, IntFormat):
            return tuple(map(float, range(format.low, format.high + 1)))
        values = code_values(format)
        # Adding zero turns -0 into +0.
        return tuple(sorted({value + 0.0 for value in values[np.isfinite(values)].tolist()}))

    @property
    def _bare_format(self) -> CodeFormat:
        return _NAMED_FORMATS[self.format] if isinstance(self.format, str) else self.format

    @cached_property
    def _code_format(self) -> CodeFormat:
        format = self._bare_format
        if isinstance(format, IntFormat):
            return dataclasses.replace(format, narrow=self.narrow_range, dense=self.dense)
        return (
            DenseCodebook(format.values) if self.dense and isinstance(format, Codebook) else format
        )

    @property
    def _is_trellis(self) -> bool:
        return isinstance(self._bare_format, Trellis)

    @property
    def _usual_rule(self) -> str:
        return "absmean" if self._is_trellis else "floor"

    @property
    def _symmetric_by_default(self) -> bool:
        is_unsigned = isinstance(self._code_format, IntFormat) and not self._code_format.signed
        return not self.offset and (self.scale_rule == "signed" or not is_unsigned)

    @property
    def _takes_zero_point(self) -> bool:
        is_small_integer = isinstance(self._code_format, IntFormat) and self._code_format.bits <= 16
        return is_small_integer and not self.offset

    @property
    def _calibrates_zero_point(self) -> bool:
        """Or an offset."""
        return not (self.symmetric and self._symmetric_by_default)

    @property
    def _has_plain_parameters(self) -> bool:
        """Whether the conversion plans take them as they are stored."""
        return not (self.offset or self.scale_scheme or self.divide_by_tensor_scale)

    @property
    def _has_plain_calibration(self) -> bool:
        """Whether one plan finds its parameters."""
        is_plain = self._has_plain_parameters and self.scale_rule in ("floor", "ceil")
        return is_plain and (self.scale_dtype == E8M0 or not self._lacks_zero)

    @property
    def _lacks_zero(self) -> bool:
        format = self._code_format
        return isinstance(format, Codebook | Trellis) and 0 not in format.values

    @property
    def _has_two_levels(self) -> bool:
        return self.format == "nvfp4"

    def _check_consistency(self) -> None:
        if not (self.symmetric or self.offset or self._takes_zero_point):
            raise ValueError(
                f"`symmetric=False` needs a zero point, which only integer formats of up to 16 "
                f"bits have, but the format is {self.format!r}."
            )
        if not isinstance(self._code_format, IntFormat):
            if self.narrow_range:
                raise ValueError(f"`narrow_range` is for integer formats, not {self.format!r}.")
            if self.convention == "fbgemm":
                raise ValueError(
                    f"`convention='fbgemm'` is for integer formats. {self.format!r} takes 'onnx', "
                    f"'torch' or 'tflite'."
                )
        if self.scale_rule == "ceil" and not (self.scale_dtype == E8M0 or self._has_two_levels):
            raise ValueError(
                f"`scale_rule={self.scale_rule!r}` is for nvfp4 and for float8_e8m0fnu scales, but "
                f"`scale_dtype` is {self.scale_dtype.name}."
            )
        if self._has_two_levels and self.scale_dtype.name != "float8_e4m3fn":
            raise ValueError(
                f"nvfp4 has float8_e4m3fn block scales, but `scale_dtype` is "
                f"{self.scale_dtype.name}. Use the format 'float4_e2m1fn' for other scales."
            )
        if conflict := next((text for text, holds in self._conflicts().items() if holds), None):
            raise ValueError(f"{conflict}, but the scheme is {self}.")

    def _conflicts(self) -> dict[str, Any]:
        has_own_rule = self.scale_rule in ("signed", "absmean")
        rule, has_zero_point = f"`scale_rule={self.scale_rule!r}`", self._calibrates_zero_point
        return {
            "A trellis is symmetric, and takes no offset, signed scales or e8m0 scales": (
                self._is_trellis
                and (self.offset or self.scale_rule == "signed" or self.scale_dtype == E8M0)
            ),
            f"{rule} takes no zero point, offset or tensor scale, and no e8m0 scales": has_own_rule
            and (has_zero_point or self._has_two_levels or self.scale_dtype == E8M0),
            "`scale_rule='search'` is for nvfp4": self.scale_rule == "search"
            and not self._has_two_levels,
            "`offset=True` needs `symmetric=False`, and float32, float16 or bfloat16 scales": (
                self.offset and (self.symmetric or self.scale_dtype not in VALUE_DTYPES)
            ),
            "`scale_scheme` needs blocks along one axis, float32 scales and no zero point": (
                self.scale_scheme
                and not (
                    isinstance(self.block_size, int)
                    and self.scale_dtype.name == "float32"
                    and (self.offset or not has_zero_point)
                )
            ),
            "`dense=True` is for integers and codebooks": self.dense
            and isinstance(self._code_format, FloatFormat),
            "`divide_by_tensor_scale=True` is for fp4 with float8_e4m3fn scales, as in nvfp4": (
                self.divide_by_tensor_scale
                and (self._code_format, self.scale_dtype.name)
                != (CODE_FORMATS["float4_e2m1fn"], "float8_e4m3fn")
            ),
        }

    def __getstate__(self) -> dict[str, Any]:
        """Without what is cached, whose class is private."""
        return {field.name: getattr(self, field.name) for field in dataclasses.fields(self)}

    def __repr__(self) -> str:
        return _as_call(self.format, self._options)

    @property
    def _options(self) -> dict[str, Any]:
        """Those that differ from their defaults."""
        defaults = _DEFAULTS | {
            "symmetric": self._symmetric_by_default,
            "scale_rule": self._usual_rule,
        }
        values = {name: getattr(self, name) for name in defaults}
        values["scale_dtype"] = self.scale_dtype.name
        return {name: values[name] for name in defaults if values[name] != defaults[name]}


SchemeLike = Scheme | DTypeLike | FloatFormat | Codebook


def as_scheme(scheme: SchemeLike) -> Scheme:
    if isinstance(scheme, Scheme):
        return scheme
    # Any other string may deserve a warning, and that at every call.
    is_named = isinstance(scheme, str) and (scheme in CODE_FORMATS or scheme in PRESETS)
    is_plain = is_named or isinstance(scheme, type | np.dtype)
    return _plain_scheme(scheme) if is_plain else Scheme(scheme)


_plain_scheme: Callable[[Any], Scheme] = lru_cache(maxsize=256, typed=True)(Scheme)


def refuse_trellis(name: str, scheme: Scheme) -> None:
    """Its search is slow, and it clips values that are not bell-shaped."""
    if scheme._is_trellis:
        raise ValueError(
            f"`{name}` cannot be {scheme.format!r}: a trellis is only for weights that are "
            f"quantized once."
        )


def named_axes(scheme: Scheme, ndim: int) -> dict[int, int]:
    """The axes that `scheme` names, counted from the right, each with its block size."""
    free = ndim - scheme.batch_dims
    if free < 0:
        raise ValueError(f"`batch_dims` is {scheme.batch_dims}, but the array has {ndim} axes.")
    axes = as_tuple(scheme.axis)
    for axis in axes:
        if not -free <= axis < free:
            choices = f"the choices are {-free} to {free - 1}" if free else "it has none to name"
            after = f" after {scheme.batch_dims} batch axes" if scheme.batch_dims else ""
            raise ValueError(f"`axis` is {axis}, but the array has {free} axes{after}: {choices}.")
    blocks = as_tuple(scheme.block_size) or (1,) * len(axes)
    named = {axis % free - free: block for axis, block in zip(axes, blocks, strict=True)}
    if len(named) < len(axes):
        raise ValueError(f"`axis` is {scheme.axis}, which names an axis twice.")
    return named


def extents_of(scheme: Scheme, ndim: int) -> Extents:
    named = named_axes(scheme, ndim)
    others = None if scheme.block_size is None else 1
    return tuple(named.get(axis, others) for axis in range(scheme.batch_dims - ndim, 0))


def with_axes(scheme: Scheme, named: dict[int, int]) -> Scheme:
    """`scheme` over other axes, given as `named_axes` gives them."""
    axes = tuple(sorted(named))
    if scheme.block_size is None or not axes:
        # A preset that keeps its name would fill its blocks in again.
        unnamed = CODE_FORMATS["float4_e2m1fn"] if scheme._has_two_levels else scheme._code_format
        format: Any = unnamed if scheme.format in PRESETS else scheme.format
        return dataclasses.replace(
            scheme,
            format=format,
            axis=axes or None,
            block_size=None,
            scale_rule="floor" if scheme._has_two_levels else scheme.scale_rule,
            batch_dims=0,
            scale_scheme=None,
        )
    blocks = tuple(named[axis] for axis in axes)
    return dataclasses.replace(scheme, axis=axes, block_size=blocks, batch_dims=0)


def with_groups(scheme: Scheme, named: dict[int, int]) -> Scheme:
    """Like `with_axes`, for groups that may have become blocks, or ceased to be."""
    if blocks := {axis: block for axis, block in sorted(named.items()) if block > 1}:
        sizes = tuple(blocks.values())
        return dataclasses.replace(scheme, axis=tuple(blocks), block_size=sizes, batch_dims=0)
    return with_axes(with_axes(scheme, {}), named)


def without_custom_rule(scheme: Scheme) -> Scheme:
    """Once its ranges are found. A function has no place in a `QArray`, or in a file."""
    return (
        dataclasses.replace(scheme, scale_rule="floor") if callable(scheme.scale_rule) else scheme
    )


def with_float32_scales(scheme: Scheme) -> Scheme:
    """The same codes and groups, under one plain scale each."""
    return dataclasses.replace(
        scheme,
        format="float4_e2m1fn" if scheme._has_two_levels else scheme.format,
        symmetric=None,  # type: ignore[arg-type]
        scale_dtype=DTYPES["float32"],
        scale_rule="floor",
        offset=False,
        scale_scheme=None,
        divide_by_tensor_scale=False,
    )


def spelled(scheme: Scheme, ndim: int) -> str:
    """`scheme` as people write it for an array: by its preset, with axes counted from the left."""
    options = scheme._options
    axes = tuple(axis % ndim for axis in as_tuple(options.pop("axis", None)))
    if axes and not (scheme.block_size and axes == tuple(range(ndim - len(axes), ndim))):
        options = {"axis": _unwrap(axes), **options}
    # The fullest match is the one that people know.
    for name in sorted(PRESETS, key=lambda name: -len(PRESETS[name])):
        preset = _plain_scheme(name)
        implied = {**preset._options, "scale_dtype": preset.scale_dtype.name}
        del implied["axis"]
        own = {**options, "scale_dtype": scheme.scale_dtype.name}
        # Those of MX are named whatever their blocks are, and two whatever their scales are too.
        free = {"block_size"} if preset.scale_dtype == E8M0 else set()
        free = {"block_size", "scale_dtype"} if scheme.format == name else free
        agrees = all(own.get(key) == implied[key] for key in implied.keys() - free)
        if scheme.block_size and scheme.format == preset.format and agrees:
            return _as_call(name, {k: v for k, v in own.items() if implied.get(k) != v})
    return _as_call(scheme.format, options)


def _as_call(format: Any, options: dict[str, Any]) -> str:
    def shown(value: Any) -> str:
        return getattr(value, "__name__", repr(value))

    arguments = [repr(format), *(f"{name}={shown(value)}" for name, value in options.items())]
    return f"Scheme({', '.join(arguments)})"


def as_tuple(value: int | tuple[int, ...] | None) -> tuple[int, ...]:
    return () if value is None else value if isinstance(value, tuple) else (value,)


def _check_format(format: Any) -> str | FloatFormat | Codebook:
    if isinstance(format, FloatFormat | Codebook):
        return FORMAT_NAMES.get(format, format)
    name = format if isinstance(format, str) and format in _NAMED_FORMATS else dtype_name(format)
    if name not in _NAMED_FORMATS:
        others = [name for name, known in CODE_FORMATS.items() if not isinstance(known, IntFormat)]
        error = ValueError if isinstance(format, str) or name else TypeError
        raise error(
            f"The scheme's `format` is {name or format!r}, but the choices are int2 to int16, "
            f"uint2 to uint16, int32, {', '.join([*others, *PRESETS])}, a FloatFormat or a "
            f"Codebook."
        )
    return name


def _check_scale_rule(rule: Any) -> Any:
    return rule if callable(rule) else check_choice("scale_rule", rule, _SCALE_RULES, "a function")


def _check_scale_scheme(scheme: Any) -> Scheme | None:
    if scheme is None:
        return None
    scheme = as_scheme(scheme)
    refuse_trellis("scale_scheme", scheme)
    if not isinstance(scheme.block_size, int) or scheme.axis != -1 or scheme.batch_dims:
        raise ValueError(
            f"`scale_scheme` needs one `block_size`, and no `axis` or `batch_dims` of its own, but "
            f"is {scheme}."
        )
    if scheme.scale_scheme or scheme._has_two_levels:
        raise ValueError(f"Scales have at most two levels, but `scale_scheme` is {scheme}.")
    return scheme


def _check_groups(axis: Any, block_size: Any) -> tuple[Any, Any]:
    axes = _check_integers("axis", axis, minimum=None)
    blocks = _check_integers("block_size", block_size, minimum=1)
    if blocks and axis is None:
        axes = tuple(range(-len(blocks), 0))
    if block_size is not None and len(axes) != len(blocks):
        raise ValueError(
            f"`block_size` needs one size for each axis, but is {block_size!r} for `axis`={axis!r}."
        )
    if len(set(axes)) < len(axes):
        raise ValueError(f"`axis` is {axis!r}, which names an axis twice.")
    return _unwrap(axes), _unwrap(blocks)


def _check_integers(name: str, value: Any, *, minimum: int | None) -> tuple[int, ...]:
    values = () if value is None else value if isinstance(value, tuple | list) else (value,)
    return tuple(check_integer(name, item, minimum=minimum) for item in values)


def _unwrap(values: tuple[int, ...]) -> int | tuple[int, ...] | None:
    return values[0] if len(values) == 1 else values or None
