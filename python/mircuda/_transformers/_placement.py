"""A transformers `device_map`: where each module goes, and how tensors get from one to the next."""

from collections.abc import Mapping
from itertools import chain
from typing import Any, TypeAlias

import torch
from accelerate import infer_auto_device_map
from accelerate.hooks import AlignDevicesHook, add_hook_to_module
from accelerate.utils import get_balanced_memory
from torch import Tensor, nn

from .. import _gpu
from .._library import ArgumentError, UnsupportedError
from .._module import Fixed

DeviceMap: TypeAlias = "_gpu.Device | Mapping[str, _gpu.Device]"

_STRATEGIES = ("auto", "balanced", "balanced_low_0", "sequential")


def _infer(model: Any, strategy: str, max_memory: Any) -> Mapping[str, _gpu.Device]:
    _gpu.open_gpu("cuda")  # says why, if there is no GPU
    whole = list(model._no_split_modules or ())
    if strategy != "sequential":
        max_memory = get_balanced_memory(
            model, max_memory, whole, low_zero=strategy == "balanced_low_0"
        )
    inferred: Mapping[str, _gpu.Device] = infer_auto_device_map(model, max_memory, whole)
    if {"cpu", "disk"} & set(inferred.values()):
        raise UnsupportedError("device_map: the model does not fit the GPUs, and is not offloaded")
    return inferred


class Placement:
    def __init__(self, model: nn.Module, device_map: DeviceMap, max_memory: Any) -> None:
        if isinstance(device_map, str) and device_map in _STRATEGIES:
            device_map = _infer(model, device_map, max_memory)
        self.map = dict(device_map) if isinstance(device_map, Mapping) else {"": device_map}
        if "disk" in self.map.values():
            raise UnsupportedError('device_map: "disk" is not supported')

    def __getitem__(self, name: str) -> _gpu.Device:
        """The device of a module or tensor, by the closest entry above it."""
        path = name
        while path and path not in self.map:
            path = path.rpartition(".")[0]
        if path not in self.map:
            raise ArgumentError(f"device_map: expected an entry that covers {name}")
        device = self.map[path]
        is_gpu = isinstance(device, int) or torch.device(device).type == "cuda"
        return _gpu.open_gpu(device).device if is_gpu else device

    def gpu(self, path: str) -> _gpu.Gpu:
        try:
            return _gpu.open_gpu(self[path])
        except ArgumentError as error:
            raise ArgumentError(f"{path} is quantized: {error}") from None

    def move_tensors(self, model: nn.Module) -> None:
        """Tied tensors stay one, on the device of the first."""
        moved: dict[int, tuple[Tensor, Tensor]] = {}
        for path, module in model.named_modules():
            if isinstance(module, Fixed):
                continue
            for held in (module._parameters, module._buffers):
                for name, old in held.items():
                    if old is None:
                        continue
                    if id(old) not in moved:
                        new = old.detach().to(self[f"{path}.{name}".lstrip(".")])
                        is_parameter = held is module._parameters
                        moved[id(old)] = old, nn.Parameter(new, False) if is_parameter else new
                    held[name] = moved[id(old)][1]


def _devices(module: nn.Module) -> list[torch.device]:
    return list(dict.fromkeys(x.device for x in chain(module.parameters(), module.buffers())))


def _align_inputs(module: nn.Module, skip_keys: Any) -> None:
    devices = _devices(module)
    if len(devices) == 1 and not isinstance(module, nn.ModuleList | nn.ModuleDict):
        add_hook_to_module(module, AlignDevicesHook(devices[0], skip_keys=skip_keys))
    else:
        for child in module.children():
            _align_inputs(child, skip_keys)


def connect_devices(model: Any) -> None:
    """Stands in for accelerate's dispatch_model, which needs a state_dict."""
    if len(_devices(model)) > 1:
        skip_keys = model._skip_keys_device_placement
        _align_inputs(model, skip_keys)
        add_hook_to_module(model, AlignDevicesHook(io_same_device=True, skip_keys=skip_keys))
