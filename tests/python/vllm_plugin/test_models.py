"""Whole models through vLLM's loader and layers, against transformers on dequantized weights."""

import re
from functools import partial
from unittest.mock import Mock

import mircuda
import pytest
import torch
from formats import FORMATS, save_gpt_oss, save_quantized
from mircuda import _attention
from models import EMBEDDINGS, LAYERS, QWEN_EXPERTS, dequantized, edit_tensors, save_model
from quantizer import error
from serving import Server
from torch.nn import functional
from vllm.model_executor.layers import fused_moe

BOUND = 0.02
EXPERTS = QWEN_EXPERTS | {"norm_topk_prob": True}
GROUPED = EXPERTS | {"n_routed_experts": 4, "n_group": 2, "topk_group": 2}
UNFUSED = {"additional_config": {"mircuda": {"fusion": False}}}
FUSED = {
    "llama": {"attention_bias": True, "mlp_bias": True},
    "qwen2": {"tie_word_embeddings": True},
    "mistral": {"sliding_window": 3},
    "qwen3": {},
    "qwen3_moe": EXPERTS | {"mlp_only_layers": [0]},
    "mixtral": {"num_local_experts": 4, "num_experts_per_tok": 2},
    "gemma3_text": {"sliding_window": 3, "layer_types": ["sliding_attention", "full_attention"]},
}
OTHERS = {
    "phi3": {"head_dim": 32},  # stores q, k and v as one matrix
    "qwen2_moe": EXPERTS | {"shared_expert_intermediate_size": 128},
    "glm4_moe": GROUPED | {"first_k_dense_replace": 0, "routed_scaling_factor": 2.5},
}


def count(server, kind):
    return sum(isinstance(x, kind) for x in server.model.modules())


@pytest.fixture
def decodes(monkeypatch):
    """The tokens of each call of mircuda's attention."""
    calls, launch = [], _attention._Launcher.launch
    monkeypatch.setattr(
        _attention._Launcher, "launch", lambda x, call: calls.append(call.tokens) or launch(x, call)
    )
    return calls


@pytest.mark.parametrize("format", FORMATS)
def test_formats(format, tmp_path, left):
    twin = save_quantized(tmp_path, "qwen3_moe", format, **FUSED["qwen3_moe"])
    server = Server(tmp_path, **UNFUSED)
    assert (count(server, mircuda.Linear), count(server, mircuda.MoE)) == (6, 1)
    assert server.error(twin) < BOUND
    assert len(left()) == 1 and "additional_config turns fusion off" in left()[0]


def test_mlx_with_stacked_experts_and_quantized_embeddings(tmp_path, left):
    folder = save_model(tmp_path / "model", "qwen3_moe", f"{LAYERS}|{EMBEDDINGS}", **EXPERTS)
    twin = dequantized(folder, tmp_path)

    def stack(tensors):
        for name in [x for x in tensors if ".experts.0." in x]:
            each = [tensors.pop(name.replace("experts.0", f"experts.{e}")) for e in range(4)]
            tensors[name.replace("experts.0", "switch_mlp")] = torch.stack(each)

    edit_tensors(folder, stack)
    server = Server(folder)
    assert count(server, mircuda.MoE) == 2 and server.error(twin) < BOUND
    kinds = sorted(re.match(r"mircuda leaves (\S+)", line)[1] for line in left())
    assert kinds == ["lm_head.weight", "model.embed_tokens.weight", "model.layers.*.self_attn.attn"]


@pytest.mark.parametrize("family", FUSED)
def test_fused_families(family, tmp_path, left, decodes):
    twin = save_quantized(tmp_path, family, **FUSED[family])
    assert Server(tmp_path).error(twin) < BOUND
    assert decodes == [4, 4, 3, 3] and not left()


def test_blocks_are_fused_around_an_unquantized_mlp(tmp_path, left, decodes):
    twin = save_quantized(tmp_path, "llama", quantized="(o|gate|up)_proj")
    assert Server(tmp_path).error(twin) < BOUND and decodes == [4, 4, 3, 3]
    assert "activation to vLLM: its down_proj does not run on mircuda" in left()[-1]


def test_gpt_oss_has_our_attention_and_routing(tmp_path, left, decodes):
    twin = save_gpt_oss(tmp_path)
    assert Server(tmp_path).error(twin) < BOUND and decodes == [4, 4, 3, 3]
    assert not any("routing" in line for line in left())


def test_blocks_are_fused_around_experts_that_vllm_routes(tmp_path, left, decodes):
    twin = save_quantized(tmp_path, "qwen2_moe", **OTHERS["qwen2_moe"])
    server = Server(tmp_path)
    assert count(server, mircuda.MoE) == 2 and server.error(twin) < BOUND
    assert decodes == [4, 4, 3, 3] and "leaves routing to vLLM" in left()[-1]


