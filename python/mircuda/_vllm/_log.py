"""The plugin's lines in vLLM's log."""

import re

from vllm.logger import init_logger

logger = init_logger("vllm.mircuda")


def leave_to_vllm(what: str, reason: str) -> None:
    """Says so once for all layers whose paths differ only in numbers."""
    kind = re.sub(r"\b\d+\b", "*", what)
    logger.warning_once("mircuda leaves %s to vLLM: %s", kind, reason)
