"""Reads what a checkpoint holds from its headers alone, in a folder or on the Hub."""

import json
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from pathlib import Path
from typing import Any, NamedTuple

from huggingface_hub import HfApi, RepoFile, constants, hf_hub_download, hf_hub_url
from huggingface_hub.errors import HfHubHTTPError, RemoteEntryNotFoundError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff

from ..configuration.configuration_common import read_json

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
HUB_ARGUMENTS = ("cache_dir", "force_download", "local_files_only", "revision", "subfolder", "token")
FLOATS = ("BF16", "F16", "F32", "F64")
USUAL_HEADER, LARGEST_HEADER = 1 << 17, 100_000_000  # the second is the format's own limit
OTHER_FORMATS = {
    ".gguf": "GGUF files, which are for llama.cpp; use the original safetensors checkpoint",
    ".pdparams": "Paddle weights; use the checkpoint whose name ends in -PT",
}
REMEDIES = {
    "adapter_config.json": "it is a PEFT adapter, so save the result of merge_and_unload() first",
    "pytorch_model.bin": "its weights are pickles, so load it and call save_pretrained() first",
}


class Stored(NamedTuple):
    file: str
    dtype: str  # as safetensors spells it: BF16, F32, I32 ...
    shape: tuple[int, ...]
    nbytes: int


