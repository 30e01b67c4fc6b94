"""Runs the decoder layers of a known family as the blocks of calls that generate() runs."""

from collections.abc import Callable, Mapping
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from vllm import envs
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.fused_moe import MoERunner
from vllm.model_executor.layers.fused_moe.router.base_router import get_moe_padding_mask
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.layernorm import RMSNorm
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.model_executor.models.utils import PPMissingLayer
from vllm.utils.torch_utils import direct_register_custom_op

from .._generate._decoder import Block, Stage, angle_table, check_rope, run_blocks
from .._generate._glue import Glue, Norm
from .._generate._refusal import require
from .._matrix import Matrix
from .._transformers._families import FAMILIES
from ._attention import Heads
from ._options import is_on

Packers = Mapping[nn.Module, Callable[..., Any]]


class _Unpacked(NamedTuple):
    """A stage's layer, which is packed once its fusions are known."""

    fused: Callable[..., Any]


def _clear_padding(hidden: Tensor) -> Tensor:
    padding = get_moe_padding_mask(len(hidden))
    return hidden.clone() if padding is None else hidden.masked_fill(padding[:, None], 0)


direct_register_custom_op("mircuda_clear_padding", _clear_padding, fake_impl=torch.empty_like)


class _Fused(NamedTuple):
    block: Block
    heads: Heads
    clears_padding: bool
    is_last: bool

    def run(self, hidden: Tensor, positions: Tensor) -> Tensor:
        if self.clears_padding:  # the rows then stay alike, and all choose the same experts
            hidden = torch.ops.vllm.mircuda_clear_padding(hidden)
        return run_blocks([self.block], hidden, lambda _, qkv: self.heads(qkv, positions))


def _forward_in_transformers(layer: Any, hidden_states: Tensor, **keywords: Any) -> Tensor:
    output: Tensor = layer.mircuda_fused.run(hidden_states[0], keywords["position_ids"][0])
    return output[None]


def _forward_in_vllm(
    layer: Any, positions: Tensor, hidden_states: Tensor, residual: Tensor | None, **_: None
) -> tuple[Tensor, Tensor | None]:
    """vLLM's layers leave the residual for the next norm to add, and its models expect one."""
    hidden = hidden_states if residual is None else hidden_states + residual
    hidden = layer.mircuda_fused.run(hidden, positions)
    return hidden, torch.zeros_like(hidden) if layer.mircuda_fused.is_last else None


def _check_config(config: Any) -> None:
    parallel = config.parallel_config
    require(is_on(config, "fusion"), "additional_config turns fusion off")
    require(not envs.VLLM_BATCH_INVARIANT, "VLLM_BATCH_INVARIANT is set")
    require(not config.lora_config, "LoRA needs the layers apart")
    require(parallel.tensor_parallel_size == 1, "tensor parallelism sums between them")
    require(parallel.data_parallel_size == 1, "the model is data parallel")
    require(not config.model_config.uses_mrope, "its positions have several axes")
    returns_ids = config.aux_output_config.enable_return_routed_experts
    require(not returns_ids, "the experts' ids are to be returned")


