"""generate() against transformers' own loop: its modes, its callbacks and what it returns."""

import functools
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor

import mircuda
import pytest
import torch
from generating import (
    FULL_OUTPUT,
    WIDE,
    captures,
    forced,
    generate,
    left_padded,
    reference,
    step_errors,
    watching,
)
from mircuda._generate import _cuda, _head, _stepper
from mircuda._library import fail
from models import load, prompt, save_model
from quantizer import error
from test_generate_families import OTHERS, WINDOWS
from transformers import DynamicCache
from transformers.models.qwen2 import modeling_qwen2

MODELS = {
    "chain": ("qwen2", WIDE | WINDOWS | {"use_sliding_window": True}),
    "forward": ("gemma2", WINDOWS | {"tie_word_embeddings": False}),
}
SAMPLED = {"do_sample": True, "temperature": 0.7, "top_k": 20, "top_p": 0.9}
MANY_ENDS = list(range(3, 256, 7))
ENDLESS = {"max_new_tokens": 10, "eos_token_id": None}


@pytest.fixture(scope="module")
def folders(tmp_path_factory):
    @functools.cache
    def folder(way):
        return save_model(tmp_path_factory.mktemp(way), MODELS[way][0], **MODELS[way][1])

    return folder


@pytest.fixture(params=MODELS)
def way(request):
    return request.param


@pytest.fixture
def model(device, folders, way):
    return load(folders(way), device)


@pytest.fixture
def chained(device, folders):
    return load(folders("chain"), device)


def random_state(device):
    return torch.cuda.get_rng_state() if device.type == "cuda" else torch.get_rng_state()


def loop_on_logits(model, logits, **options):
    """transformers' loop, with these in place of the model's, whose rounding would differ."""
    steps = iter(logits)

    def replace(module, inputs, output):
        output.logits = next(steps)[:, None]

    with model.register_forward_hook(replace):
        return generate(model, "loop", **options)


MODES = {
    "greedy": {},
    "ends": {"eos_token_id": MANY_ENDS, "max_new_tokens": 40},
    "least": {"eos_token_id": MANY_ENDS, "min_new_tokens": 9, "suppress_tokens": [5, 6, 7]},
    "one token": {"max_new_tokens": 1},
    "penalty": {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2},
    "sampled": {"do_sample": True},
    "warped": SAMPLED | {"min_p": 0.3, "eos_token_id": MANY_ENDS, "min_new_tokens": 4},
    "sampled penalty": SAMPLED | {"repetition_penalty": 1.5},
    "wide top k": SAMPLED | {"top_k": 300},
    "no top k": SAMPLED | {"top_k": 0},
    "typical": SAMPLED | {"typical_p": 0.5, "num_return_sequences": 2},
}


@pytest.mark.parametrize("mode", MODES)
def test_gives_the_tokens_of_transformers(device, model, way, mode):
    for lengths in ([6], [3, 11, 7]):
        options = left_padded(device, *lengths) | {"max_new_tokens": 16} | MODES[mode]
        tokens, state = generate(model, way, **options), random_state(device)
        options |= FULL_OUTPUT | {"output_scores": True}
        run = generate(model, way, **options)
        expected = loop_on_logits(model, run.logits, **options)
        assert torch.equal(state, random_state(device))
        assert torch.equal(tokens, expected.sequences)
        assert type(run) is type(expected) and run.keys() == expected.keys()
        for name in ("sequences", "scores", "logits"):
            torch.testing.assert_close(run[name], expected[name], rtol=0, atol=0)


def test_top_k_keeps_all_scores_that_tie(device, chained):
    options = left_padded(device, 5) | ENDLESS | {"do_sample": True, "top_k": 2}
    options["logits_processor"] = [lambda ids, scores: torch.zeros_like(scores)]
    assert torch.equal(generate(chained, "chain", **options), reference(chained, **options))


class Callbacks:
    """Notes every call, and draws random numbers in each."""

    def __init__(self):
        self.calls = []

    def note(self, name, ids):
        self.calls.append(
            (name, ids.tolist(), ids.device, torch.rand((), device=ids.device).item())
        )

    def process(self, ids, scores):
        self.note("process", ids)
        return scores.roll(1, 1)

    def stop(self, ids, scores):
        self.note("stop", ids)
        return ids[:, -1] % 5 == 0

    def put(self, ids):
        self.note("put", ids)

    def end(self):
        self.calls.append("end")

    def options(self):
        lists = {"logits_processor": [self.process], "stopping_criteria": [self.stop]}
        return lists | {"streamer": self}


