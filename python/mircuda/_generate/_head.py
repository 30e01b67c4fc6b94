"""From the last hidden state to logits in f32, or to the best of them by the exact head."""

import threading
from contextlib import suppress
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from .. import _gpu
from .._head import MAX_TOP_K, Head
from .._library import Error
from .._linear import Linear
from .._matrix import Matrix
from .._transformers._sdpa import product_in_f32
from . import _cuda
from ._refusal import require

# Each token reads its own candidates' rows, so a larger batch is as quick with the plain product.
EXACT_TOKENS = 8
_GROUP, _ROWS_AT_ONCE = 128, 4096


def quantize_to_6_bits(weight: Tensor) -> Matrix:
    """About as close to the weights as FP8, in three quarters of the bytes."""
    outputs, inputs = weight.shape
    codes = weight.new_empty((outputs, inputs // 4, 3), dtype=torch.uint8)
    scales, offsets = weight.new_empty(2, outputs, inputs // _GROUP)
    for first in range(0, outputs, _ROWS_AT_ONCE):
        rows = slice(first, first + _ROWS_AT_ONCE)
        groups = weight[rows].unflatten(1, (-1, _GROUP)).float()
        low, high = groups.aminmax(dim=2)
        scales[rows], offsets[rows] = (high - low) / 63, low
        groups.sub_(low[..., None]).div_(scales[rows, :, None]).nan_to_num_().round_().clamp_(0, 63)
        a, b, c, d = groups.to(torch.uint8).view(len(groups), -1, 4).unbind(2)
        torch.stack((a | b << 6, b >> 2 | c << 4, c >> 4 | d << 2), 2, out=codes[rows])
    return Matrix(
        "mlx",
        bits=6,
        group_size=_GROUP,
        inputs=inputs,
        outputs=outputs,
        codes=codes.flatten(1).view(torch.int32),
        scales=scales,
        offsets=offsets,
    )


def top(scores: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """The places and the values of the best in each row."""
    values, places = scores.max(1, keepdim=True) if count == 1 else scores.topk(count)
    return places, values


class ExactHead:
    """For up to EXACT_TOKENS tokens, and any top k up to MAX_TOP_K."""

    def __init__(self, weight: Tensor) -> None:
        self._weight = weight.detach()
        self._by_top_k = {1: Head(weight, self._first_pass(), max_tokens=EXACT_TOKENS)}
        _gpu.open_gpu(weight.device).release_staging()

    def _first_pass(self) -> Matrix | None:
        return None if self._weight.shape[1] % _GROUP else quantize_to_6_bits(self._weight)

    def refresh(self) -> None:
        """After the weights have been written to."""
        self._by_top_k[1].repack(self._first_pass())
        _gpu.open_gpu(self._weight.device).release_staging()

    def best(self, hidden: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The ids and the logits, best first."""
        if count not in self._by_top_k:
            self._by_top_k[count] = self._by_top_k[1].with_top_k(count)
        ids, logits = self._by_top_k[count].forward(hidden)
        return ids.long(), logits


class OutputHead:
    def __init__(self, layer: nn.Module) -> None:
        known = type(layer) is nn.Linear or isinstance(layer, Linear)
        require(known, f"the head is a {type(layer).__name__}")
        self._layer = layer
        self.vocabulary: int = layer.weight.shape[0]
        self._lock = threading.Lock()
        self._precise: dict[int, Linear] = {}
        self._exact: ExactHead | None = None
        self._checksums: Tensor | None = None

    def prepare(self, tokens: int) -> None:
        if isinstance(self._layer, Linear) and tokens not in self._precise:
            precise = self._layer.fused(output_dtype=torch.float32, max_tokens=tokens)
            self._precise = dict(sorted({**self._precise, tokens: precise}.items()))

    def logits(self, hidden: Tensor) -> Tensor:
        layer = self._layer
        if isinstance(layer, Linear):
            precise = next(x for most, x in self._precise.items() if most >= len(hidden))
            return precise.forward(hidden)
        logits = product_in_f32(hidden, layer.weight.T)
        return logits if layer.bias is None else logits + layer.bias

    def prepare_exact(self, tokens: int) -> None:
        """Before each call that may use best(), as the weights may have been written to."""
        layer = self._layer
        if isinstance(layer, Linear) or tokens > EXACT_TOKENS or layer.bias is not None:
            return
        weight = layer.weight.detach()
        if not weight.is_contiguous():
            return
        checksums = weight.view(torch.int64).sum(1)
        with self._lock:
            if self._checksums is None or not torch.equal(checksums, self._checksums):
                self._exact, self._checksums = None, None
                # Making it takes twice what it keeps, and the caches must still find room.
                is_described = _gpu.open_gpu(weight.device).is_described
                if is_described or _cuda.free_bytes(weight.device) > 2 * weight.nbytes:
                    with suppress(torch.OutOfMemoryError, Error):
                        self._exact = ExactHead(weight)
                    self._checksums = checksums

    def best(self, hidden: Tensor, count: int) -> tuple[Tensor, Tensor]:
        """The ids and the logits, best first."""
        exact = self._exact
        if not exact or count > MAX_TOP_K or len(hidden) > EXACT_TOKENS:
            return top(self.logits(hidden), count)
        return exact.best(hidden, count)


class Hidden(NamedTuple):
    """A step's result, whose logits are yet to be computed."""

    head: OutputHead
    state: Tensor


Output: TypeAlias = "Hidden | Tensor"  # the latter are the logits that the model itself gave
