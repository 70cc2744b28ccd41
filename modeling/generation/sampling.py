"""Chooses tokens as stock does, from the same random draws.

On a CPU, stock's sort and its logarithms over the whole vocabulary take milliseconds.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from transformers import LogitsProcessor, TopKLogitsWarper, TopPLogitsWarper

from ..ops.plain import CAPTURE_LOCK

# Below so many scores, it does not pay to leave some out before sorting.
MANY = 4096
EPSILON = torch.finfo(torch.float32).eps
Cut = tuple[np.ndarray, int]  # the highest scores, ascending, and how many of them top-p removes


def _best(row: np.ndarray, count: int) -> np.ndarray:
    """The tokens with the `count` highest scores, and all that tie with the last."""

    def among_best(scores: np.ndarray, rivals: np.ndarray) -> np.ndarray:
        place = -min(count, len(rivals))
        return np.flatnonzero(~(scores < np.partition(rivals, place)[place]))

    width = 16 * count
    if len(row) < max(MANY, 2 * width):
        return among_best(row, row)
    # Any of the scores give a floor, and the peaks of columns give a high one.
    ids = among_best(row, row[: len(row) // width * width].reshape(-1, width).max(0))
    return ids[among_best(row[ids], row[ids])]


def _exact_cut(scores: np.ndarray, rule: TopPLogitsWarper) -> Cut:
    ascending = np.sort(scores)  # NumPy sorts values several times faster than torch
    shares = torch.from_numpy(ascending).softmax(-1).cumsum(-1).numpy()
    removed = int(shares.searchsorted(np.float32(1 - rule.top_p), "right"))
    return ascending, max(min(removed, len(scores) - rule.min_tokens_to_keep), 0)


def _clear_cut(scores: np.ndarray, rule: TopPLogitsWarper) -> Cut | None:
    """The same from the likely tokens alone, if they are few and no rounding could move the cut."""
    if len(scores) < MANY or rule.top_p == 1:
        return None
    weights = (torch.from_numpy(scores) - float(scores.max())).exp_().numpy()
    total = weights.sum(dtype=np.float64)
    limit = (1 - rule.top_p) * total
    likely = np.flatnonzero(weights > limit / (2 * len(scores)))  # the rest weigh half of it
    if len(likely) > len(scores) // 8:
        return None
    likely = likely[scores[likely].argsort()]
    sums = weights[likely].cumsum(dtype=np.float64)
    sums += total - weights[likely].sum(dtype=np.float64)
    doubt = limit * EPSILON * len(scores) / 8  # the most that stock's float32 sums can be off
    removed, most = sums.searchsorted([limit - doubt, limit + doubt])
    is_clear = removed == most and len(likely) - removed >= rule.min_tokens_to_keep
    return (scores[likely], int(removed)) if is_clear else None


class Cuts(NamedTuple):
    """Top-k and then top-p, if they are the last of the processors."""

    top_k: TopKLogitsWarper | None
    top_p: TopPLogitsWarper | None

    def survivors(self, row: np.ndarray) -> tuple[np.ndarray, float | None]:
        """The tokens that stay, with all that tie with the last; and its score, if stock would keep
        only some of those."""
        ids = None if self.top_k is None else _best(row, self.top_k.top_k)
        scores = row if ids is None else row[ids]
        if self.top_p is None:
            return np.arange(len(row)) if ids is None else ids, None
        ascending, removed = _clear_cut(scores, self.top_p) or _exact_cut(scores, self.top_p)
        lowest = ascending[removed]
        kept = np.flatnonzero(~(scores < lowest))
        tie = float(lowest) if removed and ascending[removed - 1] == lowest else None
        return kept if ids is None else ids[kept], tie

    def as_in_stock(self, row: Tensor) -> Tensor:
        """Only stock's own sort can tell which of the tied tokens it keeps."""
        for warper in self:
            row = row if warper is None else warper(None, row[None])[0]
        return row

    def applied(self, row: Tensor) -> Tensor:
        ids, tie = self.survivors(row.numpy())
        if tie is not None:
            return self.as_in_stock(row)
        kept = torch.full_like(row, -torch.inf)
        kept.numpy()[ids] = row.numpy()[ids]
        return kept

    def sample(self, row: Tensor, draws: Tensor) -> int:
        """Which of the tied tokens stay matters only if one of them wins the race."""
        if not any(self):
            return _race(row, draws)
        ids, tie = self.survivors(row.numpy())
        token = int(ids[_race(*(torch.from_numpy(x.numpy()[ids]) for x in (row, draws)))])
        return _race(self.as_in_stock(row), draws) if row[token].item() == tie else token


def _race(scores: Tensor, draws: Tensor) -> int:
    """What `multinomial` makes of these uniform draws."""
    probabilities = scores.softmax(-1)
    if np.isnan(probabilities.numpy()[0]):
        raise RuntimeError("cannot sample: the scores hold NaN, or every token is ruled out")
    return int(probabilities.div_(draws.neg().log1p_().float().neg_()).numpy().argmax())


def _split_off_cuts(processors: Sequence[LogitsProcessor]) -> tuple[list[LogitsProcessor], Cuts]:
    rest = list(processors)

    def last(kind: type[LogitsProcessor]) -> LogitsProcessor | None:
        is_usual = rest and type(rest[-1]) is kind and rest[-1].filter_value == -torch.inf
        return rest.pop() if is_usual else None

    top_p = last(TopPLogitsWarper)
    return rest, Cuts(last(TopKLogitsWarper), top_p)


class Chooser(NamedTuple):
    processors: Sequence[LogitsProcessor]
    do_sample: bool
    keeps_scores: bool

    def __call__(self, input_ids: Tensor, scores: Tensor) -> tuple[Tensor, Tensor | None]:
        """Each row's next token, from float32 logits; and the processed scores, if kept."""
        processors, cuts = _split_off_cuts(self.processors)
        for processor in processors:
            scores = processor(input_ids, scores)
        if self.do_sample and scores.is_cpu and scores.dtype == torch.float32:
            draws = torch.rand(scores.shape, dtype=torch.float64, device="cpu")
            tokens = torch.tensor(list(map(cuts.sample, scores, draws)), device="cpu")
            return tokens, torch.stack(
                list(map(cuts.applied, scores))
            ) if self.keeps_scores else None
        for warper in filter(None, cuts):
            scores = warper(input_ids, scores)
        return self._choose(scores), scores if self.keeps_scores else None

    def _choose(self, scores: Tensor) -> Tensor:
        if self.do_sample:
            with CAPTURE_LOCK:
                return torch.multinomial(scores.softmax(-1), 1)[:, 0]
        if scores.is_cpu and scores.dtype == torch.float32:
            return torch.from_numpy(scores.numpy().argmax(-1))
        return scores.argmax(-1)
