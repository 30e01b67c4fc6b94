"""A tiny model of every type in the installed transformers that has experts."""

import re
import shutil
from pathlib import Path

import quantizer
import torch
import transformers
from models import edit_config, edit_tensors
from transformers import AutoConfig
from transformers.models.auto import modeling_auto
from transformers.models.auto.configuration_auto import model_type_to_module_name

HIDDEN, WIDTH = 128, 192  # so that no stack of experts looks like its transpose


def _settings(**names_by_value):
    return {name: int(x[1:]) for x, names in names_by_value.items() for name in names.split()}


# A config gets those that it has.
SMALL = _settings(
    _0="pad_token_id num_nextn_predict_layers num_kv_shared_layers",
    _1="""bos_token_id first_k_dense_replace num_dense_layers topk_group depth n_shared_experts
        n_groups mamba_n_groups""",
    _2="""eos_token_id num_hidden_layers num_layers n_layers num_experts_per_tok top_k_experts moe_k
        moe_topk n_group o_groups""",
    _4="""num_attention_heads num_key_value_heads num_heads n_heads num_experts num_local_experts
        n_routed_experts moe_num_experts linear_num_key_heads linear_num_value_heads index_n_heads
        linear_num_heads swa_num_attention_heads swa_num_key_value_heads""",
    _8="mamba_n_heads mamba_num_heads",
    _16="mamba_d_state ssm_state_size mamba_chunk_size chunk_size",
    _32="""head_dim global_head_dim qk_rope_head_dim qk_nope_head_dim v_head_dim linear_key_head_dim
        linear_value_head_dim linear_head_dim mamba_head_dim kv_channels swa_head_dim""",
    _64="kv_lora_rank q_lora_rank o_lora_rank index_head_dim hidden_size_per_layer_input",
    _128="hidden_size d_model out_hidden_size",
    _192="""intermediate_size moe_intermediate_size shared_expert_intermediate_size
        intermediate_size_mlp shared_intermediate_size moe_shared_expert_intermediate_size
        dense_intermediate_size ffn_hidden_size expert_ffn_hidden_size""",
    _256="vocab_size vocab_size_per_layer_input",
) | {"initializer_range": 0.05, "enable_moe_block": True}

