"""Reads what a checkpoint holds from its files' headers. Hub files come through transformers."""

import re
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cached_property
from math import prod
from pathlib import Path
from typing import NamedTuple, TypedDict, Unpack

from safetensors import SafetensorError, safe_open
from transformers.utils import cached_file

from ...configuration.configuration_common import Json, read_json
from ..private import optional_file

CONFIG, ADAPTER_CONFIG = "config.json", "adapter_config.json"
WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
FLOATS = ("BF16", "F16", "F32", "F64")
OTHER_FORMATS = {
    ".gguf": "GGUF files, which are for llama.cpp; use the original safetensors checkpoint",
    ".pdparams": "Paddle weights; use the checkpoint whose name ends in -PT",
}
REMEDIES = {
    ADAPTER_CONFIG: "it is a PEFT adapter, so save the result of merge_and_unload() first",
    "pytorch_model.bin": "its weights are pickles, so load it and call save_pretrained() first",
}


class HubOptions(TypedDict, total=False):
    """The arguments of `from_pretrained` that say where its files come from."""

    cache_dir: str | Path | None
    force_download: bool
    local_files_only: bool
    revision: str | None
    subfolder: str | None
    token: str | bool | None


HUB_ARGUMENTS = tuple(HubOptions.__annotations__)


class Stored(NamedTuple):
    file: str
    dtype: str  # as safetensors spells it: BF16, F32, I32 ...
    shape: tuple[int, ...]
    nbytes: int

    @classmethod
    def of(cls, file: str, dtype: str, shape: list[int]) -> "Stored":
        bits = re.search(r"\d+", dtype)  # only BOOL does not name its width
        return cls(file, dtype, tuple(shape), prod(shape) * (int(bits[0]) if bits else 8) // 8)


class Checkpoint:
    """Every file of a Hub source comes from one commit: the one that its config came from."""

    def __init__(self, source: str | Path, **hub: Unpack[HubOptions]) -> None:
        self.source, self.hub = str(source), hub
        subfolder = hub.get("subfolder")
        self.prefix = f"{Path(subfolder).as_posix()}/" if subfolder else ""
        self.folder = Path(source, self.prefix) if Path(source).is_dir() else None
        is_path = (
            self.source.startswith((".", "/", "~"))
            or "\\" in self.source
            or self.source.count("/") > 1
        )
        if self.folder is None and (is_path or Path(source).exists()):
            raise FileNotFoundError(f"{source} is not a folder")

    @cached_property
    def local_folder(self) -> Path | None:
        """The folder itself, or the commit's folder in the Hub cache, which may lack some files."""
        if self.folder:
            return self.folder
        path = optional_file(self.source, CONFIG, self.hub)
        path = path or optional_file(self.source, ADAPTER_CONFIG, self.hub)
        # Asked for outright, transformers says why if the Hub is out of reach.
        path = path or cached_file(self.source, CONFIG, **self.hub)
        return Path(path).parent if path else None

    @property
    def revision(self) -> str | None:
        """The commit of a Hub source, after which the cache names its folder."""
        if self.folder or self.local_folder is None:
            return self.hub.get("revision")
        return self.local_folder.parts[-1 - self.prefix.count("/")]

    @property
    def pinned(self) -> HubOptions:
        """The Hub arguments that reach this very commit."""
        return self.hub if self.folder else {**self.hub, "revision": self.revision}

    def at_hand(self, name: str) -> Path | None:
        """A local path to the file, if that takes no download."""
        if self.local_folder and (self.local_folder / name).is_file():
            return self.local_folder / name
        return None

    def fetch(self, name: str) -> Path | None:
        """A local path to the file, downloaded if need be; None if there is no such file."""
        path = self.at_hand(name)
        if self.folder or (path and not self.hub.get("force_download")):
            return path
        return optional_file(self.source, name, self.pinned)

    def file_names(self) -> list[str]:
        """The files at hand. Subfolders are searched one level deep."""
        if not (folder := self.local_folder):
            return []
        paths = (*folder.glob("*"), *folder.glob("*/*"))
        return sorted(path.relative_to(folder).as_posix() for path in paths if path.is_file())

    def config(self) -> Json:
        if path := self.at_hand(CONFIG):
            return read_json(path)
        raise ValueError(self.why_unreadable(CONFIG))

    def why_unreadable(self, missing: str) -> str:
        names = self.file_names()
        lack = f"{self.source} has no {missing}{self._where_sought()}"
        for start, remedy in REMEDIES.items():
            if any(name.startswith(start) for name in names):
                return f"{lack}: {remedy}"
        for suffix, advice in OTHER_FORMATS.items():
            if any(name.endswith(suffix) for name in names):
                return f"{self.source} holds {advice}"
        return lack

    def _where_sought(self) -> str:
        return "" if self.folder else " that is cached or could be downloaded"

    def tensors(self) -> dict[str, Stored] | None:
        """Every stored tensor; None if the weights are not in safetensors files."""
        # As in transformers, the single file comes first. A cached index shows that there is none.
        may_be_single = self.at_hand(WEIGHTS) or not self.at_hand(INDEX)
        if may_be_single and (header := self.header(WEIGHTS)) is not None:
            return header
        if (index := self.fetch(INDEX)) is None:
            return None
        shards = shards_in(index)
        # One by one, because a download of several files first needs the Hub's listing.
        with ThreadPoolExecutor(8) as pool:
            headers = list(pool.map(self.header, shards))
        tensors: dict[str, Stored] = {}
        for shard, header in zip(shards, headers):
            if header is None:
                raise ValueError(
                    f"{shard} is listed in {INDEX}, but {self.why_unreadable('such file')}"
                )
            if twice := min(tensors.keys() & header.keys(), default=None):
                raise ValueError(f"{twice} is stored both in {tensors[twice].file} and in {shard}")
            tensors |= header
        return tensors

    def header(self, name: str) -> dict[str, Stored] | None:
        """The tensors of one safetensors file; None if there is no such file."""
        if path := self.at_hand(name):
            # Only a broken file is worth a forced download ahead of transformers' own.
            with suppress(ValueError):
                return read_header(path)
        path = self.fetch(name)
        return read_header(path) if path else None


def shards_in(index: Path) -> list[str]:
    weight_map = read_json(index).get("weight_map")
    if not isinstance(weight_map, dict) or not weight_map:
        raise ValueError(f"{INDEX} has no weight_map")
    shards = sorted(set(map(str, weight_map.values())))
    for shard in shards:
        if Path(shard).name != shard or shard.startswith(".") or not shard.endswith(".safetensors"):
            raise ValueError(f"{INDEX} names {shard}, which is not a safetensors file beside it")
    return shards


def read_header(path: Path) -> dict[str, Stored]:
    try:
        # The default backend maps the file, which fails if it is larger than the machine's memory.
        with safe_open(path, "pt", backend="pread") as file:
            views = {name: file.get_slice(name) for name in file.offset_keys()}
            return {
                name: Stored.of(path.name, v.get_dtype(), v.get_shape())
                for name, v in views.items()
            }
    except SafetensorError as error:
        with path.open("rb") as raw:
            raise ValueError(why_broken(path.name, raw.read(8), str(error))) from None


def why_broken(name: str, start: bytes, fault: str) -> str:
    if start.startswith(b"version "):
        return f"{name} is a Git LFS pointer, not the weights; run `git lfs pull`"
    return f"{name} is truncated, or is not a valid safetensors file ({fault})"
