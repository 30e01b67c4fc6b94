"""One call of generate(), as transformers has prepared it for its loop."""

from functools import cached_property
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, StaticCache
from transformers.cache_utils import DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionLayer

from . import _cuda
from ._refusal import Refusal, require

_STEP_INPUTS = {"attention_mask", "position_ids", "past_key_values", "use_cache"}
_CACHE_LAYERS = (DynamicLayer, DynamicSlidingWindowLayer, LinearAttentionLayer)


def _names(inputs: dict[str, Any]) -> set[str]:
    return {name for name, x in inputs.items() if x is not None} - {"input_ids", "logits_to_keep"}


def _check_context(input_ids: Tensor) -> None:
    watched = torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack()
    require(not watched and not _cuda.is_capturing(), "the call is being traced or captured")
    require(not torch.is_autocast_enabled(input_ids.device.type), "autocast is on")


class Request:
    """Lengths count the padding, as transformers' masks and caches do."""

    def __init__(
        self, model: Any, input_ids: Tensor, max_length: int | None, config: Any, inputs: Any
    ) -> None:
        _check_context(input_ids)
        require(not model.config.is_encoder_decoder, "the model has an encoder")
        for name in (
            "disable_compile",
            "is_assistant",
            "output_attentions",
            "output_hidden_states",
        ):
            require(not getattr(config, name), f"{name} is set")
        require(config.compile_config is None, "compile_config is set")
        require(_names(inputs) >= _STEP_INPUTS and inputs["use_cache"], "there is no cache or mask")
        self.input_ids, self.config, self.inputs = input_ids, config, dict(inputs)
        self.mask, self.positions = inputs["attention_mask"], inputs["position_ids"]
        require(
            all(x.ndim == 2 and x.device == input_ids.device for x in (self.mask, self.positions)),
            "the mask or the positions are no matrices beside the input",
        )
        self.batch, self.length = self.mask.shape
        require(0 < self.batch == len(input_ids) and self.length, "the mask does not fit the input")
        require(max_length is not None, "there is no limit on the length")
        self.max_length = max(max_length or 0, input_ids.shape[1] + 1)
        # The last token is never fed to the model.
        self.final_length = self.length + self.max_length - input_ids.shape[1] - 1
        self._take_cache(model)
        self._check_prompt()
        self._check_steps(model)

    def _take_cache(self, model: Any) -> None:
        cache = self.inputs["past_key_values"]
        given = getattr(cache, "_is_user_defined", False)
        self.returns_cache = given or self.config.return_dict_in_generate
        # It was asked for to get CUDA graphs, and is still empty.
        if type(cache) is StaticCache and not (self.returns_cache or cache.offloading):
            cache = self.inputs["past_key_values"] = DynamicCache(config=model.config)
        require(type(cache) is DynamicCache, f"the cache is a {type(cache).__name__}")
        require(not cache.offloading, "the cache is offloaded")
        for layer in cache.layers:
            require(type(layer) in _CACHE_LAYERS, f"the cache has a {type(layer).__name__}")
            require(not getattr(layer, "record_past", False), "the cache records its past")
        self.cache = cache
        self.windows = tuple(getattr(layer, "sliding_window", None) for layer in cache.layers)

    def _check_prompt(self) -> None:
        """It is the whole sequence, or as tokens just what the cache lacks."""
        embedded, past = self.inputs.get("inputs_embeds"), self.cache.get_seq_length()
        given = (self.input_ids if embedded is None else embedded).shape[1]
        fits = self.length == given or (embedded is None and self.length == past + given)
        require(fits and past < self.length, "the mask does not fit the input and the cache")

    def _check_steps(self, model: Any) -> None:
        """Asks the model what it would feed itself in the last step, which must be just a token."""
        ids = self.input_ids.new_ones(1, 1).expand(self.batch, max(self.max_length - 1, 1))
        try:
            step = model.prepare_inputs_for_generation(ids, next_sequence_length=1, **self.inputs)
        except Exception as error:
            raise Refusal(f"the model prepares its steps in its own way: {error}") from None
        require(_names(step) == _STEP_INPUTS, f"a step takes {sorted(_names(step))}")
        require(
            step["past_key_values"] is self.cache
            and step["attention_mask"] is self.mask
            and step.get("input_ids") is not None
            and torch.equal(step["input_ids"], ids[:, -1:])
            and torch.equal(step["position_ids"], self.positions[:, -1:]),
            "the model prepares its steps in its own way",
        )

    @cached_property
    def padding(self) -> Tensor | None:
        """Of each row, on the CPU. None unless it is all on the left and the positions skip it."""
        mask, positions = self.mask.cpu() != 0, self.positions.cpu()
        padding = self.length - mask.sum(1)
        usual = torch.arange(self.length, device="cpu") - padding[:, None]
        if positions.shape[1] > self.length or not torch.equal(mask, usual >= 0):
            return None
        usual = usual[:, -positions.shape[1] :]
        return padding if ((positions == usual) | (usual < 0)).all() and mask[:, -1].all() else None

    @property
    def is_bare_prompt(self) -> bool:
        """Whether there is nothing to it but tokens."""
        return (
            _names(self.inputs) == _STEP_INPUTS
            and self.input_ids.shape == self.mask.shape
            and self.padding is not None
            and not self.padding.any()
            and not self.cache.get_seq_length()
            and self.config.prefill_chunk_size is None
        )

    def prefill(self, model: Any) -> Tensor:
        """The model's own pass over the prompt, into `cache`. Gives the last token's logits."""
        logits: Tensor = model._prefill(self.input_ids, self.config, self.inputs).logits[:, -1]
        return logits
