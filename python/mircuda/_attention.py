"""Attention for decoding, on the caller's cache."""

from ctypes import byref
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from torch.autograd.graph import increment_version

from . import _gpu, _ops, _structs
from ._library import DTYPES, ArgumentError, Handle, decode, encode, function, positive

MAX_SEQUENCES = 256
MAX_POSITIONS = 1 << 20
_ALIGNMENT = 16


class _Launcher:
    """Checks the tensors against each other, which the library cannot, and makes its call."""

    def __init__(self, gpu: _gpu.Gpu, params: _structs.AttentionParams) -> None:
        self.gpu, self.params = gpu, params
        self.prepared = Handle("attention", gpu.handle, byref(params))
        self.scratch_bytes: int = function("attention_scratch_bytes")(self.prepared)
        self.allocate_scratch = partial(gpu.allocator(torch.uint8), self.scratch_bytes)
        self.dtype, self.angles_dtype = (
            decode(x, DTYPES) for x in (params.dtype, params.angles_dtype)
        )
        self.sinks_dtype = decode(params.sinks_dtype, DTYPES)

    def check(self, name: str, x: Tensor, dtype: torch.dtype | None, *shape: int) -> None:
        """A size of -1 stands for any, and a type of None for a tensor that has no place."""
        if dtype is None:
            raise ArgumentError(f"{name}: expected None, as attention was prepared without it")
        if x.device != self.gpu.device:
            raise ArgumentError(f"{name}: expected the device {self.gpu.device}, got {x.device}")
        if x.dtype != dtype:
            raise ArgumentError(f"{name}: expected the dtype {dtype}, got {x.dtype}")
        got = x.shape
        if got != shape and (
            len(got) != len(shape) or any(-1 != a != b for a, b in zip(shape, got, strict=True))
        ):
            raise ArgumentError(f"{name}: expected the shape {list(shape)}, got {list(got)}")

    def rows(self, name: str, x: Tensor, tokens: int, heads: int) -> Tensor:
        """As [tokens, heads * head_size], copied only if the kernels could not read it."""
        size = self.params.head_size
        self.check(name, x, self.dtype, tokens, *((heads, size) if x.ndim > 2 else (heads * size,)))
        x = x.flatten(1) if x.ndim > 2 else x
        stride, step = x.stride()
        if step == 1 and stride >= heads * size and not (x.data_ptr() | 2 * stride) % _ALIGNMENT:
            return x
        return x.clone(memory_format=torch.contiguous_format)

    def cache_fields(self, keys: Tensor, values: Tensor) -> dict[str, int]:
        self.check(
            "key_cache", keys, self.dtype, -1, -1, self.params.kv_heads, self.params.head_size
        )
        self.check("value_cache", values, self.dtype, *keys.shape)
        strides = keys.stride()
        if strides[3] != 1 or strides != values.stride():
            raise ArgumentError(
                f"key_cache, value_cache: expected equal strides that end in 1, got {strides} and "
                f"{values.stride()}"
            )
        return {
            "key_cache": keys.data_ptr(),
            "value_cache": values.data_ptr(),
            "pages": keys.shape[0],
            "page_size": keys.shape[1],
            "page_stride": strides[0],
            "position_stride": strides[1],
            "head_stride": strides[2],
        }

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        lengths: Tensor,
        page_table: Tensor | None = None,
        token_starts: Tensor | None = None,
        angles: Tensor | None = None,
        angle_ids: Tensor | None = None,
        query_norm_weight: Tensor | None = None,
        key_norm_weight: Tensor | None = None,
        sinks: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        params, sequences = self.params, lengths.numel()
        tokens = query.shape[0] if query.ndim else -1
        held = {
            "query": self.rows("query", query, tokens, params.heads),
            "key": self.rows("key", key, tokens, params.kv_heads),
            "value": self.rows("value", value, tokens, params.kv_heads),
        }
        fields = {f"{name}_stride": x.stride(0) for name, x in held.items()}
        fields |= self.cache_fields(key_cache, value_cache)
        id_dtype = torch.int32 if getattr(angle_ids, "dtype", 0) == torch.int32 else torch.int64
        for name, x, dtype, *shape in (
            ("lengths", lengths, torch.int32, sequences),
            ("page_table", page_table, torch.int32, sequences, -1),
            ("token_starts", token_starts, torch.int32, sequences + 1),
            ("angles", angles, self.angles_dtype, -1, params.rotary_size),
            ("angle_ids", angle_ids, id_dtype, tokens),
            ("query_norm_weight", query_norm_weight, self.dtype, params.head_size),
            ("key_norm_weight", key_norm_weight, self.dtype, params.head_size),
            ("sinks", sinks, self.sinks_dtype, params.heads),
        ):
            if x is not None:
                self.check(name, x, dtype, *shape)
                held[name] = x.contiguous()
        if out is None:
            out = query.new_empty(query.shape)
        else:
            _ops.check_out(out, query)
        held |= {"output": out, "scratch": self.allocate_scratch()}
        call = _structs.AttentionCall(
            sequences=sequences,
            tokens=tokens,
            table_pages=0 if page_table is None else page_table.shape[1],
            angle_rows=0 if angles is None else angles.shape[0],
            angle_id_dtype=DTYPES[id_dtype],
            scratch_bytes=self.scratch_bytes,
            stream=self.gpu.current_stream(),
            **fields,
            **{name: x.data_ptr() for name, x in held.items()},
        )
        self.launch(call)
        return out

    def launch(self, call: _structs.AttentionCall) -> None:
        function("attention_run")(self.prepared, byref(call))


