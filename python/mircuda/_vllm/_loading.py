"""Gives vLLM's layers their methods, and then their weights."""

import hashlib
from collections.abc import Callable, Iterator
from functools import cache, partialmethod
from typing import Any

from torch import Tensor, nn
from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe import MoERunner, RoutedExperts
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.model_loader import DefaultModelLoader
from vllm.model_executor.model_loader.reload.types import WeightReloadValidator

from .. import _gpu
from .._checkpoint import Checkpoint
from .._generate._refusal import Refusal
from .._library import UnsupportedError
from .._matrix import Matrix
from .._module import PackedModule
from .._transformers import _mlx
from .._transformers._download import HUB_KEYWORDS, open_checkpoint
from .._transformers._families import FAMILIES
from . import NAME
from ._experts import MircudaMoEMethod, obstacle
from ._fusion import Fusion
from ._linear import MircudaLinearMethod
from ._log import leave_to_vllm, logger
from ._method import PackingMethod
from ._options import check_options
from ._stand_ins import Recorder, read_weights


def method_for(quant_config: Any, layer: Any, prefix: str) -> Any:
    """None stands for vLLM's unquantized method."""
    check_options(get_current_vllm_config())
    _take_over_loading()
    if isinstance(layer, GateLinear):  # it picks its kernels when it is made
        return UnquantizedLinearMethod()
    if isinstance(layer, LinearBase):
        return MircudaLinearMethod()
    if isinstance(layer, RoutedExperts):
        if not (reason := obstacle(layer)):
            return MircudaMoEMethod(layer.moe_config)
        leave_to_vllm(prefix, f"{reason}, so they run in 16 bits")
    if isinstance(layer, Attention) and layer.kv_cache_dtype not in ("auto", "fp8_e5m2"):
        return BaseKVCacheMethod(quant_config)  # which takes the checkpoint's scales
    return None


@cache
def _take_over_loading() -> None:
    """vLLM has chosen its loader by now, and lets no quantization method choose another."""
    DefaultModelLoader.load_weights = partialmethod(_load, DefaultModelLoader.load_weights)


class _NoReloading(nn.Module, WeightReloadValidator):
    def validate_weight_reload(self) -> None:
        raise UnsupportedError(f"reload_weights does not work with --quantization {NAME}")


def _open(model_config: Any, load_config: Any) -> Checkpoint:
    hub = HUB_KEYWORDS | {"revision": model_config.revision, "cache_dir": load_config.download_dir}
    _, checkpoint = open_checkpoint(model_config.model, hub)
    architecture = model_config.architecture
    if _mlx.wrote(checkpoint) and architecture.removesuffix("ForCausalLM") not in FAMILIES:
        raise UnsupportedError(
            f"{architecture}: mlx-lm may have changed its other tensors, which vLLM would misread"
        )
    return checkpoint


def _weights(
    loader: Any, model: Any, model_config: Any, recorder: Recorder
) -> Iterator[tuple[str, Tensor]]:
    if model_config.quantization != NAME:  # a draft model that was made with its target's methods
        yield from loader.get_all_weights(model_config, model)
        return
    if getattr(model, "secondary_weights", None):
        raise UnsupportedError(f"{model_config.model}: its weights are in several checkpoints")
    experts = next((x for x in model.modules() if isinstance(x, RoutedExperts)), None)
    projections = [getattr(experts, f"ckpt_{x}_proj_name", None) for x in ("gate", "up", "down")]
    for name, x in read_weights(_open(model_config, loader.load_config), projections):
        yield name, recorder.stand_in(name, x) if isinstance(x, Matrix) else x
    if not recorder.saw_matrices:
        raise UnsupportedError(f"{model_config.model}: it has no quantized layer for mircuda")


def _note_dequantized(name: str) -> None:
    if ".experts." not in name:  # method_for() has said why
        leave_to_vllm(name, "vLLM needs its values, so it is held in 16 bits")


def _load(loader: Any, stock_load: Callable[..., None], model: Any, model_config: Any) -> None:
    methods = {x: getattr(x, "quant_method", None) for x in model.modules()}
    layers = {path: x for path, x in model.named_modules() if isinstance(methods[x], PackingMethod)}
    if not layers:
        if model_config.quantization == NAME:
            raise UnsupportedError(f"{type(model).__name__} has no layer that mircuda can run")
        return stock_load(loader, model, model_config)
    first: Any = methods[next(iter(layers.values()))]
    placeholders = {
        f"{path}.{name}": getattr(layer, name)
        for path, layer in layers.items()
        for name in layer.quant_method.weights
    }
    with Recorder(placeholders, first.dtype, first.device, _note_dequantized) as recorder:
        model.load_weights(_weights(loader, model, model_config, recorder))
    settled = {x: x.quant_method.settle(x, path, recorder) for path, x in layers.items()}
    packers = {layer: pack for layer, pack in settled.items() if pack}
    for runner in model.modules():
        if isinstance(runner, MoERunner) and runner.routed_experts in packers:
            runner.routed_experts.quant_method.router_masks_padding = runner.router.masks_padding
    try:
        fusion = Fusion(model, model_config.architecture, first.config, packers)
    except Refusal as reason:
        leave_to_vllm("norms, activations, residuals, routing and attention", str(reason))
    else:
        fusion.apply()
    for layer, pack in packers.items():
        if not hasattr(layer, "mircuda"):
            pack()
    _gpu.open_gpu(first.device).release_staging()
    logger.info("mircuda runs %d layers of %s", len(packers), model_config.model)
    model.mircuda_guard = _NoReloading()
    _key_compiled_code(model, first.config)


def _key_compiled_code(model: Any, config: Any) -> None:
    """Compiled graphs hold the modules' descriptions, of which vLLM's own key knows nothing."""
    modules = dict(model.named_modules())
    described = [
        (path, x.description) for path, x in modules.items() if isinstance(x, PackedModule)
    ]
    digest = hashlib.sha256(repr(described).encode()).hexdigest()
    # Parts of a model may be compiled under copies of the config.
    for each in (config, *(x.vllm_config for x in modules.values() if hasattr(x, "vllm_config"))):
        each.additional_config[f"{NAME} {digest}"] = True
