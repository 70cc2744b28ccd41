"""An adapter gives its own logits by every route, on every form of expert."""

import shutil
from functools import cache

import pytest
import torch
from mock_hub import contents, edit_json, hub_fixture, make_tokenizer  # noqa: F401
from peft import AutoPeftModelForCausalLM, LoraConfig, PeftModel, get_peft_model
from safetensors.torch import load_file, save_file
from stepping import stepwise_logits
from tiny import ERNIE, MOE, assert_exact, assert_recorded, ours, stock, stored_tensors, tokens
from torch.autograd.graph import saved_tensors_hooks
from transformers import AutoModelForCausalLM, BitsAndBytesConfig, pipeline

from exaone_ernie.hub_upload.build import build
from exaone_ernie.hub_upload.quantize import quantize

pytestmark = pytest.mark.usefixtures("no_grad")
IDS = tokens(2, 12)
WEIGHTS = "adapter_model.safetensors"
STACKS = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]
MLPS = ["gate_proj", "up_proj", "down_proj"]
# Made on stock's stacked experts.
STACKED = {
    "parameters": {"target_modules": ["q_proj"], "target_parameters": STACKS},
    "all-linear": {"target_modules": "all-linear"},
    "one layer's gate and up": {
        "target_modules": ["v_proj"],
        "target_parameters": ["layers.2.mlp.experts.gate_up_proj"],
        "use_rslora": True,
        "alpha_pattern": {"gate_up_proj": 3},
    },
}
# Made on experts that have a module each.
LISTED = {
    "modules": {"target_modules": ["q_proj", *MLPS], "use_rslora": True},
    "all-linear modules": {"target_modules": "all-linear"},
    "gate and up modules": {"target_modules": MLPS[:2]},
}
# PEFT cannot prepare these for the other form of expert.
UNTRANSLATED = {
    "experts only": {"target_modules": [], "target_parameters": STACKS},
    "up modules, DoRA": {"target_modules": ["up_proj"], "use_dora": True, "lora_dropout": 0.1},
    "one expert": {"target_modules": ["q_proj", "experts.3.down_proj"]},
}
SETTINGS = STACKED | LISTED | UNTRANSLATED | {"attention": {"target_modules": ["q_proj"]}}


def trained(model):
    generator = torch.Generator().manual_seed(0)
    for name, weight in model.named_parameters():
        if "lora_" in name:
            weight.add_(torch.randn(weight.shape, generator=generator) * 0.05)
    return model.eval()


def lora(kind):
    return LoraConfig(task_type="CAUSAL_LM", r=2, lora_alpha=6, **SETTINGS[kind])


def load(folder, listed=False, **arguments):
    return ours(folder, backend="torch", experts_on_demand=listed, **arguments)


@pytest.fixture(scope="module")
def base(checkpoint, tmp_path_factory):
    """`base(name)` is a built repo in float32."""

    @cache
    def make(name):
        folder = tmp_path_factory.mktemp("base")
        ours(checkpoint(name)).save_pretrained(folder / "saved")
        make_tokenizer().save_pretrained(folder / "saved")
        return build(folder / "saved", folder / "repo")

    return make


@pytest.fixture(scope="module")
def adapter(base, tmp_path_factory):
    """`adapter(kind)` is a folder, and the logits of the model that it was saved from."""

    @cache
    def make(kind, name=MOE):
        is_stacked = kind in (*STACKED, "experts only", "attention")
        model = stock(base(name)) if is_stacked else load(base(name), listed=True)
        plain = model(IDS).logits
        model = trained(get_peft_model(model, lora(kind)))
        model.save_pretrained(folder := tmp_path_factory.mktemp("adapter"))
        logits = model(IDS).logits
        assert (logits - plain).abs().max() > 0.02
        return folder, logits

    return make


def by_load_adapter(model, folder):
    model.load_adapter(str(folder))
    return model


FORMS = pytest.mark.parametrize("listed", [False, True], ids=["stacked", "on demand"])
ATTACH = pytest.mark.parametrize("attach", [by_load_adapter, PeftModel.from_pretrained])


@FORMS
@ATTACH
@pytest.mark.parametrize("kind", STACKED | LISTED)
def test_it_loads_and_saves_on_both_forms(base, adapter, tmp_path, kind, attach, listed):
    folder, wanted = adapter(kind)
    model = attach(load(base(MOE), listed), folder)
    assert_exact(model(IDS).logits, wanted)
    model.save_pretrained(tmp_path)
    assert_exact(attach(load(base(MOE), not listed), tmp_path)(IDS).logits, wanted)


@FORMS
@pytest.mark.parametrize("kind", UNTRANSLATED)
def test_load_adapter_takes_what_peft_cannot_translate(base, adapter, kind, listed):
    folder, wanted = adapter(kind)
    assert_exact(by_load_adapter(load(base(MOE), listed), folder)(IDS).logits, wanted)


