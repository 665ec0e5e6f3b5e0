"""llama-quantize's mixtures of types, as it gives them to a dense Llama-style model."""

import re

MIXTURES = "q3_k_s", "q3_k_m", "q3_k_l", "q4_k_s", "q4_k_m", "q5_k_s", "q5_k_m"
# That of the output layer, and so of an embedding that is tied to it.
HEAD_PRESET = "q6_k"

_LAYER = re.compile(r"\b(?:blk|layers)\.(\d+)\.")
_ROLES = {
    "value": re.compile(r"\.(attn_v|v_proj)\."),
    "output": re.compile(r"\.(attn_output|o_proj)\."),
    "down": re.compile(r"\.(ffn_down|down_proj)\."),
}


def layer_of(name: str) -> int:
    """-1 for a tensor outside the layers."""
    return int(found[1]) if (found := _LAYER.search(name)) else -1


def preset_in(mixture: str, name: str, depth: int) -> str:
    """Each mixture has a base type, and wider ones where errors cost most."""
    role = next((role for role, pattern in _ROLES.items() if pattern.search(name)), None)
    layer, eighth = layer_of(name), depth // 8
    is_favoured = not eighth <= layer < 7 * depth // 8 or (layer - eighth) % 3 == 2
    match mixture, role:
        case "q3_k_m", "value":
            return "q5_k" if layer < 2 else "q4_k"
        case "q3_k_m", "down":
            return "q5_k" if layer < depth // 16 else "q4_k"
        case "q3_k_m", "output":
            return "q4_k"
        case "q3_k_l", "value" | "output" | "down":
            return "q5_k"
        case "q4_k_s", "value" | "down" if layer < (4 if role == "value" else eighth):
            return "q5_k"
        case "q4_k_m" | "q5_k_m", "value" | "down" if is_favoured:
            return "q6_k"
    return mixture[:4]