@pytest.mark.parametrize("lengths", [[6], [3, 11, 7]], ids=str)
def test_callbacks_never_see_the_host_run_ahead(device, model, way, lengths):
    options = left_padded(device, *lengths) | SAMPLED | FULL_OUTPUT | {"max_new_tokens": 60}
    ours, theirs = Callbacks(), Callbacks()
    run = generate(model, way, **options, **ours.options())
    loop_on_logits(model, run.logits, **options, **theirs.options())
    assert ours.calls == theirs.calls and 1 < len(run.logits) < 60


def assert_continues(model, way, inputs, cache=lambda: None):
    """A second turn on the returned cache, and that cache itself, are those of transformers."""
    ending = {"stopping_criteria": [lambda ids, _: ids[:, 0] * 0 + ids.shape[1] >= ends]}
    ours, theirs = cache(), cache()
    for _ in range(2):
        ends = inputs["input_ids"].shape[1] + 13
        options = inputs | ending | {"eos_token_id": None}
        run = generate(
            model, way, **options, max_new_tokens=30, past_key_values=ours, **FULL_OUTPUT
        )
        expected = reference(model, **options, past_key_values=theirs, **forced(run.sequences))
        assert step_errors(run, expected).max() < 0.04
        assert ours in (None, run.past_key_values)
        ours, theirs = run.past_key_values, expected.past_key_values
        assert ours.get_seq_length() == theirs.get_seq_length() == ends - 1
        ids = torch.cat((run.sequences, run.sequences[:, -3:]), 1)
        mask = torch.nn.functional.pad(inputs["attention_mask"], (0, 16), value=1)
        inputs = {"input_ids": ids, "attention_mask": mask}
    for layer, other in zip(ours.layers, theirs.layers, strict=True):
        if hasattr(layer, "keys"):
            assert error(layer.keys[:, :, -8:], other.keys[:, :, -8:]) < 0.04
            assert layer.values.shape == other.values.shape


@pytest.mark.parametrize("lengths", [[4], [12, 2]], ids=str)
@pytest.mark.parametrize("cache", [lambda: None, DynamicCache], ids=["returned", "given"])
def test_cache_carries_a_conversation_on(device, model, way, lengths, cache):
    assert_continues(model, way, left_padded(device, *lengths), cache)


def test_new_tokens_alone_need_the_whole_mask(device, chained):
    ids = prompt(1, 9).to(device)
    whole = generate(chained, "chain", ids, **ENDLESS, **FULL_OUTPUT)

    def rest(way, length):
        cache, mask = chained(ids[:, :6]).past_key_values, ids.new_ones(1, length)
        options = forced(whole.sequences[:, 6:]) | {"eos_token_id": None}
        return generate(
            chained, way, ids[:, 6:], past_key_values=cache, attention_mask=mask, **options
        )

    assert step_errors(rest("chain", 9), whole).max() < 0.04
    with pytest.raises(RuntimeError, match="0 elements"):  # from transformers itself
        rest("loop", 3)


def test_recurrent_state_is_returned_without_a_step_too_many(device, tmp_path):
    model = load(save_model(tmp_path, "qwen3_next", **OTHERS["qwen3_next"]), device)
    assert_continues(model, "forward", left_padded(device, 5))


def test_cache_grows_during_a_call(device, model, way, monkeypatch):
    monkeypatch.setattr(_stepper, "capacity_for", lambda batch, length, _: length + 3)
    inputs = left_padded(device, 2, 4) | {"eos_token_id": None}
    with captures() as made:
        run = generate(model, way, **inputs, max_new_tokens=14, **FULL_OUTPUT)
    assert len(made) == 4
    assert step_errors(run, reference(model, **inputs, **forced(run.sequences))).max() < 0.04


def test_one_capture_serves_many_lengths_and_modes(device, model, way):
    first = left_padded(device, 5) | ENDLESS
    expected = generate(model, way, **first)
    with captures() as made:
        for length, options in ((1, {}), (40, SAMPLED), (17, {"cache_implementation": "static"})):
            generate(model, way, **left_padded(device, length), max_new_tokens=length, **options)
        assert torch.equal(generate(model, way, **first), expected)
    assert not made


