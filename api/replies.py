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
PARSING_STRIDE = 32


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
    """Without `is_chat`, or in a format that nobody has described, all of it is content.

    Stop strings end the content, and are no matter in the reasoning or in a call.
    """

    def __init__(
        self,
        tokenizer: PreTrainedTokenizerBase,
        prompt: Sequence[int],
        stop: Sequence[str] = (),
        is_chat: bool = True,
        has_tools: bool = True,
    ) -> None:
        self.characters = Characters(tokenizer, () if is_chat else prompt[-1:])
        self.stops, self.parser = StopStrings(stop), None
        self.is_reasoning, self.latest = False, ""  # the parser knows it only some tokens later
        self.unparsed, self.undecided = "", 0  # text, and how much the parser is holding back
        self.message: Json = {"role": "assistant", CONTENT: ""}
        template = getattr(tokenizer, "response_template", None)
        if is_chat and (template := template or response_template(tokenizer.chat_template)):
            fields = {k: v for k, v in template["fields"].items() if has_tools or k != TOOL_CALLS}
            prefix = tokenizer.decode(prompt)
            self.parser = tokenizer.get_response_parser(
                template | {"fields": fields}, prefix=prefix
            )
            self.is_reasoning = prefix.rstrip().endswith("<think>")

    def feed(self, token: int) -> list[Piece]:
        text = self.characters.feed(token)
        if self.is_reasoning:
            self.latest = self.latest[-len(END_OF_REASONING) :] + text
            self.is_reasoning = END_OF_REASONING not in self.latest
        self.unparsed += text
        # The parser reads all that it holds back again, which for a long call would be quadratic.
        return self._parse() if len(self.unparsed) >= self.undecided // PARSING_STRIDE else []

    def finish(self) -> list[Piece]:
        self.unparsed += self.characters.finish()
        pieces = self._parse()
        if self.parser is not None:
            pieces += self._pieces(self.parser.finalize()[1])
        return pieces + self._text(CONTENT, self.stops.held)

    def _parse(self) -> list[Piece]:
        text, self.unparsed = self.unparsed, ""
        if self.parser is None:
            return [] if self.stops.is_met else self._text(CONTENT, self.stops.feed(text))
        events = self.parser.feed(text)
        self.undecided = 0 if events else self.undecided + len(text)
        return list(self._pieces(events))

    def _pieces(self, events: list[Json]) -> Iterator[Piece]:
        for event in events:
            field = REASONING if event["field"] == "thinking" else event["field"]
            if self.stops.is_met:
                return
            if field == TOOL_CALLS and event["type"] == "region_close":
                calls = event["value"] if isinstance(event["value"], list) else [event["value"]]
                self.message.setdefault(field, []).extend(calls)
                yield from (Piece(field, call) for call in calls)
            elif field in (REASONING, CONTENT) and event["type"] == "region_chunk":
                text = self.stops.feed(event["text"]) if field == CONTENT else event["text"]
                yield from self._text(field, text)

    def _text(self, field: str, text: str) -> list[Piece]:
        self.message[field] = self.message.get(field, "") + text
        return [Piece(field, text)] if text else []
