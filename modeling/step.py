"""The facts of one pass through the modules, worked out once and handed to every layer."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from .attention_flash import flash_attention
from .attention_sdpa import sdpa_attention
from .context import Context
from .runs import Padding
from .spans import Spans


class Step:
    """A plain class on purpose: FSDP would round the float32 rotation inside a dataclass or a tuple."""

    rotation: Tensor  # [rows, tokens, cos/sin, size / 2]
    attentions: list[Tensor] | None = None
    router_logits: list[Tensor] | None = None

    def attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor | None]:
        """[rows, tokens, heads, size] in and out, with the attention weights if they were computed."""
        raise NotImplementedError


class PackedStep(Step):
    """Attention over real tokens only. With `padding`, the modules around it still see the padded batch."""

    def __init__(self, context: Context, attention: str, padding: Padding | None = None) -> None:
        self.context, self.attention, self.padding = context, attention, padding

    def attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor | None]:
        # Under autocast the norms return float32, while the values are already narrow.
        q, k, v = ((self.padding.pack(t) if self.padding else t[0]).to(v.dtype) for t in (q, k, v))
        window = module.window
        keys, values = self.context.extend(module.layer_idx, window, k, v)
        attend = packed_attention(self.attention, module)
        out = attend(q, keys.to(q.dtype), values.to(q.dtype), self.context.spans[window], module.dropout)
        return self.padding.unpack(out) if self.padding else out[None], None


def packed_attention(name: str, module: Any = None) -> Callable[..., Tensor]:
    if name in ("flash", "sdpa"):
        return flash_attention if name == "flash" else sdpa_attention

    def through_transformers(q: Tensor, keys: Tensor, values: Tensor, spans: Spans, dropout: float) -> Tensor:
        """The other members of the FlashAttention family, such as version 3 and kernels from the Hub."""
        keys, values, spans = spans.gather(keys, values)
        tables = spans.on(q.device)
        out, _ = ALL_ATTENTION_FUNCTIONS[name](
            module, *(t.transpose(0, 1)[None] for t in (q, keys, values)), None,
            dropout=dropout, scaling=q.shape[-1] ** -0.5, sliding_window=spans.window,
            cu_seq_lens_q=tables.query_offsets, cu_seq_lens_k=tables.starts,
            max_length_q=max(spans.queries), max_length_k=max(spans.lengths),
        )  # fmt: skip
        return out.reshape(q.shape)

    return through_transformers


class MaskedStep(Step):
    """Attention under an explicit mask, laid out as in stock: for eager attention, callers' own 4D masks, registered
    attention functions, and tracing, which cannot follow a layout that depends on the data."""

    def __init__(self, masks: dict[int | None, Tensor], cache: Any, attention: str) -> None:
        self.masks, self.cache, self.attention = masks, cache, attention

    def attend(self, module: Any, q: Tensor, k: Tensor, v: Tensor) -> tuple[Tensor, Tensor | None]:
        q, k, v = (t.transpose(1, 2).to(v.dtype) for t in (q, k, v))
        if self.cache is not None:
            k, v = self.cache.update(k, v, module.layer_idx, {})
        mask, scale = self.masks[module.window][..., : k.shape[2]].to(q.device), q.shape[-1] ** -0.5
        if mask.dtype == torch.bool:
            mask = torch.zeros_like(mask, dtype=q.dtype).masked_fill(~mask, torch.finfo(q.dtype).min)
        if self.attention != "eager":
            attend = ALL_ATTENTION_FUNCTIONS[self.attention]
            return attend(module, q, k, v, mask.to(q.dtype), dropout=module.dropout, scaling=scale)[0], None
        k, v = (t.repeat_interleave(q.shape[1] // t.shape[1], 1) for t in (k, v))
        weights = (q @ k.mT * scale + mask).softmax(-1, torch.promote_types(q.dtype, torch.float32)).to(q.dtype)
        weights = torch.nn.functional.dropout(weights, module.dropout)
        if self.attentions is not None:
            self.attentions.append(weights)
        return (weights @ v).transpose(1, 2), weights


def causal_masks(
    real: Tensor, position_ids: Tensor | None, columns: Tensor, cache: Any, windows: list[int | None]
) -> tuple[Tensor, dict[int | None, Tensor]]:
    """The rules of `find_runs` in tensor ops: the positions of the new `columns`, and a mask for each window.

    `real` is [rows, columns or more] and marks the tokens that are not padding.
    """
    ranks = real.cumsum(1) - 1
    rank, is_real = ranks[:, columns], real[:, columns]
    positions = rank.clamp(min=0) if position_ids is None else position_ids.expand_as(rank)
    index = torch.arange(len(columns), device=rank.device)
    previous = torch.where(is_real, index, -1).cummax(1).values.roll(1, 1).masked_fill(index == 0, -1)
    restarts = is_real & (previous >= 0) & (positions <= positions.gather(1, previous.clamp(min=0)))
    starts = torch.where(restarts, rank, torch.where(is_real & (previous < 0), rank - positions.clamp(min=0), 0))
    start = starts.cummax(1).values.clamp(min=0)
    masks = {}
    for window in dict.fromkeys(windows):
        length, offset = (len(columns), 0)
        if cache is not None:
            length, offset = cache.get_mask_sizes(len(columns), windows.index(window))
        key_columns = torch.arange(length, device=rank.device) + offset
        inside = key_columns.clamp(max=real.shape[1] - 1)
        key_rank, key_is_real = ranks[:, None, inside], (real[:, inside] & (key_columns == inside))[:, None]
        oldest = start if window is None else torch.maximum(start, rank - window + 1)
        seen = key_is_real & (key_rank >= oldest[..., None]) & (key_rank <= rank[..., None])
        masks[window] = (seen | (~is_real[..., None] & (key_columns == columns[:, None])))[:, None]
    return positions, masks
