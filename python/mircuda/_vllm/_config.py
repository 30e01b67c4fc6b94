"""What `--quantization mircuda` names. It holds no settings: the library reads those."""

from typing import Any

import torch
import vllm
from torch import nn
from vllm.model_executor.layers.quantization.base_config import QuantizationConfig

from .._library import UnsupportedError
from . import NAME, SERIES, WORKS_WITH


def _check_version() -> None:
    if not vllm.__version__.startswith(f"{SERIES}."):
        raise UnsupportedError(f"{WORKS_WITH}, and this is vLLM {vllm.__version__}")


class MircudaConfig(QuantizationConfig):
    def __init__(self) -> None:
        _check_version()
        super().__init__()
        self.mappers: list[Any] = []  # for vLLM's own config, should a layer need that

    def apply_vllm_mapper(self, hf_to_vllm_mapper: Any) -> None:
        self.mappers.append(hf_to_vllm_mapper)

    @classmethod
    def override_quantization_method(
        cls, hf_quant_cfg: Any, user_quant: str | None, *_: Any, **__: Any
    ) -> str | None:
        if user_quant != NAME:
            return None
        _check_version()
        return NAME

    @classmethod
    def from_config(cls, config: Any) -> "MircudaConfig":
        return cls()

    @classmethod
    def get_name(cls) -> str:
        return NAME

    @classmethod
    def get_min_capability(cls) -> int:
        return 80

    @staticmethod
    def get_config_filenames() -> list[str]:
        return []

    def get_supported_act_dtypes(self) -> list[torch.dtype]:
        return [torch.bfloat16, torch.float16]

    def get_quant_method(self, layer: nn.Module, prefix: str) -> Any:
        from ._loading import method_for

        return method_for(self, layer, prefix)
