"""Loads a quantized checkpoint into a transformers model: first every check, then the weights."""

import os
import re
import warnings
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from typing import Any

import torch
from accelerate import init_empty_weights
from huggingface_hub import snapshot_download
from torch import Tensor, nn
from tqdm.auto import tqdm
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import WeightRenaming

from ._block import Block
from ._checkpoint import Checkpoint
from ._library import ArgumentError, FileError, UnsupportedError
from ._matrix import Matrix
from ._module import Fixed, guard_loading, refuse_saving
from ._ops import MAX_TOKENS
from ._placement import DeviceMap, Placement, connect_devices
from ._replace import Replacement, plan


def _find_folder(name: str | os.PathLike[str], revision: str | None) -> Path:
    is_hub_id = isinstance(name, str) and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)
    if not is_hub_id or os.path.exists(name):
        return Path(name)

    def download(*patterns: str) -> str:
        folder: str = snapshot_download(
            str(name),
            revision=revision,
            allow_patterns=list(patterns),
            ignore_patterns=["*/*", "consolidated*"],
        )
        return folder

    # The settings alone show an unsupported format, before gigabytes are fetched.
    with suppress(FileError):
        Checkpoint(download("*.json"))
    return Path(download("*.json", "*.safetensors"))


def _empty_model(folder: Path, model_class: Any, dtype: torch.dtype, attention: str | None) -> Any:
    """Parameters are on the meta device. Buffers are real, as the checkpoint lacks some."""
    config = AutoConfig.from_pretrained(folder, trust_remote_code=False)
    if getattr(config.get_text_config(), "output_router_logits", False):
        config.get_text_config().output_router_logits = False  # left on by training
    with init_empty_weights(include_buffers=False):
        model = model_class.from_config(
            config, dtype=dtype, attn_implementation=attention, trust_remote_code=False
        )
    if model.can_generate() and (folder / "generation_config.json").exists():
        model.generation_config = GenerationConfig.from_pretrained(folder)
    return model.eval()


def _is_under(name: str, paths: Iterable[str]) -> bool:
    return f"{name}.".startswith(tuple(f"{path}." for path in paths))


class _Names:
    """From a checkpoint's names to the model's, by transformers' own renamings."""

    def __init__(self, model: Any) -> None:
        conversions = get_model_conversion_mapping(model)
        self.renamings = [x for x in conversions if isinstance(x, WeightRenaming)]
        self.known = {*dict(model.named_modules()), *model.state_dict()}
        self.prefix = f"{model.base_model_prefix}."

    def __call__(self, names: Iterable[str], suffix: str = "") -> dict[str, str]:
        """Maps the model's name to the checkpoint's, and leaves out what the model lacks."""
        found = {}
        for name in names:
            renamed = name + suffix
            for renaming in self.renamings:
                renamed, _ = renaming.rename_source_key(renamed)
            renamed = renamed.removesuffix(suffix)
            for key in (renamed, name, self.prefix + renamed, renamed.removeprefix(self.prefix)):
                if key in self.known:
                    found[key] = name
                    break
        return found


class _Contents:
    """What the checkpoint has for the model, by the model's names."""

    def __init__(self, checkpoint: Checkpoint, model: Any) -> None:
        names = _Names(model)
        layers, blocks = names(checkpoint.layers, ".weight"), names(checkpoint.blocks, ".")
        self.checkpoint = checkpoint
        self.layers: dict[str, Matrix | Block] = {
            **{path: checkpoint.matrix(name) for path, name in layers.items()},
            **{path: checkpoint.block(name) for path, name in blocks.items()},
        }
        if not self.layers:
            raise UnsupportedError(
                f"the checkpoint has no quantized layer or MoE block of {type(model).__name__}"
            )
        routed = [
            f"{name}.{part}" for name in blocks.values() for part in ("experts", "switch_mlp")
        ]
        packed = tuple(f"{name}." for name in (*layers.values(), *routed))
        plain = [name for name in checkpoint.tensors if not name.startswith(packed)]
        self.tensors = names(plain)
        used = set(self.tensors.values())
        self.unused = [x for x in plain if x not in used and not _is_under(x, blocks.values())]
        for pair in model.get_expanded_tied_weights_keys(all_submodels=True).items():
            self._tie(*pair)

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


def _named_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from model.named_parameters(remove_duplicate=False)
    yield from model.named_buffers(remove_duplicate=False)


def _set_tensor(model: nn.Module, names: Sequence[str], value: Tensor) -> None:
    parameter = nn.Parameter(value, requires_grad=False)
    for name in names:
        path, _, leaf = name.rpartition(".")
        module = model.get_submodule(path)
        setattr(module, leaf, parameter if leaf in module._parameters else value)


