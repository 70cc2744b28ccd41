"""What a layer's `forward` computes with. The steps here call every module, in plain torch."""

import copy
from collections.abc import Callable, Sequence
from enum import StrEnum
from typing import NamedTuple, Protocol, Self

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import Cache
from transformers.modeling_utils import ALL_ATTENTION_FUNCTIONS

from ..cache.context import Context
from ..cache.pieces import Padding
from ..cache.storage import Window
from ..ops.flash import flash_attention
from ..ops.plain import rotated
from ..ops.sdpa import sdpa_attention
from ..ops.spans import Spans
from ..ops.weights import Pairing
from .modules import takes_step

# For each output that the caller asked for, such as "hidden_states", a tensor for each layer.
Records = dict[str, dict[int, Tensor]]
Qkv = tuple[Tensor, Tensor, Tensor]


class AttentionKind(StrEnum):
    # On packed tokens:
    NUMBA = "numba"
    FLASH = "flash"
    SDPA = "sdpa"
    OTHER_FLASH = "other flash"  # through transformers: version 3, or a kernel from the Hub
    # Under a mask:
    EAGER = "eager"
    REGISTERED = "registered"  # any other function that transformers knows

    @property
    def is_packed(self) -> bool:
        return self not in (AttentionKind.EAGER, AttentionKind.REGISTERED)


class AttentionModule(Protocol):
    scaling: float

    @property
    def rope(self) -> Pairing | None: ...
    @property
    def qk_norms(self) -> tuple[nn.Module, nn.Module] | None: ...
    @property
    def dropout(self) -> float: ...
    @property
    def implementation(self) -> str: ...


class Residual:
    """The residual stream between layers that run wholly on kernels.

    It is float32, and its latest addend waits for the next norm, which adds it in passing.
    """

    def __init__(self, total: Tensor, rounded: Tensor | None = None) -> None:
        self.shape = total.shape[:-1]
        self.total = total.flatten(0, -2)  # [tokens, width], updated in place
        self.pending: Tensor | None = None
        self.rounded = rounded  # the sum in the model's dtype, while it is at hand

    def summed(self) -> Tensor:
        total = self.total if self.pending is None else self.total + self.pending
        return total.unflatten(0, self.shape)


Hidden = Tensor | Residual


