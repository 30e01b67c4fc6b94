"""Learns which part of which matrix a layer takes, by watching the engine load stand-ins.

A quantized matrix is offered as an unquantized weight on the meta device, and the layers that will
be packed have such weights too. The engine's own code then renames, joins and shards them for any
model, and knows no format.
"""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_map_only

from .. import _gpu
from .._library import UnsupportedError
from .._linear import Embedding
from .._matrix import Matrix

aten = torch.ops.aten
_READS_NOTHING = (aten.empty.memory_format, aten.zero_.default, aten.fill_.Scalar)


class Region(NamedTuple):
    rows: range
    columns: range


def _region(view: Tensor, width: int, start: int | None = None) -> Region | None:
    """Where a view lies in rows of that width, if it is a rectangle."""
    row, column = divmod(view.storage_offset() if start is None else start, width)
    if view.ndim != 2 or view.stride() != (width, 1) or column + view.shape[1] > width:
        return None
    return Region(range(row, row + view.shape[0]), range(column, column + view.shape[1]))


class Piece(NamedTuple):
    """A region of a matrix, and the rows of a layer's weight that it fills."""

    matrix: Matrix
    rows: range
    columns: range
    into: range


def _memory(x: Tensor) -> int:
    return int(x.untyped_storage()._cdata)


def _plain(view: Tensor, whole: Tensor | None) -> tuple[Matrix, Region]:
    """A shard must know where it lies, as only the first adds the residual."""
    if whole is not None and whole.ndim >= 2 and whole.is_contiguous():
        matrices = whole.view(-1, *whole.shape[-2:])
        index, start = divmod(view.storage_offset() - whole.storage_offset(), matrices[0].numel())
        region = _region(view, whole.shape[-1], start)
        if region and region.rows.stop <= whole.shape[-2]:
            return Matrix.plain(matrices[index]), region
    return Matrix.plain(view), Region(*map(range, view.shape))


class _Copy(NamedTuple):
    target: Tensor
    source: Tensor
    whole: Tensor | None  # the checkpoint's tensor, if `source` is a view of one


class Recorder(TorchDispatchMode):
    """Notes the copies into `placeholders`. Any other use of a stand-in gets its real values.

    Args:
        placeholders: Weights on the meta device, by their names.
        on_dequantize: Is told the name of each matrix whose values were needed.
    """

    def __init__(
        self,
        placeholders: Mapping[str, Tensor],
        dtype: torch.dtype,
        device: torch.device,
        on_dequantize: Callable[[str], None],
    ) -> None:
        super().__init__()
        self._dtype, self._device, self._on_dequantize = dtype, device, on_dequantize
        self._names = {_memory(x): name for name, x in placeholders.items()}
        self._copies: dict[int, list[_Copy]] = {key: [] for key in self._names}
        self._matrices: dict[int, tuple[str, Matrix, Tensor]] = {}
        self._latest: Tensor | None = None

    def offer(self, name: str, weight: Tensor | Matrix) -> Tensor:
        """What the engine is to load: the tensor, or a stand-in for the matrix."""
        if isinstance(weight, Matrix):
            return self._stand_in(name, weight)
        self._latest = weight
        return weight

    def _stand_in(self, name: str, matrix: Matrix) -> Tensor:
        tensor = torch.empty(matrix.outputs, matrix.inputs, dtype=self._dtype, device="meta")
        self._matrices[_memory(tensor)] = name, matrix.with_bias(None), tensor
        return tensor

    def __torch_dispatch__(
        self, op: Any, types: Any, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if op.is_view or op in _READS_NOTHING:
            return op(*arguments, **keywords or {})
        if op is aten.copy_.default and _memory(arguments[0]) in self._copies:
            (target, source), whole = arguments[:2], self._latest
            is_view = whole is not None and _memory(whole) == _memory(source)
            self._copies[_memory(target)].append(_Copy(target, source, whole if is_view else None))
            return target
        arguments, keywords = tree_map_only(Tensor, self._report, (arguments, keywords or {}))
        return op(*arguments, **keywords)

    def _report(self, x: Tensor) -> Tensor:
        if x.is_meta and _memory(x) in self._names:
            name = self._names[_memory(x)]
            raise UnsupportedError(f"{name}: the model computes with it while it loads")
        if not self._is_stand_in(x):
            return x
        self._on_dequantize(self._matrices[_memory(x)][0])
        return self._values(x)

    def _is_stand_in(self, x: Tensor) -> bool:
        return x.is_meta and _memory(x) in self._matrices

    def _values(self, x: Tensor) -> Tensor:
        if not self._is_stand_in(x):
            return x
        matrix, gpu = self._matrices[_memory(x)][1], _gpu.open_gpu(self._device)
        table = Embedding(matrix, dtype=self._dtype, device=gpu.device)
        whole: Tensor = table(torch.arange(matrix.outputs, device=gpu.device))
        gpu.wait()  # before the table is freed
        return whole.as_strided(x.shape, x.stride(), x.storage_offset())

    def loaded_elements(self, placeholder: Tensor) -> int:
        places = {(x.storage_offset(), x.numel()) for x, *_ in self._copies[_memory(placeholder)]}
        return sum(count for _, count in places)

    def is_quantized(self, placeholder: Tensor) -> bool:
        return any(self._is_stand_in(x.source) for x in self._copies[_memory(placeholder)])

    def pieces(self, placeholder: Tensor) -> list[Piece] | None:
        """From the first row to the last, or None if the weight is not made of such pieces."""
        pieces, width = [], placeholder.shape[-1]
        for target, source, whole in self._copies[_memory(placeholder)]:
            into = _region(target, width)
            if not into or len(into.columns) != width or source.shape != target.shape:
                return None
            if self._is_stand_in(source):
                matrix = self._matrices[_memory(source)][1]
                region = _region(source, matrix.inputs)
            else:
                matrix, region = _plain(source, whole)
            if not region:
                return None
            pieces.append(Piece(matrix, *region, into.rows))
        pieces.sort(key=lambda x: x.into.start)
        starts = [*(x.into.start for x in pieces), placeholder.numel() // width]
        return pieces if starts == [0, *(x.into.stop for x in pieces)] else None

    def replay(self, placeholder: Tensor, weight: Tensor) -> None:
        """Makes the copies after all, into a real weight."""
        weight.zero_()
        for target, source, _ in self._copies[_memory(placeholder)]:
            place = weight.as_strided(target.shape, target.stride(), target.storage_offset())
            place.copy_(self._values(source))
