import json
import re
import runpy
import shutil

import pytest
import torch
from mock_hub import edit_json, hub_fixture, refusal  # noqa: F401
from safetensors.torch import save_file
from tiny import ERNIE, HYBRID, MOE, VOCAB, assert_exact, greedy, ours, stock, stored_tensors, tiny_config, tokens
from transformers import BitsAndBytesConfig, StoppingCriteria

from exaone_ernie.configuration import configuration_common
from exaone_ernie.hub_upload.build import build
from exaone_ernie.hub_upload.families import parse_config
from exaone_ernie.modeling.modeling_ernie4_5 import FlashErnie4_5ForSequenceClassification
from exaone_ernie.modeling.private import CACHE

WEIGHTS, INDEX = "model.safetensors", "model.safetensors.index.json"
KEYS, EXPERT = "model.layers.1.self_attn.k_proj.weight", "model.layers.2.mlp.experts.{}.up_proj.weight"


def tensors(change):
    def spoil(folder):
        stored = {name: tensor.clone() for name, tensor in stored_tensors(folder).items()}
        change(stored)
        save_file(stored, folder / WEIGHTS, {"format": "pt"})

    return spoil


def keys(change):
    return tensors(lambda stored: stored.update({KEYS: change(stored[KEYS]).contiguous()}))


def content(change):
    return lambda folder: (folder / WEIGHTS).write_bytes(change((folder / WEIGHTS).read_bytes()))


def header(change):
    def rewritten(data):
        end = 8 + int.from_bytes(data[:8], "little")
        entries = json.loads(data[8:end])
        change(entries)
        text = json.dumps(entries).encode()
        return len(text).to_bytes(8, "little") + text + data[end:]

    return content(rewritten)


def shifted(by):
    return header(lambda all_: all_[KEYS].update(data_offsets=[at + by for at in all_[KEYS]["data_offsets"]]))


def renamed(name, without=None):
    def spoil(folder):
        (folder / WEIGHTS).rename(folder / name)
        if without:
            (folder / without).unlink()

    return spoil


def indexed(*shards):
    def spoil(folder):
        (folder / WEIGHTS).rename(folder / "a.safetensors")
        shutil.copyfile(folder / "a.safetensors", folder / "twin.safetensors")
        (folder / INDEX).write_text(json.dumps({"weight_map": dict(enumerate(shards))}))

    return spoil


BROKEN = {
    f"lacks the tensor {KEYS}": tensors(lambda stored: stored.pop(KEYS)),
    "no place for the tensor model.layers.0.extra": tensors(
        lambda stored: stored.update({"model.layers.0.extra": torch.ones(1)})
    ),
    f"no place for the tensor {EXPERT.format(8)}": tensors(
        lambda stored: stored.update({EXPERT.format(8): stored.pop(EXPERT.format(0))})
    ),
    f"{KEYS} in {WEIGHTS} has shape (63, 128)": keys(lambda weight: weight[1:]),
    "transposed, as in Paddle": keys(lambda weight: weight.T),
    f"{KEYS} in {WEIGHTS} is stored as I8": keys(lambda weight: weight.to(torch.int8)),
    f"{KEYS} in {WEIGHTS} is stored as F8_E4M3": keys(lambda weight: weight.to(torch.float8_e4m3fn)),
    "I32, but config.json has no quantization_config": tensors(
        lambda stored: stored.update({f"{KEYS}_packed": stored.pop(KEYS).int()})
    ),
    f"{WEIGHTS} is a Git LFS pointer": content(lambda data: b"version https://git-lfs.github.com/spec/v1\n"),
    "holds Paddle weights": renamed("model_state.pdparams"),
    "holds GGUF files": renamed("model-Q4_K_M.gguf", without="config.json"),
    "b.safetensors is listed in": indexed("a.safetensors", "b.safetensors"),
    "names ../a.safetensors": indexed("../a.safetensors"),
    "stored both in a.safetensors and in twin": indexed("a.safetensors", "twin.safetensors"),
    "`model_type` is 'llama'": lambda folder: edit_json(folder / "config.json", model_type="llama"),
    "`moe_k` is 9": lambda folder: edit_json(folder / "config.json", moe_k=9),
    "config.json is not valid JSON": lambda folder: (folder / "config.json").write_text('{"moe_k": 3,}'),
}
BAD_FILES = {
    "cut short": content(lambda data: data[:-1]),
    "too long": content(lambda data: data + b"\0"),
    "empty": content(lambda data: b""),
    "a web page": content(lambda data: b"<html>Sign in</html>"),
    "overlap": shifted(-2),
    "hole": shifted(2),
    "byte count": header(lambda entries: entries[KEYS].update(dtype="F32")),
    "unknown dtype": header(lambda entries: entries[KEYS].update(dtype="BF17")),
    "shape of floats": header(lambda entries: entries[KEYS].update(shape=[64.0, 128.0])),
    "metadata": header(lambda entries: entries.update(__metadata__={"step": 500})),
}
FOREIGN = {
    "MLX's format": {"quantization": {"bits": 4}, "quantization_config": {"bits": 4, "group_size": 64}},
    "quantised by 'exl2'": {"quantization_config": {"quant_method": "exl2"}},
    "no `quant_method`": {"quantization_config": {"bits": 4}},
    "but found 5": {"quantization_config": {"quant_method": "gptq", "bits": 5}},
    "no tensor is stored as fp8": {"quantization_config": {"quant_method": "fp8"}},
}


