"""Several samples or beams repeat a prompt in neighbouring rows, and it is read only once."""

from typing import NamedTuple, Self

import torch
from torch import Tensor

from ..ops.spans import sent


class Repeats(NamedTuple):
    firsts: list[int]  # the rows that differ from the one before
    sources: list[int]  # for each row, which of those it equals

    @classmethod
    def among(cls, *inputs: Tensor) -> Self | None:
        """None unless a row equals the one before in all the inputs, each [rows, columns]."""
        differs = torch.stack([(x[1:] != x[:-1]).any(1).cpu() for x in inputs]).any(0)
        if differs.all():
            return None
        firsts = [0, *(differs.nonzero()[:, 0] + 1).tolist()]
        return cls(firsts, [0, *differs.cumsum(0).tolist()])

    def once(self, x: Tensor) -> Tensor:
        return x[sent(self.firsts, x.device)]

    def for_all(self, x: Tensor) -> Tensor:
        return x[sent(self.sources, x.device)]
