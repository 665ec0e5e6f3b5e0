"""Compares with peft itself, which the suite does not install. Run it as a script.

It writes tests/data/peft: adapters that peft saved, and the weights that it merges them to. It also
checks that peft reads `save_adapters`' version of each, and gives the same logits with it.
"""

import copy
import tempfile
from pathlib import Path

import numpy as np

import jaxquant as jq

FOLDER = Path(__file__).parents[1] / "data" / "peft"


def main():
    import peft
    import safetensors.numpy
    import torch
    import transformers

    torch.manual_seed(0)
    sizes = {"vocab_size": 12, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    models = {
        "llama": (
            transformers.LlamaForCausalLM(transformers.LlamaConfig(**sizes, intermediate_size=16)),
            {
                "target_modules": ["q_proj", "up_proj", "embed_tokens"],
                "rank_pattern": {"up_proj": 3},
                "alpha_pattern": {"q_proj": 5},
                "use_rslora": True,
            },
        ),
        "gpt2": (
            transformers.GPT2LMHeadModel(transformers.GPT2Config(**sizes, n_inner=16)),
            {"target_modules": ["c_proj"], "fan_in_fan_out": True},
        ),
    }
    tokens = torch.tensor([[1, 5, 7]])
    for name, (base, options) in models.items():
        config = peft.LoraConfig(r=2, lora_alpha=6, init_lora_weights=False, **options)
        tuned = peft.get_peft_model(copy.deepcopy(base), config).eval()
        tuned.save_pretrained(FOLDER / name)
        (FOLDER / name / "README.md").unlink()
        logits = tuned(tokens).logits
        before, after = base.state_dict(), tuned.merge_and_unload().state_dict()
        changed = [key for key in before if not torch.equal(before[key], after[key])]
        pairs = {key: np.stack([before[key], after[key]]) for key in changed}
        safetensors.numpy.save_file(pairs, FOLDER / name / "before_and_after.safetensors")

        params = jq.load_adapters(FOLDER / name, {key: pair[0] for key, pair in pairs.items()})
        with tempfile.TemporaryDirectory() as ours:
            jq.save_adapters(ours, params, fan_in_fan_out=name == "gpt2")
            again = peft.PeftModel.from_pretrained(base, ours).eval()
        torch.testing.assert_close(again(tokens).logits, logits)
        print(f"peft {peft.__version__} gives the same logits for {name}, from {changed}.")


if __name__ == "__main__":
    main()
