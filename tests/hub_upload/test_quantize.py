"""Writing packed checkpoints, running them, and other people's schemes."""

import json
import re
import shutil
from contextlib import suppress
from functools import cache

import pytest
import torch
import transformers
from compressed_tensors.compressors import ModelCompressor
from compressed_tensors.compressors.pack_quantized.helpers import unpack_from_int32
from compressed_tensors.quantization import QuantizationConfig, apply_quantization_config
from compressed_tensors.quantization.utils import calculate_qparams
from safetensors.torch import save_file
from tiny import (
    BIG_MOE,
    ERNIE,
    EXAONE,
    FAMILIES,
    HYBRID,
    MOE,
    assert_exact,
    assert_same_tensors,
    greedy,
    ours,
    stock,
    stored_tensors,
    tokens,
)
from torch import nn
from transformers import (
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    BitsAndBytesConfig,
    CompressedTensorsConfig,
)

from exaone_ernie.cli import main
from exaone_ernie.hub_upload.families import parse_config
from exaone_ernie.hub_upload.quantize import choose_formats, quantize
from exaone_ernie.hub_upload.random_weights import published_config
from exaone_ernie.hub_upload.rounding import rounded
from exaone_ernie.modeling.layers.packed import PackedLinear

pytestmark = pytest.mark.usefixtures("no_grad")
IDS = tokens(2, 20)
EMBEDDING = "model.embed_tokens.weight"


def settings_of(folder):
    return json.loads((folder / "config.json").read_text())


def write(folder, tensors, settings):
    folder.mkdir()
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, folder / "model.safetensors")
    (folder / "config.json").write_text(json.dumps(settings))
    return folder


