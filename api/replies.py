"""Turns an answer's tokens, as they come, into its reasoning, its content and its tool calls."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from transformers import GenerationConfig, PreTrainedTokenizerBase

from .configuration.configuration_common import Json
from .hub_upload.response_formats import response_template

REASONING, CONTENT, TOOL_CALLS = "reasoning_content", "content", "tool_calls"
END_OF_REASONING = "</think>"
# Bytes that make no character are given up on after so many tokens.
MOST_PENDING = 8


class Piece(NamedTuple):
    field: str
    value: str | Json  # text, or one whole call


def end_tokens(config: GenerationConfig, tokenizer: PreTrainedTokenizerBase) -> list[int]:
    ends = tokenizer.eos_token_id if config.eos_token_id is None else config.eos_token_id
    return [] if ends is None else [ends] if isinstance(ends, int) else list(ends)


class Characters:
    """Decodes whole characters. A token's text can depend on the tokens before it."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, before: Sequence[int] = ()) -> None:
        self.tokenizer, self.shown, self.pending = tokenizer, list(before), list[int]()

    def feed(self, token: int) -> str:
        self.pending.append(token)
        text = self._new_text()
        if text.endswith("\ufffd") and len(self.pending) < MOST_PENDING:
            return ""
        self.shown, self.pending = self.pending, []
        return text

    def finish(self) -> str:
        return self._new_text().rstrip("\ufffd")  # an answer can be cut within a character

    def _new_text(self) -> str:
        known, whole = (
            self.tokenizer.decode(ids, clean_up_tokenization_spaces=False)
            for ids in (self.shown, self.shown + self.pending)
        )
        return whole[len(known) :]


class StopStrings:
    """Holds back text that may be the start of one."""

    def __init__(self, strings: Sequence[str]) -> None:
        self.strings, self.held, self.is_met = strings, "", False

    def feed(self, text: str) -> str:
        text = self.held + text
        if places := [text.index(string) for string in self.strings if string in text]:
            self.held, self.is_met = "", True
            return text[: min(places)]
        starts = (i for i in range(len(text)) if any(s.startswith(text[i:]) for s in self.strings))
        start = next(starts, len(text))
        self.held = text[start:]
        return text[:start]


class Reply:
    """Without `is_chat`, or in a format that nobody has described, all of it is content."""

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        prompt: Sequence[int],
        stop: Sequence[str] = (),
        is_chat: bool = True,
    ) -> None:
        self.characters = Characters(tokenizer, () if is_chat else prompt[-1:])
        self.stops, self.parser = StopStrings(stop), None
        self.is_reasoning, self.latest = False, ""  # the parser knows it only some tokens later
        self.message: Json = {"role": "assistant", CONTENT: ""}
        template = getattr(tokenizer, "response_template", None)
        if is_chat and (template := template or response_template(tokenizer.chat_template)):
            prefix = tokenizer.decode(prompt)
            self.parser = tokenizer.get_response_parser(template, prefix=prefix)
            self.is_reasoning = prefix.rstrip().endswith("<think>")

    def feed(self, token: int) -> list[Piece]:
        text = self.stops.feed(self.characters.feed(token))
        if self.is_reasoning:
            self.latest = self.latest[-len(END_OF_REASONING) :] + text
            self.is_reasoning = END_OF_REASONING not in self.latest
        return self._parsed(text)

    def finish(self) -> list[Piece]:
        text = "" if self.stops.is_met else self.stops.feed(self.characters.finish())
        pieces = self._parsed(text + self.stops.held)
        return pieces + (list(self._pieces(self.parser.finalize()[1])) if self.parser else [])

    def _parsed(self, text: str) -> list[Piece]:
        if self.parser is not None:
            return list(self._pieces(self.parser.feed(text)))
        self.message[CONTENT] += text
        return [Piece(CONTENT, text)] if text else []

    def _pieces(self, events: list[Json]) -> Iterator[Piece]:
        for event in events:
            field = REASONING if event["field"] == "thinking" else event["field"]
            if field == TOOL_CALLS and event["type"] == "region_close":
                for call in (
                    event["value"] if isinstance(event["value"], list) else [event["value"]]
                ):
                    self.message.setdefault(field, []).append(call)
                    yield Piece(field, call)
            elif field in (REASONING, CONTENT) and event["type"] == "region_chunk":
                self.message[field] = self.message.get(field, "") + event["text"]
                yield Piece(field, event["text"])
