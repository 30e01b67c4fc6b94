"""Tiny transformers models, saved as quantized checkpoints beside their dequantized twins."""

import json
import re
import shutil

import mircuda
import quantizer
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig, AutoModelForCausalLM

VOCABULARY = 256
LAYERS = r"_proj\w*$|\.w[123]$|\.c_(attn|fc)$"
EMBEDDINGS = r"embed_tokens$|lm_head$"
SIZES = {
    "vocab_size": VOCABULARY,
    "hidden_size": 128,
    "intermediate_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "initializer_range": 0.05,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
QWEN_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 128}


def edit_config(folder, **changes):
    path = folder / "config.json"
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(folder, edit):
    path = folder / "model.safetensors"
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    edit(tensors)
    save_file(tensors, path, {"format": "pt"})


def save_model(folder, model_type, quantized=LAYERS, **settings):
    """Quantizes the matrices whose module paths match `quantized`."""
    torch.manual_seed(0)
    if "text_config" in settings:
        settings["text_config"] = SIZES | settings["text_config"]
    else:
        settings = SIZES | settings
    model = AutoModelForCausalLM.from_config(AutoConfig.for_model(model_type, **settings))
    for name, tensor in model.state_dict().items():
        if name.endswith("bias") or tensor.ndim == 1:  # or a lost one would not show
            tensor += torch.randn_like(tensor) / 10
    model.bfloat16().save_pretrained(folder)
    return quantize_model(folder, quantized)


def quantize_model(folder, quantized=LAYERS):
    def quantize(tensors):
        for name, weight in list(tensors.items()):
            path = name.removesuffix(".weight")
            if path != name and weight.ndim == 2 and re.search(quantized, path):
                parts = (f"{path}.{part}" for part in ("weight", "scales", "biases"))
                tensors.update(zip(parts, quantizer.quantize(weight), strict=True))

    edit_tensors(folder, quantize)
    edit_config(folder, quantization={"bits": 4, "group_size": quantizer.GROUP})
    return folder


def quantized_paths(tensors):
    return [name.removesuffix(".scales") for name in tensors if name.endswith(".scales")]


def dequantized(folder, scratch, dtype=torch.float32):
    """The same model, loaded by transformers alone."""
    bits = json.loads((folder / "config.json").read_text())["quantization"]["bits"]

    def dequantize(tensors):
        for path in quantized_paths(tensors):
            parts = (tensors.pop(f"{path}.{part}") for part in ("weight", "scales", "biases"))
            tensors[f"{path}.weight"] = quantizer.dequantize(*parts, bits)

    twin = scratch / f"dequantized {dtype}"  # an earlier one may still have its file mapped
    shutil.copytree(folder, twin, ignore=shutil.ignore_patterns("*.index.json"), dirs_exist_ok=True)
    edit_tensors(twin, dequantize)
    edit_config(twin, quantization=None, quantization_config=None)
    model, report = AutoModelForCausalLM.from_pretrained(
        twin, dtype=dtype, experts_implementation="eager", output_loading_info=True
    )
    assert not any(report.values())
    return model.requires_grad_(False)


def convert_to_awq(folder, scratch):
    """Rewrites a saved model with every zero point at 8, and returns its dequantized twin."""

    def center(tensors):
        for path in quantized_paths(tensors):
            tensors[f"{path}.biases"] = -8 * tensors[f"{path}.scales"]

    def repack(tensors):
        for path in quantized_paths(tensors):
            codes = quantizer.unpack(tensors.pop(f"{path}.weight")).T
            groups = tensors.pop(f"{path}.biases").T
            tensors[f"{path}.qweight"] = quantizer.pack_awq(codes)
            tensors[f"{path}.qzeros"] = quantizer.pack_awq(torch.full(groups.shape, 8))
            tensors[f"{path}.scales"] = tensors[f"{path}.scales"].T.contiguous()

    edit_tensors(folder, center)
    twin = dequantized(folder, scratch)
    edit_tensors(folder, repack)
    settings = {"quant_method": "awq", "bits": 4, "group_size": quantizer.GROUP, "version": "gemm"}
    edit_config(folder, quantization=None, quantization_config=settings | {"zero_point": False})
    return twin


def load(folder, device, **options):
    defaults = {"device_map": device, "max_tokens": quantizer.MAX_TOKENS, "progress": False}
    return mircuda.from_pretrained(folder, **defaults | options)


def prompt(*shape):
    return torch.randint(3, VOCABULARY, shape)


def assert_logits_match(model, folder, scratch, ids):
    """Within 2% of dequantized weights in the same type, or as close to f32 as those are."""
    ids = ids.to(model.device)
    logits = model(ids).logits
    same_type, exact = (
        dequantized(folder, scratch, dtype).to(model.device)(ids).logits
        for dtype in (model.dtype, torch.float32)
    )
    apart = quantizer.error(logits, same_type)
    ours, theirs = quantizer.error(logits, exact), quantizer.error(same_type, exact)
    print(f"{apart:.2%} from dequantized weights; from f32 {ours:.2%}, and they {theirs:.2%}")
    assert apart <= 0.02 or ours <= theirs
