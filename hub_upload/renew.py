"""Tells whether a repo's code is this release's, and replaces it in place if it is not."""

import hashlib
import json
import tempfile
from collections.abc import Iterator
from dataclasses import replace
from functools import partial
from importlib.resources import files
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import CommitOperationAdd, CommitOperationDelete, HfApi

from ..configuration.version import __version__
from ..modeling.bundle import code_files
from ..modeling.checkpoint.code import (
    CODE_FILE,
    MODEL_MODULE,
    auto_map,
    check_replaceable,
    is_unedited,
    our_module,
    renewed_auto_map,
)
from ..modeling.checkpoint.files import CONFIG
from ..modeling.hf.saving import replace_files, write_files
from .card import CARD, SOURCE_CARD, generated
from .card_metadata import metadata
from .card_text import Card
from .companions import SIBLING_IMPORT, as_json, read_text
from .families import parse_config
from .hub_errors import retrying
from .repo import Repo
from .source import Source

# The SHA-256 of each file that version 0.1 published. They have no header to know them by.
FLAT_FILES: dict[str, str] = json.loads((files(__package__) / "code_0.1.json").read_bytes())


class Changes(NamedTuple):
    written: dict[str, str]
    deleted: list[str]


def code_verdict(source: Source) -> tuple[bool, str]:
    """Whether all the code that loading the model would run is this release's.

    None of it is run.
    """
    settings = source.config()
    if not settings.get("auto_map"):
        return False, f"{source.source} has no code of its own."
    config, release = parse_config(settings), f"exaone-ernie {__version__}"
    differences = [
        name for name, text in code_files(config).items() if _content(source, name) != text.encode()
    ]
    if settings["auto_map"] != auto_map(type(config)):
        differences.insert(0, f"the auto_map of {CONFIG}")
    differences += [name for name in source.file_names() if name.startswith("custom_generate/")]
    if differences:
        more = f" and {len(differences) - 1} more" if len(differences) > 1 else ""
        return False, f"The model's code is not that of {release}: {differences[0]}{more} differ."
    return True, f"The model's code is that of {release}, byte for byte."


def renew(model: str | Path, revision: str | None = None) -> None:
    """Changes the code, the `auto_map` and our part of the card, and nothing else."""
    changes = retrying(partial(_renew, model, revision))
    if changes.written or changes.deleted:
        print(f"Wrote {len(changes.written)} files and removed {len(changes.deleted)}.")
    print(f"{model} has the code of exaone-ernie {__version__}.")


def _renew(model: str | Path, branch: str | None) -> Changes:
    source = Source(model, revision=branch)
    source.require_listing()
    changes = _changes(source)
    if not (changes.written or changes.deleted):
        return changes
    if source.folder:
        staging = Path(tempfile.mkdtemp(dir=source.folder, prefix=".renewing-"))
        write_files(changes.written, staging)
        replace_files(source.folder, staging, list(changes.written), changes.deleted)
        return changes
    additions = [CommitOperationAdd(name, text.encode()) for name, text in changes.written.items()]
    deletions = [CommitOperationDelete(name, is_folder=False) for name in changes.deleted]
    HfApi().create_commit(
        source.source,
        [*additions, *deletions],
        commit_message=f"Renew the code with exaone-ernie {__version__}",
        revision=branch,
        parent_commit=source.revision and source.revision[:40],  # as in `push`
    )
    return changes


def _changes(source: Source) -> Changes:
    settings = source.config()
    config, pointers = parse_config(settings), settings.get("auto_map") or {}
    if (module := our_module(pointers)) is None:
        raise ValueError(f"{source.source} has no code of ours to renew; use `build` or `push`")
    code = code_files(config)
    for name, text in code.items():
        if (content := _content(source, name)) is not None:
            check_replaceable(name, content, text)
    if module != MODEL_MODULE:
        for name in _imported_by(source, [f"{module}.py"]):
            if not _is_flat_file(source, name):
                raise FileExistsError(
                    f"{name} was edited, and renewing would lose that; move it away first"
                )

    written = dict(code)
    if (renewed := renewed_auto_map(pointers, type(config))) != pointers:
        written[CONFIG] = as_json(settings | {"auto_map": renewed})
    deleted = _outdated(source, set(code))
    if card := _renewed_card(source, set(code), deleted):
        written[CARD] = card
    return Changes(
        {n: text for n, text in written.items() if _content(source, n) != text.encode()}, deleted
    )


def _outdated(source: Source, current: set[str]) -> list[str]:
    """Our earlier files, but for those that the user's own code imports."""
    scripts = [name for name in source.file_names() if name.endswith(".py") and "/" not in name]
    ours = {
        name
        for name in scripts
        if _is_flat_file(source, name)
        or (CODE_FILE.fullmatch(name) and is_unedited(_content(source, name) or b""))
    }
    needed = _imported_by(source, [name for name in scripts if name not in ours | current])
    return sorted(ours - current - set(needed))


def _renewed_card(source: Source, code: set[str], deleted: list[str]) -> str | None:
    card = Card.parse(read_text(source, CARD) or "")
    if not card.is_ours:
        return None
    repo = replace(
        Repo.of(source.source, **source.pinned), repo_id=None if source.folder else source.source
    )
    has_source_card = SOURCE_CARD in source.file_names()
    part = generated(
        repo, metadata(repo, card, Card("", "")), repo.matching_report(), has_source_card
    )
    return card.around(part, card.files.difference(deleted) | code)


def _imported_by(source: Source, names: list[str]) -> Iterator[str]:
    """These files and all that they import, as far as they exist."""
    for name in (queue := list(names)):
        if (content := _content(source, name)) is not None:
            yield name
            siblings = {
                f"{module}.py"
                for module in SIBLING_IMPORT.findall(content.decode(errors="replace"))
            }
            queue += sorted(siblings.difference(queue))


def _is_flat_file(source: Source, name: str) -> bool:
    content = (_content(source, name) or b"").replace(b"\r\n", b"\n") if name in FLAT_FILES else b""
    return hashlib.sha256(content).hexdigest() == FLAT_FILES.get(name)


def _content(source: Source, name: str) -> bytes | None:
    path = source.fetch(name)
    return None if path is None else path.read_bytes()
