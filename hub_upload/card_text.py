"""Tells the generated part of a model card from the user's, so that ours can be replaced.

Two comments enclose our part. The first lists a fingerprint of each paragraph, which shows what
the user has added or changed in between. The second lists the files that were written.
"""

import hashlib
import re
from collections.abc import Iterable
from dataclasses import dataclass, replace
from urllib.parse import quote, unquote

from huggingface_hub.repocard import REGEX_YAML_BLOCK

from .card_unmarked import is_generated

OPENING = (
    "<!-- exaone-ernie renews the part below. Text that you add to this card is kept. "
    "Paragraphs: {} -->"
)
CLOSING = "<!-- exaone-ernie wrote: {} -->"
# A code block is one paragraph, blank lines and all.
PARAGRAPH = re.compile(r"(?:^```.*\n(?:.*\n)*?```.*\n|^[ \t]*\S.*\n)+", re.MULTILINE)


@dataclass(frozen=True)
class Card:
    """A card without its generated part."""

    header: str  # YAML
    above: str
    below: str = ""
    is_ours: bool = False
    files: frozenset[str] = frozenset()

    @classmethod
    def parse(cls, text: str) -> "Card":
        found = REGEX_YAML_BLOCK.search(text)
        header, body = (found[2], text[found.end() :]) if found else ("", text)
        opening, closing = _find(OPENING, body), _find(CLOSING, body)
        if not opening and not closing:
            return cls(header, _joined(body))
        above, rest = (body[: opening.start()], body[opening.end() :]) if opening else ("", body)
        closing = _find(CLOSING, rest)
        inside, below = (rest[: closing.start()], rest[closing.end() :]) if closing else (rest, "")

        parts = paragraphs(inside)
        if opening:
            is_ours = [fingerprint(part) in opening[1].split() for part in parts]
        else:
            is_ours = [is_generated(part, header) for part in parts]
        # What the user wrote inside our part moves out of it: up if it came first, else down.
        first = is_ours.index(True) if any(is_ours) else len(parts)
        later = [part for part, ours in zip(parts[first:], is_ours[first:]) if not ours]
        files = frozenset(map(unquote, closing[1].split() if closing else ()))
        return cls(header, _joined(above, *parts[:first]), _joined(*later, below), True, files)

    def with_text_of(self, other: "Card") -> "Card":
        """This card, and the other's paragraphs that it lacks."""
        known = set(map(fingerprint, paragraphs(self.above) + paragraphs(self.below)))

        def extended(text: str, more: str) -> str:
            new = [part for part in paragraphs(more) if fingerprint(part) not in known]
            return _joined(text, more) if new == paragraphs(more) else _joined(text, *new)

        return replace(
            self, above=extended(self.above, other.above), below=extended(self.below, other.below)
        )

    def around(self, generated: str, files: Iterable[str]) -> str:
        """The whole card. `Card.parse(old).around(new, files)` changes nothing but our part."""
        header = f"---\n{self.header}\n---" if self.header else ""
        opening = OPENING.format(" ".join(map(fingerprint, paragraphs(generated))))
        closing = CLOSING.format(" ".join(map(quote, sorted(files))))
        return _joined(header, self.above, opening, generated, closing, self.below) + "\n"


def paragraphs(text: str) -> list[str]:
    return PARAGRAPH.findall(text + "\n")


def fingerprint(paragraph: str) -> str:
    """It survives an editor that wraps lines or trims spaces."""
    return hashlib.sha256(" ".join(paragraph.split()).encode()).hexdigest()[:8]


def _find(comment: str, text: str) -> re.Match[str] | None:
    return re.search("(.*?)".join(map(re.escape, comment.split("{}"))), text)


def _joined(*texts: str) -> str:
    return "\n\n".join(text.strip("\n") for text in texts if text.strip())
