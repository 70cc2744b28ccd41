"""Fine-tuning gives stock's gradients and loss curves, and its results load everywhere."""

import pickle
from pathlib import Path

import pytest
import torch
from peft import LoraConfig, PeftModel, get_peft_model
from stepping import assert_gradients_as_precise, with_fixed_experts
from tiny import ERNIE, FAMILIES, HYBRID, MOE, VOCAB, assert_exact, greedy, left_padded, ours, stock, tokens
from training import DOCUMENTS, collate_packed, loss_curve
from transformers import AutoTokenizer

from exaone_ernie.modeling.hf.loss import DeferredTensor, chunked_loss

PROJECTIONS = ["q_proj", "k_proj", "v_proj", "o_proj", "gate_proj", "up_proj", "down_proj"]


def right_padded_batch():
    batch = {key: value.flip(1) for key, value in left_padded([tokens(70), tokens(33, seed=1)]).items()}
    return batch | {"labels": batch["input_ids"].masked_fill(batch["attention_mask"] == 0, -100)}


def gradients(model, loss):
    loss.backward()
    return {"loss": loss.detach()} | {name: p.grad for name, p in model.named_parameters() if p.grad is not None}


def assert_same_gradients(got, wanted):
    assert got.keys() == wanted.keys()
    for name, grad in wanted.items():
        torch.testing.assert_close(got[name], grad, rtol=0, atol=1e-4 * grad.abs().max().item(), msg=name)


@pytest.mark.parametrize("checkpointing", [None, {"use_reentrant": False}, {"use_reentrant": True}], ids=str)
@pytest.mark.parametrize("name", FAMILIES)
def test_gradients_equal_stocks(checkpoint, monkeypatch, name, checkpointing):
    monkeypatch.setattr("exaone_ernie.modeling.hf.loss.CHUNK", 16)
    results = []
    for load in (ours, stock):
        model = load(checkpoint(name), **({"output_router_logits": True} if name == MOE else {})).train()
        model.router_aux_loss_coef = 0.5
        if checkpointing:
            model.gradient_checkpointing_enable(checkpointing)
        results.append(gradients(model, model(**right_padded_batch(), num_items_in_batch=torch.tensor(150)).loss))
    assert_same_gradients(*results)


@pytest.mark.parametrize("name", FAMILIES)
def test_gradients_under_autocast_err_no_more_than_stocks(checkpoint, name):
    def flat(load, narrow):
        model = with_fixed_experts(load(checkpoint(name))).train()
        with torch.autocast("cpu", torch.bfloat16, enabled=narrow):
            loss = model(**right_padded_batch()).loss
        return gradients(model, loss)

    assert_gradients_as_precise(flat(ours, True), flat(stock, True), flat(stock, False))


def test_the_bias_and_the_multi_token_head_are_not_trained(checkpoint):
    frozen = [name for name, p in ours(checkpoint(MOE)).named_parameters() if not p.requires_grad]
    assert len(frozen) == 3 + 12 and all("correction_bias" in name or ".mtp." in name for name in frozen)


def test_both_losses_ignore_left_padding(checkpoint):
    model, ids = ours(checkpoint(MOE), output_router_logits=True), tokens(20)
    batch = {key: value[:1] for key, value in left_padded([ids, tokens(130)]).items()}
    padded, solo = model(**batch, labels=batch["input_ids"]), model(ids[None], labels=ids[None])
    torch.testing.assert_close((padded.loss, padded.aux_loss), (solo.loss, solo.aux_loss))


def test_the_loss_never_holds_all_the_logits(checkpoint, monkeypatch):
    from torch.utils._python_dispatch import TorchDispatchMode

    class Largest(TorchDispatchMode):
        size = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            result = op(*args, **kwargs or {})
            if type(result) is torch.Tensor and result.shape[-1:] == (VOCAB,):
                self.size = max(self.size, result.numel())
            return result

    monkeypatch.setattr("exaone_ernie.modeling.hf.loss.CHUNK", 16)
    model, ids = ours(checkpoint(ERNIE)).train(), tokens(1, 300)
    with Largest() as largest:
        output = model(ids, labels=ids)
        output.logits.float().detach()
        output.loss.backward()
    assert 0 < largest.size <= model.lm_head.weight.numel() < 300 * VOCAB


def test_the_loss_does_not_overflow_float16_on_a_large_channel():
    hidden, weight = torch.full((512, 8), 60.0), torch.zeros(20, 8, requires_grad=True)
    targets = torch.zeros(512, dtype=torch.long)
    (wanted,) = torch.autograd.grad(torch.nn.functional.cross_entropy(hidden @ weight.T, targets), weight)
    (got,) = torch.autograd.grad(chunked_loss(hidden.half(), weight.half(), targets, -100, None)[0], weight)
    torch.testing.assert_close(got, wanted, rtol=2e-3, atol=0)


