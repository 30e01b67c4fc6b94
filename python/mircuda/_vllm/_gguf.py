"""Lets vLLM take a GGUF file for its model, though it cannot read the settings in one."""

import json
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from .._gguf import open_gguf
from .._library import ArgumentError

_YARN_DEFAULTS = {"beta_fast": 32.0, "beta_slow": 1.0}  # vLLM's gpt-oss wants them stated
_folders: list[TemporaryDirectory[str]] = []  # vLLM reads them again later


def write_config(arguments: Any) -> None:
    """Points the engine's arguments to a config.json that is made from the file."""
    config = open_gguf(arguments.model).config
    if not arguments.skip_tokenizer_init and arguments.tokenizer in (None, arguments.model):
        raise ArgumentError(
            f"--tokenizer: expected the id or folder of the model that {arguments.model} was made "
            "from, as vLLM cannot read a GGUF file's tokenizer"
        )
    if arguments.hf_config_path not in (None, *(x.name for x in _folders)):
        raise ArgumentError(
            "--hf-config-path: a GGUF file has its own settings; use --hf-overrides"
        )
    _folders.append(TemporaryDirectory(prefix="mircuda-"))
    arguments.hf_config_path = folder = _folders[-1].name
    if (rope := config["rope_parameters"]).get("rope_type") == "yarn":
        config["rope_parameters"] = _YARN_DEFAULTS | rope
    config |= {"dtype": "bfloat16", "quantization_config": {"quant_method": "gguf"}}
    Path(folder, "config.json").write_text(json.dumps(config))
