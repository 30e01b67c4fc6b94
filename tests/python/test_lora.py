"""LoRA adapters, as peft writes them for the dequantized model."""

import shutil

import mircuda
import peft
import pytest
import torch
from generating import FULL_OUTPUT, WIDE, forced, generate, step_errors
from models import EMBEDDINGS, LAYERS, QWEN_EXPERTS, dequantized, load, prompt, save_model
from quantizer import MAX_TOKENS, error


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    folder = tmp_path_factory.mktemp("llama")
    return save_model(folder, "llama", f"{LAYERS}|{EMBEDDINGS}", mlp_bias=True, **WIDE)


def save_adapter(folder, scratch, targets, **settings):
    """Gives its folder, and the dequantized model with it."""
    config = peft.LoraConfig(
        target_modules=targets, task_type="CAUSAL_LM", lora_alpha=16, **settings
    )
    twin = peft.get_peft_model(dequantized(folder, scratch), config).requires_grad_(False).eval()
    for name, tensor in twin.named_parameters():
        if "lora_B" in name or "lora_embedding" in name:
            tensor.normal_(std=0.1)
    twin.peft_config["default"].base_model_name_or_path = str(folder)
    twin.save_pretrained(scratch / "adapter", save_embedding_layers=False)
    return scratch / "adapter", twin


def by_peft(folder, adapter, device, **options):
    return peft.PeftModel.from_pretrained(load(folder, device, **options), adapter)


def by_transformers(folder, adapter, device, **options):
    model = load(folder, device, **options)
    model.load_adapter(str(adapter))
    return model


def by_its_name(folder, adapter, device):
    return load(adapter, device)


def from_the_same_folder(folder, adapter, device):
    return load(shutil.copytree(folder, adapter, dirs_exist_ok=True), device)


@pytest.mark.parametrize("way", [by_peft, by_transformers, by_its_name, from_the_same_folder])
def test_ways_to_load(device, llama, tmp_path, way):
    adapter, twin = save_adapter(llama, tmp_path, "all-linear")
    model, ids = way(llama, adapter, device), prompt(1, 6)
    run = generate(model, "loop", ids.to(device), max_new_tokens=3, **FULL_OUTPUT)
    run.logits = [x.cpu() for x in run.logits]
    assert step_errors(run, twin.generate(ids, **forced(run.sequences.cpu()))).max() < 0.04


TARGETS = [["k_proj"], ["up_proj"], ["gate_proj", "down_proj"], ["embed_tokens", "lm_head"]]


@pytest.mark.parametrize(
    ("targets", "settings"),
    [*((x, {}) for x in TARGETS), ("all-linear", {"use_dora": True})],
    ids=str,
)
def test_any_layer_takes_one(device, llama, tmp_path, targets, settings):
    adapter, twin = save_adapter(llama, tmp_path, targets, **settings)
    model, ids = by_peft(llama, adapter, device), prompt(2, 4)
    adapted = twin(ids).logits
    assert error(model(ids.to(device)).logits, adapted) < 0.03
    with twin.disable_adapter(), model.disable_adapter():
        plain = twin(ids).logits
        assert error(model(ids.to(device)).logits, plain) < 0.03 < error(plain, adapted) / 3


def test_generate_is_fast_before_and_after(device, llama, tmp_path):
    adapter, _ = save_adapter(llama, tmp_path, "all-linear")
    model, ids = load(llama, device), prompt(1, 5).to(device)
    settings = {"max_new_tokens": 2, **FULL_OUTPUT}
    before = generate(model, "chain", ids, **settings)
    wrapped = peft.PeftModel.from_pretrained(model, adapter)
    assert error(generate(wrapped, "loop", ids, **settings).logits[0], before.logits[0]) > 0.1
    with pytest.raises(mircuda.UnsupportedError, match="cannot be merged"):
        wrapped.merge_and_unload()
    after = generate(wrapped.unload(), "chain", ids, **settings)
    assert error(after.logits[0], before.logits[0]) < 0.02
    with pytest.raises(mircuda.UnsupportedError, match="cannot be saved"):
        model.state_dict()


def test_on_layers_from_a_callers_tensors(device, tmp_path):
    folder = save_model(tmp_path / "model", "llama")
    adapter, twin = save_adapter(folder, tmp_path, ["gate_proj"])
    model, ids = dequantized(folder, tmp_path, torch.bfloat16).to(device), prompt(1, 4)
    paths = mircuda.Checkpoint(folder).layers
    layers = {x: mircuda.Matrix.plain(model.get_submodule(x).weight) for x in paths}
    mircuda.replace_layers(model, layers, device=device, max_tokens=MAX_TOKENS)
    model = peft.PeftModel.from_pretrained(model, adapter)
    assert error(model(ids.to(device)).logits, twin(ids).logits) < 0.03


@pytest.mark.filterwarnings("ignore:target_")
@pytest.mark.parametrize("way", [by_peft, by_transformers])
def test_within_a_moe_block_it_is_computed_or_refused(device, tmp_path, way):
    settings = QWEN_EXPERTS | {"shared_expert_intermediate_size": 128, "num_experts_per_tok": 4}
    folder, ids = save_model(tmp_path / "model", "qwen2_moe", **settings), prompt(1, 6)
    adapter, twin = save_adapter(folder, tmp_path, ["q_proj", "shared_expert.down_proj"])
    with pytest.raises(mircuda.UnsupportedError, match=r"shared_expert.*fuse_moe=False"):
        way(folder, adapter, device)
    model = way(folder, adapter, device, fuse_moe=False)
    assert error(model(ids.to(device)).logits, twin(ids).logits) < 0.03
    adapter, _ = save_adapter(folder, tmp_path, ["q_proj"], target_parameters=["experts.down_proj"])
    with pytest.raises(mircuda.UnsupportedError, match="no adapter to routed experts"):
        way(folder, adapter, device, fuse_moe=False)
