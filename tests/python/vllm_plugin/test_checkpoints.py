"""GGUF, what compressed-tensors writes, gpt-oss, and quantizing on load."""

import emulation
import mircuda
import pytest
import torch
from formats import save_compressed, save_gpt_oss
from gguf_models import END_OF_TURN, save_gguf, tiny_model
from serving import Server, configure
from test_models import BOUND, EXPERTS, count

FAMILIES = {
    "llama": {"attention_bias": True, "tie_word_embeddings": True},
    "qwen3_moe": EXPERTS,
    "gpt_oss": {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 4},
}


def quantizing(scheme):
    return {"additional_config": {"mircuda": {"quantize": scheme}}}


@pytest.mark.parametrize("family", FAMILIES)
def test_gguf(family, tmp_path):
    twin = tiny_model(family, **FAMILIES[family])
    server = Server(save_gguf(tmp_path / "model.gguf", twin))
    assert count(server, mircuda.Linear) >= 4 and server.error(twin) < 1.5 * BOUND
    assert count(server, mircuda.MoE) == 2 * server.config.model_config.is_moe
    assert END_OF_TURN in server.config.model_config.try_get_generation_config()["eos_token_id"]


def test_unquantized_gguf_can_be_quantized(tmp_path):
    twin = tiny_model("qwen3_moe", **EXPERTS)
    server = Server(save_gguf(tmp_path / "model.gguf", twin, quantize=False), **quantizing("int8"))
    assert count(server, mircuda.MoE) == 2 and server.error(twin) < BOUND


def test_gguf_needs_a_tokenizer(tmp_path):
    file = save_gguf(tmp_path / "model.gguf", tiny_model("qwen3"))
    with pytest.raises(mircuda.ArgumentError, match="--tokenizer"):
        configure(file, skip_tokenizer_init=False)


@pytest.mark.parametrize("scheme", ["NVFP4", "MXFP4A16", "MXFP8A16", "W8A8"])
def test_what_compressed_tensors_writes(scheme, tmp_path, left):
    twin = save_compressed(tmp_path, tiny_model("qwen3"), scheme)
    server = Server(tmp_path)
    assert count(server, mircuda.Linear) == 8 and server.error(twin) < BOUND and not left()


def test_gpt_oss(tmp_path):
    twin = save_gpt_oss(tmp_path)
    server = Server(tmp_path)
    assert count(server, mircuda.MoE) == 2 and server.error(twin) < BOUND
    server.reload()
    assert server.error(twin) < BOUND


@pytest.mark.parametrize("family", FAMILIES)
def test_quantizing_on_load(family, tmp_path):
    """The mock decodes the weights as they were, so only the size shows the rounding."""
    twin = tiny_model(family, **FAMILIES[family])
    twin.save_pretrained(tmp_path)
    server = Server(tmp_path, dtype="bfloat16", **quantizing("int4"))
    packed = sum(x.nbytes for name, x in server.model.named_buffers() if name.endswith(".packed"))
    weights = sum(x.numel() for x in twin.model.layers.parameters())
    assert 4 < 8 * packed / weights < 5.5 and server.error(twin) < BOUND


def test_quantizing_reloads_from_tensors(tmp_path):
    twin = tiny_model("qwen3")
    twin.save_pretrained(tmp_path)
    with pytest.raises(mircuda.ArgumentError, match="int3"):
        Server(tmp_path, dtype="bfloat16", **quantizing("int3"))
    server = Server(tmp_path, dtype="bfloat16", **quantizing("int8"))
    twin.model.layers[0].mlp.down_proj.weight.neg_()
    assert server.error(twin) > 0.5
    server.reload(twin.state_dict().items())
    assert server.error(twin) < BOUND


TENSORS = {"tensor_parallel_size": 2}
SHARDED = [
    ("gpt_oss", TENSORS),
    ("gpt_oss", TENSORS | {"enable_expert_parallel": True}),
    ("llama", TENSORS | quantizing("int8")),
    ("qwen3_moe", TENSORS | quantizing("int8")),
]


def run_rank(rank, folder, twins):
    emulation.install()
    for family, options in SHARDED:
        server = Server(folder / family, rank, folder / "meeting", dtype="bfloat16", **options)
        assert server.error(twins[family]) < BOUND, (family, options)


def test_two_ranks_add_each_bias_once(tmp_path):
    twins = {x: tiny_model(x, **FAMILIES[x]) for x in ("llama", "qwen3_moe")}
    for family, twin in twins.items():
        twin.save_pretrained(tmp_path / family)
    twins["gpt_oss"] = save_gpt_oss(tmp_path / "gpt_oss")
    torch.multiprocessing.spawn(run_rank, (tmp_path, twins), nprocs=2)
