"""Experts with biases and clamps, their padding, and those that go to vLLM's own methods."""

from functools import partial

import mircuda
import pytest
import torch
from formats import save_quantized
from mircuda import _ops
from quantizer import error
from safetensors.torch import load_file
from serving import Server
from test_models import BOUND, EXPERTS, UNFUSED, count
from torch.nn import functional
from vllm.model_executor.layers import fused_moe
from vllm.model_executor.layers.quantization.fp8 import Fp8MoEMethod


def set_options(monkeypatch, **options):
    factory = partial(fused_moe.FusedMoEFactory, **options)
    monkeypatch.setattr("vllm.model_executor.models.qwen3_moe.FusedMoEFactory", factory)


@pytest.mark.parametrize("shifted", [False, True], ids=["DeepSeek-V4", "MiniMax-M3"])
def test_clamps(shifted, tmp_path, monkeypatch):
    twin = save_quantized(tmp_path, "qwen3_moe", **EXPERTS)
    more = {"activation": "swigluoai_uninterleave", "swiglu_alpha": 1.702, "swiglu_beta": 1.0}
    set_options(monkeypatch, swiglu_limit=1.5, **more if shifted else {})
    layer = Server(tmp_path, **UNFUSED).model.model.layers[0].mlp.experts.routed_experts
    x, experts = 4 * torch.randn(1, 128), twin.model.layers[0].mlp.experts
    gate, up = functional.linear(x, experts.gate_up_proj[3]).chunk(2, -1)
    gate, up = gate.clamp(max=1.5), up.clamp(-1.5, 1.5)
    inner = gate * (gate * (1.702 if shifted else 1)).sigmoid() * (up + shifted)
    output = layer.forward_modular(x.bfloat16(), torch.ones(1, 2), torch.tensor([[3, -1]]))
    assert error(output, functional.linear(inner, experts.down_proj[3])) < BOUND / 2


def test_whole_layers_skip_padding_and_hold_the_only_router(tmp_path, monkeypatch):
    save_quantized(tmp_path, "qwen3_moe", **EXPERTS)
    server, calls = Server(tmp_path), []
    block = server.model.model.layers[0].mlp
    assert block.gate.weight.untyped_storage().nbytes() == 2
    description = block.experts.routed_experts.mircuda.description
    operation = _ops.find(description)

    def run(input, packed, residual, *more):
        calls.append((operation.run(input, packed, residual, *more) != residual).any(1).tolist())
        return operation.run(input, packed, residual, *more)

    monkeypatch.setitem(_ops._operations, description, operation._replace(run=run))
    server.step(torch.tensor([5]), torch.tensor([6]), padding=2)
    assert calls == [[True, True, False, False]] * 2


def test_vllms_own_method_gets_the_checkpoints_tensors(tmp_path, monkeypatch, left):
    """In the second layer alone. vLLM has no FP8 kernel here to convert them for."""
    save_quantized(tmp_path, "qwen3_moe", "fp8", **EXPERTS)
    monkeypatch.setattr(Fp8MoEMethod, "process_weights_after_loading", lambda *_: None)
    monkeypatch.setattr(
        "vllm.model_executor.models.qwen3_moe.FusedMoEFactory",
        lambda **x: fused_moe.FusedMoEFactory(
            **x, activation="gelu" if "1" in x["prefix"] else "silu"
        ),
    )
    server, stored = Server(tmp_path), load_file(tmp_path / "model.safetensors")
    assert count(server, mircuda.MoE) == 1 and left()[0].endswith("lacks their form of gelu")
    layer = server.model.model.layers[1].mlp.experts.routed_experts
    assert type(layer.quant_method) is Fp8MoEMethod
    for name in ("weight", "weight_scale_inv"):
        expected = stored[f"model.layers.1.mlp.experts.2.down_proj.{name}"]
        assert torch.equal(getattr(layer, f"w2_{name}")[2].float(), expected.float())


def test_a_format_that_vllm_refuses_is_dequantized(tmp_path, monkeypatch, left):
    twin = save_quantized(tmp_path, "qwen3_moe", "gptq", **EXPERTS)
    set_options(monkeypatch, activation="gelu")
    layer = Server(tmp_path).model.model.layers[1].mlp.experts.routed_experts
    assert "in 16 bits" in left()[0] and "desc_act" in left()[0]
    expected = twin.model.layers[1].mlp.experts
    assert torch.equal(layer.w13_weight, expected.gate_up_proj.bfloat16())
    assert torch.equal(layer.w2_weight, expected.down_proj.bfloat16())
