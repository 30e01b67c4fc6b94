"""The loop over tokens.

Only the model's next step is enqueued before the host knows that generation goes on. That keeps the
GPU busy, and no callback or random number ever belongs to a token that is then dropped.
"""

from typing import Any

import torch
from torch import Tensor
from transformers import EosTokenCriteria, MaxLengthCriteria
from transformers.generation import GenerateDecoderOnlyOutput

from . import _cuda
from ._choice import Chooser
from ._head import Hidden
from ._request import Request
from ._stepper import Stepper


class _Ending:
    """The stopping criteria, run on the GPU as transformers runs them."""

    def __init__(self, criteria: Any, request: Request) -> None:
        self._criteria = criteria
        pads = any(hasattr(x, "eos_token_id") for x in criteria)
        self._filler = request.config._pad_token_tensor if pads else None
        self._unfinished = request.input_ids.new_ones(request.batch, dtype=torch.bool)

    def pad(self, tokens: Tensor) -> Tensor:
        return tokens if self._filler is None else tokens.where(self._unfinished, self._filler)

    def judge(self, input_ids: Tensor, scores: Any) -> None:
        self._unfinished = self._unfinished & ~self._criteria(input_ids, scores)

    def is_reached(self, reader: _cuda.Reader, tokens: Tensor, length: int) -> bool:
        return not reader.read(self._unfinished).any()


class _PlainEnding:
    """One sequence that ends by its length or a token needs no work on the GPU."""

    def __init__(self, criteria: Any) -> None:
        self._max_length = min(x.max_length for x in criteria if type(x) is MaxLengthCriteria)
        ends = (x.eos_token_id for x in criteria if type(x) is EosTokenCriteria)
        self._ends = {token for x in ends for token in x.flatten().tolist()}

    @staticmethod
    def serves(criteria: Any, request: Request) -> bool:
        # Beyond the model's positions, the criterion has a warning to give.
        limits = (getattr(x, "max_position_embeddings", None) for x in criteria)
        return (
            request.batch == 1
            and all(type(x) in (MaxLengthCriteria, EosTokenCriteria) for x in criteria)
            and all(x is None or request.max_length <= x for x in limits)
        )

    def pad(self, tokens: Tensor) -> Tensor:
        return tokens

    def judge(self, input_ids: Tensor, scores: Any) -> None:
        pass

    def is_reached(self, reader: _cuda.Reader, tokens: Tensor, length: int) -> bool:
        return length >= self._max_length or tokens.item() in self._ends


def generate(
    model: Any, request: Request, stepper: Stepper, processors: Any, criteria: Any, streamer: Any
) -> Any:
    input_ids, chooser = request.input_ids, Chooser(processors, request.config)
    is_plain = _PlainEnding.serves(criteria, request)
    ending = _PlainEnding(criteria) if is_plain else _Ending(criteria, request)
    reader = _cuda.Reader(input_ids.device)
    if chooser.needs_only_the_best and isinstance(result := stepper.output(), Hidden):
        result.head.prepare_exact(request.batch)
    output = stepper.start(model, request)
    while True:
        tokens = ending.pad(chooser(input_ids, output))
        input_ids = torch.cat((input_ids, tokens[:, None]), 1)
        ending.judge(input_ids, chooser.scores)
        reader.mark()
        cached, length = stepper.length, input_ids.shape[1]
        if is_ahead := length < request.max_length and stepper.may_run_ahead(request):
            output = stepper.step(model, request, tokens)
        arrived = reader.read(tokens)
        is_last = ending.is_reached(reader, arrived, length)
        if streamer is not None:
            streamer.put(arrived)
        if is_last:
            break
        if not is_ahead:
            output = stepper.step(model, request, tokens)
    if request.returns_cache:
        stepper.export(request.cache, cached)
    if streamer is not None:
        streamer.end()
    if not request.config.return_dict_in_generate:
        return input_ids
    return GenerateDecoderOnlyOutput(
        sequences=input_ids,
        scores=chooser.scores,
        logits=chooser.logits,
        past_key_values=request.cache,
    )
