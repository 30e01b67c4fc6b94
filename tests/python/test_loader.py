"""from_pretrained: its options, its refusals, and the model that it gives."""

import copy
import shutil

import huggingface_hub
import mircuda
import pytest
import torch
from mircuda._transformers import _download, _source
from models import (
    EMBEDDINGS,
    LAYERS,
    QWEN_EXPERTS,
    assert_logits_match,
    convert_to_awq,
    dequantized,
    edit_config,
    edit_tensors,
    load,
    prompt,
    save_model,
)
from quantizer import MAX_TOKENS, dequantize, error, random_matrix
from transformers import AutoConfig, LlamaForCausalLM

ATTENTION, MLP = "model.layers.1.self_attn", "model.layers.1.mlp"
LINEAR_ATTENTION = "model.layers.1.linear_attn"


@pytest.fixture(scope="module")
def llama(tmp_path_factory):
    return save_model(tmp_path_factory.mktemp("llama"), "llama", attention_bias=True)


@pytest.fixture
def nothing_may_load(monkeypatch):
    monkeypatch.setattr(mircuda._packing.Layout, "pack", lambda *_: pytest.fail("packed weights"))
    monkeypatch.setattr(_source.Slice, "__getitem__", lambda *_: pytest.fail("read a tensor"))


@pytest.mark.parametrize(
    "options", [{}, {"join": False}, {"dtype": "float16"}, {"dtype": torch.float32}], ids=str
)
def test_dense_model(device, llama, tmp_path, options):
    model = load(llama, device, **options)
    assert str(options.get("dtype", "bfloat16")) in str(model.dtype)
    assert isinstance(model.get_submodule(f"{ATTENTION}.q_proj"), mircuda.Linear) == (
        "join" in options
    )
    assert_logits_match(model, llama, tmp_path, prompt(2, 7))


@pytest.mark.parametrize(
    ("model_type", "activation", "down"),
    [("starcoder2", "act", "c_proj"), ("llama", "act_fn", "down_proj")],
)
def test_awq_scales_divide_the_activation(device, tmp_path, model_type, activation, down):
    folder = save_model(tmp_path / "model", model_type)
    twin, scales, ids = convert_to_awq(folder, tmp_path), torch.rand(128).half() + 0.2, prompt(2, 4)
    edit_tensors(folder, lambda x: x.update({f"{MLP}.{activation}.scales": scales}))
    twin.get_submodule(f"{MLP}.{down}").weight /= scales
    assert error(load(folder, device)(ids.to(device)).logits, twin(ids).logits) < 0.03
    edit_tensors(folder, add(f"{MLP}.{activation}.scales", 1))
    with pytest.raises(mircuda.ArgumentError, match="scales: expected the MLP's width"):
        load(folder, device)


def test_moe_model(device, tmp_path):
    folder = save_model(tmp_path / "model", "qwen3_moe", norm_topk_prob=True, **QWEN_EXPERTS)
    edit_config(folder, output_router_logits=True)
    # A near tie between experts goes either way in 16 bits, so take the prompt with the fewest.
    ids = prompt(512, 6)
    scores = dequantized(folder, tmp_path)(ids).router_logits
    best = torch.stack(scores).topk(3).values.unflatten(1, ids.shape)
    clearest = (best[..., 1] - best[..., 2]).amin((0, 2)).argmax()
    assert_logits_match(load(folder, device), folder, tmp_path, ids[clearest, None])


@pytest.mark.parametrize("quantized", [LAYERS, f"{LAYERS}|{EMBEDDINGS}"], ids=["plain", "packed"])
def test_tied_embeddings_are_held_once(device, tmp_path, quantized):
    folder = save_model(tmp_path / "model", "llama", quantized, tie_word_embeddings=True)
    model = load(folder, device)
    held = "weight" if quantized == LAYERS else "packed"
    assert getattr(model.lm_head, held) is getattr(model.model.embed_tokens, held)
    assert_logits_match(model, folder, tmp_path, prompt(1, 5))


