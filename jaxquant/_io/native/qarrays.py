"""A `QArray` in a file: its scheme, shape and order of axes, and up to four tensors."""

import dataclasses
from typing import Any

import jax
import numpy as np

from jaxquant._io.native.arrays import Node, TensorReader, TensorWriter
from jaxquant._ops.convert.hadamard import LONGEST_BLOCK
from jaxquant._ops.moves.codes import check_stored_codes
from jaxquant._types.checks import check_choice, check_flag, check_integer
from jaxquant._types.formats import (
    Codebook,
    FloatFormat,
    data_shape,
    integer_dtype,
    is_packed,
)
from jaxquant._types.groups import Shape, group_shape
from jaxquant._types.input_spec import InputSpec
from jaxquant._types.layout import layout_for, order_of
from jaxquant._types.names import FLOAT32
from jaxquant._types.qarray import (
    QArray,
    checked_shape,
    fits,
    untransformed,
    with_input,
    with_learned_table,
    with_sources,
)
from jaxquant._types.scheme import Scheme, as_scheme

# Spelled out, so that a new field of either class cannot change the layout unnoticed.
_PARTS = ("data", "scale", "zero_point", "tensor_scale")
_OPTIONS = ("axis", "block_size", "symmetric", "narrow_range", "scale_rule", "convention")
# Written only where they are set, so that other files stay as they were.
_FLAGS = ("offset", "dense", "divide_by_tensor_scale")
_FLOAT_FIELDS = ("exponent_bits", "mantissa_bits", "bias", "specials")


def write_qarray(name: str, q: QArray, tensors: TensorWriter) -> Node:
    stored = dataclasses.replace(untransformed(q), _layout=q._layout._replace(order=()))
    # Refusing now is kinder than writing a file that `load` would refuse.
    _check_parts(stored)
    optional = {
        "sources": _write_part(f"{name}.sources", q.sources, tensors),
        "activations": _write_activations(name, q._input, tensors),
        "sides": q._layout.sides,
        "learned": q._learned,
    }
    return {
        "scheme": describe_scheme(dataclasses.replace(stored.scheme, scale_scheme=None)),
        "shape": list(stored.shape),
        "transpose": list(q._permutation),
        "dtype": q.dtype.name,
        "packed": q._layout.packs_last_axis,
        **{part: _write_part(f"{name}.{part}", getattr(q, part), tensors) for part in _PARTS},
        **{field: value for field, value in optional.items() if value},
    }


def _write_part(name: str, part: Any, tensors: TensorWriter) -> Node | None:
    if isinstance(part, QArray):
        return {"type": "qarray", **write_qarray(name, part, tensors)}
    return None if part is None else tensors.add(name, part)


def _read_part(node: Node | None, tensors: TensorReader, may_be_quantized: bool) -> Any:
    if node is not None and may_be_quantized and node.get("type") == "qarray":
        q = read_qarray(node, tensors, is_parameter=True)
        if type(q) is not QArray or q._layout.order:
            raise ValueError("Quantized scales must be a plain QArray that is not transposed.")
        return q
    return None if node is None else tensors.read(node)


def read_qarray(node: Node, tensors: TensorReader, *, is_parameter: bool = False) -> QArray:
    scheme = scheme_from(node["scheme"])
    format = scheme._code_format
    shape = tuple(check_integer("shape", length, minimum=0) for length in node["shape"])
    name = check_choice("dtype", node["dtype"], ("float32", "float16", "bfloat16", "float64"))
    # Values are float32 before they are widened, so this loses nothing.
    dtype = np.dtype(jax.dtypes.canonicalize_dtype(name))
    packed = check_flag("packed", node["packed"])
    # Narrow codes lie one to a byte only in 0-d arrays and in stacks of them.
    layout = layout_for(scheme, () if is_packed(format) and not packed else shape, dtype)
    if packed != layout.packs_last_axis:
        raise ValueError(f"Codes of {scheme} in the shape {shape} cannot be packed.")

    parts: Any = {
        part: _read_part(node[part], tensors, part in ("scale", "zero_point") and not is_parameter)
        for part in _PARTS
    }
    if parts["data"] is None or parts["scale"] is None:
        raise ValueError("A QArray lacks its `data` or its `scale`.")
    expected = data_shape(format, shape) if packed else shape
    if parts["data"].shape != expected:
        raise ValueError(
            f"The `data` of a QArray has shape {parts['data'].shape}, but {shape} codes of "
            f"{scheme} are stored in the shape {expected}."
        )
    stored = QArray(**parts, _layout=layout)
    _check_parts(stored)
    layout = layout._replace(order=_order_from(node["transpose"], len(shape)))
    if "sides" in node:
        outputs, inputs = (tuple(check_integer("sides", n) for n in side) for side in node["sides"])
        layout = layout._replace(sides=(outputs, inputs))
    for part in _PARTS:
        if isinstance(parts[part], np.ndarray):
            parts[part] = tensors.shared_on_device(node[part], parts[part])
    q = QArray(**parts, _layout=layout)
    if check_flag("learned", node.get("learned", False)):
        if not isinstance(format, Codebook):
            raise ValueError(f"Only a codebook can be `learned`, but the scheme is {scheme}.")
        return with_learned_table(q)
    if "sources" in node:
        return _read_sources(q, node["sources"], tensors)
    activations = node.get("activations")
    return q if activations is None else _read_activations(q, activations, tensors)