def expanded(folder, out):
    """A float32 checkpoint of the weights that a packed one stands for, unpacked by compressed-tensors."""
    tensors = stored_tensors(folder)
    for name in [name.removesuffix("_packed") for name in tensors if name.endswith("_packed")]:
        words, scales, shape = (tensors.pop(f"{name}_{part}") for part in ("packed", "scale", "shape"))
        levels = unpack_from_int32(words, words.shape[1] * 32 // int(shape[1]), shape)
        tensors[name] = (levels.reshape(*scales.shape, -1) * scales.float()[..., None]).flatten(1)
    return write(out, tensors, {k: v for k, v in settings_of(folder).items() if k != "quantization_config"})


@pytest.fixture(scope="module")
def packed(checkpoint, tmp_path_factory):
    """`packed(name, bits)` is a quantised repo, shared between tests: do not change it."""
    return cache(
        lambda name, bits: quantize(checkpoint(name), tmp_path_factory.mktemp("packed") / name, bits, fast=True)
    )


# Rounding


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize(("bits", "group"), [(4, 32), (8, 128)])
def test_the_search_beats_plain_rounding_in_every_group(dtype, bits, group):
    weight = torch.randn(1100, 256, generator=torch.Generator().manual_seed(0)).to(dtype)  # more than one block
    groups, half = weight.float().view(-1, group), 1 << bits - 1
    low, high = groups.aminmax(dim=1, keepdim=True)
    scales = (torch.where(high > -low, high, low) / -half).to(dtype).float()
    plain = ((groups / scales).round().clamp(-half, half - 1) * scales - groups).square().sum(1)
    matrix = rounded(weight, bits, group)
    searched = (matrix.dense(torch.float32).view(-1, group) - groups).square().sum(1)
    assert matrix.scales.dtype == dtype
    assert (searched <= plain * 1.0001).all()
    assert searched.sum() < {4: 0.92, 8: 0.95}[bits] * plain.sum()


@pytest.mark.parametrize("bits", [4, 8])
def test_groups_of_zeros_or_of_tiny_weights(bits):
    weight = torch.tensor([[0.0], [6e-8], [-1.0]]).half().repeat(1, 32)  # the second one's scale underflows
    torch.testing.assert_close(rounded(weight, bits, 32).dense(torch.float32), weight.float(), atol=1e-7, rtol=0)


# What we write


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("name", FAMILIES)
def test_only_the_large_matrices_change_and_only_a_little(checkpoint, packed, tmp_path, name, bits):
    source, stored = stored_tensors(checkpoint(name)), stored_tensors(packed(name, bits))
    kept = {key: tensor for key, tensor in source.items() if "mtp_" in key or not re.search("_proj|lm_head", key)}
    assert_same_tensors({key: tensor for key, tensor in stored.items() if ".weight_" not in key}, kept)
    restored = stored_tensors(expanded(packed(name, bits), tmp_path / "expanded"))
    source.setdefault("lm_head.weight", source[EMBEDDING])
    for key in source.keys() - kept.keys():
        width = 8 if key == "lm_head.weight" else bits
        assert stored[f"{key}_packed"].nbytes * 8 == source[key].numel() * width
        assert (restored[key] - source[key]).norm() < {4: 0.09, 8: 0.007}[width] * source[key].float().norm()


@pytest.mark.parametrize("backend", ["numba", "torch"])
@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("name", FAMILIES)
def test_it_gives_the_logits_of_its_own_weights(packed, tmp_path, name, bits, backend):
    folder = packed(name, bits)
    model, reference = ours(folder, backend=backend), stock(expanded(folder, tmp_path / "expanded"))
    assert_exact(model(IDS).logits, reference(IDS).logits)
    assert torch.equal(greedy(model, IDS, 6), greedy(reference, IDS, 6))
    assert model.last_backend.kernels == backend
    assert not any(type(module) is nn.Linear for module in model.modules())
    held = sum(weight.nbytes for weight in model.parameters() if weight.dtype == torch.int32)
    assert held == sum(tensor.nbytes for key, tensor in stored_tensors(folder).items() if key.endswith("_packed"))


@pytest.mark.parametrize(
    ("name", "wide"), [(ERNIE, {"head"}), (EXAONE, {"head"}), (HYBRID, {"head", "qkv"}), (MOE, {"head", "qkv"})]
)
def test_what_stays_wide_in_the_published_models(name, wide):
    config = parse_config(published_config(name))
    assert set(choose_formats(config, 8).values()) == {(8, 128)}
    for role, packing in choose_formats(config, 4).items():
        assert packing == ((8, 128) if role in wide else (4, 32))


def test_wide_attention_beside_narrow_experts(checkpoint, tmp_path, monkeypatch):
    monkeypatch.setattr("exaone_ernie.hub_upload.quantize.READ_BUDGET", 2)
    folder = quantize(checkpoint(MOE), tmp_path / "packed", 4, fast=True)
    model, exact = ours(folder), stock(expanded(folder, tmp_path / "expanded"))(IDS).logits
    assert_exact(model(IDS).logits, exact)
    assert (model.model.layers[1].self_attn.v_proj.bits, model.last_backend.kernels) == (8, "numba")
    assert (stock(folder)(IDS).logits - exact).norm() < 0.02 * exact.norm()  # it expands the experts to bfloat16


@pytest.mark.parametrize("bits", [4, 8])
def test_bfloat16_is_as_close_as_stock(packed, tmp_path, bits):
    plain = expanded(packed(ERNIE, bits), tmp_path / "expanded")
    model, exact = ours(packed(ERNIE, bits), "auto"), stock(plain)(IDS).logits
    assert (model(IDS).logits - exact).norm() < 1.25 * (stock(plain, torch.bfloat16)(IDS).logits - exact).norm()
    assert (model.dtype, model.last_backend.kernels) == (torch.bfloat16, "numba")


@pytest.mark.parametrize("bits", [4, 8])
@pytest.mark.parametrize("name", [*FAMILIES, EXAONE, BIG_MOE])
def test_stock_reads_it_and_agrees(checkpoint, tmp_path, name, bits):
    # In float32, because stock rounds each expanded weight to the dtype of the scales.
    tensors = {key: tensor.float() for key, tensor in stored_tensors(checkpoint(name)).items()}
    folder = quantize(write(tmp_path / "source", tensors, settings_of(checkpoint(name))), tmp_path / "packed", bits)
    assert_exact(ours(folder, backend="torch")(IDS).logits, stock(folder)(IDS).logits)


@pytest.mark.parametrize("target", ["model", "elsewhere"])
@pytest.mark.parametrize("name", FAMILIES)
def test_saving_loses_nothing(packed, tmp_path, name, target):
    source = packed(name, 4)
    model = ours(shutil.copytree(source, tmp_path / "model"), "auto", backend="torch")
    before = model(IDS).logits
    model.save_pretrained(tmp_path / target)
    assert_same_tensors(stored_tensors(tmp_path / target), stored_tensors(source))
    assert settings_of(tmp_path / target)["quantization_config"] == settings_of(source)["quantization_config"]
    assert torch.equal(model(IDS).logits, before)
    assert torch.equal(ours(tmp_path / target, "auto", backend="torch")(IDS).logits, before)


@pytest.mark.parametrize("auto_class", [AutoModelForCausalLM, AutoModel, AutoModelForSequenceClassification])
@pytest.mark.parametrize("name", FAMILIES)
def test_as_remote_code(packed, name, auto_class):
    folder = packed(name, 4)
    model = auto_class.from_pretrained(folder, trust_remote_code=True, dtype=torch.float32, backend="torch")
    assert type(model).__module__.startswith("transformers_modules.")
    assert model.base_model.layers[0].mlp.down_proj.weight_packed.dtype == torch.int32
    assert_exact(model.base_model(IDS)[0], ours(folder, backend="torch").model(IDS)[0])
    assert model(IDS[:1])[0].isfinite().all()


def test_the_layout_of_the_source_does_not_matter(checkpoint, packed, tmp_path, monkeypatch):
    monkeypatch.setattr("exaone_ernie.hub_upload.quantize.SHARD_BYTES", 1 << 18)
    wanted = ours(packed(MOE, 4), backend="torch")(IDS).logits
    ours(checkpoint(MOE), "auto").save_pretrained(tmp_path / "stacked", save_original_format=False)
    tensors = stored_tensors(checkpoint(MOE))
    tensors["lm_head.weight"] = tensors.pop(EMBEDDING)
    head_only = write(tmp_path / "head-only", tensors, settings_of(checkpoint(MOE)))
    for i, source in enumerate([checkpoint(MOE, shard_bytes=1 << 19), tmp_path / "stacked", head_only]):
        folder = quantize(source, tmp_path / str(i), 4, fast=True)
        assert len(list(folder.glob("*.safetensors"))) > 1
        assert torch.equal(ours(folder, backend="torch")(IDS).logits, wanted)


@pytest.mark.parametrize(
    ("name", "changes", "unpacked"),
    [
        (HYBRID, {"intermediate_size": 200}, "layers.0.mlp.down_proj"),
        (ERNIE, {"hidden_size": 112, "use_bias": True}, "layers.0.self_attn.q_proj"),
        (MOE, {"moe_intermediate_size": 48}, "layers.1.mlp.experts.0.gate_proj"),
    ],
)
def test_a_matrix_that_no_group_fits_stays_as_it_is(checkpoint, tmp_path, name, changes, unpacked):
    folder = quantize(checkpoint(name, **changes), tmp_path / "packed", 8)
    assert f"model.{unpacked}.weight" in stored_tensors(folder)
    assert_exact(ours(folder)(IDS).logits, stock(expanded(folder, tmp_path / "expanded"))(IDS).logits)


def test_the_command_shows_progress_and_refuses_to_quantise_twice(checkpoint, tmp_path, capsys):
    assert main(["quantize", str(checkpoint(ERNIE)), str(tmp_path / "once"), "--bits", "8"]) == 0
    assert "Quantising: 100%" in capsys.readouterr().err
    assert main(["quantize", str(tmp_path / "once"), str(tmp_path / "twice"), "--bits", "4"]) == 1
    assert "already quantised" in capsys.readouterr().err


@pytest.mark.parametrize("value", [float("nan"), float("inf"), float("-inf")])
def test_a_weight_that_is_not_finite_leaves_no_folder(checkpoint, tmp_path, value):
    tensors, name = stored_tensors(checkpoint(ERNIE)), "model.layers.3.mlp.up_proj.weight"
    tensors[name] = tensors[name].clone()
    tensors[name][5, 7] = value
    source = write(tmp_path / "source", tensors, settings_of(checkpoint(ERNIE)))
    with pytest.raises(ValueError, match=f"{name} .* NaN or infinite"):
        quantize(source, tmp_path / "packed", 4)
    assert list(tmp_path.iterdir()) == [source]


# What others write

INT4 = {"num_bits": 4, "strategy": "group", "group_size": 32}
BY_CHANNEL, BY_TOKEN = {"num_bits": 8, "strategy": "channel"}, {"num_bits": 8, "strategy": "token", "dynamic": True}


OUR_SCHEMES = {
    "4-bit groups": INT4,
    "8-bit rows": BY_CHANNEL,
    "asymmetric groups": INT4 | {"symmetric": False},
    "asymmetric rows": BY_CHANNEL | {"symmetric": False},
}


def compressed(source, out, scheme, storage="pack-quantized"):
    """Has compressed-tensors quantise every projection. Returns the folder, and the model that it simulates."""
    tensors = {key: tensor.float() for key, tensor in stored_tensors(source).items() if "mtp_" not in key}
    plain = write(out.with_name("plain"), tensors, settings_of(source) | {"dtype": "float32"})
    # Like the tools built on it, we show it each expert as linear modules.
    models = [ours(plain, backend="torch", experts_on_demand=source.name == MOE) for _ in range(2)]
    for model in models:
        groups = {"group_0": {"targets": ["Linear"], **scheme}}
        apply_quantization_config(model, QuantizationConfig(config_groups=groups, ignore=["lm_head"]))
        for module in (module for module in model.modules() if hasattr(module, "weight_scale")):
            weights = module.quantization_scheme.weights
            scale, zero = calculate_qparams(*module.weight.view(*module.weight_scale.shape, -1).aminmax(dim=2), weights)
            module.weight_scale.copy_(scale)
            if not weights.symmetric:
                module.weight_zero_point.copy_(zero)
    compressor = ModelCompressor.from_pretrained_model(models[0], quantization_format=storage)
    compressor.compress_model(models[0])
    models[0].save_pretrained(out)
    compressor.update_config(out)
    return out, models[1]


@pytest.mark.parametrize("weights", OUR_SCHEMES.values(), ids=list(OUR_SCHEMES))
@pytest.mark.parametrize("name", FAMILIES)
def test_we_run_what_compressed_tensors_writes(checkpoint, tmp_path, name, weights):
    folder, simulated = compressed(checkpoint(name), tmp_path / "packed", {"weights": weights})
    model = ours(folder)
    assert_exact(model(IDS).logits, simulated(IDS).logits)
    if weights.get("symmetric", True) or name != MOE:  # stock reads no zero points of experts
        assert_exact(model(IDS).logits, stock(folder)(IDS).logits)
    assert model.last_backend == ("numba", "numba", None)
    assert isinstance(model.model.layers[0].mlp.down_proj, PackedLinear)
    model.save_pretrained(tmp_path / "saved")
    assert_same_tensors(stored_tensors(tmp_path / "saved"), stored_tensors(folder))


OTHER_SCHEMES = {
    "asymmetric": ({"weights": INT4 | {"symmetric": False, "num_bits": 2}}, "pack-quantized"),
    "3-bit": ({"weights": INT4 | {"num_bits": 3}}, "pack-quantized"),
    "activations": ({"weights": BY_CHANNEL, "input_activations": BY_TOKEN}, "int-quantized"),
    "packed, activations": ({"weights": INT4, "input_activations": BY_TOKEN}, "pack-quantized"),
    "fp8": ({"weights": BY_CHANNEL | {"type": "float"}}, "float-quantized"),
}


@pytest.mark.parametrize(
    ("name", "scheme"), [(HYBRID, "asymmetric"), (ERNIE, "activations"), *((MOE, key) for key in OTHER_SCHEMES)]
)
def test_other_schemes_go_through_transformers(checkpoint, tmp_path, name, scheme):
    folder, simulated = compressed(checkpoint(name), tmp_path / "packed", *OTHER_SCHEMES[scheme])
    # Rounded activations turn a last bit into a whole level, so there both must do the very same sums.
    model = ours(folder, backend="torch" if "activations" in scheme else "auto")
    assert torch.equal(greedy(model, IDS, 3), greedy(simulated, IDS, 3))  # first, as it must expand the weights too
    assert_exact(model(IDS).logits, simulated(IDS).logits)
    assert not any(isinstance(module, PackedLinear) for module in model.modules())


def assert_loads_again(model, folder, wanted, in_stock=True):
    model.save_pretrained(folder)
    assert_exact(ours(folder, backend="torch")(IDS).logits, wanted)
    if in_stock:
        assert_exact(stock(folder)(IDS).logits, wanted)


@pytest.mark.parametrize(("name", "scheme"), [(HYBRID, "asymmetric"), *((MOE, key) for key in OTHER_SCHEMES)])
def test_other_schemes_save_before_and_after_they_expand(checkpoint, tmp_path, name, scheme):
    folder, simulated = compressed(checkpoint(name), tmp_path / "packed", *OTHER_SCHEMES[scheme])
    model, wanted = ours(folder, backend="torch"), simulated(IDS).logits
    assert_loads_again(model, tmp_path / "before", wanted, in_stock=name != MOE)
    model(IDS)
    assert_loads_again(model, tmp_path / "after", wanted, in_stock="activations" not in scheme)
    assert_exact(model(IDS).logits, wanted)
    if "activations" in scheme:  # stock does not round the experts' activations, so it gets what it had before
        assert_same_tensors(stored_tensors(tmp_path / "after"), stored_tensors(tmp_path / "before"))


def test_a_packed_variant_stays_packed(packed, tmp_path):
    model = ours(packed(MOE, 4), backend="torch")
    model.save_pretrained(tmp_path, variant="small")
    assert torch.equal(ours(tmp_path, backend="torch", variant="small")(IDS).logits, model(IDS).logits)


@pytest.mark.parametrize(("name", "head"), [(MOE, "SequenceClassification"), (HYBRID, "QuestionAnswering")])
def test_a_task_head_on_packed_weights_loads_again(packed, tmp_path, name, head):
    auto_class = getattr(transformers, f"AutoModelFor{head}")
    options = {"trust_remote_code": True, "dtype": torch.float32, "backend": "torch"}
    model = auto_class.from_pretrained(packed(name, 4), **options)
    model.save_pretrained(tmp_path)
    loaded = auto_class.from_pretrained(tmp_path, **options)
    assert type(loaded.base_model.layers[0].mlp.down_proj).__name__ == "PackedLinear"
    torch.testing.assert_close(loaded(IDS)[0], model(IDS)[0])


def with_scheme(source, out, weights=None, **changes):
    settings = settings_of(source)
    settings["quantization_config"] |= changes
    settings["quantization_config"]["config_groups"]["down"]["weights"] |= weights or {}
    return write(out, stored_tensors(source), settings)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"weights": {"num_bits": 4}}, "down_proj.*num_bits"),
        ({"weights": {"group_size": 32}}, "down_proj.*group_size"),
        ({"weights": {"strategy": "channel", "group_size": None}}, "down_proj.*group_size"),
        ({"weights": {"dynamic": True}}, "down_proj.*dynamic"),
        ({"weights": {"symmetric": False}}, "down_proj.weight_zero_point"),
        ({"ignore": ["model.layers.1.mlp.up_proj"]}, "layers.1.mlp.up_proj.*ignore"),
        ({"quantization_status": "frozen"}, "quantization_status"),
    ],
    ids=str,
)
def test_a_scheme_that_disagrees_with_the_tensors_is_refused(packed, tmp_path, changes, message):
    with pytest.raises(ValueError, match=message):
        ours(with_scheme(packed(ERNIE, 8), tmp_path / "edited", **changes))


