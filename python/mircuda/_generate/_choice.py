"""From a step's output to the next tokens, through the request's logits processors."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from transformers.generation import logits_process as stock

from ._cuda import generator_lock
from ._head import Hidden, Output, top

# These give the same on the best few scores as on all, once the rest are minus infinity.
_AFTER_TOP_K = (stock.TopPLogitsWarper, stock.MinPLogitsWarper, stock.LogitNormalization)
# Any other may make scores equal, and transformers' top k keeps all that tie with the last.
_BEFORE_TOP_K = (
    stock.MinLengthLogitsProcessor,
    stock.MinNewTokensLengthLogitsProcessor,
    stock.NoRepeatNGramLogitsProcessor,
    stock.RepetitionPenaltyLogitsProcessor,
    stock.SuppressTokensLogitsProcessor,
)


class _Ban(NamedTuple):
    tokens: list[int]
    until: float  # a length


def _ban_of(processor: Any) -> _Ban | None:
    kind = type(processor)
    if kind is stock.MinLengthLogitsProcessor:
        return _Ban(processor.eos_token_id.flatten().tolist(), processor.min_length)
    if kind is stock.MinNewTokensLengthLogitsProcessor:
        until = processor.prompt_length_to_skip + processor.min_new_tokens
        return _Ban(processor.eos_token_id.flatten().tolist(), until)
    if kind is stock.SuppressTokensLogitsProcessor:
        return _Ban(processor.suppress_tokens.tolist(), math.inf)
    return None


def _split(processors: Sequence[Any], samples: bool) -> tuple[list[Any], int, list[Any]]:
    """Those that need all scores, how many of the best then matter (0 for all), and the rest."""
    early: list[Any] = list(processors)
    late: list[Any] = []
    if not samples:
        return early, 1, late
    while early and type(early[-1]) in _AFTER_TOP_K:
        late.insert(0, early.pop())
    cut = early.pop() if early else None
    fillers = {getattr(x, "filter_value", -math.inf) for x in (cut, *late)}
    if cut is None or type(cut) is not stock.TopKLogitsWarper or fillers != {-math.inf}:
        return [], 0, []
    if early and type(early[-1]) is stock.TemperatureLogitsWarper:
        late.insert(0, early.pop())
    return early, cut.top_k if all(type(x) in _BEFORE_TOP_K for x in early) else 0, late


class Chooser:
    """Calls each processor that it does not know once for each token, as transformers does."""

    def __init__(self, processors: Any, config: Any) -> None:
        self._processors, self._samples = processors, config.do_sample
        self.scores: tuple[Tensor, ...] | None = None
        self.logits: tuple[Tensor, ...] | None = None
        if config.return_dict_in_generate:
            self.scores = () if config.output_scores else None
            self.logits = () if config.output_logits else None
        early, self._count, self._late = _split(processors, self._samples)
        if (self.scores, self.logits) != (None, None):
            self._count = 0
        self._early = stock.LogitsProcessorList(early)
        self._bans = [ban for ban in map(_ban_of, early) if ban]
        self.needs_only_the_best = self._count > 0 and len(self._bans) == len(early)
        self._banned: dict[frozenset[int], Tensor] = {}

    def __call__(self, input_ids: Tensor, output: Output) -> Tensor:
        if not isinstance(output, Hidden):
            return self._from_all(input_ids, output.to(torch.float32, copy=True))
        head, state = output
        count = min(self._count, head.vocabulary)
        if self.needs_only_the_best:
            ids, scores = self._best_allowed(output, count, input_ids.shape[1])
        elif count:
            ids, scores = top(self._early(input_ids, head.logits(state)), count)
        else:
            return self._from_all(input_ids, head.logits(state))
        if not self._samples:
            return ids[:, 0]
        for processor in self._late:
            scores = processor(input_ids, scores)
        # torch.multinomial runs this race too, so a seed gives the same tokens.
        with generator_lock:
            times = scores.new_empty(len(ids), head.vocabulary).exponential_()
        winners = (scores.softmax(1) / times.gather(1, ids)).argmax(1, keepdim=True)
        return ids.gather(1, winners)[:, 0]

    def _best_allowed(self, output: Hidden, count: int, length: int) -> tuple[Tensor, Tensor]:
        head, state = output
        banned = frozenset(x for ban in self._bans if length < ban.until for x in ban.tokens)
        ids, scores = head.best(state, min(count + len(banned), head.vocabulary))
        if not banned:
            return ids, scores
        if banned not in self._banned:
            self._banned[banned] = ids.new_tensor(list(banned))
        scores.masked_fill_((ids[..., None] == self._banned[banned]).any(2), -math.inf)
        places, scores = top(scores, count)
        return ids.gather(1, places), scores

    def _from_all(self, input_ids: Tensor, logits: Tensor) -> Tensor:
        scores: Tensor = self._processors(input_ids, logits)
        if self.scores is not None:
            self.scores += (scores,)
        if self.logits is not None:
            self.logits += (logits,)
        if not self._samples:
            return scores.argmax(-1)
        with generator_lock:
            return torch.multinomial(scores.softmax(-1), 1)[:, 0]
