"""Whole models from GGUF files."""

import shutil

import huggingface_hub
import mircuda
import numpy as np
import pytest
import torch
from generating import FULL_OUTPUT, forced, generate, step_errors
from gguf_models import END_OF_TURN, save_gguf, tiny_model
from mircuda._gguf import open_gguf
from mircuda._transformers import _download
from models import QWEN_EXPERTS, load, prompt
from moe_models import token_errors
from transformers import AutoModelForCausalLM

LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "low_freq_factor": 1.0}
LLAMA3 |= {"high_freq_factor": 4.0, "original_max_position_embeddings": 16}
GEMMA_ROPES = {
    "full_attention": {"rope_type": "linear", "factor": 8.0, "rope_theta": 1e6},
    "sliding_attention": {"rope_type": "default", "rope_theta": 1e4},
}
FAMILIES = {
    "llama": {"rope_parameters": LLAMA3, "attention_bias": True, "tie_word_embeddings": True},
    "mixtral": {"num_local_experts": 4},
    "granite": {"logits_scaling": 4.0, "residual_multiplier": 0.5, "attention_multiplier": 0.1},
    "qwen2": {},
    "qwen2_moe": QWEN_EXPERTS | {"shared_expert_intermediate_size": 256},
    "qwen3": {},
    "qwen3_moe": QWEN_EXPERTS | {"norm_topk_prob": True},
    "gemma3_text": {
        "num_hidden_layers": 6,
        "sliding_window": 4,
        "query_pre_attn_scalar": 64,
        "rope_parameters": GEMMA_ROPES,
    },
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 4},
}


def assert_matches(model, twin):
    """A few tokens say little about the slow frequencies, so those are compared too."""
    for name, frequencies in twin.model.rotary_emb.named_buffers():
        ours = model.model.rotary_emb.get_buffer(name).cpu()
        torch.testing.assert_close(ours, frequencies, atol=0, rtol=1e-5)
    ids = prompt(2, 12)
    assert token_errors(model(ids.to(model.device)).logits, twin(ids).logits).median() < 0.025


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    twin = tiny_model("llama", **FAMILIES["llama"])
    return save_gguf(tmp_path_factory.mktemp("gguf") / "tiny.Q5_0.gguf", twin), twin


@pytest.mark.parametrize("model_type", FAMILIES)
def test_each_family_generates(device, tmp_path, model_type):
    twin = tiny_model(model_type, **FAMILIES[model_type])
    model = load(save_gguf(tmp_path / "model.gguf", twin), device)
    assert type(model).__name__ == type(twin).__name__
    assert isinstance(model.lm_head, mircuda.Linear)
    assert isinstance(model.model.embed_tokens, mircuda.Embedding)
    assert_matches(model, twin)
    ids, way = prompt(1, 7), "forward" if model_type == "granite" else "chain"
    run = generate(model, way, ids.to(device), min_new_tokens=5, max_new_tokens=5, **FULL_OUTPUT)
    expected = twin.to(device).generate(ids.to(device), eos_token_id=None, **forced(run.sequences))
    assert step_errors(run, expected).median() < 0.025


@pytest.mark.parametrize("model_type", ["mixtral", "qwen2_moe", "gpt_oss"])
def test_experts_may_keep_their_own_router(device, tmp_path, model_type):
    twin = tiny_model(model_type, **FAMILIES[model_type])
    assert_matches(load(save_gguf(tmp_path / "model.gguf", twin), device, fuse_moe=False), twin)


def test_a_file_a_folder_and_gguf_file_are_alike(device, llama):
    file, twin = llama
    for model in (load(file.parent, device), load(str(file.parent), device, gguf_file=file.name)):
        assert_matches(model, twin)
    assert model.generation_config.eos_token_id == [2, END_OF_TURN]
    assert model.lm_head.packed.data_ptr() == model.model.embed_tokens.packed.data_ptr()
    assert load(file, device, rms_norm_eps=0.5).model.norm.variance_epsilon == 0.5


