"""All between a block's projections: mircuda's attention in a decode batch, and else vLLM's."""

from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from vllm import _custom_ops
from vllm.compilation.breakable_cudagraph import eager_break_during_capture
from vllm.model_executor.layers.attention.attention import get_attention_context
from vllm.utils.torch_utils import direct_register_custom_op

from .._attention import MAX_POSITIONS, MAX_SEQUENCES, Attention
from .._generate import _cuda
from .._generate._glue import Norm
from ._log import leave_to_vllm
from ._options import is_drafter, is_on

_MAX_CACHE_BYTES = 1 << 36
_MAX_NEW_TOKENS = 16
_OP = "mircuda_attention"


def _obstacle(stock: Any, config: Any, angles: Tensor) -> str | None:
    backend, parallel = stock.attn_backend.get_name(), config.parallel_config
    contexts = parallel.decode_context_parallel_size * parallel.prefill_context_parallel_size
    obstacles = {
        "additional_config turns mircuda's off": not is_on(config, "attention"),
        f"its backend is {backend}": backend != "FLASH_ATTN",
        f"its cache is {stock.kv_cache_dtype}": stock.kv_cache_torch_dtype != angles.dtype,
        f"its heads have {stock.head_size} columns": stock.head_size not in range(64, 257, 8),
        f"it rotates {angles.shape[1]} columns": angles.shape[1] % 16,
        "it is not causal": stock.attn_type != "decoder",
        "the context is too long": config.model_config.max_model_len > MAX_POSITIONS // 2,
        "it drafts tokens": is_drafter(),
        "its cache is transferred": config.kv_transfer_config,
        "the context is split among ranks": contexts > 1,
        "batches are split": parallel.use_ubatching,
    }
    return next((reason for reason, applies in obstacles.items() if applies), None)


class Heads:
    """It takes the place of the norms of q and k, their rotation, and vLLM's layer `stock`.

    Args:
        graphs: Shared by a model's layers. By their count of tokens, whether the captured graphs
            do without vLLM's attention.
    """

    def __init__(
        self,
        stock: Any,
        config: Any,
        angles: Tensor,
        pairs: bool,
        norms: Sequence[Norm],
        graphs: dict[int, bool],
        follows_projection: bool,
    ) -> None:
        self.name: str = stock.layer_name
        self.width: int = stock.num_heads * stock.head_size
        self._angles, self._pairs, self._norms, self.graphs = angles, pairs, norms, graphs
        self._sinks: Tensor | None = getattr(stock.impl, "sinks", None)
        self._sizes = (self.width, *[stock.num_kv_heads * stock.head_size] * 2)
        self._attentions: dict[int, Attention] = {}  # by the most new tokens, in rising order
        if reason := _obstacle(stock, config, angles):
            leave_to_vllm(self.name, reason)
        else:
            make = partial(
                Attention,
                heads=stock.num_heads,
                kv_heads=stock.num_kv_heads,
                head_size=stock.head_size,
                dtype=angles.dtype,
                device=angles.device,
                scale=stock.impl.scale,
                norm_epsilon=norms[0].epsilon if norms else None,
                norm_adds_one=bool(norms and norms[0].adds_one),
                rotary_size=angles.shape[1],
                rotary_pairs=pairs,
                angles_dtype=angles.dtype,
                window=stock.sliding_window,
                soft_cap=stock.impl.logits_soft_cap,
                sinks_dtype=None if self._sinks is None else self._sinks.dtype,
                follows_projection=follows_projection,
            )
            verified = min(1 + config.num_spec_tokens_for_verification, _MAX_NEW_TOKENS)
            self._attentions = {x: make(max_new_tokens=x) for x in (1, verified)}
        stock.mircuda_heads = self
        # A piecewise graph must leave it out, as it does vLLM's, since it looks at the batch.
        splits = config.compilation_config.splitting_ops or []
        if "vllm::unified_attention_with_output" in splits and f"vllm::{_OP}" not in splits:
            splits.append(f"vllm::{_OP}")

    def __call__(self, qkv: Tensor, positions: Tensor) -> Tensor:
        output = qkv.new_empty(qkv.shape[0], self.width)
        torch.ops.vllm.mircuda_attention(qkv, positions, output, self.name)
        return output

    def decode(
        self, qkv: Tensor, positions: Tensor, out: Tensor, batch: Any, cache: Tensor
    ) -> bool:
        """Whether it could. vLLM replays a graph only for queries no longer than those captured."""
        if not batch or batch.causal is not True:
            return False
        attention = next((x for n, x in self._attentions.items() if n >= batch.max_query_len), None)
        if not attention:
            return False
        tables = batch.seq_lens, batch.block_table, batch.query_start_loc, positions
        span = max(size * stride for size, stride in zip(cache.shape, cache.stride(), strict=True))
        if span * cache.itemsize >= _MAX_CACHE_BYTES:
            leave_to_vllm(self.name, "its cache spans 64 GiB or more")
            return False
        # A copy's kernel would come after the projection, and break follows_projection.
        if len(batch.seq_lens) > MAX_SEQUENCES or not all(x.is_contiguous() for x in tables):
            return False
        weights = [norm.weight for norm in self._norms] or [None, None]
        query, key, value = qkv.split(self._sizes, 1)
        keys, values = cache.transpose(1, 2).chunk(2, -1)
        attention.forward(
            *(query, key, value, keys, values),
            batch.seq_lens,
            page_table=batch.block_table,
            token_starts=batch.query_start_loc,
            angles=self._angles,
            angle_ids=positions,
            query_norm_weight=weights[0],
            key_norm_weight=weights[1],
            sinks=self._sinks,
            out=out,
        )
        return True

    def run_stock(self, stock: nn.Module, qkv: Tensor, positions: Tensor) -> Tensor:
        """vLLM's modules for norms and rotation are only quick in compiled code."""
        parts, size = list(qkv.split(self._sizes, 1)), stock.head_size
        for index, norm in enumerate(self._norms):
            heads = parts[index].unflatten(1, (-1, size))
            if norm.adds_one:
                normed = norm(heads)
            else:  # vLLM's reads them where they are
                normed = heads.new_empty(heads.shape)
                _custom_ops.rms_norm(normed, heads, norm.weight, norm.epsilon)
            parts[index] = normed.flatten(1)
        _custom_ops.rotary_embedding(positions, *parts[:2], size, self._angles, not self._pairs)
        output: Tensor = stock.forward(*parts)
        return output


def _attend(qkv: Tensor, positions: Tensor, output: Tensor, name: str) -> None:
    batch, stock, cache, _ = get_attention_context(name)
    heads = stock.mircuda_heads
    if not (is_ours := heads.decode(qkv, positions, output, batch, cache)):
        output.copy_(heads.run_stock(stock, qkv, positions))
    if _cuda.is_capturing():
        heads.graphs[len(qkv)] = is_ours and heads.graphs.get(len(qkv), True)


direct_register_custom_op(
    _OP, eager_break_during_capture(_attend), ["qkv", "output"], fake_impl=lambda *_: None
)
