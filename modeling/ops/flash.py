"""Packed attention on FlashAttention: the flash-attn package if it is installed, else PyTorch's own
copy."""

from functools import cache
from types import ModuleType

import torch
from torch import Tensor

from .spans import Spans


@cache
def flash_package() -> ModuleType | None:
    try:
        import flash_attn
    except ImportError:
        return None
    # flash-attn-4 shares the package name but not this interface.
    return flash_attn if hasattr(flash_attn, "flash_attn_with_kvcache") else None


def why_no_flash(device: torch.device, dtype: torch.dtype, head_size: int) -> str | None:
    if device.type != "cuda" or torch.version.hip:
        return "FlashAttention needs an NVIDIA GPU"
    if torch.cuda.get_device_capability(device) < (8, 0):
        return "FlashAttention needs an Ampere or newer GPU"
    if dtype not in (torch.float16, torch.bfloat16):
        return "FlashAttention needs float16 or bfloat16"
    if head_size % 8 or head_size > 256:
        return "FlashAttention needs a head size that is a multiple of 8, up to 256"
    if not torch.backends.cuda.flash_sdp_enabled():
        return "FlashAttention is turned off in torch.backends.cuda"
    if not (flash_package() or torch.backends.cuda.is_flash_attention_available()):
        return "this build of torch has no FlashAttention, and flash-attn is not installed"
    return None


def flash_attention(
    q: Tensor, keys: Tensor, values: Tensor, spans: Spans, scale: float, dropout: float = 0.0
) -> Tensor:
    """[tokens, heads, size] queries over [slots, kv heads, size] keys and values."""
    package = flash_package()
    tables, max_queries = spans.on(q.device), max(spans.queries)
    # A single query's span is already cut to its window, and only an unwindowed call splits the
    # keys over the GPU.
    bounds = (spans.window - 1, 0) if spans.window and max_queries > 1 else (-1, -1)
    if package is None and spans.has_few_queries:  # as when drafts are checked
        return torch.ops.aten._flash_attention_forward(
            q, keys, values, tables.single_offsets, tables.single_starts, 1, spans.capacity,
            dropout, False, False,
            scale=scale, window_size_left=-1, window_size_right=-1, seqused_k=tables.single_lengths,
        )[0]  # fmt: skip
    if package is None:
        return torch.ops.aten._flash_attention_forward(
            q, keys, values, tables.query_offsets, tables.starts, max_queries,
            spans.capacity or max(spans.lengths),  # the capacity stays true while a graph replays
            dropout, max_queries > 1, False,
            scale=scale, window_size_left=bounds[0], window_size_right=bounds[1],
            seqused_k=tables.lengths if spans.capacity else None,
        )[0]  # fmt: skip
    if spans.capacity and min(spans.queries) == max_queries and not dropout:
        return package.flash_attn_with_kvcache(
            q.unflatten(0, (-1, max_queries)),
            keys.unflatten(0, (-1, spans.capacity)), values.unflatten(0, (-1, spans.capacity)),
            cache_seqlens=tables.row_ends, cache_batch_idx=tables.rows,
            cache_leftpad=tables.row_starts,
            softmax_scale=scale, causal=True, window_size=bounds,
        ).flatten(0, 1)  # fmt: skip
    keys, values, spans = spans.gather(keys, values)
    return package.flash_attn_varlen_func(
        q, keys, values, tables.query_offsets,
        spans.on(q.device).starts, max_queries, max(spans.lengths),
        dropout_p=dropout, softmax_scale=scale, causal=True, window_size=bounds,
    )  # fmt: skip
