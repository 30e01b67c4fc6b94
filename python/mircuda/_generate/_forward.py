"""A step as the model's own forward pass over a static cache, for any family."""

import math
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from transformers import DynamicCache, PreTrainedModel, StaticCache
from transformers.cache_utils import LinearAttentionLayer, StaticLayer

from .._transformers import _sdpa
from ._cuda import Recorder
from ._head import Output
from ._refusal import require
from ._request import Request
from ._stepper import Stepper, extend, release

_WINDOWED_MASKS = {"create_sliding_window_causal_mask", "create_chunked_causal_mask"}
_INDEXING = ("index", "index_put", "index_put_")


class _FillScalars(TorchFunctionMode):
    """A graph cannot copy a number from the host, as eager attention's mask would have it do."""

    def __torch_function__(
        self, function: Callable[..., Any], _: object, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords = keywords or {}
        if function is torch.tensor and keywords.get("device") is not None:
            require(isinstance(arguments[0], int | float), "a step copies numbers from the host")
            return torch.full((), arguments[0], **keywords)
        require(function is not Tensor.tolist, "a step reads a tensor on the host")
        return function(*arguments, **keywords)


class _RefuseHostWork(TorchDispatchMode):
    """Stops at what a graph cannot hold, before CUDA would fail the capture over it."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()
        self._device = device

    def __torch_dispatch__(
        self, op: Any, _: object, arguments: Any = (), keywords: Any = None
    ) -> Any:
        keywords, name = keywords or {}, op.overloadpacket.__name__
        given = [x for x in tree_leaves((arguments, keywords)) if isinstance(x, Tensor)]
        devices = {x.device.type for x in given if x.ndim or name in ("copy_", "_to_copy")}
        devices |= {keywords["device"].type} if keywords.get("device") else set()
        if name in _INDEXING:
            waits = any(x is not None and x.dtype == torch.bool for x in arguments[1])
        else:
            tags = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
            waits = any(x.device == self._device for x in given) and bool(tags & set(op.tags))
        require(not waits and len(devices) < 2, f"a step needs the host for {name}")
        return op(*arguments, **keywords)


def check_request(model: Any, request: Request) -> None:
    parts = [model, *(x for x in (model.get_decoder(),) if isinstance(x, PreTrainedModel))]
    require(model._can_compile_fullgraph, "transformers does not give this model a static graph")
    attention = model.config.get_text_config(decoder=True)._attn_implementation
    require(attention in ("eager", "sdpa", _sdpa.NAME), f"its attention is {attention}")
    # The static cache keeps every position, and leaves the window to the mask.
    if any(x and x < request.final_length for x in request.windows):
        names = {name for x in parts for name in vars(sys.modules[type(x).__module__])}
        require(names & _WINDOWED_MASKS, "only its cache has a window")


def _states(layer: Any) -> Iterator[tuple[dict[int, Any], int]]:
    """The places of a layer's tensors that do not grow with the length."""
    for states in (layer.conv_states, layer.recurrent_states):
        yield from ((states, index) for index in range(layer.number_of_states))


def _copy_states(to: Any, source: Any) -> None:
    for (into, index), (states, _) in zip(_states(to), _states(source), strict=True):
        if into[index] is not None:
            into[index].copy_(states[index])


class ForwardStepper(Stepper):
    def __init__(self, model: Any, request: Request, recorder: Recorder) -> None:
        super().__init__(request, recorder)
        self._cache = StaticCache(model.config, self.capacity)
        self._cache.layers = [
            x if type(x) is LinearAttentionLayer else StaticLayer(self.capacity)
            for x in DynamicCache(config=model.config).layers
        ]
        self._mask = self.tokens.new_ones((self.batch, self.capacity), dtype=torch.bool)
        self._positions = torch.zeros_like(self.tokens)[:, None]
        self._logits: Tensor | None = None
        config = model.config.get_text_config(decoder=True)
        self._reach = getattr(config, "max_position_embeddings", None) or math.inf
        self.run(model)  # sets the cache up
        if self._recurrent():  # which takes another path once it has a state
            self.run(model)
        self.record(model)

    def _growing(self) -> list[tuple[int, Any]]:
        layers = enumerate(self._cache.layers)
        return [(i, x) for i, x in layers if type(x) is StaticLayer and x.is_initialized]

    def _recurrent(self) -> list[tuple[int, Any]]:
        return [(i, x) for i, x in enumerate(self._cache.layers) if type(x) is LinearAttentionLayer]

    @property
    def nbytes(self) -> int:
        states = (place[i] for _, layer in self._recurrent() for place, i in _states(layer))
        held = sum(x.nbytes for x in states if x is not None)
        return int(held + sum(x.keys.nbytes + x.values.nbytes for _, x in self._growing()))

    def may_run_ahead(self, request: Request) -> bool:
        # A learned table of positions ends there, and a state cannot be taken back.
        return self.length < self._reach and not (request.returns_cache and self._recurrent())

    def record(self, model: Any) -> None:
        def run() -> None:
            with _FillScalars(), _RefuseHostWork(self.device):
                self.run(model)

        self.replay = self._recorder.record(run)

    def run(self, model: Any) -> None:
        self._positions.add_(1)
        outputs = model(
            input_ids=self.tokens[:, None],
            attention_mask=self._mask,
            position_ids=self._positions,
            past_key_values=self._cache,
            use_cache=True,
            return_dict=True,
        )
        require(outputs.past_key_values is self._cache, "the model makes a cache of its own")
        if self._logits is None:
            self._logits = torch.empty_like(outputs.logits[:, -1])
        self._logits.copy_(outputs.logits[:, -1])

    def start(self, model: Any, request: Request) -> Output:
        logits, self.length = request.prefill(model), request.length
        for index, layer in self._growing():
            source = request.cache.layers[index]
            for cache, new in ((layer.keys, source.keys), (layer.values, source.values)):
                # A mask does not hide a NaN that an earlier call left.
                cache.zero_()[:, :, self.length - new.shape[2] : self.length] = new
            layer.cumulative_length.fill_(self.length)
        for index, layer in self._recurrent():
            _copy_states(layer, request.cache.layers[index])
        self._mask.fill_(True)[:, : self.length] = request.mask
        self._positions.copy_(request.positions[:, -1:])
        if not request.returns_cache:
            release(request.cache)
        return logits

    def output(self) -> Output:
        assert self._logits is not None
        return self._logits

    def grow(self) -> None:
        more = self.capacity - self._mask.shape[1]
        self._mask = torch.nn.functional.pad(self._mask, (0, more), value=True)
        for _, layer in self._growing():
            layer.keys = torch.nn.functional.pad(layer.keys, (0, 0, 0, more))
            layer.values = torch.nn.functional.pad(layer.values, (0, 0, 0, more))
            layer.max_cache_len = self.capacity

    def export(self, cache: Any, length: int) -> None:
        def reader(layer: Any) -> Callable[[int], tuple[Tensor, Tensor]]:
            return lambda start: (layer.keys[:, :, start:length], layer.values[:, :, start:length])

        for index, layer in self._growing():
            extend(cache, index, length, reader(layer))
        for index, layer in self._recurrent():
            _copy_states(cache.layers[index], layer)
