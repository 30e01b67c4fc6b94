"""What mlx-lm changes in a model is undone. With mlx-lm installed, it also writes the folders."""

import json

import mircuda
import pytest
import torch
from models import edit_tensors, load, prompt
from moe_models import save_quantized, tiny_model, token_errors
from quantizer import dequantize, quantize
from test_loader import move

PARTS = ("weight", "scales", "biases")
LATENT = "model.layers.1.self_attn"


def assert_matches(model, twin, bound=0.04):
    ids = prompt(2, 6)
    logits = model(ids.to(model.device)).logits
    assert token_errors(logits, twin(ids).logits).median() < bound


def stack_experts(tensors):
    for name in [x for x in tensors if ".experts.0." in x]:
        stack = [tensors.pop(name.replace(".experts.0.", f".experts.{e}.")) for e in range(4)]
        tensors[name.replace(".experts.0.", ".switch_mlp.")] = torch.stack(stack)


@pytest.mark.parametrize("fuse_moe", [True, False])
def test_convolutions_norms_and_prefixes(device, tmp_path, fuse_moe):
    folder, twin = save_quantized("qwen3_5_moe_text", tmp_path)

    def convert(tensors):
        stack_experts(tensors)
        for name in list(tensors):
            x = tensors.pop(name)
            if name.endswith("norm.weight") and "linear_attn" not in name:
                x = x.float() + 1
            x = x.mT.contiguous() if "conv1d" in name else x
            tensors["language_model." + name.replace("language_model.", "")] = x

    edit_tensors(folder, convert)
    assert_matches(load(folder, device, fuse_moe=fuse_moe), twin)


def test_latent_attention_split_by_heads(device, tmp_path):
    folder, twin = save_quantized("mistral4", tmp_path, qk_nope_head_dim=64, head_dim=96)
    joined = twin.get_submodule(LATENT).kv_b_proj.weight.view(4, 96, 64)

    def split(tensors):
        for part in PARTS:
            del tensors[f"{LATENT}.kv_b_proj.{part}"]
        for name, half in (("embed_q", joined[:, :64].mT), ("unembed_out", joined[:, 64:])):
            parts = quantize(half.flatten(0, 1))
            half.copy_(dequantize(*parts).view(half.shape))
            for part, x in zip(PARTS, parts, strict=True):
                tensors[f"{LATENT}.{name}.{part}"] = x.unflatten(0, (4, -1))

    edit_tensors(folder, split)
    assert_matches(load(folder, device), twin, 0.02)
    edit_tensors(folder, move("embed_q", "embed_k"))
    with pytest.raises(mircuda.ArgumentError, match=r"embed_q.weight: the checkpoint has no such"):
        load(folder, device)


def test_a_model_without_its_vision_tower_serves_text(device, tmp_path):
    folder, twin = save_quantized("glm4v_moe", tmp_path)
    edit_tensors(folder, lambda x: [x.pop(name) for name in list(x) if "visual." in name])
    with pytest.warns(match=r"lacks model.visual"):
        model = load(folder, device)
    assert_matches(model, twin)
    with pytest.raises(mircuda.UnsupportedError, match="visual: the checkpoint has no weights"):
        model.model.visual(torch.ones(1))


# mlx-lm reads settings that published models have and transformers no longer writes.
OLDER = {"rope_theta": 1e4, "head_dim": 32, "num_experts": 4, "partial_rotary_factor": 0.25}
WRITTEN = """deepseek_v3 deepseek_v32 ernie4_5_moe glm4_moe_lite granitemoe laguna lfm2_moe mixtral
    nemotron_h olmoe qwen2_moe qwen3_moe qwen3_next"""


@pytest.mark.parametrize("model_type", WRITTEN.split())
def test_what_mlx_lm_writes(device, tmp_path, model_type):
    utils = pytest.importorskip("mlx_lm.utils")
    twin, source, folder = tiny_model(model_type), tmp_path / "source", tmp_path / "mlx"
    for name, tensor in twin.state_dict().items():
        tensor *= "moe_statics" not in name  # mlx-lm drops ERNIE's choice bias
    twin.save_pretrained(source)
    config = json.loads((source / "config.json").read_text())
    more = OLDER | {"rope_scaling": None, "full_attention_interval": 2} | config
    model, config = utils.quantize_model(
        utils.load_model(source, model_config=more)[0], config, 64, 8
    )
    utils.save_model(folder, model)
    utils.save_config(config, folder / "config.json")
    for fuse_moe in (True, False):  # the bound has room for rounding to 8 bits
        assert_matches(load(folder, device, fuse_moe=fuse_moe), twin.float().eval(), 0.06)
