"""Refuses inputs that cannot work, naming the cause, before they reach a kernel."""

from typing import Any

import torch
from torch import Tensor


def check_token_ids(input_ids: Tensor, vocabulary: int) -> None:
    if input_ids.ndim != 2 or input_ids.is_floating_point():
        raise ValueError(
            f"input_ids must be integers of shape [batch, tokens], not {input_ids.dtype} {tuple(input_ids.shape)}"
        )
    if input_ids.numel() == 0:
        raise ValueError("the prompt is empty: it needs at least one token")
    low, high = torch.stack(input_ids.aminmax()).tolist()
    if low < 0 or high >= vocabulary:
        raise ValueError(f"token id {low if low < 0 else high} is outside the vocabulary of {vocabulary} tokens")


def check_context(length: int, config: Any) -> None:
    if length > (limit := config.max_position_embeddings):
        raise ValueError(f"a prompt of {length} tokens is past the context limit of {limit} (max_position_embeddings)")


def check_positions(position_ids: Tensor | None, rows: int, width: int) -> None:
    if position_ids is not None and position_ids.shape not in ((rows, width), (1, width), (width,)):
        raise ValueError(f"position_ids has shape {tuple(position_ids.shape)}, but the input is {rows} by {width}")


def host_mask(mask: Tensor | None, rows: int, cached: int, width: int, may_be_longer: bool) -> Tensor | None:
    """The padding mask as booleans on the CPU; None if there is no padding."""
    if mask is None:
        return None
    total = cached + width
    if mask.ndim != 2 or len(mask) != rows or mask.shape[1] < total or (mask.shape[1] > total and not may_be_longer):
        raise ValueError(
            f"attention_mask has shape {tuple(mask.shape)}, but it must be ({rows}, {total}): "
            f"{cached} cached tokens and {width} new ones in each row"
        )
    mask = mask[:, :total].cpu().bool()
    return None if mask.all() else mask


def check_overflow(is_finite: Tensor | bool) -> None:
    if not is_finite:
        raise FloatingPointError(
            "float16 overflow: the activations of this model exceed 65504. Load it in bfloat16 or float32"
        )


def can_overflow(x: Tensor) -> bool:
    """While training, a gradient scaler expects to see the infinities itself."""
    return x.dtype == torch.float16 and not x.requires_grad and not torch.compiler.is_compiling()
