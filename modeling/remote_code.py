"""The Python files that make a folder self-contained, and the `auto_map` that points at them."""

import re
import sys
from pathlib import Path

# In the package the configs are a folder of their own; in a repo every file is a sibling.
PACKAGE_IMPORT = re.compile(r"^from \.\.configuration\.", re.MULTILINE)
SIBLING_IMPORT = re.compile(r"^\s*from \.(\w+) import", re.MULTILINE)
HEADS = ("CausalLM", "SequenceClassification", "TokenClassification", "QuestionAnswering")


def code_files(model_type: str) -> dict[str, str]:
    """The text of every file that this family needs, by file name."""
    here = Path(__file__).parent
    files, needed = {}, [f"modeling_{model_type}"]
    for module in needed:
        name = f"{module}.py"
        if name not in files:
            path = here / name if (here / name).exists() else _configuration_folder() / name
            files[name] = PACKAGE_IMPORT.sub("from .", path.read_text(encoding="utf-8"))
            needed += SIBLING_IMPORT.findall(files[name])
    return files


def _configuration_folder() -> Path:
    return Path(sys.modules[f"{__name__.rsplit('.', 2)[0]}.configuration"].__path__[0])


def auto_map(config_class: type) -> dict[str, str]:
    family, model_type = config_class.__name__.removesuffix("Config"), config_class.model_type  # type: ignore[attr-defined]
    heads = HEADS if model_type == "exaone4" else HEADS[:-1]
    return {
        "AutoConfig": f"configuration_{model_type}.{family}Config",
        "AutoModel": f"modeling_{model_type}.{family}Model",
        **{f"AutoModelFor{head}": f"modeling_{model_type}.{family}For{head}" for head in heads},
    }
