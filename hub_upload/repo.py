"""What a remote-code repo consists of, worked out from a source checkpoint without reading its weights."""

import json
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from ..modeling.checkpoint import INDEX, WEIGHTS, Checkpoint, Stored
from ..modeling.checkpoint_checks import check_tensors
from ..modeling.remote_code import auto_map, code_files
from .families import parse_config

# Only these come along. A training folder also holds optimiser state, pickles and sometimes credentials.
COMPANIONS = (
    "generation_config.json", "tokenizer.json", "tokenizer.model", "tokenizer_config.json", "special_tokens_map.json",
    "added_tokens.json", "vocab.json", "merges.txt", "chat_template.jinja", "chat_template.json",
    "LICENSE", "LICENSE.txt", "LICENSE.md", "NOTICE", "NOTICE.txt", "NOTICE.md",
)  # fmt: skip


@dataclass
class Repo:
    source: Checkpoint
    config: Any
    settings: dict[str, Any]  # the content of the new config.json
    tensors: dict[str, Stored]

    @classmethod
    def of(cls, source: str | Path, **hub: Any) -> "Repo":
        """Refuses a source that is broken, naming the file, tensor or key."""
        checkpoint = Checkpoint(source, **hub)
        settings = checkpoint.config()
        config = parse_config(settings)
        tensors = checkpoint.tensors()
        if tensors is None:
            raise ValueError(checkpoint.why_unreadable("safetensors weights"))
        check_tensors(config, tensors)
        settings = {key: value for key, value in settings.items() if key != "_name_or_path"}
        # Spelled out, because stock cannot derive them from every published form.
        settings |= {key: value for key in ("architectures", "layer_types") if (value := config.to_dict().get(key))}
        return cls(checkpoint, config, settings | {"auto_map": auto_map(type(config))}, tensors)

    def weight_files(self) -> list[str]:
        shards = sorted({tensor.file for tensor in self.tensors.values()})
        return shards if shards == [WEIGHTS] else [*shards, INDEX]

    def companion_files(self) -> list[str]:
        return [name for name in self.source.file_names() if any(fnmatchcase(name, rule) for rule in COMPANIONS)]

    def written_files(self) -> dict[str, str]:
        config = json.dumps(self.settings, indent=2, ensure_ascii=False) + "\n"
        return {"config.json": config, **code_files(self.config.model_type)}
