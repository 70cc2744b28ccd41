"""Publishes a remote-code repo on the Hub, in one commit."""

import sys
from dataclasses import dataclass, field
from pathlib import Path
from typing import Unpack

from huggingface_hub import (
    CommitInfo,
    CommitOperationAdd,
    CommitOperationCopy,
    CommitOperationDelete,
    HfApi,
    get_session,
    get_token,
)
from huggingface_hub.errors import FileDuplicationError, HfHubHTTPError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, validate_repo_id
from tqdm.auto import tqdm

from ..modeling.checkpoint.files import HubOptions
from .card import CARD, snippet
from .card_metadata import HUB_ID
from .hub_errors import is_disconnection, is_transient, one_line, response_of, retrying
from .push_plan import Plan, listed
from .repo import Repo


def push(
    source: str | Path,
    repo_id: str,
    public: bool = False,
    force: bool = False,
    dry_run: bool = False,
    create_pr: bool = False,
    base_model: str | None = None,
    verification: str | Path | None = None,
    **hub: Unpack[HubOptions],
) -> str | None:
    """Returns the commit that holds the repo; None after a dry run."""
    validate_repo_id(repo_id)
    if not HUB_ID.fullmatch(repo_id):
        raise ValueError(f"the repo to publish must be named as owner/name, not {repo_id!r}")
    if not (dry_run or hub.get("token") or get_token()):
        raise PermissionError(
            "there is no Hub token: run `hf auth login`, or set HF_TOKEN to one that can write"
        )

    def prepare() -> Repo:
        repo = Repo.of(source, **hub)
        repo.source.require_listing()
        repo.base_model, repo.verification = base_model, verification
        return repo

    repo, api = retrying(prepare), HfApi(token=hub.get("token"))
    check_name(repo, repo_id)
    job = Push(api, repo, repo_id, public, force, create_pr)
    if dry_run:
        retrying(job.describe)
        return None
    commit, url = retrying(job.run)
    # The Hub drops, without an error, any file that the repo's .gitignore names.
    if absent := retrying(lambda: job.plan.to_send(listed(api, repo_id, commit).remote_files)):
        raise RuntimeError(
            f"commit {commit} lacks {absent[0]}; if the repo's .gitignore names it, "
            "remove that line"
        )
    print(f"{url}\n\n{snippet(job.plan.repo, commit)}")
    return commit


def check_name(repo: Repo, repo_id: str) -> None:
    owner, name = repo_id.split("/")
    if repo.config.model_type == "exaone4" and not name.startswith("EXAONE"):
        raise ValueError(
            f'EXAONE\'s licence wants the name to begin with "EXAONE", as in {owner}/EXAONE-{name}'
        )


def check_card(api: HfApi, card: str) -> None:
    """The commit would ask the Hub too, but only once the repo has been created."""
    # Not by `RepoCard.validate`, which in older clients ignores HF_ENDPOINT.
    response = get_session().post(
        f"{api.endpoint}/api/validate-yaml",
        json={"content": card, "repoType": "model"},
        headers=build_hf_headers(token=api.token),
    )
    if response.status_code == 400:
        reasons = "; ".join(error["message"] for error in response.json().get("errors", ()))
        raise ValueError(f"the Hub refuses the metadata of {CARD}: {reasons or response.text}")
    hf_raise_for_status(response)


