"""A tensor-parallel MLP and an expert-parallel MoE layer, with random int4 weights.

    torchrun --nproc-per-node 2 parallel.py

Each rank packs only its shard, and torch.distributed adds up the ranks' outputs. To check the sums,
each rank also runs the whole layers.
"""

import os
import sys

import mircuda
import torch
import torch.distributed as dist
from torch import Tensor, nn

HIDDEN, MLP_WIDTH, EXPERT_WIDTH, EXPERTS, TOP_K = 512, 1408, 256, 8, 2
GROUP, TOKENS, MAX_ERROR = 128, 4, 1e-2


def random_int4(inputs: int, outputs: int) -> mircuda.Matrix:
    """A real model gets this from mircuda.Checkpoint(folder).matrix(path)."""
    return mircuda.Matrix(
        "compressed-tensors",
        bits=4,
        group_size=GROUP,
        inputs=inputs,
        outputs=outputs,
        codes=torch.randint(-(2**31), 2**31, (outputs, inputs // 8), dtype=torch.int32),
        scales=(torch.randn(outputs, inputs // GROUP) / 100).bfloat16(),
    )


def random_expert(width: int) -> mircuda.Expert:
    gate, up = random_int4(HIDDEN, width), random_int4(HIDDEN, width)
    return mircuda.Expert(gate, up, random_int4(width, HIDDEN))


def share(size: int, rank: int, ranks: int) -> range:
    return range(size * rank // ranks, size * (rank + 1) // ranks)


def mlp_shard(mlp: mircuda.Expert, rank: int, ranks: int) -> nn.Module:
    """Some rows of gate and up, and the same columns of down. They may cut a group."""
    assert mlp.gate
    part = share(MLP_WIDTH, rank, ranks)
    gate, up = mlp.gate.rows(part), mlp.up.rows(part)
    return nn.Sequential(
        mircuda.Linear(gate, up, activation="silu", max_tokens=TOKENS),
        mircuda.Linear(mlp.down, columns=part, max_tokens=TOKENS),
    )


def moe_shard(block: mircuda.Block, rank: int, ranks: int) -> nn.Module:
    """Every rank routes every token, and skips the experts that it does not hold."""
    return mircuda.MoE(block, experts=share(EXPERTS, rank, ranks), max_tokens=TOKENS)


def summed(shard: nn.Module, tokens: Tensor) -> Tensor:
    output: Tensor = shard(tokens).float()
    dist.all_reduce(output)
    return output


def main() -> int:
    gpus = max(torch.cuda.device_count(), 1)
    torch.cuda.set_device(int(os.environ["LOCAL_RANK"]) % gpus)
    # NCCL refuses ranks that share a GPU.
    dist.init_process_group("nccl" if int(os.environ["LOCAL_WORLD_SIZE"]) <= gpus else "gloo")
    rank, ranks = dist.get_rank(), dist.get_world_size()

    torch.manual_seed(0)  # the same weights and tokens on every rank
    mlp = random_expert(MLP_WIDTH)
    experts = [random_expert(EXPERT_WIDTH) for _ in range(EXPERTS)]
    router = random_int4(HIDDEN, EXPERTS)
    block = mircuda.Block(router=router, experts=experts, top_k=TOP_K, renormalize=True)
    layers = {
        "tensor-parallel MLP": (mlp_shard(mlp, rank, ranks), mlp_shard(mlp, 0, 1)),
        "expert-parallel MoE": (moe_shard(block, rank, ranks), moe_shard(block, 0, 1)),
    }
    errors = []
    for name, (shard, whole) in layers.items():
        tokens = torch.randn(TOKENS, HIDDEN).to(next(shard.buffers()).device, torch.bfloat16)
        expected = whole(tokens).float()
        errors.append(float(torch.dist(summed(shard, tokens), expected) / expected.norm()))
        if rank == 0:
            print(f"{name} on {ranks} ranks ({dist.get_backend()}): error {errors[-1]:.1e}")
    dist.destroy_process_group()
    return 0 if all(error <= MAX_ERROR for error in errors) else 1


if __name__ == "__main__":
    sys.exit(main())