def test_logits_read_after_the_step_are_those_of_the_forward_pass(checkpoint):
    model, ids = ours(checkpoint(ERNIE)).train(), tokens(2, 70)
    wanted, output = stock(checkpoint(ERNIE))(ids).logits, model(ids, labels=ids)
    output.loss.backward()
    torch.optim.SGD(model.parameters(), lr=10).step()
    logits = output.logits
    assert isinstance(logits, DeferredTensor)
    for got in (logits + 0, torch.tensor(logits.tolist()), torch.from_numpy(logits.detach().cpu().numpy())):
        assert_exact(got, wanted)
    assert_exact(pickle.loads(pickle.dumps(logits.detach())), wanted)


def test_a_loss_of_ones_own_on_those_logits_has_gradients(checkpoint):
    results, ids = [], tokens(2, 70)
    for load in (ours, stock):
        model = load(checkpoint(ERNIE)).train()
        output = model(ids, labels=ids)
        results.append(gradients(model, output.loss + output.logits.float()[:, :-1].logsumexp(-1).square().mean()))
    assert_same_gradients(*results)


@pytest.mark.parametrize("name", FAMILIES)
def test_twenty_steps_follow_stocks_curve_also_packed_and_resumed(checkpoint, tmp_path, name):
    folder = checkpoint(name)
    wanted = loss_curve(stock(folder), tmp_path / "stock")
    assert wanted[-1] < wanted[0] - 1
    assert loss_curve(ours(folder), tmp_path / "ours", save_steps=10) == pytest.approx(wanted, abs=2e-3)
    assert loss_curve(ours(folder), tmp_path / "packed", collate_packed) == pytest.approx(wanted, abs=2e-3)
    resumed = loss_curve(ours(folder), tmp_path / "resumed", resume=tmp_path / "ours" / "checkpoint-10")
    assert resumed == pytest.approx(wanted, abs=2e-3)


@pytest.mark.parametrize("loss_type", [None, "nll"])
def test_sft_trainer_keeps_packed_documents_apart(checkpoint, stand_in, tmp_path, loss_type):
    from datasets import Dataset
    from trl import SFTConfig, SFTTrainer

    curves = []
    for load, packed in ((ours, True), (stock, False)):
        config = SFTConfig(
            tmp_path, max_steps=3, logging_steps=1, learning_rate=1e-3, padding_free=packed, max_length=None,
            use_cpu=True, bf16=False, save_strategy="no", **({"loss_type": loss_type} if loss_type else {}),
        )  # fmt: skip
        data = Dataset.from_dict({"input_ids": [document.tolist() for document in DOCUMENTS]})
        trainer = SFTTrainer(
            load(checkpoint(MOE)), config, train_dataset=data, processing_class=AutoTokenizer.from_pretrained(stand_in)
        )
        trainer.train()
        curves.append([entry[key] for entry in trainer.state.log_history[:3] for key in ("loss", "entropy")])
    assert curves[0] == pytest.approx(curves[1], abs=2e-3)


@pytest.mark.parametrize(("trained_on", "loaded_on"), [(ours, stock), (stock, ours)], ids=["to stock", "from stock"])
@pytest.mark.parametrize("name", [HYBRID, MOE])
def test_lora_adapters_travel_generate_and_merge(checkpoint, tmp_path, name, trained_on, loaded_on):
    folder, ids = checkpoint(name), tokens(2, 20)
    experts = {"target_parameters": ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"]} if name == MOE else {}
    config = LoraConfig(task_type="CAUSAL_LM", r=4, target_modules=PROJECTIONS, **experts)
    trained = get_peft_model(trained_on(folder), config)
    optimizer = torch.optim.Adam([p for p in trained.parameters() if p.requires_grad], lr=0.02)
    trained(ids, labels=ids).loss.backward()
    optimizer.step()
    adapted = {name for name, p in trained.named_parameters() if "lora_B" in name and p.any()}
    parts = ("q_proj", "layers.0.mlp", *(("shared_experts", "mlp.experts") if experts else ()))
    assert all(any(part in name for name in adapted) for part in parts), adapted
    trained.eval().save_pretrained(tmp_path)
    loaded = PeftModel.from_pretrained(loaded_on(folder), tmp_path)

    with torch.no_grad():
        wanted, answer = trained(ids).logits, greedy(trained, ids)
        assert_exact(loaded(ids).logits, wanted)
        assert torch.equal(greedy(loaded, ids), answer) and not torch.equal(answer, greedy(stock(folder), ids))
        merged = (trained if trained_on is ours else loaded).merge_and_unload()
        assert torch.equal(greedy(merged, ids), answer)
        assert merged.last_backend.kernels == "numba"


def test_the_manuals_example_teaches_merges_and_reloads_in_stock(tmp_path, monkeypatch):
    manual = (Path(__file__).parents[3] / "docs" / "fine-tuning.md").read_text(encoding="utf-8")
    monkeypatch.chdir(tmp_path)
    torch.manual_seed(0)
    exec(manual.split("```python")[1].split("```")[0], example := {})
    assert "Persimmons" not in example["before"] and example["after"] == "Persimmons, of course."
    assert example["model"].last_backend.kernels == "numba" and type(example["in_stock"]).__name__.startswith("Ernie")
    with torch.no_grad():
        assert_exact(example["model"](example["ids"]).logits, example["in_stock"](example["ids"]).logits)
