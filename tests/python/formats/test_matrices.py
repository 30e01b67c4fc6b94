"""Single matrices against their producers. On the mock, that pins the reference's decoding."""

import gguf
import mircuda
import numpy as np
import pytest
import torch

TYPES = """q4_0 q4_1 q5_0 q5_1 q8_0 q2_k q3_k q4_k q5_k q6_k iq4_nl iq4_xs tq1_0 tq2_0 iq1_s iq1_m
    iq2_xxs iq2_xs iq2_s iq3_xxs iq3_s gguf_mxfp4 gguf_nvfp4"""
ROWS, INPUTS = 64, 1024


def read_back(matrix, device):
    if device.type == "cpu":  # packing would only compile kernels that the mock does not run
        from emulation import decode_matrix

        return decode_matrix(matrix._struct)[0]
    table = mircuda.Embedding(matrix, dtype=torch.float32, device=device)
    return table(torch.arange(matrix.outputs, device=device)).cpu()


@pytest.mark.filterwarnings("ignore::RuntimeWarning")
@pytest.mark.parametrize("name", TYPES.split())
def test_gguf_types_decode_as_in_ggml(device, name):
    kind = gguf.GGMLQuantizationType[name.removeprefix("gguf_").upper()]
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    count = ROWS * INPUTS // weights
    blocks = np.random.default_rng(0).integers(256, size=(20 * count, size), dtype=np.uint8)
    if name == "gguf_nvfp4":
        blocks[:, :4] %= 128  # its scales have no sign
    largest = abs(gguf.dequantize(blocks, kind)).max(1)
    codes = blocks[(largest > 1e-6) & (largest < 1e6)][:count].reshape(ROWS, -1)
    matrix = mircuda.Matrix(name, inputs=INPUTS, outputs=ROWS, codes=torch.from_numpy(codes))
    expected = torch.from_numpy(gguf.dequantize(codes, kind)).view(-1, weights)
    error = (read_back(matrix, device).view(-1, weights) - expected).abs()
    assert (error <= 2**-22 * expected.abs().amax(1, keepdim=True)).all()


@pytest.mark.parametrize("mode", ["mxfp4", "nvfp4", "mxfp8"])
def test_mlx_floats(device, mode):
    mx = pytest.importorskip("mlx.core")
    parts = mx.quantize(mx.array(torch.randn(ROWS, INPUTS).numpy()), mode=mode)
    expected = torch.tensor(np.array(mx.dequantize(*parts, mode=mode, dtype=mx.float32)))
    codes, scales = (torch.from_numpy(np.array(x)) for x in parts)
    more = {"format": "fp8", "group_size": 32} if mode == "mxfp8" else {"format": mode}
    more |= {"inputs": INPUTS, "outputs": ROWS, "codes": codes, "scales": scales}
    assert torch.equal(read_back(mircuda.Matrix(**more), device), expected)
    divided = mircuda.Matrix(**more, global_scale=torch.tensor(4.0), global_scale_kind="divisor")
    assert torch.equal(read_back(divided, device), expected / 4)


def test_only_plain_weights_can_be_quantized(device):
    plain = mircuda.Matrix.plain(torch.randn(64, 1024, dtype=torch.bfloat16))
    sizes = [
        mircuda.Embedding(x, device=device).packed.nbytes
        for x in (plain.quantized("int4"), plain.quantized("int4", group_size=32), plain)
    ]
    assert 3.5 * sizes[0] < sizes[2] and sizes[0] < sizes[1] < sizes[2] / 3
    with pytest.raises(mircuda.ArgumentError, match="scheme: expected one of"):
        plain.quantized("int3")
    codes = torch.zeros(64, 34, dtype=torch.uint8)
    with pytest.raises(mircuda.Error, match="quantize"):
        mircuda.Matrix("q8_0", inputs=32, outputs=64, codes=codes).quantized("int4")
