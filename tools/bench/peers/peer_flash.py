"""FlashAttention 3 with a rotation and an append, from vLLM's compiled libraries."""

import math
import sys
from collections.abc import Sequence
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import torch
from layers import DTYPE, Weights
from measure import COLD_BYTES, GPU, call_us
from results import Results, Timing, with_context
from torch import Tensor

LIBRARIES = ("_C_stable_libtorch.abi3.so", "vllm_flash_attn/_vllm_fa3_C.abi3.so")
PAGE = 16
SPLITS = (0, 1, 2, 4, 8, 16, 32, 64, 128)  # 0 leaves it to the peer, and the others are limits
MAX_ERROR = 2e-2


class Heads(NamedTuple):
    query: int
    kv: int
    size: int

    def __str__(self) -> str:
        return "x".join(map(str, self))


def load_libraries() -> None:
    """Importing vLLM would take seconds, and all that it depends on."""
    package = find_spec("vllm")
    if not package or not package.submodule_search_locations:
        raise ModuleNotFoundError("vllm is not installed")
    for library in LIBRARIES:
        torch.ops.load_library(str(Path(package.submodule_search_locations[0], library)))


class Batch:
    """Sequences of one length, with copies of their cache in vLLM's layout."""

    def __init__(self, heads: Heads, sequences: int, context: int) -> None:
        self.heads, self.sequences, self.context = heads, sequences, context
        pages = sequences * math.ceil(context / PAGE)
        shape = (pages, PAGE, heads.kv, 2 * heads.size)
        count = max(math.ceil(COLD_BYTES / (math.prod(shape) * DTYPE.itemsize)), 2)
        self.copies: list[Weights] = [
            dict(zip(("keys", "values"), cache.chunk(2, dim=-1), strict=True))
            for cache in torch.randn(count, *shape, dtype=DTYPE, device=GPU)
        ]
        table = torch.randperm(pages, device=GPU).view(sequences, -1)
        self.table, self.slots = table.int(), table[:, -1] * PAGE + (context - 1) % PAGE
        self.positions = torch.full((sequences,), context - 1, device=GPU)
        self.lengths = (self.positions + 1).int()
        self.starts = torch.arange(sequences + 1, dtype=torch.int32, device=GPU)
        turns = torch.rand(context, heads.size // 2, device=GPU) * math.tau
        self.angles = torch.cat([turns.cos(), turns.sin()], dim=1).to(DTYPE)
        self.one = torch.ones((), device=GPU)
        self.qkv = torch.randn(
            sequences, heads.query + 2 * heads.kv, heads.size, dtype=DTYPE, device=GPU
        )
        self.output = self.qkv.new_empty(sequences, heads.query, heads.size)

    def split(self, qkv: Tensor) -> Sequence[Tensor]:
        parts: Sequence[Tensor] = qkv.split([self.heads.query, self.heads.kv, self.heads.kv], dim=1)
        return parts

    def expected(self, sequence: int) -> Tensor:
        """In f32, on the first copy."""
        cosines, sines = self.angles[-1].float().chunk(2)
        first, second = self.qkv[[sequence]].float().chunk(2, dim=-1)
        turned = [first * cosines - second * sines, second * cosines + first * sines]
        query, key, _ = self.split(torch.cat(turned, dim=-1))
        value = self.split(self.qkv[[sequence]])[2].float()
        pages = self.table[sequence].long()
        keys, values = (
            torch.cat([self.copies[0][name][pages].flatten(0, 1)[: self.context - 1].float(), new])
            for name, new in (("keys", key), ("values", value))
        )
        query = query.view(self.heads.kv, -1, self.heads.size)
        scores = torch.einsum("hgd,phd->hgp", query, keys) / math.sqrt(self.heads.size)
        return torch.einsum("hgp,phd->hgd", scores.softmax(-1), values).flatten(0, 1)

    def setting(self, splits: int) -> dict[str, Any]:
        """The arguments that the scheduler and the kernel share, and what the first gives."""
        shared = {
            **dict.fromkeys(("cu_seqlens_k", "cu_seqlens_k_new", "seqused_q", "leftpad_k")),
            "cu_seqlens_q": self.starts,
            "seqused_k": self.lengths,
            "max_seqlen_q": 1,
            "max_seqlen_k": self.context,
            "is_causal": True,
            "window_size_left": -1,
            "window_size_right": -1,
            "num_splits": splits,
            "pack_gqa": None,
            "sm_margin": 0,
        }
        metadata = torch.ops._vllm_fa3_C.get_scheduler_metadata(
            batch_size=self.sequences,
            num_heads=self.heads.query,
            num_heads_k=self.heads.kv,
            headdim=self.heads.size,
            headdim_v=self.heads.size,
            qkv_dtype=DTYPE,
            page_size=PAGE,
            max_seqlen_k_new=0,
            has_softcap=False,
            **shared,
        )
        return {**shared, "scheduler_metadata": metadata}

    def attend(self, setting: dict[str, Any], qkv: Tensor, cache: Weights) -> Tensor:
        unused = "k_new v_new q_v kv_batch_idx rotary_cos rotary_sin seqlens_rotary"
        unused += " q_descale k_descale v_descale s_aux cp_tot_seqused_k"
        torch.ops._vllm_fa3_C.fwd(
            self.split(qkv)[0],
            cache["keys"],
            cache["values"],
            out=self.output,
            page_table=self.table,
            softmax_scale=self.heads.size**-0.5,
            softcap=0.0,
            is_rotary_interleaved=True,
            cp_world_size=1,
            cp_rank=0,
            **dict.fromkeys(unused.split()),
            **setting,
        )
        return self.output

    def step(self, setting: dict[str, Any], qkv: Tensor, cache: Weights) -> Tensor:
        """Rotates q and k in place."""
        query, key, value = self.split(qkv)
        torch.ops._C.rotary_embedding(
            self.positions, query.flatten(1), key.flatten(1), self.heads.size, self.angles, True
        )
        torch.ops._C_cache_ops.reshape_and_cache_flash(
            key, value, cache["keys"], cache["values"], self.slots, "auto", self.one, self.one
        )
        return self.attend(setting, qkv, cache)


def time_batch(batch: Batch) -> Timing:
    """At the fastest setting, each of which is checked on the first and the last sequence."""
    expected = torch.stack([batch.expected(0), batch.expected(-1)])
    timed = []
    # More splits would be shorter than a tile, or several times as many as fill the GPU.
    most = min(batch.context // 64, max(1024 // (batch.sequences * batch.heads.kv), 2))
    for splits in (count for count in SPLITS if count <= most):
        setting, qkv = batch.setting(splits), batch.qkv.clone()
        batch.output.fill_(math.nan)
        output = batch.step(setting, qkv, batch.copies[0])[[0, -1]].float()
        error = ((output - expected).norm() / expected.norm()).item()
        if not error <= MAX_ERROR:
            raise ValueError(
                f"num_splits {splits}: expected an error within {MAX_ERROR}, got {error}"
            )
        timed.append((call_us(partial(batch.step, setting), qkv, batch.copies), splits, error))
    us, splits, error = min(timed)
    alone_us = call_us(partial(batch.attend, batch.setting(splits)), batch.qkv, batch.copies)
    shape = with_context(str(batch.heads), batch.context)
    print(
        f"fa3 at {shape}, tokens {batch.sequences}: {us:.2f} us, alone {alone_us:.2f} us,",
        f"num_splits {splits}, error {error:.1e}",
        file=sys.stderr,
    )
    version = "vLLM's build, with its rotation and append"
    return Timing("attention", shape, batch.sequences, "fa3", us, version, error)


def time_flash_attention(heads: Heads, cases: Sequence[tuple[int, int]]) -> Results:
    load_libraries()
    torch.manual_seed(0)
    results = Results()
    for sequences, context in cases:
        with results.attempt(f"fa3 at {sequences} sequences of {context} positions"):
            results.timings.append(time_batch(Batch(heads, sequences, context)))
    return results
