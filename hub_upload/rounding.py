"""Rounds a matrix to signed integers with one scale for each group of columns, and packs them.

Given the second moments of its inputs, it rounds for the least error in the outputs: each column
makes up for the errors of those before it, as in GPTQ (arXiv 2210.17323).
"""

from typing import NamedTuple

import numba
import numpy as np
import torch
from torch import Tensor

from ..modeling.ops.weights import Matrix, pack_levels

# A group's scale is its largest weight, sign included, over one of these. They are negative because
# the range of integers is one step longer on that side. Plain rounding always takes -8, or -128.
DIVISORS = {4: -6.75 - 0.125 * torch.arange(16), 8: -128 + 0.5 * torch.arange(16)}
# Errors reach the later columns in products of this depth.
BLOCK_COLUMNS = 256
BLOCK_ROWS = 128


class Feedback(NamedTuple):
    """For a stretch of columns, in the order in which they are rounded."""

    order: Tensor
    shares: Tensor  # [j, i]: how much of column i's error the later column j makes up for
    importance: Tensor  # of the error that is left in each column

    @classmethod
    def of(cls, moments: Tensor, group: int) -> "Feedback":
        """The columns with the largest inputs go first, but a group stays together."""
        sizes, places = moments.diagonal().view(-1, group).sort(descending=True)
        groups = sizes[:, 0].argsort(descending=True)
        order = (places[groups] + group * groups[:, None]).flatten()
        backwards = order.flip(0)
        root = torch.linalg.cholesky(moments[backwards[:, None], backwards]).T.flip(0, 1)
        return cls(order, root / root.diagonal()[:, None], root.diagonal().square())


def rounded(
    weight: Tensor, bits: int, group: int, feedback: list[Feedback] | None = None
) -> Matrix:
    """`weight` must be finite. The scales get its dtype, and each is judged as it will be stored.

    `feedback` covers the columns from left to right.
    """
    dtype = torch.float32 if weight.dtype == torch.float64 else weight.dtype
    words, scales = [], []
    # Without feedback there are no products, and blocks that stay in the cache are faster.
    for block in weight.split(4096 if feedback else max((1 << 18) // weight.shape[1], 1)):
        if feedback:
            stretches = block.split([len(part.order) for part in feedback], 1)
            parts = [_with_feedback(*pair, bits, group, dtype) for pair in zip(stretches, feedback)]
            levels, block_scales = (torch.cat(tensors, 1) for tensors in zip(*parts))
        else:
            columns = block.reshape(-1, group).T.float().contiguous()
            levels, block_scales = _search(columns, None, torch.ones(group), bits, dtype)
            levels, block_scales = (
                levels.T.reshape(len(block), -1),
                block_scales.view(len(block), -1),
            )
        words.append(pack_levels((levels + (1 << bits - 1)).to(torch.uint8), bits))
        scales.append(block_scales.to(dtype))
    return Matrix(torch.cat(words), torch.cat(scales), bits)


def _with_feedback(
    weight: Tensor, feedback: Feedback, bits: int, group: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    order, shares, importance = feedback
    columns = weight.T[order].float().contiguous()
    errors, levels = torch.empty_like(columns), torch.empty_like(columns)
    scales = columns.new_empty(len(columns) // group, len(weight))
    for start in range(0, len(columns), BLOCK_COLUMNS):
        block = slice(start, start + BLOCK_COLUMNS)
        targets = torch.addmm(columns[block], shares[block, :start], errors[:start])
        for first, target in zip(range(start, len(columns), group), targets.split(group)):
            own = slice(first, first + group)
            target.addmm_(shares[own, start:first], errors[start:first])
            owed = target - columns[own]
            inner = shares[own, own].contiguous(), owed
            own_levels, scale = _search(target, inner, importance[own], bits, dtype)
            errors[own] = columns[own] - own_levels * scale
            levels[order[own]], scales[order[first] // group] = own_levels, scale
    return levels.T, scales.T


def _search(
    targets: Tensor,
    inner: tuple[Tensor, Tensor] | None,
    importance: Tensor,
    bits: int,
    dtype: torch.dtype,
) -> tuple[Tensor, Tensor]:
    """The best levels [group, rows] and scales. `inner` has the group's own shares, and the part of
    the targets that is owed to earlier groups."""
    low, high = targets.amin(0), targets.amax(0)
    candidates = (torch.where(high > -low, high, low) / DIVISORS[bits][:, None]).to(dtype).float()
    shares, owed = inner or (targets[:0], targets)
    levels, scales = torch.empty_like(targets), torch.empty_like(low)
    tensors = targets, owed, shares, importance.contiguous(), candidates, levels, scales
    _try_candidates(*(tensor.numpy() for tensor in tensors), np.float32(1 << bits - 1))
    return levels, scales


@numba.njit(fastmath={"reassoc", "contract", "nnan", "nsz"}, error_model="numpy", cache=True)
def _try_candidates(
    targets: np.ndarray, owed: np.ndarray, shares: np.ndarray, importance: np.ndarray,
    candidates: np.ndarray, levels: np.ndarray, scales: np.ndarray, half: np.float32,
) -> None:  # fmt: skip
    """Rounds the whole group with each candidate, and last with each row's best."""
    group = len(targets)
    errors, target = np.empty((group, BLOCK_ROWS), np.float32), np.empty(BLOCK_ROWS, np.float32)
    loss, least, inverse = np.empty((3, BLOCK_ROWS), np.float32)
    for top in range(0, len(scales), BLOCK_ROWS):
        rows = slice(top, top + BLOCK_ROWS)
        best = scales[rows]
        best[:], least[:] = candidates[0][rows], np.inf
        for trial in range(len(candidates) + 1):
            scale, count = candidates[trial][rows] if trial < len(candidates) else best, len(best)
            for r in range(count):  # a scale can be zero; any level is then as good as another
                loss[r], inverse[r] = 0, np.float32(1) / scale[r] if abs(scale[r]) > 1e-30 else 0
            for j in range(group):
                wanted, level, error, debt = (
                    targets[j][rows],
                    levels[j][rows],
                    errors[j],
                    owed[j][rows],
                )
                for r in range(count):
                    target[r] = wanted[r]
                for i in range(j if len(shares) else 0):
                    share, earlier = shares[j, i], errors[i]
                    for r in range(count):
                        target[r] += share * earlier[r]
                weight = importance[j]
                for r in range(count):
                    level[r] = min(
                        max(np.rint(target[r] * inverse[r]), -half), half - np.float32(1)
                    )
                    miss = target[r] - level[r] * scale[r]
                    loss[r] += weight * miss * miss
                for r in range(count if len(shares) else 0):
                    error[r] = wanted[r] - debt[r] - level[r] * scale[r]
            for r in range(count):
                if loss[r] < least[r]:
                    least[r], best[r] = loss[r], scale[r]
