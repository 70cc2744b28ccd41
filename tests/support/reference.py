"""The three architectures in float64 NumPy, written from the maths. It shares no code with the package or stock."""

import json

import numpy as np
from tiny import stored_tensors


def frequencies(config, size):
    base = float(config["rope_theta"]) ** (-np.arange(0, size, 2) / size)
    if not (scaling := config.get("rope_scaling")):
        return base
    turns = scaling["original_max_position_embeddings"] * base / (2 * np.pi)
    blend = np.clip(
        (turns - scaling["low_freq_factor"]) / (scaling["high_freq_factor"] - scaling["low_freq_factor"]), 0, 1
    )
    return base * (blend + (1 - blend) / scaling["factor"])


def softmax(x):
    e = np.exp(x - x.max(-1, keepdims=True))
    return e / e.sum(-1, keepdims=True)


def reference_logits(folder, ids):
    config = json.loads((folder / "config.json").read_text())
    w = {name.removesuffix(".weight"): t.double().numpy() for name, t in stored_tensors(folder).items()}
    is_exaone, heads = config["model_type"] == "exaone4", config["num_attention_heads"]
    size, time = config.get("head_dim") or config["hidden_size"] // heads, np.arange(len(ids))
    turn = np.exp(1j * time[:, None, None] * frequencies(config, size))

    def norm(x, name):
        return x / np.sqrt((x**2).mean(-1, keepdims=True) + config["rms_norm_eps"]) * w[name]

    def rope(x):
        z = (x[..., : size // 2] + 1j * x[..., size // 2 :] if is_exaone else x[..., ::2] + 1j * x[..., 1::2]) * turn
        return np.concatenate([z.real, z.imag], -1)  # any order will do, as long as Q and K share it

    def attention(x, at, sliding):
        q, k, v = ((x @ w[f"{at}.{name}_proj"].T).reshape(len(x), -1, size) for name in "qkv")
        if is_exaone:
            q, k = norm(q, f"{at}.q_norm"), norm(k, f"{at}.k_norm")
        if sliding or not config.get("sliding_window"):
            q, k = rope(q), rope(k)
        k, v = (np.repeat(t, heads // t.shape[1], 1) for t in (k, v))
        age = time[:, None] - time
        visible = (age >= 0) & (age < (config["sliding_window"] if sliding else len(x)))
        weights = softmax(np.where(visible, np.einsum("thd,shd->hts", q, k) / np.sqrt(size), -np.inf))
        return np.einsum("hts,shd->thd", weights, v).reshape(len(x), -1) @ w[f"{at}.o_proj"].T

    def mlp(x, at):
        if f"{at}.gate" not in w:
            gate = x @ w[f"{at}.gate_proj"].T
            return (gate / (1 + np.exp(-gate)) * (x @ w[f"{at}.up_proj"].T)) @ w[f"{at}.down_proj"].T
        p = softmax(x @ w[f"{at}.gate"].T)
        score = p + w[f"{at}.moe_statics.e_score_correction_bias"]
        p = p * (score >= np.sort(score)[:, [-config["moe_k"]]])
        p = p / np.maximum(p.sum(-1, keepdims=True), config.get("moe_norm_min", 1e-12))
        routed = sum(p[:, [e]] * mlp(x, f"{at}.experts.{e}") for e in range(config["moe_num_experts"]))
        return routed + (mlp(x, f"{at}.shared_experts") if config["moe_num_shared_experts"] else 0)

    x = w["model.embed_tokens"][ids]
    for i in range(config["num_hidden_layers"]):
        at = f"model.layers.{i}"
        if is_exaone:
            sliding = config["layer_types"][i] == "sliding_attention"
            x = x + norm(attention(x, f"{at}.self_attn", sliding), f"{at}.post_attention_layernorm")
            x = x + norm(mlp(x, f"{at}.mlp"), f"{at}.post_feedforward_layernorm")
        else:
            x = x + attention(norm(x, f"{at}.input_layernorm"), f"{at}.self_attn", False)
            x = x + mlp(norm(x, f"{at}.post_attention_layernorm"), f"{at}.mlp")
    return norm(x, "model.norm") @ w.get("lm_head", w["model.embed_tokens"]).T
