import logging
import sys
from pathlib import Path

import pytest

sys.path.append(str(Path(__file__).parents[1] / "formats"))  # for gguf_models


@pytest.fixture
def left(caplog):
    """Gives the log's lines about what is left to vLLM."""
    from vllm import logger

    logger._print_warning_once.cache_clear()
    caplog.set_level(logging.WARNING)
    return lambda: [x for x in caplog.messages if x.startswith("mircuda leaves")]
