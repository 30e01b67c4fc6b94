"""Sorts a checkpoint into the layers that mircuda packs and the tensors that transformers loads."""

import logging
import re
from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from typing import Any, Literal

import torch
from torch import nn
from transformers.core_model_loading import Chunk, Concatenate, MergeModulelist, dot_natural_key

from .._block import Block, Expert
from .._checkpoint import Checkpoint
from .._library import ArgumentError, Error, Quantize, UnsupportedError
from .._matrix import Matrix
from . import _experts, _mlx
from ._adapters import ScaledActivation
from ._names import Names, Target, is_under
from ._plain import paths_to_quantize
from ._replace import Layer, block_parts, can_fuse, can_replace
from ._source import Load, Source, dequantized, stored, zeros

# Where blocks of known families become one layer. Llama 4's experts cannot run in any other way.
Fusing = Literal["always", "without_stacks", "never"]

NUMBERS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)

_ACTIVATION_SCALES = re.compile(r"(.+)\.(act\w*|gelu_impl)\.scales")
_CODES = re.compile(r"\.(weight|qweight|weight_packed|B)$|_blocks$")
_BESIDE_BARE_STACK = re.compile(r"_(bias|blocks|(input_|activation_|weight_)?scale\w*)$")


def _matrices(experts: Iterable[Expert]) -> list[Matrix]:
    return [matrix for expert in experts for matrix in expert if matrix]


def _moves_rows(steps: Sequence[Any], kind: type) -> bool:
    """Whether a conversion only splits or joins whole rows."""
    if len(steps) != 1 or getattr(steps[0], "num_shards_attribute", None):
        return False
    return isinstance(steps[0], kind) and getattr(steps[0], "dim", None) == 0


def _steps(target: Target | None) -> Sequence[Any]:
    return target.converter.operations if target and target.converter else []


