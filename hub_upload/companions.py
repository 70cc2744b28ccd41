"""Which files go with the weights.

A training folder also holds optimiser state, pickles and credentials.
"""

import codecs
import json
import re
from dataclasses import dataclass, field

from transformers import GenerationConfig

from ..configuration.configuration_common import Json, read_json
from ..modeling.checkpoint.files import Checkpoint
from .response_formats import response_template
from .source import Source

TOKENIZER_CONFIG, GENERATION_CONFIG = "tokenizer_config.json", "generation_config.json"
TEMPLATE = "chat_template.jinja"
SIBLING_IMPORT = re.compile(r"^\s*from \.(\w+) import", re.MULTILINE)
VOCABULARIES = {"tokenizer.json", "tokenizer.model", "vocab.json"}
TOKENIZER_FILE = re.compile(
    r"(tokenizer|tokenizer_config|special_tokens_map|added_tokens|"
    r"vocab)\.json|tokenizer\.model|merges\.txt"
)
TEMPLATE_FILE = re.compile(
    r"chat_template\.(json|jinja)|additional_chat_templates/[^./][^/]*\.jinja"
)
LICENCE_FILE = re.compile(r"LICEN[SC]E(\.txt|\.md)?", re.IGNORECASE)
OTHER_FILE = re.compile(r"generation_config\.json|NOTICE(\.txt|\.md)?")
CACHED_BLOB = re.compile(r".*/blobs/(\w+/)?[0-9a-f]{40,64}")


@dataclass
class Companions:
    copied: dict[str, Source]  # each file, and where it comes from
    # Those that stock could not use as they are.
    written: dict[str, str] = field(default_factory=dict)
    tokenizer_settings: Json = field(default_factory=dict)

    @classmethod
    def of(cls, source: Source, target: Source | None = None) -> "Companions":
        """The source's files, and those of the repo that it goes into where it brings none."""
        own = _matching(source, TOKENIZER_FILE, TEMPLATE_FILE, LICENCE_FILE, OTHER_FILE)
        companions = cls(_staying(target, source) | own if target else own)
        for name in list(companions.copied):
            if name.endswith((".json", ".jinja")) or name == "merges.txt":
                companions._make_readable(name)
        if origin := own.get(TOKENIZER_CONFIG) or target:
            companions._add_tokenizer_settings(origin, target)
        return companions

    @property
    def names(self) -> list[str]:
        return sorted([*self.copied, *self.written])

    @property
    def has_tokenizer(self) -> bool:
        return not VOCABULARIES.isdisjoint(self.names)

    @property
    def has_default_template(self) -> bool:
        if any(name.endswith(".jinja") for name in self.names):  # files hide the settings' template
            return TEMPLATE in self.names
        embedded = self.tokenizer_settings.get("chat_template")
        if isinstance(embedded, list):
            return any(template["name"] == "default" for template in embedded)
        return bool(embedded)

    @property
    def licence_file(self) -> str | None:
        return next(filter(LICENCE_FILE.fullmatch, self.names), None)

    def _rewrite(self, name: str, text: str) -> None:
        self.copied.pop(name, None)
        self.written[name] = text

    def _make_readable(self, name: str) -> None:
        """Stock reads only plain UTF-8, and drops a generation config that it cannot read."""
        path = self.copied[name].path(name)
        content = path.read_bytes()
        if name.endswith(".json"):
            settings = read_json(path)
            if name == GENERATION_CONFIG:
                _check_generation(settings)
        if (text := decoded(content, name)).encode() != content:
            self._rewrite(name, text)

    def _template(self) -> object:
        if TEMPLATE in self.copied:
            return read_text(self.copied[TEMPLATE], TEMPLATE)
        return self.written.get(TEMPLATE) or self.tokenizer_settings.get("chat_template")

    def _add_tokenizer_settings(self, origin: Source, target: Source | None) -> None:
        stored = tokenizer_settings(origin)
        settings = self.tokenizer_settings = dict(stored)
        has_template = settings.get("chat_template") or TEMPLATE in self.names
        if (
            target
            and not has_template
            and (kept := tokenizer_settings(target).get("chat_template"))
        ):
            settings["chat_template"] = kept
        if not settings.get("response_template") and (
            parsing := response_template(self._template())
        ):
            settings["response_template"] = parsing
        if (code := tokenizer_code(origin)) is None:
            del settings["auto_map"]  # it would fail under trust_remote_code, which this repo needs
        self.copied |= dict.fromkeys(code or (), origin)
        if settings != stored:
            self._rewrite(TOKENIZER_CONFIG, as_json(settings))


def _matching(source: Source, *rules: re.Pattern[str]) -> dict[str, Source]:
    names = [name for name in source.file_names() if any(rule.fullmatch(name) for rule in rules)]
    for name in names:
        check_link(source, name)
    return dict.fromkeys(names, source)


def _staying(target: Source, source: Source) -> dict[str, Source]:
    """The target's files, but for those that would mix with the source's tokenizer or hide its
    template."""
    rules = [LICENCE_FILE, OTHER_FILE]
    if VOCABULARIES.isdisjoint(source.file_names()):
        rules.append(TOKENIZER_FILE)
    if not tokenizer_settings(source).get("chat_template"):
        rules.append(TEMPLATE_FILE)
    return _matching(target, *rules)


def _check_generation(settings: Json) -> None:
    try:
        GenerationConfig.from_dict(dict(settings))
    except (ValueError, TypeError) as error:
        raise ValueError(f"{GENERATION_CONFIG} cannot be loaded: {error}") from None


def check_link(source: Checkpoint, name: str) -> None:
    """A link may lead to a file of the same name, or into a Hub cache, and nowhere else."""
    if source.folder and (path := source.folder / name).is_symlink():
        target = path.resolve()
        if target.name != path.name and not CACHED_BLOB.fullmatch(target.as_posix()):
            raise ValueError(
                f"{path} is a link to another file, {target}; if that is meant, "
                "put a copy in its place"
            )


def decoded(content: bytes, name: str) -> str:
    is_utf16 = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    fallback = "utf-16" if is_utf16 else "utf-8-sig"
    try:
        return content.decode(json.detect_encoding(content) if name.endswith(".json") else fallback)
    except UnicodeDecodeError:
        raise ValueError(f"{name} is neither UTF-8 nor UTF-16; save it as UTF-8") from None


def read_text(source: Source, name: str) -> str | None:
    check_link(source, name)
    path = source.fetch(name)
    return decoded(path.read_bytes(), name).replace("\r\n", "\n") if path else None


def as_json(content: Json) -> str:
    return json.dumps(content, indent=2, ensure_ascii=False) + "\n"


def tokenizer_settings(source: Source) -> Json:
    path = source.fetch(TOKENIZER_CONFIG)
    return read_json(path) if path else {}


def tokenizer_code(source: Source) -> list[str] | None:
    """The files that the tokenizer's `auto_map` needs from this source; None if it lacks one."""
    auto_map = tokenizer_settings(source).get("auto_map") or {}
    classes = (auto_map.get("AutoTokenizer") or ()) if isinstance(auto_map, dict) else auto_map
    # "--" names another repo.
    modules = [name.partition(".")[0] for name in classes if name and "--" not in name]
    for module in modules:
        text = read_text(source, f"{module}.py") if module.isidentifier() else None
        if text is None:
            return None
        modules += set(SIBLING_IMPORT.findall(text)).difference(modules)
    return sorted({f"{module}.py" for module in modules})
