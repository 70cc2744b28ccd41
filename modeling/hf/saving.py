"""Saves a model with its code. The folder holds the old model or the new one, never a mix."""

import inspect
import re
import shutil
import tempfile
from pathlib import Path
from typing import Any

import torch
from transformers import PreTrainedModel
from transformers.utils import PushToHubMixin

from ..bundle import code_files
from ..checkpoint.code import CODE_FILE, check_replaceable, is_unedited, renewed_auto_map

HUB_OPTIONS = ("private", "commit_message", "commit_description", "create_pr", "revision")
# A shard, an index or a single file. The groups say which set of weights it belongs to.
WEIGHT_FILE = re.compile(
    r"(model|adapter_model)(\.[^.]+?)??(-\d{5}-of-\d{5})?\.safetensors(\.index(\.[^.]+)?\.json)?"
)


class SavesWithCode(PreTrainedModel):
    def save_pretrained(self, save_directory: str | Path, *args: Any, **kwargs: Any) -> None:
        """As in transformers. Old files are replaced only once the new ones are whole.

        They may be the very files that the weights are mapped from.
        """
        names = list(inspect.signature(super().save_pretrained).parameters)[1:]
        kwargs |= dict(zip(names, args))
        # Larger files cannot be mapped on a small machine.
        kwargs.setdefault("max_shard_size", "5GB")
        folder, pushes = Path(save_directory), kwargs.pop("push_to_hub", False)
        repo_id = kwargs.pop("repo_id", folder.resolve().name)
        hub_options = {key: kwargs.pop(key) for key in HUB_OPTIONS if key in kwargs}

        writes = self.should_save_on_this_rank(kwargs.get("is_main_process", True))
        code = code_files(self.config) if writes else {}
        for name, text in code.items():
            if (folder / name).exists():
                check_replaceable(str(folder / name), (folder / name).read_bytes(), text)
        pointers = getattr(self.config, "auto_map", None) or {}
        self.config.auto_map = renewed_auto_map(pointers, self.config_class)
        folder.mkdir(parents=True, exist_ok=True)
        if kwargs.get("distributed_checkpoint"):  # every rank writes, so they cannot each stage
            super().save_pretrained(folder, **kwargs)
            write_files(code, folder)
            saved = [path.name for path in folder.iterdir()]
        else:
            saved = self._save_staged(folder, code, kwargs)
        if getattr(self.config, "distributed_config", None) and torch.distributed.is_initialized():
            torch.distributed.barrier()  # the other ranks may be about to read the folder
        if pushes and writes:
            upload = SavedModel(folder, saved)
            upload.push_to_hub(
                repo_id, token=kwargs.get("token"), tags=self.model_tags, **hub_options
            )

    def _save_staged(
        self, folder: Path, code: dict[str, str], options: dict[str, Any]
    ) -> list[str]:
        staging = Path(tempfile.mkdtemp(dir=folder, prefix=".saving-"))
        try:
            super().save_pretrained(staging, **options)
            if (staging / "config.json").exists():  # an adapter alone needs no code
                write_files(code, staging)
        except BaseException:
            shutil.rmtree(staging)
            raise
        saved = [path.name for path in staging.iterdir()]
        outdated = [path.name for path in folder.iterdir() if _is_outdated(path, saved)]
        replace_files(folder, staging, saved, outdated)
        return saved


class SavedModel(PushToHubMixin):
    """Lets transformers upload files that are already written."""

    def __init__(self, folder: Path, names: list[str]) -> None:
        self.paths = [folder / name for name in names if (folder / name).is_file()]

    def save_pretrained(self, directory: str, **_: object) -> None:
        for path in self.paths:
            shutil.copy(path, directory)


def write_files(files: dict[str, str], folder: Path) -> None:
    for name, text in files.items():
        (folder / name).parent.mkdir(exist_ok=True)
        (folder / name).write_text(text, encoding="utf-8", newline="\n")


def replace_files(folder: Path, staging: Path, names: list[str], outdated: list[str]) -> None:
    """The file that leads a loader to the weights goes first and comes back last.

    So if the process is killed in between, the folder is refused, and `staging` has the rest.
    """
    previous = staging / "previous"
    old = [path.name for path in folder.iterdir() if path.name in (*names, *outdated)]
    moves = [(folder / name, previous / name) for name in sorted(old, key=_is_entry, reverse=True)]
    moves += [(staging / name, folder / name) for name in sorted(names, key=_is_entry)]
    begun = 0
    try:
        previous.mkdir()
        for source, target in moves:
            begun += 1
            source.replace(target)
    except BaseException:
        for source, target in reversed(moves[:begun]):
            if not (source.exists() or source.is_symlink()):
                target.replace(source)
        shutil.rmtree(staging)
        raise
    shutil.rmtree(staging, ignore_errors=True)


def _weight_set(name: str) -> tuple[str, str | None] | None:
    found = WEIGHT_FILE.fullmatch(name)
    return found and (found[1], found[2] or found[5])


def _is_entry(name: str) -> bool:
    found = WEIGHT_FILE.fullmatch(name)
    return bool(found and not found[3])


def _is_outdated(path: Path, names: list[str]) -> bool:
    """Other shards of the weights being replaced, or code that the new model does without."""
    if CODE_FILE.fullmatch(path.name):
        return "config.json" in names and is_unedited(path.read_bytes())
    weight_set = _weight_set(path.name)
    return weight_set is not None and weight_set in map(_weight_set, names)
