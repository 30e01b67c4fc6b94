from collections.abc import Callable
from typing import Any, TypeAlias

import torch

_Allocator: TypeAlias = Callable[..., torch.Tensor]
_Operand: TypeAlias = tuple[str, torch.dtype, _Allocator, int, int]

def bind(
    kind: str,
    prepared: int,
    call: bytes,
    max_tokens: int,
    device: torch.device,
    current_stream: Callable[[], int],
    allocate_scratch: _Allocator,
    inputs: tuple[_Operand, ...],
    outputs: tuple[_Operand, ...],
    keep: object,
    /,
) -> Callable[..., Any]: ...
