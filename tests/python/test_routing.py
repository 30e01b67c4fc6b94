"""Every routing that the checkpoint reader knows, against the block that transformers runs.

The f64 reference stands for the kernels, which the gpu suite holds to it. It is exact enough to
show any wrong rule, and it compiles nothing.
"""

import json
import subprocess

import mircuda
import pytest
import torch
from mircuda._command import PROGRAM
from models import edit_config, edit_tensors
from quantizer import MAX_TOKENS, error
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

HIDDEN, EXPERTS, TOP_K, TOKENS, WORDS = 64, 16, 3, 64, 32

# A model gets those that its config has.
SIZES = dict.fromkeys(("hidden_size", "out_hidden_size"), HIDDEN)
SIZES |= dict.fromkeys(("num_experts", "num_local_experts", "n_routed_experts"), EXPERTS)
SIZES |= dict.fromkeys(("num_experts_per_tok", "num_experts_per_token", "top_k_experts"), TOP_K)
SIZES |= dict.fromkeys(("num_attention_heads", "num_key_value_heads", "num_heads"), 2)
SIZES |= dict.fromkeys(("linear_num_key_heads", "linear_num_value_heads", "index_n_heads"), 2)
SIZES |= dict.fromkeys(("intermediate_size", "moe_intermediate_size", "vocab_size"), WORDS)
SIZES |= dict.fromkeys(("shared_expert_intermediate_size", "shared_intermediate_size"), 48)
SIZES |= dict.fromkeys(("q_lora_rank", "kv_lora_rank", "o_lora_rank"), 16)
SIZES |= {"moe_num_experts": EXPERTS, "moe_k": TOP_K, "moe_shared_expert_intermediate_size": 48}
SIZES |= {"num_hidden_layers": 1, "depth": 1, "pad_token_id": 0, "first_k_dense_replace": 0}
SIZES |= {"projection_intermediate_size": 16, "projector_hidden_size": 16}

# What a config may leave to the model's defaults.
OPTIONAL = """norm_topk_prob moe_renormalize routed_scaling_factor n_group num_expert_group
    topk_group topk_method scoring_func swiglu_limit swiglu_alpha moe_norm_min hidden_act"""

NORM, NO_NORM = {"norm_topk_prob": True}, {"norm_topk_prob": False}
SCALE, LIMIT = {"routed_scaling_factor": 3.0}, {"swiglu_limit": 1.5}
GROUPS = {"n_group": 4, "topk_group": 2} | SCALE
V3 = GROUPS | NO_NORM | {"n_shared_experts": 2}
SPARSE = {"mlp_layer_types": ["sparse"]}

# What a one-layer model needs, and routing settings other than its defaults.
FAMILIES = {
    "mixtral": ({}, {}),
    "minimax": ({}, {}),
    "minimax_m2": ({}, {}),
    "minimax_m3_vl": (SPARSE, SCALE | LIMIT),
    "granitemoe": ({}, {}),
    "granitemoeshared": ({}, {}),
    "granitemoehybrid": ({"layer_types": ["attention"], "mamba_n_heads": 2}, {}),
    "granitemoe_swa": ({}, {}),
    "olmoe": ({}, NORM),
    "flex_olmo": ({}, NORM),
    "mellum": ({}, NO_NORM),
    "qwen2_moe": ({}, NORM),
    "qwen3_moe": ({}, NORM),
    "qwen3_next": ({}, NO_NORM),
    "qwen3_vl_moe": ({}, {}),
    "qwen3_5_moe": ({}, {}),
    "qwen3_5_moe_text": ({}, {}),
    "qwen4_exp": ({}, NO_NORM),
    "ernie4_5_moe": ({"moe_layer_start_index": 0}, {"moe_num_shared_experts": 0}),
    "mistral4": ({}, V3),
    "deepseek_v2": (
        {"n_group": 4, "topk_group": 1},
        GROUPS | {"topk_method": "group_limited_greedy"},
    ),
    "deepseek_v3": ({}, V3),
    "deepseek_v32": ({}, V3),
    "deepseek_v4": ({"mlp_layer_types": ["moe"], "o_groups": 2}, SCALE | LIMIT),
    "kimi_k25": ({}, V3),
    "kimi_linear": (SPARSE, {"num_expert_group": 4, "topk_group": 2, "moe_renormalize": False}),
    "glm4_moe": ({}, V3),
    "glm4_moe_lite": (SPARSE, V3),
    "glm4v_moe": ({}, V3),
    "glm_moe_dsa": (SPARSE, V3),
    "glm5_next": (SPARSE, V3 | LIMIT),
    "dots1": ({"n_shared_experts": 1}, GROUPS | NORM),
    "solar_open": ({}, V3),
    "exaone_moe": (SPARSE, GROUPS | NO_NORM | {"num_shared_experts": 2}),
    "nemotron_h": ({"layers_block_type": ["moe"]}, GROUPS | NO_NORM),
    "llama4_text": ({"intermediate_size_mlp": 16}, {}),
    "gpt_oss": ({}, {}),
}


