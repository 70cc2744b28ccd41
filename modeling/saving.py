"""How a model is saved."""

import os
import re
import tempfile
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi
from transformers import PreTrainedModel

from .remote_code import auto_map, code_files

WEIGHT_FILE = re.compile(r"model(-\d{5}-of-\d{5})?\.safetensors(\.index\.json)?")


class SavesWithCode(PreTrainedModel):
    def save_pretrained(self, save_directory: str | Path, *args: Any, push_to_hub: bool = False, **kwargs: Any) -> None:
        """As in transformers, with the code. Old files are replaced only once the new ones are whole: they may be
        the very files that the weights are mapped from."""
        folder = Path(save_directory)
        folder.mkdir(parents=True, exist_ok=True)
        repo = {key: kwargs.pop(key) for key in ("repo_id", "private", "commit_message", "create_pr") if key in kwargs}
        if len(args) < 4:
            kwargs.setdefault("max_shard_size", "5GB")  # larger files cannot be mapped on a small machine
        self.config.auto_map = auto_map(self.config_class)
        is_main = args[0] if args else kwargs.get("is_main_process", True)
        is_shared = getattr(self, "_device_mesh", None) is not None  # the ranks must all name the same folder
        with tempfile.TemporaryDirectory(dir=folder, prefix=".saving-") as temporary:
            staging = folder if is_shared else Path(temporary)
            writes = self.should_save_on_this_rank(is_main)
            if writes and not getattr(self, "_hf_peft_config_loaded", False):
                for name, text in code_files(self.config.model_type).items():
                    (staging / name).write_text(text, encoding="utf-8", newline="\n")
            super().save_pretrained(staging, *args, **kwargs)
            names = [path.name for path in staging.iterdir() if path.is_file()]
            if writes and not is_shared:
                for name in names:
                    os.replace(staging / name, folder / name)
                if any(map(WEIGHT_FILE.fullmatch, names)):
                    for stale in [p for p in folder.iterdir() if WEIGHT_FILE.fullmatch(p.name) and p.name not in names]:
                        stale.unlink()
        if push_to_hub and writes:
            api = HfApi(token=kwargs.get("token"))
            created = api.create_repo(
                repo.pop("repo_id", folder.name), private=repo.pop("private", None), exist_ok=True
            )
            api.upload_folder(repo_id=created.repo_id, folder_path=folder, allow_patterns=names, **repo)
