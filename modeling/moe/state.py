"""Hooks that let `load_state_dict` take the MoE's tensors under either name.

`Trainer` resumes this way.
"""

import torch
from torch import Tensor, nn

from .experts import ExpertList, StackedExperts
from .layout import HELD_BIAS, HELD_MTP_NAMES, PUBLISHED_BIAS, STACKS, stacked, unstacked
from .sparse_mlp import SparseMLP

State = dict[str, Tensor]


def rename_experts(
    mlp: SparseMLP,
    state: State,
    prefix: str,
    metadata: object,
    strict: bool,
    missing: list[str],
    unexpected: list[str],
    errors: list[str],
) -> None:
    if prefix + PUBLISHED_BIAS in state and prefix + HELD_BIAS not in state:
        state[prefix + HELD_BIAS] = state.pop(prefix + PUBLISHED_BIAS)
    for kind in STACKS:
        name = f"{prefix}experts.{kind}"
        if isinstance(mlp.experts, ExpertList) and name in state and state[name].ndim == 3:
            state.update(unstacked(name, state.pop(name)))
        elif isinstance(mlp.experts, StackedExperts) and name not in state:
            _gather(name, getattr(mlp.experts, kind).detach(), state, missing, errors)


def _gather(name: str, stack: Tensor, state: State, missing: list[str], errors: list[str]) -> None:
    """Replace published matrices by their stack.

    Those not given keep their values: one shard may hold only some.
    """
    if not any(
        key.startswith(name.rpartition(".")[0]) and key.endswith(".weight") for key in state
    ):
        return
    matrices = dict(unstacked(name, stack))
    given = {key: state.pop(key) for key in matrices if key in state}
    missing += [key for key in matrices if key not in given]
    for key, tensor in list(given.items()):
        if tensor.shape != (shape := matrices[key].shape):
            errors.append(
                f"size mismatch for {key}: {tuple(tensor.shape)} given, {tuple(shape)} in the model"
            )
            del given[key]
    if not given:
        state[name] = stack
        return
    like = next(iter(given.values()))
    for key, kept in matrices.items():
        if key not in given:
            given[key] = torch.zeros_like(like) if kept.is_meta else kept.to(like.device)
    state[name] = stacked([given[key] for key in matrices], len(stack))


def rename_multi_token_head(decoder: nn.Module, state: State, prefix: str, *_: object) -> None:
    """The head only drafts tokens, and stock's models have none.

    So a dict without any of it is complete.
    """
    head = decoder.mtp
    if not isinstance(head, nn.Module):
        return
    for published, held in HELD_MTP_NAMES.items():
        if prefix + published in state:
            state[prefix + held] = state.pop(prefix + published)
    if any(prefix + held in state for held in HELD_MTP_NAMES.values()):
        return
    if next(head.parameters()).is_meta and f"{prefix}norm.weight" in state:
        decoder.register_module("mtp", None)  # the rest is about to get weights, and it never would
    else:
        state.update(head.state_dict(prefix=f"{prefix}mtp.", keep_vars=True))