def test_a_stored_copy_of_a_tied_tensor_is_shared_unless_it_differs(device, llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model")
    edit_config(folder, tie_word_embeddings=True)
    model = load(folder, device)
    assert not torch.equal(model.lm_head.weight, model.model.embed_tokens.weight)
    edit_tensors(folder, lambda x: x["lm_head.weight"].copy_(x["model.embed_tokens.weight"]))
    model = load(folder, device)
    assert model.lm_head.weight is model.model.embed_tokens.weight


def test_generates_what_its_own_logits_say(device, llama):
    model = load(llama, device, dtype=torch.float32)
    ids = model.generate(prompt(2, 5).to(device), min_new_tokens=6, max_new_tokens=6)
    logits = model(ids[:, :-1]).logits
    logits[..., model.config.eos_token_id] = -torch.inf
    assert torch.equal(logits.argmax(-1)[:, 4:], ids[:, 5:])


def test_compiles_as_one_graph(device, llama):
    model, ids = load(llama, device), prompt(1, 5).to(device)
    graphs = []

    def keep(graph, _):
        graphs.append(graph)
        return graph

    compiled = torch.compile(model, fullgraph=True, backend=keep)
    for _ in range(2):
        assert error(compiled(ids).logits, model(ids).logits) < 1e-2
    (graph,) = graphs
    assert graph.code.count("torch.ops.mircuda.linear") == 4 * model.config.num_hidden_layers
    assert len({layer.mlp.down_proj.description for layer in model.model.layers}) == 1


@pytest.mark.real_gpu
def test_generates_in_cuda_graphs(device, tmp_path):
    settings = QWEN_EXPERTS | {"num_hidden_layers": 1}
    model = load(save_model(tmp_path, "qwen3_moe", **settings), device)
    ids = prompt(1, 5).to(device)
    options = {"min_new_tokens": 8, "max_new_tokens": 8, "output_logits": True}
    counters = torch._dynamo.utils.counters
    counters.clear()
    run = model.generate(
        ids, cache_implementation="static", return_dict_in_generate=True, **options
    )
    assert counters["stats"]["unique_graphs"] and not counters["inductor"]["cudagraph_skips"]
    expected = model(run.sequences[:, :-1]).logits[0, 4:]
    assert torch.tensor([*map(error, torch.cat(run.logits), expected)]).median() < 0.03


def test_projections_serve_any_order_and_input(device, llama):
    joined, apart = (load(llama, device, join=x).get_submodule(ATTENTION) for x in (True, False))
    x, y = torch.randn(2, 3, 128).to(device, torch.bfloat16)
    for name, input in (("k", x), ("q", x), ("k", y), ("v", x), ("v", y)):
        outputs = (getattr(attention, f"{name}_proj")(input) for attention in (joined, apart))
        assert error(*outputs) < 4e-3


def test_model_never_drops_weights_or_gradients(device, llama, tmp_path):
    model, ids = load(llama, device), prompt(1, 5).to(device)
    before = model(ids).logits
    assert model.to(device).eval() is model
    attempts = [
        lambda: model.to(torch.float16),
        lambda: model.to("meta"),
        model.state_dict,
        lambda: model.save_pretrained(tmp_path / "saved"),
        lambda: copy.deepcopy(model),
        lambda: model.requires_grad_()(ids).logits.sum().backward(),
    ]
    for attempt in attempts:
        with pytest.raises(mircuda.UnsupportedError):
            attempt()
    assert torch.equal(model(ids).logits, before)
    assert not (tmp_path / "saved").exists()


def test_state_dict_is_refused_before_anything_is_written(llama, tmp_path):
    replaced = dequantized(llama, tmp_path, torch.bfloat16)
    checkpoint, zeros = mircuda.Checkpoint(llama), torch.zeros(256, 128)
    layers = {path: checkpoint.matrix(path) for path in checkpoint.layers}
    mircuda.replace_layers(replaced, layers, max_tokens=MAX_TOKENS)
    for model in (load(llama, "cpu"), replaced):
        for part, prefix in ((model, "model."), (model.model, "")):
            for name in ("self_attn.k_proj", "self_attn.o_proj", "mlp.up_proj"):
                keys = (f"{prefix}embed_tokens.weight", f"{prefix}layers.1.{name}.weight")
                with pytest.raises(mircuda.UnsupportedError, match=f"{name}.* overwritten"):
                    part.load_state_dict(dict.fromkeys(keys, zeros), strict=False)
        assert model.model.embed_tokens.weight.any()
        model.load_state_dict({"model.embed_tokens.weight": zeros}, strict=False)
        assert not model.model.embed_tokens.weight.any()


def test_shows_progress(device, llama, capsys):
    load(llama, device, progress=True)
    assert "Packing: 100%" in capsys.readouterr().err
    load(llama, device)
    assert "%" not in capsys.readouterr().err


def test_takes_a_hub_id(device, llama, tmp_path, monkeypatch):
    repository, commit = tmp_path / "models--tiny--llama", "0" * 40
    shutil.copytree(llama, repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "v1").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(tmp_path))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    model, ids = load("tiny/llama", device, revision="v1"), prompt(1, 3).to(device)
    assert torch.equal(model(ids).logits, load(llama, device)(ids).logits)


