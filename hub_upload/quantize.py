"""Writes a remote-code repo whose matrices are packed in compressed-tensors' format."""

import re
import sys
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import NamedTuple

import torch
from safetensors.torch import save_file
from torch import Tensor
from tqdm.auto import tqdm
from transformers import AutoTokenizer, PreTrainedConfig

from ..configuration.configuration_common import Json
from ..modeling.checkpoint.files import ADAPTER_CONFIG
from ..modeling.checkpoint.layout import PREFIX, backbone_shapes
from ..modeling.checkpoint.memory import DTYPES
from ..modeling.hf.saving import write_files
from ..modeling.moe.layout import ONE_EXPERT, unstacked
from ..modeling.ops.weights import Matrix
from .adapters import MERGE
from .build import copy_files, new_folder
from .calibration import calibrate
from .calibration_text import own_text, text_of_file
from .families import causal_lm_class
from .hub_errors import retrying
from .repo import Repo
from .rounding import rounded
from .shards import read_shard, write_shards

SHARD_BYTES = 1 << 30
# The group sizes that vLLM's kernels take, best first.
GROUPS = {4: (32,), 8: (128, 64, 32)}
HEAD, EMBEDDING = "lm_head.weight", "embed_tokens.weight"
# The modules of a role share one format, because vLLM fuses them. Stock decodes the routed experts
# with the format of the first pattern that says "experts", so no other pattern may.
ROLES = {
    "qkv": r".*layers\.\d+\.self_attn\.[qkv]_proj$",
    "output": r".*layers\.\d+\.self_attn\.o_proj$",
    "gate_up": r".*layers\.\d+\.mlp\.(gate|up)_proj$",
    "down": r".*layers\.\d+\.mlp\.down_proj$",
    "shared_gate_up": r".*layers\.\d+\.mlp\.shared_\w+\.(gate|up)_proj$",
    "shared_down": r".*layers\.\d+\.mlp\.shared_\w+\.down_proj$",
    "experts": r".*layers\.\d+\.mlp\.experts\.\d+\.(gate|up|down)_proj$",
    "head": r"lm_head$",
}
# In a 4-bit model, 8 bits buy the most in the head and in q, k and v
# (benchmarks/quantization_quality.py). The head always gets them; q, k and v do if a token then
# reads at most this many times what llama.cpp's Q4_0 reads.
READ_BUDGET = 1.1
Q4_0_BITS, Q4_0_HEAD_BITS = 4.5, 6.5625
NEVER_PACKED = (r".*mlp\.gate$", r".*mtp_.*")


class Format(NamedTuple):
    bits: int
    group: int


def quantize(
    source: str | Path,
    out: str | Path,
    bits: int,
    revision: str | None = None,
    calibration: str | Path | None = None,
    fast: bool = False,
) -> Path:
    """4 bits are calibrated on text that the model writes, or on the file `calibration`."""
    if bits not in GROUPS:
        raise ValueError(f"bits must be 4 or 8, not {bits!r}")
    if calibration and (fast or bits == 8):
        raise ValueError("--calibration applies only to --bits 4 without --fast")
    repo = retrying(lambda: Repo.of(source, revision=revision))
    if repo.adapter:
        raise ValueError(
            f"{ADAPTER_CONFIG} of {source} could not be applied to packed weights; {MERGE}"
        )
    if repo.settings.get("quantization_config"):
        raise ValueError(
            f"{source} is already quantised; start from the checkpoint that it was made from"
        )
    formats = choose_formats(repo.config, bits)
    if not formats:
        raise ValueError(f"no matrix of {source} has a multiple of {min(GROUPS[bits])} columns")
    repo.settings["quantization_config"] = scheme_of(formats)
    # A tied head is the largest matrix that every token reads, so it gets a packed copy of its own.
    unties = "head" in formats and repo.config.tie_word_embeddings
    if unties:
        repo.settings["tie_word_embeddings"] = False
    repo.warn_of_gaps()
    with new_folder(out) as folder, TemporaryDirectory(dir=folder.parent) as calibrated:
        if bits == 4 and not fast:
            _calibrate(repo, formats, calibration, Path(calibrated))
        write_files(repo.written_files(), folder)
        copy_files(repo.companions.copied, folder)
        tensors = _untied(repo) if unties else _source_tensors(repo)
        write_shards(_packed(tensors, formats, Path(calibrated)), folder, SHARD_BYTES)
    return Path(out)


def _calibrate(repo: Repo, formats: dict[str, Format], file: str | Path | None, out: Path) -> None:
    """Leaves a file in `out` for each matrix that enough of the text reaches."""
    source, config = repo.source, repo.config
    tokenizer = None
    if repo.companions.has_tokenizer:
        options = {"config": config, "trust_remote_code": False, **source.pinned}
        tokenizer = AutoTokenizer.from_pretrained(source.source, **options)
    if file and not tokenizer:
        raise ValueError(f"{source.source} has no tokenizer, so it cannot read {file}")
    if not file and "head" not in formats:
        print("exaone-ernie: rounding plainly, as this model writes no text", file=sys.stderr)
        return
    text = text_of_file(file, tokenizer, config.max_position_embeddings) if file else None
    for _ in _source_tensors(repo, "Checking"):  # a NaN is to be named, not run
        pass
    dtype = next(DTYPES[t.dtype] for name, t in repo.tensors.items() if role_of(name))
    in_files = any(map(ONE_EXPERT.search, repo.tensors))
    model = causal_lm_class(repo.settings).from_pretrained(
        source.source, dtype=dtype, experts_on_demand=in_files or None, **source.pinned
    )
    if hasattr(model, "unstack_experts") and not in_files:
        model.unstack_experts()
    groups = {
        name: packing.group
        for name, _ in model.named_modules()
        if (packing := formats.get(role_of(f"{name}.weight") or "")) and packing.bits == 4
    }

    def keep(name: str, matrix: Matrix) -> None:
        save_file(_parts(matrix), out / PREFIX.sub("", f"{name}.weight"))

    calibrate(model, own_text(model, tokenizer) if text is None else text, groups, keep)


