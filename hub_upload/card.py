"""The model card. The source's own card is kept as a file beside it, so none of its text can become our markup."""

import re
from importlib.resources import files
from math import prod
from pathlib import Path
from typing import TYPE_CHECKING, Any
from urllib.parse import quote, unquote

import yaml
from huggingface_hub import ModelCard, ModelCardData
from huggingface_hub.repocard import REGEX_YAML_BLOCK

from .companions import LICENCE_FILE, VOCABULARIES, read_text, tokenizer_settings

if TYPE_CHECKING:
    from .repo import Repo

CARD, SOURCE_CARD, REPORT = "README.md", "SOURCE_CARD.md", "verification.json"
# Marks a card as ours, and tells the next push which files this one wrote.
MANIFEST = re.compile(r"^<!-- exaone-ernie wrote: (.*) -->\s*$", re.MULTILINE)
HUB_ID = re.compile(r"\w[\w.-]*/\w[\w.-]*", re.ASCII)
YAML_NULLS = ("", "~", "null")
EXAONE_LICENCE = "https://huggingface.co/LGAI-EXAONE/EXAONE-4.0-32B/blob/main/LICENSE"
FAMILY_NAMES = {"exaone4": "EXAONE 4.0", "ernie4_5": "ERNIE 4.5", "ernie4_5_moe": "ERNIE 4.5 MoE"}
TASKS = {
    "ForCausalLM": "text-generation",
    "ForSequenceClassification": "text-classification",
    "ForTokenClassification": "token-classification",
    "ForQuestionAnswering": "question-answering",
    "": "feature-extraction",
}


def card_files(repo: "Repo", names: list[str], report: dict[str, Any] | None) -> dict[str, str]:
    """The card of a repo that holds `names`, and the source's card if it has one."""
    earlier = read_text(repo.source, CARD) or ""
    is_ours = bool(MANIFEST.search(earlier))
    kept = read_text(repo.source, SOURCE_CARD) if is_ours else earlier
    cards = {SOURCE_CARD: kept} if kept else {}
    licence_file = next(filter(LICENCE_FILE.fullmatch, names), None)
    data = _metadata(repo, _header_of(earlier), is_ours, licence_file)
    card = ModelCard.from_template(
        data,
        template_str=(files(__package__) / "card.md").read_text(encoding="utf-8"),
        data=data,
        plain=plain,
        family=FAMILY_NAMES[repo.config.model_type],
        snippet=snippet(repo, repo.repo_id),
        architecture=_architecture(repo),
        report=report,
        licence_file=licence_file,
        tokenizer_code=[name for name in repo.companion_files() if name.endswith(".py")],
        has_source_card=bool(kept),
        manifest=" ".join(quote(name) for name in sorted([*names, *cards])),
    )
    return {CARD: card.content + "\n", **cards}


def manifest_of(card: str) -> set[str]:
    found = MANIFEST.search(card)
    return set(map(unquote, found[1].split())) if found else set()


def plain(text: object) -> str:
    """Text that Markdown shows as it is."""
    return re.sub(r"[\\`*_{}\[\]<>()#!|~&$:@]", r"\\\g<0>", " ".join(str(text).split()))


def snippet(repo: "Repo", repo_id: str | None, revision: str | None = None) -> str:
    head, names = _head(repo), repo.companion_files()
    has_tokenizer = not VOCABULARIES.isdisjoint(names)
    has_template = any("chat_template" in name and name.endswith(".jinja") for name in names)
    has_template = has_template or bool(tokenizer_settings(repo.source).get("chat_template"))
    options = (f'revision="{revision}", ' if revision else "") + "trust_remote_code=True"
    lines = [
        f"from transformers import AutoModel{head}" + ", AutoTokenizer" * has_tokenizer,
        "",
        f'repo = "{repo_id}"' if repo_id else 'repo = "."  # the folder that holds this card, or its id on the Hub',
        f'model = AutoModel{head}.from_pretrained(repo, {options}, device_map="auto")',
    ]
    if not has_tokenizer:
        return "\n".join(lines)
    lines += [f"tokenizer = AutoTokenizer.from_pretrained(repo, {options})", ""]
    if head == "ForCausalLM" and has_template:
        lines += [
            'messages = [{"role": "user", "content": "Why is the sky blue?"}]',
            'inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_tensors="pt")',
        ]
    else:
        lines += ['inputs = tokenizer("The sky is blue because", return_tensors="pt", return_token_type_ids=False)']
    if head != "ForCausalLM":
        return "\n".join([*lines, "print(model(**inputs.to(model.device))[0])"])
    lines += [
        "output = model.generate(**inputs.to(model.device), max_new_tokens=128)",
        'print(tokenizer.decode(output[0, inputs["input_ids"].shape[1] :], skip_special_tokens=True))',
    ]
    return "\n".join(lines)


