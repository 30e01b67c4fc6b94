"""A GGUF model as transformers would have saved it. Nothing here imports transformers."""

from ._checkpoint import GgufCheckpoint, is_gguf, open_gguf

__all__ = ["GgufCheckpoint", "is_gguf", "open_gguf"]