def role_of(name: str) -> str | None:
    module, _, kind = name.rpartition(".")
    return next(
        (role for role, pattern in ROLES.items() if kind == "weight" and re.match(pattern, module)),
        None,
    )


def choose_formats(config: PreTrainedConfig, bits: int) -> dict[str, Format]:
    """By role. One that no group size fits is left out, and stays as it is."""
    shapes = backbone_shapes(config)
    if any(name.endswith("ForCausalLM") for name in config.architectures or ()):
        shapes[HEAD] = shapes[EMBEDDING]
    widths: dict[str, set[int]] = defaultdict(set)
    read: dict[str, float] = defaultdict(float)  # the weights that one token meets
    for name, shape in shapes.items():
        if role := role_of(name):
            widths[role].add(shape[1])
            read[role] += (
                shape[0]
                * shape[1]
                * (config.moe_k / config.moe_num_experts if role == "experts" else 1)
            )

    def with_wide(*wide: str) -> dict[str, Format]:
        fitted = {
            role: _fitted(8 if role in wide else bits, columns) for role, columns in widths.items()
        }
        return {role: packing for role, packing in fitted.items() if packing}

    formats = with_wide("head", "qkv")
    cost = sum(
        read[role] * (packing.bits + 16 / packing.group) for role, packing in formats.items()
    )
    q4_0 = sum(read[role] * (Q4_0_HEAD_BITS if role == "head" else Q4_0_BITS) for role in formats)
    return formats if cost <= READ_BUDGET * q4_0 else with_wide("head")


def _fitted(bits: int, widths: set[int]) -> Format | None:
    return next(
        (
            Format(bits, group)
            for group in GROUPS[bits]
            if all(width % group == 0 for width in widths)
        ),
        None,
    )


def scheme_of(formats: dict[str, Format]) -> Json:
    """The `quantization_config` of config.json."""
    weights = {"type": "int", "symmetric": True, "strategy": "group", "dynamic": False}
    # Stock's `dequantize=True` reads every dense matrix in the first format. Too wide a one fails;
    # too narrow misreads.
    widest_first = sorted(formats.items(), key=lambda item: item[1], reverse=True)
    groups = {
        role: {
            "targets": [f"re:{ROLES[role]}"],
            "format": "pack-quantized",
            "weights": {"num_bits": bits, "group_size": group, **weights},
        }
        for role, (bits, group) in widest_first
    }
    ignored = [*NEVER_PACKED, *(pattern for role, pattern in ROLES.items() if role not in formats)]
    return {
        "quant_method": "compressed-tensors",
        "format": "pack-quantized",
        "quantization_status": "compressed",
        "config_groups": groups,
        "ignore": [f"re:{pattern}" for pattern in ignored],
    }


def _source_tensors(repo: Repo, title: str = "Quantising") -> Iterator[tuple[str, Tensor]]:
    total = sum(tensor.nbytes for tensor in repo.tensors.values())
    with tqdm(total=total, desc=title, unit="B", unit_scale=True) as progress:
        for file in repo.shards():
            for name, tensor in read_shard(repo.source.path(file)):
                # A NaN reaches both extremes, and finding them needs no mask of the tensor's size.
                if tensor.numel() and not all(extreme.isfinite() for extreme in tensor.aminmax()):
                    raise ValueError(f"{name} in {file} holds NaN or infinite values")
                # Some trainers store a layer's experts stacked; the packed format has a matrix for
                # each.
                for part, matrix in unstacked(name, tensor):
                    yield part, matrix if matrix is tensor else matrix.clone()
                progress.update(tensor.nbytes)


def _untied(repo: Repo) -> Iterator[tuple[str, Tensor]]:
    """A tied checkpoint may store the embedding, the head or both."""
    stored = {PREFIX.sub("", name) for name in repo.tensors}
    for name, tensor in _source_tensors(repo):
        yield name, tensor
        if name.endswith(EMBEDDING) and HEAD not in stored:
            yield HEAD, tensor
        elif name == HEAD and EMBEDDING not in stored:
            yield f"model.{EMBEDDING}", tensor


def _parts(matrix: Matrix) -> dict[str, Tensor]:
    assert matrix.scales is not None
    return {"packed": matrix.data, "scale": matrix.scales}


def _packed(
    tensors: Iterator[tuple[str, Tensor]], formats: dict[str, Format], calibrated: Path
) -> Iterator[tuple[str, Tensor]]:
    for name, tensor in tensors:
        if packing := formats.get(role_of(name) or ""):
            file = calibrated / PREFIX.sub("", name)
            parts = dict(read_shard(file)) if file.exists() else _parts(rounded(tensor, *packing))
            file.unlink(missing_ok=True)
            yield from ((f"{name}_{part}", parts[part]) for part in ("packed", "scale"))
            yield f"{name}_shape", torch.tensor(tensor.shape)
        else:
            yield name, tensor
