"""llama.cpp as a peer, through `llama-cpp-python`. The GGUF has no RoPE scaling."""

import ctypes
import json
import time
from pathlib import Path

import gguf
import llama_cpp
import numpy as np
import torch
from llama_cpp.llama_speculative import LlamaPromptLookupDecoding
from safetensors import safe_open

from exaone_ernie.measure import Speed

ARCHITECTURES = {"exaone4": "exaone4", "ernie4_5": "ernie4_5", "ernie4_5_moe": "ernie4_5-moe"}
PROJECTIONS = ("gate", "up", "down")
LAYER_NAMES = {
    **{f"self_attn.{p}_proj.weight": f"attn_{p}.weight" for p in "qkv"},
    **{f"self_attn.{p}_norm.weight": f"attn_{p}_norm.weight" for p in "qk"},
    **{f"mlp.{p}_proj.weight": f"ffn_{p}.weight" for p in PROJECTIONS},
    **{f"mlp.shared_experts.{p}_proj.weight": f"ffn_{p}_shexp.weight" for p in PROJECTIONS},
    "self_attn.o_proj.weight": "attn_output.weight",
    "input_layernorm.weight": "attn_norm.weight",
    "post_feedforward_layernorm.weight": "post_ffw_norm.weight",
    "mlp.gate.weight": "ffn_gate_inp.weight",
    "mlp.moe_statics.e_score_correction_bias": "exp_probs_b.bias",
}
SILENCE = llama_cpp.llama_log_callback(lambda *_: None)
llama_cpp.llama_log_set(SILENCE, ctypes.c_void_p())
llama_cpp.llama_backend_init()


def add_vocabulary(writer: gguf.GGUFWriter, source: Path) -> None:
    """SmolLM2's, for llama.cpp's server. Random checkpoints have none."""
    if not (source / "tokenizer.json").exists():
        return writer.add_tokenizer_model("no_vocab")
    vocabulary = json.loads((source / "tokenizer.json").read_bytes())["model"]["vocab"]
    writer.add_tokenizer_model("gpt2")
    writer.add_tokenizer_pre("smollm")
    writer.add_token_list(sorted(vocabulary, key=vocabulary.get))
    gguf.SpecialVocab(source, load_merges=True).add_to_gguf(writer, quiet=True)


