"""The models for each task, shared by the three families."""

from typing import Any, Self

from torch import Tensor, nn
from transformers import Cache, PreTrainedConfig
from transformers.loss.loss_utils import ForCausalLMLoss
from transformers.modeling_layers import (
    GenericForQuestionAnswering,
    GenericForSequenceClassification,
    GenericForTokenClassification,
)
from transformers.modeling_outputs import CausalLMOutputWithPast
from transformers.utils import ModelOutput, can_return_tuple

from ...configuration.configuration_common import CheckedConfig
from ..checkpoint.contents import Contents
from ..engine.engine import is_tracing
from ..engine.modules import is_tokenwise, is_unwatched, why_not_plain
from ..private import CACHE, DEFERRED_TENSORS, set_renamings
from .batch import Mask
from .decoder import Decoder
from .inputs import can_overflow, check_overflow
from .loss import chunked_loss, next_token_targets
from .pretrained import FlashPreTrainedModel


class TaskModel(FlashPreTrainedModel):
    """A decoder and an output head."""

    decoder_class: type[Decoder]

    def __init__(self, config: PreTrainedConfig, contents: Contents | None = None) -> None:
        super().__init__(config)
        setattr(self, self.base_model_prefix, self.decoder_class(self.config, contents))
        self.add_head(self.config)
        self.finish(contents)

    def add_head(self, config: CheckedConfig) -> None:
        raise NotImplementedError


class CausalLM(TaskModel):
    model: Decoder
    _tied_weights_keys = {"lm_head.weight": "model.embed_tokens.weight"}
    _tp_plan = {"lm_head": "colwise_gather_output"}
    _fsdp_plan = {"lm_head": "keep_full_weight"}

    def add_head(self, config: CheckedConfig, bias: bool = False) -> None:
        self.vocab_size = config.vocab_size
        self.lm_head = nn.Linear(config.hidden_size, config.vocab_size, bias)

    @can_return_tuple
    def forward(
        self,
        input_ids: Tensor | None = None,
        attention_mask: Mask = None,
        position_ids: Tensor | None = None,
        past_key_values: Cache | None = None,
        inputs_embeds: Tensor | None = None,
        labels: Tensor | None = None,
        use_cache: bool | None = None,
        logits_to_keep: int | Tensor = 0,
        cache: Cache | None = None,
        **kwargs: Any,
    ) -> CausalLMOutputWithPast:
        keep = (
            logits_to_keep
            if isinstance(logits_to_keep, Tensor)
            else slice(-(logits_to_keep or 0), None)
        )
        is_chunked = labels is not None and self._can_chunk_loss(labels)
        is_packed = not is_chunked and not is_tracing() and self.can_pack_logits()
        outputs = self.model(
            input_ids=input_ids,
            attention_mask=attention_mask,
            position_ids=position_ids,
            inputs_embeds=inputs_embeds,
            use_cache=use_cache,
            return_dict=True,
            **{CACHE: past_key_values if cache is None else cache},
            **({"keep": keep, "head": self.logits_of} if is_packed else {}),
            **kwargs,
        )
        logits = hidden = outputs.last_hidden_state
        if not is_packed:
            hidden = hidden[:, keep.to(hidden.device) if isinstance(keep, Tensor) else keep]
        if not is_packed and not is_chunked:
            logits = self.logits_of(hidden)
            if can_overflow(logits):
                check_overflow(logits.isfinite().all())

        is_real = None
        given = inputs_embeds if input_ids is None else input_ids
        if given is not None and isinstance(attention_mask, Tensor) and attention_mask.ndim == 2:
            is_real = attention_mask[:, -given.shape[1] :].bool()
        loss = None
        if labels is not None:
            ignored = kwargs.get("ignore_index", -100)
            targets = next_token_targets(
                labels, kwargs.get("shift_labels"), hidden.shape[:2], is_real, ignored
            )
            if is_chunked:
                count = kwargs.get("num_items_in_batch")
                loss, logits = chunked_loss(hidden, self.lm_head.weight, targets, ignored, count)
            else:
                loss = self.loss_function(
                    logits, labels, logits.shape[-1], **kwargs | {"shift_labels": targets}
                )
        return self.output(loss, logits, outputs, is_real)

    def output(
        self, loss: Tensor | None, logits: Tensor, outputs: ModelOutput, is_real: Tensor | None
    ) -> ModelOutput:
        """`outputs` are the decoder's."""
        rest = {name: value for name, value in outputs.items() if name != "last_hidden_state"}
        return CausalLMOutputWithPast(loss=loss, logits=logits, **rest)

    def can_pack_logits(self) -> bool:
        """Whether nothing would notice the head running on just the tokens that are asked for."""
        return (
            isinstance(self.model, Decoder)
            and is_unwatched(self.model)
            and is_tokenwise(self.lm_head)
        )

    def logits_of(self, hidden: Tensor) -> Tensor:
        return self.model.engine.linear(self.lm_head, hidden)

    def _can_chunk_loss(self, labels: Tensor) -> bool:
        # With fewer tokens than this, the logits are smaller than the buffers of the chunked loss.
        if (
            is_tracing()
            or labels.numel() < self.config.hidden_size
            or type(self.lm_head) is not nn.Linear
            or self.lm_head.bias is not None
        ):
            return False
        is_usual = self.loss_function is ForCausalLMLoss and not why_not_plain(
            self.lm_head, self.lm_head.weight
        )
        return is_usual and not self.lm_head.weight.is_meta and DEFERRED_TENSORS.works()


class SequenceClassifier(TaskModel):
    forward = GenericForSequenceClassification.forward

    def add_head(self, config: CheckedConfig) -> None:
        self.num_labels = config.num_labels
        self.score = nn.Linear(config.hidden_size, config.num_labels, bias=False)


class TokenClassifier(TaskModel):
    forward = GenericForTokenClassification.forward

    def add_head(self, config: CheckedConfig) -> None:
        rates = (getattr(config, key, None) for key in ("classifier_dropout", "hidden_dropout"))
        self.num_labels = config.num_labels
        self.dropout = nn.Dropout(next((rate for rate in rates if rate is not None), 0.1))
        self.score = nn.Linear(
            config.hidden_size,
            config.num_labels,
            getattr(config, "token_classification_bias", True),
        )


class QuestionAnswerer(TaskModel):
    base_model_prefix = "transformer"  # as in stock, whose checkpoints this must read and write
    forward = GenericForQuestionAnswering.forward

    def add_head(self, config: CheckedConfig) -> None:
        self.qa_outputs = nn.Linear(config.hidden_size, 2)

    @classmethod
    def from_pretrained(cls, *args: Any, **kwargs: Any) -> Self | tuple[Self, dict[str, object]]:
        """Stock does not find a language model's backbone under this prefix, and starts from random
        weights."""
        loaded = super().from_pretrained(
            *args, **{"key_mapping": {r"^model\.": "transformer."}, **kwargs}
        )
        model = loaded[0] if isinstance(loaded, tuple) else loaded
        set_renamings(model, [])  # or saving would undo the renaming
        return loaded
