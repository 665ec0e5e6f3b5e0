"""Compiles for an H100 on a machine that has no GPU, and says what XLA made. Nothing runs."""

import re
from functools import cache
from typing import NamedTuple

import jax
from jax.experimental import topologies

_DESCRIPTION = """
gpu_device_info {
  threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
  shared_memory_per_block: 49152 shared_memory_per_block_optin: 232448
  shared_memory_per_core: 233472
  core_count: 132 fpus_per_core: 128 clock_rate_ghz: 1.98
  block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
  memory_bandwidth: 3352320000000 l2_cache_size: 52428800 device_memory_size: 84978434048
  registers_per_core_limit: 65536 registers_per_block_limit: 65536
  cuda_compute_capability { major: 9 }
}
platform_name: "CUDA"
dnn_version_info { major: 9 minor: 12 }
device_description_str: "NVIDIA H100 80GB HBM3"
"""


class Program(NamedTuple):
    temporary_bytes: int
    launches: int
    operand_types: set[str]  # Of its dots, such as "bf16".


@cache
def devices(count=1):
    jax.devices()  # Registers the plugin.
    options = {"target_config": _DESCRIPTION, "topology": f"1x1x{count}"}
    return topologies.get_topology_desc(platform="cuda", **options).devices


def compiled(function, *shapes):
    there = jax.sharding.SingleDeviceSharding(devices()[0])
    shapes = jax.tree.map(lambda x: jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=there), shapes)
    program = jax.jit(function).lower(*shapes).compile()
    text = program.as_text()
    types = dict(re.findall(r"(%\S+) = (\w+)\[", text))
    pairs = re.findall(r" dot\((%[^,]+), (%[^,)]+)", text)
    pairs += re.findall(r" custom-call\((%[^,]+), (%[^,)]+).*__cublas", text)
    return Program(
        program.memory_analysis().temp_size_in_bytes,
        len(re.findall(r" (?:fusion|custom-call)\(", text[text.index("ENTRY") :])),
        {types[name] for pair in pairs for name in pair},
    )