def test_downloads_what_the_library_reads(llama, tmp_path, monkeypatch):
    remote, local = shutil.copytree(llama, tmp_path / "remote"), tmp_path / "local"

    def download(*_, allow_patterns, ignore_patterns, token, **options):
        assert token == "secret"
        patterns = {"allow_patterns": allow_patterns, "ignore_patterns": ignore_patterns}
        names = (str(x.relative_to(remote)) for x in remote.rglob("*.*"))
        for name in huggingface_hub.utils.filter_repo_objects(names, **patterns):
            (local / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(remote / name, local / name)
        return local

    def fetched():
        return sorted(x.name for x in local.rglob("*.safetensors"))

    def load_from_hub():
        options = {"config": AutoConfig.from_pretrained(llama), "local_files_only": True}
        return load("tiny/llama", "cpu", model_class=LlamaForCausalLM, token="secret", **options)

    monkeypatch.setattr(_download, "snapshot_download", download)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)
    edit_config(remote, quantization={"quant_method": "aqlm"})
    with pytest.raises(mircuda.UnsupportedError, match="aqlm"):
        load_from_hub()
    assert not fetched()
    shutil.copy(llama / "config.json", remote)
    (remote / "more").mkdir()
    shutil.copy(llama / "model.safetensors", remote / "more/shard.safetensors")
    index = '{"weight_map": {"lm_head.weight": "more/shard.safetensors"}}'
    (remote / "model.safetensors.index.json").write_text(index)
    load_from_hub()
    assert fetched() == ["model.safetensors"]
    for folder in (remote, local):
        (folder / "model.safetensors").unlink()
    load_from_hub()
    assert fetched() == ["shard.safetensors"]


def test_unknown_setting_is_logged(llama, tmp_path, caplog):
    folder = shutil.copytree(llama, tmp_path / "model")
    edit_config(folder, quantization={"bits": 4, "group_size": 64, "novelty": 1})
    load(folder, "cpu")
    (record,) = (x for x in caplog.records if x.name == "mircuda")
    assert record.levelname == "WARNING" and "novelty" in record.message


@pytest.mark.real_gpu
def test_device_maps(device, llama):
    ids = prompt(1, 5).to(device)
    expected = load(llama, device)(ids).logits
    for device_map in ("auto", "sequential", "cuda", 0, {"": 0, "model.embed_tokens": "cpu"}):
        model = load(llama, device_map)
        assert model.model.embed_tokens.weight.is_cuda != isinstance(device_map, dict)
        assert error(model(ids).logits, expected) < 1e-6
    with pytest.raises(mircuda.ArgumentError, match="is quantized: device: expected a CUDA"):
        load(llama, "cpu")
    with pytest.raises(mircuda.UnsupportedError, match="does not fit"):
        load(llama, "auto", max_memory={0: 200_000, "cpu": 1 << 30})


