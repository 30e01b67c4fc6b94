"""What a fused block needs beside its layers, in forms that vLLM's compiler can trace."""

from collections.abc import Callable
from functools import partial

import torch
from torch import Tensor
from vllm.distributed import tensor_model_parallel_all_reduce
from vllm.utils.torch_utils import direct_register_custom_op

from .. import _ops
from .._generate._decoder import Stage
from .._generate._glue import Glue, Norm
from .._linear import Linear

# Attention for more tokens than this keeps the memory busy, and a prefetch only delays it.
_PREFETCH_TOKENS = 8


def _normalize(
    x: Tensor, residual: Tensor | None, weight: Tensor, epsilon: float, adds_one: bool
) -> Tensor:
    return Norm(Glue(x.device, x.dtype), weight, epsilon, adds_one)(x, residual)


def _project(x: Tensor, residual: Tensor | None, name: str, packed: Tensor, then: Tensor) -> Tensor:
    """An op of its own, as compiled code serves all counts of tokens and cannot choose by them."""
    prefetch = then if len(x) <= _PREFETCH_TOKENS else None
    output: Tensor = _ops.find(name).run(x, packed, residual, None, prefetch)
    return output


direct_register_custom_op("mircuda_norm", _normalize, fake_impl=lambda x, *_: x.new_empty(x.shape))
direct_register_custom_op(
    "mircuda_project", _project, fake_impl=lambda x, _, name, *__: _ops._predict(name, x)
)


class TracedNorm(Norm):
    def __call__(
        self, x: Tensor, residual: Tensor | None = None, out: Tensor | None = None
    ) -> Tensor:
        result = torch.ops.vllm.mircuda_norm(x, residual, self.weight, self.epsilon, self.adds_one)
        return _ops.copy_out(out, result)


def _prefetching(layer: Linear, then: Linear, x: Tensor, residual: Tensor | None = None) -> Tensor:
    output: Tensor = torch.ops.vllm.mircuda_project(
        x, residual, layer.description, layer.packed, then.packed
    )
    return output


def prefetching(stage: Stage, layer: Linear, then: Linear) -> Stage:
    """For the stage of `layer`, which has no norm before it."""
    return stage._replace(layer=partial(_prefetching, layer, then))


def _summed(layer: Callable[..., Tensor], *tensors: Tensor) -> Tensor:
    output: Tensor = tensor_model_parallel_all_reduce(layer(*tensors))
    return output


def summed_over_ranks(stage: Stage) -> Stage:
    """All ranks pass the residual, and only the first one's shard adds it."""
    return stage._replace(layer=partial(_summed, stage.layer))
