from collections.abc import Callable
from typing import Any, TypeAlias

import torch

_Allocator: TypeAlias = Callable[..., torch.Tensor]
_Operand: TypeAlias = tuple[str, torch.dtype, int, tuple[int, ...] | None, _Allocator, int]
_Handle: TypeAlias = tuple[int, bool]

def describe(handle: int, is_bank: bool, /) -> tuple[object, ...]: ...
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
    parts: tuple[tuple[tuple[int, int], _Handle], ...],
    keep: object,
    /,
) -> Callable[..., Any]: ...
def memory_of(handle: int, /) -> int: ...