@pytest.mark.real_gpu
def test_memory_peaks_at_the_packed_model(device, tmp_path):
    sizes = {"hidden_size": 512, "intermediate_size": 2048, "head_dim": 128}
    folder = save_model(tmp_path, "llama", **sizes)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_stats().get("requested_bytes.all.current", 0)
    model = load(folder, device)
    stored = (folder / "model.safetensors").stat().st_size
    assert 0.95 * stored < model.get_memory_footprint() < 1.05 * stored
    assert torch.cuda.memory_stats()["requested_bytes.all.peak"] - before < 1.1 * stored


def remove(name):
    return lambda folder: edit_tensors(folder, lambda tensors: tensors.pop(name))


def configure(**changes):
    return lambda folder: edit_config(folder, **changes)


DAMAGE = {
    "aqlm.* not supported": configure(quantization={"quant_method": "aqlm"}),
    "mode: expected 4 bits and a group_size of 32": configure(
        quantization={"bits": 4, "group_size": 64, "mode": "mxfp4"}
    ),
    r"expected \[outputs, inputs\] of .*256": configure(intermediate_size=256),
    r"weight: expected \[300, 128\] from config.json": configure(vocab_size=300),
    "layers.2.* the checkpoint lacks it": configure(num_hidden_layers=3),
    "model.norm.weight: .* the checkpoint lacks it": remove("model.norm.weight"),
    "v_proj.scales: expected this tensor": remove(f"{ATTENTION}.v_proj.scales"),
    "v_proj.bias: the model has this tensor": remove(f"{ATTENTION}.v_proj.bias"),
    "no .safetensors file": lambda folder: (folder / "model.safetensors").unlink(),
}


@pytest.mark.parametrize("message", DAMAGE)
def test_bad_checkpoint_is_refused_first(llama, tmp_path, nothing_may_load, message):
    folder = shutil.copytree(llama, tmp_path / "model")
    DAMAGE[message](folder)
    with pytest.raises(mircuda.Error, match=message):
        load(folder, "cpu")


def change(name, new):
    """Sets a tensor to a function of the old one, if there is one."""
    return lambda tensors: tensors.update({name: new(tensors.get(name))})


def add(name, *shape):
    return change(name, lambda _: torch.ones(shape))


def move(old, new):
    return lambda x: x.update({k.replace(old, new): x.pop(k) for k in list(x) if old in k})


def unquantize(path):
    def edit(tensors):
        parts = (tensors.pop(f"{path}.{part}") for part in ("weight", "scales", "biases"))
        tensors[f"{path}.weight"] = dequantize(*parts).bfloat16()

    return edit


def to_fp8(weight):
    return weight.to(torch.float8_e4m3fn)


MODELS = {
    "llama": {},
    "qwen3_moe": QWEN_EXPERTS,
    "qwen3_next": QWEN_EXPERTS | {"layer_types": ["linear_attention"] * 2},
    "falcon_h1": {"mamba_d_ssm": 128, "mamba_n_heads": 4, "mamba_d_state": 16},
    "olmoe": {"num_experts": 4, "num_experts_per_tok": 2, "hidden_act": "gelu"},
}
MISREAD = {
    "A_log: holds quantized codes": ("qwen3_next", change(f"{LINEAR_ATTENTION}.A_log", to_fp8)),
    "lm_head.pre_quant_scale: ": ("llama", add("lm_head.pre_quant_scale", 128)),
    "lm_head.lora_A.weight: ": ("llama", add("lm_head.lora_A.weight", 8, 128)),
    "both stand for the model's model.norm.weight": ("llama", add("norm.weight", 128)),
    "v_proj.weight: .* not convert .*self_attn.values": ("llama", move("v_proj", "values")),
    "mlp.statics.shift: ": ("qwen3_moe", add(f"{MLP}.statics.shift", 4)),
    "experts.2.down_proj.weight: expected the same shape, bits": (
        "qwen3_moe",
        unquantize(f"{MLP}.experts.2.down_proj"),
    ),
    "falcon_h1: mlx-lm multiplies its weights": (
        "falcon_h1",
        change("model.layers.1.mamba.conv1d.weight", lambda x: x.mT.contiguous()),
    ),
    r"experts: mircuda has no kernel for its activation, with .*GELUActivation": (
        "olmoe",
        lambda _: None,
    ),
}


