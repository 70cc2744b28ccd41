"""Tiny versions of the six published configs, and helpers that most tests share."""

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

import exaone_ernie
from exaone_ernie.hub_upload.random_weights import published_config

EXAONE, HYBRID = "EXAONE-4.0-1.2B", "EXAONE-4.0-32B"
ERNIE, MOE = "ERNIE-4.5-0.3B-PT", "ERNIE-4.5-21B-A3B-PT"
THINKING, BIG_MOE = "ERNIE-4.5-21B-A3B-Thinking", "ERNIE-4.5-300B-A47B-PT"
ALL_SIX = [EXAONE, HYBRID, ERNIE, MOE, THINKING, BIG_MOE]
FAMILIES = [HYBRID, ERNIE, MOE]
VOCAB, WINDOW = 512, 16


def tiny_config(name, **overrides):
    config = published_config(name, layers=5 if name == BIG_MOE else 4)
    config |= {"vocab_size": VOCAB, "hidden_size": 128, "intermediate_size": 256, "eos_token_id": 2}
    config |= {"num_attention_heads": 4, "num_key_value_heads": 2}
    if "head_dim" in config:
        config["head_dim"] = 64
    if config.get("sliding_window"):
        config["sliding_window"] = WINDOW
    if "moe_k" in config:
        config |= {"moe_num_experts": 8, "moe_k": 3, "moe_intermediate_size": 64}
    return config | overrides


def ours(folder, dtype=torch.float32, **kwargs):
    model = exaone_ernie.from_pretrained(folder, dtype=dtype, **kwargs)
    assert type(model).__name__.startswith("Flash")
    return model


def stock(folder, dtype=torch.float32, **kwargs):
    model, report = AutoModelForCausalLM.from_pretrained(
        folder, dtype=dtype, trust_remote_code=False, output_loading_info=True, **kwargs
    )
    assert type(model).__module__.startswith("transformers.models.")
    assert not report["missing_keys"]
    return model


def tokens(*shape, seed=0):
    """Ids above the special tokens."""
    return torch.randint(3, VOCAB, shape, generator=torch.Generator().manual_seed(seed))


def left_padded(prompts):
    width = max(map(len, prompts))
    ids = torch.stack([torch.nn.functional.pad(prompt, (width - len(prompt), 0)) for prompt in prompts])
    return {"input_ids": ids, "attention_mask": (ids != 0).long()}


def greedy(model, input_ids, count=24, **kwargs):
    defaults = {"max_new_tokens": count, "do_sample": False, "eos_token_id": None, "pad_token_id": 0}
    if "attention_mask" not in kwargs:
        defaults["attention_mask"] = torch.ones_like(input_ids)
    return model.generate(input_ids, **defaults | kwargs)


def assert_exact(got, wanted):
    """The float32 promise. The logits of the tiny models are about 1 in size."""
    assert wanted.abs().max() > 0.5
    torch.testing.assert_close(got, wanted, atol=2e-4, rtol=0)


def stored_tensors(folder):
    return {name: tensor for file in folder.glob("*.safetensors") for name, tensor in load_file(file).items()}


def assert_same_tensors(got, wanted):
    assert got.keys() == wanted.keys()
    for name, tensor in wanted.items():
        assert got[name].dtype == tensor.dtype and torch.equal(got[name], tensor), name


def assert_recorded(model):
    """The whole model has decoded on the Numba kernels, from recordings."""
    _, recordings = next(m.engine for m in model.modules() if hasattr(m, "layers")).surveys["model"]
    assert model.last_backend == ("numba", "numba", None) and recordings.works and recordings.rehearsed
