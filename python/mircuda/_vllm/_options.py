"""vLLM's options: the plugin's own, and those that it refuses."""

from typing import Any

from .._library import ArgumentError, UnsupportedError
from . import NAME

_SWITCHES = ("fusion", "attention")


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
    if not isinstance(ours, dict) or not all(
        name in _SWITCHES and isinstance(value, bool) for name, value in ours.items()
    ):
        raise ArgumentError(
            f"additional_config: expected true or false for {' or '.join(_SWITCHES)} under "
            f"{NAME}, got {ours!r}"
        )


def is_on(config: Any, switch: str) -> bool:
    return bool(config.additional_config.get(NAME, {}).get(switch, True))