def test_an_auto_class_gets_the_rope_that_transformers_misses(device, llama):
    file, twin = llama
    model = AutoModelForCausalLM.from_pretrained(
        file.parent,
        gguf_file=file.name,
        quantization_config=mircuda.MircudaConfig(max_tokens=64, progress=False),
        device_map=device,
        max_position_embeddings=99,
    )
    assert model.config.max_position_embeddings == 99
    assert_matches(model, twin)


@pytest.mark.parametrize("quantize", [None, "int8"])
def test_plain_tensors_are_unpermuted_too(device, tmp_path, quantize):
    twin = tiny_model("llama", attention_bias=True)
    file = save_gguf(tmp_path / "model.gguf", twin, quantize=False)
    if quantize:
        return assert_matches(load(file, device, quantize=quantize), twin)
    checkpoint = open_gguf(file)
    assert set(checkpoint.tensors) == set(twin.state_dict())
    assert all(torch.equal(checkpoint.tensor(name), x) for name, x in twin.state_dict().items())


def test_the_hub_gives_only_the_chosen_model(device, tmp_path, monkeypatch):
    remote, local, twin = tmp_path / "remote", tmp_path / "local", tiny_model("qwen2")
    remote.mkdir()
    save_gguf(remote / "big.gguf", twin)
    save_gguf(remote / "split.gguf", twin, split_max_tensors=20)
    names = sorted(x.name for x in remote.iterdir())

    def download(_, allow_patterns, **__):
        local.mkdir(exist_ok=True)
        for name in huggingface_hub.utils.filter_repo_objects(names, allow_patterns=allow_patterns):
            shutil.copy(remote / name, local)
        return local

    monkeypatch.setattr(_download, "snapshot_download", download)
    monkeypatch.setattr(_download, "list_repo_files", lambda *_, **__: names)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    with pytest.raises(mircuda.ArgumentError, match=r"\['big.gguf', 'split-00001-of-00002.gguf'\]"):
        load("tiny/qwen", device)
    assert_matches(load("tiny/qwen", device, gguf_file=names[1]), twin)
    assert sorted(x.name for x in local.iterdir()) == names[1:]
    with pytest.raises(mircuda.Error, match=r"big\.gguf"):
        load(remote, device)


ONES = np.ones(32, np.float32)
MISREAD = {
    "llama.attn_logit_softcapping: mircuda does not know": lambda x: x.add_attn_logit_softcapping(
        5
    ),
    "llama.rope.dimension_count: expected 64": lambda x: x.add_rope_dimension_count(32),
    "llama.attention.causal: expected True": lambda x: x.add_causal_attention(False),
    "rope.scaling.type: expected 'yarn'": lambda x: x.add_string(
        "llama.rope.scaling.type", "longrope"
    ),
    "head_count_kv: differs from layer": lambda x: x.add_head_count_kv([2, 1]),
    "block_count: expected 1 to 4096": lambda x: x.add_block_count(1 << 30),
    "general.architecture: .* got 'mamba'": lambda x: x.add_string("general.architecture", "mamba"),
    "rope_freqs.weight: expected": lambda x: x.add_tensor("rope_freqs.weight", ONES.cumsum()),
    "blk.1.attn_sub_norm.weight: mircuda does not": lambda x: x.add_tensor(
        "blk.1.attn_sub_norm.weight", ONES
    ),
    "layers.1.self_attn.q_norm.weight: .* no place": lambda x: x.add_tensor(
        "blk.1.attn_q_norm.weight", ONES
    ),
}


@pytest.mark.parametrize("message", MISREAD)
def test_what_would_be_misread_is_refused_by_name(tmp_path, message):
    file = save_gguf(tmp_path / "model.gguf", tiny_model("llama"), MISREAD[message])
    with pytest.raises(mircuda.Error, match=message):
        load(file, "cpu")
