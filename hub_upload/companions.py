"""Which of a source's files come along. A training folder also holds optimiser state, pickles and credentials."""

import re
from typing import Any

from ..configuration.configuration_common import read_json
from ..modeling.checkpoint import Checkpoint
from ..modeling.remote_code import SIBLING_IMPORT

TOKENIZER_CONFIG = "tokenizer_config.json"
VOCABULARIES = {"tokenizer.json", "tokenizer.model", "vocab.json"}
TOKENIZER_FILE = re.compile(
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|vocab|chat_template)\.json"
    r"|tokenizer\.model|merges\.txt|chat_template\.jinja|additional_chat_templates/[^./][^/]*\.jinja"
)
LICENCE_FILE = re.compile(r"LICEN[SC]E(\.txt|\.md)?", re.IGNORECASE)
OTHER_FILE = re.compile(r"generation_config\.json|NOTICE(\.txt|\.md)?")
CACHED_BLOB = re.compile(r".*/blobs/(\w+/)?[0-9a-f]{40,64}")


def find_companions(source: Checkpoint) -> list[str]:
    rules = TOKENIZER_FILE, LICENCE_FILE, OTHER_FILE
    names = [name for name in source.file_names() if any(rule.fullmatch(name) for rule in rules)]
    for name in names:
        check_link(source, name)
    return names


def check_link(source: Checkpoint, name: str) -> None:
    """A link may lead to a file of the same name, or into a Hub cache, and nowhere else."""
    if source.folder and (path := source.folder / name).is_symlink():
        target = path.resolve()
        if target.name != path.name and not CACHED_BLOB.fullmatch(target.as_posix()):
            raise ValueError(f"{path} is a link to another file, {target}; if that is meant, put a copy in its place")


def read_text(source: Checkpoint, name: str) -> str | None:
    check_link(source, name)
    path = source.fetch(name)
    return None if path is None else path.read_text(encoding="utf-8-sig", errors="replace")


def tokenizer_settings(source: Checkpoint) -> dict[str, Any]:
    path = source.fetch(TOKENIZER_CONFIG)
    return {} if path is None else read_json(path)


def tokenizer_code(source: Checkpoint) -> list[str] | None:
    """The files that the tokenizer's `auto_map` needs from this source; None if the source lacks one of them."""
    auto_map = tokenizer_settings(source).get("auto_map") or {}
    classes = (auto_map.get("AutoTokenizer") or ()) if isinstance(auto_map, dict) else auto_map
    modules = [name.partition(".")[0] for name in classes if name and "--" not in name]  # "--" names another repo
    for module in modules:
        text = read_text(source, f"{module}.py") if module.isidentifier() else None
        if text is None:
            return None
        modules += set(SIBLING_IMPORT.findall(text)).difference(modules)
    return sorted({f"{module}.py" for module in modules})