def test_a_matrix_that_the_scheme_packs_must_be_packed(checkpoint, packed, tmp_path):
    name = "model.layers.1.mlp.up_proj.weight"
    tensors = {key: tensor for key, tensor in stored_tensors(packed(ERNIE, 8)).items() if name not in key}
    tensors[name] = stored_tensors(checkpoint(ERNIE))[name]
    with pytest.raises(ValueError, match=r"layers\.1\.mlp\.up_proj"):
        ours(write(tmp_path / "mixed", tensors, settings_of(packed(ERNIE, 8))))


@pytest.mark.parametrize("changes", [{"run_compressed": False}, {"dequantize": True}], ids=str)
def test_a_scheme_that_asks_to_be_expanded_is(packed, tmp_path, changes):
    model = ours(with_scheme(packed(ERNIE, 8), tmp_path / "edited", **changes))
    assert model.model.layers[0].mlp.down_proj.weight.is_floating_point()
    wanted = stock(tmp_path / "edited")(IDS).logits
    assert_exact(model(IDS).logits, wanted)
    assert_loads_again(model, tmp_path / "saved", wanted)


def test_dequantize_never_misreads_mixed_formats(packed, tmp_path):
    folder, expand = packed(ERNIE, 4), {"quantization_config": CompressedTensorsConfig(dequantize=True)}
    with suppress(RuntimeError):  # some versions of stock cannot, and must then say so
        assert_exact(stock(folder, **expand)(IDS).logits, ours(folder, backend="torch")(IDS).logits)
    settings = settings_of(folder)
    settings["quantization_config"]["config_groups"]["head"]["input_activations"] = BY_TOKEN
    with pytest.raises(ValueError, match="several formats as one"):
        ours(write(tmp_path / "foreign", stored_tensors(folder), settings), **expand)


