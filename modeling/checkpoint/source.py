"""Finds the files that `from_pretrained` is pointed at.

All that come from one Hub repo come from one commit.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Self, cast

from transformers import GenerationConfig
from transformers.utils import extract_commit_hash, find_adapter_config_file

from ...configuration.configuration_common import read_json
from ..private import optional_file
from .files import HUB_ARGUMENTS, WEIGHTS, Checkpoint, HubOptions, Stored, read_header


def hub_arguments(arguments: dict[str, object]) -> HubOptions:
    return cast(
        HubOptions, {key: arguments[key] for key in HUB_ARGUMENTS if arguments.get(key) is not None}
    )


class Location:
    """A folder or a Hub repo."""

    def __init__(self, name: str | Path, hub: HubOptions) -> None:
        self.name, self.hub = str(name), hub

    def pin(self, commit: str | None) -> Self:
        if commit and not Path(self.name).is_dir():
            self.hub = self.hub | {"revision": commit}
        return self

    def another(self, name: str, revision: str | None = None) -> "Location":
        """Another repo, reached with the same token and cache."""
        return Location(name, self.hub | {"revision": revision, "subfolder": ""})

    def fetch(self, file: str) -> Path | None:
        return optional_file(self.name, file, self.hub)

    def fetch_adapter_config(self) -> Path | None:
        """An adapter's repo has no config.json, so this file is what pins it."""
        path = find_adapter_config_file(self.name, **self.hub)
        self.pin(extract_commit_hash(path, None))
        return Path(path) if path else None

    def checkpoint(self) -> Checkpoint:
        checkpoint = Checkpoint(self.name, **self.hub)
        self.pin(checkpoint.pinned.get("revision"))
        return checkpoint

    def tensors(self, variant: str | None, file: str | None) -> dict[str, Stored] | None:
        """What transformers is about to read; None if that is not in safetensors files."""
        if variant or file:
            paths = list(self._weight_files(variant, file))
            return {
                name: tensor for path in paths for name, tensor in read_header(path).items()
            } or None
        checkpoint = self.checkpoint()
        tensors = checkpoint.tensors()
        if tensors is None and "has no" not in (reason := checkpoint.why_unreadable(WEIGHTS)):
            raise ValueError(reason)
        return tensors

    def _weight_files(self, variant: str | None, file: str | None) -> Iterator[Path]:
        names = (
            [file]
            if file
            else [f"model.{variant}.safetensors", f"model.safetensors.index.{variant}.json"]
        )
        path = next(filter(None, map(self.fetch, names)), None)
        if path and path.suffix == ".json":
            yield from filter(
                None, map(self.fetch, sorted(set(read_json(path)["weight_map"].values())))
            )
        elif path and path.suffix == ".safetensors":
            yield path

    def misread_generation_config(self) -> GenerationConfig | None:
        """The settings for generation, if transformers would fail to read them and carry on
        without."""
        own_file = self.fetch("generation_config.json")
        path = own_file or self.fetch("config.json")
        if path is None or _is_plain_json(path):
            return None
        parse = GenerationConfig.from_dict if own_file else GenerationConfig.from_model_config
        return parse(read_json(path))


def _is_plain_json(path: Path) -> bool:
    try:
        return isinstance(json.loads(path.read_text(encoding="utf-8")), dict)
    except ValueError:
        return False
