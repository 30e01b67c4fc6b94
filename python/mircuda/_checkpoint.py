"""Hugging Face checkpoints and GGUF files, read by the library."""

import ctypes
import os
from contextlib import suppress
from ctypes import byref
from functools import cached_property
from itertools import count, takewhile
from typing import Any

import torch
from torch import Tensor

from . import _structs
from ._block import LAYER_FIELDS, ROUTING_FIELDS, TENSORS, Block, Expert
from ._library import (
    ACTIVATIONS,
    DTYPES,
    GATE_ROWS,
    SCORINGS,
    Error,
    GateRows,
    Handle,
    decode,
    encode,
    function,
)
from ._matrix import Matrix

_SETTING_TYPES: dict[str, Any] = {"string": ctypes.c_char_p, "integer": ctypes.c_int64}
_SETTING_TYPES |= {"number": ctypes.c_double, "bool": ctypes.c_bool}


def _copy(described: _structs.Tensor, device: str = "cpu") -> Tensor:
    shape = described.shape[: described.rank]
    tensor = torch.empty(shape, dtype=decode(described.dtype, DTYPES), device=device)
    if device == "cpu":
        ctypes.memmove(tensor.data_ptr(), described.data, tensor.nbytes)
    return tensor


class Checkpoint:
    """A folder or a GGUF file. Its files stay mapped while it, or a matrix from it, is alive."""

    def __init__(self, path: str | os.PathLike[str]) -> None:
        self._handle = Handle("checkpoint", os.fsencode(path))

    @cached_property
    def layers(self) -> tuple[str, ...]:
        """The module paths of the quantized layers outside MoE blocks."""
        return self._list("layer")

    @cached_property
    def blocks(self) -> tuple[str, ...]:
        """The module paths of the MoE blocks."""
        return self._list("block")

    @cached_property
    def tensors(self) -> tuple[str, ...]:
        return self._list("tensor")

    @cached_property
    def settings(self) -> tuple[str, ...]:
        """The keys of a GGUF file, or those at the top of config.json."""
        config = function("checkpoint_config")(self._handle)
        keys = takewhile(
            lambda x: x is not None, (function("config_key")(config, i) for i in count())
        )
        return tuple(key.decode(errors="replace") for key in keys)

    def setting(self, key: str) -> Any:
        """A number, bool or string, a list of those, or else None. "key.3" is a list's entry."""
        config, name = function("checkpoint_config")(self._handle), key.encode()
        if not (entries := function("config_count")(config, name)):
            return None
        for kind, make in _SETTING_TYPES.items():
            with suppress(Error):  # it has another type
                function(f"config_{kind}")(config, name, byref(found := make()))
                return found.value.decode(errors="replace") if kind == "string" else found.value
        if not function("config_count")(config, name + b".0"):
            return None
        return [self.setting(f"{key}.{index}") for index in range(entries)]

    @property
    def dtype(self) -> torch.dtype | None:
        """The model's type, if config.json states one."""
        dtype: torch.dtype | None = decode(function("checkpoint_dtype")(self._handle), DTYPES)
        return dtype

    def matrix(self, path: str) -> Matrix:
        """The layer, quantized or plain, whose tensors start with `path`."""
        matrix = _structs.Matrix()
        function("checkpoint_matrix")(self._handle, path.encode(), byref(matrix))
        return self._matrix(matrix)

    def block(self, path: str) -> Block:
        block, expert, experts = _structs.Block(), _structs.Expert(), []
        function("checkpoint_block")(self._handle, path.encode(), byref(block))
        for index in range(block.routing.experts):
            function("checkpoint_expert")(self._handle, path.encode(), index, byref(expert))
            experts.append(self._expert(expert))
        fields = {name: getattr(block.routing, name) for name in ROUTING_FIELDS}
        fields |= {name: getattr(block, name) for name in LAYER_FIELDS}
        fields |= {name: _copy(x) for name in TENSORS if (x := getattr(block, name)).data}
        return Block(
            router=self._matrix(block.router),
            experts=experts,
            scoring=decode(block.routing.scoring, SCORINGS),
            activation=decode(block.activation, ACTIVATIONS),
            shared=self._expert(block.shared) if block.shared.down.format else None,
            shared_gate=self._matrix(block.shared_gate) if block.shared_gate.format else None,
            **fields,
        )

    def experts(self, path: str, *, gate_rows: GateRows | None = None) -> list[Expert]:
        """A block's routed experts, also where block() does not know the model's routing.

        Args:
            gate_rows: The gate's rows in a fused gate_up_proj. None goes by the model_type.
        """
        total, expert, experts = ctypes.c_int32(), _structs.Expert(), []
        name, rows = path.encode(), encode("gate_rows", gate_rows, GATE_ROWS)
        function("checkpoint_expert_count")(self._handle, name, byref(total))
        for index in range(total.value):
            function("checkpoint_stored_expert")(self._handle, name, index, rows, byref(expert))
            experts.append(self._expert(expert))
        return experts

    def tensor(self, name: str, *, meta: bool = False) -> Tensor:
        """A copy on the CPU, or with `meta` only the shape and type."""
        described = _structs.Tensor()
        function("checkpoint_tensor")(self._handle, name.encode(), byref(described))
        return _copy(described, "meta" if meta else "cpu")

    def codes_name(self, matrix: Matrix) -> str:
        """The tensor that holds the codes of a matrix from block() or experts()."""
        return str(matrix._struct.codes.name.decode())

    def _list(self, what: str) -> tuple[str, ...]:
        name = function(f"checkpoint_{what}_name")
        total = function(f"checkpoint_{what}_count")(self._handle)
        return tuple(name(self._handle, index).decode() for index in range(total))

    def _matrix(self, struct: _structs.Matrix) -> Matrix:
        return Matrix._of(struct, [self._handle])

    def _expert(self, struct: _structs.Expert) -> Expert:
        gate = self._matrix(struct.gate) if struct.gate.format else None
        return Expert(gate, self._matrix(struct.up), self._matrix(struct.down))
