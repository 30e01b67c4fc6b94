"""A packed layer's `weight` and `bias`, for code that reads them."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch.utils._pytree import tree_leaves, tree_map_only

from .._library import UnsupportedError

_METADATA = {"size", "dim", "numel", "element_size", "is_floating_point", "__len__", "__hash__"}
_TRANSPOSES = ("T", "mT", "H", "mH")
_WRITES = {"__set__", "__setitem__", "__iadd__", "__isub__", "__imul__", "__itruediv__"}


def refuse_writing() -> UnsupportedError:
    return UnsupportedError(
        "mircuda's packed weights cannot be overwritten, so an adapter cannot be merged into them"
    )


class ReadOnly(Tensor):
    """Takes no memory. Each operation on it gets a fresh copy of the rows that it needs."""

    _rows: Callable[[Tensor], Tensor]

    @staticmethod
    def of(
        rows: Callable[[Tensor], Tensor],
        shape: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
    ) -> Tensor:
        made: ReadOnly = Tensor._make_wrapper_subclass(ReadOnly, shape, dtype=dtype, device=device)
        made._rows = rows
        return made

    def _read(self, index: Any = slice(None)) -> Tensor:
        ids = torch.arange(len(self), device=self.device)[index]
        return self._rows(ids.reshape(-1)).view(ids.shape + self.shape[1:])

    @classmethod
    def _compute(cls, function: Any, name: str, arguments: Any, keywords: Any) -> Any:
        in_place = name in _WRITES or (name.endswith("_") and not name.endswith("__"))
        first = (*arguments, *keywords.values())[0]
        written = tree_leaves([first if in_place else None, keywords.get("out")])
        if any(isinstance(x, cls) for x in written):
            raise refuse_writing()
        arguments, keywords = tree_map_only(cls, cls._read, (arguments, keywords))
        return function(*arguments, **keywords)

    @classmethod
    def __torch_function__(
        cls, function: Any, _: object, arguments: Any = (), keywords: Any = None
    ) -> Any:
        name, keywords = function.__name__, keywords or {}
        attribute = function.__self__.__name__ if name == "__get__" else None
        if attribute == "data" or name in ("detach", "requires_grad_"):
            return arguments[0]  # so that a write through it is refused too
        if name in _METADATA or attribute not in (None, *_TRANSPOSES):
            with torch._C.DisableTorchFunctionSubclass():
                return function(*arguments, **keywords)
        if name == "__getitem__" and isinstance(arguments[0], cls):
            first, *rest = arguments[1] if isinstance(arguments[1], tuple) else arguments[1:]
            if isinstance(first, int | slice | Tensor) and rest in ([], [slice(None)]):
                return arguments[0]._read(first)
        return cls._compute(function, name, arguments, keywords)

    @classmethod
    def __torch_dispatch__(
        cls, op: Any, _: object, arguments: Any = (), keywords: Any = None
    ) -> Any:
        return cls._compute(op, op.overloadpacket.__name__, arguments, keywords or {})
