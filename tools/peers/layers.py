"""The layers that peers are timed on, and what a peer has to provide."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

GROUP = 128
DTYPE = torch.bfloat16

Weights = dict[str, Tensor]
Kernel = Callable[[Tensor, Weights], Tensor]


class Shape(NamedTuple):
    k: int
    n: int

    def __str__(self) -> str:
        return f"{self.k}x{self.n}"


@dataclass(frozen=True)
class Int4Layer:
    """A linear layer whose weights are (code - zero) * scale, by groups of GROUP inputs."""

    codes: Tensor  # uint8 [N, K]
    zeros: Tensor  # uint8 [N, K / GROUP]
    scales: Tensor  # DTYPE [N, K / GROUP]

    @staticmethod
    def random(shape: Shape, device: torch.device) -> "Int4Layer":
        groups = (shape.n, shape.k // GROUP)
        return Int4Layer(
            codes=torch.randint(16, (shape.n, shape.k), dtype=torch.uint8, device=device),
            zeros=torch.randint(16, groups, dtype=torch.uint8, device=device),
            scales=torch.empty(groups, dtype=DTYPE, device=device).uniform_(0.001, 0.004),
        )

    @property
    def shape(self) -> Shape:
        n, k = self.codes.shape
        return Shape(k, n)

    def random_input(self, tokens: int) -> Tensor:
        return torch.randn(tokens, self.shape.k, dtype=DTYPE, device=self.codes.device)

    def dequantize(self) -> Tensor:
        """The weights as f32 [N, K], which holds them exactly."""
        grouped = self.codes.view(*self.scales.shape, GROUP).float()
        return grouped.sub_(self.zeros[..., None]).mul_(self.scales[..., None]).flatten(1)

    def reference(self, inputs: Tensor) -> Tensor:
        return inputs.float() @ self.dequantize().T


class Peer(ABC):
    """Another library's way to run a layer."""

    version: str

    def compile(self, shapes: Sequence[Shape], token_counts: Sequence[int]) -> None:  # noqa: B027
        """Is given every case up front, so that a peer with a JIT can build them in parallel."""

    @abstractmethod
    def pack(self, layer: Int4Layer) -> Weights:
        """Every tensor that a call reads from the layer, in the peer's layout."""

    @abstractmethod
    def kernels(self, shape: Shape, tokens: int) -> dict[str, Kernel]:
        """The peer's settings to time, by column name. An empty result skips the case."""