def _match_tensors(
    model: Any, contents: _Contents, replaced: Sequence[str]
) -> Mapping[str, list[str]]:
    """For each checkpoint tensor to load as it is, the model's tensors that take it."""
    ignorable = model._keys_to_ignore_on_load_missing or ()
    takers: dict[str, list[str]] = {}
    for name, expected in model.state_dict().items():
        if _is_under(name, replaced):
            continue
        if name not in contents.tensors:
            if expected.is_meta or not any(re.search(x, name) for x in ignorable):
                raise ArgumentError(
                    f"{name}: the model has this tensor, but the checkpoint lacks it"
                )
            continue
        source = contents.tensors[name]
        found = contents.checkpoint.tensor(source, meta=True)
        if found.shape != expected.shape:
            raise ArgumentError(
                f"{source}: expected {list(expected.shape)} from config.json, "
                f"got {list(found.shape)}"
            )
        takers.setdefault(source, []).append(name)
    ignorable = [*(model._keys_to_ignore_on_load_unexpected or ()), r"inv_freq$"]
    if unused := [x for x in contents.unused if not any(re.search(y, x) for y in ignorable)]:
        warnings.warn(
            f"{type(model).__name__} has no use for {len(unused)} of the checkpoint's tensors, "
            f"such as {unused[0]}",
            stacklevel=3,
        )
    return takers


def _stand_in(replacement: Replacement) -> list[nn.Module]:
    """Modules tied by a tensor as large as the packed weights, for working out a device map."""
    size = torch.empty(replacement.nbytes, dtype=torch.uint8, device="meta")
    packed = nn.Parameter(size, requires_grad=False)
    modules = [nn.Module() for _ in replacement.paths]
    for module in modules:
        module.packed = packed
    return modules


def _dtype_of(model: Any, name: str, tensor: Tensor) -> torch.dtype:
    kept = model._get_dtype_plan(model.config.dtype)
    dtype: torch.dtype = next((kept[x] for x in kept if re.search(x, name)), tensor.dtype)
    return dtype


def _guard(model: Any, dtype: torch.dtype) -> None:
    """A refusal must come before anything has been changed or written."""
    devices = {x.device for x in chain(model.parameters(), model.buffers())}
    model._modules = {"mircuda_guard": Fixed(devices, dtype), **model._modules}
    model.save_pretrained = model.push_to_hub = refuse_saving
    guard_loading(model)


def from_pretrained(
    name_or_path: str | os.PathLike[str],
    *,
    dtype: torch.dtype | str = "auto",
    device_map: DeviceMap = "cuda",
    max_memory: Mapping[int | str, int | str] | None = None,
    revision: str | None = None,
    attn_implementation: str | None = None,
    model_class: Any = AutoModelForCausalLM,
    max_tokens: int = MAX_TOKENS,
    join: bool = True,
    progress: bool = True,
) -> Any:
    """A transformers model whose quantized layers and MoE blocks run on mircuda.

    Args:
        name_or_path: A Hub id or a folder.
        dtype: "auto" is the checkpoint's own if that has 16 bits, and otherwise bfloat16.
        device_map: A device, a mapping from module paths to devices, or a strategy such as "auto".
        model_class: One of transformers' Auto classes.
        max_tokens: As in Linear.
        join: Run q, k and v, and gate and up, as one layer where the model allows it.
    """
    folder = _find_folder(name_or_path, revision)
    checkpoint = Checkpoint(folder)
    if dtype == "auto":
        dtype = torch.float16 if checkpoint.dtype == torch.float16 else torch.bfloat16
    chosen = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    if chosen not in (torch.bfloat16, torch.float16, torch.float32):
        raise ArgumentError(f"dtype: expected bfloat16, float16, float32 or auto, got {dtype!r}")
    assert isinstance(chosen, torch.dtype)

    model = _empty_model(folder, model_class, chosen, attn_implementation)
    contents = _Contents(checkpoint, model)
    replacements = plan(model, contents.layers, chosen, max_tokens, join)
    takers = _match_tensors(model, contents, [path for x in replacements for path in x.paths])
    tensors = dict(_named_tensors(model))
    for names in takers.values():
        _set_tensor(model, names, tensors[names[0]].to("meta"))
    for replacement in replacements:
        replacement.install(model, _stand_in(replacement))
    placement = Placement(model, device_map, max_memory)
    gpus = [placement.gpu(replacement.paths[0]) for replacement in replacements]
    devices = {name: placement[name] for name, _ in _named_tensors(model)}

    sizes = {source: tensors[names[0]].nbytes for source, names in takers.items()}
    total = sum(sizes.values()) + sum(replacement.nbytes for replacement in replacements)
    with tqdm(desc="Loading", total=total, unit="B", unit_scale=True, disable=not progress) as bar:
        for name, buffer in list(model.named_buffers()):
            if not buffer.is_meta:
                _set_tensor(model, [name], buffer.to(devices[name]))
        for replacement, gpu in zip(replacements, gpus, strict=True):
            replacement.install(model, replacement.build(gpu.device))
            bar.update(replacement.nbytes)
        for gpu in {gpu.device: gpu for gpu in gpus}.values():
            gpu.release_staging()
        for source, names in takers.items():
            value = checkpoint.tensor(source).to(_dtype_of(model, names[0], tensors[names[0]]))
            _set_tensor(model, names, value.to(devices[names[0]]))
            bar.update(sizes[source])
    model.hf_device_map = placement.map
    connect_devices(model)
    _guard(model, chosen)
    return model
