"""transformers' "sdpa" without cuDNN, which builds a plan for every new length.

PyTorch's switch for it is one for the whole process, so the kernel is chosen here instead.
"""

import inspect
import sys
from collections.abc import Callable
from functools import cache
from typing import Any

import torch
from torch import Tensor
from torch.backends import cuda
from torch.nn import functional
from torch.nn.attention import SDPBackend
from torch.overrides import TorchFunctionMode
from transformers import AttentionInterface, AttentionMaskInterface, PreTrainedModel
from transformers.integrations.sdpa_attention import sdpa_attention_forward
from transformers.masking_utils import sdpa_mask

NAME = "mircuda_sdpa"
_BIAS_ALIGNMENT = 16


def _bias(mask: Tensor, query: Tensor) -> Tensor:
    """As the memory-efficient kernel takes it: to be added, for every head, in aligned rows."""
    *rows, width = mask.shape
    bias = query.new_zeros(*rows, width + -width % _BIAS_ALIGNMENT)[..., :width]
    if mask.dtype == torch.bool:
        bias.masked_fill_(~mask, -torch.inf)
    else:
        bias.copy_(mask)
    return bias.expand(*query.shape[:3], width)


def attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_mask: Tensor | None = None,
    dropout_p: float = 0,
    is_causal: bool = False,
    *,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Tensor:
    """scaled_dot_product_attention, by cuDNN only where no other fused kernel will do."""
    given, output = (query, key, value, attn_mask, dropout_p, is_causal), None
    choice = torch._fused_sdp_choice(*given, scale=scale, enable_gqa=enable_gqa)
    if choice == SDPBackend.CUDNN_ATTENTION.value:
        params = cuda.SDPAParams(*given, enable_gqa)
        if cuda.can_use_flash_attention(params):
            output, *_ = torch._scaled_dot_product_flash_attention(
                query, key, value, dropout_p, is_causal, scale=scale
            )
        elif cuda.can_use_efficient_attention(params):
            bias = None if attn_mask is None else _bias(attn_mask, query)
            output, *_ = torch._scaled_dot_product_efficient_attention(
                query, key, value, bias, False, dropout_p, is_causal, scale=scale
            )
    if output is None:
        output = functional.scaled_dot_product_attention(*given, scale=scale, enable_gqa=enable_gqa)
    return output


class _Redirect(TorchFunctionMode):
    def __torch_function__(
        self, function: Callable[..., Any], _: object, arguments: Any = (), keywords: Any = None
    ) -> Any:
        if function is functional.scaled_dot_product_attention:
            function = attend
        return function(*arguments, **keywords or {})


def product_in_f32(left: Tensor, right: Tensor) -> Tensor:
    """Of two matrices or batches of them, without rounding the result to their type."""
    if left.dtype == torch.float32 or not left.is_cuda:
        return left.float() @ right.float()
    return (torch.mm if left.ndim == 2 else torch.bmm)(left, right, out_dtype=torch.float32)


def _attend_to_one(query: Tensor, key: Tensor, value: Tensor, mask: Tensor, scale: float) -> Tensor:
    """For a masked token, "sdpa" would copy the cache for each head and read it with few blocks."""
    batch, heads, _, size = query.shape
    rows = query.reshape(batch * key.shape[1], -1, size)
    scores = product_in_f32(rows, key.flatten(0, 1).mT).view(batch, heads, 1, -1)
    weights = torch.where(mask, scores * scale, -torch.inf).softmax(-1).to(value.dtype)
    return (weights.view(*rows.shape[:2], -1) @ value.flatten(0, 1)).view(batch, 1, heads, -1)


def _is_plain(query: Tensor) -> bool:
    """Whether it is an eager call for inference. Any other is left to PyTorch."""
    return (
        not torch.compiler.is_compiling()
        and type(query) is Tensor
        and not query.requires_grad
        and not torch._C._is_any_autocast_enabled()
        and not torch._C._are_functorch_transforms_active()
        and not torch._C._is_tracing()
    )


def _forward(
    module: Any, query: Tensor, key: Tensor, value: Tensor, attention_mask: Any, **options: Any
) -> Any:
    given = (query, key, value, attention_mask)
    if not _is_plain(query):
        return sdpa_attention_forward(module, *given, **options)
    if (
        query.shape[2] == 1
        and getattr(attention_mask, "dtype", None) == torch.bool
        and getattr(module, "is_causal", False)  # so the token sees at least itself
        and not options.get("dropout")
        and options.get("position_bias") is None
    ):
        return _attend_to_one(*given, options.get("scaling") or query.shape[3] ** -0.5), None
    with _Redirect():
        return sdpa_attention_forward(module, *given, **options)


@cache
def _asks_for_sdpa(module_name: str) -> bool:
    """Some models act on the name of the implementation, and would take ours for another kind."""
    try:
        return '"sdpa"' in inspect.getsource(sys.modules[module_name])
    except OSError:
        return True


def avoid_cudnn(model: Any) -> None:
    AttentionInterface.register(NAME, _forward)
    AttentionMaskInterface.register(NAME, sdpa_mask)
    parts = [x for x in model.modules() if isinstance(x, PreTrainedModel)]
    if not any(_asks_for_sdpa(type(x).__module__) for x in parts):
        for part in parts:
            if part.config._attn_implementation == "sdpa" and part._can_set_attn_implementation():
                part.config._attn_implementation_internal = NAME
