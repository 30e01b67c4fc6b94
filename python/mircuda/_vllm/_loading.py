"""Gives vLLM's layers their methods, and then their weights."""

import hashlib
from collections.abc import Callable
from functools import cache, partial, partialmethod
from typing import Any

from vllm.config import get_current_vllm_config
from vllm.model_executor.layers.attention import Attention
from vllm.model_executor.layers.fused_moe import MoERunner, RoutedExperts
from vllm.model_executor.layers.fused_moe.router.gate_linear import GateLinear
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod
from vllm.model_executor.layers.quantization.kv_cache import BaseKVCacheMethod
from vllm.model_executor.model_loader import DefaultModelLoader
from vllm.model_executor.model_loader.reload import inplace

from .. import _gpu
from .._generate._refusal import Refusal
from .._library import UnsupportedError
from .._module import PackedModule
from . import NAME
from ._experts import MircudaMoEMethod, WholeMoE, gate_of, obstacle
from ._feeding import open_weights, packing_layers, quantize_language_model, record
from ._fusion import Fusion
from ._linear import MircudaLinearMethod
from ._log import leave_to_vllm, logger
from ._options import check_options, option
from ._reloading import hollow_out, reload_from_files, reload_from_tensors
from ._stock import leave_experts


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
        return leave_experts(get_current_vllm_config(), layer, prefix, reason)
    if isinstance(layer, Attention) and layer.kv_cache_dtype not in ("auto", "fp8_e5m2"):
        return BaseKVCacheMethod(quant_config)  # which takes the checkpoint's scales
    return None


@cache
def _take_over_loading() -> None:
    """vLLM has chosen its loader by now, and lets no quantization method choose another."""
    loader = DefaultModelLoader
    loader.load_weights = partialmethod(_load, loader.load_weights)
    loader.reload_model = partialmethod(reload_from_files, loader.reload_model)
    from_tensors = inplace.reload_weights_from_iterator
    inplace.reload_weights_from_iterator = partial(reload_from_tensors, from_tensors)


def _load(loader: Any, stock_load: Callable[..., None], model: Any, model_config: Any) -> None:
    is_ours = model_config.quantization == NAME  # a draft model may just have its target's methods
    if not (layers := packing_layers(model)):
        if is_ours:
            raise UnsupportedError(f"{type(model).__name__} has no layer that mircuda can run")
        return stock_load(loader, model, model_config)
    first = next(iter(layers.values())).quant_method
    if is_ours:
        quantize_language_model(model, layers, option(first.config, "quantize"))
        recorder = record(model, layers, open_weights(model, model_config, loader))
    else:
        recorder = record(model, layers, loader.get_all_weights(model_config, model))
    settled = {x: x.quant_method.settle(x, path, recorder) for path, x in layers.items()}
    packers = {layer: pack for layer, pack in settled.items() if pack}
    if is_ours and not packers:
        raise UnsupportedError(
            f"{model_config.model}: it has no quantized layer for mircuda; to quantize it on "
            """load, add --additional-config '{"mircuda": {"quantize": "int8"}}'"""
        )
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
    _free_routers(model)
    _gpu.open_gpu(first.device).release_staging()
    logger.info("mircuda runs %d layers of %s", len(packers), model_config.model)
    _key_compiled_code(model, first.config)


def _free_routers(model: Any) -> None:
    for block in model.modules():
        experts: Any = getattr(getattr(block, "experts", None), "routed_experts", None)
        if isinstance(getattr(experts, "mircuda", None), WholeMoE):
            experts.quant_method.gate = gate_of(block)
            hollow_out(gate_of(block))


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
