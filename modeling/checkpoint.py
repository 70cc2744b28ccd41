"""Reads what a checkpoint holds from its headers alone, in a folder or on the Hub."""

import json
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import HfApi, hf_hub_download, try_to_load_from_cache
from huggingface_hub.constants import HF_HUB_OFFLINE
from huggingface_hub.errors import EntryNotFoundError, SafetensorsParsingError

from ..configuration.configuration_common import read_json

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
HUB_ARGUMENTS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")
FLOATS = ("BF16", "F16", "F32", "F64")
LARGEST_HEADER = 100_000_000  # the format's own limit
OTHER_FORMATS = {
    ".gguf": "GGUF files, which are for llama.cpp; use the original safetensors checkpoint",
    ".pdparams": "Paddle weights; use the checkpoint whose name ends in -PT",
}


class Stored(NamedTuple):
    file: str
    dtype: str  # as safetensors spells it: BF16, F32, I32 ...
    shape: tuple[int, ...]
    nbytes: int


class Checkpoint:
    def __init__(self, source: str | Path, **hub: Any) -> None:
        self.source, self.hub = str(source), {key: value for key, value in hub.items() if value}
        self.folder = Path(source, hub.get("subfolder") or "") if Path(source).is_dir() else None
        is_path = self.source.startswith((".", "/", "~")) or "\\" in self.source or self.source.count("/") > 1
        if self.folder is None and (is_path or Path(source).exists()):
            raise FileNotFoundError(f"{source} is not a folder")
        self.offline = HF_HUB_OFFLINE or bool(hub.get("local_files_only"))

    def fetch(self, name: str) -> Path | None:
        """A local path to the file, downloaded if need be; None if there is no such file."""
        if self.folder:
            return self.folder / name if (self.folder / name).is_file() else None
        try:
            return Path(hf_hub_download(self.source, name, **self.hub))
        except EntryNotFoundError as error:
            if isinstance(error, FileNotFoundError) and name == "config.json":
                raise  # the Hub could not be reached, and says why
            return None

    def file_names(self) -> list[str]:
        if self.folder:
            return sorted(path.name for path in self.folder.iterdir() if path.is_file())
        return [] if self.offline else self._api().list_repo_files(self.source, revision=self.hub.get("revision"))

    def config(self) -> dict[str, Any]:
        if path := self.fetch("config.json"):
            return read_json(path)
        raise ValueError(self.why_unreadable("config.json"))

    def why_unreadable(self, missing: str) -> str:
        suffixes = {Path(name).suffix for name in self.file_names()}
        found = next((advice for suffix, advice in OTHER_FORMATS.items() if suffix in suffixes), None)
        return f"{self.source} holds {found}" if found else f"{self.source} has no {missing}"

    def tensors(self) -> dict[str, Stored] | None:
        """Every stored tensor; None if the weights are not in safetensors files."""
        index = self.fetch(INDEX)
        if index is None or (self.folder and self.fetch(WEIGHTS)):  # as in transformers, the single file comes first
            return self._header(WEIGHTS)
        weight_map = read_json(index).get("weight_map")
        if not isinstance(weight_map, dict) or not weight_map:
            raise ValueError(f"{INDEX} has no weight_map")
        shards = sorted(set(weight_map.values()))
        if outside := [shard for shard in shards if Path(shard).name != shard]:
            raise ValueError(f"{INDEX} names {outside[0]}, which is outside the checkpoint's folder")
        tensors: dict[str, Stored] = {}
        with ThreadPoolExecutor(16) as pool:
            for shard, header in zip(shards, pool.map(self._header, shards)):
                if header is None:
                    raise ValueError(f"{shard} is listed in {INDEX} but is missing from {self.source}")
                if twice := tensors.keys() & header.keys():
                    raise ValueError(f"{min(twice)} is stored both in {tensors[min(twice)].file} and in {shard}")
                tensors |= header
        return tensors

    def _api(self) -> HfApi:
        return HfApi(token=self.hub.get("token"))

    def _in_repo(self, name: str) -> str:
        return f"{self.hub['subfolder']}/{name}" if "subfolder" in self.hub else name

    def _cached(self, name: str) -> Any:
        """A path, None if unknown, or another object if the file is known not to exist."""
        return try_to_load_from_cache(
            self.source, self._in_repo(name), self.hub.get("cache_dir"), self.hub.get("revision")
        )

    def _header(self, name: str) -> dict[str, Stored] | None:
        if self.folder:
            return read_header(self.folder / name) if (self.folder / name).is_file() else None
        cached = None if self.hub.get("force_download") else self._cached(name)
        if cached is not None or self.offline:
            return read_header(Path(cached), name) if isinstance(cached, str) else None
        api, path, revision = self._api(), self._in_repo(name), self.hub.get("revision")
        try:
            found = api.get_paths_info(self.source, path, revision=revision)
            if not found:
                return None
            header = api.parse_safetensors_file_metadata(self.source, path, revision=revision)
        except SafetensorsParsingError as error:
            raise ValueError(f"{name} is not a safetensors file, or is only a Git LFS pointer to one") from error
        ends = [tensor.data_offsets[1] for tensor in header.tensors.values()]
        if getattr(found[0], "size", 0) <= max(ends, default=0):
            raise ValueError(f"{name} is truncated")
        return {
            key: Stored(name, tensor.dtype, tuple(tensor.shape), tensor.data_offsets[1] - tensor.data_offsets[0])
            for key, tensor in header.tensors.items()
        }


def read_header(path: Path, name: str | None = None) -> dict[str, Stored]:
    name, size = name or path.name, path.stat().st_size
    with path.open("rb") as file:
        start = file.read(8)
        if start == b"version ":
            raise ValueError(f"{name} is a Git LFS pointer, not the weights; run `git lfs pull`")
        length = int.from_bytes(start, "little")
        if length > LARGEST_HEADER:
            raise ValueError(f"{name} is not a safetensors file")
        if size < 8 + length:
            raise ValueError(f"{name} is truncated: it ends inside its header")
        try:
            entries = {key: entry for key, entry in json.loads(file.read(length)).items() if key != "__metadata__"}
            spans = {key: range(*entry["data_offsets"]) for key, entry in entries.items()}
            header = {
                k: Stored(name, entry["dtype"], tuple(entry["shape"]), len(spans[k])) for k, entry in entries.items()
            }
        except (ValueError, KeyError, TypeError, AttributeError):
            raise ValueError(f"{name} is not a safetensors file") from None
    expected = 8 + length + max((span.stop for span in spans.values()), default=0)
    if size != expected:
        raise ValueError(f"{name} is {'truncated' if size < expected else 'corrupt'}: {size} bytes, not {expected}")
    return header
