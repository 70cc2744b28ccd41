"""The rules for padding and packed documents. They are tensor ops, so that they can be traced."""

from typing import NamedTuple

import torch
from torch import Tensor


class Documents(NamedTuple):
    """A call's tokens, each field [rows, columns]. A rank counts the real tokens of a row."""

    is_real: Tensor
    positions: Tensor
    ranks: Tensor
    firsts: Tensor  # the rank at which the token's document starts


def latest(flags: Tensor) -> Tensor:
    """For each column, the last flagged one up to it; -1 if there is none."""
    counts = flags.long().cumsum(1)
    columns = torch.arange(flags.shape[1], device=flags.device).expand_as(counts)
    by_count = counts.new_full((flags.shape[0], flags.shape[1] + 1), -1)
    by_count = by_count.scatter(1, torch.where(flags, counts, 0), torch.where(flags, columns, -1))
    return by_count.gather(1, counts)


def find_documents(
    is_real: Tensor,
    held: Tensor,
    position_ids: Tensor | None,
    follows_documents: bool,
    marked_starts: Tensor | None = None,
) -> Documents:
    """`held` [rows, 1] real tokens are cached, of several documents if `follows_documents`."""
    ranks = held + is_real.long().cumsum(1) - 1
    positions = ranks.clamp(min=0) if position_ids is None else position_ids.expand_as(ranks)
    previous = torch.cat([torch.full_like(held, -1), latest(is_real)[:, :-1]], 1)
    before = positions.gather(1, previous.clamp(min=0))
    follows, opens = is_real & (previous >= 0), is_real & (previous < 0)

    # A repeated 0 follows a document of one token, unless other positions repeat too.
    repeats = follows & (positions == before)
    is_grouped = (repeats & (positions != 0)).any(1, keepdim=True)
    restarts = (follows & (positions < before)) | (repeats & ~is_grouped)
    if marked_starts is not None:
        restarts = restarts | (follows & marked_starts)

    # Caches keep no positions. Among packed documents, a token at position p has p before it.
    if follows_documents:
        seen = torch.minimum(positions.clamp(min=0).long(), held)
    else:
        seen = torch.where(positions == 0, 0, held)
    firsts = torch.where(opens, held - seen, ranks)
    firsts = firsts.gather(1, latest(opens | restarts).clamp(min=0))
    return Documents(is_real, positions, ranks, firsts)


def visible_keys(documents: Documents, key_ranks: Tensor, window: int | None) -> Tensor:
    """[rows, columns, keys], from each key's rank [rows, keys], which is -1 for padding."""
    oldest = documents.firsts.clamp(min=0)
    if window is not None:
        oldest = torch.maximum(oldest, documents.ranks - window + 1)
    key_ranks = key_ranks[:, None]
    return (key_ranks >= oldest[..., None]) & (key_ranks <= documents.ranks[..., None])


def fill_padding(x: Tensor, is_real: Tensor) -> Tensor:
    """Padding repeats the last real token before it, or is zero if there is none.

    So the last column predicts the next token, wherever the padding is.
    """
    sources = latest(is_real).to(x.device)[..., None]
    return x.gather(1, sources.clamp(min=0).expand_as(x)).masked_fill(sources < 0, 0)
