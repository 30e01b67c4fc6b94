"""Matches a checkpoint's tensors with a transformers model's, and refuses what would be misread."""

import re
import warnings
from collections.abc import Collection, Iterable, Iterator, Mapping
from typing import Any

import torch
from torch import Tensor, nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightConverter, WeightRenaming

from .._block import Block
from .._checkpoint import Checkpoint
from .._library import ArgumentError, UnsupportedError
from .._matrix import Matrix
from ._adapters import ScaledActivation

_ACTIVATION_SCALES = re.compile(r"(.+)\.(act\w*|gelu_impl)\.scales")
_NUMBERS = (torch.bfloat16, torch.float16, torch.float32, torch.float64)
# Beside a plain weight: a bias that config.json turns off, and how to round activations.
_HARMLESS = re.compile(r"\.(bias|(input|output|[qkv]|kv)_(scale|zero_point))$")


def _paths_to(name: str) -> Iterator[str]:
    """The name, and then every path above it."""
    while name:
        yield name
        name = name.rpartition(".")[0]


def _is_under(name: str, paths: Collection[str]) -> bool:
    return any(path in paths for path in _paths_to(name))


def _is_layer(module: nn.Module) -> bool:
    """It has a matrix, and no submodule with weights."""
    own = list(module.parameters(recurse=False))
    return any(x.ndim > 1 for x in own) and len(own) == len(list(module.parameters()))


def _matrices(layer: Matrix | Block) -> list[Matrix]:
    if isinstance(layer, Matrix):
        return [layer]
    experts = (matrix for expert in (*layer.experts, layer.shared or ()) for matrix in expert)
    return [matrix for matrix in (layer.router, layer.shared_gate, *experts) if matrix]


class _Names:
    """From a checkpoint's names to the model's, by transformers' own renamings."""

    def __init__(self, model: Any) -> None:
        conversions = get_model_conversion_mapping(model)
        self.renamings = [x for x in conversions if isinstance(x, WeightRenaming)]
        self.converters = [x for x in conversions if isinstance(x, WeightConverter)]
        self.modules = dict(model.named_modules(remove_duplicate=False))
        self.known = {*self.modules, *model.state_dict()}
        self.prefix = f"{model.base_model_prefix}."

    def candidates(self, name: str, suffix: str = "", last: Iterable[Any] = ()) -> list[str]:
        renamed = name + suffix
        for renaming in (*self.renamings, *last):
            renamed, _ = renaming.rename_source_key(renamed)
        renamed = renamed.removesuffix(suffix)
        return [renamed, name, self.prefix + renamed, renamed.removeprefix(self.prefix)]

    def __call__(self, names: Iterable[str], suffix: str = "") -> dict[str, str]:
        """Maps the model's name to the checkpoint's, and leaves out what the model lacks."""
        found: dict[str, str] = {}
        for name in names:
            key = next((x for x in self.candidates(name, suffix) if x in self.known), None)
            if key and found.setdefault(key, name) != name:
                raise ArgumentError(f"{found[key]} and {name}: both stand for the model's {key}")
        return found

    def owner(self, name: str) -> str:
        """The innermost of the model's modules that holds the name."""
        paths = (path for key in self.candidates(name) for path in _paths_to(key))
        return max((path for path in paths if path in self.modules), key=len, default="")

    def refuse_conversion(self, name: str) -> None:
        """Some conversions keep name and shape, so nothing else would show that one is left out."""
        renamed = self.candidates(name)[0]
        for converter in self.converters:
            applies = converter.rename_source_key(renamed)[1] is not None
            if applies and self.known.intersection(self.candidates(name, last=[converter])):
                steps = ", ".join(type(step).__name__ for step in converter.operations)
                raise UnsupportedError(
                    f"{name}: transformers rearranges this tensor ({steps}), and mircuda does not"
                )


