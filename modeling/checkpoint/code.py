"""The Python files that make a folder self-contained, and the `auto_map` that points at them."""

import hashlib
import re
from pathlib import Path

from transformers.dynamic_module_utils import get_relative_import_files

from ...configuration.configuration_common import CheckedConfig

CODE_FILE = re.compile(r"exaone_ernie_[a-z]+\.py")
MODEL_MODULE, CONFIG_MODULE = "exaone_ernie_model", "exaone_ernie_config"
# Where the `auto_map` of this release or an earlier one points.
OUR_MODULES = re.compile(r"exaone_ernie_[a-z]+|(modeling|configuration)_(exaone4|ernie4_5(_moe)?)")
SEAL = "# Unless it was edited, the other lines have the SHA-256 "


def code_files(config: CheckedConfig) -> dict[str, str]:
    """The text of the published files that are running, by name."""
    model_file = Path(__file__).with_name(f"{MODEL_MODULE}.py")
    paths = map(Path, [model_file, *get_relative_import_files(model_file)])
    return {path.name: path.read_text(encoding="utf-8") for path in paths}


def sealed(header: str, text: str) -> str:
    return f"{header}{SEAL}{hashlib.sha256((header + text).encode()).hexdigest()}\n{text}"


def is_unedited(content: bytes) -> bool:
    """Whether a file is as some release of ours wrote it. Git may have changed its line ends."""
    text = content.decode(errors="replace").replace("\r\n", "\n")
    header, _, rest = text.partition(SEAL)
    return text == sealed(header, rest.partition("\n")[2])


def check_replaceable(name: str, content: bytes, new_text: str) -> None:
    if content != new_text.encode() and not is_unedited(content):
        raise FileExistsError(f"{name} was edited or is not ours, so it stays; move it away first")


def auto_map(config_class: type[CheckedConfig]) -> dict[str, str]:
    family = config_class.__name__.removesuffix("Config")
    return {
        "AutoConfig": f"{CONFIG_MODULE}.{family}Config",
        "AutoModel": f"{MODEL_MODULE}.{family}Model",
        **{
            f"AutoModelFor{task}": f"{MODEL_MODULE}.{family}For{task}"
            for task in config_class.auto_tasks
        },
    }


def our_module(pointers: dict[str, str]) -> str | None:
    """The file from which an `auto_map` takes our model, if it does."""
    module, _, name = str(pointers.get("AutoModel", "")).rpartition(".")
    return module if name.startswith("Flash") else None


def renewed_auto_map(pointers: dict[str, str], config_class: type[CheckedConfig]) -> dict[str, str]:
    """Ours, but for the classes that a user has added to a repo of ours."""
    users = {
        key: pointer
        for key, pointer in pointers.items()
        if not OUR_MODULES.fullmatch(str(pointer).rpartition("--")[2].partition(".")[0])
    }
    return auto_map(config_class) | (users if our_module(pointers) else {})