def _read_sources(q: QArray, node: Node, tensors: TensorReader) -> QArray:
    sources, shape = tensors.read(node), checked_shape(q)
    is_shaped = shape and sources.shape[-1:] == shape[-1:] and fits(sources.shape, shape)
    if not is_shaped or sources.dtype != np.int32 or (np.sort(sources) != range(shape[-1])).any():
        raise ValueError("The `sources` of a QArray must be an int32 permutation of its columns.")
    return with_sources(q, jax.device_put(sources))


def _write_activations(name: str, spec: InputSpec, tensors: TensorWriter) -> Node | None:
    if (setting := spec.activations) is None and not spec.rotated:
        return None
    node: Node = {"scheme": setting}
    if isinstance(setting, Scheme):
        node = {"scheme": describe_scheme(setting), "batch_dims": setting.batch_dims}
    elif not isinstance(setting, str | None):
        node = {"scheme": describe_scheme(Scheme(setting)), "batch_dims": 0, "bare": True}
    node |= {key: _write_part(f"{name}.{key}", x, tensors) for key, x in spec.leaves().items()}
    if spec.rotated:
        node["rotation"] = {"block": spec.rotation_block, "smoothing": node.pop("smoothing")}
    return node


def _read_activations(q: QArray, node: Node, tensors: TensorReader) -> QArray:
    def floats(part: Node, full: Shape, message: str) -> Any:
        array = tensors.read(part)
        if array.dtype != FLOAT32 or not fits(array.shape, full):
            raise ValueError(message)
        return tensors.shared_on_device(part, array)

    setting, shape = node["scheme"], checked_shape(q)
    if isinstance(setting, str):
        as_scheme(setting)
    elif setting is not None:
        setting = scheme_from(setting, node["batch_dims"])
        setting = setting.format if check_flag("bare", node.get("bare", False)) else setting
    q = with_input(q, activations=setting)
    if setting is not None and (ends := (node["input_low"], node["input_high"])) != (None, None):
        message = "The range of a QArray's inputs must be float32, shaped like a scale."
        if not isinstance(setting, Scheme):
            raise ValueError(message)
        groups = group_shape(shape, q._layout.extents(q.ndim))
        low, high = (floats(end, groups, message) for end in ends)
        q = with_input(q, low=low, high=high)
    if "rotation" not in node:
        return q
    message = "The `smoothing` of a QArray must be float32, and fit its codes."
    smoothing = floats(node["rotation"]["smoothing"], shape, message)
    block = check_integer("block", node["rotation"]["block"], minimum=1)
    if not shape or LONGEST_BLOCK % block or shape[-1] % block:
        raise ValueError(
            f"The `block` of a rotation must divide the last axis of {shape}, and {LONGEST_BLOCK}."
        )
    return with_input(q, smoothing=smoothing, rotation_block=block)


def describe_scheme(scheme: Scheme) -> Node:
    if callable(scheme.scale_rule):
        raise TypeError(f"A file cannot hold the `scale_rule` of {scheme}. A pickle can name it.")
    format: Any = scheme.format
    if isinstance(format, FloatFormat):
        format = {field: getattr(format, field) for field in _FLOAT_FIELDS}
    elif isinstance(format, Codebook):
        format = {"values": format.values}
    options = {option: getattr(scheme, option) for option in _OPTIONS}
    options |= {flag: True for flag in _FLAGS if getattr(scheme, flag)}
    if scheme.scale_scheme:
        options["scale_scheme"] = describe_scheme(scheme.scale_scheme)
    return {"format": format, "scale_dtype": scheme.scale_dtype.name, **options}


def scheme_from(node: Node, batch_dims: int = 0) -> Scheme:
    format = node["format"]
    if isinstance(format, dict) and "values" in format:
        format = Codebook(format["values"])
    elif isinstance(format, dict):
        format = FloatFormat(**{field: format[field] for field in _FLOAT_FIELDS})
    options = {option: node[option] for option in ("scale_dtype", *_OPTIONS)}
    options |= {flag: node.get(flag, False) for flag in _FLAGS}
    if "scale_scheme" in node:
        options["scale_scheme"] = scheme_from(node["scale_scheme"])
    return Scheme(format, batch_dims=batch_dims, **options)


def _order_from(transpose: list[Any], ndim: int) -> tuple[int, ...]:
    permutation = [check_integer("transpose", axis) for axis in transpose]
    if sorted(permutation) != list(range(ndim)):
        raise ValueError(f"`transpose` is {transpose}, which is no permutation of {ndim} axes.")
    return order_of(permutation)


def _check_parts(q: QArray) -> None:
    checked_shape(q)
    scheme = q.scheme
    format = scheme._code_format
    zero_points = [integer_dtype(format), np.dtype("int32")] if scheme._takes_zero_point else []
    zero_points += [scheme.scale_dtype] if scheme.offset else []
    for part, choices in ("scale", [scheme.scale_dtype]), ("zero_point", zero_points):
        if (leaf := getattr(q, part)) is not None and leaf.dtype not in choices:
            raise ValueError(
                f"The `{part}` of a QArray holds {leaf.dtype}, but {scheme} takes "
                f"{' or '.join(map(str, choices)) or 'none'}."
            )
    check_stored_codes(q)
