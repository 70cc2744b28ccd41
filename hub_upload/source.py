"""A checkpoint as the Hub's listing shows it, whose headers are read without a download."""

import hashlib
import json
from functools import cached_property
from pathlib import Path
from typing import Unpack

import torch
from huggingface_hub import HfApi, RepoFile, constants, hf_hub_download, hf_hub_url
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, http_backoff
from safetensors import SafetensorError, deserialize
from safetensors.torch import save

from ..modeling.checkpoint.files import Checkpoint, HubOptions, Stored, read_header, why_broken
from .hub_errors import is_disconnection

USUAL_HEADER = 1 << 17
LARGEST_HEADER = 100_000_000  # the format's own limit


class Source(Checkpoint):
    def __init__(self, source: str | Path, **hub: Unpack[HubOptions]) -> None:
        super().__init__(source, **hub)
        is_barred = constants.HF_HUB_OFFLINE or bool(hub.get("local_files_only"))
        self.offline = is_barred and not self.folder
        self._sha256: dict[str, str] = {}
        self._xet_hashes: dict[str, str] = {}

    @staticmethod
    def on_hub(repo_id: str, commit: str | None, token: str | bool | None) -> "Source":
        """The Hub's repo, even where a folder here has the same name."""
        source = Source(repo_id, revision=commit, token=token)
        source.folder = source.local_folder = None
        return source

    @cached_property
    def remote_files(self) -> dict[str, RepoFile]:
        """Empty for a folder, and where the Hub is out of reach: `offline` then says so."""
        if self.folder or self.offline:
            return {}
        api, revision = HfApi(token=self.hub.get("token")), self.revision
        try:
            entries = list(api.list_repo_tree(self.source, recursive=True, revision=revision))
        except Exception as error:
            if not is_disconnection(error):
                raise
            self.offline = True
            return {}
        return {
            entry.path.removeprefix(self.prefix): entry
            for entry in entries
            if isinstance(entry, RepoFile) and entry.path.startswith(self.prefix)
        }

    def require_listing(self) -> None:
        """For work that must know every file: the cache may hold only some."""
        if not self.remote_files and self.offline:
            raise ConnectionError(f"no listing of {self.source}")

    def file_names(self) -> list[str]:
        return sorted(self.remote_files) or super().file_names()

    def fetch(self, name: str) -> Path | None:
        """A listed file that cannot be downloaded raises: it must not pass for an absent one."""
        if (path := self.at_hand(name)) or name not in self.remote_files:
            return path
        return Path(hf_hub_download(self.source, name, **self.pinned))

    def path(self, name: str) -> Path:
        if (path := self.fetch(name)) is None:
            raise FileNotFoundError(f"{name} has disappeared from {self.source}")
        return path

    def size(self, name: str) -> int:
        remote = self.remote_files.get(name)
        return remote.size if remote else self.path(name).stat().st_size

    def sha256(self, name: str) -> str:
        """The Hub knows the hashes of its large files, so those are not downloaded."""
        if (remote := self.remote_files.get(name)) and remote.lfs:
            return remote.lfs.sha256
        if name not in self._sha256:
            with self.path(name).open("rb") as file:
                self._sha256[name] = hashlib.file_digest(file, "sha256").hexdigest()
        return self._sha256[name]

    def xet_hash(self, name: str) -> str:
        if (remote := self.remote_files.get(name)) and remote.xet_hash:
            return remote.xet_hash
        if name not in self._xet_hashes:
            self._xet_hashes[name] = xet_hash_of(self.path(name))
        return self._xet_hashes[name]

    def _where_sought(self) -> str:
        return " in the cache, and the Hub is out of reach" if self.offline else ""

    def header(self, name: str) -> dict[str, Stored] | None:
        path = self.at_hand(name)
        if path and not (self.hub.get("force_download") and name in self.remote_files):
            return read_header(path)
        return self._remote_header(name) if name in self.remote_files else None

    def _remote_header(self, name: str) -> dict[str, Stored]:
        """The client's own reader checks nothing, and does not tell where the header ends."""
        size = self.size(name)
        start = self._first_bytes(name, min(size, USUAL_HEADER)) if size else b""
        end = 8 + int.from_bytes(start[:8], "little")
        if len(start) < end <= min(size, LARGEST_HEADER):
            start = self._first_bytes(name, end)
        if fault := header_fault(start[:end]):
            raise ValueError(why_broken(name, start, fault))
        entries = json.loads(start[8:end])
        entries.pop("__metadata__", None)
        header = {
            key: Stored.of(name, entry["dtype"], entry["shape"]) for key, entry in entries.items()
        }
        expected = end + sum(tensor.nbytes for tensor in header.values())
        if size != expected:
            raise ValueError(why_broken(name, start, f"{size} bytes, not {expected}"))
        return header

    def _first_bytes(self, name: str, count: int) -> bytes:
        url = hf_hub_url(self.source, self.prefix + name, revision=self.revision)
        headers = build_hf_headers(token=self.hub.get("token")) | {"range": f"bytes=0-{count - 1}"}
        response = http_backoff(
            "GET", url, headers=headers, timeout=constants.HF_HUB_DOWNLOAD_TIMEOUT
        )
        hf_raise_for_status(response)
        return response.content


def header_fault(header: bytes) -> str | None:
    """What safetensors finds wrong with a header, other than that its data is missing."""

    def complaint(content: bytes) -> str | None:
        try:
            deserialize(content)
        except SafetensorError as error:
            return str(error)
        return None

    # It looks for the data last of all, and has only a sentence to tell that fault from the others.
    lacks_data = complaint(save({"sample": torch.zeros(1)})[:-1])
    fault = complaint(header)
    return None if fault == lacks_data else fault


def xet_hash_of(path: Path) -> str:
    from hf_xet import hash_files  # it comes with the client, on the platforms that can use Xet

    return hash_files([str(path)])[0].hash
