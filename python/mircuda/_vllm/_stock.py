"""vLLM's own quantized method, for experts that mircuda cannot run."""

from copy import deepcopy
from typing import Any

from vllm.config import VllmConfig

from ._log import leave_to_vllm


def _stock_config(config: Any, ours: Any) -> Any:
    """What vLLM would have made of the checkpoint without the flag."""
    model_config = deepcopy(config.model_config)
    model_config.quantization = None
    model_config._verify_quantization()
    stock = VllmConfig._get_quantization_config(model_config, config.load_config)
    if stock is None:
        raise ValueError("vLLM has none for this checkpoint")
    stock.packed_modules_mapping = ours.packed_modules_mapping
    for mapper in ours.mappers:
        stock.apply_vllm_mapper(mapper)
    return stock


def leave_experts(config: Any, layer: Any, prefix: str, reason: str) -> Any:
    """Their method, or None for the unquantized one. Logs which it is."""
    try:
        if not hasattr(layer.quant_config, "stock"):
            layer.quant_config.stock = _stock_config(config, layer.quant_config)
        method = layer.quant_config.stock.get_quant_method(layer, prefix)
    except Exception as error:  # vLLM refuses a format in many ways
        leave_to_vllm(prefix, f"{reason}; they run in 16 bits, without a quantized method: {error}")
        return None
    leave_to_vllm(prefix, reason)
    layer.quant_config, layer.reads_checkpoint = layer.quant_config.stock, True
    return method