@pytest.mark.parametrize("declared", [True, False])
def test_reordered_groups_are_refused(packed, tmp_path, declared):
    tensors, settings = stored_tensors(packed(MOE, 4)), settings_of(packed(MOE, 4))
    tensors["model.layers.1.mlp.experts.0.up_proj.weight_g_idx"] = torch.arange(128, dtype=torch.int32) % 4
    if declared:
        settings["quantization_config"]["config_groups"]["experts"]["weights"]["actorder"] = "group"
    with pytest.raises(ValueError, match=r"actorder|weight_g_idx"):
        ours(write(tmp_path / "reordered", tensors, settings))


def in_fp8(source, out, pattern="_proj.weight", scale_name="scale_inv", method="fp8"):
    """transformers' block-wise FP8. Returns the folder, and one with the weights that it stands for."""
    tensors, plain = stored_tensors(source), stored_tensors(source)
    for name in [name for name in tensors if name.endswith(pattern)]:
        blocks = tensors[name].float().unflatten(1, (-1, 64)).unflatten(0, (-1, min(64, len(tensors[name]))))
        scales = 2 ** (blocks.abs().amax((1, 3), keepdim=True) / 448).log2().ceil()
        levels = (blocks / scales).to(torch.float8_e4m3fn)
        plain[name] = (levels.float() * scales).view_as(tensors[name])
        tensors[name], tensors[f"{name}_{scale_name}"] = levels.view_as(plain[name]), scales[:, 0, :, 0]
    scheme = {"quant_method": method, "activation_scheme": "dynamic", "weight_block_size": [64, 64]}
    settings = settings_of(source)
    return write(out, tensors, settings | {"quantization_config": scheme}), write(out / "plain", plain, settings)