class Step:
    """One pass through the layers. Activations are [rows, tokens, ...].

    A plain class on purpose: FSDP would round the float32 angles inside a dataclass or a tuple.
    """

    angles: Tensor  # [rows, tokens, cos/sin, size / 2]
    windows: Sequence[Window] = ()  # one for each layer that is to run
    index = 0  # the layer that is running

    def __init__(self, records: Records | None = None) -> None:
        self.records = records or {}

    def at(self, index: int) -> Self:
        """A step of the layer's own, because a checkpointed layer runs again later."""
        step = self.twin()
        step.index = index
        return step

    def twin(self) -> Self:
        return copy.copy(self)

    def record(self, name: str, tensor: Tensor | None) -> None:
        if name in self.records and tensor is not None:
            self.records[name][self.index] = tensor

    def run_layer(self, layer: nn.Module, x: Hidden) -> Hidden:
        return layer(self.read(x), step=self)

    def finish(self, norm: nn.Module, x: Hidden) -> Tensor:
        return self.norm(norm, x)

    def call(self, mlp: nn.Module, x: Tensor) -> Tensor:
        """A module that was wrapped or replaced gets its input alone, as in stock."""
        return mlp(x, step=self) if takes_step(mlp) else mlp(x)

    # The residual stream

    def read(self, x: Hidden) -> Tensor:
        assert isinstance(x, Tensor)
        return x

    def norm(self, norm: nn.Module, x: Hidden) -> Tensor:
        return norm(self.read(x))

    def add(self, x: Hidden, delta: Tensor) -> Hidden:
        return self.read(x) + delta

    def add_normed(self, x: Hidden, norm: nn.Module, delta: Tensor) -> Hidden:
        return self.add(x, self.norm(norm, delta))

    # Matrices

    def linear(self, linear: nn.Module, x: Tensor) -> Tensor:
        return linear(x)

    def linears(self, linears: Sequence[nn.Module], x: Tensor) -> Sequence[Tensor]:
        return [self.linear(linear, x) for linear in linears]

    def gated(self, activation: nn.Module, gate: nn.Module, up: nn.Module, x: Tensor) -> Tensor:
        return activation(self.linear(gate, x)) * self.linear(up, x)

    # Attention

    def rotate_and_store(self, module: AttentionModule, q: Tensor, k: Tensor, v: Tensor) -> Qkv:
        """Norm and rotate each head of Q and K, and cache K and V.

        Returns Q and the keys and values that it may see, laid out for `attend`.
        """
        if norms := module.qk_norms:
            # Heads come before tokens, as a hook written for stock expects.
            q, k = (norm(x.transpose(1, 2)).transpose(1, 2) for norm, x in zip(norms, (q, k)))
        if module.rope:
            angles = self.angles.to(q.device)
            q, k = rotated(q, angles, module.rope), rotated(k, angles, module.rope)
        # Under autocast the norms return float32, while the values are already narrow.
        return self.store(q.to(v.dtype), k.to(v.dtype), v)

    def store(self, q: Tensor, k: Tensor, v: Tensor) -> Qkv:
        raise NotImplementedError

    def attend(
        self, module: AttentionModule, q: Tensor, keys: Tensor, values: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        """[rows, tokens, heads, size], and the attention weights if they were computed."""
        raise NotImplementedError


class Stack(NamedTuple):
    """Layers and their final norm."""

    name: str
    layers: nn.ModuleList
    norm: nn.Module

    def run(self, hidden_states: Tensor, step: Step) -> Tensor:
        return self.finish(self.run_layers(hidden_states, step, range(len(step.windows))), step)

    def run_layers(self, x: Hidden, step: Step, indices: range) -> Hidden:
        for index in indices:
            if "hidden_states" in step.records:
                step.records["hidden_states"][index] = step.read(x)
            x = step.at(index).run_layer(self.layers[index], x)
        return x

    def finish(self, x: Hidden, step: Step) -> Tensor:
        if "hidden_states" in step.records:
            step.records["hidden_states"][len(step.windows)] = step.read(x)
        return step.finish(self.norm, x)

    @property
    def parts(self) -> dict[str, nn.Module]:
        layers = {f"{self.name}.layers.{i}": layer for i, layer in enumerate(self.layers)}
        return layers | {f"{self.name}.norm": self.norm}


class Pass(NamedTuple):
    """What a packed step is to compute."""

    context: Context
    keep: Tensor | None = None  # the tokens whose outputs are wanted; None for all
    padding: Padding | None = None  # given if the modules see the padded batch, not one long row
    records: Records | None = None


class PackedStep(Step):
    """Attention over real tokens only."""

    def __init__(self, angles: Tensor, kind: AttentionKind, work: Pass) -> None:
        super().__init__(work.records)
        self.angles, self.kind, self.windows = angles, kind, work.context.windows
        self.context, self.keep, self.padding = work.context, work.keep, work.padding

    def pack(self, x: Tensor) -> Tensor:
        return self.padding.pack(x) if self.padding else x[0]

    def unpack(self, x: Tensor) -> Tensor:
        return self.padding.unpack(x) if self.padding else x[None]

    def finish(self, norm: nn.Module, x: Hidden) -> Tensor:
        hidden = self.norm(norm, x)
        return hidden if self.keep is None else hidden[:, self.keep.to(hidden.device)]

    def store(self, q: Tensor, k: Tensor, v: Tensor) -> Qkv:
        keys, values = self.context.extend(self.index, self.pack(k), self.pack(v))
        return self.pack(q), keys.to(q.dtype), values.to(q.dtype)

    def attend(
        self, module: AttentionModule, q: Tensor, keys: Tensor, values: Tensor
    ) -> tuple[Tensor, None]:
        return self.unpack(self.attend_packed(module, q, keys, values)), None

    def attend_packed(
        self, module: AttentionModule, q: Tensor, keys: Tensor, values: Tensor
    ) -> Tensor:
        spans = self.context.spans_of(self.index)
        if self.kind == AttentionKind.OTHER_FLASH:
            return _flash_of_transformers(module, q, *spans.gather(keys, values))
        attend: Callable[..., Tensor] = (
            flash_attention if self.kind == AttentionKind.FLASH else sdpa_attention
        )
        if module.scaling <= 0:  # the fused kernels take the maximum before they scale
            return attend(q * module.scaling, keys, values, spans, 1.0, module.dropout)
        return attend(q, keys, values, spans, module.scaling, module.dropout)


def _flash_of_transformers(
    module: AttentionModule, q: Tensor, keys: Tensor, values: Tensor, spans: Spans
) -> Tensor:
    tables = spans.on(q.device)
    out, _ = ALL_ATTENTION_FUNCTIONS[module.implementation](
        module,
        *(x.transpose(0, 1)[None] for x in (q, keys, values)),
        None,
        dropout=module.dropout,
        scaling=module.scaling,
        sliding_window=spans.window,
        cu_seq_lens_q=tables.query_offsets,
        cu_seq_lens_k=tables.starts,
        max_length_q=max(spans.queries),
        max_length_k=max(spans.lengths),
    )
    return out.reshape(q.shape)


class MaskedStep(Step):
    """Attention under a mask, laid out as in stock.

    It serves eager attention, 4D masks, registered attention functions and tracing, which cannot
    follow a layout that depends on the data.
    """

    def __init__(
        self,
        angles: Tensor,
        kind: AttentionKind,
        windows: Sequence[Window],
        masks: dict[Window, Tensor],
        cache: Cache | None,
        records: Records,
    ) -> None:
        super().__init__(records)
        self.angles, self.kind, self.windows = angles, kind, windows
        self.masks, self.cache = masks, cache

    def twin(self) -> Self:
        """Spelt out, because torch 2.11 cannot compile a copy."""
        shared = self.angles, self.kind, self.windows, self.masks, self.cache, self.records
        return type(self)(*shared)

    def store(self, q: Tensor, k: Tensor, v: Tensor) -> Qkv:
        q, k, v = (x.transpose(1, 2) for x in (q, k, v))
        if self.cache is not None:
            k, v = self.cache.update(k, v, self.index, {})
        return q, k, v

    def attend(
        self, module: AttentionModule, q: Tensor, keys: Tensor, values: Tensor
    ) -> tuple[Tensor, Tensor | None]:
        mask = self.masks[self.windows[self.index]][..., : keys.shape[2]].to(q.device)
        if mask.dtype == torch.bool:
            mask = torch.zeros_like(mask, dtype=q.dtype).masked_fill(
                ~mask, torch.finfo(q.dtype).min
            )
        if self.kind != AttentionKind.EAGER:
            name = module.implementation if self.kind == AttentionKind.REGISTERED else "sdpa"
            options = {"dropout": module.dropout, "scaling": module.scaling}
            out, _ = ALL_ATTENTION_FUNCTIONS[name](
                module, q, keys, values, mask.to(q.dtype), **options
            )
            return out, None
        keys, values = (x.repeat_interleave(q.shape[1] // x.shape[1], 1) for x in (keys, values))
        scores = q @ keys.mT * module.scaling + mask
        weights = scores.softmax(-1, torch.promote_types(q.dtype, torch.float32)).to(q.dtype)
        weights = F.dropout(weights, module.dropout)
        return (weights @ values).transpose(1, 2), weights