class Fusion:
    """Making it only reads the model, and raises a Refusal for one that it cannot fuse."""

    def __init__(self, model: Any, architecture: str, config: Any, packers: Packers) -> None:
        prefix = architecture.removesuffix("ForCausalLM")
        family = FAMILIES.get(prefix)
        is_known = family and not (family.norms_outputs or family.norms_add_one or family.sinks)
        require(is_known, f"{architecture} is of no family that mircuda fuses")
        _check_config(config)
        self._config, self._packers, self._body = config, packers, model.model
        self._layers = [x for x in self._body.layers if not isinstance(x, PPMissingLayer)]
        for kind in map(type, self._layers):
            is_stock = kind.__module__.startswith(("transformers.models.", "vllm.model_executor."))
            require(is_stock and kind.__name__ == f"{prefix}DecoderLayer", f"it has a {kind}")
        self._in_transformers = type(self._body).__module__.startswith("transformers.")
        self._glue = Glue(config.device_config.device, config.model_config.dtype)
        self._angles, self._pairs = self._rotation()
        self._blocks = [*map(self._block, self._layers)]
        self._head_norms = [self._norms_of_heads(x.self_attn) for x in self._layers]

    def _rotation(self) -> tuple[Tensor, bool]:
        """The table of angles, and whether they turn neighbouring columns."""
        config, attention = self._config, self._layers[0].self_attn
        if self._in_transformers:
            check_rope(self._body.rotary_emb)
            positions = torch.arange(
                config.model_config.max_model_len, device=config.device_config.device
            )
            table = angle_table(self._body.rotary_emb, positions, attention.attn.head_size)
            return table.to(self._glue.dtype), False
        rotary = attention.rotary_emb
        require(all(x.self_attn.rotary_emb is rotary for x in self._layers), "its ropes differ")
        is_table = type(rotary).forward_native is RotaryEmbedding.forward_native
        require(is_table, f"its rope is a {type(rotary).__name__}")
        require(not getattr(attention, "do_llama_4_scaling", False), "it scales its queries")
        return rotary.cos_sin_cache.to(self._glue.dtype), not rotary.is_neox_style

    def _norm(self, module: Any) -> Norm:
        is_plain = isinstance(module, RMSNorm) and module.variance_size_override is None
        require(is_plain, f"it has a {type(module).__name__}")
        return Norm(self._glue, module.weight, module.variance_epsilon, False)

    def _norms_of_heads(self, attention: Any) -> list[Norm]:
        if not getattr(attention, "qk_norm", hasattr(attention, "q_norm")):
            return []
        norms = [self._norm(attention.q_norm), self._norm(attention.k_norm)]
        require(norms[0].epsilon == norms[1].epsilon, "q and k differ in their norms")
        return norms

    def _layer(self, parent: Any, name: str, **options: Any) -> Any:
        layer = getattr(parent, name, None)
        require(layer in self._packers, f"its {name} does not run on mircuda")
        return _Unpacked(partial(self._packers[layer], **options))

    def _block(self, layer: Any) -> Block:
        require(getattr(layer, "ada_rms_norm_t_cond", None) is None, "its norms are conditioned")
        mlp = layer.block_sparse_moe if hasattr(layer, "block_sparse_moe") else layer.mlp
        norm = self._norm(layer.post_attention_layernorm)
        return Block(
            Stage(self._layer(layer.self_attn, "qkv_proj"), self._norm(layer.input_layernorm)),
            Stage(self._layer(layer.self_attn, "o_proj"), adds=True),
            self._mixture(mlp, norm) if hasattr(mlp, "experts") else self._mlp(mlp, norm),
        )

    def _mlp(self, mlp: Any, norm: Norm) -> list[Stage]:
        has_silu = any(isinstance(x, SiluAndMul) for x in mlp.modules())
        require(has_silu, "its activation is not SiLU")
        up = self._layer(mlp, "gate_up_proj", activation="silu")
        return [Stage(up, norm), Stage(self._layer(mlp, "down_proj"), adds=True)]

    def _mixture(self, mlp: Any, norm: Norm) -> list[Stage]:
        runner = mlp.experts
        require(not self._in_transformers and type(runner) is MoERunner, "it routes by itself")
        require(runner.shared_experts is None, "it has a shared expert")
        router, gate = runner.router, mlp.gate
        is_plain = type(router) is FusedTopKRouter and router.scoring_func == "softmax"
        require(is_plain, f"its router is a {type(router).__name__}")
        matrix = Matrix.plain(gate.weight, gate.bias)
        return [Stage(self._layer(runner, "routed_experts", router=matrix), norm, adds=True)]

    def apply(self) -> None:
        tokens = self._config.scheduler_config.max_num_batched_tokens
        has_experts = any(isinstance(x, MoERunner) for x in self._body.modules())
        forward = _forward_in_transformers if self._in_transformers else _forward_in_vllm
        for layer, block, norms in zip(self._layers, self._blocks, self._head_norms, strict=True):
            layer.mircuda_fused = _Fused(
                block.fused(tokens, prefetches=False),
                Heads(layer.self_attn.attn, self._config, self._angles, self._pairs, norms),
                clears_padding=has_experts and layer is self._layers[0],
                is_last=layer is self._layers[-1],
            )
            layer.forward = MethodType(forward, layer)
