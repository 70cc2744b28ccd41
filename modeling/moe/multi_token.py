"""ERNIE's multi-token head, which drafts token t + 2 from the hidden state at t and token t + 1."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

from ...configuration.configuration_common import CheckedConfig
from ..engine.engine import Engine
from ..layers.basic import RMSNorm
from .layout import MTP_NAMES


class Parts(nn.Module):
    """The head's modules, under their published names."""

    def __init__(self, config: CheckedConfig, layer: nn.Module) -> None:
        super().__init__()
        width, eps = config.hidden_size, config.rms_norm_eps
        self.mtp_emb_norm = nn.ModuleList([RMSNorm(width, eps)])
        self.mtp_hidden_norm = nn.ModuleList([RMSNorm(width, eps)])
        self.mtp_linear_proj = nn.ModuleList([nn.Linear(2 * width, width, bias=False)])
        self.mtp_block = nn.ModuleList([layer])
        for module in layer.modules():
            if isinstance(module, nn.Linear):
                module.register_parameter("bias", None)


class MultiTokenHead(nn.Module):
    """It holds bare, frozen weights, so that optimisers and adapters aimed at `q_proj` pass it by.

    The modules that compute with them lie outside the model's tree.
    """

    parts: Parts

    def __init__(self, config: CheckedConfig, dense_layer: nn.Module) -> None:
        super().__init__()
        vars(self)["parts"] = Parts(config, dense_layer).to("meta").eval()
        for published, held in MTP_NAMES.items():
            shape = self.parts.get_parameter(published).shape
            self.register_parameter(held, nn.Parameter(torch.empty(shape), requires_grad=False))

    def forward(
        self,
        embeddings: Tensor,
        hidden: Tensor,
        engine: Engine,
        run: Callable[[nn.ModuleList, Tensor], Tensor],
    ) -> Tensor:
        """[1, tokens, width] in and out.

        `run` takes tokens through layers and the model's final norm.
        """
        parts = self.parts
        for published, held in MTP_NAMES.items():  # loading and offloading replace parameters
            parts.get_submodule(published.removesuffix(".weight")).weight = self.get_parameter(held)
        device = next(self.parameters()).device
        halves = (
            parts.mtp_emb_norm[0](embeddings.to(device)),
            parts.mtp_hidden_norm[0](hidden.to(device)),
        )
        x = engine.linear(parts.mtp_linear_proj[0], torch.cat(halves, -1))
        return run(parts.mtp_block, x)
