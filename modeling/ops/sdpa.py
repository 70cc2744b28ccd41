"""Packed attention on `scaled_dot_product_attention`, for every device and dtype."""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from .spans import PagedSpans, Spans

# A mask covers this many queries at a time, so its memory is linear in the context.
QUERY_BLOCK = 512


class Weighing(NamedTuple):
    scale: float
    dropout: float


def sdpa_attention(
    q: Tensor, keys: Tensor, values: Tensor, spans: Spans, scale: float, dropout: float = 0.0
) -> Tensor:
    """[tokens, heads, size] queries over [slots, kv heads, size] keys and values."""
    if isinstance(spans, PagedSpans):
        keys, values, spans = spans.gather(keys, values)
    weighing = Weighing(scale, dropout)
    count = len(spans.queries)
    stride = spans.starts[1] - spans.starts[0] if count > 1 else 1
    evenly_spaced = stride > 0 and spans.starts == list(
        range(spans.starts[0], spans.starts[-1] + 1, stride)
    )
    if evenly_spaced and len(set(zip(spans.queries, spans.lengths))) == 1:
        k, v = (
            t[spans.starts[0] : spans.end].unfold(0, spans.lengths[0], stride).mT
            for t in (keys, values)
        )
        return _causal(q.unflatten(0, (count, -1)).transpose(1, 2), k, v, spans.window, weighing)
    if len(q) == count and q.device.type != "cpu":
        return _ragged_decode(q, keys, values, spans, weighing)
    outputs = []
    for queries, start, length in zip(q.split(spans.queries), spans.starts, spans.lengths):
        k, v = (t[start : start + length].transpose(0, 1)[None] for t in (keys, values))
        outputs.append(_causal(queries.transpose(0, 1)[None], k, v, spans.window, weighing))
    return torch.cat(outputs)


def _causal(q: Tensor, k: Tensor, v: Tensor, window: int | None, weighing: Weighing) -> Tensor:
    """[spans, heads, tokens, size] in, the queries being the last of the keys; [spans * tokens,
    heads, size] out."""
    queries, length = q.shape[2], k.shape[2]
    reach = min(window or length, length)
    if queries == length == reach:
        return _sdpa(q, k, v, None, weighing, causal=True).transpose(1, 2).flatten(0, 1)
    if queries == 1:
        return _single(q[:, :, 0], k[:, :, -reach:], v[:, :, -reach:], None, weighing)
    blocks = []
    for block, first in zip(q.split(QUERY_BLOCK, 2), range(length - queries, length, QUERY_BLOCK)):
        low, high = max(first - reach + 1, 0), first + block.shape[2]
        mask = torch.ones(block.shape[2], high - low, dtype=torch.bool, device=q.device)
        mask = mask.tril_(first - low).triu_(first - low - reach + 1)
        blocks.append(_sdpa(block, k[:, :, low:high], v[:, :, low:high], mask, weighing))
    return torch.cat(blocks, 2).transpose(1, 2).flatten(0, 1)


def _ragged_decode(
    q: Tensor, keys: Tensor, values: Tensor, spans: Spans, weighing: Weighing
) -> Tensor:
    """One padded call: on an accelerator a launch for each row costs more than the gather."""
    tables = spans.on(q.device)
    back = torch.arange(min(max(spans.lengths), spans.window or spans.end), device=q.device)
    slots = torch.maximum(tables.slots[:, None] - back, tables.starts[:-1, None])
    mask = (back < tables.lengths[:, None])[:, None, None]
    return _single(q, keys[slots].transpose(1, 2), values[slots].transpose(1, 2), mask, weighing)


def _single(q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, weighing: Weighing) -> Tensor:
    """One token a span.

    The heads that share keys stand in for tokens, so the keys are read once.
    """
    return _sdpa(q.unflatten(1, (k.shape[1], -1)), k, v, mask, weighing).flatten(1, 2)


def _sdpa(
    q: Tensor, k: Tensor, v: Tensor, mask: Tensor | None, weighing: Weighing, causal: bool = False
) -> Tensor:
    if q.device.type != "cpu" and q.shape[1] != k.shape[1]:
        # There, grouped heads can select the kernel that materialises every score.
        k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
    is_grouped = q.shape[1] != k.shape[1]
    return F.scaled_dot_product_attention(
        q, k, v, mask, weighing.dropout, causal, scale=weighing.scale, enable_gqa=is_grouped
    )