@pytest.mark.parametrize("family", ["llama", "phi3", "glm4_moe"])
def test_unfused_families(family, tmp_path, left, decodes):
    twin = save_quantized(tmp_path, family, **(FUSED | OTHERS)[family])
    server = Server(tmp_path, **UNFUSED if family in FUSED else {})
    assert count(server, mircuda.Linear) == 8 and server.error(twin) < BOUND
    assert not decodes and sum("norms, activations" in line for line in left()) == 1


def test_float16_with_vllms_attention(tmp_path, left, decodes):
    twin = save_quantized(tmp_path, "qwen3")
    server = Server(tmp_path, dtype="float16", additional_config={"mircuda": {"attention": False}})
    assert server.error(twin) < BOUND / 4
    assert not decodes and len(left()) == 1 and "model.layers.*.self_attn.attn" in left()[0]


def test_unquantized_layers_are_vllms_unless_joined_to_quantized_ones(tmp_path, left):
    twin = save_quantized(tmp_path, "qwen3", quantized="(q|gate|up|down)_proj")
    server = Server(tmp_path)
    assert count(server, mircuda.Linear) == 6 and server.error(twin) < BOUND
    assert "layers.*.self_attn.o_proj to vLLM: it is not quantized" in left()[0]
    assert len(left()) == 1


def test_weights_that_the_model_rearranges_are_dequantized(tmp_path, left):
    """vLLM sorts Bloom's rows from heads into q, k and v."""
    twin = save_quantized(tmp_path, "bloom", quantized="query_key_value|dense", head_dim=32)
    server = Server(tmp_path)
    assert count(server, mircuda.Linear) == 6 and server.error(twin) < BOUND
    assert "query_key_value.weight to vLLM: vLLM needs its values" in left()[0]


@pytest.mark.parametrize("options", [{}, UNFUSED], ids=["fused", "unfused"])
def test_only_packed_weights_stay(options, tmp_path):
    save_quantized(tmp_path, "qwen3_moe", **FUSED["qwen3_moe"])
    model = Server(tmp_path, **options).model
    names = [name for name, x in model.named_parameters() if x.ndim > 1]
    assert names == [
        "model.embed_tokens.weight",
        "model.layers.1.mlp.gate.weight",
        "lm_head.weight",
    ]
    assert sum(name.endswith(".packed") for name, _ in model.named_buffers()) == 7
    with open("/proc/self/maps") as maps:
        assert f"{tmp_path}/model.safetensors\n" not in maps.read()


@pytest.mark.parametrize("kind", ["gelu_tanh", "relu2_no_mul", "weight on input"])
def test_kinds_of_experts(kind, tmp_path, monkeypatch):
    twin = save_quantized(tmp_path, "qwen3_moe", **EXPERTS)
    options = {"activation": kind} if "_" in kind else {"apply_router_weight_on_input": True}
    if kind == "relu2_no_mul":
        options["ckpt_names"] = ("up_proj", "down_proj", None)
        edit_tensors(tmp_path, lambda x: [x.pop(name) for name in [*x] if "gate_proj" in name])
        platform = Mock(wraps=fused_moe.config.current_platform, is_cpu=lambda: True)
        monkeypatch.setattr(fused_moe.config, "current_platform", platform)
    factory = partial(fused_moe.FusedMoEFactory, **options)
    monkeypatch.setattr("vllm.model_executor.models.qwen3_moe.FusedMoEFactory", factory)
    layer = Server(tmp_path, **UNFUSED).model.model.layers[0].mlp.experts.routed_experts
    x, ids, weights = 4 * torch.randn(1, 128), torch.tensor([[3, -1]]), torch.full([1, 2], 0.25)
    before, after = (1, 0.25) if "_" in kind else (0.25, 1)
    experts = twin.model.layers[0].mlp.experts
    gate, up = functional.linear(before * x, experts.gate_up_proj[3]).chunk(2, -1)
    inner = {
        "gelu_tanh": functional.gelu(gate, approximate="tanh") * up,
        "relu2_no_mul": up.relu().square(),
    }.get(kind, functional.silu(gate) * up)
    expected = after * functional.linear(inner, experts.down_proj[3])
    assert error(layer.forward_modular(x.bfloat16(), weights, ids), expected) < BOUND / 2


def watch_moe(monkeypatch):
    calls, forward = [], mircuda.MoE.forward

    def note(self, input, *more, **keywords):
        calls.append((input, keywords.get("ids")))
        return forward(self, input, *more, **keywords)

    monkeypatch.setattr(mircuda.MoE, "forward", note)
    return calls


@pytest.mark.parametrize("family", ["qwen3_moe", "glm4_moe"])
def test_padding_has_no_experts(family, tmp_path, monkeypatch):
    save_quantized(tmp_path, family, **(FUSED | OTHERS)[family])
    server, calls = Server(tmp_path, **UNFUSED), watch_moe(monkeypatch)
    server.step(torch.tensor([5]), padding=3)
    assert calls and all((ids[0] >= 0).all() and (ids[1:] == -1).all() for _, ids in calls)
