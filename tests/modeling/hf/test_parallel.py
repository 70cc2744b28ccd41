"""Two gloo ranks over loopback give the results of the plain single run."""

import os
import socket
import subprocess
import sys

import pytest
import torch
import two_ranks
from tiny import ERNIE, FAMILIES, MOE, assert_same_tensors, greedy, ours, stock, stored_tensors
from training import loss_curve
from transformers.distributed import DistributedConfig

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="names Linux's loopback interface")


@pytest.fixture(scope="module")
def run(checkpoint, tmp_path_factory):
    out = tmp_path_factory.mktemp("ranks")
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node=2", "--master-addr=127.0.0.1"]
    command = [*torchrun, f"--master-port={port}", two_ranks.__file__, out, *map(checkpoint, FAMILIES)]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1", "CUDA_VISIBLE_DEVICES": ""}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stderr[-6000:]
    return out, [torch.load(out / f"rank-{rank}.pt") for rank in range(2)]


@pytest.mark.parametrize(("name", "mode"), [*((name, "tensor") for name in FAMILIES), (MOE, "expert")])
def test_a_split_model_generates_and_saves_as_a_whole_one(checkpoint, run, name, mode):
    if mode == "expert" and not two_ranks.HAS_EP_SIZE:
        pytest.skip("this version of transformers has no ep_size")
    (out, ranks), wanted = run, greedy(stock(checkpoint(name)), **two_ranks.BATCH)
    for rank in ranks:
        assert torch.equal(rank[name, mode]["tokens"], wanted)
        assert name != MOE or torch.equal(rank[name, mode]["drafted"], wanted)
        assert rank[name, mode]["share"] < 0.51
    if name == MOE and not two_ranks.SAVES_CUT_EXPERTS:
        pytest.skip("it generates, but this version of torch cannot gather the experts to save them")
    source = {key: tensor.float() for key, tensor in stored_tensors(checkpoint(name)).items()}
    source.setdefault("lm_head.weight", source["model.embed_tokens.weight"])  # a split save writes a tied head out
    assert_same_tensors(stored_tensors(out / f"{name}-{mode}"), source)


@pytest.mark.parametrize("name", FAMILIES)
def test_fsdp_and_trainer_follow_stocks_single_process_curve(checkpoint, run, tmp_path, name):
    results = run[1][0]
    wanted = two_ranks.twenty_steps(stock(checkpoint(name)).train(), two_ranks.TRAINING_IDS)
    torch.testing.assert_close(results[name, "fsdp"]["losses"], wanted, atol=2e-3, rtol=0)
    assert results[name, "fsdp"]["share"] < 0.51
    assert results[name, "trainer"] == pytest.approx(loss_curve(stock(checkpoint(name)), tmp_path), abs=2e-3)


def test_the_router_stays_float32_under_fsdps_mixed_precision(checkpoint, run):
    x, output, grad = run[1][0]["router"]
    assert x.dtype == torch.bfloat16 and grad.any()
    assert all(map(torch.equal, output, ours(checkpoint(MOE)).model.layers[1].mlp.gate(x)))


def test_an_impossible_split_names_its_cause(checkpoint):
    with pytest.raises(ValueError, match="4 ranks: num_key_value_heads is 2"):
        ours(checkpoint(ERNIE), distributed_config=DistributedConfig(tp_size=4))
    with pytest.raises(ValueError, match="pipeline parallelism"):
        ours(checkpoint(ERNIE), distributed_config=DistributedConfig(pp_size=2))
