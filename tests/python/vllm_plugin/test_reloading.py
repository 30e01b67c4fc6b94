"""reload_weights, and what sleep at level 2 needs of it."""

import mircuda
import pytest
import torch
from formats import save_quantized
from mircuda._module import PackedModule
from models import LAYERS, prompt
from serving import Server
from test_models import BOUND, FUSED, UNFUSED

SPARSE = FUSED["qwen3_moe"]


def addresses(model):
    tensors = [*model.parameters(), *model.buffers()]
    return [x.data_ptr() for x in tensors if all(x.stride())]


@pytest.mark.parametrize("mode", ["direct", "layerwise"])
@pytest.mark.parametrize(
    ("family", "quantized", "options"),
    [
        ("llama", LAYERS, {}),
        ("qwen3_moe", LAYERS, {}),
        ("qwen3_moe", "(q|k|v|gate|up|down)_proj|lm_head", UNFUSED),
    ],
    ids=["with biases", "whole MoE layers", "with layers of vLLM's"],
)
def test_other_weights_take_the_same_places(
    family, quantized, options, mode, tmp_path, monkeypatch
):
    monkeypatch.setenv("VLLM_RELOAD_MODE", mode)
    first, second = (
        save_quantized(tmp_path / name, family, "gptq", quantized, **FUSED[family], **more)
        for name, more in (("first", {}), ("second", {"shuffled": True}))
    )
    server = Server(tmp_path / "first", **options)
    before = addresses(server.model)
    server.reload(folder=tmp_path / "second")
    assert addresses(server.model) == before
    assert server.error(second) < BOUND and server.error(first) > 0.5


def test_sleep_may_drop_every_parameter(tmp_path):
    save_quantized(tmp_path, "qwen3_moe", **SPARSE)
    server, ids = Server(tmp_path), prompt(3, 7)
    before, parameters = server.logits(ids), [*server.model.parameters()]
    packed = {x.packed.data_ptr() for x in server.model.modules() if isinstance(x, PackedModule)}
    assert len(packed) == 7 and packed <= {x.data_ptr() for x in parameters}
    for x in parameters:
        x.untyped_storage().fill_(0xFF)
    server.reload()
    assert torch.equal(server.logits(ids), before)


def test_what_cannot_be_reloaded(tmp_path):
    twin = save_quantized(tmp_path, "qwen3")
    save_quantized(tmp_path / "fp8", "qwen3", "fp8")
    server = Server(tmp_path)
    with pytest.raises(mircuda.UnsupportedError, match="pass weights_path"):
        server.reload(twin.state_dict().items())
    (tmp_path / "empty").mkdir()
    with pytest.raises(mircuda.FileError):
        server.reload(folder=tmp_path / "empty")
    assert server.error(twin) < BOUND
    with pytest.raises(mircuda.ArgumentError, match=r"layers\.0\.self_attn\.qkv_proj: "):
        server.reload(folder=tmp_path / "fp8")
    server.reload(folder=tmp_path)
    assert server.error(twin) < BOUND
