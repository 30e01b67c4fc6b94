"""transformers' own ways of loading, and what other libraries then do to the model."""

import json
import shutil
import subprocess
import sys

import mircuda
import pytest
import torch
import transformers
from generating import WIDE, generate, reference
from models import (
    EMBEDDINGS,
    LAYERS,
    QWEN_EXPERTS,
    assert_logits_match,
    dequantized,
    edit_config,
    edit_tensors,
    load,
    prompt,
    quantize_model,
    save_model,
)
from moe_models import save_quantized
from quantizer import MAX_TOKENS, error
from test_loader import move
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import AutoModelForCausalLM, AutoModelForImageTextToText


def options(**more):
    return {"quantization_config": mircuda.MircudaConfig(max_tokens=MAX_TOKENS, **more)}


@pytest.fixture(scope="module")
def tied(tmp_path_factory):
    """With the settings under the key that transformers reads too, as mlx-lm writes them."""
    settings = WIDE | {"tie_word_embeddings": True, "attention_bias": True, "mlp_bias": True}
    folder = save_model(
        tmp_path_factory.mktemp("llama"), "llama", f"{LAYERS}|{EMBEDDINGS}", **settings
    )
    edit_config(folder, quantization_config={"bits": 4, "group_size": 64})
    return folder


def test_one_argument_is_enough(device, tied, tmp_path):
    model, report = AutoModelForCausalLM.from_pretrained(
        tied, output_loading_info=True, **options()
    )
    assert model.device == device and not any(report.values())
    assert model.name_or_path == str(tied)
    assert_logits_match(model, tied, tmp_path, prompt(2, 4))
    generate(model, "chain", prompt(1, 4).to(device), max_new_tokens=3)


def test_a_call_that_first_names_the_config_reaches_it(tmp_path):
    """Python looks from_pretrained up before it evaluates the arguments."""
    program = """
import mircuda, transformers
transformers.LlamaForCausalLM.from_pretrained(".", quantization_config=mircuda.MircudaConfig())
"""
    run = subprocess.run([sys.executable, "-c", program], cwd=tmp_path, capture_output=True)
    assert b"FileError" in run.stderr.splitlines()[-1]


def test_takes_the_usual_keywords(device, tied, tmp_path):
    repository, commit = tmp_path / "models--tiny--llama", "0" * 40
    folder = shutil.copytree(tied, repository / "snapshots" / commit / "int4")
    (repository / "refs").mkdir()
    (repository / "refs" / "v1").write_text(commit)
    transformers.GenerationConfig(max_length=77).save_pretrained(folder)
    edit_tensors(folder, move("model.norm", "last_norm"))
    keywords = {
        "cache_dir": tmp_path,
        "revision": "v1",
        "subfolder": "int4",
        "local_files_only": True,
        "token": False,
        "trust_remote_code": False,
        "torch_dtype": torch.float16,
        "key_mapping": {"^last_norm": "model.norm"},
        "rms_norm_eps": 0.25,
    }
    ids = prompt(1, 4).to(device)
    expected = load(tied, device, dtype="float16", rms_norm_eps=0.25)(ids).logits
    assert not torch.equal(expected, load(tied, device, dtype="float16")(ids).logits)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
        for model in (
            AutoModelForCausalLM.from_pretrained("tiny/llama", **options(), **keywords),
            transformers.LlamaForCausalLM.from_pretrained("tiny/llama", **options(), **keywords),
            load("tiny/llama", device, **keywords),
        ):
            assert torch.equal(model(ids).logits, expected)
            assert model.generation_config.max_length == 77


