"""The Python files that make a folder self-contained, and the `auto_map` that points at them."""

import hashlib
import re
from pathlib import Path

from transformers.dynamic_module_utils import get_relative_import_files

from ...configuration.configuration_common import CheckedConfig

CODE_FILE = re.compile(r"exaone_ernie_[a-z]+\.py")
MODEL_MODULE, CONFIG_MODULE = "exaone_ernie_model", "exaone_ernie_config"
SEAL = "# Unless it was edited, the lines below have the SHA-256 "


def code_files(config: CheckedConfig) -> dict[str, str]:
    """The text of the published files that are running, by name."""
    model_file = Path(__file__).with_name(f"{MODEL_MODULE}.py")
    paths = map(Path, [model_file, *get_relative_import_files(model_file)])
    return {path.name: path.read_text(encoding="utf-8") for path in paths}


def sealed(text: str) -> str:
    return f"{SEAL}{hashlib.sha256(text.encode()).hexdigest()}\n{text}"


def is_unedited(content: bytes) -> bool:
    """Whether a file is as some release of ours wrote it. Git may have changed its line ends."""
    text = content.decode(errors="replace").replace("\r\n", "\n")
    rest = text.partition(SEAL)[2].partition("\n")[2]
    return text.startswith("# exaone-ernie ") and text.endswith(sealed(rest))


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
