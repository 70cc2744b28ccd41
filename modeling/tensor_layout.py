"""The tensors that a config implies, under their published names."""

from typing import Any

Shapes = dict[str, tuple[int, ...]]
FLOAT32_SUFFIXES = ("mlp.gate.weight", "e_score_correction_bias")
# The multi-token head's published names, and the parameters that hold them.
MTP_NAMES = {
    "mtp_emb_norm.0.weight": "embedding_norm_weight",
    "mtp_hidden_norm.0.weight": "hidden_norm_weight",
    "mtp_linear_proj.0.weight": "merge_weight",
    "mtp_block.0.input_layernorm.weight": "attention_norm_weight",
    "mtp_block.0.post_attention_layernorm.weight": "mlp_norm_weight",
    **{f"mtp_block.0.self_attn.{name}_proj.weight": f"{name}_weight" for name in "qkvo"},
    **{f"mtp_block.0.mlp.{name}_proj.weight": f"{name}_weight" for name in ("gate", "up", "down")},
}


def backbone_shapes(config: Any) -> Shapes:
    """Everything under `model.` but the multi-token head."""
    shapes: Shapes = {"embed_tokens.weight": (config.vocab_size, config.hidden_size)}
    for i in range(config.num_hidden_layers):
        shapes |= _under(f"layers.{i}", _layer(config, config.is_sparse(i)))
    return shapes | {"norm.weight": (config.hidden_size,)}


def mtp_shapes(config: Any) -> Shapes:
    width = config.hidden_size
    own: Shapes = {"mtp_emb_norm.0.weight": (width,), "mtp_hidden_norm.0.weight": (width,)}
    block = {name: shape for name, shape in _layer(config, sparse=False).items() if not name.endswith(".bias")}
    return own | {"mtp_linear_proj.0.weight": (width, 2 * width)} | _under("mtp_block.0", block)


def published_shapes(config: Any) -> Shapes:
    """A whole causal language model."""
    has_mtp = getattr(config, "num_nextn_predict_layers", None)
    shapes = _under("model", backbone_shapes(config) | (mtp_shapes(config) if has_mtp else {}))
    if config.model_type == "ernie4_5_moe" and config.use_bias:
        shapes["lm_head.bias"] = (config.vocab_size,)
    if not config.tie_word_embeddings:
        shapes["lm_head.weight"] = config.vocab_size, config.hidden_size
    return shapes


def _under(prefix: str, shapes: Shapes) -> Shapes:
    return {f"{prefix}.{name}": shape for name, shape in shapes.items()}


def _linears(bias: bool, **matrices: tuple[int, int]) -> Shapes:
    biases: Shapes = {f"{name}_proj.bias": shape[:1] for name, shape in matrices.items() if bias}
    return {f"{name}_proj.weight": shape for name, shape in matrices.items()} | biases


def _layer(config: Any, sparse: bool) -> Shapes:
    width, size, bias = config.hidden_size, config.head_size, bool(getattr(config, "use_bias", False))
    queries, keys = config.num_attention_heads * size, config.num_key_value_heads * size

    def mlp(inner: int, bias: bool) -> Shapes:
        return _linears(bias, gate=(inner, width), up=(inner, width), down=(width, inner))

    attention = _linears(bias, q=(queries, width), k=(keys, width), v=(keys, width), o=(width, queries))
    shapes = _under("self_attn", attention) | {"post_attention_layernorm.weight": (width,)}
    if config.model_type == "exaone4":
        shapes["post_feedforward_layernorm.weight"] = (width,)
        shapes["self_attn.q_norm.weight"] = shapes["self_attn.k_norm.weight"] = (size,)
    else:
        shapes["input_layernorm.weight"] = (width,)
    if not sparse:
        return shapes | _under("mlp", mlp(config.intermediate_size, bias))
    shapes["mlp.gate.weight"] = (config.moe_num_experts, width)
    shapes["mlp.moe_statics.e_score_correction_bias"] = (1, config.moe_num_experts)
    for expert in range(config.moe_num_experts):
        shapes |= _under(f"mlp.experts.{expert}", mlp(config.moe_intermediate_size, bias=False))
    if shared := config.moe_num_shared_experts:
        shapes |= _under("mlp.shared_experts", mlp(shared * config.moe_intermediate_size, bias))
    return shapes
