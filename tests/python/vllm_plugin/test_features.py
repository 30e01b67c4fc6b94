"""vLLM's features beside the plugin: they work, go to vLLM's kernels, or are refused by name."""

import json

import emulation
import mircuda
import pytest
import serving
import torch
from formats import save_quantized
from models import edit_config, edit_tensors, prompt, save_model
from serving import Server, configure
from test_models import BOUND, EXPERTS, FUSED, OTHERS, UNFUSED, count


@pytest.fixture
def folder(tmp_path):
    save_quantized(tmp_path, "qwen3")
    return tmp_path


def test_without_the_flag_vllm_keeps_its_own_method(folder):
    assert type(configure(folder, quantization=None).quant_config).__name__ == "AutoAWQConfig"


def test_other_versions_stop_only_with_the_flag(folder, monkeypatch):
    monkeypatch.setattr("vllm.__version__", "0.37.0")
    with pytest.raises(
        mircuda.UnsupportedError, match=r"with vLLM 0\.36\.x, and this is vLLM 0\.37"
    ):
        configure(folder)
    assert configure(folder, quantization=None).quant_config


def test_a_missing_hook_does_not_stop_vllm(monkeypatch, caplog):
    monkeypatch.delattr("vllm.model_executor.layers.quantization.register_quantization_config")
    mircuda._vllm.register()
    assert "works with vLLM 0.36.x, and cannot join this one" in caplog.text


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"load_format": "dummy"}, "--load-format"),
        ({"cpu_offload_gb": 1}, "--cpu-offload-gb"),
        ({"weight_transfer_config": {"backend": "nccl"}}, "--weight-transfer-config"),
        ({"additional_config": {"mircuda": {"fuse": False}}}, "fusion or attention"),
        ({"additional_config": {"mircuda": {"activations": "fp4"}}}, "activations: .*fp4"),
    ],
)
def test_refused_options(options, message, folder):
    with pytest.raises(mircuda.Error, match=message):
        Server(folder, **options)


def test_refused_checkpoints(folder):
    def drop_k(tensors):
        for name in [x for x in tensors if "1.self_attn.k_proj" in x]:
            del tensors[name]

    edit_tensors(folder, drop_k)
    with pytest.raises(mircuda.ArgumentError, match=r"1\.self_attn\.qkv_proj: the checkpoint has"):
        Server(folder)
    edit_config(folder, quantization_config={"quant_method": "aqlm"})
    with pytest.raises(mircuda.UnsupportedError, match="aqlm"):
        Server(folder)
    edit_config(save_model(folder / "plain", "qwen3", "^$"), quantization=None)
    with pytest.raises(mircuda.UnsupportedError, match="no quantized layer"):
        Server(folder / "plain")
    with pytest.raises(mircuda.UnsupportedError, match="Olmo2ForCausalLM: mlx-lm"):
        Server(save_model(folder / "mlx", "olmo2"))


def test_batch_invariance(tmp_path, monkeypatch, left):
    twin = save_quantized(tmp_path, "qwen3_moe", **EXPERTS)
    monkeypatch.setenv("VLLM_BATCH_INVARIANT", "1")
    server = Server(tmp_path)
    layer = server.model.model.layers[1]
    assert layer.self_attn.o_proj.mircuda._params.batch_invariant
    assert layer.mlp.experts.routed_experts.mircuda._packed.options.batch_invariant
    assert server.error(twin) < BOUND and not any("experts" in line for line in left())


def test_activations_reach_every_layer(tmp_path):
    save_quantized(tmp_path, "qwen3_moe", **EXPERTS)
    server = Server(tmp_path, additional_config={"mircuda": {"activations": "int8"}})
    layer = server.model.model.layers[1]
    experts = layer.mlp.experts.routed_experts.mircuda
    for params in (layer.self_attn.o_proj.mircuda._params, experts._packed.options):
        assert params.activations == mircuda._library.ROUNDINGS["int8"]


def test_experts_that_cannot_share_a_bank_are_vllms(tmp_path, left):
    twin = save_quantized(tmp_path, "qwen3_moe", quantized=r"(?<!experts\.2\.down)_proj", **EXPERTS)
    server = Server(tmp_path)
    assert not count(server, mircuda.MoE) and "mlp.experts.routed_experts to vLLM" in left()[0]
    weight = server.model.model.layers[1].mlp.experts.routed_experts.w2_weight
    assert torch.equal(weight, twin.model.layers[1].mlp.experts.down_proj.bfloat16())


def test_the_scales_of_an_fp8_cache_are_loaded(folder, monkeypatch):
    scales = {f"model.layers.0.self_attn.{x}_proj.{x}_scale": torch.tensor(0.25) for x in "kv"}
    edit_tensors(folder, lambda tensors: tensors.update(scales))
    assert Server(folder).attentions[0]._k_scale == 1
    supports = "vllm.v1.attention.backends.flash_attn.flash_attn_supports_kv_cache_dtype"
    monkeypatch.setattr(supports, lambda *_, **__: True)
    assert Server(folder, kv_cache_dtype="fp8").attentions[0]._k_scale == 0.25


