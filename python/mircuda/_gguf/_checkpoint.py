"""Gives a GGUF file's tensors transformers' names, and undoes what converting did to them."""

import os
import re
from collections.abc import Iterable
from typing import Any

from torch import Tensor

from .._block import Block, Expert
from .._checkpoint import Checkpoint, _copy
from .._library import ArgumentError, GateRows, UnsupportedError
from .._matrix import Matrix
from ._config import read_config
from ._rope import DIVISORS

_OUTSIDE = {"token_embd": "model.embed_tokens", "output_norm": "model.norm", "output": "lm_head"}
_INSIDE = {
    "attn_norm": "input_layernorm",
    **{f"attn_{x}": f"self_attn.{x}_proj" for x in "qkv"},
    **{f"attn_{x}_norm": f"self_attn.{x}_norm" for x in "qk"},
    "attn_output": "self_attn.o_proj",
    "attn_sinks": "self_attn.sinks",
    "ffn_norm": "post_attention_layernorm",
    "post_attention_norm": "post_attention_layernorm",
    "post_ffw_norm": "post_feedforward_layernorm",
    "ffn_gate_inp": "mlp.gate",
    "ffn_gate_inp_shexp": "mlp.shared_expert_gate",
    "ffn_gate_up_exps": "mlp.experts.gate_up_proj",
    **{
        f"ffn_{x}{suffix}": f"mlp.{owner}{x}_proj"
        for x in ("gate", "up", "down")
        for suffix, owner in (("", ""), ("_exps", "experts."), ("_shexp", "shared_expert."))
    },
}
_BY_MODEL_TYPE = {
    "gemma3_text": {"ffn_norm": "pre_feedforward_layernorm"},
    "gpt_oss": {"ffn_gate_inp": "mlp.router"},
}
# llama.cpp rotates neighbouring pairs in these, and transformers the halves of a head.
_PAIRED = ("llama", "mixtral", "granite")
_HEAD_COUNTS = {"q_proj": "num_attention_heads", "k_proj": "num_key_value_heads"}
_NORMS_ADD_ONE = ("gemma3_text",)


def is_gguf(checkpoint: Checkpoint) -> bool:
    return checkpoint.setting("general.architecture") is not None


def open_gguf(path: str | os.PathLike[str]) -> "GgufCheckpoint":
    """A file, any part of a split one, or a folder with one model."""
    if not is_gguf(file := Checkpoint(path)):
        raise ArgumentError(f"{os.fspath(path)}: expected a GGUF file with general.architecture")
    return GgufCheckpoint(file)


class GgufCheckpoint(Checkpoint):
    """Routed experts stay stacked, as `mlp.experts.gate_proj.weight` and so on.

    Attributes:
        config: What config.json would hold.
    """

    def __init__(self, file: Checkpoint) -> None:
        self._handle, self._file = file._handle, file
        self.config: dict[str, Any] = read_config(file)
        self._inside = _INSIDE | _BY_MODEL_TYPE.get(self.config["model_type"], {})
        self._stored: dict[str, str] = {}  # the file's name for each of these
        self.tensors = self._add(x for x in file.tensors if x != DIVISORS)
        self.layers, self.blocks = self._add(file.layers), self._add(file.blocks)
        self._add({x.rpartition(".")[0] for x in file.tensors if x != DIVISORS})

    def _rename(self, name: str) -> str:
        layer, module, rest = re.findall(r"(?:blk\.(\d+)\.?)?([^.]*)(.*)", name, re.DOTALL)[0]
        known = (self._inside | {"": "mlp"}) if layer else _OUTSIDE
        if module not in known:
            raise UnsupportedError(f"{name}: mircuda does not know what this tensor does")
        path = f"model.layers.{layer}.{known[module]}" if layer else known[module]
        if self.config["model_type"] == "mixtral":
            path = path.replace(".mlp", ".block_sparse_moe")
        return path if (module, rest) == ("attn_sinks", ".weight") else path + rest

    def _add(self, names: Iterable[str]) -> tuple[str, ...]:
        renamed = [(self._rename(name), name) for name in names]
        for new, name in renamed:
            if (first := self._stored.setdefault(new, name)) not in (name, f"{name}.weight"):
                raise ArgumentError(f"{first} and {name}: both stand for the model's {new}")
        return tuple(sorted(new for new, _ in renamed))

    def _in_file(self, name: str) -> str:
        if name not in self._stored:
            raise ArgumentError(f"{name}: the GGUF file has nothing that stands for it")
        return self._stored[name]

    def _unpair(self, path: str, rows: Tensor) -> Tensor:
        """Row 2a + c of a head is transformers' row a + c * size / 2."""
        heads, size = self.config[_HEAD_COUNTS[path.rpartition(".")[2]]], self.config["head_dim"]
        if rows.shape[:1] != (heads * size,) or size % 2:
            raise ArgumentError(
                f"{self._in_file(path)}: expected {heads} heads of {size}, got {list(rows.shape)}"
            )
        return rows.unflatten(0, (heads, -1, 2)).transpose(1, 2).flatten(0, 2)

    def _is_paired(self, path: str) -> bool:
        return self.config["model_type"] in _PAIRED and path.rpartition(".")[2] in _HEAD_COUNTS

    def matrix(self, path: str) -> Matrix:
        matrix = self._file.matrix(self._in_file(path))
        if not self._is_paired(path):
            return matrix
        by_row = {name: getattr(matrix._struct, name) for name in ("codes", "bias")}
        return matrix._with(
            **{name: self._unpair(path, _copy(x)) for name, x in by_row.items() if x.data}
        )

    def block(self, path: str) -> Block:
        return self._file.block(self._in_file(path))

    def experts(self, path: str, *, gate_rows: GateRows | None = None) -> list[Expert]:
        return self._file.experts(self._in_file(path), gate_rows=gate_rows)

    def tensor(self, name: str, *, meta: bool = False) -> Tensor:
        tensor = self._file.tensor(self._in_file(name), meta=meta)
        path, _, leaf = name.rpartition(".")
        if self._is_paired(path) and leaf in ("weight", "bias"):
            return self._unpair(path, tensor)
        if name.endswith("norm.weight") and self.config["model_type"] in _NORMS_ADD_ONE:
            return tensor.float() - 1
        return tensor.view(1, -1) if name.endswith("shared_expert_gate.weight") else tensor

    def codes_name(self, matrix: Matrix) -> str:
        return self._rename(super().codes_name(matrix))