def test_unusual_prompts(device, chained):
    inputs = left_padded(device, 6, 6) | {"eos_token_id": None}
    holes = inputs | {"attention_mask": inputs["attention_mask"].clone()}
    holes["attention_mask"][0, 2] = 0
    spread = inputs | {"position_ids": 3 * torch.arange(6, device=device).repeat(2, 1)}
    embedded = inputs | {"inputs_embeds": chained.model.embed_tokens(inputs["input_ids"]).flip(1)}
    chunked = inputs | {"prefill_chunk_size": 4}
    for way, given in (
        ("forward", holes),
        ("forward", spread),
        ("chain", embedded),
        ("chain", chunked),
    ):
        run = generate(chained, way, **given, max_new_tokens=6, **FULL_OUTPUT)
        assert step_errors(run, reference(chained, **given, **forced(run.sequences))).max() < 0.04


@pytest.mark.parametrize(
    "options",
    [
        {"num_beams": 2},
        {"use_cache": False},
        {"prompt_lookup_num_tokens": 2},
        {"output_hidden_states": True, "return_dict_in_generate": True},
    ],
    ids=str,
)
def test_other_requests_take_the_loop_of_transformers(device, chained, options):
    inputs = left_padded(device, 5) | ENDLESS
    generate(chained, "loop", **inputs, **options)
    generate(chained, "chain", **inputs)


class Doubled(torch.nn.Module):
    def __init__(self, layer):
        super().__init__()
        self.layer = layer

    def forward(self, x):
        return 2 * self.layer(x)


def wrap(owner, name):
    function = getattr(owner, name)
    return owner, name, functools.wraps(function)(lambda *x, **y: function(*x, **y))


def attention_of(model):
    return model.model.layers[1].self_attn


def put(owner, name, make):
    return lambda model: (owner(model), name, make(model))


# What is set to what, and the way that is left.
CHANGES = {
    "adapter": (
        put(attention_of, "o_proj", lambda x: Doubled(attention_of(x).o_proj).eval()),
        "loop",
    ),
    "hook": (put(attention_of, "_forward_pre_hooks", lambda _: {0: lambda *_: None}), "loop"),
    "forward": (lambda x: wrap(attention_of(x), "forward"), "loop"),
    "class": (lambda _: wrap(modeling_qwen2.Qwen2RMSNorm, "forward"), "loop"),
    "function": (lambda _: wrap(modeling_qwen2, "rotate_half"), "loop"),
    "training": (put(attention_of, "training", lambda _: True), "loop"),
    "dynamic rope": (put(lambda x: x.model.rotary_emb, "rope_type", lambda _: "dynamic"), "loop"),
    "no norm": (put(lambda x: x.model, "norm", lambda _: torch.nn.Identity().eval()), "forward"),
    "scale": (put(attention_of, "scaling", lambda _: 1.0), "chain"),
    "window": (put(lambda x: x.config, "sliding_window", lambda _: 3), "chain"),
    "weight": (
        put(lambda x: x.model.norm.weight, "data", lambda x: -x.model.norm.weight.data),
        "chain",
    ),
}


@pytest.mark.parametrize("change", CHANGES)
def test_a_changed_model_is_followed(device, chained, change):
    inputs = left_padded(device, 7) | {"eos_token_id": None}
    before = generate(chained, "chain", **inputs, max_new_tokens=6)
    setting, way = CHANGES[change]
    owner, name, value = setting(chained)
    old = getattr(owner, name)
    setattr(owner, name, value)
    try:
        run = generate(chained, way, **inputs, max_new_tokens=6, **FULL_OUTPUT)
        assert step_errors(run, reference(chained, **inputs, **forced(run.sequences))).max() < 0.08
    finally:
        delattr(owner, name) if change == "forward" else setattr(owner, name, old)
    assert torch.equal(generate(chained, "chain", **inputs, max_new_tokens=6), before)


def test_exact_head_follows_its_weights_and_needs_room(device, chained, monkeypatch):
    options = left_padded(device, 5) | ENDLESS
    with watching(mircuda.Head, "forward") as calls:
        first = generate(chained, "chain", **options)
    assert len(calls) == 10
    weight = chained.lm_head.weight.data
    weight.copy_(weight.flip(0))
    second = generate(chained, "chain", **options)
    assert second[0, 5] == 255 - first[0, 5]
    assert torch.equal(second, generate(chained, "chain", **options, **FULL_OUTPUT).sequences)
    weight.copy_(weight.flip(0))
    monkeypatch.setattr(_cuda, "free_bytes", lambda _: 0)
    with watching(mircuda.Head, "forward") as calls:
        assert torch.equal(generate(chained, "chain", **options), first)
    assert not calls
    generate(chained, "loop", **left_padded(device, 5, 5), **ENDLESS)


