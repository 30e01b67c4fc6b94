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
    RowScaledLayer,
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


def scale_tokens(inputs: Tensor, top: int) -> tuple[Tensor, Tensor]:
    """Values up to `top` [T, K], and their scales [T, 1]."""
    scales = inputs.abs().amax(dim=1, keepdim=True).float().clamp_min(1e-30) / top
    return inputs / scales, scales


def int8_product(inputs: Tensor, codes: Tensor, row_scales: Tensor) -> Tensor:
    values, scales = scale_tokens(inputs, 127)
    sums = torch._int_mm(values.round().to(torch.int8), codes.T)
    return (sums * scales * row_scales.T).to(DTYPE)


def fp8_product(inputs: Tensor, codes: Tensor, row_scales: Tensor) -> Tensor:
    values, scales = scale_tokens(inputs, FP8_MAX)
    return torch._scaled_mm(
        values.to(FP8), codes.T, scales, row_scales.T, out_dtype=DTYPE, use_fast_accum=True
    )


class CompiledProduct(Peer[RowScaledLayer]):
    """With the rounding before it, and any scaling after it, fused by torch.compile."""

    version = f"torch {torch.__version__}"
    column: str
    product: Callable[..., Tensor]

    def pack(self, layer: RowScaledLayer) -> Weights:
        return {"codes": layer.codes, "scales": layer.scales}

    def kernels(self, shape: Shape, tokens: int) -> dict[str, Kernel]:
        torch.compiler.reset()  # or past its limit of shapes it would stop compiling
        product = torch.compile(self.product, dynamic=False)
        return {self.column: lambda x, weights: product(x, weights["codes"], weights["scales"])}


class IntMm(CompiledProduct):
    column = "int_mm"
    product = staticmethod(int8_product)


class ScaledMmByRow(CompiledProduct):
    column = "scaled_mm"
    product = staticmethod(fp8_product)


class ScaledMmAlone(Peer[RowScaledLayer]):
    """Only cuBLAS's product, with one scale for each operand and fast accumulation."""

    version = f"torch {torch.__version__}"

    def pack(self, layer: RowScaledLayer) -> Weights:
        scale = layer.scales.max()
        return {"codes": (layer.dequantize() / scale).to(FP8), "scale": scale}

    def kernels(self, shape: Shape, tokens: int) -> dict[str, Kernel]:
        rounded: list[Tensor] = []  # by the first call, which is checked and not timed

        def run(inputs: Tensor, weights: Weights) -> Tensor:
            if not rounded:
                scale = inputs.abs().max().float() / FP8_MAX
                rounded.extend(((inputs.float() / scale).to(FP8), scale))
            codes, scale = rounded
            return torch._scaled_mm(
                codes,
                weights["codes"].T,
                scale,
                weights["scale"],
                out_dtype=DTYPE,
                use_fast_accum=True,
            )

        return {"scaled_mm-alone": run}
