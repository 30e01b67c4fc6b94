"""Shortens what vLLM's runner does around a fused model: its head, and its plans for attention."""

from collections.abc import Callable
from functools import cache, partialmethod
from typing import Any

import torch
from torch import Tensor
from vllm.config import CUDAGraphMode
from vllm.v1.worker.gpu import input_batch
from vllm.v1.worker.gpu.model_runner import GPUModelRunner
from vllm.v1.worker.gpu.model_states.default import DefaultModelState
from vllm.v1.worker.gpu.sample.output import SamplerOutput
from vllm.v1.worker.gpu.sample.sampler import Sampler

from .._generate._head import EXACT_TOKENS, ExactHead
from .._head import MAX_TOP_K
from ._log import leave_to_vllm
from ._options import is_drafter, is_on

_STOCK_PROCESSORS = 3  # biases, penalties and bad words


def _head_obstacle(model: Any, config: Any) -> str | None:
    head, processor = model.lm_head, model.logits_processor
    obstacles = {
        "additional_config turns mircuda's off": not is_on(config, "head"),
        "it is split among ranks": head.tp_size > 1,
        "decoding is speculative": config.speculative_config or is_drafter(),
        "it is quantized": head.weight.dtype != config.model_config.dtype,
        "it has a bias": head.bias is not None,
        "its logits are scaled or capped": processor.scale != 1 or processor.soft_cap,
        "the model has more to it": getattr(model, "opaque_head", None) is not None,
        "the model masks tokens": config.model_config.masked_token_ids,
    }
    return next((reason for reason, applies in obstacles.items() if applies), None)


def shorten_steps(model: Any, config: Any) -> None:
    _wrap_runner()
    if not hasattr(getattr(model, "lm_head", None), "weight"):  # it pools, or is an early stage
        return
    if reason := _head_obstacle(model, config):
        leave_to_vllm("lm_head", reason)
    else:
        weight = model.lm_head.weight[: model.logits_processor.org_vocab_size]
        model.mircuda_head = ExactHead(weight)


def logits_needed(sampler: Any, batch: Any) -> int:
    """How many of the best logits decide each token of this batch, or 0 if all may."""
    requests, states = batch.idx_mapping_np, sampler.sampling_states
    if (
        type(sampler) is not Sampler
        or len(sampler.logits_processors) > _STOCK_PROCESSORS
        or sampler.compute_nans
        or sampler.return_sampling_mask
        or sampler.trace_replay_state
        or sampler.get_logprobs_dims(requests)
    ):
        return 0
    if sampler.may_mask_logits[requests].any():
        biases, penalties, bad_words = sampler.logits_processors
        thinking = sampler.thinking_budget_state
        changes = [biases.use_logit_bias, penalties.use_penalty, bad_words.num_bad_words.np]
        changes += [thinking.use_thinking_budget] if thinking.enabled else []
        if any(x[requests].any() for x in changes):
            return 0
    count = int(
        states.top_k.np[requests].max(initial=1, where=states.temperature.np[requests] != 0)
    )
    return count if count <= MAX_TOP_K else 0


def _only_choice(runner: Any, ids: Tensor, batch: Any) -> Any:
    counts = input_batch.get_num_sampled_and_rejected(  # 0 for a prompt that is not at its end
        batch.seq_lens.new_empty(batch.num_reqs),
        batch.seq_lens,
        batch.cu_num_logits,
        batch.idx_mapping,
        runner.req_states.prefill_len.gpu,
        single_token=True,
    )
    return SamplerOutput(ids, None, None, *counts)


def _sample(runner: Any, stock: Callable[..., Any], hidden: Tensor, batch: Any, masks: Any) -> Any:
    head = getattr(runner.model, "mircuda_head", None)
    may_serve = head and masks is None and 0 < batch.num_reqs <= EXACT_TOKENS
    if not (head and may_serve and (count := logits_needed(runner.sampler, batch))):
        return stock(runner, hidden, batch, masks)
    rows = slice(batch.num_reqs) if batch.num_tokens == batch.num_reqs else batch.logits_indices
    ids, best = head.best(hidden[rows], count)
    if count == 1:
        output = _only_choice(runner, ids, batch)
    else:  # top-k would drop all others anyway
        logits = best.new_full((len(best), runner.vocab_size), -torch.inf)
        output = runner.sampler(logits.scatter_(1, ids, best), batch)
    return output, output.num_sampled, output.num_rejected


def _refresh_head(runner: Any, stock: Callable[..., None]) -> None:
    stock(runner)
    if head := getattr(runner.model, "mircuda_head", None):
        head.refresh()


def _plan_attention(
    state: Any, stock: Callable[..., Any], batch: Any, mode: Any, *more: Any, **keywords: Any
) -> Any:
    """A graph that holds only mircuda's attention reads nothing that the plan would write."""
    is_replay = mode == CUDAGraphMode.FULL and not keywords.get("for_capture", True)
    if is_replay and not state.vllm_config.speculative_config:
        graphs = getattr(state.model, "mircuda_graphs", {})
        if graphs.get(batch.num_tokens_after_padding):
            return {}
    return stock(state, batch, mode, *more, **keywords)


@cache
def _wrap_runner() -> None:
    """vLLM has no hook that sees the requests before the logits are computed."""
    for owner, name, wrapper in (
        (GPUModelRunner, "sample", _sample),
        (GPUModelRunner, "on_target_weights_replaced", _refresh_head),
        (DefaultModelState, "prepare_attn", _plan_attention),
    ):
        setattr(owner, name, partialmethod(wrapper, getattr(owner, name)))