def test_peft_alone_takes_those_on_their_own_form_and_refuses_the_other(base, adapter):
    for kind in ("up modules, DoRA", "one expert"):
        folder, wanted = adapter(kind)
        assert_exact(PeftModel.from_pretrained(load(base(MOE), True), folder)(IDS).logits, wanted)
    with pytest.raises(ValueError, match=r"experts\.3\.down_proj\.lora_A.*load_adapter"):
        PeftModel.from_pretrained(load(base(MOE)), adapter("one expert")[0])


@ATTACH
@pytest.mark.parametrize(("first", "second"), [("attention", "parameters"), ("gate and up modules", "modules")])
def test_a_second_adapter_leaves_the_first_as_it_is(base, adapter, attach, first, second):
    model = attach(load(base(MOE), listed=True), adapter(first)[0])
    model.load_adapter(str(adapter(second)[0]), "second")
    if isinstance(model, PeftModel):  # transformers' load_adapter switches to the new one
        assert_exact(model(IDS).logits, adapter(first)[1])
    for name, kind in (("second", second), ("default", first)):
        model.set_adapter(name)
        assert_exact(model(IDS).logits, adapter(kind)[1])


@FORMS
def test_add_adapter_reaches_the_experts_and_stock_reads_it(base, tmp_path, listed):
    model = load(base(MOE), listed)
    model.add_adapter(lora("parameters"))
    trained(model).save_pretrained(tmp_path)
    names = load_file(tmp_path / WEIGHTS)
    assert any(".mlp.experts." in name for name in names)
    assert all(".mlp.experts." in name or "q_proj" in name for name in names)
    in_stock = PeftModel.from_pretrained(stock(base(MOE)), tmp_path)
    assert_exact(in_stock(IDS).logits, model(IDS).logits)


ROUTES = {
    "auto": lambda source, _, **options: AutoModelForCausalLM.from_pretrained(
        source, trust_remote_code=True, **options
    ),
    "class": lambda source, cls, **options: cls.from_pretrained(source, **options),
    "auto peft": lambda source, _, **options: AutoPeftModelForCausalLM.from_pretrained(
        source, trust_remote_code=True, **options
    ).get_base_model(),
}


@pytest.mark.parametrize("route", ROUTES)
@pytest.mark.parametrize(("name", "kind"), [(ERNIE, "attention"), (MOE, "parameters")])
def test_from_pretrained_takes_an_adapter(base, adapter, route, name, kind):
    folder, wanted = adapter(kind, name)
    options = {"backend": "torch", "experts_on_demand": name == MOE}
    model = ROUTES[route](str(folder), type(load(base(name))), **options)
    assert type(model).__name__.startswith("Flash")
    assert_exact(model(IDS).logits, wanted)


def test_a_pipeline_takes_an_adapter(base, adapter):
    folder, wanted = adapter("modules")
    options = {"trust_remote_code": True, "model_kwargs": {"backend": "torch"}}
    model = pipeline("text-generation", str(folder), tokenizer=make_tokenizer(), **options).model
    assert type(model).__name__.startswith("Flash")
    assert_exact(model(IDS).logits, wanted)


@pytest.mark.parametrize("route", ["auto", "class"])
def test_an_adapter_beside_the_weights_is_applied(base, adapter, tmp_path, route):
    folder, wanted = adapter("all-linear")
    both = shutil.copytree(folder, shutil.copytree(base(MOE), tmp_path / "both"), dirs_exist_ok=True)
    edit_json(both / "adapter_config.json", base_model_name_or_path=str(tmp_path / "gone"))
    model = ROUTES[route](both, type(load(base(MOE))), backend="torch", adapter_name="mine")
    assert model.active_adapters() == ["mine"]
    assert_exact(model(IDS).logits, wanted)


@pytest.mark.parametrize("route", ["auto", "class", "load_adapter"])
def test_an_adapter_on_the_hub_comes_from_one_commit(hub, base, adapter, tmp_path, route):
    def published(kind):
        folder = shutil.copytree(adapter(kind)[0], tmp_path / kind)
        edit_json(folder / "adapter_config.json", base_model_name_or_path="bob/base")
        return folder

    hub.add("bob/base", base(MOE))
    repo, later = hub.add("bob/lora", published("parameters")), contents(published("modules"))
    hub.fail("GET /bob/lora/resolve/.*/adapter_config.json", lambda: repo.commit(later), after=True)
    if route == "load_adapter":
        model = by_load_adapter(load(base(MOE)), "bob/lora")
    else:
        model = ROUTES[route]("bob/lora", type(load(base(MOE))), backend="torch")
    has_moved_on = "gate_proj" in model.peft_config["default"].target_modules
    assert len(repo.commits) == 2
    assert_exact(model(IDS).logits, adapter("modules" if has_moved_on else "parameters")[1])


