"""Compiles every launch that the published shapes make for one GPU architecture, with no GPU, and prints its spills.

A script, because Triton's compiler and interpreter cannot share a process.
"""

import json
import re
import subprocess
import sys
import tempfile

import torch
import triton
from triton.backends.compiler import GPUTarget

from exaone_ernie.hub_upload.families import parse_config
from exaone_ernie.hub_upload.random_weights import SHAPES, published_config
from exaone_ernie.modeling.ops.cuda import experts as cuda_experts
from exaone_ernie.modeling.ops.cuda import ops as cuda_ops
from exaone_ernie.modeling.ops.experts import ExpertBank, ExpertWeights, RouterWeights
from exaone_ernie.modeling.ops.weights import Destination, LowRank, Matrix, NormWeights, OwedNorm, Rotation

ARCHITECTURE = int(sys.argv[1])
EXHAUSTIVE = "--all" in sys.argv
reports = {}


class NoDriver:
    def get_current_target(self):
        return GPUTarget("cuda", ARCHITECTURE, 32)

    def get_current_device(self):
        return 0

    def get_current_stream(self, device=None):
        return 0


def compile_only(kernel, grid, *arguments, **constants):
    compiled = kernel.warmup(*arguments, grid=grid, **constants)
    if compiled.hash not in reports:
        with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
            cubin.write(compiled.asm["cubin"])
            cubin.flush()
            usage = subprocess.check_output([triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name], text=True)
        sizes = {key: int(value) for key, value in re.findall(r"(REG|STACK|LOCAL):(\d+)", usage)}
        reports[compiled.hash] = {"kernel": compiled.name, **constants, **sizes, "shared": compiled.metadata.shared}


def exercise(config, dtype, bits, token_counts):
    def empty(*shape, dtype=dtype):
        return torch.empty(shape, dtype=dtype, device="meta")

    def matrix(rows, columns):
        if not bits:
            return Matrix(empty(rows, columns))
        words = empty(rows, columns * bits // 32, dtype=torch.int32)
        if dtype == torch.float16:  # as AWQ's
            return Matrix(words, empty(rows, 2 * columns // 128), bits, has_zeros=True)
        return Matrix(words, empty(rows, columns // (32 if bits == 4 else 128)), bits)

    def mlp(inner):
        return ExpertWeights(matrix(inner, width), matrix(inner, width), matrix(width, inner))

    ops, width, size = cuda_ops.CudaOps(), config.hidden_size, config.head_size
    q, kv, is_exaone = config.num_attention_heads, config.num_key_value_heads, config.model_type == "exaone4"
    for count in token_counts:
        x, residual, norm = (
            empty(count, width),
            empty(count, width, dtype=torch.float32),
            NormWeights(empty(width), 1e-5),
        )
        ops.add_norm(residual, None, norm)
        (ops.norm_add if is_exaone else ops.add_norm)(residual, x, norm)
        qkv = ops.linear(x, [matrix(heads * size, width) for heads in (q, kv, kv)])
        owed = OwedNorm(residual, x, residual, x, norm, not is_exaone) if count == 1 else None
        if owed:
            ops.normed_products(owed, [matrix(heads * size, width) for heads in (q, kv, kv)], False)
            ops.normed_products(owed, mlp(config.intermediate_size)[:2], True)
        cache, slots = empty(512, kv, size), empty(count, dtype=torch.int32)
        for rope in ("halves", None) if is_exaone else ("adjacent",):
            norms = (NormWeights(empty(size), 1e-5),) * 2 if is_exaone else None
            rotation = Rotation(empty(count, 2, size // 2, dtype=torch.float32), rope, norms)
            heads = qkv.view(count, -1, size).split([q, kv, kv], 1)
            ops.rotate_store(*heads, rotation, Destination(cache, cache, slots))
        ops.linear(empty(count, q * size), [matrix(width, q * size)])
        ops.linear(x, [matrix(config.vocab_size, width)])
        shared = getattr(config, "moe_num_shared_experts", 0) * getattr(config, "moe_intermediate_size", 0)
        for gate, up, down in map(mlp, filter(None, (config.intermediate_size, shared))):
            ops.linear(ops.swiglu(x, gate, up), [down])
        if experts := getattr(config, "moe_num_experts", 0):
            router = empty(experts, width, dtype=torch.float32), empty(experts, dtype=torch.float32)
            _, weights, chosen = cuda_experts.CudaExpertOps(ops).route(
                x, RouterWeights(*router, config.moe_k, 1e-12), owed
            )
            bank = ExpertBank([mlp(config.moe_intermediate_size)] * experts)
            cuda_experts.CudaExpertOps(ops).mix(x, chosen, weights, bank, x if shared else None)
            if count == 1 and not bits:
                pair = empty(16 * experts, config.moe_intermediate_size), empty(width, 16 * experts)
                bank = bank.adapted(LowRank(*pair, 1.0), "down_proj")
                cuda_experts.CudaExpertOps(ops).mix(x, chosen, weights, bank, x if shared else None)


triton.runtime.driver.set_active(NoDriver())
cuda_ops.launch = cuda_experts.launch = compile_only
for name in SHAPES:
    config = parse_config(published_config(name))
    exercise(config, torch.bfloat16, 0, (1, 8, 32, 512, 4096))
    if EXHAUSTIVE or name == "ERNIE-4.5-21B-A3B-PT":
        for dtype, bits in ((torch.bfloat16, 4), (torch.bfloat16, 8), (torch.float16, 4), (torch.float32, 0)):
            exercise(config, dtype, bits, (1, 8, 32, 512, 4096) if EXHAUSTIVE else (1, 32, 4096))
        exercise(config, torch.float16, 0, (1, 8, 32, 512, 4096) if EXHAUSTIVE else (1, 32))
print(json.dumps(list(reports.values())))
