"""Publishes a remote-code repo on the Hub, in one commit."""

import sys
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from huggingface_hub import (
    CommitInfo,
    CommitOperationAdd,
    CommitOperationCopy,
    CommitOperationDelete,
    HfApi,
    get_token,
)
from huggingface_hub.errors import FileDuplicationError, HfHubHTTPError
from huggingface_hub.utils import validate_repo_id
from tqdm.auto import tqdm

from .card import HUB_ID, snippet
from .hub_errors import is_disconnection, is_transient, one_line, response_of, retrying
from .push_plan import WEIGHT_FILE, Target, Upload, files_at
from .repo import Repo


def push(
    source: str | Path,
    repo_id: str,
    public: bool = False,
    force: bool = False,
    dry_run: bool = False,
    create_pr: bool = False,
    base_model: str | None = None,
    verification: str | None = None,
    **hub: Any,
) -> str | None:
    """Returns the commit that holds the repo; None after a dry run."""
    validate_repo_id(repo_id)
    if not HUB_ID.fullmatch(repo_id):
        raise ValueError(f"the repo to publish must be named as owner/name, not {repo_id!r}")
    if not (dry_run or hub.get("token") or get_token()):
        raise PermissionError("there is no Hub token: run `hf auth login`, or set HF_TOKEN to one that can write")

    def prepare() -> Upload:
        repo = Repo.of(source, **hub)
        if repo.source.offline and not repo.source.folder:
            raise ConnectionError(f"no listing of {source}")  # the cache may hold only some of its files
        check_name(repo, repo_id)
        repo.repo_id, repo.base_model, repo.verification = repo_id, base_model, verification
        return Upload(repo)

    upload, api = retrying(prepare), HfApi(token=hub.get("token"))
    upload.repo.warn_of_gaps()
    job = Push(api, upload, repo_id, public, force, create_pr)
    if dry_run:
        retrying(job.describe)
        return None
    commit, url = retrying(job.run)
    # The Hub drops, without an error, any file that the repo's .gitignore names.
    if absent := upload.to_send(retrying(lambda: files_at(api, repo_id, commit))):
        raise RuntimeError(f"commit {commit} lacks {absent[0]}; if the repo's .gitignore names it, remove that line")
    print(f"{url}\n\n{snippet(upload.repo, repo_id, commit)}")
    return commit


def check_name(repo: Repo, repo_id: str) -> None:
    owner, name = repo_id.split("/")
    if repo.config.model_type == "exaone4" and not name.startswith("EXAONE"):
        raise ValueError(f'EXAONE\'s licence wants the name to begin with "EXAONE", as in {owner}/EXAONE-{name}')


@dataclass
class Push:
    api: HfApi
    upload: Upload
    repo_id: str
    public: bool
    force: bool
    create_pr: bool
    copies_on_server: bool = True

    def plan(self) -> tuple[Target, list[str], list[str]]:
        """The target, the files to send and the files to delete."""
        target = Target.look(self.api, self.repo_id)
        sent, deleted = self.upload.to_send(target.files), self.upload.to_delete(target)
        lost = [name for name in sent + deleted if name in target.files and WEIGHT_FILE.fullmatch(name)]
        if lost and not self.force:
            raise FileExistsError(f"{self.repo_id} holds different weights ({lost[0]}); pass --force to replace them")
        if self.public and target.commit and target.is_private:
            say(f"{self.repo_id} exists and stays private; change that in its settings")
        return target, sent, deleted

    def describe(self) -> None:
        target, sent, deleted = self.plan()
        if target.commit is None:
            print(f"create  {self.repo_id} ({'public' if self.public else 'private'})")
        for name in sent:
            size = tqdm.format_sizeof(self.upload.size(name), "B")
            notes = [size] + ["replaces the one there"] * (name in target.files)
            print(f"{'copy  ' if self.can_copy(name) else 'upload'}  {name} ({', '.join(notes)})")
        for name in deleted:
            print(f"delete  {name}")
        place = "a pull request" if self.create_pr else "one commit"
        print(f"Dry run: this would be {place}." if sent or deleted else "Dry run: nothing would change.")

    def run(self) -> tuple[str, str]:
        """The commit and its URL. Each try looks at the repo anew, since a commit may land and its answer be lost."""
        target, sent, deleted = self.plan()
        url = f"{self.api.endpoint}/{self.repo_id}"
        if target.commit and not sent and not deleted:
            say(f"{self.repo_id} is up to date")
            return target.commit, url
        parent = target.commit
        if parent is None:
            self.api.create_repo(self.repo_id, private=not self.public)
            parent = self.api.model_info(self.repo_id).sha
            say(f"Created {self.repo_id} ({'public' if self.public else 'private'})")
        say(f"Sending {len(sent)} files and deleting {len(deleted)}")
        try:
            info = self.commit(sent, deleted, parent)
        except (FileDuplicationError, HfHubHTTPError) as error:
            response = response_of(error)
            if is_transient(error) or (response is not None and not response.url.path.endswith("/duplicate")):
                raise
            say("The Hub will not copy these weights, so they are downloaded and uploaded")
            self.copies_on_server = False
            info = self.commit(sent, deleted, parent)
        return info.oid, info.pr_url or url

    def can_copy(self, name: str) -> bool:
        """The Hub copies a large file between repos by its Xet hash."""
        remote = None if name in self.upload.written else self.upload.repo.source.remote_files.get(name)
        return bool(self.copies_on_server and remote and remote.lfs and remote.xet_hash)

    def operation(self, name: str) -> CommitOperationAdd | CommitOperationCopy:
        repo, written = self.upload.repo, self.upload.written
        if not self.can_copy(name):
            return CommitOperationAdd(name, written[name] if name in written else repo.path(name))
        source = repo.source
        origin = {} if source.source == self.repo_id else {"src_repo_id": source.source, "src_repo_type": "model"}
        return CommitOperationCopy(source.prefix + name, name, source.revision, **origin)  # type: ignore[arg-type]

    def commit(self, sent: list[str], deleted: list[str], parent: str | None) -> CommitInfo:
        operations = [*map(self.operation, sent), *(CommitOperationDelete(name, is_folder=False) for name in deleted)]
        try:
            return self.api.create_commit(
                self.repo_id,
                operations,  # type: ignore[arg-type]
                commit_message="Publish with exaone-ernie",
                parent_commit=parent,
                create_pr=self.create_pr,
            )
        except Exception as error:
            response = response_of(error)
            is_lost = is_disconnection(error) if response is None else response.status_code >= 500
            if self.create_pr and is_lost:  # main does not show whether it landed, so a retry could open a second
                raise RuntimeError(f"{one_line(error)}; check whether the pull request exists, then rerun") from None
            raise


def say(message: str) -> None:
    print(message, file=sys.stderr)