@pytest.mark.parametrize("message", MISREAD)
def test_no_tensor_is_misread_or_dropped(tmp_path, nothing_may_load, message):
    model_type, edit = MISREAD[message]
    edit_tensors(save_model(tmp_path, model_type, **MODELS[model_type]), edit)
    with pytest.raises(mircuda.Error, match=message):
        load(tmp_path, "cpu")


def test_plain_experts_without_a_kernel_stay_with_transformers(device, tmp_path):
    settings = MODELS["olmoe"] | {"num_experts_per_tok": 4}
    folder = save_model(tmp_path / "model", "olmoe", r"attn\.\w_proj$", **settings)
    assert_logits_match(
        load(folder, device, experts_implementation="eager"), folder, tmp_path, prompt(1, 5)
    )


def test_bad_options_are_refused_first(llama, tmp_path, nothing_may_load):
    plain = save_model(tmp_path / "plain", "llama", quantized="nothing")
    mixture = save_model(tmp_path / "mixture", "qwen3_moe", **QWEN_EXPERTS)
    refusals = {
        "has no quantized layer .* quantize=": (plain, {}),
        "quantize: expected one of": (plain, {"quantize": "int3"}),
        "missing: .*No such file": (tmp_path / "missing", {}),
        "dtype: expected bfloat16": (llama, {"dtype": "int8"}),
        "dtype: expected BF16 or F16": (mixture, {"dtype": torch.float32}),
        "expected an entry that covers lm_head": (llama, {"device_map": {"model": "cpu"}}),
        "tp_plan: mircuda does not load": (llama, {"tp_plan": "auto"}),
        "'int8' contradicts fp8_input": (llama, {"activations": "int8", "fp8_input": "never"}),
        "fp8_input: expected one of": (llama, {"fp8_input": False}),
        '"disk" is not supported': (llama, {"device_map": {"": "cpu", "lm_head": "disk"}}),
        "is quantized: device: expected a CUDA device": (llama, {"device_map": "meta"}),
    }
    for message, (folder, options) in refusals.items():
        with pytest.raises(mircuda.Error, match=message):
            load(folder, "cpu", **options)


def test_unused_tensors_are_reported(llama, tmp_path):
    folder = shutil.copytree(llama, tmp_path / "model")
    edit_config(folder, num_hidden_layers=1)
    with pytest.warns(UserWarning, match="no use for .* such as model.layers.1"):
        load(folder, "cpu")
    edit_config(folder, num_hidden_layers=2)
    edit_tensors(folder, add("lm_head.input_scale", 1))
    with pytest.warns(match="no use for .*input_scale"):
        load(folder, "cpu")


def test_replaces_layers_of_any_model(device):
    from transformers.pytorch_utils import Conv1D

    (first, first_weight), (second, second_weight) = random_matrix(128, 64), random_matrix(64, 192)
    with torch.device("meta"):
        model = torch.nn.Sequential(
            torch.nn.Linear(128, 64, False), Conv1D(192, 64), torch.nn.ReLU()
        )
    model[1].bias = None
    options = {"device": device, "max_tokens": MAX_TOKENS}
    for path, message in {"2": "expected a Linear", "3": "no such", "1": "outputs, in"}.items():
        with pytest.raises(mircuda.Error, match=message):
            mircuda.replace_layers(model, {path: first}, **options)
    mircuda.replace_layers(model, {"0": first, "1": second}, **options)
    x = torch.randn(3, 128).bfloat16()
    assert error(model(x.to(device)), (x.float() @ first_weight.T @ second_weight.T).relu()) < 1e-2
