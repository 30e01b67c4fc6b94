"""Tiny models as GGUF files, by the writer, names and quantizers of llama.cpp's Python package."""

import gguf
import torch
from models import SIZES, VOCABULARY
from transformers import AutoConfig, AutoModelForCausalLM

TYPES = gguf.GGMLQuantizationType
ARCHITECTURES = {
    "llama": "llama",
    "mixtral": "llama",
    "granite": "granite",
    "qwen2": "qwen2",
    "qwen2_moe": "qwen2moe",
    "qwen3": "qwen3",
    "qwen3_moe": "qwen3moe",
    "gemma3_text": "gemma3",
    "gpt_oss": "gpt-oss",
}
KEYS = {
    "max_position_embeddings": "context_length",
    "hidden_size": "embedding_length",
    "num_hidden_layers": "block_count",
    "intermediate_size": "feed_forward_length",
    "num_attention_heads": "head_count",
    "num_key_value_heads": "head_count_kv",
    "head_dim": "key_length",
    "rms_norm_eps": "layer_norm_rms_eps",
    "num_local_experts": "expert_count",
    "num_experts": "expert_count",
    "num_experts_per_tok": "expert_used_count",
    "moe_intermediate_size": "expert_feed_forward_length",
    "shared_expert_intermediate_size": "expert_shared_feed_forward_length",
    "sliding_window": "sliding_window",
    "logits_scaling": "logit_scale",
    "residual_multiplier": "residual_scale",
    "embedding_multiplier": "embedding_scale",
    "attention_multiplier": "attention_scale",
}
END_OF_TURN = 7


def tiny_model(model_type, **settings):
    torch.manual_seed(0)
    config = AutoConfig.for_model(model_type, **SIZES | {"head_dim": 64} | settings)
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager")
    for name, tensor in model.state_dict().items():
        if name.endswith("bias") or tensor.ndim == 1:  # or a lost one would not show
            tensor += torch.randn_like(tensor) / 10
    for tensor in model.requires_grad_(False).parameters():
        tensor.copy_(tensor.bfloat16())
    return model.eval()


def _add_rope(writer, model):
    ropes = model.config.rope_parameters
    rope = ropes.get("full_attention", ropes)
    writer.add_rope_freq_base(rope["rope_theta"])
    if rope["rope_type"] == "llama3":
        size = model.config.head_dim
        unscaled = rope["rope_theta"] ** -(torch.arange(0, size, 2) / size)
        scaled = type(model.model.rotary_emb)(model.config).inv_freq
        writer.add_tensor("rope_freqs.weight", (unscaled / scaled).numpy())
    elif rope["rope_type"] != "default":
        writer.add_rope_scaling_type(gguf.RopeScalingType(rope["rope_type"]))
        writer.add_rope_scaling_factor(rope["factor"])
        if length := rope.get("original_max_position_embeddings"):
            writer.add_rope_scaling_orig_ctx_len(length)


def _views(model):
    """Each tensor as the converter cuts it."""
    for name, x in model.named_parameters():
        path, _, leaf = name.rpartition(".")
        if not path.endswith(".experts"):
            yield name + ".weight" * (leaf == "sinks"), x.squeeze(0)
            continue
        is_oss, kind = model.config.model_type == "gpt_oss", "bias" if x.ndim == 2 else "weight"
        x = x.mT if is_oss and kind == "weight" else x
        if leaf.startswith("down"):
            yield f"{path}.down_proj.{kind}", x
        else:
            gate, up = (x[:, ::2], x[:, 1::2]) if is_oss else x.chunk(2, 1)
            yield from ((f"{path}.gate_proj.{kind}", gate), (f"{path}.up_proj.{kind}", up))


def _type_of(name, architecture):
    """Mixed as in llama.cpp's recipes."""
    if "norm" in name or "_inp" in name or "sinks" in name or name.endswith(".bias"):
        return TYPES.F32
    if "_exps" in name and architecture == "gpt-oss":
        return TYPES.MXFP4
    return TYPES.Q8_0 if any(x in name for x in ("attn_v", "_down", "embd")) else TYPES.Q5_0


def save_gguf(path, model, edit=None, quantize=True, **options):
    """Leaves the model with the file's weights. `edit` may add keys and tensors to the writer."""
    config = model.config
    architecture = ARCHITECTURES[config.model_type]
    writer = gguf.GGUFWriter(path, architecture, **options)
    for setting, key in KEYS.items():
        if value := vars(config).get(setting):
            getattr(writer, f"add_{key}")(value)
    writer.add_token_list(["<|im_end|>" if x == END_OF_TURN else f"{x}" for x in range(VOCABULARY)])
    writer.add_eos_token_id(config.eos_token_id)
    _add_rope(writer, model)
    number = next(x for x, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names = gguf.get_tensor_name_map(number, config.num_hidden_layers)
    for name, x in _views(model):
        name = names.get_name(name, (".weight", ".bias"))
        kind = _type_of(name, architecture) if quantize else TYPES.F32
        data = gguf.quantize(x.contiguous().numpy().copy(), kind)
        x.copy_(torch.from_numpy(gguf.dequantize(data, kind)))
        if architecture in ("llama", "granite") and any(f"attn_{y}." in name for y in "qk"):
            halves = data.reshape(-1, 2, config.head_dim // 2, *data.shape[1:])
            data = halves.swapaxes(1, 2).reshape(data.shape)
        if architecture == "gemma3" and "norm" in name:
            data = data + 1
        writer.add_tensor(name, data, raw_dtype=kind)
    if edit:
        edit(writer)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path
