"""Refuses inputs that cannot work, naming the cause, before they reach a kernel."""

import torch
from torch import Tensor

from ...configuration.configuration_common import CheckedConfig


def check_token_ids(input_ids: Tensor, vocabulary: int) -> None:
    if input_ids.ndim != 2 or input_ids.is_floating_point():
        raise ValueError(
            "input_ids must be integers of shape [batch, tokens], "
            f"not {input_ids.dtype} {tuple(input_ids.shape)}"
        )
    if input_ids.numel() == 0:
        raise ValueError("the prompt is empty: it needs at least one token")
    low, high = torch.stack(input_ids.aminmax()).tolist()
    if low < 0 or high >= vocabulary:
        outside = low if low < 0 else high
        raise ValueError(f"token id {outside} is outside the vocabulary of {vocabulary} tokens")


def check_context(length: int, config: CheckedConfig) -> None:
    if length > config.context_limit:
        raise ValueError(
            f"a prompt of {length} tokens is past the context limit of {config.context_limit} "
            "(max_position_embeddings, with any RoPE scaling)"
        )


def check_positions(position_ids: Tensor | None, rows: int, width: int) -> None:
    if position_ids is None:
        return
    shape = position_ids.shape
    if not (shape[-1:] == (width,) and (shape[:-1] in ((), (1,)) or shape[:-1] == (rows,))):
        raise ValueError(
            f"position_ids has shape {tuple(shape)}, but the input is {rows} by {width}"
        )


def real_columns(
    mask: Tensor | None, rows: int, cached: int, width: int, may_be_longer: bool = False
) -> Tensor:
    """The padding mask over the cached and the new columns, as booleans on the CPU."""
    total = cached + width
    if mask is None:
        return torch.ones(rows, total, dtype=torch.bool, device="cpu")
    fits = mask.ndim == 2 and len(mask) == rows
    if not (fits and (mask.shape[1] >= total if may_be_longer else mask.shape[1] == total)):
        raise ValueError(
            f"attention_mask has shape {tuple(mask.shape)}, but it must be ({rows}, {total}): "
            f"{cached} cached tokens and {width} new ones in each row"
        )
    return mask[:, :total].cpu().bool()


def check_overflow(is_finite: Tensor | bool) -> None:
    if not is_finite:
        raise FloatingPointError(
            "float16 overflow: the activations of this model exceed 65504. "
            "Load it in bfloat16 or float32"
        )


def can_overflow(x: Tensor) -> bool:
    """While training, a gradient scaler expects to see the infinities itself."""
    return x.dtype == torch.float16 and not x.requires_grad and not torch.compiler.is_compiling()
