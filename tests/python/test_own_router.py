"""The kernels that shorten a model's own router in a CUDA graph."""

import pytest
import torch
from mircuda._generate import _cuda, _glue
from mircuda._generate._router import RouterGlue
from models import QWEN_EXPERTS, load, save_model


@pytest.mark.parametrize("half", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize(("columns", "k"), [(1, 1), (5, 5), (60, 4), (128, 8), (512, 10)])
def test_top_k_orders_as_a_stable_sort(device, half, columns, k):
    scores = torch.randn(3, 7, columns).mul(4).round().add(0.5)  # with many ties
    scores[1, :, ::3], scores[1, 1:, 1::7] = -torch.inf, torch.inf
    scores[2, :, 2::50] = torch.nan
    expected = scores.sort(descending=True, stable=True)
    for dtype in (half, torch.float32):
        found = RouterGlue(device, half).top_k(scores.to(device, dtype), k, sorted=False)
        assert torch.equal(found.indices.cpu(), expected.indices[..., :k])
        values = expected.values[..., :k].to(device, dtype)
        torch.testing.assert_close(found.values, values, rtol=0, atol=0, equal_nan=True)


def test_other_calls_stay_with_pytorch(device):
    glue, scores = RouterGlue(device, torch.bfloat16), torch.randn(4, 513, device=device)
    short = scores[:, :8]
    assert glue.top_k(short, 2) is not None
    for call in ((scores, 2), (short, 9), (short, 2, 0), (short, 2, -1, False), (short.half(), 2)):
        assert glue.top_k(*call) is None


@pytest.mark.parametrize("tokens", [1, 7])
def test_a_captured_block_gives_the_eager_result(device, mocked, tmp_path, monkeypatch, tokens):
    model = load(save_model(tmp_path, "qwen3_moe", **QWEN_EXPERTS), device, fuse_moe=False)
    block, launched = model.model.layers[0].mlp, []
    launch = _glue.Kernels.launch

    def note(glue, *more):
        launched.append(more[-1].names[0])
        launch(glue, *more)

    monkeypatch.setattr(_glue.Kernels, "launch", note)
    hidden = torch.randn(1, tokens, model.config.hidden_size).to(device, model.dtype)
    expected = block(hidden)
    assert not launched
    if mocked:
        monkeypatch.setattr(_cuda, "is_capturing", lambda: True)
        output = block(hidden)
    else:
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            output = block(hidden)
        graph.replay()
    assert launched == [b"top_k", b"take_routing"]
    torch.testing.assert_close(output, expected)
