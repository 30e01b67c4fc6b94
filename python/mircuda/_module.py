"""What all modules with packed weights share: they refuse whatever would lose those weights."""

from collections.abc import Callable, Collection, Mapping
from contextvars import ContextVar
from functools import partial
from typing import Any, NamedTuple, NoReturn, TypeVar

import torch
from torch import Tensor, nn
from torch._C import _is_any_autocast_enabled
from torch.autograd.graph import increment_version

from ._library import UnsupportedError, positive
from ._ops import copy_out, find, needs_op

Self = TypeVar("Self", bound="Fixed")

_AUTOCAST_TYPES = (torch.bfloat16, torch.float16, torch.float32)

# peft finds its adapters' tensors in the model's state dict.
_LEAVE_OUT_PACKED = ContextVar("leave_out_packed", default=False)


def refuse_saving(*_arguments: object, **_keywords: object) -> NoReturn:
    raise UnsupportedError(
        "mircuda's packed weights cannot be saved or copied; keep the checkpoint and load it again"
    )


class Sealed(nn.Module):
    """Stands for modules whose weights are packed, and so refuses every key of a state dict."""

    def __init__(self) -> None:
        nn.Module.__init__(self)  # and not that of an nn.Linear which it also is

    def _load_from_state_dict(self, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
        for key in state:
            if key.startswith(prefix) and "lora_" in key:
                raise UnsupportedError(
                    f"{key}: mircuda applies no adapter to routed experts, and to the rest of an "
                    "MoE block only with fuse_moe=False"
                )
            if key.startswith(prefix):
                raise UnsupportedError(f"{key}: mircuda's packed weights cannot be overwritten")


def ask_sealed_first(module: nn.Module, state: Mapping[str, Any], prefix: str, *_: Any) -> None:
    for path, inner in module.named_modules(remove_duplicate=False):
        if isinstance(inner, Sealed):
            inner._load_from_state_dict(state, f"{prefix}{path}.")


def _leave_out_packed(leaves: bool, model: nn.Module, *_: object) -> None:
    if getattr(model, "peft_config", None):
        _LEAVE_OUT_PACKED.set(leaves)


def guard_loading(model: nn.Module) -> None:
    """Lets load_state_dict, of the model or of any part, refuse before it has written anything."""
    model.register_state_dict_pre_hook(partial(_leave_out_packed, True))
    model.register_state_dict_post_hook(partial(_leave_out_packed, False))
    for module in model.modules():
        if not isinstance(module, Sealed) and any(isinstance(x, Sealed) for x in module.modules()):
            module.register_load_state_dict_pre_hook(ask_sealed_first)


class Fixed(Sealed):
    """Also refuses to be moved, cast, copied or saved."""

    def __init__(self, devices: Collection[torch.device], dtype: torch.dtype) -> None:
        super().__init__()
        self._devices = devices
        self.dtype = dtype

    def _apply(self: Self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        for device in self._devices:
            moved = fn(torch.empty(0, dtype=self.dtype, device=device))
            if (moved.device, moved.dtype) != (device, self.dtype):
                raise UnsupportedError(
                    f"mircuda's weights are packed for {self.dtype} on {device}; load them again "
                    f"for {moved.dtype} on {moved.device}"
                )
        return self

    def _save_to_state_dict(self, *_: object) -> None:
        if not _LEAVE_OUT_PACKED.get():
            refuse_saving()

    __getstate__ = refuse_saving


class WeightInfo(NamedTuple):
    """Stands in for `weight` where model code asks only for its device, type or shape."""

    device: torch.device
    dtype: torch.dtype
    shape: tuple[int, int]


def fusion_fields(
    residual: bool, norm_epsilon: float | None, norm_adds_one: bool, max_tokens: int
) -> dict[str, Any]:
    """What linear and MoE layers have alike in their params."""
    return {
        "residual": residual,
        "rms_norm": norm_epsilon is not None,
        "norm_epsilon": norm_epsilon or 0,
        "norm_adds_one": norm_adds_one,
        "max_tokens": positive("max_tokens", max_tokens),
    }


class PackedModule(Fixed):
    packed: Tensor

    def __init__(self, description: str, packed: Tensor, dtype: torch.dtype) -> None:
        super().__init__([packed.device], dtype)
        operation = find(description)
        self.description, self._run = description, operation.run
        self._input_dtypes = tuple(x.dtype for x in operation.inputs)
        self.register_buffer("packed", packed, persistent=False)

    def _call(
        self, op: Callable[..., Any], input: Tensor, *more: Tensor | None, out: Tensor | None = None
    ) -> Any:
        tensors = [input, self._buffers["packed"], *more]  # self.packed takes ten times as long
        casts = _is_any_autocast_enabled() and torch.is_autocast_enabled(input.device.type)
        if casts:
            dtypes = self._input_dtypes
            tensors[: len(dtypes)] = [_cast(x, to) for x, to in zip(tensors, dtypes, strict=False)]
        if out is not None:
            if needs_op([*tensors, out]):
                return copy_out(out, op(self.description, *tensors))
            increment_version(out)
            return self._run(*tensors, out=out)
        output = op(self.description, *tensors) if needs_op(tensors) else self._run(*tensors)
        # Autocast leaves the types of an embedding's rows and of a head's results alone.
        if casts and input.is_floating_point() and getattr(output, "dtype", None) == self.dtype:
            return output.to(torch.get_autocast_dtype(input.device.type))
        return output


def _cast(x: Tensor | None, dtype: torch.dtype) -> Tensor | None:
    if x is not None and x.dtype in _AUTOCAST_TYPES and dtype in _AUTOCAST_TYPES:
        return x.to(dtype)
    return x
