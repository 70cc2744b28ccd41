"""What the three configs add to stock's: refusing values that cannot work, by name."""

import json
from math import inf
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar

import torch
import transformers
from packaging.version import Version

for package, oldest in ((torch, "2.11"), (transformers, "5.17")):
    if Version(package.__version__).release < Version(oldest).release:
        raise ImportError(
            f"exaone-ernie needs {package.__name__} {oldest} or newer, but "
            f"{package.__version__} is installed. "
            f"Run: pip install --upgrade {package.__name__}"
        )

ROPE_KEYS = {
    "default": (),
    "linear": ("factor",),
    "dynamic": ("factor",),
    "yarn": ("factor",),
    "llama3": ("factor", "low_freq_factor", "high_freq_factor", "original_max_position_embeddings"),
}
SIZES = (
    "vocab_size", "hidden_size", "intermediate_size", "num_hidden_layers",
    "num_attention_heads", "num_key_value_heads", "max_position_embeddings",
)  # fmt: skip


Json = dict[str, Any]
# Only for the type checker: at run time, the stock config class comes next among the bases.
StockConfig = transformers.PreTrainedConfig if TYPE_CHECKING else object


def require(holds: object, key: str, value: object, rule: str) -> None:
    if not holds:
        raise ValueError(f"config.json: `{key}` is {value!r}, but {rule}")


def require_count(key: str, value: object, least: int = 1) -> None:
    require(
        type(value) is int and value >= least,
        key,
        value,
        f"it must be a whole number of at least {least}",
    )


def require_positive(key: str, value: object) -> None:
    is_number = isinstance(value, int | float) and not isinstance(value, bool) and 0 < value < inf
    require(is_number, key, value, "it must be a positive number")


def read_json(path: str | Path) -> Json:
    try:
        content = json.loads(Path(path).read_bytes())
    except ValueError as error:
        raise ValueError(f"{path} is not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{path} does not hold a JSON object")
    return content


class CheckedConfig(StockConfig):  # type: ignore[misc, valid-type]
    """Goes before the stock config class among the bases."""

    auto_tasks: ClassVar[tuple[str, ...]] = (
        "CausalLM",
        "SequenceClassification",
        "TokenClassification",
    )

    if TYPE_CHECKING:  # transformers would make fields of these
        vocab_size: int
        hidden_size: int
        intermediate_size: int
        num_hidden_layers: int
        num_attention_heads: int
        num_key_value_heads: int
        max_position_embeddings: int
        rms_norm_eps: float
        initializer_range: float
        rope_parameters: Json
        pad_token_id: int | None
        tie_word_embeddings: bool
        use_cache: bool
        architectures: list[str] | None

    def __post_init__(self, **kwargs: object) -> None:
        for key in SIZES:
            if key != "num_key_value_heads" or self.num_key_value_heads is not None:
                require_count(key, getattr(self, key))
        for key, dtype in (("dtype", self.dtype), ("torch_dtype", kwargs.get("torch_dtype"))):
            known = not isinstance(dtype, str) or isinstance(
                getattr(torch, dtype, None), torch.dtype
            )
            require(known, key, dtype, 'it must name a torch dtype, such as "bfloat16"')
        scheme = kwargs.get("quantization_config")
        is_object = isinstance(scheme, dict | None) or hasattr(scheme, "to_dict")
        require(is_object, "quantization_config", scheme, "it must be an object")
        names = self.architectures
        require(
            isinstance(names, list | tuple | None),
            "architectures",
            names,
            "it must be a list of class names",
        )
        # The Thinking checkpoint's file says "eager", which older transformers would obey at a
        # great cost in speed.
        kwargs.pop("_attn_implementation", None)
        super().__post_init__(**kwargs)
        self.check()

    @classmethod
    def _dict_from_json_file(cls, json_file: str | Path) -> Json:
        return read_json(json_file)

    def to_dict(self) -> Json:
        """Saved configs name stock's classes, so that stock, vLLM and llama.cpp still recognise
        them."""
        values = super().to_dict()
        if names := values.get("architectures"):
            values["architectures"] = [
                n.removeprefix("Flash").replace("Ernie4_5_For", "Ernie4_5For") for n in names
            ]
        return values

    @property
    def head_size(self) -> int:
        return getattr(self, "head_dim", None) or self.hidden_size // self.num_attention_heads

    @property
    def cached_numbers_per_token(self) -> int:
        return 2 * self.num_hidden_layers * self.num_key_value_heads * self.head_size

    @property
    def context_limit(self) -> int:
        """Scaled RoPE reaches past `max_position_embeddings`, but llama3's is counted in it."""
        rope, limit = self.rope_parameters, self.max_position_embeddings
        if rope["rope_type"] in ("default", "llama3"):
            return limit
        trained = rope.get("original_max_position_embeddings") or limit
        return max(limit, int(trained * rope["factor"]))

    @property
    def rope_follows_length(self) -> bool:
        return self.rope_parameters["rope_type"] == "dynamic"

    def window(self, layer: int) -> int | None:
        """How many keys a query of this layer sees, its own included; None for all."""
        return None

    @property
    def windows(self) -> list[int | None]:
        return [self.window(layer) for layer in range(self.num_hidden_layers)]

    def check(self) -> None:
        """Runs again when a model is built, since `from_pretrained` sets its overrides after
        construction."""
        for key in SIZES:
            require_count(key, getattr(self, key))
        heads, kv_heads = self.num_attention_heads, self.num_key_value_heads
        require(
            heads % kv_heads == 0,
            "num_key_value_heads",
            kv_heads,
            f"it must divide num_attention_heads ({heads})",
        )
        require_count("head_dim", getattr(self, "head_dim", self.head_size), 2)
        require(self.head_size % 2 == 0, "head_dim", self.head_size, "RoPE needs an even head size")
        require(
            self.hidden_act in ("silu", "swish"),
            "hidden_act",
            self.hidden_act,
            "only silu is implemented",
        )
        require_positive("rms_norm_eps", self.rms_norm_eps)
        pad = self.pad_token_id
        require(
            pad is None or abs(pad) < self.vocab_size,
            "pad_token_id",
            pad,
            "it must be below vocab_size",
        )
        causal = getattr(self, "is_causal", True)
        require(causal, "is_causal", causal, "only causal attention is implemented")

        rope = self.rope_parameters
        kind = rope.get("rope_type", "default")
        require(
            kind in ROPE_KEYS, "rope_type", kind, f"only {', '.join(ROPE_KEYS)} are implemented"
        )
        for key in ("rope_theta", *ROPE_KEYS[kind]):
            require_positive(key, rope.get(key))
        if kind == "llama3":
            high = rope["high_freq_factor"]
            require(
                high > rope["low_freq_factor"],
                "high_freq_factor",
                high,
                "it must exceed low_freq_factor",
            )
        share = rope.get("partial_rotary_factor", 1)
        require(
            share == 1, "partial_rotary_factor", share, "RoPE covers the whole head in these models"
        )