class Contents:
    """What the checkpoint has for the model, by the model's names."""

    def __init__(self, checkpoint: Checkpoint, model: Any) -> None:
        self.checkpoint, self.model = checkpoint, model
        self._scale_activations()
        names = self.names = _Names(model)
        layers, blocks = names(checkpoint.layers, ".weight"), names(checkpoint.blocks, ".")
        self.layers: dict[str, Matrix | Block] = {
            **{path: checkpoint.matrix(name) for path, name in layers.items()},
            **{path: checkpoint.block(name) for path, name in blocks.items()},
        }
        matrices = [matrix for layer in self.layers.values() for matrix in _matrices(layer)]
        self.is_mlx = any(matrix.format == "mlx" for matrix in matrices)
        # The library answers for every tensor under a matrix that it reads.
        claimed = {x._struct.codes.name.decode().rpartition(".")[0] for x in matrices}
        plain = [name for name in checkpoint.tensors if not _is_under(name, claimed)]
        for name in (*plain, *(f"{path}.weight" for path in checkpoint.layers)):
            names.refuse_conversion(name)
        self.tensors = names(plain)
        for name, expected in model.state_dict().items():
            if name in self.tensors:
                self._check_numbers(self.tensors[name], expected)
        if not self.layers:
            raise UnsupportedError(
                f"the checkpoint has no quantized layer or MoE block of {type(model).__name__}"
            )
        ignorable = [*(model._keys_to_ignore_on_load_unexpected or ()), r"inv_freq$"]
        left = sorted(set(plain).difference(self.tensors.values()))
        self.unused = [x for x in left if not any(re.search(y, x) for y in ignorable)]
        for pair in model.get_expanded_tied_weights_keys(all_submodels=True).items():
            self._tie(*pair)

    def _scale_activations(self) -> None:
        """Gives the model a place for AutoAWQ's `scales` of an activation."""
        names = _Names(self.model)
        for found in filter(None, map(_ACTIVATION_SCALES.fullmatch, self.checkpoint.tensors)):
            name, parent, attribute = found.group(0, 1, 2)
            scales = self.checkpoint.tensor(name, meta=True)
            for mlp in map(self.model.get_submodule, names([parent], ".")):
                widths = {size for x in mlp.parameters() if x.ndim == 2 for size in x.shape}
                if not callable(activation := getattr(mlp, attribute, None)):
                    raise UnsupportedError(f"{name}: {type(mlp).__name__} has no such activation")
                if scales.ndim != 1 or len(scales) not in widths:
                    raise ArgumentError(f"{name}: expected the MLP's width, got {scales.shape}")
                setattr(mlp, attribute, ScaledActivation(activation, scales.to(self.model.dtype)))

    def _check_numbers(self, source: str, expected: Tensor) -> None:
        found = self.checkpoint.tensor(source, meta=True)
        if expected.is_floating_point() and found.dtype not in _NUMBERS:
            raise UnsupportedError(
                f"{source}: holds quantized codes, {found.dtype} {list(found.shape)}, but is not a "
                "linear layer, an embedding or the experts of a known MoE family"
            )

    def _tie(self, target: str, source: str) -> None:
        """Gives a tied tensor that is missing, or is a mere copy, what the other one has."""
        tensors, read = self.tensors, self.checkpoint.tensor
        if {target, source} <= tensors.keys():
            if torch.equal(read(tensors[target]), read(tensors[source])):
                tensors[target] = tensors[source]
            return
        for one, other in ((target, source), (source, target)):
            path, other_path = one.removesuffix(".weight"), other.removesuffix(".weight")
            if one in tensors or path in self.layers:
                continue
            if other_path in self.layers:
                self.layers[path] = self.layers[other_path]
            elif other in tensors:
                tensors[one] = tensors[other]

    def _check_shape(self, name: str, expected: Tensor) -> None:
        source = self.tensors[name]
        shape = list(self.checkpoint.tensor(source, meta=True).shape)
        module = self.model.get_submodule(name.rpartition(".")[0])
        convolves = isinstance(module, nn.modules.conv._ConvNd) and expected.ndim > 2
        # With as many channels as the kernel is wide, the shapes agree and the order does not.
        if self.is_mlx and convolves and shape == list(expected.movedim(1, -1).shape):
            raise UnsupportedError(
                f"{source}: MLX stores convolutions with their channels last, and mircuda does not "
                "undo its conversion of this model"
            )
        if shape != list(expected.shape):
            raise ArgumentError(
                f"{source}: expected {list(expected.shape)} from config.json, got {shape}"
            )

    def _missing(self, name: str) -> Exception:
        message = f"{name}: the model has this tensor, but the checkpoint lacks it"
        around = name.rsplit(".", 2)[0]
        others = {x.rpartition(".")[0] for x in self.unused if self.names.owner(x) == around}
        if not others or "." not in around:  # other parts of a model lie at its top
            return ArgumentError(message)
        return UnsupportedError(
            f"{message}, and mircuda does not convert {' or '.join(sorted(others)[:2])} to it"
        )

    def _report_unused(self) -> None:
        """A module that the model lacks is not missed. An addition to one that it has would be."""
        for name in self.unused:
            owner = self.names.modules[self.names.owner(name)]
            if _is_layer(owner) and not _HARMLESS.search(name):
                raise UnsupportedError(
                    f"{name}: mircuda does not know what this tensor does to {type(owner).__name__}"
                )
        if self.unused:
            warnings.warn(
                f"{type(self.model).__name__} has no use for {len(self.unused)} of the "
                f"checkpoint's tensors, such as {self.unused[0]}",
                stacklevel=4,
            )

    def match(self, replaced: Collection[str]) -> Mapping[str, list[str]]:
        """For each checkpoint tensor to load as it is, the model's tensors that take it."""
        ignorable = self.model._keys_to_ignore_on_load_missing or ()
        takers: dict[str, list[str]] = {}
        for name, expected in self.model.state_dict().items():
            if _is_under(name, replaced):
                continue
            if name in self.tensors:
                self._check_shape(name, expected)
                takers.setdefault(self.tensors[name], []).append(name)
            elif expected.is_meta or not any(re.search(x, name) for x in ignorable):
                raise self._missing(name)
        self._report_unused()
        return takers
