"""The logits of every step of generate(), for each family with a chain and for some without."""

import pytest
import torch
from generating import FULL_OUTPUT, WIDE, forced, generate, left_padded, reference, step_errors
from models import EMBEDDINGS, LAYERS, QWEN_EXPERTS, dequantized, load, save_model
from test_families import FAMILIES as LOADED
from test_families import LOCAL_EXPERTS, QWEN_SHARED

STEPS = {"max_new_tokens": 12, "eos_token_id": None}
WINDOWS = {"sliding_window": 9, "layer_types": ["sliding_attention", "full_attention"]}
LLAMA3 = {
    "rope_type": "llama3",
    "rope_theta": 500.0,
    "factor": 8.0,
    "low_freq_factor": 1.0,
    "high_freq_factor": 4.0,
    "original_max_position_embeddings": 16,
}
# With every expert chosen, no near tie between two of them decides a comparison.
ALL = {"num_experts_per_tok": 4}
CHAINED = {
    "llama": {"attention_bias": True, "mlp_bias": True, "rope_parameters": LLAMA3},
    "mistral": {"sliding_window": 9},
    "ministral": WINDOWS,
    "mixtral": LOCAL_EXPERTS | ALL,
    "qwen2": WINDOWS | {"use_sliding_window": True},
    "qwen2_moe": QWEN_SHARED | ALL | {"mlp_only_layers": [0]},
    "qwen3": {"head_dim": 96},
    "qwen3_moe": QWEN_EXPERTS | ALL,
    "gemma3_text": WINDOWS | {"query_pre_attn_scalar": 100, "head_dim": 256},
    "gpt_oss": LOCAL_EXPERTS | ALL | WINDOWS,
}
OTHERS = {
    "phi3": {},
    "gemma2": WINDOWS,
    "starcoder2": {"sliding_window": 9},
    "deepseek_v3": LOADED["deepseek_v3"][0] | ALL | {"n_group": 1},
    "qwen3_next": LOADED["qwen3_next"][0] | ALL,
}


def assert_as_close_as_transformers(model, way, folder, scratch, lengths=((7, 7), (14, 3, 8))):
    exact, rounded = (
        dequantized(folder, scratch, dtype).to(model.device)
        for dtype in (torch.float32, model.dtype)
    )
    for rows in lengths:
        inputs = left_padded(model.device, *rows)
        run = generate(model, way, **inputs, **STEPS, **FULL_OUTPUT)
        truth, theirs = (
            x.generate(**inputs, **forced(run.sequences), eos_token_id=None)
            for x in (exact, rounded)
        )
        ours, theirs = step_errors(run, truth), step_errors(theirs, truth)
        print(f"from f32: {ours.mean():.2%}, worst {ours.max():.2%}; theirs {theirs.mean():.2%}")
        # The model's own pass rounds as often as transformers does, so it is closer only by luck.
        assert ours.mean() <= (1.05 if way == "chain" else 1.25) * theirs.mean()
        assert ours.max() <= 1.5 * theirs.max()


@pytest.mark.parametrize("model_type", CHAINED)
def test_family_with_a_chain(device, tmp_path, model_type):
    folder = save_model(tmp_path / "model", model_type, **WIDE | CHAINED[model_type])
    assert_as_close_as_transformers(load(folder, device), "chain", folder, tmp_path)


VARIANTS = {
    "float16": (LAYERS, {"dtype": "float16"}),
    "unjoined": (LAYERS, {"join": False}),
    "plain attention": (r"mlp\.\w+_proj$", {}),
    "packed embeddings": (f"{LAYERS}|{EMBEDDINGS}", {}),
}


@pytest.mark.parametrize("variant", VARIANTS)
def test_chain_of_other_layers(device, tmp_path, variant):
    quantized, options = VARIANTS[variant]
    folder = save_model(tmp_path / "model", "gemma3_text", quantized, **WIDE | WINDOWS)
    assert_as_close_as_transformers(load(folder, device, **options), "chain", folder, tmp_path)


@pytest.mark.parametrize("model_type", OTHERS)
def test_family_without_a_chain(device, tmp_path, model_type):
    folder = save_model(tmp_path / "model", model_type, **OTHERS[model_type])
    assert_as_close_as_transformers(load(folder, device), "forward", folder, tmp_path)


def test_gemma_with_an_image(device, tmp_path):
    vision = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 1}
    vision |= {"num_attention_heads": 2, "image_size": 8, "patch_size": 2}
    settings = {"vision_config": vision, "mm_tokens_per_image": 4, "image_token_index": 255}
    text = r"language_model.*_proj$"
    folder = save_model(tmp_path, "gemma3", text, text_config=WIDE | WINDOWS, **settings)
    model, inputs = load(folder, device), left_padded(device, 8)
    inputs["input_ids"].clamp_(max=254)
    image = {"pixel_values": torch.randn(1, 3, 8, 8, device=device).bfloat16()}
    image["token_type_ids"] = torch.tensor([[0, 1, 1, 1, 1, 0, 0, 0]], device=device)
    image["input_ids"] = inputs["input_ids"].masked_fill(image["token_type_ids"] == 1, 255)
    for given in (inputs, inputs | image):
        run = generate(model, "chain", **given, **STEPS, **FULL_OUTPUT)
        expected = reference(model, **given, **forced(run.sequences), eos_token_id=None)
        assert step_errors(run, expected).max() < 0.03


def test_eager_attention_is_captured(device, tmp_path):
    folder = save_model(tmp_path / "model", "gemma2", **WINDOWS)
    model = load(folder, device, attn_implementation="eager")
    assert model.config._attn_implementation == "eager"
    inputs = left_padded(device, 14, 3)
    run = generate(model, "forward", **inputs, **STEPS, **FULL_OUTPUT)
    expected = reference(model, **inputs, **forced(run.sequences), eos_token_id=None)
    assert step_errors(run, expected).max() < 0.03
