"""The plugin for vLLM. Its entry point runs in every process of vLLM, with or without the flag."""

import logging

NAME = "mircuda"
SERIES = "0.36"
WORKS_WITH = f"--quantization {NAME} works with vLLM {SERIES}.x"


def register() -> None:
    """Only makes the name known. All else waits until a model is made with it."""
    try:
        from vllm.model_executor.layers.quantization import register_quantization_config

        from ._config import MircudaConfig

        register_quantization_config(NAME)(MircudaConfig)
    except Exception as error:  # which would stop vLLM even without the flag
        logging.getLogger(NAME).warning("%s, and cannot join this one: %r", WORKS_WITH, error)