def test_first_pass_of_the_head_is_close(device):
    weight = torch.randn(300, 256).to(device, torch.bfloat16)
    weight[7] = 0
    table = mircuda.Embedding(_head.quantize_to_6_bits(weight), device=device)
    assert error(table(torch.arange(300, device=device)), weight) < 0.03


def test_threads_and_nested_calls(device, model, way):
    prompts = [prompt(batch, 3 + batch).to(device) for batch in (1, 1, 2, 3)]
    expected = [generate(model, way, x, **ENDLESS) for x in prompts]
    model.config.touched = True  # so that the threads capture anew
    together = threading.Barrier(len(prompts))

    def work(ids):
        together.wait(60)
        stream = torch.cuda.Stream() if ids.is_cuda and len(ids) > 1 else None
        with torch.cuda.stream(stream):
            results = [model.generate(ids, **ENDLESS).cpu() for _ in range(3)]
            model.generate(ids, **ENDLESS, **SAMPLED, disable_compile=len(ids) == 3)
        return results

    with ThreadPoolExecutor(len(prompts)) as threads:
        for results, tokens in zip(threads.map(work, prompts), expected, strict=True):
            assert all(torch.equal(x, tokens.cpu()) for x in results)

    def nest(ids, scores):
        assert torch.equal(model.generate(prompts[1], **ENDLESS), expected[1])
        return scores

    assert torch.equal(model.generate(prompts[0], **ENDLESS, logits_processor=[nest]), expected[0])


def test_inference_mode_and_a_failed_call_leave_no_trace(device, model, way):
    options = left_padded(device, 5) | ENDLESS | SAMPLED
    with torch.inference_mode():
        expected = generate(model, way, **options)
    with pytest.raises(ZeroDivisionError):
        model.generate(
            **options, stopping_criteria=[lambda ids, _: ids[:, 0] < 1 / (8 - ids.shape[1])]
        )
    for _ in range(2):
        assert torch.equal(generate(model, way, **options), expected)


def test_memory_goes_with_the_model(device, folders, way):
    def run():
        model = load(folders(way), device)
        gc.collect()
        model.generate(prompt(1, 5).to(device), **ENDLESS)
        ((_, stepper),) = model._mircuda_steppers._idle
        return [weakref.ref(x) for x in (model, model.lm_head.weight, stepper)]

    run()  # cuBLAS keeps its workspaces
    gc.collect()
    before = torch.cuda.memory_allocated() if device.type == "cuda" else 0
    gc.disable()
    try:
        assert [reference() for reference in run()] == [None] * 3
        assert device.type != "cuda" or torch.cuda.memory_allocated() == before
    finally:
        gc.enable()


def test_model_keeps_its_class_and_outputs(device, chained):
    assert isinstance(chained, modeling_qwen2.Qwen2ForCausalLM)
    assert str(type(chained)) == str(modeling_qwen2.Qwen2ForCausalLM)
    assert len(chained(prompt(1, 3).to(device), output_hidden_states=True).hidden_states) == 3


@pytest.mark.real_gpu
def test_cudnn_is_avoided_without_its_switch(device, folders):
    ours, theirs = (load(folders("chain"), device, attn_implementation=x) for x in (None, "sdpa"))
    switch = []

    def look(ids, scores):
        switch.append(torch.backends.cuda.cudnn_sdp_enabled())
        return scores

    for inputs in (left_padded(device, 7), left_padded(device, 21, 3)):
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
            logits = ours(**inputs).logits
            for call in (ours.generate, functools.partial(reference, ours)):
                call(**inputs, **ENDLESS, logits_processor=[look])
        names = " ".join({event.name for event in profile.events()})
        assert "scaled_dot_product" in names and "cudnn" not in names
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):
            assert error(logits[:, -3:], theirs(**inputs).logits[:, -3:]) < 0.02
    assert all(switch)


def test_a_missing_kernel_only_slows_generate_down(device, chained, monkeypatch, caplog):
    """As when a cache that may not grow was warmed for the layers alone."""
    monkeypatch.setattr(mircuda.Linear, "fused", lambda *_, **__: fail(6, "not in the cache"))
    for _ in range(2):
        generate(chained, "forward", **left_padded(device, 5), **ENDLESS)
    (warning,) = (x.message for x in caplog.records if x.levelname == "WARNING")
    assert "not in the cache" in warning
