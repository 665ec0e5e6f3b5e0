"""Cast, quantize and dequantize for JAX, with the same bits everywhere."""

from jaxquant import compat
from jaxquant._backends.choice import available_backends, use_backend
from jaxquant._backends.describe import describe_backends
from jaxquant._interpret.einsum import einsum
from jaxquant._interpret.quantized import quantized
from jaxquant._io.checkpoint import Checkpoint
from jaxquant._io.convert.convert import convert_checkpoint
from jaxquant._io.load import load_checkpoint
from jaxquant._io.native import exported as _exported  # noqa: F401
from jaxquant._io.native import pickled as _pickled  # noqa: F401
from jaxquant._io.native.container import load, save
from jaxquant._io.onnx.operators import to_matmul_nbits
from jaxquant._io.peft import load_adapters, save_adapters
from jaxquant._io.save import save_checkpoint
from jaxquant._ops import methods as _methods  # noqa: F401
from jaxquant._ops.attention.dot_product_attention import dot_product_attention
from jaxquant._ops.calibrate.calibrate import calibrate
from jaxquant._ops.calibrate.running_range import RunningRange
from jaxquant._ops.convert.cast import cast
from jaxquant._ops.convert.dequantize import dequantize
from jaxquant._ops.convert.fake_quantize import fake_quantize
from jaxquant._ops.convert.quantize import quantize
from jaxquant._ops.convert.quantize_gradient import quantize_gradient
from jaxquant._ops.convert.requantize import fixed_point_multiplier, requantize
from jaxquant._ops.moves.concatenate import concatenate
from jaxquant._ops.moves.partition_specs import partition_specs
from jaxquant._ops.products.convolution import conv_general_dilated
from jaxquant._ops.products.matmul import dot_general, matmul
from jaxquant._ops.products.ragged_dot import ragged_dot
from jaxquant._ptq.gptq import gptq
from jaxquant._ptq.masks import Masked
from jaxquant._ptq.moments import Statistics
from jaxquant._ptq.quantize_cache import quantize_cache
from jaxquant._ptq.quantize_model import quantize_model
from jaxquant._ptq.trees import dequantize_tree, quantize_tree
from jaxquant._report import summaries as _summaries  # noqa: F401
from jaxquant._report.compare import compare
from jaxquant._report.comparison import Comparison
from jaxquant._report.explain import Explanation, explain
from jaxquant._report.report import Report, analyze
from jaxquant._training.adapters import add_adapters, merge_adapters
from jaxquant._training.amax_history import AmaxHistory
from jaxquant._training.apply_updates import apply_updates
from jaxquant._training.compress_state import compress_state
from jaxquant._training.fake_quantized import fake_quantized
from jaxquant._training.learned.ranges import update_ranges
from jaxquant._training.learned.trees import (
    add_quantizers,
    fake_quantize_tree,
    merge_quantizers,
    rounding_penalty,
)
from jaxquant._training.psum import psum
from jaxquant._training.recipe import Recipe
from jaxquant._types.extend import publish as _publish
from jaxquant._types.formats import Codebook, FloatFormat
from jaxquant._types.params import QParams
from jaxquant._types.qarray import QArray
from jaxquant._types.scheme import Scheme

_publish(globals())

__version__ = "0.2.0"

__all__ = [
    "AmaxHistory",
    "Checkpoint",
    "Codebook",
    "Comparison",
    "Explanation",
    "FloatFormat",
    "Masked",
    "QArray",
    "QParams",
    "Recipe",
    "Report",
    "RunningRange",
    "Scheme",
    "Statistics",
    "add_adapters",
    "add_quantizers",
    "analyze",
    "apply_updates",
    "available_backends",
    "calibrate",
    "cast",
    "compare",
    "compat",
    "compress_state",
    "concatenate",
    "conv_general_dilated",
    "convert_checkpoint",
    "dequantize",
    "dequantize_tree",
    "describe_backends",
    "dot_general",
    "dot_product_attention",
    "einsum",
    "explain",
    "fake_quantize",
    "fake_quantize_tree",
    "fake_quantized",
    "fixed_point_multiplier",
    "gptq",
    "load",
    "load_adapters",
    "load_checkpoint",
    "matmul",
    "merge_adapters",
    "merge_quantizers",
    "partition_specs",
    "psum",
    "quantize",
    "quantize_cache",
    "quantize_gradient",
    "quantize_model",
    "quantize_tree",
    "quantized",
    "ragged_dot",
    "requantize",
    "rounding_penalty",
    "save",
    "save_adapters",
    "save_checkpoint",
    "to_matmul_nbits",
    "update_ranges",
    "use_backend",
]
