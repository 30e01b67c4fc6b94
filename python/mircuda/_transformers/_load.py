"""Loads a quantized checkpoint into a transformers model: first every check, then the weights."""

import os
import re
import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextlib import suppress
from itertools import chain
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from accelerate import init_empty_weights
from huggingface_hub import snapshot_download
from torch import Tensor, nn
from tqdm.auto import tqdm
from transformers import AutoConfig, AutoModelForCausalLM, GenerationConfig

from .._checkpoint import Checkpoint
from .._generate._entry import speed_up_generate
from .._library import ArgumentError, FileError
from .._module import Fixed, guard_loading, refuse_saving
from .._ops import MAX_TOKENS
from ._contents import Contents
from ._placement import DeviceMap, Placement, connect_devices
from ._replace import Replacement, plan
from ._sdpa import avoid_cudnn


def _check_settings(folder: Path, name: str) -> None:
    """Lets the library read them beside a file without tensors."""
    with TemporaryDirectory() as scratch, suppress(FileError, ArgumentError):
        (probe := Path(scratch, name)).mkdir(parents=True)
        for file in folder.glob("*.json"):
            (probe / file.name).symlink_to(file.absolute())
        (probe / "model.safetensors").write_bytes((2).to_bytes(8, "little") + b"{}")
        Checkpoint(probe)


def _open(name: str | os.PathLike[str], revision: str | None) -> tuple[Path, Checkpoint]:
    is_hub_id = isinstance(name, str) and re.fullmatch(r"\w[\w.-]*(/\w[\w.-]*)?", name)
    if not is_hub_id or os.path.exists(name):
        return Path(name), Checkpoint(name)

    def download(*patterns: str, ignored: Sequence[str] = ("*/*", "consolidated*")) -> Path:
        folder = snapshot_download(
            str(name), revision=revision, allow_patterns=[*patterns], ignore_patterns=[*ignored]
        )
        return Path(folder)

    # The settings alone show an unsupported format, before gigabytes are fetched.
    _check_settings(download("*.json"), str(name))
    # The files left out are mostly further copies of the model, but the library may want one.
    folder = download("*.json", "*.safetensors")
    with suppress(FileError):
        return folder, Checkpoint(folder)
    folder = download("*.json", "*.safetensors", ignored=())
    return folder, Checkpoint(folder)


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


def _named_tensors(model: nn.Module) -> Iterator[tuple[str, Tensor]]:
    yield from model.named_parameters(remove_duplicate=False)
    yield from model.named_buffers(remove_duplicate=False)


def _set_tensor(model: nn.Module, names: Sequence[str], value: Tensor) -> None:
    parameter = nn.Parameter(value, requires_grad=False)
    for name in names:
        path, _, leaf = name.rpartition(".")
        module = model.get_submodule(path)
        setattr(module, leaf, parameter if leaf in module._parameters else value)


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
    model._modules = {"mircuda_guard": Fixed(devices, dtype).eval(), **model._modules}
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
    folder, checkpoint = _open(name_or_path, revision)
    if dtype == "auto":
        dtype = torch.float16 if checkpoint.dtype == torch.float16 else torch.bfloat16
    chosen = getattr(torch, dtype, dtype) if isinstance(dtype, str) else dtype
    if chosen not in (torch.bfloat16, torch.float16, torch.float32):
        raise ArgumentError(f"dtype: expected bfloat16, float16, float32 or auto, got {dtype!r}")
    assert isinstance(chosen, torch.dtype)

    if (folder / "adapter_config.json").exists():
        warnings.warn(f"{folder}: its adapter is not applied", stacklevel=2)
    model = _empty_model(folder, model_class, chosen, attn_implementation)
    contents = Contents(checkpoint, model)
    replacements = plan(model, contents.layers, chosen, max_tokens, join)
    takers = contents.match({path for x in replacements for path in x.paths})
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
    if attn_implementation is None:
        avoid_cudnn(model)
    speed_up_generate(model)
    return model