def _head(repo: "Repo") -> str:
    architecture = (repo.settings.get("architectures") or ["ForCausalLM"])[0]
    return next(head for head in TASKS if architecture.endswith(head))


def _header_of(card: str) -> dict[str, Any]:
    """A card's metadata, with every value as text: YAML would otherwise read Norwegian, `no`, as false."""
    found = REGEX_YAML_BLOCK.search(card)
    try:
        header = yaml.load(found[2], yaml.BaseLoader) if found else {}
    except yaml.YAMLError as error:
        raise ValueError(f"the metadata of the source's {CARD} is not valid YAML: {error}") from None
    return header if isinstance(header, dict) else {}


def _metadata(repo: "Repo", header: dict[str, Any], is_ours: bool, licence_file: str | None) -> ModelCardData:
    def values(key: str) -> list[str]:
        found = header[key] if isinstance(header.get(key), list) else [header.get(key)]
        return [" ".join(value.split()) for value in found if isinstance(value, str) and value not in YAML_NULLS]

    source, is_exaone = repo.source, repo.config.model_type == "exaone4"
    if repo.base_model and not HUB_ID.fullmatch(repo.base_model):
        raise ValueError(f"--base-model needs a Hub id such as owner/name, not {repo.base_model!r}")
    bases = list(filter(HUB_ID.fullmatch, values("base_model")))  # trainers also put local paths here
    if repo.base_model:
        bases = [repo.base_model]
    elif not (source.folder or source.source == repo.repo_id or (is_ours and bases)):
        bases = [source.source]

    licence: dict[str, Any] = {"license": "apache-2.0"}
    licence |= {key: values(key)[0] for key in ("license", "license_name", "license_link") if values(key)}
    if is_exaone:  # a fine-tune cannot shed it
        licence = {"license": "other", "license_name": "exaone", "license_link": licence_file or EXAONE_LICENCE}
    earlier_name = values("model_name")[0] if is_ours and values("model_name") else None
    name = Path(repo.repo_id or "").name or earlier_name or Path(source.source).resolve().name
    return ModelCardData(
        model_name=" ".join(name.split()),
        library_name="transformers",
        pipeline_tag=TASKS[_head(repo)],
        base_model=bases or None,
        base_model_relation="quantized" if bases and repo.settings.get("quantization_config") else None,
        language=values("language") or (["en", "ko", "es"] if is_exaone else ["en", "zh"]),
        datasets=values("datasets") or None,
        tags=[*values("tags"), repo.config.model_type, "custom_code", "exaone-ernie"],
        **licence,
    )


def _architecture(repo: "Repo") -> dict[str, str]:
    config, scheme = repo.config, repo.settings.get("quantization_config")
    rows = {
        "Layers": f"{config.num_hidden_layers}",
        "Hidden size": f"{config.hidden_size:,}",
        "Attention": f"{config.num_attention_heads} query heads and {config.num_key_value_heads} KV heads, "
        f"of size {config.head_size}",
        "Context": f"{config.max_position_embeddings:,} tokens",
        "Vocabulary": f"{config.vocab_size:,} tokens",
    }
    if windows := list(filter(None, config.windows)):
        rows["Sliding window"] = f"{windows[0]:,} tokens, in {len(windows)} of the layers"
    if hasattr(config, "moe_k"):
        rows["Experts"] = f"{config.moe_k} chosen of {config.moe_num_experts}, {config.moe_num_shared_experts} shared"
    if scheme:
        bits = sorted({(g.get("weights") or {}).get("num_bits", 0) for g in scheme.get("config_groups", {}).values()})
        rows["Quantisation"] = ", ".join([str(scheme.get("quant_method")), *(f"{n}-bit weights" for n in bits if n)])
    else:
        rows["Stored parameters"] = f"{sum(prod(tensor.shape) for tensor in repo.tensors.values()):,}"
    return rows