def test_lora(tmp_path, left):
    from safetensors.torch import save_file
    from vllm.lora.layers import LoRAMapping
    from vllm.lora.request import LoRARequest
    from vllm.lora.worker_manager import WorkerLoRAManager

    twin, tensors = save_quantized(tmp_path, "qwen3"), {}
    for path in ("model.layers.0.self_attn.v_proj", "model.layers.1.mlp.down_proj"):
        weight = twin.get_submodule(path).weight
        a, b = torch.randn(8, weight.shape[1]) / 8, torch.randn(weight.shape[0], 8) / 8
        weight += b @ a
        tensors |= {f"base_model.model.{path}.lora_{x}.weight": y for x, y in (("A", a), ("B", b))}
    (adapter := tmp_path / "adapter").mkdir()
    save_file(tensors, adapter / "adapter_model.safetensors")
    settings = {"r": 8, "lora_alpha": 8, "target_modules": ["v_proj", "down_proj"]}
    (adapter / "adapter_config.json").write_text(json.dumps(settings))

    server, ids = Server(tmp_path, enable_lora=True), prompt(7)
    with serving.set_current_vllm_config(server.config):
        manager = WorkerLoRAManager(server.config, torch.device("cpu"), {})
        server.model = manager.create_lora_manager(server.model, server.config)
    mapping = LoRAMapping([1] * 7, [1] * 7, is_prefill=False)
    manager.set_active_adapters({LoRARequest("test", 1, str(adapter))}, mapping)
    assert serving.quantizer.error(*server.step(ids), twin(ids[None]).logits[0]) < BOUND
    assert count(server, mircuda.Linear) == 8 and "LoRA needs the layers apart" in left()[0]


@pytest.mark.parametrize(
    ("family", "options"), [("llama", {}), ("qwen3_moe", {}), ("qwen3_moe", UNFUSED)]
)
def test_vllms_compiler_traces_it_and_splits_at_attention(family, options, tmp_path):
    from vllm.compilation.counter import compilation_counter

    twin = save_quantized(tmp_path, family, **FUSED[family])
    compilation = {"mode": 3, "backend": "eager", "cudagraph_mode": "NONE", "compile_sizes": []}
    torch.compiler.reset()
    server = Server(tmp_path, enforce_eager=False, compilation_config=compilation, **options)
    with compilation_counter.expect(num_graphs_seen=1, num_piecewise_capturable_graphs_seen=3):
        assert server.error(twin) < BOUND


def test_the_key_of_compiled_code_follows_the_layers(tmp_path):
    """Checkpoints in one place with equal settings, of which the last has other scales' types."""

    def key():
        return Server(tmp_path).config.compile_factors()

    def widen(tensors):
        tensors |= {name: x.float() for name, x in tensors.items() if name.endswith("scales")}

    save_quantized(tmp_path, "qwen3")
    first = key()
    assert key() == first
    edit_tensors(tmp_path, widen)
    assert key() != first


TENSORS, STAGES = {"tensor_parallel_size": 2}, {"pipeline_parallel_size": 2}
BY_EXPERT = TENSORS | {"enable_expert_parallel": True}
SHARDED = [
    ("llama", "gptq", FUSED["llama"] | {"num_key_value_heads": 1}, TENSORS),
    ("phi3", "fp8", {"head_dim": 32}, TENSORS),
    ("qwen3_moe", "gptq", EXPERTS, TENSORS),
    ("qwen3_moe", "awq", EXPERTS, BY_EXPERT),
    (
        "glm4_moe",
        "awq",
        OTHERS["glm4_moe"],
        BY_EXPERT | {"expert_placement_strategy": "round_robin"},
    ),
    ("llama", "awq", {}, STAGES),
    ("qwen3_moe", "awq", EXPERTS, STAGES),
]


def run_rank(rank, folder, twins):
    emulation.install()
    for index, (twin, (family, *_, options)) in enumerate(zip(twins, SHARDED, strict=True)):
        server = Server(folder / str(index), rank, folder / "meeting", **options)
        layers = 1 if options == STAGES else 2
        assert count(server, mircuda.Linear) == layers * (2 if family == "qwen3_moe" else 4)
        assert count(server, mircuda.MoE) == layers * ("moe" in family)
        if "expert_placement_strategy" in options:
            assert server.model.model.layers[0].mlp.experts.expert_map[2 + rank] == 1
        assert server.error(twin) < BOUND, SHARDED[index]


def test_two_ranks_give_the_whole(tmp_path):
    """Over gloo, in processes of their own."""
    twins = [
        save_quantized(tmp_path / str(index), family, format, **settings)
        for index, (family, format, settings, _) in enumerate(SHARDED)
    ]
    torch.multiprocessing.spawn(run_rank, (tmp_path, twins), nprocs=2)
