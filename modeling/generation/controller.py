"""Decides who drafts and how far, from what drafts have gained and cost so far.

Costs are counted in plain steps. Timing steers these choices, and none of them changes a result.
"""

from collections import defaultdict
from collections.abc import Hashable, Sequence
from itertools import accumulate, takewhile
from operator import mul

from .drafters import Drafter, Evidence

PRIOR_WEIGHT = 3  # in guesses
# What a round leaves of the counts. As they fade, a drafter that failed gets another try.
MEMORY = 0.993
LEARNING_RATE = 0.15
LEAST_CHANCE = 0.1  # below this, a draft is not worth weighing


def _nudged(estimate: float, observed: float, rate: float = LEARNING_RATE) -> float:
    """A pause of the machine, or recording a new size of pass, must not count for much."""
    return estimate + rate * (min(observed, 1.5 * estimate) - estimate)


class Controller:
    def __init__(self, most_tokens: int) -> None:
        self.is_exact: bool | None = None  # whether the first check gave a plain step's bits
        self.step_seconds = 0.0
        # Of a pass, by its number of tokens: bound by memory at first, then by arithmetic.
        self.pass_costs = [
            1 + 0.05 * (n - 1) + 0.12 * max(n - 4, 0) for n in range(most_tokens + 1)
        ]
        self.sizes_seen: set[int] = set()
        self.guess_costs: dict[str, float] = {}
        self.counts: dict[Hashable, list[float]] = defaultdict(lambda: [0.0, 0.0])  # right, all
        self.recent_tokens = self.recent_cost = 1.0

    def chance(self, evidence: Evidence) -> float:
        right, tried = self.counts[evidence.kind]
        return (right + PRIOR_WEIGHT * evidence.prior) / (tried + PRIOR_WEIGHT)

    def best_length(
        self, drafter: Drafter, made: Sequence[Evidence], coming: Sequence[Evidence]
    ) -> tuple[float, int]:
        """What drafts would gain over a plain step, in tokens, and how many gain the most.

        Those that are `made` are already paid for. Time is worth what it has lately brought.
        """
        worth = max(self.recent_tokens / self.recent_cost, 1.0)
        guess_cost = self.guess_costs.get(drafter.name, drafter.prior_cost)
        chances = accumulate(map(self.chance, (*made, *coming)), mul)
        all_right = takewhile(lambda chance: chance >= LEAST_CHANCE, chances)
        best = 0.0, 0
        for length, tokens in enumerate(accumulate(all_right), 1):
            cost = self.pass_costs[length + 1] - 1 + guess_cost * max(length - len(made), 0)
            best = max(best, (tokens - worth * cost, length))
        return best

    def note_pass(self, tokens: int, seconds: float) -> None:
        if tokens not in self.sizes_seen:  # the first of each size is checked and recorded
            self.sizes_seen.add(tokens)
        elif not self.step_seconds:
            self.step_seconds = seconds / self.pass_costs[tokens]
        else:
            cost = self.pass_costs[tokens]
            if tokens > 1:
                # Longer passes follow, or one that seemed dear would never be tried.
                change = _nudged(cost, seconds / self.step_seconds) / cost
                self.pass_costs[tokens:] = [max(c * change, 1.0) for c in self.pass_costs[tokens:]]
            self.step_seconds = _nudged(
                self.step_seconds, seconds / cost, 0.3 if tokens == 1 else 0.05
            )

    def note_guess(self, drafter: Drafter, seconds: float) -> None:
        if self.step_seconds and drafter.prior_cost:
            cost = self.guess_costs.get(drafter.name, drafter.prior_cost)
            self.guess_costs[drafter.name] = _nudged(cost, seconds / self.step_seconds)

    def note_round(self, checked: Sequence[set[Evidence]], kept: int, seconds: float) -> None:
        """`checked` has the grounds for each draft; the round gave `kept` tokens."""
        for counts in list(self.counts.values()):
            counts[0] *= MEMORY
            counts[1] *= MEMORY
        for index, grounds in enumerate(checked[:kept]):
            for evidence in grounds:
                self.counts[evidence.kind][0] += index < kept - 1
                self.counts[evidence.kind][1] += 1
        if self.step_seconds:
            cost = min(seconds / self.step_seconds, 2.0 * (len(checked) + 1))
            self.recent_tokens += 0.1 * (kept - self.recent_tokens)
            self.recent_cost += 0.1 * (cost - self.recent_cost)
