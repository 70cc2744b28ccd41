"""The task heads, shared by the three families."""

from typing import Any

import torch
from torch import Tensor, nn
from transformers.modeling_layers import (
    GenericForQuestionAnswering,
    GenericForSequenceClassification,
    GenericForTokenClassification,
)
from transformers.modeling_outputs import CausalLMOutputWithPast, MoeCausalLMOutputWithPast
from transformers.utils import can_return_tuple

from .checkpoint_checks import Contents
from .compat import CACHE
from .decoder import Decoder
from .inputs import can_overflow, check_overflow
from .layers import PackedLinear, matrix_of, project
from .layers_moe import balancing_loss
from .loss import chunked_loss, next_token_targets
from .plain import is_plain, is_tokenwise, is_unobserved
from .pretrained import FlashPreTrainedModel
from .weights import Matrix


class WithHead(FlashPreTrainedModel):
    decoder_class: type[Decoder]

    def __init__(self, config: Any, contents: Contents | None = None) -> None:
        super().__init__(config)
        setattr(self, self.base_model_prefix, self.decoder_class(self.config, contents))
        self.add_head(self.config)
        self.finish(contents)

    def add_head(self, config: Any) -> None:
        raise NotImplementedError


class CausalLM(WithHead):
    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}
    _tp_plan = {"lm_head": "colwise_gather_output"}
    _fsdp_plan = {"lm_head": "keep_full_weight"}

    def add_head(self, config: Any) -> None:
        self.vocab_size = config.vocab_size
        bias = config.model_type == "ernie4_5_moe" and bool(config.use_bias)
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias)

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Any = None,
        position_ids: Tensor | None = None,
        past_key_values: Any = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        cache: Any = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast | MoeCausalLMOutputWithPast:
        keep = logits_to_keep if isinstance(logits_to_keep, Tensor) else slice(-(logits_to_keep or 0), None)
        # With fewer tokens than this, the logits are smaller than the buffers that the chunked loss needs.
        chunked = labels is not None and labels.numel() >= self.config.hidden_size and self._has_bare_head()
        chunked = chunked and "_loss_function" not in vars(self) and not torch.compiler.is_compiling()
        inside = not chunked and not torch.compiler.is_compiling() and self.can_pack_logits()
        outputs = self.model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            inputs_embeds=inputs_embeds,
            use_cache=use_cache,
            return_dict=True,
            **{CACHE: past_key_values if cache is None else cache},
            **({"keep": keep, "head": self.logits_of} if inside else {}),
            **kwargs,
        )
        logits = hidden = outputs.last_hidden_state
        real = None
        if isinstance(attention_mask, Tensor) and attention_mask.ndim == 2:
            given: Any = inputs_embeds if input_ids is None else input_ids
            real = attention_mask[:, -given.shape[1] :].bool()
        if not inside:
            hidden = hidden[:, keep.to(hidden.device) if isinstance(keep, Tensor) else keep]
            logits = None if chunked else self.logits_of(hidden)
            if logits is not None and can_overflow(logits):
                check_overflow(logits.isfinite().all())

        loss = None
        if labels is not None:
            ignore, shifted = kwargs.get("ignore_index", -100), kwargs.get("shift_labels")
            labels = (labels if shifted is None else shifted).view(len(hidden), -1)
            if labels.shape != hidden.shape[:2]:
                raise ValueError(
                    f"labels has shape {tuple(labels.shape)}, but the logits cover {tuple(hidden.shape[:2])}"
                )
            whole = real is not None and real.shape == labels.shape
            targets = next_token_targets(labels, real if whole else None, ignore, shifted is not None)
            if chunked:
                loss, logits = chunked_loss(
                    hidden, self.lm_head.weight, targets, ignore, kwargs.get("num_items_in_batch")
                )
            else:
                loss = self.loss_function(
                    logits, labels, logits.shape[-1], **kwargs | {"shift_labels": targets.contiguous()}
                )

        common = {CACHE: outputs.get(CACHE), "hidden_states": outputs.hidden_states, "attentions": outputs.attentions}
        if not hasattr(self.config, "moe_k"):
            return CausalLMOutputWithPast(loss=loss, logits=logits, **common)
        aux_loss = None
        if outputs.router_logits:
            aux_loss = balancing_loss(
                outputs.router_logits, self.config.moe_k, None if real is None else real.flatten()
            )
            if loss is not None:
                loss = loss + self.config.router_aux_loss_coef * aux_loss.to(loss.device)
        return MoeCausalLMOutputWithPast(
            loss=loss, aux_loss=aux_loss, logits=logits, router_logits=outputs.router_logits, **common
        )

    def can_pack_logits(self) -> bool:
        """Whether nothing would notice the head running on just the tokens that are asked for."""
        return isinstance(self.model, Decoder) and is_unobserved(self.model) and is_tokenwise(self.lm_head)

    def logits_of(self, hidden: Tensor) -> Tensor:
        matrix = None if torch.is_grad_enabled() or torch.compiler.is_compiling() else self.fused_head(hidden)
        return self.lm_head(hidden) if matrix is None else project(self.model.engine, hidden, matrix)

    def fused_head(self, like: Tensor) -> Matrix | None:
        """The head's weights, if a kernel may stand in for calling it on activations like these."""
        if not (self._has_bare_head() or (type(self.lm_head) is PackedLinear and is_plain(self.lm_head))):
            return None
        if self.lm_head.bias is not None:
            return None
        matrix = matrix_of(self.lm_head)
        fits = matrix.data.is_contiguous() and matrix.data.device == like.device
        return matrix if fits and (matrix.bits or matrix.data.dtype == like.dtype) else None

    def _has_bare_head(self) -> bool:
        head = self.lm_head
        return type(head) is nn.Linear and is_plain(head) and head.bias is None and type(head.weight) is nn.Parameter


class SequenceClassifier(WithHead):
    forward = GenericForSequenceClassification.forward

    def add_head(self, config: Any) -> None:
        self.num_labels = config.num_labels
        self.score = nn.Linear(config.hidden_size, config.num_labels, bias=False)


class TokenClassifier(WithHead):
    forward = GenericForTokenClassification.forward

    def add_head(self, config: Any) -> None:
        rates = (getattr(config, key, None) for key in ("classifier_dropout", "hidden_dropout"))
        self.num_labels = config.num_labels
        self.dropout = nn.Dropout(next((rate for rate in rates if rate is not None), 0.1))
        self.score = nn.Linear(
            config.hidden_size, config.num_labels, getattr(config, "token_classification_bias", True)
        )


class QuestionAnswerer(WithHead):
    base_model_prefix = "transformer"  # as in stock, whose checkpoints this must read and write
    forward = GenericForQuestionAnswering.forward

    def add_head(self, config: Any) -> None:
        self.qa_outputs = nn.Linear(config.hidden_size, 2)

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Any:
        """Stock does not find a language model's backbone under this prefix, and starts from random weights."""
        loaded = super().from_pretrained(*args, **{"key_mapping": {r"^model\.": "transformer."}, **kwargs})
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        model._weight_conversions = []  # or saving would undo the renaming
        return loaded