class Contents:
    """All go by the model's names, except `unused`.

    Attributes:
        absent: The parts of a multimodal model that the checkpoint leaves out.
        mixtures: The MoE blocks that keep their own router.
        loads: What transformers is to load, and where it will put each.
    """

    def __init__(
        self,
        checkpoint: Checkpoint,
        model: Any,
        conversions: Sequence[Any],
        fusing: Fusing,
        quantize: Quantize | None,
    ) -> None:
        self.checkpoint, self.model, self._quantize = checkpoint, model, quantize
        is_mlx = _mlx.wrote(checkpoint)
        spellings = _mlx.spellings if is_mlx else lambda name: (name,)
        self.names = Names(model, conversions, spellings)
        if self._scale_activations():
            self.names = Names(model, conversions, spellings)
        self.layers: dict[str, Layer] = {}
        self.loads: list[Load] = []
        self.unused: list[str] = []
        self.mixtures: set[str] = set()
        self._origins: dict[str, str] = {}
        self._claimed: set[str] = set()  # the library answers for every tensor under these
        for name in checkpoint.blocks:
            self._take_block(name, fusing)
        if is_mlx:
            self._join_heads()
        self._take_matrices()
        for name in self._left():
            self._load(name, stored(checkpoint, name))
        if not self.layers:
            raise UnsupportedError(
                f"the checkpoint has no quantized layer of {type(model).__name__}; load it without "
                'mircuda, or have it quantized with quantize="int8", "fp8", "int4" or "nvfp4"'
            )
        self._tie()
        self.absent = self._find_absent() if is_mlx else []
        if is_mlx:
            self.loads = _mlx.undo(checkpoint, model.config.model_type, self.names, self.loads)
            for key in _mlx.dropped(self.names):
                if key not in self._origins and not is_under(key, self.layers):
                    self._load(key, zeros(key, self.names.tensors[key]))

    def _left(self) -> list[str]:
        """In the loader's order, on which some renamings depend."""

        def is_claimed(name: str) -> bool:
            return (
                is_under(name, self._claimed) or _BESIDE_BARE_STACK.sub("", name) in self._claimed
            )

        left = (name for name in self.checkpoint.tensors if not is_claimed(name))
        return sorted(left, key=dot_natural_key)

    def _note_origin(self, key: str, name: str) -> None:
        if (first := self._origins.setdefault(key, name)) != name:
            raise ArgumentError(f"{first} and {name}: both stand for the model's {key}")

    def _load(self, name: str, source: Source) -> None:
        if not (target := self.names.tensor(name)):
            self.unused.append(name)
            return
        if not target.converter:
            self._note_origin(target.key, name)
        self.loads.append((target, source))

    def _scale_activations(self) -> bool:
        """Gives the model a place for AutoAWQ's `scales` of an activation."""
        matches = [*filter(None, map(_ACTIVATION_SCALES.fullmatch, self.checkpoint.tensors))]
        for name, parent, attribute in (found.group(0, 1, 2) for found in matches):
            scales = self.checkpoint.tensor(name, meta=True)
            if (path := self.names.block(parent)) is None:
                continue
            mlp = self.names.modules[path]
            widths = {size for x in mlp.parameters() if x.ndim == 2 for size in x.shape}
            if not callable(activation := getattr(mlp, attribute, None)):
                raise UnsupportedError(f"{name}: {type(mlp).__name__} has no such activation")
            if scales.ndim != 1 or len(scales) not in widths:
                raise ArgumentError(f"{name}: expected the MLP's width, got {scales.shape}")
            setattr(mlp, attribute, ScaledActivation(activation, scales.to(self.model.dtype)))
        return bool(matches)

    def _take_block(self, name: str, fusing: Fusing) -> None:
        if (path := self.names.block(name)) is None:
            return
        module = self.names.modules[path]
        if not type(module).__module__.startswith("transformers.models."):
            return  # a checkpoint's own code may mean anything, so only its layers are replaced
        stacks = _experts.find_stacks(module, path)
        fuses = fusing == "always" or (fusing == "without_stacks" and not stacks)
        if fuses and (block := self._read_fused(name, module)):
            self._note_origin(path, name)
            self.layers[path] = block.quantized(self._quantize) if self._quantize else block
            self._claimed.update(name + part for part in block_parts(module))
        elif stacks:
            alternate = any(map(_experts.is_interleaved, stacks.values()))
            experts = self.checkpoint.experts(name, gate_rows="even" if alternate else "first")
            experts = [x.quantized(self._quantize) if self._quantize else x for x in experts]
            try:
                self.layers |= _experts.describe(self.model, stacks, experts, name)
            except UnsupportedError:
                if all(x.is_plain for x in _matrices(experts)):
                    return  # transformers runs these itself
                raise
            self._note_origin(path, name)
            self.mixtures.add(path)
            # Each is a module's path, or the name of a stack that is a bare tensor.
            codes = map(self.checkpoint.codes_name, _matrices(experts))
            self._claimed.update(_CODES.sub("", x) for x in codes)

    def _read_fused(self, name: str, module: nn.Module) -> Block | None:
        """Whatever keeps the library from it, the other way either works or names the cause."""
        try:
            block = self.checkpoint.block(name)
        except Error as error:
            logging.getLogger("mircuda").info("an MoE block keeps its own router: %s", str(error))
            return None
        return block if can_fuse(module, block) else None

    def _join_heads(self) -> None:
        found = filter(None, map(_mlx.SPLIT_HEADS.fullmatch, self.checkpoint.tensors))
        for path in sorted({x[1] for x in found}):
            name = f"{path}.kv_b_proj.weight"
            if target := self.names.tensor(name):
                expected = self.names.tensors[target.key]
                self._load(name, _mlx.joined_heads(self.checkpoint, path, expected))
            else:
                self.unused.append(f"{path}.embed_q.weight")
            self._claimed.update((f"{path}.embed_q", f"{path}.unembed_out"))

    def _quantized_paths(self) -> list[str]:
        """The library does not list those in a block, such as a shared expert's."""
        listed, blocks = set(self.checkpoint.layers), set(self.checkpoint.blocks)
        paths = (
            path
            for name in self._left()
            if (path := name.rpartition(".")[0]) in listed
            or (
                _CODES.search(name)
                and is_under(path, blocks)
                and self.checkpoint.tensor(name, meta=True).dtype not in NUMBERS
            )
        )
        return list(dict.fromkeys(paths))

    def _plain_paths(self) -> list[str]:
        """Those that `quantize` applies to."""
        wanted, paths = paths_to_quantize(self.model), []
        for name in self._left():
            target = self.names.tensor(name) if name.endswith(".weight") else None
            if target and target.key.removesuffix(".weight") in wanted:
                steps = _steps(target)
                fits = not steps or any(_moves_rows(steps, x) for x in (Chunk, Concatenate))
                if fits and self._is_packed(target.key):
                    paths.append(name.removesuffix(".weight"))
        return paths

    def _take_matrices(self) -> None:
        members: dict[str, dict[int, Matrix]] = defaultdict(dict)
        plain = self._plain_paths() if self._quantize else []
        for name in dict.fromkeys((*self._quantized_paths(), *plain)):
            self._claimed.add(name)
            target = self.names.tensor(f"{name}.weight")
            steps = _steps(target)
            stacked = target and self.names.tensors[target.key].ndim == 3
            if stacked or any(isinstance(x, MergeModulelist) for x in steps):
                assert target
                raise self.refuse_stack(name, target.key.rpartition(".")[0])
            if not target:
                self.unused.append(f"{name}.weight")
                continue
            matrix = self.checkpoint.matrix(name)
            if self._quantize and matrix.is_plain:
                matrix = matrix.quantized(self._quantize)
            path = target.key.removesuffix(".weight")
            if not self._is_packed(target.key):
                self._dequantize(name, matrix)
            elif not steps:
                self._note_origin(target.key, f"{name}.weight")
                self.layers[path] = matrix
            elif _moves_rows(steps, Chunk):
                self._split(target, matrix)
            elif _moves_rows(steps, Concatenate):
                members[path][target.converter.source_patterns.index(target.pattern)] = matrix
            else:
                self._dequantize(name, matrix)
        for path, found in members.items():
            self.layers[path] = tuple(found[index] for index in sorted(found))

    def refuse_stack(self, name: str, path: str) -> Exception:
        kind = type(self.names.modules[path]).__name__
        return UnsupportedError(
            f"{name}: cannot run quantized, as {kind} does not follow transformers' interface "
            "for routed experts"
        )

    def _is_packed(self, key: str) -> bool:
        """The model computes with other weights in ways of its own, or in another type."""
        path, _, leaf = key.rpartition(".")
        kept = self.model._get_dtype_plan(self.model.config.dtype)
        in_f32 = self.names.tensors[key].dtype != self.model.config.dtype
        in_f32 = in_f32 or any(re.search(x, key) for x in kept)
        return leaf == "weight" and can_replace(self.names.modules[path]) and not in_f32

    def _dequantize(self, name: str, matrix: Matrix) -> None:
        self._load(f"{name}.weight", dequantized(f"{name}.weight", matrix))
        for other in (f"{name}.bias", f"{name}.e_score_correction_bias"):
            with suppress(ArgumentError):  # there is no such tensor
                self._load(other, stored(self.checkpoint, other))

    def _split(self, target: Target, matrix: Matrix) -> None:
        patterns = target.converter.target_patterns
        width = -(-matrix.outputs // len(patterns))
        for index, pattern in enumerate(patterns):
            path = target.key.replace(patterns[0], pattern).removesuffix(".weight")
            self.layers[path] = matrix.rows(range(matrix.outputs)[index * width :][:width])

    def _tie(self) -> None:
        """Gives a tied tensor that is missing the packed weights of the other one."""
        for pair in self.model.all_tied_weights_keys.items():
            for one, other in (pair, pair[::-1]):
                source = self.layers.get(other.rpartition(".")[0])
                is_packed = isinstance(source, Block) or other.endswith(".weight")
                if source and is_packed and one not in self._origins:
                    self.layers.setdefault(one.rpartition(".")[0], source)

    def _find_absent(self) -> list[str]:
        """mlx-lm keeps only the language model."""
        model = self.model
        if model.config.get_text_config() is model.config:
            return []
        given = [*self.layers, *(x.key for x, _ in self.loads), *model.all_tied_weights_keys]
        parents = ("", model.base_model_prefix)
        head: nn.Module | None = model.get_output_embeddings()
        return [
            path
            for path, module in self.names.modules.items()
            if path
            and path.rpartition(".")[0] in parents
            and module is not head
            and any(True for _ in module.parameters())
            and not any(is_under(key, [path]) for key in given)
        ]
