"""Token choice with stock's results. On a CPU, stock's sort and random draws over the vocabulary take milliseconds."""

from typing import Any

import numpy as np
import torch
from torch import Tensor
from transformers import TopPLogitsWarper

from .cuda_graph import CAPTURE_LOCK


def process(processors: Any, input_ids: Tensor, scores: Tensor) -> Tensor:
    for processor in processors:
        is_slow = type(processor) is TopPLogitsWarper and scores.device.type == "cpu"
        scores = top_p(processor, scores) if is_slow else processor(input_ids, scores)
    return scores


def top_p(warper: Any, scores: Tensor) -> Tensor:
    """Finds the cut from the sorted values alone, which NumPy sorts some forty times faster than with indices."""
    kept = torch.empty_like(scores)
    for row, out in zip(scores, kept):
        ascending = np.sort(row.numpy())
        shares = torch.from_numpy(ascending).softmax(-1).cumsum(-1).numpy()
        count = int(shares.searchsorted(np.float32(1 - warper.top_p), "right"))
        count = max(min(count, len(row) - warper.min_tokens_to_keep), 0)
        cut = ascending[count]
        torch.threshold(row, float(np.nextafter(cut, np.float32("-inf"))), warper.filter_value, out=out)
        if ties := count - ascending.searchsorted(cut):  # among equals, stock's choice is arbitrary too
            out.numpy()[np.flatnonzero(row.numpy() == cut)[:ties]] = warper.filter_value
    return kept


def choose(scores: Tensor, do_sample: bool) -> Tensor:
    if scores.device.type != "cpu":
        if not do_sample:
            return scores.argmax(-1)
        with CAPTURE_LOCK:
            return torch.multinomial(scores.softmax(-1), 1)[:, 0]
    if do_sample:
        scores = scores.softmax(-1)
        if np.isnan(scores.numpy()[:, 0]).any():
            raise RuntimeError("cannot sample: the scores hold NaN, or every token is ruled out")
        # `multinomial` races exponential draws. These are the same draws, with the logarithm vectorised.
        scores /= torch.rand(scores.shape, dtype=torch.float64, device="cpu").neg_().log1p_().float().neg_()
    return torch.from_numpy(scores.numpy().argmax(-1))
