"""The tensors that transformers' loader is given, each of which is read only when it asks."""

from collections.abc import Callable
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from .._checkpoint import Checkpoint
from .._linear import Embedding
from .._matrix import Matrix
from ._names import Target


class Source(NamedTuple):
    name: str  # in the checkpoint
    meta: Tensor
    read: Callable[[torch.device], Tensor]  # to the CPU, with a GPU's help where that is needed

    def then(self, change: Callable[[Tensor], Tensor]) -> "Source":
        return Source(self.name, change(self.meta), lambda gpu: change(self.read(gpu)))


Load: TypeAlias = "tuple[Target, Source]"


def stored(checkpoint: Checkpoint, name: str) -> Source:
    return Source(name, checkpoint.tensor(name, meta=True), lambda _: checkpoint.tensor(name))


def zeros(name: str, like: Tensor) -> Source:
    return Source(name, like, lambda _: torch.zeros_like(like, device="cpu"))


def dequantized(name: str, matrix: Matrix) -> Source:
    def read(gpu: torch.device) -> Tensor:
        table = Embedding(matrix, dtype=torch.float32, device=gpu)
        return table.forward(torch.arange(matrix.outputs, device=gpu)).cpu()

    shape = (matrix.outputs, matrix.inputs)
    return Source(name, torch.empty(shape, dtype=torch.float32, device="meta"), read)


class Slice:
    """As safetensors gives one, which the loader reads by indexing it."""

    def __init__(self, source: Source, gpu: torch.device) -> None:
        self._source, self._gpu = source, gpu

    def __getitem__(self, index: object) -> Tensor:
        return self._source.read(self._gpu)[index]
