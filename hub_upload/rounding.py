"""Rounds a matrix to signed integers with one scale for each group of columns, and packs them."""

import numba
import numpy as np
import torch
from torch import Tensor

from ..modeling.ops.weights import Matrix

# A group's scale is its largest weight, sign included, over one of these. They are negative because
# the range of integers is one step longer on that side. Plain rounding always takes -8, or -128.
DIVISORS = {4: -6.75 - 0.125 * torch.arange(16), 8: -128 + 0.5 * torch.arange(16)}


def rounded(weight: Tensor, bits: int, group: int) -> Matrix:
    """`weight` must be finite.

    The scales get its dtype, and each is judged as it will be stored.
    """
    rows, dtype = len(weight), torch.float32 if weight.dtype == torch.float64 else weight.dtype
    words = torch.empty(rows, weight.shape[1] * bits // 32, dtype=torch.int32)
    scales = torch.empty(rows, weight.shape[1] // group, dtype=dtype)
    step = max((1 << 18) // weight.shape[1], 1)  # blocks that stay in the processor's cache
    for block, block_words, block_scales in zip(
        weight.split(step), words.split(step), scales.split(step)
    ):
        groups = block.float().reshape(-1, group)
        low, high = groups.amin(1, keepdim=True), groups.amax(1, keepdim=True)
        candidates = (torch.where(high > -low, high, low) / DIVISORS[bits]).to(dtype).float()
        best = _pack(
            groups.numpy(), candidates.numpy(), bits, block_words.view(len(groups), -1).numpy()
        )
        block_scales.view(-1).copy_(torch.from_numpy(best))
    return Matrix(words, scales, bits)


@numba.njit(inline="always")
def _level(weight: np.float32, scale: np.float32, half: np.float32) -> np.float32:
    """A scale can be zero, or too small for its dtype; any level is then as good as another."""
    return min(
        max(np.rint(weight / (scale if scale else np.float32(1))), -half), half - np.float32(1)
    )


@numba.njit(fastmath={"reassoc", "nnan", "nsz"}, error_model="numpy")
def _pack(groups: np.ndarray, candidates: np.ndarray, bits: int, words: np.ndarray) -> np.ndarray:
    """Fills `words`, and returns each group's candidate of least squared error."""
    half, fields, best = np.float32(1 << bits - 1), 32 // bits, candidates[:, 0].copy()
    for g in range(len(groups)):
        least = np.float32(np.inf)
        for scale in candidates[g]:
            error = np.float32(0)
            for i in range(groups.shape[1]):
                miss = groups[g, i] - scale * _level(groups[g, i], scale, half)
                error += miss * miss
            if error < least:
                least, best[g] = error, scale
        for w in range(words.shape[1]):
            word = 0
            for i in range(fields):
                word |= int(_level(groups[g, w * fields + i], best[g], half) + half) << bits * i
            words[g, w] = word
    return best
