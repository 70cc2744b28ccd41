"""A trained stand-in: SmolLM2, rewritten as an ERNIE 4.5 checkpoint with the same function.

It gives real text and real activation ranges where the official weights are out of reach. As an
MoE it cannot show a wrong choice of expert, because every routed expert computes the same thing.
"""

import json
import shutil
from collections.abc import Iterator
from pathlib import Path

import torch
from huggingface_hub import snapshot_download
from safetensors.torch import load_file
from torch import Tensor

from ..configuration.configuration_common import Json
from .build import new_folder
from .random_weights import draw
from .shards import write_shards

SOURCE = "HuggingFaceTB/SmolLM2-{}-Instruct"
TOKENIZER_FILES = (
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "generation_config.json",
)
COPIED_KEYS = (
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers", "num_attention_heads",
    "num_key_value_heads", "max_position_embeddings",
    "rms_norm_eps", "rope_theta", "tie_word_embeddings",
    "bos_token_id", "eos_token_id", "pad_token_id", "torch_dtype",
)  # fmt: skip
EXPERTS, CHOSEN, SHARED = 4, 2, 2


def write_stand_in(out: str | Path, size: str = "135M", is_dense: bool = False) -> Path:
    """`size` is 135M, 360M or 1.7B."""
    files = ["config.json", "model.safetensors", *TOKENIZER_FILES]
    source = Path(snapshot_download(SOURCE.format(size), allow_patterns=files))
    llama = json.loads((source / "config.json").read_bytes())
    dense = {
        "architectures": ["Ernie4_5ForCausalLM"],
        "model_type": "ernie4_5",
        "head_dim": llama["hidden_size"] // llama["num_attention_heads"],
    }
    moe = {
        "architectures": ["Ernie4_5_MoeForCausalLM"],
        "model_type": "ernie4_5_moe",
        "moe_num_experts": EXPERTS,
        "moe_k": CHOSEN,
        "moe_num_shared_experts": SHARED,
        "moe_intermediate_size": llama["intermediate_size"] // (SHARED + 1),
        "moe_layer_start_index": 1,
    }
    config = {key: llama[key] for key in COPIED_KEYS} | (dense if is_dense else moe)
    with new_folder(out) as folder:
        write_shards(_rewritten(load_file(source / "model.safetensors"), config), folder, 1 << 30)
        (folder / "config.json").write_text(json.dumps(config, indent=2), encoding="utf-8")
        for name in TOKENIZER_FILES:
            shutil.copyfile(source / name, folder / name)
    return Path(out)


def _rewritten(tensors: dict[str, Tensor], config: Json) -> Iterator[tuple[str, Tensor]]:
    width, inner = config["hidden_size"], config["intermediate_size"] // (SHARED + 1)
    head_size, generator = width // config["num_attention_heads"], torch.Generator().manual_seed(0)
    # Routing weights sum to one, so experts that hold the same neurons in different orders add up
    # to those neurons.
    neurons = {
        f"experts.{i}": SHARED * inner + torch.randperm(inner, generator=generator)
        for i in range(EXPERTS)
    }
    neurons["shared_experts"] = torch.arange(SHARED * inner)
    for name, tensor in tensors.items():
        layer, _, projection = name.partition(".mlp.")
        # RoPE's pair (j, j + size / 2) becomes (2j, 2j + 1).
        if name.endswith(("q_proj.weight", "k_proj.weight")):
            yield (
                name,
                tensor.view(-1, 2, head_size // 2, width).transpose(1, 2).reshape(tensor.shape),
            )
        elif not projection or layer.endswith(".0") or "moe_k" not in config:
            yield name, tensor
        else:
            is_down = projection.startswith("down")
            for expert, index in neurons.items():
                yield f"{layer}.mlp.{expert}.{projection}", tensor.index_select(int(is_down), index)
            if is_down:
                router = {
                    "gate.weight": (EXPERTS, width),
                    "moe_statics.e_score_correction_bias": (1, EXPERTS),
                }
                for part, shape in router.items():
                    yield f"{layer}.mlp.{part}", draw(f"mlp.{part}", shape, generator)
