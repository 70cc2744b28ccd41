import torch


@torch.no_grad()
def stepwise_logits(model, ids, prompt=9, cache=None, **kwargs):
    """The logits of `ids` from one prefill and then one cached step for each further token."""
    output = model(ids[:, :prompt], past_key_values=cache, use_cache=True, **kwargs)
    logits = [output.logits]
    for i in range(prompt, ids.shape[1]):
        output = model(ids[:, i : i + 1], past_key_values=output.past_key_values, use_cache=True, **kwargs)
        logits.append(output.logits)
    return torch.cat(logits, 1).float()


def error(got, wanted):
    """The median over tokens, which the rare token that flips an expert on a rounding does not move."""
    return (got.float().cpu() - wanted.cpu()).norm(dim=-1).median().item()
