"""Adapters as a table that a kernel can walk, whatever their number, ranks and strides."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from .weights import Matrix

DOWN, UP, UP_STRIDE = range(3)
RANK = 3


class Ranks(NamedTuple):
    """An adapter of rank r is r outer products, each of a row of `down` and a column of `up`."""

    spans: Tensor  # [groups, matrices, first/count]: each matrix's rows of the two tables
    table: Tensor  # [ranks, RANK]: addresses, and a stride
    scales: Tensor
    like: Tensor  # of the adapters' dtype
    most: int  # in one group

    @classmethod
    def of(cls, groups: Sequence[Sequence[Matrix]]) -> "Ranks":
        adapters = [adapter for group in groups for matrix in group for adapter in matrix.adapters]
        like = adapters[0].down
        if any(tensor.dtype != like.dtype for adapter in adapters for tensor in adapter[:2]):
            raise ValueError("adapters that run together must share one dtype")
        table, scales = [], []
        for down, up, scale in adapters:
            row, column = (like.itemsize * step for step in (down.stride(0), up.stride(1)))
            first_row, first_column, stride = down.data_ptr(), up.data_ptr(), up.stride(0)
            table += [
                (first_row + i * row, first_column + i * column, stride) for i in range(len(down))
            ]
            scales += [scale] * len(down)
        sizes = [
            [sum(len(a.down) for a in matrix.adapters) for matrix in group] for group in groups
        ]
        counts = torch.tensor(sizes, device=like.device)
        firsts = counts.flatten().cumsum(0).view_as(counts) - counts
        return cls(
            torch.stack([firsts, counts], -1),
            torch.tensor(table, device=like.device),
            torch.tensor(scales, dtype=torch.float32, device=like.device),
            like,
            max(map(sum, sizes)),
        )
