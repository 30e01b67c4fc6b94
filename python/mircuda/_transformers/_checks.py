"""Rehearses transformers' loading on meta tensors, and refuses what it would misread or invent."""

import re
import warnings
from collections.abc import Collection
from copy import deepcopy
from typing import Any

from torch import Tensor, nn

from .._gguf import GgufCheckpoint
from .._library import ArgumentError, UnsupportedError
from ._contents import NUMBERS, Contents
from ._experts import find_stacks
from ._names import is_under, paths_to

# Beside a plain weight: a bias that config.json turns off, and how to round activations.
_HARMLESS = re.compile(r"\.(bias|(input|output|[qkv]|kv)_(scale|zero_point))$")


def _is_layer(module: nn.Module) -> bool:
    """It has a matrix, and no submodule with weights."""
    own = list(module.parameters(recurse=False))
    return any(x.ndim > 1 for x in own) and len(own) == len(list(module.parameters()))


def _rehearse(contents: Contents) -> dict[str, tuple[str, Tensor]]:
    """For each of the model's keys, a name in the checkpoint and the tensor that it will get."""
    model, made = contents.model, {}
    converters: dict[str, tuple[str, Any]] = {}
    for target, source in contents.loads:
        expected, found = contents.names.tensors[target.key], source.meta
        if expected.is_floating_point() and found.dtype not in NUMBERS:
            if expected.ndim == 3:
                raise contents.refuse_stack(source.name, target.key.rpartition(".")[0])
            raise UnsupportedError(
                f"{source.name}: holds quantized codes, {found.dtype} {list(found.shape)}, but is "
                "not a linear layer, an embedding or a stack of experts"
            )
        if not target.converter:
            made[target.key] = (source.name, found)
            continue
        if target.key not in converters:
            converters[target.key] = (source.name, deepcopy(target.converter))
        converters[target.key][1].add_tensor(target.key, source.name, target.pattern, found)
    for key, (name, converter) in converters.items():
        try:
            results = converter.convert(key, model=model, config=model.config)
        except (RuntimeError, ValueError, IndexError) as error:
            raise ArgumentError(f"{name}: transformers cannot make {key} of it: {error}") from None
        made |= {k: (name, x[0] if isinstance(x, list) else x) for k, x in results.items()}
    return made


def _missing(contents: Contents, name: str) -> Exception:
    for path in paths_to(name.rpartition(".")[0]):
        module = contents.names.modules[path]
        is_foreign = type(module).__name__.endswith("Experts") and not find_stacks(module, path)
        block = path.rpartition(".")[0]
        if is_foreign and any(is_under(contents.names.owner(x), [block]) for x in contents.unused):
            return contents.refuse_stack(path, path)
    message = f"{name}: the model has this tensor, but the checkpoint lacks it"
    around = name.rsplit(".", 2)[0]
    others = {x.rpartition(".")[0] for x in contents.unused if contents.names.owner(x) == around}
    if not others or "." not in around:  # other parts of a model lie at its top
        return ArgumentError(message)
    return UnsupportedError(
        f"{message}, and mircuda does not convert {' or '.join(sorted(others)[:2])} to it"
    )


def _report_unused(contents: Contents) -> None:
    """A module that the model lacks is not missed. An addition to one that it has would be."""
    model, names = contents.model, contents.names
    ignorable = [*(model._keys_to_ignore_on_load_unexpected or ()), r"inv_freq$"]
    unused = [x for x in contents.unused if not any(re.search(y, x) for y in ignorable)]
    for name in unused:
        # A GGUF file holds only what llama.cpp computes with.
        if isinstance(contents.checkpoint, GgufCheckpoint) and not name.endswith(".input_scale"):
            raise UnsupportedError(f"{name}: {type(model).__name__} has no place for this tensor")
        owner = names.modules[path := names.owner(name)]
        in_block = path in contents.mixtures
        if (_is_layer(owner) or in_block) and not _HARMLESS.search(name):
            raise UnsupportedError(
                f"{name}: mircuda does not know what this tensor does to {type(owner).__name__}"
            )
    if unused:
        warnings.warn(
            f"{type(model).__name__} has no use for {len(unused)} of the checkpoint's tensors, "
            f"such as {unused[0]}",
            stacklevel=2,
        )


def check(contents: Contents, replaced: Collection[str]) -> None:
    model, made = contents.model, _rehearse(contents)
    for key, (name, found) in made.items():
        if is_under(key, replaced):
            raise ArgumentError(f"{name}: is not quantized, unlike the rest of the model's {key}")
        if key in contents.names.tensors and found.shape != contents.names.tensors[key].shape:
            expected = list(contents.names.tensors[key].shape)
            raise ArgumentError(
                f"{name}: expected {expected} from config.json, got {list(found.shape)}"
            )
    ties = model.all_tied_weights_keys
    filled = {ties.get(key, key) for key in made}
    ignorable, buffers = model._keys_to_ignore_on_load_missing or (), dict(model.named_buffers())
    for key in contents.names.tensors:
        if ties.get(key, key) in filled or is_under(key, replaced):
            continue
        if key not in buffers or not any(re.search(x, key) for x in ignorable):
            raise _missing(contents, key)
    _report_unused(contents)
