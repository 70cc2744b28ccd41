"""One request on its way through the model."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import NamedTuple

from ..replies import CONTENT, TOOL_CALLS, Piece, Reply
from .choosing import Choosing, Logprobs
from .prefixes import NOTHING, Prefix
from .protocol import Refusal


class News(NamedTuple):
    pieces: list[Piece]
    logprobs: list[Logprobs]
    finish_reason: str | None = None


@dataclass(eq=False)
class Job:
    prompt: list[int]
    most_tokens: int
    ends: list[int]
    choosing: Choosing
    reply: Reply
    must_call: bool = False  # its content is then the JSON of a call
    calls_once: bool = False
    send: Callable[[News | Refusal], object] = print

    answer: list[int] = field(default_factory=list)
    prefix: Prefix = NOTHING  # the keys of the start of its text
    cached_tokens = 0
    logprobs: list[Logprobs] = field(default_factory=list)  # not yet sent
    is_done = False  # also once its client has gone

    @property
    def text(self) -> list[int]:
        return self.prompt + self.answer

    @property
    def unread(self) -> int:
        return len(self.prompt) + len(self.answer) - len(self.prefix.tokens)

    def take(self, token: int) -> None:
        self.answer.append(token)
        is_end = token in self.ends
        pieces = [] if is_end else self.reply.feed(token)
        has_called = TOOL_CALLS in self.reply.message
        is_stopped = is_end or self.reply.stops.is_met or (has_called and self.calls_once)
        reason = (
            "stop" if is_stopped else "length" if len(self.answer) == self.most_tokens else None
        )
        if reason:
            self.is_done = True
            pieces += self.reply.finish()
            reason = "stop" if self.reply.stops.is_met else reason
        fields = [piece.field for piece in pieces]
        if self.calls_once and TOOL_CALLS in fields:
            del pieces[fields.index(TOOL_CALLS) + 1 :]
        if self.must_call:
            pieces = [piece for piece in pieces if piece.field != CONTENT]
            pieces += self._forced_call(is_end) if reason else []
        if reason == "stop" and TOOL_CALLS in self.reply.message:
            reason = "tool_calls"
        if pieces or reason:
            self.send(News(pieces, self.logprobs, reason))
            self.logprobs = []

    def _forced_call(self, is_whole: bool) -> list[Piece]:
        message = self.reply.message
        if self.reply.is_reasoning or not is_whole:
            return [Piece(CONTENT, message[CONTENT])]
        message[TOOL_CALLS] = [{"function": json.loads(message[CONTENT])}]
        return [Piece(TOOL_CALLS, message[TOOL_CALLS][0])]

    def fail(self, error: Exception) -> None:
        self.is_done = True
        failure = Refusal(500, f"generation failed: {type(error).__name__}: {error}")
        self.send(error if isinstance(error, Refusal) else failure)