@pytest.mark.parametrize("fault", [*BROKEN, *BAD_FILES])
def test_a_broken_checkpoint_is_refused_at_load_build_and_push(hub, checkpoint, tmp_path, capsys, fault):
    folder = shutil.copytree(checkpoint(MOE), tmp_path / "broken")
    (BROKEN | BAD_FILES)[fault](folder)
    cause = fault if fault in BROKEN else f"{WEIGHTS} is truncated, or is not a valid safetensors file"
    hub.add("bob/broken", folder)
    for source in (folder, "bob/broken"):
        with pytest.raises(ValueError, match=re.escape(cause)):
            ours(source)
        assert cause in refusal(capsys, "build", source, tmp_path / "out")
        assert cause in refusal(capsys, "push", source, "alice/tiny")
    assert not (tmp_path / "out").exists() and not hub.writes()
    assert set(hub.downloaded) <= {"config.json", INDEX}


@pytest.mark.parametrize("cause", FOREIGN)
def test_a_format_that_transformers_cannot_load_is_not_built(checkpoint, tmp_path, capsys, cause):
    folder = shutil.copytree(checkpoint(ERNIE), tmp_path / "foreign")
    edit_json(folder / "config.json", **FOREIGN[cause])
    assert cause in refusal(capsys, "build", folder, tmp_path / "out")


def test_another_quantisers_checkpoint_is_built(checkpoint, tmp_path):
    pytest.importorskip("bitsandbytes")
    scheme = BitsAndBytesConfig(load_in_4bit=True)
    stock(checkpoint(ERNIE), quantization_config=scheme, device_map="cpu").save_pretrained(tmp_path / "saved")
    out = build(tmp_path / "saved", tmp_path / "out")
    assert torch.equal(stock(out)(tokens(1, 5)).logits, stock(tmp_path / "saved")(tokens(1, 5)).logits)


def test_a_header_longer_than_the_first_read(hub, checkpoint, monkeypatch):
    monkeypatch.setattr("exaone_ernie.hub_upload.source.USUAL_HEADER", 100)
    hub.add("bob/base", checkpoint(ERNIE))
    with pytest.raises(ValueError, match="has shape"):
        ours("bob/base", intermediate_size=64)
    assert WEIGHTS not in hub.downloaded


def test_an_override_that_makes_a_hub_checkpoint_fit_is_not_refused(hub, checkpoint, tmp_path):
    folder = shutil.copytree(checkpoint(ERNIE), tmp_path / "deep")
    edit_json(folder / "config.json", num_hidden_layers=9)
    hub.add("bob/base", folder)
    assert len(ours("bob/base", num_hidden_layers=4).model.layers) == 4


def test_pickled_weights_load_but_are_not_published(checkpoint, tmp_path, capsys):
    folder = shutil.copytree(checkpoint(ERNIE), tmp_path / "pickled")
    stored = stored_tensors(checkpoint(ERNIE))
    (folder / WEIGHTS).unlink()
    torch.save(stored, folder / "pytorch_model.bin")
    assert torch.equal(ours(folder).state_dict()[KEYS], stored[KEYS].float())
    assert "its weights are pickles" in refusal(capsys, "build", folder, tmp_path / "out")


def test_a_new_task_head_is_legal(checkpoint):
    model = FlashErnie4_5ForSequenceClassification.from_pretrained(checkpoint(ERNIE), num_labels=3)
    assert model(tokens(1, 5)).logits.shape == (1, 3)