def write_gguf(source: Path, out: Path) -> None:
    config = json.loads((source / "config.json").read_bytes())
    shards = [safe_open(path, "pt") for path in source.glob("*.safetensors")]
    stored = {name: shard.get_tensor(name) for shard in shards for name in shard.keys()}  # noqa: SIM118
    head_size = config.get("head_dim") or config["hidden_size"] // config["num_attention_heads"]

    writer = gguf.GGUFWriter(out, ARCHITECTURES[config["model_type"]], use_temp_file=True)
    add_vocabulary(writer, source)
    writer.add_vocab_size(config["vocab_size"])
    writer.add_context_length(config["max_position_embeddings"])
    writer.add_block_count(config["num_hidden_layers"])
    writer.add_embedding_length(config["hidden_size"])
    writer.add_feed_forward_length(config["intermediate_size"])
    writer.add_head_count(config["num_attention_heads"])
    writer.add_head_count_kv(config["num_key_value_heads"])
    writer.add_key_length(head_size)
    writer.add_value_length(head_size)
    writer.add_layer_norm_rms_eps(config["rms_norm_eps"])
    writer.add_rope_freq_base(config["rope_theta"])
    if "moe_k" in config:
        writer.add_expert_count(config["moe_num_experts"])
        writer.add_expert_used_count(config["moe_k"])
        writer.add_expert_feed_forward_length(config["moe_intermediate_size"])
        writer.add_expert_shared_feed_forward_length(config["moe_intermediate_size"] * config["moe_num_shared_experts"])
        writer.add_interleave_moe_layer_step(config["moe_layer_interval"])
        writer.add_leading_dense_block_count(config["moe_layer_start_index"])

    def add(name: str, tensor: torch.Tensor) -> None:
        if tensor.dtype == torch.bfloat16 and tensor.ndim > 1:
            writer.add_tensor(name, tensor.view(torch.uint8).numpy(), raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(name, tensor.float().squeeze(0).numpy())

    add("token_embd.weight", stored["model.embed_tokens.weight"])
    add("output_norm.weight", stored["model.norm.weight"])
    second_norm = "post_attention_norm" if config["model_type"] == "exaone4" else "ffn_norm"
    for layer in range(config["num_hidden_layers"]):
        at = f"model.layers.{layer}."
        for ours, theirs in (LAYER_NAMES | {"post_attention_layernorm.weight": f"{second_norm}.weight"}).items():
            if at + ours in stored:
                add(f"blk.{layer}.{theirs}", stored[at + ours])
        for p in PROJECTIONS if at + "mlp.gate.weight" in stored else ():
            experts = [stored[f"{at}mlp.experts.{i}.{p}_proj.weight"] for i in range(config["moe_num_experts"])]
            add(f"blk.{layer}.ffn_{p}_exps.weight", torch.stack(experts))
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()


def quantize_gguf(source: Path, out: Path, kind: str, importance: dict[str, np.ndarray] | None = None) -> None:
    """`importance` has each column's mean squared input, by our name for the matrix."""
    options = llama_cpp.llama_model_quantize_default_params()
    options.ftype = getattr(llama_cpp, f"LLAMA_FTYPE_MOSTLY_{kind}")
    entries = (llama_cpp.llama_model_imatrix_data * (len(importance or ()) + 1))()
    for entry, (name, squares) in zip(entries, (importance or {}).items()):
        _, _, layer, rest = name.split(".", 3)
        entry.name, entry.size = f"blk.{layer}.{LAYER_NAMES[rest]}".encode(), len(squares)
        entry.data = squares.ctypes.data_as(ctypes.POINTER(ctypes.c_float))
    if importance:
        options.imatrix = entries
    if llama_cpp.llama_model_quantize(bytes(source), bytes(out), ctypes.byref(options)):
        raise RuntimeError(f"llama.cpp could not quantise {source}")


class Llama:
    """Has a context with its flash attention and one without, since either can be the faster."""

    def __init__(self, path: Path, length: int) -> None:
        self.model = llama_cpp.llama_model_load_from_file(bytes(path), llama_cpp.llama_model_default_params())
        self.vocabulary = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(self.model))
        self.contexts = {}
        for flash in (0, 1):
            options = llama_cpp.llama_context_default_params()
            options.n_ctx = options.n_batch = length
            options.n_threads = options.n_threads_batch = torch.get_num_threads()
            options.flash_attn_type = flash
            self.contexts[flash] = llama_cpp.llama_init_from_model(self.model, options)

    def generate(self, flash: int, prompt: list[int], new_tokens: int, top_p: float = 0) -> Speed:
        context, tokens, times = self.contexts[flash], prompt, [time.perf_counter()]
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(context), False)
        sampler = llama_cpp.llama_sampler_chain_init(llama_cpp.llama_sampler_chain_default_params())
        for stage in (llama_cpp.llama_sampler_init_top_p(top_p, 1), llama_cpp.llama_sampler_init_dist(0)):
            llama_cpp.llama_sampler_chain_add(sampler, stage)
        for _ in range(new_tokens):
            self._decode(context, tokens, len(prompt) + len(times) - 1 - len(tokens), wants_all=False)
            logits = np.ctypeslib.as_array(llama_cpp.llama_get_logits_ith(context, -1), (self.vocabulary,))
            tokens = [llama_cpp.llama_sampler_sample(sampler, context, -1) if top_p else int(logits.argmax())]
            times.append(time.perf_counter())
        llama_cpp.llama_sampler_free(sampler)
        decode = (new_tokens - 1) / (times[-1] - times[1]) if new_tokens > 1 else float("nan")
        return Speed(len(prompt) / (times[1] - times[0]), decode)

    def logits(self, tokens: list[int]) -> torch.Tensor:
        self._decode(self.contexts[0], tokens, 0, wants_all=True)
        logits = llama_cpp.llama_get_logits(self.contexts[0])
        return torch.tensor(np.ctypeslib.as_array(logits, (len(tokens), self.vocabulary)))

    def read_prompt(self, flash: int, prompt: list[int]) -> None:
        """All but its last token, for `answer`."""
        llama_cpp.llama_memory_clear(llama_cpp.llama_get_memory(self.contexts[flash]), False)
        self._decode(self.contexts[flash], prompt[:-1], 0, wants_all=False)

    def answer(
        self, flash: int, prompt: list[int], new_tokens: int, temperature: float, drafts: int
    ) -> tuple[list[int], float]:
        """The tokens and their speed, with up to so many `drafts` from the binding's n-gram lookup."""
        context, text, times, guesses = self.contexts[flash], list(prompt), [], list[int]()
        sampler = llama_cpp.llama_sampler_chain_init(llama_cpp.llama_sampler_chain_default_params())
        top_k, scale = llama_cpp.llama_sampler_init_top_k(50), llama_cpp.llama_sampler_init_temp(temperature)
        for stage in (top_k, scale, llama_cpp.llama_sampler_init_dist(0)):
            llama_cpp.llama_sampler_chain_add(sampler, stage)
        while (room := len(prompt) + new_tokens - len(text)) > 0:
            if drafts and times:
                guesses = LlamaPromptLookupDecoding(2, drafts)(np.array(text, np.intc)).tolist()[: room - 1]
            self._decode(context, [text[-1], *guesses], len(text) - 1, wants_all=True)
            for index, guess in enumerate([*guesses, None]):
                text.append(llama_cpp.llama_sampler_sample(sampler, context, index))
                times.append(time.perf_counter())
                if text[-1] != guess:
                    break
        llama_cpp.llama_sampler_free(sampler)
        return text[len(prompt) :], (len(times) - 1) / (times[-1] - times[0])

    @staticmethod
    def _decode(context: object, tokens: list[int], start: int, wants_all: bool) -> None:
        llama_cpp.llama_memory_seq_rm(llama_cpp.llama_get_memory(context), 0, start, -1)
        batch = llama_cpp.llama_batch_get_one(array := (llama_cpp.llama_token * len(tokens))(*tokens), len(array))
        if wants_all:
            batch.logits = (ctypes.c_int8 * len(tokens))(*[1] * len(tokens))
        if llama_cpp.llama_decode(context, batch):
            raise RuntimeError("llama_decode failed")

    def close(self) -> None:
        for context in self.contexts.values():
            llama_cpp.llama_free(context)
        llama_cpp.llama_model_free(self.model)


def gguf_for(folder: Path, kind: str = "", importance: dict[str, np.ndarray] | None = None) -> Path:
    whole = Path(f"{folder}.gguf")
    path = Path(f"{folder}.{kind}{'-imatrix' * bool(importance)}.gguf") if kind else whole
    if not whole.exists():
        write_gguf(folder, whole)
    if not path.exists():
        quantize_gguf(whole, path, kind, importance)
    return path


def llama_for(folder: Path, bits: int = 0, length: int = 2048) -> Llama:
    return Llama(gguf_for(folder, f"Q{bits}_0" if bits else ""), length)
