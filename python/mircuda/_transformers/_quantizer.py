"""The quantizer that transformers' loader calls: first every check, and last the packing."""

import warnings
from collections.abc import Iterator, Mapping, Sequence
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from tqdm.auto import tqdm
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from .._checkpoint import Checkpoint
from .._library import (
    ROUNDINGS,
    SCHEMES,
    Activations,
    Fp8Input,
    Quantize,
    UnsupportedError,
    choose_activations,
    decode,
    encode,
    positive,
)
from .._ops import MAX_TOKENS
from . import _checks, _habits
from ._adapters import Absent
from ._contents import Contents, Fusing
from ._names import is_under
from ._placement import DeviceMap, Placement, connect_devices
from ._replace import Options, Replacement, plan
from ._source import Slice

NAME = "mircuda"


@register_quantization_config(NAME)
class MircudaConfig(QuantizationConfigMixin):
    """As `quantization_config`, it makes transformers run a quantized checkpoint on mircuda.

    Args:
        max_tokens: As in Linear.
        join: Run q, k and v, and gate and up, as one layer where the model allows it.
        fuse_moe: Run an MoE block of a known family as one layer, router included.
        activations: "16", "fp8" or "int8" in large batches, whatever the checkpoint asks for.
        quantize: Rounds the unquantized linear layers and experts to this as they load.
        progress: Show progress bars.
    """

    def __init__(
        self,
        *,
        max_tokens: int = MAX_TOKENS,
        join: bool = True,
        fuse_moe: bool = True,
        activations: Activations | None = None,
        fp8_input: Fp8Input | None = None,
        quantize: Quantize | None = None,
        progress: bool = True,
        quant_method: str = NAME,
    ) -> None:
        encode("quant_method", quant_method, {NAME: 0})
        self.activations = decode(choose_activations(activations, fp8_input), ROUNDINGS)
        encode("quantize", quantize, SCHEMES)
        self.quant_method, self.max_tokens = quant_method, positive("max_tokens", max_tokens)
        self.join, self.fuse_moe, self.progress = join, fuse_moe, progress
        self.fp8_input, self.quantize = fp8_input, quantize


@dataclass
class Job:
    """What the quantizer needs, and transformers does not tell it."""

    checkpoint: Checkpoint
    device_map: DeviceMap
    max_memory: Mapping[int | str, int | str] | None
    fusing: Fusing
    state_dict: dict[str, Slice] = field(default_factory=dict)  # to be filled for the loader


JOB: ContextVar[Job] = ContextVar("job")


def _stand_in(replacement: Replacement) -> list[nn.Module]:
    """Modules tied by a tensor as large as the packed weights, for working out a device map."""
    size = torch.empty(replacement.nbytes, dtype=torch.uint8, device="meta")
    packed = nn.Parameter(size, requires_grad=False)
    modules = [nn.Module() for _ in replacement.paths]
    for module in modules:
        module.packed = packed
    return modules


def _count(modules: Sequence[nn.Module]) -> int:
    return sum(x.numel() for x in nn.ModuleList(modules).parameters())


def _hide_tensors(module: nn.Module) -> None:
    """The loader then neither misses nor makes them, and the model's own code still finds them."""
    for part in module.modules():
        kept = part._non_persistent_buffers_set
        for held in (part._parameters, part._buffers):
            vars(part).update({name: held.pop(name) for name in list(held) if name not in kept})