class Checkpoint:
    """Every file of a Hub source comes from one commit: the one that its config.json came from."""

    def __init__(self, source: str | Path, **hub: Any) -> None:
        self.source = str(source)
        self.hub: dict[str, Any] = {key: value for key, value in hub.items() if value or value is False}
        self.prefix = f"{Path(hub['subfolder']).as_posix()}/" if "subfolder" in self.hub else ""
        self.folder = Path(source, self.prefix) if Path(source).is_dir() else None
        is_path = self.source.startswith((".", "/", "~")) or "\\" in self.source or self.source.count("/") > 1
        if self.folder is None and (is_path or Path(source).exists()):
            raise FileNotFoundError(f"{source} is not a folder")
        self.offline = constants.HF_HUB_OFFLINE or bool(hub.get("local_files_only"))

    @cached_property
    def local_folder(self) -> Path | None:
        """The folder itself, or the commit's folder in the Hub cache, which may hold only some of the files."""
        try:
            return self.folder or Path(hf_hub_download(self.source, "config.json", **self.hub)).parent
        except RemoteEntryNotFoundError:
            return None

    @property
    def revision(self) -> str | None:
        """The commit of a Hub source, after which the cache names its folder."""
        if self.local_folder is None:
            return self.hub.get("revision")
        return self.local_folder.parts[-1 - self.prefix.count("/")]

    @property
    def pinned(self) -> dict[str, Any]:
        """The Hub arguments that reach this very commit."""
        return self.hub if self.folder else self.hub | {"revision": self.revision}

    @cached_property
    def remote_files(self) -> dict[str, RepoFile]:
        """Empty for a folder, and where the Hub is out of reach: `offline` then says so."""
        if self.folder or self.offline:
            return {}
        api, revision = HfApi(token=self.hub.get("token")), self.revision
        try:
            entries = list(api.list_repo_tree(self.source, recursive=True, revision=revision))
        except HfHubHTTPError:
            raise
        except Exception:  # their classes come from an HTTP library that differs between versions of the client
            self.offline = True
            return {}
        files = (entry for entry in entries if isinstance(entry, RepoFile) and entry.path.startswith(self.prefix))
        return {file.path.removeprefix(self.prefix): file for file in files}

    def at_hand(self, name: str) -> Path | None:
        """A local path to the file, if that takes no download."""
        return self.local_folder / name if self.local_folder and (self.local_folder / name).is_file() else None

    def fetch(self, name: str) -> Path | None:
        """A local path to the file, downloaded if need be; None if there is no such file."""
        if (path := self.at_hand(name)) or name not in self.remote_files:
            return path
        return Path(hf_hub_download(self.source, name, **self.pinned))

    def file_names(self) -> list[str]:
        """Without the Hub's listing, subfolders are searched one level deep."""
        if self.remote_files or not (folder := self.local_folder):
            return sorted(self.remote_files)
        paths = (*folder.glob("*"), *folder.glob("*/*"))
        return sorted(path.relative_to(folder).as_posix() for path in paths if path.is_file())

    def config(self) -> dict[str, Any]:
        if path := self.at_hand("config.json"):
            return read_json(path)
        raise ValueError(self.why_unreadable("config.json"))

    def why_unreadable(self, missing: str) -> str:
        names = self.file_names()
        remedies = [remedy for start, remedy in REMEDIES.items() if any(name.startswith(start) for name in names)]
        for suffix, advice in OTHER_FORMATS.items():
            if not remedies and any(name.endswith(suffix) for name in names):
                return f"{self.source} holds {advice}"
        place = " in the cache, and the Hub is out of reach" if self.offline and not self.folder else ""
        return ": ".join([f"{self.source} has no {missing}{place}", *remedies[:1]])

    def tensors(self) -> dict[str, Stored] | None:
        """Every stored tensor; None if the weights are not in safetensors files. Cached weights need no listing."""
        # As in transformers, the single file comes first.
        is_single = self.at_hand(WEIGHTS) or (not self.at_hand(INDEX) and WEIGHTS in self.remote_files)
        if is_single or (index := self.fetch(INDEX)) is None:
            return self._header(WEIGHTS)
        weight_map = read_json(index).get("weight_map")
        if not isinstance(weight_map, dict) or not weight_map:
            raise ValueError(f"{INDEX} has no weight_map")
        shards = sorted(set(map(str, weight_map.values())))
        for shard in shards:
            if Path(shard).name != shard or shard.startswith(".") or not shard.endswith(".safetensors"):
                raise ValueError(f"{INDEX} names {shard}, which is not a safetensors file in the checkpoint's folder")
            if not self.at_hand(shard) and shard not in self.remote_files:
                raise ValueError(f"{shard} is listed in {INDEX}, but {self.why_unreadable('such file')}")
        tensors: dict[str, Stored] = {}
        with ThreadPoolExecutor(16) as pool:
            for shard, header in zip(shards, pool.map(self._header, shards)):
                assert header is not None
                if twice := tensors.keys() & header.keys():
                    raise ValueError(f"{min(twice)} is stored both in {tensors[min(twice)].file} and in {shard}")
                tensors |= header
        return tensors

    def _header(self, name: str) -> dict[str, Stored] | None:
        path = self.at_hand(name)
        if path and not (self.hub.get("force_download") and name in self.remote_files):
            return read_header(path)
        if name in self.remote_files:
            return parse_header(name, self.remote_files[name].size, partial(self._first_bytes, name))
        return None

    def _first_bytes(self, name: str, count: int) -> bytes:
        """The client's own header reader does not tell the header's length, which a check for truncation needs."""
        url = hf_hub_url(self.source, self.prefix + name, revision=self.revision)
        headers = build_hf_headers(token=self.hub.get("token")) | {"range": f"bytes=0-{count - 1}"}
        response = http_backoff("GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT)
        hf_raise_for_status(response)
        return response.content


def read_header(path: Path) -> dict[str, Stored]:
    def first_bytes(count: int) -> bytes:
        with path.open("rb") as file:
            return file.read(count)

    return parse_header(path.name, path.stat().st_size, first_bytes)


def parse_header(name: str, size: int, first_bytes: Callable[[int], bytes]) -> dict[str, Stored]:
    start = first_bytes(min(size, USUAL_HEADER)) if size else b""
    if start.startswith(b"version "):
        raise ValueError(f"{name} is a Git LFS pointer, not the weights; run `git lfs pull`")
    end = 8 + int.from_bytes(start[:8], "little")
    if end > LARGEST_HEADER:
        raise ValueError(f"{name} is not a safetensors file")
    if size < end:
        raise ValueError(f"{name} is truncated: it ends inside its header")
    text = (start if end <= len(start) else first_bytes(end))[8:end]
    try:
        entries = {key: entry for key, entry in json.loads(text).items() if key != "__metadata__"}
        spans = {key: range(*entry["data_offsets"]) for key, entry in entries.items()}
        header = {k: Stored(name, entry["dtype"], tuple(entry["shape"]), len(spans[k])) for k, entry in entries.items()}
    except (ValueError, KeyError, TypeError, AttributeError):
        raise ValueError(f"{name} is not a safetensors file") from None
    expected = end + max((span.stop for span in spans.values()), default=0)
    if size != expected:
        raise ValueError(f"{name} is {'truncated' if size < expected else 'corrupt'}: {size} bytes, not {expected}")
    return header
