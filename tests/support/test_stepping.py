"""The tests' own 16-bit comparison must be able to fail."""

import pytest
import torch
from stepping import assert_as_precise, assert_gradients_as_precise, stepwise_logits, with_fixed_experts
from tiny import MOE, ours, stock, tokens

FAULTS = {
    "every step": ("decode", lambda logits: logits[:, 30:].fill_(1000)),
    "one step": ("decode", lambda logits: logits[0, 33].neg_()),
    "slightly, in every step": ("decode", lambda logits: logits[:, 30:].mul_(1.02)),
    "one position of the prompt": ("prefill", lambda logits: logits[1, 4].zero_()),
    "not a number": ("decode", lambda logits: logits[0, 35, 7].fill_(torch.nan)),
}
IDS = tokens(2, 36)


@pytest.fixture(scope="module")
def logits(checkpoint):
    """Ours in bfloat16, stock's in bfloat16 and stock's in float32."""
    folder = checkpoint(MOE)
    models = ours(folder, torch.bfloat16, backend="torch"), stock(folder, torch.bfloat16), stock(folder)
    return [stepwise_logits(with_fixed_experts(model), IDS, prompt=30) for model in models]


@pytest.mark.parametrize("fault", FAULTS)
def test_a_planted_fault_is_caught_in_its_phase(logits, fault):
    (phase, spoil), got = FAULTS[fault], logits[0].clone()
    assert_as_precise(got, *logits[1:], prompt=30)
    spoil(got)
    with pytest.raises(AssertionError, match=f"in {phase}"):
        assert_as_precise(got, *logits[1:], prompt=30)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_fixed_experts_do_not_hide_a_rounded_bias(checkpoint, logits, dtype):
    model = with_fixed_experts(ours(checkpoint(MOE), torch.bfloat16, backend="torch"))
    bias = model.model.layers[2].mlp.gate.moe_statics.e_score_correction_bias
    bias.copy_(bias.to(dtype))
    with pytest.raises(AssertionError):
        assert_as_precise(stepwise_logits(model, IDS, prompt=30), *logits[1:], prompt=30)


@pytest.mark.parametrize("name", ["model.layers.1.mlp.gate.weight", "model.norm.weight"])
def test_one_wrong_gradient_is_caught(checkpoint, name):
    def gradients(load, dtype):
        model = with_fixed_experts(load(checkpoint(MOE), dtype))
        model(IDS, labels=IDS).loss.backward()
        return {key: weight.grad.float() for key, weight in model.named_parameters() if weight.grad is not None}

    got, *others = gradients(ours, torch.bfloat16), gradients(stock, torch.bfloat16), gradients(stock, torch.float32)
    assert_gradients_as_precise(got, *others)
    got[name] /= 2
    with pytest.raises(AssertionError, match="times stock's"):
        assert_gradients_as_precise(got, *others)
