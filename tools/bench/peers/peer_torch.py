"""The peers that come with PyTorch."""

import math
from collections.abc import Callable

import torch
from layers import (
    DTYPE,
    FP8,
    FP8_MAX,
    GROUP,
    Fp8Layer,
    Int4Layer,
    Kernel,
    Layer,
    Peer,
    Shape,
    Weights,
)
from torch import Tensor
from torch.nn.functional import pad


class Cublas(Peer[Layer]):
    """The layer unquantized, in bf16."""

    version = f"torch {torch.__version__}"

    def pack(self, layer: Layer) -> Weights:
        return {"weight": layer.dequantize().to(DTYPE)}

    def kernels(self, shape: Shape, tokens: int) -> dict[str, Kernel]:
        return {"cublas": lambda inputs, weights: torch.mm(inputs, weights["weight"].T)}


class CublasArgmax(Cublas):
    """The head in bf16, then the arg-max of its bf16 logits."""

    def kernels(self, shape: Shape, tokens: int) -> dict[str, Kernel]:
        project = super().kernels(shape, tokens)["cublas"]
        return {"cublas+argmax": lambda inputs, weights: project(inputs, weights).argmax(dim=1)}


class Int4Pack(Peer[Int4Layer]):
    """torch._weight_int4pack_mm, whose weights are (code - 8) * scale + offset."""

    version = f"torch {torch.__version__}"

    # It reads the weights again for every 16 tokens, so it is far behind on larger batches.
    MAX_TOKENS = 64
    INNER_K_TILES = 8

    def pack(self, layer: Int4Layer) -> Weights:
        high_nibble_first = layer.codes[:, 0::2] << 4 | layer.codes[:, 1::2]
        offsets = (8 - layer.zeros.to(DTYPE)) * layer.scales
        return {
            "codes": torch._convert_weight_to_int4pack(high_nibble_first, self.INNER_K_TILES),
            "groups": torch.stack((layer.scales.T, offsets.T), dim=-1).contiguous(),
        }

    def kernels(self, shape: Shape, tokens: int) -> dict[str, Kernel]:
        def run(inputs: Tensor, weights: Weights) -> Tensor:
            return torch._weight_int4pack_mm(inputs, weights["codes"], GROUP, weights["groups"])

        return {"int4pack": run} if tokens <= self.MAX_TOKENS else {}


def quantize_tokens(inputs: Tensor) -> tuple[Tensor, Tensor]:
    """Codes [T, K] and scales [K / GROUP, T]."""
    groups = inputs.view(inputs.shape[0], -1, GROUP)
    largest = torch.linalg.vector_norm(groups, math.inf, dim=2, dtype=torch.float32)
    scales = largest.clamp_min(1e-30) / FP8_MAX
    return (groups / scales[..., None]).to(FP8).flatten(1), scales.T.contiguous()


class ScaledMm(Peer[Fp8Layer]):
    """torch._scaled_mm with block scales, after rounding the activations. Needs Hopper."""

    version = f"torch {torch.__version__}"
    column = "scaled_mm"

    # cuBLAS wants every row of either kind of scales to start on 16 bytes.
    SCALE_MULTIPLE = 4

    def __init__(self) -> None:
        self.quantize: Callable[[Tensor], tuple[Tensor, Tensor]] = quantize_tokens

    def pack(self, layer: Fp8Layer) -> Weights:
        padding = -layer.scales.shape[1] % self.SCALE_MULTIPLE
        return {"codes": layer.codes, "scales": pad(layer.scales, (0, padding))}

    def kernels(self, shape: Shape, tokens: int) -> dict[str, Kernel]:
        padding = -tokens % self.SCALE_MULTIPLE

        def run(inputs: Tensor, weights: Weights) -> Tensor:
            codes, scales = self.quantize(pad(inputs, (0, 0, 0, padding)) if padding else inputs)
            blocks = weights["scales"][:, : shape.k // GROUP]
            output = torch._scaled_mm(
                codes, weights["codes"].T, scales.T, blocks.T, out_dtype=DTYPE
            )
            return output[:tokens]

        return {self.column: run}


class ScaledMmCompiled(ScaledMm):
    """The same, with the rounding fused by torch.compile, which needs Triton and a C compiler."""

    column = "scaled_mm-compiled"

    def __init__(self) -> None:
        self.quantize = torch.compile(quantize_tokens, dynamic=True)