def test_the_base_saves_whole_once_the_adapter_is_gone(base, adapter, tmp_path):
    model = by_load_adapter(load(base(MOE)), adapter("attention")[0])
    for layer in model.model.layers:
        layer.self_attn.q_proj = layer.self_attn.q_proj.base_layer
    model.delete_adapter("default")
    model.save_pretrained(tmp_path)
    assert stored_tensors(tmp_path).keys() == stored_tensors(base(MOE)).keys()


@pytest.mark.parametrize("name", [ERNIE, MOE])
def test_a_tensor_with_no_place_is_refused(base, adapter, tmp_path, name):
    folder = shutil.copytree(adapter("attention", name)[0], tmp_path / "adapter")
    stray = {"base_model.model.model.layers.0.self_attn.k_proj.lora_A.weight": torch.ones(2, 128)}
    save_file(load_file(adapter("attention", name)[0] / WEIGHTS) | stray, folder / WEIGHTS)
    with pytest.raises(ValueError, match=r"k_proj\.lora_A"):
        by_load_adapter(load(base(name)), folder)


def in_4_bits(folder):
    pytest.importorskip("bitsandbytes")
    scheme = BitsAndBytesConfig(load_in_4bit=True, bnb_4bit_quant_type="nf4")
    return load(folder, quantization_config=scheme, device_map="cpu")


@ATTACH
def test_all_linear_on_bitsandbytes_comes_back_whole(base, tmp_path, attach):
    model = trained(get_peft_model(in_4_bits(base(MOE)), lora("all-linear")))
    model.save_pretrained(tmp_path)
    loaded = attach(in_4_bits(base(MOE)), tmp_path)
    # In training mode, since for inference some CPUs get a bfloat16 kernel.
    assert_exact(loaded.train()(IDS).logits, model.train()(IDS).logits)


@ATTACH
def test_a_stacked_adapter_on_bitsandbytes(base, adapter, tmp_path, attach):
    from bitsandbytes.functional import dequantize_4bit

    model, tensors = in_4_bits(base(MOE)), stored_tensors(base(MOE))
    for name, weight in model.named_parameters():
        if weight.dtype == torch.uint8:
            tensors[name] = dequantize_4bit(weight.data, weight.quant_state)
    shutil.copy(base(MOE) / "config.json", tmp_path)
    save_file(tensors, tmp_path / "model.safetensors")
    folder = adapter("parameters")[0]
    wanted = PeftModel.from_pretrained(stock(tmp_path), folder)(IDS).logits
    assert_exact(attach(model, folder).train()(IDS).logits, wanted)


@pytest.fixture(scope="module")
def packed(base, tmp_path_factory):
    """A packed MoE, and a float32 one of the weights that it stands for."""
    folder = tmp_path_factory.mktemp("packed")
    model, tensors = ours(quantize(base(MOE), folder / "packed", 4, fast=True)), stored_tensors(base(MOE))
    tensors |= {f"{n}.weight": m.view().dense(torch.float32) for n, m in model.named_modules() if hasattr(m, "bits")}
    shutil.copy(base(MOE) / "config.json", folder)
    edit_json(folder / "config.json", tie_word_embeddings=False)
    save_file(tensors, folder / "model.safetensors")
    return folder / "packed", folder


@pytest.mark.parametrize("attach", [by_load_adapter, PeftModel.from_pretrained])
def test_an_adapter_made_on_stock_is_served_on_packed_weights(packed, adapter, attach):
    folder = adapter("all-linear")[0]
    model = attach(ours(packed[0]), folder)
    assert_exact(stepwise_logits(model, IDS), PeftModel.from_pretrained(stock(packed[1]), folder)(IDS).logits)
    assert_recorded(model)


def test_a_lora_trains_on_packed_weights_without_unpacking_them_all(packed):
    models, largest = [], []
    for model in (ours(packed[0]), load(packed[1], listed=True)):
        torch.manual_seed(0)
        models.append(trained(get_peft_model(model, lora("modules"))))
        saved = []
        with torch.enable_grad(), saved_tensors_hooks(lambda t, saved=saved: saved.append(t) or t, lambda t: t):
            models[-1](IDS, labels=IDS).loss.backward()
        largest.append(sum(tensor.shape == (128, 256) or tensor.shape == (256, 128) for tensor in saved))
    got, wanted = ({n: w.grad for n, w in model.named_parameters() if w.grad is not None} for model in models)
    torch.testing.assert_close(got, wanted, atol=1e-5, rtol=1e-3)
    assert got and largest[0] == 0 < largest[1]
    with pytest.raises(ValueError, match="Serve a LoRA unmerged"):
        models[0].merge_and_unload()
