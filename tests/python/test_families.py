"""Every family whose layers are joined, or whose MoE block is replaced, against transformers."""

import pytest
import torch
from models import EMBEDDINGS, LAYERS, QWEN_EXPERTS, dequantized, load, prompt, save_model

LOCAL_EXPERTS = {"num_local_experts": 4, "num_experts_per_tok": 2}
ROUTED = {
    "n_routed_experts": 4,
    "num_experts_per_tok": 2,
    "moe_intermediate_size": 128,
    "n_shared_experts": 1,
    "routed_scaling_factor": 2.5,
    "n_group": 2,
    "topk_group": 1,
}
DEEPSEEK = ROUTED | {"first_k_dense_replace": 1}
LATENT = {
    "kv_lora_rank": 64,
    "q_lora_rank": 64,
    "qk_rope_head_dim": 32,
    "qk_nope_head_dim": 32,
    "v_head_dim": 32,
    "num_key_value_heads": 4,
}
QWEN_SHARED = QWEN_EXPERTS | {"shared_expert_intermediate_size": 128}

# The settings, and the kinds of module that must come out.
JOINED, MIXED = {"Projection", "GatedMlp"}, {"Projection", "MoE"}
FAMILIES = {
    "llama": ({"attention_bias": True, "mlp_bias": True}, JOINED),
    "mistral": ({}, JOINED),
    "qwen2": ({}, JOINED),
    "qwen3": ({}, JOINED),
    "gemma2": ({}, JOINED),
    "gemma3_text": ({}, JOINED | {"ScaledEmbedding"}),
    "phi3": ({}, {"Linear"}),
    "mixtral": (LOCAL_EXPERTS, MIXED),
    "qwen2_moe": (QWEN_SHARED | {"mlp_only_layers": [0]}, JOINED | MIXED),
    "qwen3_moe": (QWEN_EXPERTS | {"mlp_only_layers": [0]}, JOINED | MIXED),
    "qwen3_next": (QWEN_SHARED | {"layer_types": ["linear_attention", "full_attention"]}, {"MoE"}),
    "deepseek_v2": (DEEPSEEK | LATENT | {"topk_method": "greedy"}, {"GatedMlp", "MoE"}),
    "deepseek_v3": (DEEPSEEK | LATENT, {"GatedMlp", "MoE"}),
    "glm4_moe": (DEEPSEEK, JOINED | MIXED),
    "nemotron_h": (
        ROUTED
        | {"layers_block_type": ["attention", "moe"], "moe_shared_expert_intermediate_size": 128},
        {"MoE"},
    ),
    "gpt_oss": (LOCAL_EXPERTS, MIXED),
    "llama4_text": (
        LOCAL_EXPERTS | {"intermediate_size_mlp": 128, "interleave_moe_layer_step": 2},
        JOINED | MIXED,
    ),
    "gemma4_text": (
        {
            "enable_moe_block": True,
            "num_experts": 4,
            "top_k_experts": 2,
            "moe_intermediate_size": 128,
            "global_head_dim": 32,
            "hidden_size_per_layer_input": 0,
        },
        JOINED | MIXED,
    ),
}


@pytest.mark.parametrize("model_type", FAMILIES)
def test_family(device, tmp_path, model_type):
    settings, kinds = FAMILIES[model_type]
    folder = save_model(tmp_path / "model", model_type, f"{LAYERS}|{EMBEDDINGS}", **settings)
    model, ids = load(folder, device), prompt(2, 7)
    assert kinds <= {type(module).__name__ for module in model.modules()}
    logits = model(ids.to(device)).logits.float().cpu()
    expected = dequantized(folder, tmp_path)(ids).logits
    # The median, as rounding may send a token with a near tie to another expert.
    errors = torch.linalg.norm(logits - expected, dim=-1) / torch.linalg.norm(expected, dim=-1)
    assert errors.median() < 0.03
