"""A card's metadata: all that the user has set, and our defaults for the rest."""

import re
from pathlib import Path
from typing import TYPE_CHECKING

import yaml

from ..configuration.configuration_common import Json
from .card_text import Card
from .families import FAMILIES

if TYPE_CHECKING:
    from .repo import Repo

HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
EXAONE_LICENCE = "https://huggingface.co/LGAI-EXAONE/EXAONE-4.0-32B/blob/main/LICENSE"
LICENCE_KEYS = ("license", "license_name", "license_link")
LISTS = ("base_model", "datasets", "language", "tags")
OUR_TAGS = ("custom_code", "exaone-ernie")
EXAONE_LANGUAGES, ERNIE_LANGUAGES = ["en", "ko", "es"], ["en", "zh"]
TASKS = {
    "ForCausalLM": "text-generation",
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForQuestionAnswering": "question-answering",
    "": "feature-extraction",
}


class HeaderLoader(yaml.SafeLoader):
    """Reads `no` as Norwegian, where PyYAML would read it as false."""

    def construct_bool(self, node: yaml.ScalarNode) -> bool | str:
        return {"true": True, "false": False}.get(node.value.lower(), node.value)


HeaderLoader.add_constructor("tag:yaml.org,2002:bool", HeaderLoader.construct_bool)


def head_of(repo: "Repo") -> str:
    architecture = (repo.settings.get("architectures") or ["ForCausalLM"])[0]
    return next(head for head in TASKS if architecture.endswith(head))


def metadata(repo: "Repo", source_card: Card, target_card: Card) -> Json:
    source, is_exaone = repo.source, repo.config.model_type == "exaone4"
    given = _set_by_user(source_card, source.source)
    data = _merged(_set_by_user(target_card, repo.repo_id), given)

    if repo.base_model and not HUB_ID.fullmatch(repo.base_model):
        raise ValueError(f"--base-model needs a Hub id such as owner/name, not {repo.base_model!r}")
    is_base = not (source.folder or source.source == repo.repo_id)
    if repo.base_model:
        data["base_model"] = [repo.base_model]
    elif is_base and not (source_card.is_ours and "base_model" in given):
        data["base_model"] = [source.source]
        data.pop("base_model_relation", None)  # it was the source's relation to its own base
    if "base_model" in data and repo.settings.get("quantization_config"):
        data["base_model_relation"] = "quantized"

    if is_exaone:  # a fine-tune cannot shed its licence
        link = repo.companions.licence_file or EXAONE_LICENCE
        data |= {"license": "other", "license_name": "exaone", "license_link": link}
    earlier_name = given.get("model_name") if source_card.is_ours else None
    name = Path(repo.repo_id or "").name or earlier_name or Path(source.source).resolve().name
    defaults = {
        "language": EXAONE_LANGUAGES if is_exaone else ERNIE_LANGUAGES,
        "license": "apache-2.0",
        "pipeline_tag": TASKS[head_of(repo)],
    }
    fixed = {
        "library_name": "transformers",
        "model_name": " ".join(str(name).split()),
        "tags": [*data.get("tags", ()), repo.config.model_type, *OUR_TAGS],
    }
    return dict(sorted((defaults | data | fixed).items()))


def as_yaml(data: Json) -> str:
    return yaml.safe_dump(data, sort_keys=False, allow_unicode=True).strip()


def _set_by_user(card: Card, owner: str | None) -> Json:
    """The card's metadata without what we derive, which may no longer be true."""
    try:
        header = yaml.load(card.header, HeaderLoader)
    except yaml.YAMLError as error:
        raise ValueError(
            f"the metadata of {owner}'s README.md is not valid YAML: {error}"
        ) from None
    data = {str(key): value for key, value in header.items()} if isinstance(header, dict) else {}
    for key in LISTS:
        values = data[key] if isinstance(data.get(key), list) else [data.get(key)]
        data[key] = [" ".join(str(value).split()) for value in values if value not in (None, "")]
    # Trainers also put paths here.
    data["base_model"] = list(filter(HUB_ID.fullmatch, data["base_model"]))
    data["tags"] = [tag for tag in data["tags"] if tag not in (*FAMILIES, *OUR_TAGS)]
    derived = {"pipeline_tag": data.get("pipeline_tag") in TASKS.values()}
    if card.is_ours:
        is_default = data.get("license_name") == "exaone" or data.get("license") == "apache-2.0"
        derived |= dict.fromkeys(LICENCE_KEYS, is_default)
        derived["language"] = data["language"] in (EXAONE_LANGUAGES, ERNIE_LANGUAGES)
        derived["base_model_relation"] = data.get("base_model_relation") == "quantized"
    return {
        key: value
        for key, value in data.items()
        if value not in (None, "", []) and not derived.get(key)
    }


def _merged(there: Json, given: Json) -> Json:
    """The source's values win, and lists add up."""
    if "license" in given:
        there = {key: value for key, value in there.items() if key not in LICENCE_KEYS}
    data = there | given
    for key in ("datasets", "language", "tags"):
        if key in data:
            data[key] = list(dict.fromkeys([*there.get(key, ()), *given.get(key, ())]))
    return data
