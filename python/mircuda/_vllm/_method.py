"""What the methods for linear layers and for experts share."""

from abc import abstractmethod
from collections.abc import Callable
from functools import partial
from typing import Any, ClassVar

import torch
from torch import Tensor, nn
from vllm import envs
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.quantization.base_config import QuantizeMethodBase

from .._library import ArgumentError, Quantize, UnsupportedError
from ._log import leave_to_vllm
from ._options import option
from ._stand_ins import Recorder


class PackingMethod(QuantizeMethodBase):
    """A layer starts with placeholders. Loading shows whether it is packed or is vLLM's after all.

    A packed layer has its module as the child `mircuda`.
    """

    weights: ClassVar[tuple[str, ...]]  # the placeholders' names
    scheme: Quantize | None = None  # what becomes of unquantized weights

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        self.config = get_current_vllm_config()
        self.dtype: torch.dtype = self.config.model_config.dtype
        self.device: torch.device = self.config.device_config.device
        self.max_tokens: int = self.config.scheduler_config.max_num_batched_tokens

    @abstractmethod
    def create_placeholders(self, layer: Any, *arguments: Any, **keywords: Any) -> None: ...

    @abstractmethod
    def unquantized_method(self) -> Any: ...

    @abstractmethod
    def read(self, layer: Any, recorder: Recorder) -> Any:
        """The weights that were loaded. Raises UnsupportedError if they cannot be packed."""

    @abstractmethod
    def make(self, weights: Any, **options: Any) -> Any:
        """The module."""

    @abstractmethod
    def repack(self, layer: Any, weights: Any) -> None: ...

    def create_weights(self, layer: Any, *arguments: Any, **keywords: Any) -> None:
        self._arguments, self._keywords = arguments, keywords
        with torch.device("meta"):
            self.create_placeholders(layer, *arguments, **keywords)
        self.placeholders: dict[str, Tensor] = {x: getattr(layer, x) for x in self.weights}

    def check_complete(self, path: str, recorder: Recorder) -> None:
        for x in self.placeholders.values():
            loaded, size = recorder.loaded_elements(x), getattr(x, "weight_loader_numel", x.numel())
            if loaded < size:
                raise ArgumentError(f"{path}: the checkpoint has {loaded} of its {size} weights")

    def is_quantized(self, recorder: Recorder) -> bool:
        return bool(self.scheme) or any(map(recorder.is_quantized, self.placeholders.values()))

    def settle(self, layer: Any, path: str, recorder: Recorder) -> Callable[..., Any] | None:
        """What packs the layer and gives its module, or None if it has been handed to vLLM."""
        self.check_complete(path, recorder)
        try:
            if not self.is_quantized(recorder):
                raise UnsupportedError("it is not quantized")
            return partial(self._pack, layer, self.read(layer, recorder))
        except UnsupportedError as error:
            layer.quant_method = self.unquantized_method()
            leave_to_vllm(path, f"{error}, so it runs in 16 bits")
        with self.device:
            layer.quant_method.create_weights(layer, *self._arguments, **self._keywords)
        for name, placeholder in self.placeholders.items():
            recorder.replay(placeholder, getattr(layer, name).data)
        return None

    def _pack(self, layer: Any, weights: Any, **options: Any) -> Any:
        defaults = {"dtype": self.dtype, "device": self.device, "max_tokens": self.max_tokens}
        defaults["batch_invariant"] = bool(envs.VLLM_BATCH_INVARIANT)
        defaults["activations"] = option(self.config, "activations")
        layer.mircuda = self.make(weights, **defaults | options)
        for name in self.weights:
            delattr(layer, name)
        # LoRA and MLA look here for the layer's device, and sleep drops parameters at level 2.
        layer.qweight = nn.Parameter(layer.mircuda.packed, False)
        layer._skip_layerwise_reload = layer.mircuda._skip_layerwise_reload = True
        if hasattr(layer, "_use_min_latency_gemm"):  # DeepSeek's took the placeholder for a weight
            layer._use_min_latency_gemm = False
        return layer.mircuda

    def process_weights_after_loading(self, layer: nn.Module) -> None:
        if not hasattr(layer, "mircuda"):
            raise UnsupportedError(
                "--load-format: mircuda reads the checkpoint's safetensors files itself, so "
                "expected auto, hf or safetensors"
            )
