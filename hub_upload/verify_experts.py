"""Makes stock take the experts that we took, where rounding leaves the choice open."""

from collections import defaultdict
from functools import partial

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel

from .verify_promise import RATIO

# Router scores this close, relative to their size, are within float32 rounding of each other.
TIE = 4 * torch.finfo(torch.float32).eps
SMALLEST_TIE = 1e-5  # the probabilities inherit the rounding of the layers before them


def scorers(stock: PreTrainedModel) -> dict[int, nn.Module]:
    """By layer, the module that turns a router's probabilities into the scores that choose."""
    return {
        index: module
        for index, layer in enumerate(stock.model.layers)
        for name, module in layer.named_modules()
        if name.endswith("moe_statics")
    }


def rounding_of(scores: Tensor) -> Tensor:
    return (TIE * scores.abs()).clamp(min=SMALLEST_TIE)


class Ties:
    """For float32. Where the last chosen expert ties with the first one left out, either choice is
    right, and stock can be made to take the other."""

    def __init__(self, stock: PreTrainedModel) -> None:
        self.top_k = getattr(stock.config, "moe_k", 0)
        self.found: set[tuple[int, int]] = set()  # (layer, position), as is `swapped`
        self.swapped: set[tuple[int, int]] = set()
        self.seen: dict[int, int] = {}
        for layer, scorer in scorers(stock).items():
            if self.top_k < stock.config.moe_num_experts:
                scorer.register_forward_hook(partial(self._watch, layer))

    def swap(self, layer: int, position: int) -> bool:
        """Whether there is an untried tie here. If so, the next pass resolves it the other way."""
        if (layer, position) not in self.found - self.swapped:
            return False
        self.swapped.add((layer, position))
        self.found.clear()
        self.seen.clear()
        return True

    def _watch(
        self, layer: int, scorer: nn.Module, inputs: tuple[Tensor], scores: Tensor
    ) -> Tensor:
        start = self.seen.get(layer, 0)
        self.seen[layer] = start + len(scores)
        last, following = scores.topk(self.top_k + 1).values[:, -2:].T
        tied = last - following <= rounding_of(last)
        scores = scores.clone()
        for row in tied.nonzero().flatten().tolist():
            self.found.add((layer, start + row))
            if (layer, start + row) in self.swapped:
                scores[row, scores[row].topk(self.top_k).indices[-1]] = -torch.inf
        return scores


class Follower:
    """For 16 bits. Stock takes the experts that our router logits and its own bias choose, and
    weighs them by its own probabilities. A wrong bias of ours therefore shows in the logits."""

    def __init__(self, router_logits: list[Tensor]) -> None:
        self.router_logits = router_logits
        # By layer, a piece for each pass: stock's own scores, and which experts it was made to
        # take.
        self.scores: dict[int, list[Tensor]] = defaultdict(list)
        self.taken: dict[int, list[Tensor]] = defaultdict(list)

    def lead(self, stock: PreTrainedModel) -> PreTrainedModel:
        for (layer, scorer), logits in zip(scorers(stock).items(), self.router_logits, strict=True):
            scorer.register_forward_hook(partial(self._choose, layer, logits, stock.config.moe_k))
        return stock

    def _choose(
        self,
        layer: int,
        logits: Tensor,
        top_k: int,
        scorer: nn.Module,
        inputs: tuple[Tensor],
        scores: Tensor,
    ) -> Tensor:
        start = sum(map(len, self.scores[layer]))
        probabilities = logits[start : start + len(scores)].softmax(-1)
        our_scores = scorer.forward(probabilities.to(scores.device))  # `forward` runs no hooks
        # On our device, because each device has its own way with an exact tie.
        chosen = our_scores.to(logits.device).topk(top_k).indices
        taken = torch.zeros_like(scores).scatter_(1, chosen.to(scores.device), 1.0)
        self.scores[layer].append(scores.cpu())
        self.taken[layer].append(taken.bool().cpu())
        return taken


def first_wrong_choice(stock: Follower, reference: Follower) -> tuple[int, int] | None:
    """The first layer in which we took an expert that rounding cannot explain, and the position."""
    for layer, pieces in reference.scores.items():
        scores, taken = torch.cat(pieces), torch.cat(reference.taken[layer])
        weakest_taken = scores.masked_fill(~taken, torch.inf).amin(-1)
        best_left_out = scores.masked_fill(taken, -torch.inf).amax(-1)
        # Two experts change places when one's score errs upwards and the other's downwards.
        stocks_error = (torch.cat(stock.scores[layer]) - scores).abs().max()
        allowed = 2 * RATIO * stocks_error + rounding_of(weakest_taken)
        if (wrong := best_left_out - weakest_taken > allowed).any():
            return layer, int(wrong.nonzero()[0])
    return None
