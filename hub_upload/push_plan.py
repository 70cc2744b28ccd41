"""What one commit must change to turn a Hub repo into the one that we want."""

import hashlib
import re
import tempfile
from dataclasses import dataclass, replace
from pathlib import Path

from huggingface_hub import HfApi, RepoFile
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError

from .card import CARD, REPORT
from .card_text import Card
from .companions import TEMPLATE_FILE, TOKENIZER_FILE, read_text
from .repo import Repo
from .source import Source, xet_hash_of

WEIGHT_FILE = re.compile(r"(pytorch_|adapter_)?model([-.][^/]*)?\.(safetensors|bin)")
# Left in place, these would lead transformers to other weights than the source's.
STEERING_FILE = re.compile(
    r"(pytorch_)?model\.(safetensors|bin)\.index[^/]*\.json|adapter_config\.json"
)


def listed(api: HfApi, repo_id: str, commit: str | None) -> Source:
    source = Source.on_hub(repo_id, commit, api.token)
    source.require_listing()
    return source


@dataclass
class Plan:
    """The new repo's files, beside those of the destination at one commit."""

    repo: Repo
    written: dict[str, bytes]
    copied: dict[str, Source]
    parent: str | None  # None if the destination does not exist
    is_private: bool

    @classmethod
    def of(cls, api: HfApi, repo: Repo, repo_id: str) -> "Plan":
        try:
            info = api.model_info(repo_id)
        except GatedRepoError:
            raise
        except RepositoryNotFoundError:
            info = None
        repo = replace(
            repo, repo_id=repo_id, target=listed(api, repo_id, info.sha) if info else None
        )
        written = {
            name: text.encode() for name, text in (repo.written_files() | repo.index_file()).items()
        }
        parent, is_private = (info.sha, bool(info.private)) if info else (None, True)
        return cls(repo, written, repo.copied_files(), parent, is_private)

    @property
    def there(self) -> dict[str, RepoFile]:
        return self.repo.target.remote_files if self.repo.target else {}

    def size(self, name: str) -> int:
        return len(self.written[name]) if name in self.written else self.copied[name].size(name)

    def to_send(self, there: dict[str, RepoFile]) -> list[str]:
        names = [*self.written, *self.copied]
        return [name for name in names if name not in there or not self._is_same(name, there[name])]

    def to_delete(self) -> list[str]:
        """An earlier push's code and figures, and what would change how the model loads."""
        card = Card.parse((self.repo.target and read_text(self.repo.target, CARD)) or "")
        stale = {name for name in card.files if name.endswith(".py") or name == REPORT}
        rules = WEIGHT_FILE, STEERING_FILE, TOKENIZER_FILE, TEMPLATE_FILE
        unwanted = sorted(self.there.keys() - {*self.written, *self.copied})
        return [
            name
            for name in unwanted
            if name in stale or any(rule.fullmatch(name) for rule in rules)
        ]

    def _is_same(self, name: str, there: RepoFile) -> bool:
        if self.size(name) != there.size:
            return False
        origin = self.copied.get(name)
        if there.lfs:
            own = origin.sha256(name) if origin else hashlib.sha256(self.written[name]).hexdigest()
            return own == there.lfs.sha256
        if there.xet_hash:  # a Xet V2 repo knows no other hash of a large file
            return (
                origin.xet_hash(name) if origin else _xet_hash(self.written[name])
            ) == there.xet_hash
        content = origin.path(name).read_bytes() if origin else self.written[name]
        algorithm = "sha256" if len(there.blob_id) == 64 else "sha1"  # git has both kinds of repo
        return (
            hashlib.new(algorithm, b"blob %d\0" % len(content) + content).hexdigest()
            == there.blob_id
        )


def _xet_hash(content: bytes) -> str:
    with tempfile.TemporaryDirectory() as folder:
        (path := Path(folder, "content")).write_bytes(content)
        return xet_hash_of(path)
