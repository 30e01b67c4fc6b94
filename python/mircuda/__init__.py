"""Quantized layers and decode attention for PyTorch on NVIDIA GPUs."""

from typing import TYPE_CHECKING

from ._attention import Attention
from ._block import Block, Expert
from ._checkpoint import Checkpoint
from ._head import Head
from ._library import VERSION as _VERSION
from ._library import ArgumentError, Error, FileError, UnsupportedError
from ._linear import Embedding, Linear
from ._matrix import Matrix
from ._moe import MoE
from ._transformers._replace import replace_layers

__version__ = _VERSION

# from_pretrained and MircudaConfig are left out, so that `import *` works without transformers.
__all__ = [
    "ArgumentError",
    "Attention",
    "Block",
    "Checkpoint",
    "Embedding",
    "Error",
    "Expert",
    "FileError",
    "Head",
    "Linear",
    "Matrix",
    "MoE",
    "UnsupportedError",
    "replace_layers",
]

if TYPE_CHECKING:
    from ._transformers._load import from_pretrained as from_pretrained
    from ._transformers._quantizer import MircudaConfig as MircudaConfig
else:

    def __getattr__(name: str) -> object:
        if name not in ("from_pretrained", "MircudaConfig"):
            raise AttributeError(f"module 'mircuda' has no attribute {name!r}")
        try:
            from ._transformers import _load
        except ModuleNotFoundError as error:
            raise ImportError(
                f"{name} needs {error.name}: install mircuda[transformers]"
            ) from error
        return getattr(_load, name)
