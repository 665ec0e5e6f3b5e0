"""Small checkpoints made by each format's own package, with the values that it reads from them.

`python tests/io/safetensors_makers.py NAME...` records them in tests/data/checkpoints.
Each maker returns the config, the tensors, and the weights in the type that it computed them in.
"""

import importlib.util
import json
import sys
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file


def compressed_tensors():
    from compressed_tensors.compressors import BaseCompressor
    from compressed_tensors.quantization import QuantizationArgs, QuantizationScheme
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    def ints(bits, **more):
        return "pack-quantized", {"num_bits": bits, "type": "int", **more}

    def floats(format, bits, **more):
        return format, {"num_bits": bits, "type": "float", **more}

    tiles = {"strategy": "block", "block_structure": [4, 48]}
    mx = {"group_size": 32, "scale_dtype": torch.uint8}
    nv = {"strategy": "tensor_group", "group_size": 16, "scale_dtype": torch.float8_e4m3fn}
    cases = {
        **{f"int{bits}": ints(bits, group_size=32) for bits in range(2, 9)},
        **{f"uint{bits}": ints(bits, group_size=32, symmetric=False) for bits in range(2, 9)},
        **{f"ragged{bits}": ints(bits, strategy="channel") for bits in (3, 4, 6, 8)},
        "ragged_zeros": ints(4, strategy="channel", symmetric=False),
        "tensor_zero": ints(4, strategy="tensor", symmetric=False),
        "tile_zeros": ints(4, symmetric=False, **tiles),
        "bytes": ("int-quantized", {"strategy": "channel"}),
        "bytes_zeros": ("int-quantized", {"group_size": 32, "symmetric": False}),
        "naive_int4": ("naive-quantized", {"num_bits": 4, "strategy": "channel"}),
        "fp8_tensor": floats("float-quantized", 8, strategy="tensor"),
        "fp8_tiles": floats("float-quantized", 8, **tiles),
        "mxfp8": floats("mxfp8-quantized", 8, **mx),
        "mxfp4": floats("mxfp4-pack-quantized", 4, **mx),
        "nvfp4": floats("nvfp4-pack-quantized", 4, **nv),
    }
    groups, tensors, expected = {}, {}, {}
    for module, (format, arguments) in cases.items():
        weight = _weight(10, 37 if "ragged" in module else 64, torch.bfloat16)
        args = QuantizationArgs(**arguments)
        scheme = QuantizationScheme(targets=[module], weights=args, format=format)
        low, high = _ranges(weight, args)
        state = {"weight": weight}
        if module == "nvfp4":
            state["weight_global_scale"] = generate_gparam(low.min(), high.max())
        scale, zero = calculate_qparams(low, high, args, state.get("weight_global_scale"))
        state |= {"weight_scale": scale.to(weight.dtype), "weight_zero_point": zero}
        compressor = BaseCompressor.get_value_from_registry(format)
        state = compressor.compress(state, scheme)
        tensors |= {f"{module}.{name}": tensor for name, tensor in state.items()}
        expected[f"{module}.weight"] = compressor.decompress(state, scheme)["weight"]
        groups[module] = json.loads(scheme.model_dump_json(exclude_none=True))
    settings = {"quant_method": "compressed-tensors", "format": "mixed-precision"}
    config = {"dtype": "bfloat16", "quantization_config": {**settings, "config_groups": groups}}
    return config, tensors, expected


def _ranges(weight, args):
    rows, columns = weight.shape
    height, width = {
        "tensor": (rows, columns),
        "channel": (1, columns),
        "block": args.block_structure,
    }.get(args.strategy, (1, args.group_size))
    tiles = torch.nn.functional.pad(weight, (0, -columns % width, 0, -rows % height))
    tiles = tiles.unflatten(1, (-1, width)).unflatten(0, (-1, height))
    ends = tiles.amin((1, 3)), tiles.amax((1, 3))
    return [end.flatten() if args.strategy == "tensor" else end for end in ends]


def gptq():
    layers = _module_alone("auto_gptq", "nn_modules/qlinear/qlinear_cuda.py")
    cases = {f"bits{bits}": (bits, 32, False) for bits in (2, 3, 4, 8)}
    cases |= {f"ordered{bits}": (bits, 32, True) for bits in (2, 3, 4, 8)}
    cases |= {"row": (4, -1, False), "short": (4, 48, True)}
    cases |= {f"centred{bits}": (bits, 32, True) for bits in (2, 3, 8)}
    dynamic, tensors, expected = {}, {}, {}
    for module, (bits, size, is_ordered) in cases.items():
        layer = layers.QuantLinear(bits, size, 64, 32, bias=False)
        groups = layer.g_idx[torch.randperm(64)] if is_ordered else layer.g_idx
        scales = (torch.rand(32, len(layer.scales)) + 0.5).half()
        zeros = torch.randint(1, 1 << bits, scales.shape).float()
        if "centred" in module:
            zeros.fill_(1 << (bits - 1))
        linear = torch.nn.Linear(64, 32, bias=False, dtype=torch.float16)
        codes = torch.randint(1 << bits, (32, 64))
        linear.weight.data = ((codes - zeros[:, groups]) * scales[:, groups]).half()
        layer.pack(linear, scales, zeros, groups)
        tensors |= {f"{module}.{name}": tensor for name, tensor in layer.state_dict().items()}
        expected[f"{module}.weight"] = layer(torch.eye(64, dtype=torch.float16)).T
        dynamic[f"+:{module}$"] = {"bits": bits, "group_size": size, "desc_act": is_ordered}
    settings = {"quant_method": "gptq", "bits": 4, "group_size": 128, "dynamic": dynamic}
    return {"quantization_config": settings}, tensors, expected