@dataclass
class Push:
    api: HfApi
    repo: Repo
    repo_id: str
    public: bool
    force: bool
    create_pr: bool
    copies_on_server: bool = True
    plan: Plan = field(init=False)

    def look(self) -> tuple[list[str], list[str]]:
        """Plans anew against the repo as it is now. Returns the files to send and to delete."""
        plan = self.plan = Plan.of(self.api, self.repo, self.repo_id)
        plan.repo.warn_of_gaps()
        sent, deleted = plan.to_send(plan.there), plan.to_delete()
        lost = [
            name
            for name in sent + deleted
            if name in plan.there and name.endswith((".safetensors", ".bin"))
        ]
        if lost and not self.force:
            raise FileExistsError(
                f"{self.repo_id} holds different weights ({lost[0]}); pass --force to replace them"
            )
        if CARD in sent:
            check_card(self.api, plan.written[CARD].decode())
        if self.public and plan.parent and plan.is_private:
            say(f"{self.repo_id} exists and stays private; change that in its settings")
        return sent, deleted

    def describe(self) -> None:
        sent, deleted = self.look()
        if self.plan.parent is None:
            print(f"create  {self.repo_id} ({'public' if self.public else 'private'})")
        for name in sent:
            size = tqdm.format_sizeof(self.plan.size(name), "B")
            notes = [size] + ["replaces the one there"] * (name in self.plan.there)
            print(f"{'copy  ' if self.can_copy(name) else 'upload'}  {name} ({', '.join(notes)})")
        for name in deleted:
            print(f"delete  {name}")
        place = "a pull request" if self.create_pr else "one commit"
        print(
            f"Dry run: this would be {place}."
            if sent or deleted
            else "Dry run: nothing would change."
        )

    def run(self) -> tuple[str, str]:
        """The commit and its URL.

        Each try looks anew, since a commit may land and its answer be lost.
        """
        sent, deleted = self.look()
        parent, url = self.plan.parent, f"{self.api.endpoint}/{self.repo_id}"
        if parent and not sent and not deleted:
            say(f"{self.repo_id} is up to date")
            return parent, url
        if parent is None:
            self.api.create_repo(self.repo_id, private=not self.public)
            parent = self.api.model_info(self.repo_id).sha
            say(f"Created {self.repo_id} ({'public' if self.public else 'private'})")
        say(f"Sending {len(sent)} files and deleting {len(deleted)}")
        try:
            info = self.commit(sent, deleted, parent)
        except (FileDuplicationError, HfHubHTTPError) as error:
            response = response_of(error)
            if is_transient(error) or (
                response is not None and not response.url.path.endswith("/duplicate")
            ):
                raise
            say("The Hub will not copy these weights, so they are downloaded and uploaded")
            self.copies_on_server = False
            info = self.commit(sent, deleted, parent)
        return info.oid, info.pr_url or url

    def can_copy(self, name: str) -> bool:
        """The Hub copies a large file between repos by its Xet hash."""
        origin = self.plan.copied.get(name)
        remote = origin.remote_files.get(name) if origin else None
        return bool(self.copies_on_server and remote and remote.lfs and remote.xet_hash)

    def operation(self, name: str) -> CommitOperationAdd | CommitOperationCopy:
        if name in self.plan.written:
            return CommitOperationAdd(name, self.plan.written[name])
        origin = self.plan.copied[name]
        if not self.can_copy(name):
            return CommitOperationAdd(name, origin.path(name))
        path, commit = origin.prefix + name, origin.revision
        if origin.source == self.repo_id:
            return CommitOperationCopy(path, name, commit)
        return CommitOperationCopy(
            path, name, commit, src_repo_id=origin.source, src_repo_type="model"
        )

    def commit(self, sent: list[str], deleted: list[str], parent: str | None) -> CommitInfo:
        deletions = [CommitOperationDelete(name, is_folder=False) for name in deleted]
        additions = list(map(self.operation, sent))
        try:
            return self.api.create_commit(
                self.repo_id,
                [*additions, *deletions],
                commit_message="Publish with exaone-ernie",
                # Older clients take a SHA-256 id only shortened.
                parent_commit=parent and parent[:40],
                create_pr=self.create_pr,
            )
        except Exception as error:
            response = response_of(error)
            is_lost = is_disconnection(error) if response is None else response.status_code >= 500
            # Main does not show whether it landed, so a retry could open a second.
            if self.create_pr and is_lost:
                raise RuntimeError(
                    f"{one_line(error)}; check whether the pull request exists, then rerun"
                ) from None
            raise


def say(message: str) -> None:
    print(message, file=sys.stderr)