def test_runs_a_checkpoints_own_code_only_if_trusted(device, tied, tmp_path, monkeypatch):
    folder = shutil.copytree(tied, tmp_path / "model")
    (folder / "own.py").write_text(
        "from transformers import LlamaForCausalLM\nclass Own(LlamaForCausalLM): pass\n"
    )
    edit_config(folder, auto_map={"AutoModelForCausalLM": "own.Own"})
    monkeypatch.setattr(
        "transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "code")
    )
    monkeypatch.setattr(AutoModelForCausalLM, "register", lambda *_, **__: None)
    stock, own = load(folder, device), load(folder, device, trust_remote_code=True)
    assert [type(x).__name__ for x in (stock, own)] == ["LlamaForCausalLM", "Own"]
    ids = prompt(1, 4).to(device)
    assert error(own(ids).logits, stock(ids).logits) < 0.01


def test_pipeline(device, tied, tmp_path):
    folder = shutil.copytree(tied, tmp_path / "model")
    words = Tokenizer(models.WordLevel({f"w{i}": i for i in range(256)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.Whitespace()
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(folder)
    pipeline = transformers.pipeline("text-generation", str(folder), model_kwargs=options())
    settings = {"max_new_tokens": 4, "do_sample": False}
    (result,) = pipeline("w5 w6 w7", return_tensors=True, **settings)
    expected = load(tied, device).generate(torch.tensor([[5, 6, 7]], device=device), **settings)
    assert result["generated_token_ids"] == expected[0].tolist()


def test_vision_language_model(device, tmp_path):
    folder, twin = save_quantized("qwen3_vl_moe", tmp_path)
    ids, token = prompt(1, 6).clamp(max=254), 255
    ids[0, 2], twin.config.image_token_id = token, token
    edit_config(folder, image_token_id=token)
    inputs = {
        "input_ids": ids,
        "mm_token_type_ids": (ids == token).int(),
        "pixel_values": torch.randn(4, 3 * 2 * 16 * 16),
        "image_grid_thw": torch.tensor([[1, 2, 2]]),
    }
    expected = twin(**inputs).logits[0]
    for model in (
        AutoModelForImageTextToText.from_pretrained(folder, **options()),
        load(folder, device),
    ):
        logits = model(**{name: x.to(device) for name, x in inputs.items()}).logits[0]
        assert torch.tensor([*map(error, logits, expected)])[2:].median() < 0.03


def test_picks_the_class_that_was_saved(device, tied, tmp_path):
    config = transformers.AutoConfig.from_pretrained(
        tied, quantization_config=None, quantization=None
    )
    del config.quantization_config
    transformers.LlamaForSequenceClassification(config).save_pretrained(tmp_path)
    assert load(quantize_model(tmp_path), device)(prompt(1, 4).to(device)).logits.shape == (1, 2)


def test_kimi_k2_runs_as_deepseek_v3(device, tmp_path):
    (folder, _), ids = save_quantized("deepseek_v3", tmp_path), prompt(1, 4).to(device)
    expected = load(folder, device)(ids).logits
    edit_config(folder, model_type="kimi_k2")
    assert torch.equal(load(folder, device)(ids).logits, expected)


def test_conversions_of_quantized_rows(device, tmp_path):
    """transformers splits this model's joined matrices as it loads them."""
    folder = save_model(tmp_path / "model", "hrm_text", num_key_value_heads=4)
    assert any("gqkv_proj" in x for x in mircuda.Checkpoint(folder).layers)
    model = load(folder, device)
    assert not any(type(x) is torch.nn.Linear and x is not model.lm_head for x in model.modules())
    assert_logits_match(model, folder, tmp_path, prompt(1, 5))


def test_changed_routing_is_heeded(device, tmp_path):
    folder = save_model(tmp_path / "model", "qwen3_moe", **QWEN_EXPERTS)
    ids, changed = prompt(1, 8).to(device), load(folder, device, num_experts_per_tok=4)
    edit_config(folder, num_experts_per_tok=4)
    assert error(changed(ids).logits, load(folder, device)(ids).logits) < 0.015


def test_own_router_reports_its_scores_and_runs_in_a_graph(device, tmp_path):
    folder = save_model(tmp_path / "model", "qwen3_moe", **QWEN_EXPERTS)
    model, ids = load(folder, device, fuse_moe=False), prompt(1, 5).to(device)
    ours = model(ids, output_router_logits=True).router_logits[0]
    theirs = dequantized(folder, tmp_path)(ids.cpu(), output_router_logits=True).router_logits[0]
    assert error(ours, theirs) < 0.02
    tokens = generate(model, "forward", ids, max_new_tokens=2)
    assert torch.equal(tokens[:, :6], reference(model, ids, max_new_tokens=1))


@pytest.mark.parametrize("quantized", [LAYERS, f"{LAYERS}|{EMBEDDINGS}"], ids=["plain", "packed"])
def test_ties_and_counts(device, tmp_path, quantized):
    folder = save_model(tmp_path / "model", "llama", quantized, tie_word_embeddings=True)
    model, twin, ids = load(folder, device), dequantized(folder, tmp_path), prompt(1, 4).to(device)
    before = model(ids).logits
    model.tie_weights()
    model.model.tie_weights()
    assert torch.equal(model(ids).logits, before)
    for keywords in ({}, {"exclude_embeddings": True}, {"only_trainable": True}):
        assert model.num_parameters(**keywords) == twin.num_parameters(**keywords)


@pytest.mark.parametrize("join", [True, False])
def test_weights_can_be_read_but_not_written(device, tied, tmp_path, join):
    model, twin = load(tied, device, join=join), dequantized(tied, tmp_path)
    for name, expected in twin.named_parameters(remove_duplicate=False):
        path, _, leaf = name.rpartition(".")
        found = getattr(model.get_submodule(path), leaf)
        assert isinstance(found, torch.Tensor) and found.shape == expected.shape
        assert (found.dtype, found.device) == (model.dtype, device)
        assert error(found, expected) < 4e-3 and error(found[3], expected[3]) < 8e-3
    up = model.model.layers[0].mlp.up_proj
    x = torch.randn(3, 128).to(device, model.dtype)
    assert error(x @ up.weight.T + up.bias, up(x)) < 8e-3
    assert torch.equal(up.weight[1:9:2, :], up.weight.clone()[1:9:2])
    writes = [
        up.weight.data.zero_,
        up.bias.detach().zero_,
        lambda: up.weight.__setitem__(0, 1),
        lambda: torch.nn.init.normal_(up.weight),
        lambda: setattr(up.weight, "data", x),
        lambda: setattr(up, "weight", torch.nn.Parameter(x)),
    ]
    for write in writes:
        with pytest.raises(mircuda.UnsupportedError, match="cannot be overwritten"):
            write()


def test_8_bit_activations_can_be_turned_off(device, tmp_path):
    folder = save_model(tmp_path, "qwen3_moe", "nothing", **QWEN_EXPERTS)

    def to_fp8(tensors):
        for name in [x for x in tensors if x.endswith("_proj.weight")]:
            tensors[name] = (tensors[name] * 64).to(torch.float8_e4m3fn)
            tensors[f"{name}_scale_inv"] = torch.full((1, 1), 1 / 64)

    edit_tensors(folder, to_fp8)
    settings = json.loads((folder / "config.json").read_text())
    del settings["quantization"]
    (folder / "config.json").write_text(json.dumps(settings))
    method = {
        "quant_method": "fp8",
        "activation_scheme": "dynamic",
        "weight_block_size": [128, 128],
    }
    edit_config(folder, quantization_config=method)
    for asked, number in (({}, 0), ({"fp8_input": "never"}, 1), ({"activations": "fp8"}, 4)):
        layer = load(folder, device, **asked).model.layers[0]
        attention, moe = layer.self_attn, layer.mlp._packed.options
        found = (attention.q_proj.joined._params, attention.o_proj._params, moe)
        assert {x.activations for x in found} == {number}
