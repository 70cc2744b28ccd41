"""What the three configs add to stock's: refusing values that cannot work, by name."""

import json
from math import isfinite
from pathlib import Path
from typing import Any

import torch
import transformers
from packaging.version import Version

for package, oldest in ((torch, "2.11"), (transformers, "5.17")):
    if Version(package.__version__).release < Version(oldest).release:
        raise ImportError(
            f"exaone-ernie needs {package.__name__} {oldest} or newer, but {package.__version__} is installed. "
            f"Run: pip install --upgrade {package.__name__}"
        )

# The others change their frequencies with the length of the input, which no cache of rotated keys can follow.
ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "yarn": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}
SIZES = (
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers",
    "num_attention_heads", "num_key_value_heads", "max_position_embeddings",
)  # fmt: skip


def require(holds: object, key: str, value: object, rule: str) -> None:
    if not holds:
        raise ValueError(f"config.json: `{key}` is {value!r}, but {rule}")


def require_count(key: str, value: Any, least: int = 1) -> None:
    require(type(value) is int and value >= least, key, value, f"it must be a whole number of at least {least}")


def require_positive(key: str, value: Any) -> None:
    require(type(value) in (int, float) and isfinite(value) and value > 0, key, value, "it must be a positive number")


def read_json(path: str | Path) -> dict[str, Any]:
    try:
        content = json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} does not hold a JSON object")
    return content


class CheckedConfig:
    """Goes before the stock config class among the bases."""

    def __post_init__(self: Any, **kwargs: Any) -> None:
        for key in SIZES:
            if key != "num_key_value_heads" or self.num_key_value_heads is not None:
                require_count(key, getattr(self, key))
        for key, dtype in (("dtype", self.dtype), ("torch_dtype", kwargs.get("torch_dtype"))):
            known = not isinstance(dtype, str) or isinstance(getattr(torch, dtype, None), torch.dtype)
            require(known, key, dtype, 'it must name a torch dtype, such as "bfloat16"')
        scheme = kwargs.get("quantization_config")
        is_object = isinstance(scheme, dict | None) or hasattr(scheme, "to_dict")
        require(is_object, "quantization_config", scheme, "it must be an object")
        names = self.architectures
        require(isinstance(names, list | tuple | None), "architectures", names, "it must be a list of class names")
        # The Thinking checkpoint's file says "eager", which older transformers would obey at a great cost in speed.
        kwargs.pop("_attn_implementation", None)
        super().__post_init__(**kwargs)  # type: ignore[misc]
        self.check()

    @classmethod
    def _dict_from_json_file(cls: Any, json_file: str | Path) -> dict[str, Any]:
        return cls._decode_special_floats(read_json(json_file))

    def to_dict(self: Any) -> dict[str, Any]:
        """Saved configs name stock's classes, so that stock, vLLM and llama.cpp still recognise them."""
        values = super().to_dict()  # type: ignore[misc]
        if names := values.get("architectures"):
            values["architectures"] = [n.removeprefix("Flash").replace("Ernie4_5_For", "Ernie4_5For") for n in names]
        return values

    @property
    def head_size(self: Any) -> int:
        return getattr(self, "head_dim", None) or self.hidden_size // self.num_attention_heads

    def window(self, layer: int) -> int | None:
        """How many keys a query of this layer sees, its own included; None for all."""
        return None

    @property
    def windows(self: Any) -> list[int | None]:
        return [self.window(layer) for layer in range(self.num_hidden_layers)]

    def is_sparse(self, layer: int) -> bool:
        return False

    def check(self: Any) -> None:
        """Runs again when a model is built, since `from_pretrained` sets its overrides after construction."""
        for key in SIZES:
            require_count(key, getattr(self, key))
        heads, kv_heads = self.num_attention_heads, self.num_key_value_heads
        require(heads % kv_heads == 0, "num_key_value_heads", kv_heads, f"it must divide num_attention_heads ({heads})")
        require_count("head_dim", getattr(self, "head_dim", self.head_size), 2)
        require(self.head_size % 2 == 0, "head_dim", self.head_size, "RoPE needs an even head size")
        require(self.hidden_act in ("silu", "swish"), "hidden_act", self.hidden_act, "only silu is implemented")
        require_positive("rms_norm_eps", self.rms_norm_eps)
        pad = self.pad_token_id
        require(pad is None or abs(pad) < self.vocab_size, "pad_token_id", pad, "it must be below vocab_size")
        causal = getattr(self, "is_causal", True)
        require(causal, "is_causal", causal, "only causal attention is implemented")

        rope = self.rope_parameters
        kind = rope.get("rope_type", "default")
        require(kind in ROPE_KEYS, "rope_type", kind, f"only {', '.join(ROPE_KEYS)} are implemented")
        for key in ("rope_theta", *ROPE_KEYS[kind]):
            require_positive(key, rope.get(key))
        if kind == "llama3":
            high = rope["high_freq_factor"]
            require(high > rope["low_freq_factor"], "high_freq_factor", high, "it must exceed low_freq_factor")
        share = rope.get("partial_rotary_factor", 1)
        require(share == 1, "partial_rotary_factor", share, "RoPE covers the whole head in these models")