@pytest.mark.skipif(torch.accelerator.is_available(), reason="an accelerator would round the activations too")
@pytest.mark.parametrize("name", FAMILIES)
def test_fp8_is_expanded_on_a_cpu(checkpoint, tmp_path, name):
    folder, plain = in_fp8(checkpoint(name), tmp_path / "fp8")
    model = ours(folder)
    assert_exact(model(IDS).logits, stock(plain)(IDS).logits)
    assert getattr(model.model, "mtp", None) is None
    assert_loads_again(model, tmp_path / "saved", model(IDS).logits)


@pytest.mark.parametrize(
    ("fault", "message"),
    [
        ({"method": "home-made"}, "'home-made', which transformers does not know"),
        ({"pattern": "mlp.gate.weight"}, "quantised router"),
        ({"pattern": "o_proj.weight", "scale_name": "factor"}, "did not read .*weight_factor"),
    ],
)
def test_what_transformers_would_misread_is_refused(checkpoint, tmp_path, fault, message):
    with pytest.raises(ValueError, match=message):
        ours(in_fp8(checkpoint(MOE), tmp_path / "fp8", **fault)[0])


@pytest.mark.parametrize("name", FAMILIES)
def test_bitsandbytes_takes_the_experts_and_leaves_the_router(checkpoint, tmp_path, name):
    bnb = pytest.importorskip("bitsandbytes")
    scheme = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    model = ours(checkpoint(name), quantization_config=scheme, device_map="cpu")
    tensors = stored_tensors(checkpoint(name))
    for key in [key for key in tensors if key.endswith("_proj.weight") and "mtp_" not in key]:
        weight = model.get_parameter(key)
        assert weight.dtype == torch.uint8
        tensors[key] = bnb.functional.dequantize_4bit(weight.data, weight.quant_state)
    wanted = stock(write(tmp_path / "plain", tensors, settings_of(checkpoint(name))))(IDS).logits
    model.save_pretrained(tmp_path / "saved")
    for loaded in (model, ours(tmp_path / "saved", device_map="cpu")):
        assert_exact(loaded.train()(IDS).logits, wanted)  # for inference, some CPUs get a bfloat16 kernel


def test_quantising_on_load_is_refused_where_it_would_skip_the_experts(checkpoint, packed, tmp_path):
    ours(checkpoint(MOE)).save_pretrained(tmp_path, save_original_format=False)
    scheme = {"quant_method": "bitsandbytes", "load_in_4bit": True}
    with pytest.raises(ValueError, match="would skip this checkpoint's stacked experts"):
        ours(tmp_path, quantization_config=scheme)
    with pytest.raises(ValueError, match="already quantised"):
        ours(packed(MOE, 8), quantization_config=scheme)
