"""Gets the drafts for each round of one call, and tells the controller how they fared."""

import time
from collections import Counter
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from ..engine.plan import KernelPlan
from ..hf.inputs import can_overflow
from ..ops.spans import sent
from .controller import Controller
from .drafters import Drafter, Evidence, Guess, SuffixDrafter
from .passes import Passes
from .rough_drafter import RoughCopy, RoughDrafter
from .sampling import Chooser

Drafts = list[list[int]]  # for each position, a token for each row


class Speculation:
    """Without a controller, the first drafter is asked for one token in every round."""

    def __init__(
        self, passes: Passes, drafters: Sequence[Drafter], controller: Controller | None
    ) -> None:
        self.passes, self.drafters, self.controller = passes, drafters, controller
        self.grounds: list[set[Evidence]] = []
        self.started = self.seconds = 0.0  # of the latest round
        self.author: Drafter | None = None
        self.accepted = Counter[str]()  # by drafter

    def draft(self, input_ids: Tensor, room: int) -> Drafts:
        """At most `room` tokens that may follow."""
        self.started, self.grounds, self.author = time.perf_counter(), [], None
        controller = self.controller
        if controller is None:
            self.author = self.drafters[0]
            return [next(self.author.guesses(input_ids)).tokens] if room > 0 else []
        room = min(room, len(controller.pass_costs) - 2)
        best, outlook = (0.0, 0), list[Evidence]()
        for drafter in self.drafters if room > 0 and controller.step_seconds else ():
            offer = list(drafter.outlook(input_ids, room))
            if (gain := controller.best_length(drafter, (), offer)) > best:
                best, outlook, self.author = gain, offer, drafter
        if self.author is None:
            return []
        with self.passes.store.trying():
            guesses = self._guesses(controller, self.author, input_ids, outlook)
        self.grounds = [{guess.evidence, before} for guess, before in zip(guesses, outlook)]
        return [guess.tokens for guess in guesses]

    def _guesses(
        self, controller: Controller, drafter: Drafter, input_ids: Tensor, outlook: list[Evidence]
    ) -> list[Guess]:
        """Goes on while the next one is worth its cost, given how sure the earlier ones are."""
        guesses, start, length = list[Guess](), time.perf_counter(), 0
        for guess in drafter.guesses(input_ids):
            guesses.append(guess)
            controller.note_guess(drafter, time.perf_counter() - start)
            start = time.perf_counter()
            made = [guess.evidence for guess in guesses]
            _, length = controller.best_length(drafter, made, outlook[len(made) :])
            if length <= len(guesses):
                break
        return guesses[:length]

    def check(self, latest: Tensor, drafts: Drafts) -> Tensor:
        """The logits after the `latest` tokens [rows, 1], and after each draft that may be used."""
        passes, controller, start = self.passes, self.controller, time.perf_counter()
        tokens = latest
        if drafts:
            drafted = sent([token for position in drafts for token in position], latest.device)
            tokens = torch.cat([latest, drafted.view(-1, len(latest)).T], 1)
        logits = passes.logits(tokens)
        if controller is not None:
            controller.note_pass(tokens.shape[1], time.perf_counter() - start)
        is_trial = controller is not None and controller.is_exact is None
        # A wrong draft's overflow would reach the token before it.
        if drafts and (is_trial or (can_overflow(logits) and not logits.isfinite().all())):
            passes.store.settle()
            together, logits, self.grounds = logits, passes.logits(latest), []
            if is_trial and together.isfinite().all():
                self._judge(torch.equal(together[:, :1], logits))
        self.seconds = time.perf_counter() - self.started
        return logits

    def _judge(self, is_exact: bool) -> None:
        """The kernels are written to round alike in both, but a compiler has the last word."""
        assert self.controller is not None
        self.controller.is_exact = is_exact
        if not is_exact:
            self.drafters = ()
            self.passes.decoder.engine.say_once(
                "generating without drafts: here, checking them would round differently"
            )

    def end_round(self, input_ids: Tensor, kept: int, is_last: bool = False) -> None:
        """The latest pass gave the last `kept` tokens."""
        if self.author is not None:
            self.accepted[self.author.name] += kept - 1
        if is_last:  # the answer ended, which says nothing about the drafts after its end
            return
        if self.controller is not None:
            self.controller.note_round(self.grounds, kept, self.seconds)
        for drafter in self.drafters:
            drafter.observe(input_ids, kept, self.seconds)


class Experience(NamedTuple):
    """What a model keeps between calls. It goes when a weight moves or changes."""

    controller: Controller
    copy: RoughCopy


def automatic_speculation(
    passes: Passes, choose: Chooser, own_drafters: Callable[[], Sequence[Drafter]]
) -> Speculation | None:
    """None unless several tokens in one pass give the very bits that they give one by one."""
    plan, decoder = passes.plan, passes.decoder
    is_wanted = decoder.engine.drafts and len(passes.rows) == 1 and not passes.is_wary
    if not (is_wanted and isinstance(plan, KernelPlan)):
        return None
    head = plan.head_matrix(passes.model.lm_head)
    most_tokens = plan.tokens_alike(head) if head else 1
    if most_tokens < 2 or head is None or decoder.config.rope_follows_length:
        return None
    known = decoder.engine.experience
    if not (isinstance(known, Experience) and known.copy.is_of(head)):
        known = decoder.engine.experience = Experience(
            Controller(most_tokens), RoughCopy(plan.survey, head)
        )
    if known.controller.is_exact is False:
        return None
    drafters = SuffixDrafter(decoder.vocabulary), RoughDrafter(known.copy, passes, plan, choose)
    return Speculation(passes, (*drafters, *own_drafters()), known.controller)
