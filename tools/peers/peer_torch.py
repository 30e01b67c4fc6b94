"""The peers that come with PyTorch."""

import torch
from layers import DTYPE, GROUP, Int4Layer, Kernel, Peer, Shape, Weights
from torch import Tensor


class Cublas(Peer):
    """The layer unquantized, in bf16."""

    version = f"torch {torch.__version__}"

    def pack(self, layer: Int4Layer) -> Weights:
        return {"weight": layer.dequantize().to(DTYPE)}

    def kernels(self, shape: Shape, tokens: int) -> dict[str, Kernel]:
        return {"cublas": lambda inputs, weights: torch.mm(inputs, weights["weight"].T)}


class Int4Pack(Peer):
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
