"""Puts the fast loop under a model's generate(), which still prepares everything else."""

from typing import Any

from torch import Tensor
from transformers import GenerationMixin

from . import _loop, _stock
from ._refusal import Refusal, require
from ._request import Request
from ._steppers import Steppers, log

_STEPPERS = "_mircuda_steppers"


def _steppers_of(model: Any, request: Request) -> Steppers:
    device = request.input_ids.device
    fingerprint = _stock.fingerprint(model, device)
    steppers: Steppers | None = vars(model).get(_STEPPERS)
    if steppers is None or steppers.fingerprint != fingerprint:
        steppers = vars(model)[_STEPPERS] = Steppers(fingerprint, device)
    return steppers


def _sample(
    model: Any,
    input_ids: Tensor,
    logits_processor: Any,
    stopping_criteria: Any,
    generation_config: Any,
    synced_gpus: bool = False,
    streamer: Any = None,
    **inputs: Any,
) -> Any:
    """Stands in for transformers' loop of greedy and sampled decoding."""
    try:
        require(not synced_gpus, "synced_gpus is set")
        request = Request(model, input_ids, stopping_criteria.max_length, generation_config, inputs)
        steppers = _steppers_of(model, request)
        taken = steppers.take(model, request)
    except Refusal as refusal:
        log.info("generate() takes transformers' loop: %s", str(refusal))
    else:
        result = _loop.generate(
            model, request, taken[1], logits_processor, stopping_criteria, streamer
        )
        steppers.give_back(taken)
        return result
    given = (logits_processor, stopping_criteria, generation_config, synced_gpus, streamer)
    return GenerationMixin._sample(model, input_ids, *given, **inputs)


def overrides(kind: type) -> dict[str, Any]:
    """For a subclass: generate() looks its loop up on the class."""
    return {"_sample": _sample} if getattr(kind, "_sample", None) is GenerationMixin._sample else {}
