"""The plugin for vLLM. Its entry point runs in every process of vLLM, with or without the flag."""

import logging
import os
import sys
from collections.abc import Callable
from functools import partialmethod
from typing import Any

NAME = "mircuda"
SERIES = "0.36"
WORKS_WITH = f"--quantization {NAME} works with vLLM {SERIES}.x"


def _create_model_config(arguments: Any, stock: Callable[[Any], Any]) -> Any:
    if arguments.quantization == NAME and os.path.isfile(arguments.model):
        from ._gguf import write_config

        write_config(arguments)
    return stock(arguments)


def register() -> None:
    """Makes the name known. All else waits until a model is made with it."""
    try:
        from vllm.model_executor.layers.quantization import register_quantization_config

        from ._config import MircudaConfig

        register_quantization_config(NAME)(MircudaConfig)
        if module := sys.modules.get("vllm.engine.arg_utils"):  # only where engines are made
            stock = module.EngineArgs.create_model_config
            module.EngineArgs.create_model_config = partialmethod(_create_model_config, stock)
    except Exception as error:  # which would stop vLLM even without the flag
        logging.getLogger(NAME).warning("%s, and cannot join this one: %r", WORKS_WITH, error)
