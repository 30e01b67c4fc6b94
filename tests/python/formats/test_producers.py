"""Whole models in 4-bit floats and the like, as their producers save them, or quantized on load."""

import json

import pytest
import torch
from generating import generate
from gguf_models import tiny_model
from models import QWEN_EXPERTS, edit_config, edit_tensors, load, prompt
from moe_models import token_errors
from transformers import AutoModelForCausalLM, BitsAndBytesConfig
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

OSS = {"num_local_experts": 4, "num_experts_per_tok": 2, "intermediate_size": 192}


def assert_generates(model, twin, bound=0.025):
    ids = prompt(2, 12)
    errors = token_errors(model(ids.to(model.device)).logits, twin(ids).logits.float())
    assert errors.median() < bound
    generate(model, "chain", ids[:1].to(model.device), max_new_tokens=3)


def saved(model, folder):
    model.bfloat16().save_pretrained(folder)
    model.float().model.rotary_emb.__init__(model.config)
    return folder


def plain_matrices(model):
    return {name for name, x in model.named_parameters() if x.ndim > 1}


@pytest.mark.parametrize("fuse_moe", [True, False])
def test_gpt_oss_as_released(device, tmp_path, fuse_moe):
    twin = tiny_model("gpt_oss", **OSS)

    def quantize(tensors):
        for name in [x for x in tensors if x.endswith("_proj")]:
            experts, inputs, outputs = tensors.pop(name).shape
            blocks = torch.randint(256, (experts, outputs, inputs // 32, 16), dtype=torch.uint8)
            scales = torch.randint(119, 122, blocks.shape[:-1], dtype=torch.uint8)
            tensors |= {f"{name}_blocks": blocks, f"{name}_scales": scales}
            twin.get_parameter(name).copy_(convert_moe_packed_tensors(blocks, scales))

    edit_tensors(saved(twin, tmp_path), quantize)
    plain = [
        "model.layers.*.self_attn",
        "model.layers.*.mlp.router",
        "model.embed_tokens",
        "lm_head",
    ]
    edit_config(
        tmp_path, quantization_config={"quant_method": "mxfp4", "modules_to_not_convert": plain}
    )
    model = load(tmp_path, device, fuse_moe=fuse_moe)
    assert not any("experts" in x for x in plain_matrices(model))
    if fuse_moe:
        assert_generates(model, twin)
        model = load(tmp_path, device, quantize="int8")
        assert plain_matrices(model) == {"model.embed_tokens.weight", "lm_head.weight"}
    ids = prompt(2, 12)
    assert token_errors(model(ids.to(device)).logits, twin(ids).logits).median() < 0.04


@pytest.mark.parametrize(
    ("mode", "model_type"), [("mxfp4", "qwen3_moe"), ("nvfp4", "qwen3"), ("mxfp8", "qwen3")]
)
def test_what_mlx_lm_writes(device, tmp_path, mode, model_type):
    utils = pytest.importorskip("mlx_lm.utils")
    more = QWEN_EXPERTS if model_type == "qwen3_moe" else {}
    twin = tiny_model(model_type, **more)
    source, folder = saved(twin, tmp_path / "source"), tmp_path / "mlx"
    config = json.loads((source / "config.json").read_text()) | more | {"rope_theta": 1e4}
    model, config = utils.quantize_model(
        utils.load_model(source, model_config=config)[0], config, None, None, mode=mode
    )
    utils.save_model(folder, model)
    utils.save_config(config, folder / "config.json")
    model = utils.dequantize_model(model)
    weights = {
        name: torch.tensor(x.astype(utils.mx.float32).tolist())
        for name, x in utils.tree_flatten(model.parameters())
    }
    for name, x in twin.named_parameters():
        stacked = name.replace("experts", "switch_mlp") + ".weight"
        if name.endswith("gate_up_proj"):
            x.copy_(torch.cat([weights[stacked.replace("gate_up", y)] for y in ("gate", "up")], 1))
        else:
            x.copy_(weights[name if name in weights else stacked])
    model = load(folder, device)
    assert not plain_matrices(model)
    assert_generates(model, twin)


@pytest.mark.parametrize(("kind", "nested"), [("nf4", True), ("fp4", False)])
def test_what_bitsandbytes_writes(device, tmp_path, kind, nested):
    pytest.importorskip("bitsandbytes")
    options = BitsAndBytesConfig(
        load_in_4bit=True, bnb_4bit_quant_type=kind, bnb_4bit_use_double_quant=nested
    )
    source = saved(tiny_model("qwen2"), tmp_path / "source")
    twin = AutoModelForCausalLM.from_pretrained(
        source, quantization_config=options, device_map="cpu"
    )
    twin.save_pretrained(tmp_path / "bnb")
    assert_generates(load(tmp_path / "bnb", device), twin.dequantize(dtype=torch.float32).float())


@pytest.mark.parametrize("preset", ["NVFP4", "MXFP4A16", "MXFP8", "W8A8", "W4A8"])
def test_what_compressed_tensors_writes(device, tmp_path, preset):
    library = pytest.importorskip("compressed_tensors.quantization")
    from compressed_tensors import ModelCompressor
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    model, twin = tiny_model("qwen2").bfloat16(), tiny_model("qwen2")
    config = library.QuantizationConfig(config_groups={preset: ["Linear"]}, ignore=["lm_head"])
    library.apply_quantization_config(model, config)
    for path, layer in model.named_modules():
        if scheme := getattr(layer, "quantization_scheme", None):
            weight, factor = layer.weight.data, None
            if hasattr(layer, "weight_global_scale"):
                factor = layer.weight_global_scale.data = generate_gparam(*weight.aminmax())
                layer.input_global_scale.data.fill_(1)
            groups = weight.view(*layer.weight_scale.shape, -1)
            scale, zero = calculate_qparams(*groups.aminmax(dim=2), scheme.weights, factor)
            layer.weight_scale.data = scale.to(layer.weight_scale.dtype)
            rounded = library.fake_quantize(
                weight, layer.weight_scale, zero, scheme.weights, global_scale=factor
            )
            twin.get_submodule(path).weight.copy_(rounded)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(tmp_path)
    compressor.update_config(tmp_path)
    assert_generates(load(tmp_path, device), twin)


@pytest.mark.parametrize("side_file_only", [False, True])
@pytest.mark.parametrize(
    ("model_type", "recipe", "bound"), [("qwen3_moe", "NVFP4", 0.4), ("llama", "FP8", 0.12)]
)
def test_what_modelopt_writes(device, tmp_path, model_type, recipe, bound, side_file_only):
    """It has no loader, so the bounds have room for the format's own error."""
    library = pytest.importorskip("modelopt.torch.quantization")
    from modelopt.torch.export import export_hf_checkpoint

    twin = tiny_model(model_type, **QWEN_EXPERTS if model_type == "qwen3_moe" else {})
    source, folder = saved(twin, tmp_path / "source"), tmp_path / "modelopt"
    model = AutoModelForCausalLM.from_pretrained(source)
    library.quantize(model, getattr(library, f"{recipe}_DEFAULT_CFG"), lambda x: x(prompt(2, 64)))
    export_hf_checkpoint(model, export_dir=folder)
    if side_file_only:
        edit_config(folder, quantization_config=None)
    model = load(folder, device)
    assert plain_matrices(model) == {"model.embed_tokens.weight", "lm_head.weight"}
    assert_generates(model, twin, bound)


# Each has room for its scheme's own error.
@pytest.mark.parametrize(
    ("scheme", "bits", "bound"),
    [("fp8", 8, 0.12), ("int8", 8, 0.04), ("int4", 4, 0.4), ("nvfp4", 4, 0.4)],
)
def test_quantizing_on_load(device, tmp_path, scheme, bits, bound):
    twin = tiny_model("qwen2")
    model = load(saved(twin, tmp_path), device, quantize=scheme)
    assert plain_matrices(model) == {"model.embed_tokens.weight", "lm_head.weight"}
    layer = model.model.layers[1].self_attn.o_proj
    assert bits <= 8 * layer.packed.nbytes / layer.weight.numel() <= bits + 1
    assert_generates(model, twin, bound)


@pytest.mark.parametrize("fuse_moe", [True, False])
def test_quantizing_on_load_takes_experts_and_leaves_routers(device, tmp_path, fuse_moe):
    twin = tiny_model("qwen2_moe", **QWEN_EXPERTS, shared_expert_intermediate_size=128)
    model = load(saved(twin, tmp_path), device, quantize="int8", fuse_moe=fuse_moe)
    left = {x.split(".")[-2] for x in plain_matrices(model)} - {"embed_tokens", "lm_head"}
    assert left == (set() if fuse_moe else {"gate", "shared_expert_gate"})
    packed = sum(x.nbytes for x in model.model.layers[0].mlp.buffers())
    assert packed < 1.2 * sum(x.numel() for x in twin.model.layers[0].mlp.parameters())
    ids = prompt(2, 12)
    assert token_errors(model(ids.to(device)).logits, twin(ids).logits).median() < 0.04