class Attention(nn.Module):
    """The norm and rotation of q and k, the append to the cache, and causal attention.

    It has no weights. The options mean what they do in mircuda/attention.h, with None for none.

    Args:
        max_new_tokens: Of one sequence in one call, up to 16.
        norm_epsilon: Turns on the RMS norm of each head of q and k.
        follows_projection: A promise that the kernel just before a call writes nothing that the
            call reads but query, key and value. The cache is then fetched while it runs.
    """

    def __init__(
        self,
        *,
        heads: int,
        head_size: int,
        kv_heads: int | None = None,
        dtype: torch.dtype = torch.bfloat16,
        device: _gpu.Device = "cuda",
        max_new_tokens: int = 1,
        scale: float | None = None,
        norm_epsilon: float | None = None,
        norm_adds_one: bool = False,
        rotary_size: int | None = None,
        rotary_pairs: bool = False,
        angles_dtype: torch.dtype = torch.float32,
        window: int | None = None,
        soft_cap: float | None = None,
        sinks_dtype: torch.dtype | None = None,
        follows_projection: bool = False,
    ) -> None:
        super().__init__()
        if scale == 0:  # which the library would take for its default
            raise ArgumentError("scale: expected a number other than 0")
        gpu = _gpu.open_gpu(device)
        params = _structs.AttentionParams(
            dtype=encode("dtype", dtype, DTYPES),
            heads=positive("heads", heads),
            kv_heads=positive("kv_heads", heads if kv_heads is None else kv_heads),
            head_size=positive("head_size", head_size),
            max_new_tokens=positive("max_new_tokens", max_new_tokens),
            scale=scale or 0,
            qk_norm=norm_epsilon is not None,
            norm_adds_one=norm_adds_one,
            norm_epsilon=norm_epsilon or 0,
            rotary_size=positive("rotary_size", rotary_size) if rotary_size else 0,
            rotary_pairs=rotary_pairs,
            angles_dtype=encode("angles_dtype", angles_dtype, DTYPES),
            window=0 if window is None else positive("window", window),
            soft_cap=soft_cap or 0,
            sinks_dtype=encode("sinks_dtype", sinks_dtype, DTYPES) if sinks_dtype else 0,
            follows_projection=follows_projection,
        )
        self.description = _ops.describe("attention", gpu, params)
        _ops.share(self.description, lambda: _ops.Operation(_Launcher(gpu, params)))
        self.heads, self.kv_heads, self.head_size = heads, params.kv_heads, head_size

    def forward(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        key_cache: Tensor,
        value_cache: Tensor,
        lengths: Tensor,
        *,
        page_table: Tensor | None = None,
        token_starts: Tensor | None = None,
        angles: Tensor | None = None,
        angle_ids: Tensor | None = None,
        query_norm_weight: Tensor | None = None,
        key_norm_weight: Tensor | None = None,
        sinks: Tensor | None = None,
        out: Tensor | None = None,
    ) -> Tensor:
        """Appends to the caches, and gives a tensor like `query`.

        Args:
            query, key, value: [tokens, heads, head_size], or with those last two as one. They may
                be column ranges of one tensor.
            key_cache, value_cache: [pages, page_size, kv_heads, head_size], in any order in memory.
            lengths: int32 [sequences], the new tokens included.
            page_table: int32 [sequences, pages of each]. Without it, sequence s has page s.
            token_starts: int32 [sequences + 1]. Without it, all have equally many tokens.
            angles: [positions, rotary_size]: cosines, then sines.
            angle_ids: [tokens]: rows of `angles`, where those are not the positions.
        """
        tensors: list[Any] = [query, key, value, key_cache, value_cache, lengths, page_table]
        tensors += (token_starts, angles, angle_ids, query_norm_weight, key_norm_weight, sinks)
        if _ops.needs_op([*tensors, out]):
            return _ops.copy_out(out, _ops.attention(self.description, *tensors))
        increment_version([key_cache, value_cache, *(() if out is None else (out,))])
        output: Tensor = _ops.find(self.description).run(*tensors, out)
        return output

    def extra_repr(self) -> str:
        return f"heads={self.heads}, kv_heads={self.kv_heads}, head_size={self.head_size}"
