"""Saves models in other formats. Each gives a layer's tensors, and the weights that they mean."""

import re
from copy import deepcopy

import torch
from models import LAYERS, edit_config, edit_tensors, save_model
from quantizer import GROUP, pack_awq
from safetensors.torch import save_file
from transformers import AutoModelForCausalLM

INT4 = {"bits": 4, "group_size": GROUP}


def pack(codes):
    return (codes.unflatten(1, (-1, 8)) << torch.arange(0, 32, 4)).sum(-1).int()


def round_to_int4(weight, groups=None):
    """Codes, scales and zero points, for columns that belong to these groups."""
    groups = torch.arange(weight.shape[1]) // GROUP if groups is None else groups
    shape = (len(weight), weight.shape[1] // GROUP)
    scales = (weight.abs().max() / 7 * (0.75 + torch.rand(shape) / 2)).half()
    zeros = torch.randint(7, 10, shape)
    codes = ((weight / scales[:, groups]).round().long() + zeros[:, groups]).clamp(0, 15)
    return codes, scales, zeros, (codes - zeros[:, groups]) * scales[:, groups].float()


def awq(weight):
    codes, scales, zeros, meant = round_to_int4(weight)
    return {"qweight": pack_awq(codes.T), "qzeros": pack_awq(zeros.T), "scales": scales.T}, meant


def gptq(weight):
    groups = torch.randperm(weight.shape[1]) // GROUP
    codes, scales, zeros, meant = round_to_int4(weight, groups)
    stored = {"qweight": pack(codes).T, "qzeros": pack(zeros.T - 1), "scales": scales.T}
    return stored | {"g_idx": groups.int()}, meant


def compressed(weight):
    codes, scales, zeros, meant = round_to_int4(weight)
    stored = {"packed": pack(codes), "scale": scales, "zero_point": pack(zeros.T).T}
    stored["shape"] = torch.tensor(weight.shape)
    return {f"weight_{name}": x for name, x in stored.items()}, meant


def fp8(weight):
    scales = weight.abs().max() / 200 * (1 + torch.rand([-(-x // 128) for x in weight.shape]))
    each = scales.repeat_interleave(128, 0).repeat_interleave(128, 1)
    each = each[: weight.shape[0], : weight.shape[1]]
    codes = (weight / each).to(torch.float8_e4m3fn)
    return {"weight": codes, "weight_scale_inv": scales}, codes.float() * each


def mxfp4(weight):
    values = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6])
    values, groups = torch.cat([values, -values]), weight.unflatten(-1, (-1, 32))
    powers = groups.abs().amax(-1, keepdim=True).log2().floor() - 2
    codes = (groups[..., None] / powers[..., None].exp2() - values).abs().argmin(-1)
    packed = (codes[..., ::2] | codes[..., 1::2] << 4).flatten(-2).byte()
    stored = {"weight_packed": packed, "weight_scale": (powers[..., 0] + 127).byte()}
    return stored, (values[codes] * powers.exp2()).flatten(-2)


SCHEME = {"num_bits": 4, "type": "int", "symmetric": False, "strategy": "group"}
GROUPS = {"all": {"targets": ["Linear"], "weights": SCHEME | {"group_size": GROUP}}}
FORMATS = {
    "awq": (awq, INT4 | {"zero_point": True}),
    "gptq": (gptq, INT4 | {"desc_act": True, "sym": False}),
    "compressed-tensors": (compressed, {"format": "pack-quantized", "config_groups": GROUPS}),
    "fp8": (fp8, {"activation_scheme": "dynamic", "weight_block_size": [128, 128]}),
}


def save_quantized(folder, model_type, format="awq", quantized=LAYERS, shuffled=False, **settings):
    """Gives the same model in f32, as transformers loads it from the weights that are meant."""
    save_model(folder, model_type, quantized="^$", **{"head_dim": 64} | settings)
    convert, quantization = FORMATS[format]
    stored = {}

    def dequantize(tensors):
        for name, weight in tensors.items():
            if shuffled:  # another model of the same shape
                weight = tensors[name] = weight[torch.randperm(len(weight))]
            path = name.removesuffix(".weight")
            if path != name and weight.ndim == 2 and re.search(quantized, path):
                parts, tensors[name] = convert(weight.float())
                stored.update({f"{path}.{part}": x.contiguous() for part, x in parts.items()})
            else:
                stored[name] = weight

    return replace_weights(folder, dequantize, stored, quantization | {"quant_method": format})


def replace_weights(folder, dequantize, stored, quantization):
    """Loads the twin from what `dequantize` leaves, and saves what it has put into `stored`."""
    edit_tensors(folder, dequantize)
    edit_config(folder, quantization=None)
    twin = AutoModelForCausalLM.from_pretrained(
        folder, dtype=torch.float32, experts_implementation="eager"
    )
    (folder / "model.safetensors").unlink()  # which the twin may still have mapped
    save_file(stored, folder / "model.safetensors")
    edit_config(folder, quantization_config=quantization)
    return twin.requires_grad_(False)


def save_gpt_oss(folder, **settings):
    """Its experts are stacked, with biases and alternating rows of gate and up."""
    sizes = {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 3, "head_dim": 64}
    save_model(folder, "gpt_oss", "^$", **sizes | settings)
    stored = {}

    def dequantize(tensors):
        for name, weight in tensors.items():
            if name.endswith("_proj"):
                # Large enough for the clamps to act.
                weight = weight.float().mT * (30 if "gate_up" in name else 1 / 30)
                parts, meant = mxfp4(weight)
                stored[f"{name}_blocks"] = parts["weight_packed"].unflatten(-1, (-1, 16))
                stored[f"{name}_scales"], tensors[name] = (
                    parts["weight_scale"],
                    meant.mT.contiguous(),
                )
            else:
                stored[name] = weight

    return replace_weights(folder, dequantize, stored, {"quant_method": "mxfp4"})


def save_compressed(folder, model, scheme):
    """By compressed-tensors itself, with scales from each group's range. Gives the twin."""
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization import utils

    twin = deepcopy(model)
    config = quantization.QuantizationConfig(config_groups={scheme: ["Linear"]}, ignore=["lm_head"])
    quantization.apply_quantization_config(model.bfloat16(), config)
    for path, layer in model.named_modules():
        if not hasattr(layer, "quantization_scheme"):
            continue
        weight, args, whole = layer.weight, layer.quantization_scheme.weights, None
        groups = weight.unflatten(1, (-1, args.group_size or weight.shape[1]))
        if hasattr(layer, "weight_global_scale"):
            whole = layer.weight_global_scale.data = utils.generate_gparam(
                weight.min(), weight.max()
            )
            layer.input_global_scale.data.fill_(1)
        scales, zeros = utils.calculate_qparams(groups.amin(-1), groups.amax(-1), args, whole)
        layer.weight_scale.data.copy_(scales)
        meant = quantization.fake_quantize(
            weight, layer.weight_scale, zeros, args, global_scale=whole
        )
        twin.get_submodule(path).weight.copy_(meant)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return twin
