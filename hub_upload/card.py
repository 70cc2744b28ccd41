"""The model card: our generated part, among the user's own text."""

import re
from dataclasses import replace
from importlib.resources import files
from math import prod
from typing import TYPE_CHECKING

from jinja2 import Template

from ..configuration.configuration_common import Json
from ..configuration.version import __version__
from ..modeling.bundle import PARTS, code_files, file_name
from .card_metadata import as_yaml, head_of, metadata
from .card_text import Card, fingerprint, paragraphs
from .companions import read_text

if TYPE_CHECKING:
    from .repo import Repo

CARD, SOURCE_CARD, REPORT = "README.md", "SOURCE_CARD.md", "verification.json"
FAMILY_NAMES = {"exaone4": "EXAONE 4.0", "ernie4_5": "ERNIE 4.5", "ernie4_5_moe": "ERNIE 4.5 MoE"}


def card_files(repo: "Repo", names: list[str], report: Json | None) -> dict[str, str]:
    """The card of a repo that holds `names`, and the source's card if it has one."""
    source_text = read_text(repo.source, CARD) or ""
    target_text = (repo.target and read_text(repo.target, CARD)) or ""
    source, target = Card.parse(source_text), Card.parse(target_text)
    data = metadata(repo, source, target)

    kept = read_text(repo.source, SOURCE_CARD)
    if not source.is_ours and kept is None:
        # It describes the model that this one comes from, so it becomes a file of its own.
        kept, source = source_text, Card("", "")
    if kept and kept == target_text:
        target = Card("", "")
    earlier = (repo.target and read_text(repo.target, SOURCE_CARD)) or ""
    kept = kept or earlier
    cards = {SOURCE_CARD: kept} if kept else {}

    card = replace(target.with_text_of(source), header=as_yaml(data))
    cards[CARD] = card.around(generated(repo, data, report, bool(kept)), [*names, *cards])
    if not set(paragraphs(earlier)) <= set(paragraphs(kept)):  # it may be the only copy
        cards[f"SOURCE_CARD.{fingerprint(earlier)}.md"] = earlier
    return cards


def generated(repo: "Repo", data: Json, report: Json | None, has_source_card: bool) -> str:
    template = Template((files(__package__) / "card.md").read_text(encoding="utf-8"))
    code = code_files(repo.config)
    return template.render(
        data=data,
        plain=plain,
        family=FAMILY_NAMES[repo.config.model_type],
        packages=_packages(repo),
        snippet=snippet(repo),
        version=__version__,
        code={file_name(name): part for name, part in PARTS.items() if file_name(name) in code},
        architecture=_architecture(repo),
        report=report,
        licence_file=repo.companions.licence_file,
        tokenizer_code=[name for name in repo.companions.names if name.endswith(".py")],
        has_source_card=has_source_card,
        has_adapter=bool(repo.adapter),
    )


def plain(text: object) -> str:
    """Text that Markdown shows as it is."""
    return re.sub(r"[\\`*_{}\[\]<>()#!|~&$:@]", r"\\\g<0>", " ".join(str(text).split()))


def snippet(repo: "Repo", revision: str | None = None) -> str:
    head, has_tokenizer = head_of(repo), repo.companions.has_tokenizer
    options = (f'revision="{revision}", ' if revision else "") + "trust_remote_code=True"
    here = '"."  # the folder that holds this card, or its id on the Hub'
    lines = [
        f"from transformers import AutoModel{head}" + ", AutoTokenizer" * has_tokenizer,
        "",
        f'repo = "{repo.repo_id}"' if repo.repo_id else f"repo = {here}",
        f'model = AutoModel{head}.from_pretrained(repo, {options}, device_map="auto")',
    ]
    if not has_tokenizer:
        return "\n".join(lines)
    lines += [f"tokenizer = AutoTokenizer.from_pretrained(repo, {options})", ""]
    if head == "ForCausalLM" and repo.companions.has_default_template:
        lines += [
            'messages = [{"role": "user", "content": "Why is the sky blue?"}]',
            "inputs = tokenizer.apply_chat_template(messages, add_generation_prompt=True, "
            'return_tensors="pt")',
        ]
    else:
        lines += ['inputs = tokenizer("The sky is blue because", return_tensors="pt")']
    # Only the ids, because a tokenizer may also return inputs that the model does not take.
    lines += ['ids = inputs["input_ids"].to(model.device)']
    if head != "ForCausalLM":
        return "\n".join([*lines, "print(model(ids)[0])"])
    lines += [
        "output = model.generate(ids, attention_mask=ids.new_ones(ids.shape), max_new_tokens=128)",
        "print(tokenizer.decode(output[0, ids.shape[1] :], skip_special_tokens=True))",
    ]
    return "\n".join(lines)


def _packages(repo: "Repo") -> list[str]:
    """What the snippet needs beside torch and transformers, and what makes it fast on a CPU."""
    names, scheme = repo.companions.names, repo.settings.get("quantization_config") or {}
    converts_tokenizer = "tokenizer.model" in names and "tokenizer.json" not in names
    needed = {
        "accelerate numba": True,
        "peft": repo.adapter,
        "bitsandbytes": scheme.get("quant_method") == "bitsandbytes",
        "sentencepiece protobuf": converts_tokenizer,
    }
    return list(filter(needed.get, needed))


def _architecture(repo: "Repo") -> dict[str, str]:
    config, scheme = repo.config, repo.settings.get("quantization_config")
    rows = {
        "Layers": f"{config.num_hidden_layers}",
        "Hidden size": f"{config.hidden_size:,}",
        "Attention": f"{config.num_attention_heads} query heads and "
        f"{config.num_key_value_heads} KV heads, "
        f"of size {config.head_size}",
        "Context": f"{config.context_limit:,} tokens",
        "Vocabulary": f"{config.vocab_size:,} tokens",
    }
    if windows := list(filter(None, config.windows)):
        rows["Sliding window"] = f"{windows[0]:,} tokens, in {len(windows)} of the layers"
    if hasattr(config, "moe_k"):
        rows["Experts"] = (
            f"{config.moe_k} chosen of {config.moe_num_experts}, "
            f"{config.moe_num_shared_experts} shared"
        )
    if scheme:
        groups = (scheme.get("config_groups") or {}).values()
        bits = sorted({(group.get("weights") or {}).get("num_bits", 0) for group in groups})
        rows["Quantisation"] = ", ".join(
            [str(scheme.get("quant_method")), *(f"{n}-bit weights" for n in bits if n)]
        )
    else:
        rows["Stored parameters"] = (
            f"{sum(prod(tensor.shape) for tensor in repo.tensors.values()):,}"
        )
    return rows
