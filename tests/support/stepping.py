import torch

RATIO = 1.25


@torch.no_grad()
def stepwise_logits(model, ids, prompt=9, cache=None, **kwargs):
    """The logits of `ids` from one prefill and then one cached step for each further token."""
    output = model(ids[:, :prompt], past_key_values=cache, use_cache=True, **kwargs)
    logits = [output.logits]
    for i in range(prompt, ids.shape[1]):
        output = model(ids[:, i : i + 1], past_key_values=output.past_key_values, use_cache=True, **kwargs)
        logits.append(output.logits)
    return torch.cat(logits, 1).float()


@torch.no_grad()
def with_fixed_experts(model):
    """Gives each router a bias that decides its choice. Otherwise rounding sends the odd token to
    another expert, and that token's error hides all the others'."""
    generator = torch.Generator().manual_seed(0)
    for name, bias in model.named_parameters():
        if name.endswith("e_score_correction_bias"):
            # So large that 16 bits would erase its steps, as they would the real one's.
            bias.copy_(2**15 + 2 * torch.randperm(bias.numel(), generator=generator))
    return model


def assert_as_precise(got, stocks, truth, prompt=9):
    """The 16-bit promise, for the prompt and for the decoded positions apart."""
    for phase, at in {"prefill": slice(prompt), "decode": slice(prompt, None)}.items():
        own, allowed = ((logits.float().cpu() - truth.cpu())[:, at].norm() for logits in (got, stocks))
        assert own <= RATIO * allowed, f"in {phase}, the error is {own / allowed:.2f} times stock's"


def assert_gradients_as_precise(got, stocks, truth):
    """The same for gradients by name. Every tensor weighs alike, so that a small wrong one shows."""
    own, allowed = (
        torch.stack([(found[name] - wanted).norm() / wanted.norm() for name, wanted in truth.items()]).norm()
        for found in (got, stocks)
    )
    assert own <= RATIO * allowed, f"the error is {own / allowed:.2f} times stock's"
