"""The head, speculation and the plans for attention, in vLLM's scheduler, runner and sampler."""

from types import SimpleNamespace
from unittest.mock import patch

import mircuda
import torch
from formats import save_quantized
from mircuda import _attention
from mircuda._generate import _cuda

PROMPTS = [[5, 6, 7] * 2, [9], [*range(10, 35)]]
GREEDY = {"temperature": 0}
# Each request's settings, and the logits that the head must give, or None if it must not run.
BATCHES = [
    ([GREEDY] * 3, 1),
    ([GREEDY, {"top_k": 3}, {"top_k": 2, "top_p": 0.9, "temperature": 2}], 3),
    ([GREEDY, {"top_k": 65}], None),
    ([{}], None),
    ([GREEDY | {"logprobs": 0}], None),
    ([GREEDY | {"logit_bias": {3: 1e-3}}], None),
    ([{"top_k": 2, "presence_penalty": 1e-3}], None),
]


def spying(owner, name):
    return patch.object(owner, name, autospec=True, side_effect=getattr(owner, name))


def check_answers(llm, twin, requests, tokens=3):
    """Every token is among the best that its request allows, but for rounding."""
    from vllm import SamplingParams

    settings = [SamplingParams(max_tokens=tokens, ignore_eos=True, **x) for x in requests]
    prompts = [{"prompt_token_ids": x} for x in PROMPTS[: len(requests)]]
    for output, each in zip(llm.generate(prompts, settings, use_tqdm=False), settings, strict=True):
        answer = list(output.outputs[0].token_ids)
        logits = twin(torch.tensor([output.prompt_token_ids + answer[:-1]])).logits[0, -tokens:]
        allowed = each.top_k or logits.shape[1] if each.temperature else 1
        least = logits.topk(allowed).values[:, -1] - logits.std() / 50
        assert (logits[range(tokens), answer] >= least).all(), each


def check_head(engine, folder):
    twin = save_quantized(folder / "first", "llama")
    llm = engine.start(folder / "first", max_num_batched_tokens=16)
    for requests, count in BATCHES:
        with spying(mircuda.Head, "forward") as calls:
            check_answers(llm, twin, requests)
        assert max((x.args[0].top_k for x in calls.call_args_list), default=None) == count, requests
    twin = save_quantized(folder / "second", "llama", shuffled=True)
    with spying(mircuda.Head, "repack") as repacks:
        llm.collective_rpc("reload_weights", kwargs={"weights_path": str(folder / "second")})
    assert repacks.call_count == 1
    check_answers(llm, twin, [GREEDY])


def check_speculation(engine, folder):
    twin = save_quantized(folder, "qwen3", vocab_size=40)  # so that tokens soon repeat
    drafts = {"method": "ngram", "num_speculative_tokens": 2, "prompt_lookup_max": 1}
    llm = engine.start(folder, speculative_config=drafts)
    with spying(_attention._Launcher, "launch") as calls:
        check_answers(llm, twin, [GREEDY] * 3, tokens=8)
    launched = [(x.params.max_new_tokens, y) for (x, y), _ in calls.call_args_list]
    assert any(most == 3 and call.tokens > call.sequences for most, call in launched)
    assert all(call.tokens <= most * call.sequences for most, call in launched)


def run(_, folder):
    import cpu_engine

    check_head(cpu_engine, folder)
    check_speculation(cpu_engine, folder / "speculation")


def test_the_head_and_speculation(tmp_path, monkeypatch):
    monkeypatch.setenv("TRITON_INTERPRET", "1")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")  # or vLLM turns Triton off, as it finds no GPU
    monkeypatch.setenv("VLLM_ENABLE_V1_MULTIPROCESSING", "0")
    torch.multiprocessing.spawn(run, (tmp_path,))


def test_only_graphs_without_vllms_attention_need_no_plan(tmp_path):
    """Graphs of 3 tokens are captured twice, once with a prompt. None has 1 token."""
    from serving import Server
    from vllm.config import CUDAGraphMode

    save_quantized(tmp_path, "qwen3")
    server, one = Server(tmp_path), torch.tensor([5])
    from mircuda._vllm._runner import _plan_attention

    server.step(one)
    with patch.object(_cuda, "is_capturing", lambda: True):
        for new in ([one.repeat(3)], [one] * 3, [one] * 2):
            server.step(*new)
    state = SimpleNamespace(model=server.model, vllm_config=server.config)

    def is_planned(tokens, mode=CUDAGraphMode.FULL, for_capture=False):
        batch = SimpleNamespace(num_tokens_after_padding=tokens)
        return _plan_attention(state, lambda *_, **__: True, batch, mode, for_capture=for_capture)

    assert is_planned(1) and not is_planned(2) and is_planned(3)
    assert is_planned(2, for_capture=True) and is_planned(2, CUDAGraphMode.PIECEWISE)
