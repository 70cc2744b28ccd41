"""The tensors that a config implies.

They are read off the family's own modules, built without weights.
"""

import re
from collections.abc import Callable, Collection
from itertools import groupby

from torch import nn

from ...configuration.configuration_common import CheckedConfig

Shapes = dict[str, tuple[int, ...]]
PREFIX = re.compile(r"^(model|transformer)\.")
BACKBONE = ("embed_tokens.", "layers.", "norm.")
LAYER = re.compile(r"layers\.(\d+)\.")


class Layout:
    """Names here lack the base model's prefix.

    A family whose files differ from its modules overrides the methods.
    """

    def __init__(self, language_model: nn.Module) -> None:
        state = language_model.state_dict()
        self.held: Shapes = {
            PREFIX.sub("", name): tuple(tensor.shape) for name, tensor in state.items()
        }

    def backbone(self, stored: Collection[str] = ()) -> Shapes:
        """What every checkpoint has: under the published names, unless `stored` uses others that
        are as good."""
        return {name: shape for name, shape in self.held.items() if name.startswith(BACKBONE)}

    def optional(self, stored: Collection[str] | None = None) -> Shapes:
        """Parts that a checkpoint may leave out: those that `stored` has begun, or else the
        config's."""
        return {}


# By `model_type`. Each family enters itself when its language model's class is defined.
LAYOUTS: dict[str, Callable[[CheckedConfig], Layout]] = {}


def layout_of(config: CheckedConfig) -> Layout:
    return LAYOUTS[config.model_type](config)


def layer_of(name: str) -> int | None:
    layer = LAYER.match(name)
    return int(layer[1]) if layer else None


def backbone_shapes(config: CheckedConfig) -> Shapes:
    return layout_of(config).backbone()


def published_shapes(config: CheckedConfig) -> Shapes:
    """A whole causal language model, under its full names."""
    layout = layout_of(config)
    body = _in_fixed_order(layout.backbone()) | layout.optional()
    head = ["lm_head.bias"] if config.tie_word_embeddings else ["lm_head.bias", "lm_head.weight"]
    shapes = {f"model.{name}": shape for name, shape in body.items()}
    return shapes | {name: layout.held[name] for name in head if name in layout.held}


def _in_fixed_order(shapes: Shapes) -> Shapes:
    """Attention, norms, MLP.

    Seeded random weights are drawn in this order, whatever the modules' own.
    """

    def place(name: str) -> tuple[bool, ...]:
        return ".mlp." in name, "norm" in name, ".post_" not in name

    layers = (sorted(names, key=place) for _, names in groupby(shapes, layer_of))
    return {name: shapes[name] for names in layers for name in names}