def shrunk(config):
    return {key: size for key, size in SIZES.items() if key in config.to_dict()}


def save_block(folder, model_type, settings):
    """Saves a model of one layer, and returns its block."""
    usual = AutoConfig.for_model(model_type)
    if sees := hasattr(usual, "vision_config"):
        settings = {"text_config": shrunk(usual.text_config) | settings}
        settings["vision_config"] = shrunk(usual.vision_config)
    config = AutoConfig.for_model(model_type, **shrunk(usual) | settings)
    kind = AutoModelForImageTextToText if sees or model_type == "mistral4" else AutoModelForCausalLM
    model = kind.from_config(config, experts_implementation="eager")
    (block,) = (module for module in model.modules() if hasattr(module, "experts"))
    for name, tensor in block.state_dict().items():
        if name.endswith("tid2eid"):
            tensor.copy_(torch.rand(WORDS, EXPERTS).topk(TOP_K).indices)
        else:
            # A choice bias then changes choices, and gate and up go beyond every limit.
            wide = "expert" in name and "shared_expert_gate" not in name
            tensor.copy_((torch.randn(tensor.shape) * (1 if wide else 0.2)).bfloat16())
    model.bfloat16().save_pretrained(folder)
    return block.float().eval().requires_grad_(False)


def run(block, *inputs):
    output = block(*inputs)
    return (output[0] if isinstance(output, tuple) else output).view_as(inputs[0])


def apply_reference(folder, input):
    (path,) = mircuda.Checkpoint(folder).blocks
    files = folder.parent / "input.safetensors", folder.parent / "output.safetensors"
    save_file({"input": input}, files[0])
    arguments = ("--input", files[0], "--output", files[1], "--reference")
    subprocess.run([PROGRAM, "apply", folder, path, *arguments], check=True)
    return load_file(files[1])["output"]


def without_options(config):
    return {key: value for key, value in config.items() if key not in OPTIONAL.split()}


def leave_to_defaults(folder):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text(), object_hook=without_options)))


@pytest.mark.parametrize("model_type", FAMILIES)
@pytest.mark.parametrize("defaults", [True, False])
def test_reader_and_reference_route_as_the_model(tmp_path, model_type, defaults):
    needed, changed = FAMILIES[model_type]
    folder, input = tmp_path / "model", torch.randn(1, TOKENS, HIDDEN)
    block = save_block(folder, model_type, needed if defaults else needed | changed)
    if defaults:
        leave_to_defaults(folder)
    output = apply_reference(folder, input)
    assert error(output, run(block, input)) < 1e-5

    # The comparison would have shown a lost setting or choice bias.
    if not defaults and changed.keys() & OPTIONAL.split():
        usual = save_block(tmp_path / "usual", model_type, needed | without_options(changed))
        usual.load_state_dict(block.state_dict())
        assert error(output, run(usual, input)) > 1e-2
    for name, tensor in block.state_dict().items():
        if name.endswith("e_score_correction_bias"):
            tensor.zero_()
            assert error(output, run(block, input)) > 1e-2


def layer(block, device, **options):
    return mircuda.MoE(block, device=device, max_tokens=MAX_TOKENS, **options)


