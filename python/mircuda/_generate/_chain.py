"""A step as one chain of mircuda's calls, with its own attention."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from .._attention import MAX_POSITIONS, MAX_SEQUENCES
from .._transformers._sdpa import attend
from ._cuda import Recorder
from ._decoder import Decoder, run_blocks
from ._head import Hidden, Output
from ._kv_cache import KvCache
from ._refusal import require
from ._request import Request
from ._stepper import Stepper, extend, release

# Attention over more positions than this keeps the memory busy, and a prefetch only delays it.
_PREFETCH_POSITIONS = 4096


def check_request(decoder: Decoder, request: Request) -> None:
    require(request.batch <= MAX_SEQUENCES, f"there are more than {MAX_SEQUENCES} sequences")
    require(request.length <= MAX_POSITIONS // 2, "the prompt is too long")
    require(request.padding is not None, "the mask or the positions are not those of left padding")
    require(len(request.windows) in (0, len(decoder.heads)), "the cache has other layers")
    for window, heads in zip(request.windows, decoder.heads, strict=False):
        require(window in (None, heads.window), "the cache has another window than the model")


class ChainStepper(Stepper):
    def __init__(self, model: Any, request: Request, recorder: Recorder, decoder: Decoder) -> None:
        super().__init__(request, recorder)
        self._decoder = decoder
        self._angles = decoder.angles(self.capacity)
        windows = request.windows or [None] * len(decoder.heads)
        self._cache = KvCache(decoder, windows, self.batch, self.capacity)
        self._lengths = torch.zeros_like(self.tokens, dtype=torch.int32)
        self._hidden = decoder.norm.weight.new_empty(self.batch, len(decoder.norm.weight))
        self.run(model)  # whatever a first call sets up must not be captured
        self.record(model)

    @property
    def nbytes(self) -> int:
        return sum(x.nbytes for x in (*self._cache.layers, *self._angles.values()))

    def start(self, model: Any, request: Request) -> Output:
        assert request.padding is not None
        decoder, padding = self._decoder, request.padding.to(self.device)
        for rope, angles in decoder.angles(self.capacity).items():  # the model's may have changed
            self._angles[rope].copy_(angles)
        self.length = request.length
        self._lengths.copy_(self.length - padding)
        self._cache.restart(padding)
        needs_mask = any(
            x.sinks is not None or (x.window or self.length) < self.length for x in decoder.heads
        )
        if request.is_bare_prompt and decoder.embeds_all and not needs_mask:
            return self._prefill(request.input_ids)
        logits = request.prefill(model)
        for index, layer in enumerate(request.cache.layers):
            keys, values = layer.keys.transpose(1, 2), layer.values.transpose(1, 2)
            self._cache.write(index, self.length, keys, values)
        if not request.returns_cache:
            release(request.cache)
        return logits

    def _prefill(self, input_ids: Tensor) -> Output:
        """With few launches, but unfused: fusing would double the kernels to compile."""
        decoder = self._decoder

        def attend_to_prompt(index: int, qkv: Tensor) -> Tensor:
            heads, caches = decoder.heads[index], self._cache.layers[index]
            decoder.glue.take_prompt(qkv, caches, self._angles[heads.rope], heads.norms)
            query, key, value = (x.transpose(1, 2) for x in heads.split(qkv))
            output = attend(query, key, value, is_causal=True, scale=heads.scale, enable_gqa=True)
            return output.transpose(1, 2).flatten(2)

        hidden = run_blocks(decoder.blocks, decoder.embed(input_ids), attend_to_prompt)
        decoder.norm(hidden[:, -1], out=self._hidden)
        return self.output()

    def _attend(self, index: int, qkv: Tensor) -> Tensor:
        heads, caches = self._decoder.heads[index], self._cache.layers[index]
        weights = [norm.weight for norm in heads.norms] if heads.norms else [None, None]
        output: Tensor = heads.attention(
            *heads.split(qkv),
            *caches.unbind(),
            self._lengths,
            page_table=self._cache.tables.get(caches.shape[2]),
            angles=self._angles[heads.rope],
            query_norm_weight=weights[0],
            key_norm_weight=weights[1],
            sinks=heads.sinks,
        )
        return output.flatten(1)

    def run(self, model: Any) -> None:
        decoder = self._decoder
        blocks = decoder.fused_blocks(self.batch, self.batch * self.capacity <= _PREFETCH_POSITIONS)
        self._lengths.add_(1)
        decoder.norm(run_blocks(blocks, decoder.embed(self.tokens), self._attend), out=self._hidden)

    def output(self) -> Output:
        return Hidden(self._decoder.head, self._hidden)

    def grow(self) -> None:
        self._cache.grow(self.capacity)
        self._angles = self._decoder.angles(self.capacity)

    def export(self, cache: Any, length: int) -> None:
        for index in range(len(self._cache.layers)):
            extend(cache, index, length, partial(self._cache.read, index, end=length))
