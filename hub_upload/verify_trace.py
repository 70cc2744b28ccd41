"""Runs one model over fixed tokens and keeps what `verify` compares."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from ..modeling.compat import CACHE

# Router scores this close, relative to their size, are within float32 rounding of each other.
TIE = 4 * torch.finfo(torch.float32).eps
SMALLEST_TIE = 1e-5  # the probabilities inherit the rounding of the layers before them


@dataclass
class Trace:
    """Over the last positions of the prompt, then every decoded one."""

    logits: Tensor  # [positions, vocabulary]
    states: Tensor | None  # [layers + 1, positions, width]: the embeddings, then each layer's output
    backends: tuple[str, str]  # in prefill, in decode


@torch.no_grad()
def trace(model: Any, pieces: list[Tensor], kept: int, with_states: bool = True) -> Trace:
    """Feeds the pieces one after another on one cache, and keeps the last `kept` positions of each."""
    device = model.get_input_embeddings().weight.device
    cache, logits, states, backends = None, [], [], []
    for piece in pieces:
        outputs = model(
            piece[None].to("cpu" if device.type == "meta" else device),
            use_cache=True,
            logits_to_keep=kept,
            output_hidden_states=with_states,
            **({"output_router_logits": False} if hasattr(model.config, "moe_k") else {}),
            **{CACHE: cache},
        )
        cache = outputs[CACHE]
        logits.append(outputs.logits[0].float().cpu())
        if with_states:
            states.append(torch.stack([state[0, -kept:].cpu() for state in outputs.hidden_states]))
        kernels, attention, _ = getattr(model, "last_backend", ("torch", model.config._attn_implementation, None))
        backends.append(kernels if kernels == attention else f"{kernels}, {attention}")
    return Trace(torch.cat(logits), torch.cat(states, 1) if states else None, (backends[0], backends[-1]))


class Ties:
    """Watches stock's routers. Where the last chosen expert ties with the first one left out, either choice is right,
    and stock can be made to take the other."""

    def __init__(self, model: Any) -> None:
        self.top_k = getattr(model.config, "moe_k", 0)
        self.found: set[tuple[int, int]] = set()  # (layer, position), as is `swapped`
        self.swapped: set[tuple[int, int]] = set()
        self.seen: dict[int, int] = {}
        for index, layer in enumerate(model.model.layers):
            if hasattr(layer.mlp, "gate") and self.top_k < model.config.moe_num_experts:
                layer.mlp.gate.moe_statics.register_forward_hook(lambda _, __, out, i=index: self._watch(i, out))

    def swap(self, layer: int, position: int) -> bool:
        """Whether there is a tie here that has not been tried yet. If so, the next pass resolves it the other way."""
        if (layer, position) not in self.found - self.swapped:
            return False
        self.swapped.add((layer, position))
        self.found.clear()
        self.seen.clear()
        return True

    def _watch(self, layer: int, scores: Tensor) -> Tensor:
        start = self.seen.get(layer, 0)
        self.seen[layer] = start + len(scores)
        last, following = scores.topk(self.top_k + 1).values[:, -2:].T
        tied = last - following <= (TIE * last.abs()).clamp(min=SMALLEST_TIE)
        scores = scores.clone()
        for row in tied.nonzero().flatten().tolist():
            self.found.add((layer, start + row))
            if (layer, start + row) in self.swapped:
                scores[row, scores[row].topk(self.top_k).indices[-1]] = -torch.inf
        return scores