# For the config, or the part of one, with that model_type.
_SECOND_SPARSE = {"mlp_layer_types": ["dense", "sparse"]}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"]}
_ROPE = {"rope_type": "default", "rope_theta": 1e4}
SPECIAL = {
    "dbrx": {
        "attn_config": {"kv_n_heads": 4, "rope_theta": 1e4, "clip_qkv": 8},
        "ffn_config": {"hidden_size": HIDDEN, "ffn_hidden_size": WIDTH},
    },
    "deepseek_ocr2_sam_vision_model": {"mlp_dim": 64, "downsample_channels": [64, HIDDEN]},
    "deepseek_ocr2_text": _SECOND_SPARSE,
    "diffusion_gemma": {
        "vision_config": {"model_type": "gemma4_vision"}
        | _settings(
            _1="num_hidden_layers", _64="hidden_size intermediate_size position_embedding_size"
        ),
        "canvas_length": 8,
    },
    "ernie4_5_vl_moe_text": {
        "moe_intermediate_size": [WIDTH, WIDTH],
        "rope_parameters": _ROPE | {"mrope_section": [6, 6, 4]},
    },
    "glm4v_moe_text": {"rope_parameters": _ROPE | {"mrope_section": [2, 3, 3]}},
    "glm5_next_text": _SECOND_SPARSE | _HYBRID | {"qk_rope_head_dim": 0, "head_dim": 0},
    "granitemoehybrid": {"layer_types": ["mamba", "attention"]},
    "inkling_vision": {"patch_size": 2, "n_layers": 4, "text_hidden_size": HIDDEN},
    "inkling_audio": {"text_hidden_size": HIDDEN},
    "kimi_linear": _HYBRID | {"num_experts_per_token": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"]},
    "longcat_flash": {"zero_expert_num": 2, "num_layers": 1},
    "mimo_v2_flash": {"num_key_value_heads": 2},
    "mistral4": {"head_dim": 64},
    "qwen3_5_moe_text": _HYBRID,
    "qwen3_next": _HYBRID,
    "qwen4_exp_text": _HYBRID
    | _settings(
        _1="indexer_kv_heads",
        _2="indexer_compress_ratio",
        _4="indexer_n_heads",
        _32="indexer_head_dim indexer_budget",
    ),
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "qwen3_omni_moe_audio_encoder": {"encoder_layers": 1, "encoder_attention_heads": 4},
    "step3p5": _SECOND_SPARSE | {"sliding_window": 16, "share_expert_dim": WIDTH},
    "zaya": {"num_experts_per_tok": 1},
}


def _has_experts(model_type):
    model_type = {"kimi_k25": "deepseek_v3"}.get(model_type, model_type)  # its language model
    name = model_type_to_module_name(model_type)
    source = Path(transformers.__file__).parent / "models" / name / f"modeling_{name}.py"
    return source.exists() and re.search(r"^class \w+Experts\(", source.read_text(), re.MULTILINE)


_CLASSES = {
    **modeling_auto.MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING_NAMES,
    **modeling_auto.MODEL_FOR_CAUSAL_LM_MAPPING_NAMES,
}
CLASSES = {name: kind for name, kind in sorted(_CLASSES.items()) if _has_experts(name)}


def _shrink(config):
    known = config.to_dict()
    settings = {name: x for name, x in SMALL.items() if name in known}
    for name in config.sub_configs:
        if (part := getattr(config, name, None)) is not None:
            settings[name] = _shrink(part) | {"model_type": part.model_type}
    return settings | SPECIAL.get(config.model_type, {})


def tiny_model(model_type, **settings):
    torch.manual_seed(0)
    config = AutoConfig.for_model(
        model_type, **_shrink(AutoConfig.for_model(model_type)) | settings
    )
    kind = getattr(transformers, CLASSES[model_type])
    config = config if isinstance(config, kind.config_class) else config.get_text_config()
    with torch.device("meta"):
        assert kind(config).num_parameters() < 2e7, "SMALL lacks a size of this model"
    model = kind(config)
    for name, tensor in model.state_dict().items():
        if name.endswith("tid2eid"):  # DeepSeek V4's experts for each token
            tensor.copy_(torch.rand(len(tensor), 4).argsort()[:, : tensor.shape[1]])
        elif re.search(r"(gate|router|wg)\.weight", name) and tensor.ndim == 2:
            tensor.normal_(std=0.1)  # some start at zero
        elif tensor.is_floating_point() and (name.endswith("bias") or tensor.ndim == 1):
            tensor += torch.randn_like(tensor) / 10
    return model.bfloat16()


_MATRICES = re.compile(r"(_proj\w*|\.w[123]|put_linear|embed_tokens\w*)\.weight$")
_STACKS = re.compile(r"(?<!shared_)experts\.(\w+_proj|w\d+_weight|fc\d\.weight|mlp\.\w1|mlp\.w2)$")


def _quantize(tensors, name, twin):
    """In MLX's format, under the names that the model's own checkpoints have."""
    weight, path = tensors.pop(name), name.removesuffix(".weight")
    inputs = WIDTH if re.search(r"down|w2|fc2|output", name) else HIDDEN
    turned = weight.ndim == 3 and weight.shape[2] != inputs
    rows = weight.mT if turned else weight
    parts = quantizer.quantize(rows.flatten(0, -2))
    for suffix, part in zip(("weight", "scales", "biases"), parts, strict=True):
        tensors[f"{path}.{suffix}"] = part.view(*rows.shape[:-1], -1)
    if f"{path}_bias" in tensors:
        tensors[f"{path}.bias"] = tensors.pop(f"{path}_bias")
    rounded = quantizer.dequantize(*parts).view(rows.shape)
    twin[name] = (rounded.mT if turned else rounded).contiguous()


def save_quantized(model_type, scratch, **settings):
    """Gives the checkpoint's folder, and its dequantized twin as transformers alone loads it."""
    model, folder, rounded = tiny_model(model_type, **settings), scratch / "quantized", {}
    model.save_pretrained(scratch / "twin")
    shutil.copytree(scratch / "twin", folder)

    def quantize(tensors):
        for name, x in list(tensors.items()):
            chosen = _MATRICES.search(name) or _STACKS.search(name)
            if chosen and x.ndim in (2, 3) and not x.shape[-1] % quantizer.GROUP:
                _quantize(tensors, name, rounded)

    edit_tensors(folder, quantize)
    edit_config(folder, quantization={"bits": 4, "group_size": quantizer.GROUP})
    edit_tensors(scratch / "twin", lambda tensors: tensors.update(rounded))
    twin, report = type(model).from_pretrained(
        scratch / "twin",
        dtype=torch.float32,
        experts_implementation="eager",
        output_loading_info=True,
    )
    assert not any(report.values())
    return folder, twin.requires_grad_(False)


def token_errors(output, expected):
    output = output.float().cpu().view_as(expected)
    return (output - expected).norm(dim=-1) / expected.norm(dim=-1).clamp_min(1e-9)
