"""Round-to-nearest 4-bit weights in MLX's format, and what they stand for."""

import mircuda
import torch

GROUP = 64
MAX_TOKENS = 8  # few kernels to compile


def unpack(words, bits=4):
    shifts = torch.arange(0, 32, bits)
    return (words.view(torch.int32)[..., None] >> shifts & (1 << bits) - 1).flatten(-2)


def pack_awq(codes):
    return (
        (codes.unflatten(1, (-1, 8)) << torch.tensor([0, 16, 4, 20, 8, 24, 12, 28])).sum(-1).int()
    )


def quantize(weight):
    groups = weight.float().unflatten(1, (-1, GROUP))
    low, high = groups.aminmax(dim=2)
    scales, offsets = ((high - low) / 15).clamp_min(1e-6).bfloat16(), low.bfloat16()
    codes = ((groups - offsets[..., None]) / scales[..., None]).round().clamp(0, 15).flatten(1)
    pairs = (codes[:, 0::2] + 16 * codes[:, 1::2]).to(torch.uint8).contiguous()
    return pairs.view(torch.uint32), scales, offsets


def dequantize(codes, scales, offsets, bits=4):
    groups = unpack(codes, bits).unflatten(1, (scales.shape[1], -1))
    return (groups * scales.float()[..., None] + offsets.float()[..., None]).flatten(1)


def random_matrix(inputs, outputs, bias=None, device="cpu", scale_dtype=torch.bfloat16):
    """A Matrix, and its weights in f32 on the CPU."""
    codes, scales, offsets = quantize(torch.randn(outputs, inputs) / inputs**0.5)
    matrix = mircuda.Matrix(
        "mlx",
        bits=4,
        group_size=GROUP,
        inputs=inputs,
        outputs=outputs,
        codes=codes.view(torch.int32).to(device),
        scales=scales.to(device, scale_dtype),
        offsets=offsets.to(device, scale_dtype),
        bias=bias,
    )
    return matrix, dequantize(codes, scales, offsets)


def error(output, expected):
    assert output.shape == expected.shape
    output, expected = output.detach().float().cpu(), expected.detach().float().cpu()
    return float(torch.dist(output, expected) / expected.norm())
