"""The MoE's tensors have one name in published files and another in memory.

This file maps between them.
"""

import re
from collections.abc import Collection, Iterator, Sequence
from itertools import groupby

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..checkpoint.layout import Layout, Shapes

# A stack is [experts, rows, columns]. An expert's rows are those of these matrices, one after the
# other.
STACKS = {"gate_up_proj": ("gate_proj", "up_proj"), "down_proj": ("down_proj",)}
ONE_EXPERT = re.compile(r"\.mlp\.experts\.(\d+)\.")
PUBLISHED_BIAS = "moe_statics.e_score_correction_bias"
HELD_BIAS = f"gate.{PUBLISHED_BIAS}"
FLOAT32_SUFFIXES = ("mlp.gate.weight", "e_score_correction_bias")
# The multi-token head's published names, and the parameters that hold them.
MTP_NAMES = {
    "mtp_emb_norm.0.weight": "embedding_norm_weight",
    "mtp_hidden_norm.0.weight": "hidden_norm_weight",
    "mtp_linear_proj.0.weight": "merge_weight",
    **{f"mtp_block.0.self_attn.{name}_proj.weight": f"{name}_weight" for name in "qkvo"},
    "mtp_block.0.post_attention_layernorm.weight": "mlp_norm_weight",
    "mtp_block.0.input_layernorm.weight": "attention_norm_weight",
    **{f"mtp_block.0.mlp.{name}_proj.weight": f"{name}_weight" for name in ("gate", "up", "down")},
}
HELD_MTP_NAMES = {published: f"mtp.{parameter}" for published, parameter in MTP_NAMES.items()}


def is_stack(name: str) -> bool:
    return name.endswith(tuple(f"experts.{stack}" for stack in STACKS))


def modules_in(stack: str, experts: int) -> list[str]:
    """The published modules whose weights make up this stack, in the order of its rows."""
    owner, _, kind = stack.rpartition(".")
    return [f"{owner}.{expert}.{matrix}" for expert in range(experts) for matrix in STACKS[kind]]


def unstacked(name: str, tensor: Tensor) -> Iterator[tuple[str, Tensor]]:
    """A stack as views under the published names; any other tensor as it is."""
    if not is_stack(name):
        yield name, tensor
        return
    modules = modules_in(name, len(tensor))
    for module, matrix in zip(modules, tensor.flatten(0, 1).chunk(len(modules))):
        yield f"{module}.weight", matrix


def stacked(matrices: Sequence[Tensor], experts: int) -> Tensor:
    """The reverse, for matrices in the order of `modules_in`."""
    return torch.cat(list(matrices)).unflatten(0, (experts, -1))


class MoeLayout(Layout):
    """`save_original_format=False` and some trainers store the names used in memory."""

    def __init__(self, language_model: PreTrainedModel) -> None:
        super().__init__(language_model)
        self.promises_head = bool(getattr(language_model.config, "num_nextn_predict_layers", None))
        head = language_model.get_submodule("model").new_multi_token_head()
        self.head: Shapes = {
            name: tuple(head.get_parameter(held).shape) for name, held in MTP_NAMES.items()
        }

    def backbone(self, stored: Collection[str] = ()) -> Shapes:
        shapes: Shapes = {}
        for name, shape in super().backbone().items():
            if name in stored:
                shapes[name] = shape
                continue
            for published, tensor in unstacked(name, torch.empty(shape, device="meta")):
                shapes[published.replace(HELD_BIAS, PUBLISHED_BIAS)] = tuple(tensor.shape)
        return {name: shapes[name] for name in _expert_by_expert(shapes)}

    def optional(self, stored: Collection[str] | None = None) -> Shapes:
        """The multi-token head."""
        shapes = self.head
        if stored is None:
            return shapes if self.promises_head else {}
        if any(name.startswith("mtp.") for name in stored):
            return {HELD_MTP_NAMES[name]: shape for name, shape in shapes.items()}
        return shapes if any(name.startswith("mtp_") for name in stored) else {}


def _expert_by_expert(names: Collection[str]) -> Iterator[str]:
    """Keeps each expert's matrices together, as they are read together."""

    def expert_of(name: str) -> int:
        return int(match[1]) if (match := ONE_EXPERT.search(name)) else -1

    for _, run in groupby(names, lambda name: expert_of(name) >= 0):
        yield from sorted(run, key=expert_of)
