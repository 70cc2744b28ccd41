"""Run by torchrun on two gloo ranks: `two_ranks.py OUT FOLDER...` writes what each parallel mode computed."""

import sys
from pathlib import Path
from types import SimpleNamespace

import torch
from accelerate import FullyShardedDataParallelPlugin
from accelerate.utils import fsdp2_prepare_model
from tiny import greedy, left_padded, ours, tokens
from torch.distributed.fsdp import MixedPrecisionPolicy
from training import loss_curve
from transformers.distributed import DistributedConfig

BATCH = left_padded([tokens(25), tokens(6, seed=1)])
TRAINING_IDS = tokens(4, 40)
# What the oldest libraries that we support cannot do, for stock either.
HAS_EP_SIZE, SAVES_CUT_EXPERTS = hasattr(DistributedConfig, "ep_size"), torch.__version__ >= "2.13"


def layer_share(model):
    weights = list(model.model.layers.parameters())
    return sum((w.to_local() if hasattr(w, "to_local") else w).numel() for w in weights) / sum(
        w.numel() for w in weights
    )


def split(folder, saved, **sizes):
    model = ours(folder, distributed_config=DistributedConfig(**sizes))
    result = {"tokens": greedy(model, **BATCH), "share": layer_share(model)}
    if hasattr(model.model, "mtp"):
        result["drafted"] = greedy(model, **BATCH, use_mtp=True)
    if SAVES_CUT_EXPERTS or "A3B" not in folder.name:
        model.save_pretrained(saved)
    return result


def sharded(folder, **options):
    """accelerate turns FSDP on only for accelerators, so this calls the function with which it would."""
    plugin = FullyShardedDataParallelPlugin(
        fsdp_version=2, auto_wrap_policy="transformer_based_wrap", cpu_ram_efficient_loading=False, **options
    )
    state = SimpleNamespace(fsdp_plugin=plugin)
    accelerator = SimpleNamespace(state=state, mixed_precision="no", is_main_process=True, device=torch.device("cpu"))
    return fsdp2_prepare_model(accelerator, ours(folder).train())


def twenty_steps(model, ids):
    optimizer, losses = torch.optim.AdamW([p for p in model.parameters() if p.requires_grad], lr=3e-4), []
    for _ in range(20):
        losses.append(model(ids, labels=ids).loss)
        losses[-1].backward()
        optimizer.step()
        optimizer.zero_grad()
    return torch.stack(losses).detach()


def router_under_mixed_precision(folder):
    model, seen = sharded(folder, mixed_precision_policy=MixedPrecisionPolicy(torch.bfloat16)), {}
    model.model.layers[1].mlp.gate.register_forward_hook(lambda _, args, out: seen.update(x=args[0], out=out))
    model(TRAINING_IDS, labels=TRAINING_IDS).loss.backward()
    return (
        seen["x"].detach(),
        [t.detach() for t in seen["out"]],
        model.model.layers[1].mlp.gate.weight.grad.full_tensor(),
    )


def main(out, *folders):
    results = {}
    for folder in folders:
        name = folder.name
        results[name, "tensor"] = split(folder, out / f"{name}-tensor", tp_size=2)
        rank = torch.distributed.get_rank()
        model = sharded(folder)
        losses = twenty_steps(model, TRAINING_IDS.chunk(2)[rank])
        torch.distributed.all_reduce(losses)
        results[name, "fsdp"] = {"losses": losses / 2, "share": layer_share(model)}
        if "A3B" in name and HAS_EP_SIZE:
            results[name, "expert"] = split(folder, out / f"{name}-expert", tp_size=2, ep_size=2)
        if "A3B" in name:
            results["router"] = router_under_mixed_precision(folder)
        results[name, "trainer"] = loss_curve(ours(folder), out / "run", ranks=2, ddp_backend="gloo")
    torch.save(results, out / f"rank-{rank}.pt")
    torch.distributed.destroy_process_group()


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
