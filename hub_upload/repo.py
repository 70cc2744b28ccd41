"""What a remote-code repo consists of, worked out from a source checkpoint without loading its weights."""

import hashlib
import json
import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..configuration.configuration_common import read_json, require
from ..modeling.checkpoint import INDEX, WEIGHTS, Checkpoint, Stored
from ..modeling.checkpoint_checks import check_tensors
from ..modeling.remote_code import auto_map, code_files
from .card import REPORT, card_files
from .companions import (
    LICENCE_FILE,
    TOKENIZER_CONFIG,
    VOCABULARIES,
    check_link,
    find_companions,
    tokenizer_code,
    tokenizer_settings,
)
from .families import parse_config

# A path on the author's machine, and a pointer to code that does not come along.
DROPPED_KEYS = ("_name_or_path", "custom_pipelines")


@dataclass
class Repo:
    source: Checkpoint
    config: Any
    settings: dict[str, Any]  # the content of the new config.json
    tensors: dict[str, Stored]
    # For the card:
    repo_id: str | None = None
    base_model: str | None = None
    verification: str | Path | None = None
    _hashes: dict[str, str] = field(default_factory=dict)

    @classmethod
    def of(cls, source: str | Path, **hub: Any) -> "Repo":
        """Refuses a source that is broken, naming the file, tensor or key."""
        checkpoint = Checkpoint(source, **hub)
        settings = checkpoint.config()
        config = parse_config(settings)
        named = settings.get("transformers_weights")
        require(named in (None, WEIGHTS, INDEX), "transformers_weights", named, "only the usual file names are read")
        tensors = checkpoint.tensors()
        if tensors is None:
            raise ValueError(checkpoint.why_unreadable("safetensors weights"))
        check_tensors(config, tensors)
        find_companions(checkpoint)
        settings = {key: value for key, value in settings.items() if key not in DROPPED_KEYS}
        # Spelled out, because stock cannot derive them from every published form.
        settings |= {key: value for key in ("architectures", "layer_types") if (value := config.to_dict().get(key))}
        return cls(checkpoint, config, settings | {"auto_map": auto_map(type(config))}, tensors)

    def shards(self) -> list[str]:
        return sorted({tensor.file for tensor in self.tensors.values()})

    def weight_files(self) -> list[str]:
        return [WEIGHTS] if self.shards() == [WEIGHTS] else [*self.shards(), INDEX]

    def companion_files(self) -> list[str]:
        names, code = find_companions(self.source), tokenizer_code(self.source)
        if code is None:
            return [name for name in names if name != TOKENIZER_CONFIG]  # it is among the written files
        if clashes := code_files(self.config.model_type).keys() & code:
            raise ValueError(f"the tokenizer's code needs {min(clashes)}, a name that the model's code takes")
        return names + code

    def written_files(self) -> dict[str, str]:
        files = {"config.json": as_json(self.settings), **code_files(self.config.model_type)}
        if tokenizer_code(self.source) is None:
            # Such a source loads only without trust_remote_code, which this repo needs.
            settings = tokenizer_settings(self.source)
            files[TOKENIZER_CONFIG] = as_json({key: value for key, value in settings.items() if key != "auto_map"})
        if report := self.matching_report():
            files[REPORT] = as_json(report)
        return files | card_files(self, [*files, *self.companion_files()], report)

    def warn_of_gaps(self) -> None:
        names = self.companion_files()
        is_licensed = self.config.model_type != "exaone4" or any(map(LICENCE_FILE.fullmatch, names))
        gaps = {
            "is out of reach, so only its cached files come along": self.source.offline and not self.source.folder,
            "has no tokenizer, so the repo has none": VOCABULARIES.isdisjoint(names),
            "has no LICENSE file, and EXAONE's licence wants a copy beside the weights": not is_licensed,
        }
        for gap in filter(gaps.get, gaps):
            print(f"exaone-ernie: warning: {self.source.source} {gap}", file=sys.stderr)

    def path(self, name: str) -> Path:
        if (path := self.source.fetch(name)) is None:
            raise FileNotFoundError(f"{name} has disappeared from {self.source.source}")
        return path

    def sha256(self, name: str) -> str:
        """The Hub knows the hashes of its large files, so those are not downloaded."""
        if (remote := self.source.remote_files.get(name)) and remote.lfs:
            return remote.lfs.sha256
        if name not in self._hashes:
            with self.path(name).open("rb") as file:
                self._hashes[name] = hashlib.file_digest(file, "sha256").hexdigest()
        return self._hashes[name]

    def identity(self) -> dict[str, str]:
        """The hashes that tie measured figures to these weights, under this config."""
        settings = json.dumps({key: value for key, value in self.settings.items() if key != "auto_map"}, sort_keys=True)
        return {"config": hashlib.sha256(settings.encode()).hexdigest(), **{n: self.sha256(n) for n in self.shards()}}

    def matching_report(self) -> dict[str, Any] | None:
        """The figures from `verify`, given or lying in the source, if they were measured on these weights."""
        check_link(self.source, REPORT)
        if (path := self.verification or self.source.fetch(REPORT)) is None:
            return None
        if (report := read_json(path)).get("sha256") == self.identity():
            return report
        if self.verification:
            raise ValueError(f"{path} was measured on other weights or under another config; run verify again")
        return None


def as_json(content: dict[str, Any]) -> str:
    return json.dumps(content, indent=2, ensure_ascii=False) + "\n"