class _Loading:
    """From a model on the meta device, before transformers loads its share, to the finished one."""

    def __init__(self, model: Any, conversions: Sequence[Any], config: MircudaConfig) -> None:
        job = JOB.get()
        self.model, self.config, self.dtype = model, config, model.config.dtype
        contents = Contents(job.checkpoint, model, conversions, job.fusing, config.quantize)
        options = Options(self.dtype, config.max_tokens, config.join, config.activations)
        packed = plan(model, contents.layers, options)
        self.replacements = [*packed, *self._absences(contents.absent)]
        replaced = {path: model.get_submodule(path) for x in self.replacements for path in x.paths}
        _checks.check(contents, replaced)
        self._tie(contents, replaced)
        originals = [replaced[path] for x in packed for path in x.paths]
        tables = [x for x in originals if isinstance(x, nn.Embedding)]
        self.counts = _habits.Counts(_count(originals), _count(tables))

        for replacement in self.replacements:
            replacement.install(model, _stand_in(replacement))
        self.placement = Placement(model, job.device_map, job.max_memory)
        self.gpus = [self.placement.gpu(x.paths[0]) for x in packed]
        for name, _ in (*model.named_parameters(), *model.named_buffers()):
            self.placement[name]  # raises unless the map covers it
        for path, module in replaced.items():
            _hide_tensors(module)
            model.set_submodule(path, module)
        gpu = self.gpus[0].device
        job.state_dict |= {x.spelling: Slice(source, gpu) for x, source in contents.loads}

    @staticmethod
    def _absences(paths: Sequence[str]) -> Iterator[Replacement]:
        if paths:
            warnings.warn(
                f"the checkpoint lacks {', '.join(paths)}: it serves only text", stacklevel=2
            )
        for path in paths:
            yield Replacement([path], 0, lambda _, path=path: [Absent(path)])  # type: ignore[misc]

    def _tie(self, contents: Contents, replaced: Mapping[str, nn.Module]) -> None:
        """For the sizes. Only ties between plain tensors are then left to transformers."""
        ties = self.model.all_tied_weights_keys
        for target, source in list(ties.items()):
            (path, _, name), other = target.rpartition("."), source.rpartition(".")[0]
            if contents.layers.get(path) is contents.layers.get(other):
                shared = self.model.get_parameter_or_buffer(source)
                setattr(self.model.get_submodule(path), name, shared)
            if is_under(target, replaced) or is_under(source, replaced):
                del ties[target]

    def finish(self) -> None:
        model, total = self.model, sum(x.nbytes for x in self.replacements)
        devices = [gpu.device for gpu in self.gpus]
        devices += [torch.device("cpu")] * (len(self.replacements) - len(devices))
        quiet = not self.config.progress
        with tqdm(desc="Packing", total=total, unit="B", unit_scale=True, disable=quiet) as bar:
            for replacement, device in zip(self.replacements, devices, strict=True):
                replacement.install(model, replacement.build(device))
                bar.update(replacement.nbytes)
        for gpu in {gpu.device: gpu for gpu in self.gpus}.values():
            gpu.release_staging()
        self.placement.move_tensors(model)
        model.hf_device_map = self.placement.map
        connect_devices(model)
        _habits.settle(model, self.dtype, self.counts)


@register_quantizer(NAME)
class MircudaQuantizer(HfQuantizer):
    is_trainable, is_compileable = False, True

    def validate_environment(self, *_arguments: object, **_keywords: object) -> None:
        if JOB.get(None) is None:
            raise UnsupportedError("quantization_config: pass MircudaConfig() to from_pretrained")

    def _process_model_before_weight_loading(self, model: Any, **_: object) -> None:
        self._model = model
        if model.config.model_type == "deepseek_v4":
            # In f32, its norms give f32 to layers of 16 bits, which fails even in transformers.
            kept = model._keep_in_fp32_modules_strict
            model._keep_in_fp32_modules_strict = {x for x in kept if not x.endswith("norm")}

    def update_weight_conversions(self, conversions: list[Any]) -> list[Any]:
        """The first hook that has both the model and the conversions of its weights."""
        if (model := self.__dict__.pop("_model", None)) is not None:
            self._loading = _Loading(model, conversions, self.quantization_config)
        return conversions

    def _process_model_after_weight_loading(self, model: Any, **_: object) -> Any:
        self.__dict__.pop("_loading").finish()
        return model

    def is_serializable(self) -> bool:
        return False