@pytest.mark.parametrize("name", [HYBRID, MOE])
def test_a_cut_in_depth_is_legal(checkpoint, tmp_path, name):
    folder = shutil.copytree(checkpoint(name), tmp_path / "cut")
    kinds = {"layer_types": ["sliding_attention"] * 2} if name == HYBRID else {}
    edit_json(folder / "config.json", num_hidden_layers=2, **kinds)
    wanted = stock(build(folder, tmp_path / "out"))(tokens(1, 5)).logits
    assert_exact(ours(checkpoint(name), num_hidden_layers=2)(tokens(1, 5)).logits, wanted)


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        (ERNIE, "hidden_size", 0),
        (ERNIE, "hidden_size", "128"),
        (ERNIE, "vocab_size", 512.5),
        (ERNIE, "num_hidden_layers", True),
        (ERNIE, "num_attention_heads", 0),
        (ERNIE, "num_key_value_heads", 3),
        (ERNIE, "head_dim", 63),
        (ERNIE, "hidden_act", "gelu"),
        (ERNIE, "rms_norm_eps", float("nan")),
        (ERNIE, "rope_theta", -1.0),
        (ERNIE, "pad_token_id", VOCAB),
        (ERNIE, "partial_rotary_factor", 0.5),
        (ERNIE, "is_causal", False),
        (ERNIE, "rope_parameters", "linear"),
        (ERNIE, "architectures", "Ernie4_5ForCausalLM"),
        (ERNIE, "torch_dtype", "bf16"),
        (ERNIE, "quantization_config", "int8"),
        (HYBRID, "sliding_window", 0),
        (HYBRID, "sliding_window", None),
        (HYBRID, "layer_types", ["full_attention"]),
        (HYBRID, "layer_types", ["linear_attention"] * 4),
        (HYBRID, "attention_dropout", 1.0),
        (MOE, "moe_k", 0),
        (MOE, "moe_num_experts", [64, 64]),  # as in the vision-language models
        (MOE, "moe_layer_interval", 0),
        (MOE, "moe_gate_act", "sigmoid"),
        (MOE, "moe_use_aux_free", False),
        (MOE, "num_nextn_predict_layers", 2),
    ],
)
def test_a_config_value_that_cannot_work_is_named(name, key, value):
    with pytest.raises(Exception, match=f"[`']{key}[`']"):
        parse_config(tiny_config(name, **{key: value}))


@pytest.mark.parametrize(
    ("scaling", "key"),
    [
        ({"rope_type": "dynamic", "factor": -2.0}, "factor"),
        ({"type": "longrope"}, "rope_type"),
        ({"rope_type": "linear", "factor": 0.0}, "factor"),
        ({"rope_type": "llama3", "factor": 8.0}, "low_freq_factor"),
    ],
)
def test_rope_that_is_not_implemented_is_named(scaling, key):
    with pytest.raises(Exception, match=f"[`']{key}[`']"):
        parse_config(tiny_config(HYBRID, rope_scaling=scaling))


@pytest.mark.parametrize("pattern", ["LLLG", 4])
def test_older_spellings_load(pattern):
    config = tiny_config(HYBRID, sliding_window_pattern=pattern)
    kinds = config.pop("layer_types")
    assert parse_config(config).layer_types == kinds
    older = parse_config(tiny_config(ERNIE, architectures=["Ernie4_5_ForCausalLM"]))
    assert older.to_dict()["architectures"] == ["Ernie4_5ForCausalLM"]


@pytest.mark.parametrize("call", ["forward", "generate"])
@pytest.mark.parametrize(
    ("ids", "mask", "cause"),
    [
        ([5, VOCAB], None, f"token id {VOCAB} is outside"),
        ([-100, 5], None, "token id -100 is outside"),
        ([], None, "prompt is empty"),
        ([5, 6, 7], [1, 1], "attention_mask has shape"),
        ([5, 6, 7], [1, 1, 1, 1], "attention_mask has shape"),
        ([5] * 33, None, "33 tokens is past the context limit of 32"),
    ],
)
def test_an_input_that_cannot_work_is_named(checkpoint, call, ids, mask, cause):
    model = ours(checkpoint(ERNIE, max_position_embeddings=32), backend="torch")
    inputs = {"input_ids": torch.tensor([ids], dtype=torch.int64), "attention_mask": mask and torch.tensor([mask])}
    with pytest.raises(ValueError, match=cause):
        getattr(model, call)(**inputs, **({"max_new_tokens": 1} if call == "generate" else {}))


def test_a_huge_max_new_tokens_allocates_nothing_ahead(checkpoint):
    class Soon(StoppingCriteria):
        def __call__(self, input_ids, scores, **kwargs):
            return torch.tensor([input_ids.shape[1] == 8])

    model, options = ours(checkpoint(ERNIE)), {"stopping_criteria": [Soon()], "return_dict_in_generate": True}
    caches = [greedy(model, tokens(1, 5), count, **options)[CACHE] for count in (3, 10**12)]
    assert caches[0].storage.capacities == caches[1].storage.capacities


@pytest.mark.parametrize(("package", "version"), [("torch", "2.10.0+cpu"), ("transformers", "5.16.1")])
def test_an_older_library_is_named(monkeypatch, package, version):
    monkeypatch.setattr(f"{package}.__version__", version)
    with pytest.raises(ImportError, match=f"needs {package} .* or newer, but {version[:4]}"):
        runpy.run_path(configuration_common.__file__)
