"""Runs one model over fixed tokens and keeps what `verify` compares."""

from dataclasses import dataclass

import torch
from torch import Tensor
from transformers import PreTrainedModel

from ..modeling.private import CACHE


@dataclass
class Trace:
    """Over the last positions of the prompt, then every decoded one."""

    logits: Tensor  # [positions, vocabulary]
    states: Tensor  # [layers + 1, positions, width]: the embeddings, then each layer's output
    router_logits: list[Tensor]  # for each layer with experts, [all positions, experts]
    backends: tuple[str, str]  # in prefill, in decode


@torch.no_grad()
def trace(
    model: PreTrainedModel,
    pieces: list[Tensor],
    kept: int,
    with_states: bool = True,
    with_routers: bool = False,
) -> Trace:
    """Feeds the pieces in turn on one cache, and keeps the last `kept` positions of each."""
    device = model.get_input_embeddings().weight.device
    routers = {"output_router_logits": with_routers} if hasattr(model.config, "moe_k") else {}
    cache, logits, states, router_logits, backends = None, [], [], [], []
    for piece in pieces:
        outputs = model(
            piece[None].to("cpu" if device.type == "meta" else device),
            use_cache=True,
            logits_to_keep=kept,
            output_hidden_states=with_states,
            **routers,
            **{CACHE: cache},
        )
        cache = outputs[CACHE]
        logits.append(outputs.logits[0].float().cpu())
        if with_states:
            states.append(torch.stack([state[0, -kept:].cpu() for state in outputs.hidden_states]))
        if with_routers:
            router_logits.append([layer.clone() for layer in outputs.router_logits or ()])
        kernels, attention, _ = getattr(
            model, "last_backend", ("torch", model.config._attn_implementation, None)
        )
        backends.append(kernels if kernels == attention else f"{kernels}, {attention}")
    return Trace(
        torch.cat(logits),
        torch.cat(states, 1) if states else torch.empty(0),
        [torch.cat(layer) for layer in zip(*router_logits)],
        (backends[0], backends[-1]),
    )