def _module_alone(package, file):
    """The package as a whole no longer imports beside today's transformers."""
    import transformers.pytorch_utils  # noqa: F401

    path = Path(importlib.util.find_spec(package).origin).parent / file
    spec = importlib.util.spec_from_file_location(path.stem, path)
    spec.loader.exec_module(module := importlib.util.module_from_spec(spec))
    return module


def bitsandbytes():
    import bitsandbytes.functional as bnb

    nested = {"compress_statistics": True}
    cases = {
        "fp4": ((6, 128), {"quant_type": "fp4"}),
        "nested": ((66, 256), nested),
        "nested_odd": ((6, 192), nested),
        "spanning": ((7, 80), {}),
        "nested_spanning": ((7, 96), {**nested, "blocksize": 128}),
        "fsdp": ((6, 128), {"quant_storage": torch.bfloat16}),
        "experts": ((2, 3, 128), {}),
    }
    tensors, expected = {}, {}
    for module, (shape, options) in cases.items():
        name, weight = f"{module}.weight", _weight(*shape, torch.float32)
        tensors[name], state = bnb.quantize_4bit(weight, **{"quant_type": "nf4", **options})
        tensors |= {f"{name}.{key}": part for key, part in state.as_dict(packed=True).items()}
        expected[name] = bnb.dequantize_4bit(tensors[name], state)
    return {"quantization_config": {"quant_method": "bitsandbytes"}}, tensors, expected


def mlx():
    import mlx.core as mx
    import numpy as np

    cases = {f"bits{bits}": {"bits": bits, "group_size": 32} for bits in (1, 2, 3, 5, 6, 8)}
    cases |= {
        "experts": {"bits": 4, "group_size": 64},
        "mxfp8": {"bits": 8, "group_size": 32, "mode": "mxfp8"},
        "nvfp4": {"bits": 4, "group_size": 16, "mode": "nvfp4"},
    }
    default = {"bits": 4, "group_size": 32, "mode": "mxfp4"}
    tensors, expected = {}, {}
    for module, settings in {**cases, "mxfp4": default}.items():
        shape = (3, 4, 128) if module == "experts" else (6, 64)
        parts = mx.quantize(mx.array(_weight(*shape, torch.float32).numpy()), **settings)
        for name, part in zip(("weight", "scales", "biases"), parts, strict=False):
            tensors[f"{module}.{name}"] = torch.from_numpy(np.array(part))
        values = mx.dequantize(*parts, **settings, dtype=mx.float32)
        expected[f"{module}.weight"] = torch.from_numpy(np.array(values))
    return {"dtype": "float32", "quantization": default | cases}, tensors, expected


def modelopt():
    """A mixed model, through the package's own quantizer and export."""
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.export.quant_utils import from_quantized_weight
    from modelopt.torch.quantization.qtensor import NVFP4QTensor
    from transformers import LlamaConfig, LlamaForCausalLM

    sizes = {"hidden_size": 32, "intermediate_size": 48, "num_attention_heads": 2}
    config = LlamaConfig(vocab_size=8, num_hidden_layers=1, **sizes)
    config.architectures = ["LlamaForCausalLM"]
    fp4 = {"num_bits": (2, 1), "block_sizes": {-1: 16, "type": "dynamic", "scale_bits": (4, 3)}}
    rules = [
        {"quantizer_name": "*", "enable": False},
        {"quantizer_name": "*mlp*weight_quantizer", "cfg": fp4},
        {"quantizer_name": "*attn*weight_quantizer", "cfg": {"num_bits": (4, 3), "axis": None}},
    ]
    model = mtq.quantize(LlamaForCausalLM(config), {"quant_cfg": rules, "algorithm": "max"})
    with tempfile.TemporaryDirectory() as folder:
        export_hf_checkpoint(model, export_dir=folder)
        config = json.loads(Path(folder, "config.json").read_text())
        tensors = load_file(Path(folder, "model.safetensors"))
    tensors = {name: tensor for name, tensor in tensors.items() if "_proj" in name}
    expected = {}
    for name in (name for name in tensors if name.endswith(".weight")):
        codes, scale = tensors[name], tensors[f"{name}_scale"]
        if codes.dtype == torch.uint8:
            q = NVFP4QTensor((len(codes), 2 * codes.shape[1]), torch.float32, codes)
            scales = {"scale": scale, "double_scale": tensors[f"{name}_scale_2"]}
            expected[name] = q.dequantize(block_sizes={-1: 16}, **scales)
        else:
            expected[name] = from_quantized_weight(codes, scale, "fp8", torch.float32)
    return config, tensors, expected


def _weight(*shape_and_dtype):
    *shape, dtype = shape_and_dtype
    return (torch.randn(shape) * torch.rand(*shape[:-1], 1) + 0.1).to(dtype)


def record(maker, folder, seed=0):
    torch.manual_seed(seed)
    config, tensors, expected = maker()
    folder.mkdir(exist_ok=True)
    (folder / "config.json").write_text(json.dumps(config) + "\n")
    for name, content in ("model", tensors), ("expected", expected):
        content = {key: tensor.detach().contiguous().clone() for key, tensor in content.items()}
        save_file(content, folder / f"{name}.safetensors")


if __name__ == "__main__":
    for name in sys.argv[1:]:
        record(globals()[name], Path(__file__).parents[1] / "data/checkpoints" / f"{name}_layouts")
