"""What one commit must change to turn a Hub repo into the one that we want."""

import hashlib
import re
from dataclasses import dataclass
from pathlib import Path

from huggingface_hub import HfApi, RepoFile
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

from .card import CARD, manifest_of
from .companions import TOKENIZER_FILE, VOCABULARIES
from .repo import Repo

WEIGHT_FILE = re.compile(r"[^/]+\.safetensors|(pytorch|adapter)_model[^/]*\.bin")
# Left in place, these would lead transformers to other weights or other sampling than the source's.
STEERING_FILE = re.compile(r"[^/]+\.(safetensors|bin)\.index\.json|(adapter|generation)_config\.json")


@dataclass
class Target:
    """The destination at one commit, which is None if the repo does not exist."""

    commit: str | None
    is_private: bool
    files: dict[str, RepoFile]
    pushed_earlier: set[str]

    @classmethod
    def look(cls, api: HfApi, repo_id: str) -> "Target":
        try:
            info = api.model_info(repo_id)
        except GatedRepoError:
            raise
        except RepositoryNotFoundError:
            return cls(None, True, {}, set())
        files = files_at(api, repo_id, info.sha)
        card = Path(api.hf_hub_download(repo_id, CARD, revision=info.sha)).read_bytes() if CARD in files else b""
        return cls(info.sha, bool(info.private), files, manifest_of(card.decode(errors="replace")))


def files_at(api: HfApi, repo_id: str, commit: str | None) -> dict[str, RepoFile]:
    entries = api.list_repo_tree(repo_id, recursive=True, revision=commit)
    return {entry.path: entry for entry in entries if isinstance(entry, RepoFile)}


class Upload:
    """The files of the new repo. Those in `written` are made here, and the others are the source's."""

    def __init__(self, repo: Repo) -> None:
        self.repo = repo
        self.written = {name: text.encode() for name, text in repo.written_files().items()}
        self.names = [*self.written, *repo.companion_files(), *repo.weight_files()]

    def size(self, name: str) -> int:
        if name in self.written:
            return len(self.written[name])
        remote = self.repo.source.remote_files.get(name)
        return remote.size if remote else self.repo.path(name).stat().st_size

    def to_send(self, there: dict[str, RepoFile]) -> list[str]:
        return [name for name in self.names if name not in there or not self._is_same(name, there[name])]

    def to_delete(self, target: Target) -> list[str]:
        """What an earlier push wrote, and what would change how the model loads. The owner's other files stay."""
        rules = [WEIGHT_FILE, STEERING_FILE, *([] if VOCABULARIES.isdisjoint(self.names) else [TOKENIZER_FILE])]
        unwanted = sorted(target.files.keys() - self.names)
        return [name for name in unwanted if name in target.pushed_earlier or any(r.fullmatch(name) for r in rules)]

    def _is_same(self, name: str, there: RepoFile) -> bool:
        if self.size(name) != there.size:
            return False
        if there.lfs and name not in self.written:
            return self.repo.sha256(name) == there.lfs.sha256
        content = self.written[name] if name in self.written else self.repo.path(name).read_bytes()
        if there.lfs:
            return hashlib.sha256(content).hexdigest() == there.lfs.sha256
        return hashlib.sha1(b"blob %d\0" % len(content) + content).hexdigest() == there.blob_id  # git's name for it
