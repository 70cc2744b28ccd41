"""EXAONE 4.0's config."""

import transformers

from .configuration_common import CheckedConfig, require, require_count

LAYER_TYPES = {"L": "sliding_attention", "G": "full_attention"}


class FlashExaone4Config(CheckedConfig, transformers.Exaone4Config):
    auto_tasks = (*CheckedConfig.auto_tasks, "QuestionAnswering")
    layer_types: list[str] | None = None

    def __post_init__(self, **kwargs: object) -> None:
        if self.layer_types is None:
            pattern = self._pattern()
            self.layer_types = [
                LAYER_TYPES[pattern[i % len(pattern)]] for i in range(self.num_hidden_layers)
            ]
        # A longer list could be a cut in depth, but also a pruned layer anywhere in the middle.
        kinds, depth = self.layer_types, self.num_hidden_layers
        is_clear = not isinstance(depth, int) or len(kinds) <= depth or len(set(kinds)) == 1
        require(is_clear, "layer_types", kinds, f"it must list just the {depth} layers that remain")
        super().__post_init__(**kwargs)

    def _pattern(self) -> str:
        pattern = "G" if self.sliding_window is None else self.sliding_window_pattern
        if type(pattern) is int and pattern > 0:
            return "L" * (pattern - 1) + "G"
        valid = isinstance(pattern, str) and pattern and set(pattern) <= set(LAYER_TYPES)
        require(
            valid,
            "sliding_window_pattern",
            pattern,
            'a window needs a pattern like "LLLG" or 4, or layer_types',
        )
        return pattern

    def window(self, layer: int) -> int | None:
        return (
            self.sliding_window
            if self.layer_types and self.layer_types[layer] == "sliding_attention"
            else None
        )

    def check(self) -> None:
        super().check()
        # A cut in depth is legal.
        self.layer_types = kinds = (self.layer_types or [])[: self.num_hidden_layers]
        valid = len(kinds) == self.num_hidden_layers and set(kinds) <= set(LAYER_TYPES.values())
        require(
            valid,
            "layer_types",
            kinds,
            f"each of the {self.num_hidden_layers} layers needs to be sliding or full",
        )
        if self.sliding_window is not None or "sliding_attention" in kinds:
            require_count("sliding_window", self.sliding_window)
        require(
            0 <= self.attention_dropout < 1,
            "attention_dropout",
            self.attention_dropout,
            "it must be in [0, 1)",
        )
