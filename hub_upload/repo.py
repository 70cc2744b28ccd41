"""What a remote-code repo consists of, worked out from a checkpoint without loading its weights."""

import hashlib
import json
import sys
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Unpack

from transformers import PreTrainedConfig

from ..configuration.configuration_common import Json, read_json, require
from ..modeling.bundle import code_files
from ..modeling.checkpoint.code import auto_map
from ..modeling.checkpoint.files import ADAPTER_CONFIG, CONFIG, INDEX, WEIGHTS, HubOptions, Stored
from .adapters import ADAPTER_WEIGHTS, BASE, adapter_beside_weights
from .card import REPORT, card_files
from .companions import Companions, as_json, check_link, decoded
from .families import parse_config
from .preflight import check_weights
from .source import Source

# A path on the author's machine, and a pointer to code that does not come along.
DROPPED_KEYS = ("_name_or_path", "custom_pipelines")


@dataclass
class Repo:
    source: Source
    config: PreTrainedConfig
    settings: Json  # the content of the new config.json
    tensors: dict[str, Stored]
    adapter: Json | None  # the content of adapter_config.json
    # Where it goes on the Hub, and what is there now:
    repo_id: str | None = None
    target: Source | None = None
    # For the card:
    base_model: str | None = None
    verification: str | Path | None = None

    @classmethod
    def of(cls, location: str | Path, **hub: Unpack[HubOptions]) -> "Repo":
        """Refuses a source that is broken, naming the file, tensor or key."""
        source = Source(location, **hub)
        settings = source.config()
        config = parse_config(settings)
        named = settings.get("transformers_weights")
        require(
            named in (None, WEIGHTS, INDEX),
            "transformers_weights",
            named,
            "only the usual file names are read",
        )
        if (tensors := source.tensors()) is None:
            raise ValueError(source.why_unreadable("safetensors weights"))
        check_weights(config, tensors)
        adapter = adapter_beside_weights(source)
        settings = {key: value for key, value in settings.items() if key not in DROPPED_KEYS}
        if not settings.get("quantization_config"):
            settings.pop("quantization_config", None)  # stock fails on an empty one
        # Spelled out, because stock cannot derive them from every published form.
        settings |= {
            key: value
            for key in ("architectures", "layer_types")
            if (value := config.to_dict().get(key))
        }
        return cls(
            source, config, settings | {"auto_map": auto_map(type(config))}, tensors, adapter
        )

    @cached_property
    def companions(self) -> Companions:
        companions = Companions.of(self.source, self.target)
        if clashes := code_files(self.config).keys() & companions.names:
            raise ValueError(
                f"the tokenizer's code needs {min(clashes)}, a name that the model's code takes"
            )
        return companions

    def shards(self) -> list[str]:
        return sorted({tensor.file for tensor in self.tensors.values()})

    def weight_files(self) -> list[str]:
        return [*self.shards(), ADAPTER_WEIGHTS] if self.adapter else self.shards()

    def copied_files(self) -> dict[str, Source]:
        """The files that come along unchanged, and where each comes from."""
        return self.companions.copied | dict.fromkeys(self.weight_files(), self.source)

    def written_files(self) -> dict[str, str]:
        """All the others, but for the index of the weights."""
        files = {CONFIG: as_json(self.settings), **code_files(self.config)}
        files |= self.companions.written
        if self.adapter:
            # From the Hub, transformers applies an adapter to the repo that it names.
            own_base = {BASE: self.repo_id} if self.repo_id else {}
            files[ADAPTER_CONFIG] = as_json(self.adapter | own_base)
        if report := self.matching_report():
            files[REPORT] = as_json(report)
        return files | card_files(self, [*files, *self.companions.copied], report)

    def index_file(self) -> dict[str, str]:
        """The source's index, if it has one, in the form that stock reads."""
        if self.shards() == [WEIGHTS]:
            return {}
        path = self.source.path(INDEX)
        if isinstance((index := read_json(path)).get("metadata"), dict):
            return {INDEX: decoded(path.read_bytes(), INDEX)}
        total = sum(tensor.nbytes for tensor in self.tensors.values())
        return {INDEX: as_json(index | {"metadata": {"total_size": total}})}

    def warn_of_gaps(self) -> None:
        is_licensed = self.config.model_type != "exaone4" or self.companions.licence_file
        gaps = {
            "is out of reach, so only its cached files come along": self.source.offline,
            "has no tokenizer, so the repo has none": not self.companions.has_tokenizer,
            "has no LICENSE file, which EXAONE's licence wants beside it": not is_licensed,
        }
        for gap in filter(gaps.get, gaps):
            print(f"exaone-ernie: warning: {self.source.source} {gap}", file=sys.stderr)

    def identity(self) -> dict[str, str]:
        """The hashes that tie measured figures to these weights, under this config."""
        hashes = {"config": _hash_without(self.settings, "auto_map")}
        if self.adapter:
            hashes["adapter_config"] = _hash_without(self.adapter, BASE)
        return hashes | {name: self.source.sha256(name) for name in self.weight_files()}

    def matching_report(self) -> Json | None:
        """The figures from `verify`, given or found, if they were measured on these weights."""
        if self.verification:
            if (report := read_json(self.verification)).get("sha256") == self.identity():
                return report
            raise ValueError(
                f"{self.verification} was measured on other weights or "
                "under another config; run verify again"
            )
        for origin in filter(None, (self.source, self.target)):
            check_link(origin, REPORT)
            if (path := origin.fetch(REPORT)) and (report := read_json(path)).get(
                "sha256"
            ) == self.identity():
                return report
        return None


def _hash_without(settings: Json, key: str) -> str:
    kept = {name: value for name, value in settings.items() if name != key}
    return hashlib.sha256(json.dumps(kept, sort_keys=True).encode()).hexdigest()
