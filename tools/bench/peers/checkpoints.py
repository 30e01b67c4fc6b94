"""Checkpoints with real models' shapes and random weights: AWQ's int4 or FP8, and a bf16 head.

gpt-oss is as it was released instead: its experts are MXFP4, and all else is bf16.
"""

import json
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import cache
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
from layers import DTYPE, GROUP
from measure import random_values
from torch import Tensor
from transformers import AutoConfig, AutoModelForCausalLM

AWQ = {"quant_method": "awq", "bits": 4, "group_size": GROUP, "zero_point": True}
E4M3 = {"num_bits": 8, "type": "float", "symmetric": True}
FP8 = {  # llm-compressor's FP8_DYNAMIC
    "quant_method": "compressed-tensors",
    "format": "float-quantized",
    "quantization_status": "compressed",
    "ignore": ["lm_head", r"re:.*mlp\.gate$"],
    "config_groups": {
        "group_0": {
            "targets": ["Linear"],
            "weights": E4M3 | {"strategy": "channel", "dynamic": False},
            "input_activations": E4M3 | {"strategy": "token", "dynamic": True},
        }
    },
}
MXFP4 = {
    "quant_method": "mxfp4",
    "modules_to_not_convert": [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ],
}
DTYPE_NAMES = {DTYPE: "BF16", torch.int32: "I32", torch.uint8: "U8", torch.float8_e4m3fn: "F8_E4M3"}
# So that the tokens still differ after many random blocks, and choose different experts.
EMBEDDING_GAIN = 400


@cache
def awq_layer(outputs: int, inputs: int) -> dict[str, Tensor]:
    """Layers of one shape are copies: what counts for the time is that each has its own memory."""
    codes, zeros = (
        torch.randint(-(2**31), 2**31, (rows, outputs // 8), dtype=torch.int32)
        for rows in (inputs, inputs // GROUP)
    )
    scales = torch.empty(inputs // GROUP, outputs, dtype=DTYPE).uniform_(0.001, 0.004)
    return {"qweight": codes, "qzeros": zeros, "scales": scales}


@cache
def fp8_layer(outputs: int, inputs: int) -> dict[str, Tensor]:
    """The weights are about as large as those of awq_layer()."""
    codes = random_values(outputs, inputs).mul_(5000).clamp_(-448, 448).to(torch.float8_e4m3fn)
    scales = torch.empty(outputs, 1, dtype=DTYPE).uniform_(0.0001, 0.0002)
    return {"weight": codes.cpu(), "weight_scale": scales}


MakeLayer = Callable[[int, int], dict[str, Tensor]]
FORMATS: dict[str, tuple[dict[str, Any], MakeLayer]] = {
    "awq": (AWQ, awq_layer),
    "fp8": (FP8, fp8_layer),
}


@cache
def mxfp4_stack(experts: int, inputs: int, outputs: int) -> dict[str, Tensor]:
    """Every expert is a copy of one."""
    blocks = torch.randint(256, (outputs, inputs // 32, 16), dtype=torch.uint8)
    scales = torch.randint(118, 121, (outputs, inputs // 32), dtype=torch.uint8)
    return {"blocks": torch.stack([blocks] * experts), "scales": torch.stack([scales] * experts)}


def random_tensors(
    model: Any, quantized: MakeLayer, embedding_gain: float
) -> Iterator[tuple[str, Tensor]]:
    is_mxfp4 = model.config.quantization_config is MXFP4
    for name, empty in model.named_parameters():
        path, _, leaf = name.rpartition(".")
        if is_mxfp4 and empty.ndim == 3:
            yield from ((f"{name}_{part}", x) for part, x in mxfp4_stack(*empty.shape).items())
        elif leaf.endswith("bias"):
            yield name, torch.zeros(empty.shape, dtype=DTYPE)
        elif empty.ndim == 3:  # transformers stacks the experts, and joins gate and up
            members = [f"{x}_proj" for x in leaf.split("_")[:-1]]
            paths = [f"{path}.{expert}.{x}" for expert in range(len(empty)) for x in members]
            parts = quantized(empty.shape[1] // len(members), empty.shape[2])
            yield from ((f"{x}.{part}", tensor) for x in paths for part, tensor in parts.items())
        elif path.endswith("_proj") and not is_mxfp4:
            yield from ((f"{path}.{part}", x) for part, x in quantized(*empty.shape).items())
        elif empty.ndim == 1:
            yield name, torch.ones(empty.shape, dtype=DTYPE)
        else:
            gain = embedding_gain if "embed" in name else 1
            yield name, random_values(*empty.shape).mul_(gain).cpu()


def write_shard(path: Path, tensors: dict[str, Tensor]) -> None:
    """The safetensors package would refuse tensors that share memory."""
    header, end = {}, 0
    for name, x in tensors.items():
        kind, end = DTYPE_NAMES[x.dtype], end + x.nbytes
        header[name] = {"dtype": kind, "shape": x.shape, "data_offsets": (end - x.nbytes, end)}
    text = json.dumps(header).encode()
    text += b" " * (-len(text) % 8)
    with path.open("wb") as file:
        file.write(len(text).to_bytes(8, "little") + text)
        file.writelines(x.view(torch.uint8).numpy().data for x in tensors.values())


def write_checkpoint(
    folder: Path, settings: dict[str, Any], gain: float = EMBEDDING_GAIN, format: str = "awq"
) -> None:
    config = AutoConfig.for_model(**{"max_position_embeddings": 32768} | settings)
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(config, dtype=DTYPE)
    quantization, make_layer = FORMATS[format]
    if config.model_type == "gpt_oss":
        quantization = MXFP4
    model.config.quantization_config = config.quantization_config = quantization
    config.dtype = DTYPE
    config.architectures = [type(model).__name__]
    config.save_pretrained(folder)
    places: dict[str, str] = {}
    writes = []
    named = random_tensors(model, make_layer, gain)
    with ThreadPoolExecutor() as threads:
        for part, tensors in groupby(named, lambda x: x[0].split(".")[:3]):
            file, shard = f"{'-'.join(part)}.safetensors", dict(tensors)
            places |= dict.fromkeys(shard, file)
            writes.append(threads.submit(write_shard, folder / file, shard))
    for write in writes:
        write.result()
    (folder / "model.safetensors.index.json").write_text(json.dumps({"weight_map": places}))
