"""The layers that peers are timed on, and what a peer has to provide."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor

GROUP = 128
DTYPE = torch.bfloat16
FP8 = torch.float8_e4m3fn
FP8_MAX = 448
ROUNDED_MAX_ERROR = 4e-2  # where activations may be rounded to 8 bits

Weights = dict[str, Tensor]
Kernel = Callable[[Tensor, Weights], Tensor]
# From the inputs (a row, or one for each slot) and the slots' experts to a row for each slot.
ExpertKernel = Callable[[Tensor, Tensor, Weights], Tensor]


def pack_rows(nibbles: Tensor) -> Tensor:
    """Eight values to a word, the first in the lowest bits."""
    pairs = nibbles[:, 0::2] | nibbles[:, 1::2] << 4
    return pairs.flatten().view(torch.int32).view(len(nibbles), -1)


class Shape(NamedTuple):
    k: int
    n: int

    def __str__(self) -> str:
        return f"{self.k}x{self.n}"


@dataclass(frozen=True)
class Layer(ABC):
    codes: Tensor  # [N, K]

    # Leaves room for peers that pass partial sums through bf16. A wrong layout errs by about 1.
    MAX_ERROR: ClassVar[float] = 2e-2

    @staticmethod
    @abstractmethod
    def random(shape: Shape, device: torch.device) -> "Layer": ...

    @abstractmethod
    def dequantize(self) -> Tensor:
        """The weights as f32 [N, K]."""

    @property
    def shape(self) -> Shape:
        n, k = self.codes.shape
        return Shape(k, n)

    def random_input(self, tokens: int) -> Tensor:
        return torch.randn(tokens, self.shape.k, dtype=DTYPE, device=self.codes.device)

    def reference(self, inputs: Tensor) -> Tensor:
        return inputs.float() @ self.dequantize().T

    def error(self, output: Tensor, expected: Tensor) -> float:
        return float(torch.dist(output.float(), expected) / torch.linalg.norm(expected))


@dataclass(frozen=True)
class Int4Layer(Layer):
    """A linear layer whose weights are (code - zero) * scale, by groups of GROUP inputs."""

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

    def packed(self) -> tuple[Tensor, Tensor]:
        """The codes and zero points as compressed-tensors stores them."""
        return pack_rows(self.codes), pack_rows(self.zeros.T).T.contiguous()

    def dequantize(self) -> Tensor:
        grouped = self.codes.view(*self.scales.shape, GROUP).float()
        return grouped.sub_(self.zeros[..., None]).mul_(self.scales[..., None]).flatten(1)


@dataclass(frozen=True)
class Fp8Layer(Layer):
    """A linear layer of E4M3 weights, with a scale for each block of GROUP by GROUP."""

    scales: Tensor  # f32 [ceil(N / GROUP), K / GROUP]

    MAX_ERROR = ROUNDED_MAX_ERROR

    @staticmethod
    def random(shape: Shape, device: torch.device) -> "Fp8Layer":
        values = torch.randn(shape.n, shape.k, device=device).mul_(FP8_MAX / 4)
        blocks = (math.ceil(shape.n / GROUP), shape.k // GROUP)
        return Fp8Layer(
            codes=values.clamp_(-FP8_MAX, FP8_MAX).to(FP8),
            scales=torch.empty(blocks, device=device).uniform_(0.0001, 0.0004),
        )

    def dequantize(self) -> Tensor:
        scales = self.scales.repeat_interleave(GROUP, dim=0)[: self.shape.n]
        return self.codes.float().view(*scales.shape, GROUP).mul_(scales[..., None]).flatten(1)


@dataclass(frozen=True)
class RowScaledLayer(Layer):
    """A linear layer of 8-bit codes, times a power of two for each row."""

    scales: Tensor  # f32 [N, 1]

    @staticmethod
    def of(codes: Tensor) -> "RowScaledLayer":
        exponents = torch.randint(-13, -11, (len(codes), 1), device=codes.device)
        return RowScaledLayer(codes, exponents.float().exp2())

    @staticmethod
    def random(shape: Shape, device: torch.device) -> "RowScaledLayer":
        return RowScaledLayer.of(Fp8Layer.random(shape, device).codes)

    def dequantize(self) -> Tensor:
        return self.codes.float().mul_(self.scales)


class Int8Layer(RowScaledLayer):
    @staticmethod
    def random(shape: Shape, device: torch.device) -> RowScaledLayer:
        codes = torch.randint(-127, 128, (shape.n, shape.k), dtype=torch.int8, device=device)
        return RowScaledLayer.of(codes)


@dataclass(frozen=True)
class Fp4Layer(Layer):
    """A linear layer of E2M1 codes, times a scale for each group and a factor for all."""

    scales: Tensor  # E8M0 or E4M3 [N, groups]
    factor: float = 1

    @staticmethod
    def random_codes(shape: Shape, device: torch.device) -> Tensor:
        return torch.randint(16, (shape.n, shape.k), dtype=torch.uint8, device=device)

    def dequantize(self) -> Tensor:
        sizes = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6], device=self.codes.device)
        values = torch.cat((sizes, -sizes))[self.codes.int()].view(*self.scales.shape, -1)
        return values.mul_(self.scales.float()[..., None] * self.factor).flatten(1)


class Mxfp4Layer(Fp4Layer):
    @staticmethod
    def random(shape: Shape, device: torch.device) -> "Mxfp4Layer":
        groups = (shape.n, shape.k // 32)
        exponents = torch.randint(118, 121, groups, dtype=torch.uint8, device=device)
        codes = Fp4Layer.random_codes(shape, device)
        return Mxfp4Layer(codes, exponents.view(torch.float8_e8m0fnu))


class Nvfp4Layer(Fp4Layer):
    @staticmethod
    def random(shape: Shape, device: torch.device) -> "Nvfp4Layer":
        scales = torch.empty(shape.n, shape.k // 16, device=device).uniform_(FP8_MAX / 4, FP8_MAX)
        return Nvfp4Layer(Fp4Layer.random_codes(shape, device), scales.to(FP8), 2e-5)


class Head(Layer):
    """An output head with DTYPE weights, whose result is each token's arg-max."""

    @staticmethod
    def random(shape: Shape, device: torch.device) -> "Head":
        return Head(torch.randn(shape.n, shape.k, dtype=DTYPE, device=device).mul_(0.02))

    def dequantize(self) -> Tensor:
        return self.codes.float()

    def error(self, output: Tensor, expected: Tensor) -> float:
        """Of the chosen rows' logits against the largest, as rounding may change the winner."""
        return super().error(expected.gather(1, output[:, None])[:, 0], expected.amax(dim=1))


LayerType = TypeVar("LayerType", bound=Layer)


class Peer(ABC, Generic[LayerType]):
    """Another library's way to run a layer."""

    version: str

    def compile(self, shapes: Sequence[Shape], token_counts: Sequence[int]) -> None:
        """Is given every case up front, so that a peer with a JIT can build them in parallel."""

    @abstractmethod
    def pack(self, layer: LayerType) -> Weights:
        """Every tensor that a call reads from the layer, in the peer's layout."""

    @abstractmethod
    def kernels(self, shape: Shape, tokens: int) -> dict[str, Kernel]:
        """The peer's settings to time, by column name. An empty result skips the case."""
