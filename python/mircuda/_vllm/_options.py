"""vLLM's options: the plugin's own, and those that it refuses."""

from typing import Any

from vllm.compilation import backends

from .._library import ArgumentError, UnsupportedError
from . import NAME

_SWITCHES = ("fusion", "attention", "head")


def check_options(config: Any) -> None:
    offload = config.offload_config
    refused = {
        "--cpu-offload-gb": offload.uva.cpu_offload_gb,
        "--offload-group-size": offload.prefetch.offload_group_size,
        "--weight-transfer-config": config.weight_transfer_config,
        "--model-share-config": config.model_share_config,
        "--quantization-config": config.model_config.quantization_config,
    }
    for option, value in refused.items():
        if value:
            raise UnsupportedError(f"{option} does not work with --quantization {NAME}")
    if not isinstance(config.additional_config, dict):
        raise UnsupportedError("additional_config: expected a dict, for the key of compiled code")
    ours = config.additional_config.get(NAME, {})
    kinds = dict.fromkeys(_SWITCHES, bool) | {"quantize": str, "activations": str}
    if not isinstance(ours, dict) or any(type(x) is not kinds.get(k) for k, x in ours.items()):
        raise ArgumentError(
            f"additional_config: under {NAME}, expected true or false for "
            f"{' or '.join(_SWITCHES)}, or a name for quantize or activations, got {ours!r}"
        )


def option(config: Any, name: str, default: Any = None) -> Any:
    return config.additional_config.get(NAME, {}).get(name, default)


def is_drafter() -> bool:
    """Whether the model that is being loaded drafts tokens for another."""
    return bool(backends.model_tag != "backbone")


def is_on(config: Any, switch: str) -> bool:
    return bool(option(config, switch, True))
