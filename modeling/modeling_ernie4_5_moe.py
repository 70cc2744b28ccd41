"""ERNIE 4.5 MoE: norms before attention and the MLP, and RoPE on adjacent channels.

After the first few layers the MLP is a mixture of experts. Its router is float32, and adds a bias
that chooses the experts but does not weigh them. Most checkpoints also have a multi-token head.
"""

import torch
from torch import Tensor
from transformers.modeling_layers import GradientCheckpointingLayer
from transformers.modeling_outputs import MoeModelOutputWithPast
from transformers.utils.output_capturing import OutputRecorder

from ..configuration.configuration_ernie4_5_moe import FlashErnie4_5_MoeConfig
from .checkpoint.contents import Contents
from .engine.modules import known
from .engine.step import Hidden, Step
from .generation.mixin import FlashGenerationMixin
from .hf.decoder import Decoder
from .hf.tasks import SequenceClassifier, TokenClassifier
from .layers.attention import Attention
from .layers.basic import MLP, RMSNorm
from .moe.language_model import MoeCausalLM
from .moe.loading import MoeContents
from .moe.multi_token import MultiTokenHead
from .moe.pretrained import MoePreTrainedModel
from .moe.router import Router
from .moe.sparse_mlp import SparseMLP


@known()
class FlashErnie4_5_MoeLayer(GradientCheckpointingLayer):
    def __init__(self, config: FlashErnie4_5_MoeConfig, index: int, is_dense: bool = False) -> None:
        super().__init__()
        self.self_attn = Attention(config, index, config.use_bias)
        self.mlp: MLP | SparseMLP
        if is_dense or not config.is_sparse(index):
            self.mlp = MLP(config.hidden_size, config.intermediate_size, config.use_bias)
        else:
            self.mlp = SparseMLP(config)
        self.input_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)
        self.post_attention_layernorm = RMSNorm(config.hidden_size, config.rms_norm_eps)

    def forward(self, hidden_states: Hidden, step: Step) -> Hidden:
        x = step.norm(self.input_layernorm, hidden_states)
        x = self.self_attn(x, step=step)[0]
        hidden_states = step.add(hidden_states, x)

        x = step.norm(self.post_attention_layernorm, hidden_states)
        x = step.call(self.mlp, x)
        return step.add(hidden_states, x)


class FlashErnie4_5_MoePreTrainedModel(MoePreTrainedModel):
    config_class = FlashErnie4_5_MoeConfig
    _no_split_modules = ["FlashErnie4_5_MoeLayer", "MultiTokenHead"]
    _keep_in_fp32_modules_strict = ["mlp.gate.weight", "e_score_correction_bias"]
    _can_record_outputs = {
        "router_logits": OutputRecorder(Router, index=0),
        "hidden_states": FlashErnie4_5_MoeLayer,
        "attentions": Attention,
    }


class FlashErnie4_5_MoeModel(FlashErnie4_5_MoePreTrainedModel, Decoder):
    layer_class = FlashErnie4_5_MoeLayer
    output_class = MoeModelOutputWithPast
    rope_stays_float32 = True

    def finish(self, contents: Contents | None) -> None:
        has_head = getattr(self.config, "num_nextn_predict_layers", None)
        if isinstance(contents, MoeContents):
            has_head = contents.has_mtp
        self.mtp = self.new_multi_token_head() if has_head else None
        super().finish(contents)

    def new_multi_token_head(self) -> MultiTokenHead:
        with torch.device("meta"):
            layer = FlashErnie4_5_MoeLayer(self.config, 0, is_dense=True)
        return MultiTokenHead(self.config, layer)

    def recorded(
        self, name: str, tensors: dict[int, Tensor], choice: bool | int | list[int]
    ) -> tuple[Tensor | None, ...]:
        if name != "router_logits":
            return super().recorded(name, tensors, choice)
        layers = self.layers[: len(self.windows())]
        routers = sum(isinstance(module, Router) for layer in layers for module in layer.modules())
        if len(tensors) < routers:
            raise ValueError(
                "output_router_logits cannot see into an mlp that is wrapped or patched"
            )
        return tuple(logits.flatten(0, 1) for logits in tensors.values())


class FlashErnie4_5_MoeForCausalLM(
    FlashErnie4_5_MoePreTrainedModel, MoeCausalLM, FlashGenerationMixin
):
    decoder_class = FlashErnie4_5_MoeModel


class FlashErnie4_5_MoeForSequenceClassification(
    FlashErnie4_5_MoePreTrainedModel, SequenceClassifier
):
    decoder_class = FlashErnie4_5_MoeModel


class FlashErnie4_5_MoeForTokenClassification(FlashErnie4_5_MoePreTrainedModel, TokenClassifier):
    decoder_class = FlashErnie4_5_MoeModel