def test_deepseek_v4_runs_fused(device, tmp_path):
    needed, changed = FAMILIES["deepseek_v4"]
    theirs = save_block(tmp_path, "deepseek_v4", needed | changed)
    checkpoint = mircuda.Checkpoint(tmp_path)
    block = checkpoint.block(*checkpoint.blocks)
    assert (block.scoring, block.activation) == ("sqrt_softplus", "clamped_silu")

    # Only tokens whose last chosen expert is clearly ahead of the next.
    input = torch.randn(TOKENS, HIDDEN).bfloat16()
    ranks = theirs.gate.score_fn(theirs.gate(input.float())[0]) + block.choice_bias
    last, following = ranks.topk(TOP_K + 1).values[:, -2:].T
    input = input[None, last - following > 0.02]
    assert input.shape[1] > TOKENS // 2
    assert error(layer(block, device)(input.to(device)), run(theirs, input.float())) < 1e-2


@pytest.mark.parametrize("transposed", [False, True])
def test_fused_fp8_stacks(device, tmp_path, transposed):
    """Qwen3-VL's releases have them as [experts, inputs, outputs], and their scales likewise."""
    folder, size = tmp_path / "model", 32
    theirs = save_block(folder, "qwen3_vl_moe", {})
    (path,) = mircuda.Checkpoint(folder).blocks

    def quantize(tensors):
        for name, weight in theirs.experts.named_parameters():
            codes = weight.to(torch.float8_e4m3fn)
            scales = torch.rand(EXPERTS, *(x // size for x in weight.shape[1:])) + 0.25
            weight.copy_(
                codes.float() * scales.repeat_interleave(size, 1).repeat_interleave(size, 2)
            )
            for suffix, x in (("", codes), ("_scale_inv", scales)):
                tensors[f"{path}.experts.{name}{suffix}"] = (x.mT if transposed else x).contiguous()

    edit_tensors(folder, quantize)
    edit_config(
        folder, quantization_config={"quant_method": "fp8", "weight_block_size": [size] * 2}
    )
    input = torch.randn(1, MAX_TOKENS, HIDDEN).bfloat16()
    expected = run(theirs, input.float())
    assert error(apply_reference(folder, input), expected) < 1e-5
    ours = layer(mircuda.Checkpoint(folder).block(path), device)
    assert error(ours(input.to(device)), expected) < 1e-2


def test_a_hashed_block_starts_from_ids(device, tmp_path):
    settings = FAMILIES["deepseek_v4"][0] | {"mlp_layer_types": ["hash_moe"]}
    theirs = save_block(tmp_path, "deepseek_v4", settings)
    checkpoint = mircuda.Checkpoint(tmp_path)
    block = checkpoint.block(*checkpoint.blocks)
    with pytest.raises(mircuda.UnsupportedError, match="must start from ids"):
        layer(block, device)

    input, tokens = torch.randn(1, 5, HIDDEN).bfloat16(), torch.randint(WORDS, (1, 5))
    ids, weights = block.token_experts[tokens].int(), theirs.gate(input.float(), tokens)[1][None]
    ours = layer(block, device, start="ids")
    output = ours(input.to(device), ids=ids.to(device), weights=weights.to(device))
    assert error(output, run(theirs, input.float(), tokens)) < 1e-2


def test_an_unknown_family_runs_from_its_own_router(device, tmp_path):
    theirs = save_block(tmp_path, "granitemoe_swa", {})
    edit_config(tmp_path, model_type="novel")
    checkpoint = mircuda.Checkpoint(tmp_path)
    with pytest.raises(mircuda.UnsupportedError, match='routing of "novel"'):
        checkpoint.block(*checkpoint.blocks)

    experts = checkpoint.experts(*checkpoint.blocks, gate_rows="first")
    ours = layer(
        mircuda.Block(experts=experts, top_k=TOP_K, renormalize=False), device, start="ids"
    )
    input = torch.randn(5, HIDDEN).bfloat16()
    _, weights, ids = theirs.router(input.float())
    output = ours(input.to(device), ids=ids.int().to(device), weights=weights.to(device))
    assert error(output, theirs.experts(input.float(), ids, weights)) < 1e-2
