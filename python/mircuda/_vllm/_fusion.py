"""Runs the decoder layers of a known family as the blocks of calls that generate() runs."""

from collections.abc import Callable, Mapping
from functools import partial
from types import MethodType
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from vllm import envs
from vllm.model_executor.layers.activation import GeluAndMul, SiluAndMul
from vllm.model_executor.layers.fused_moe import MoERunner
from vllm.model_executor.layers.fused_moe.router.fused_topk_router import FusedTopKRouter
from vllm.model_executor.layers.layernorm import GemmaRMSNorm, RMSNorm
from vllm.model_executor.layers.linear import LinearBase
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.model_executor.models.utils import PPMissingLayer

from .._generate._decoder import Block, Stage, angle_table, check_rope, run_blocks
from .._generate._glue import Glue, Norm
from .._generate._refusal import Refusal, require
from .._library import Activation
from .._matrix import Matrix
from .._transformers._families import FAMILIES
from ._attention import Heads
from ._experts import gate_of
from ._log import leave_to_vllm
from ._options import is_on
from ._runner import shorten_steps
from ._stages import TracedNorm, prefetching, summed_over_ranks

Packers = Mapping[nn.Module, Callable[..., Any]]
_GPT_OSS_LAYER = "TransformerBlock"


class _Unpacked(NamedTuple):
    """A stage's layer, which is packed once its fusions are known."""

    fused: Callable[..., Any]


def _is_ours(stage: Stage) -> bool:
    return isinstance(stage.layer, _Unpacked)


class _Fused(NamedTuple):
    block: Block
    heads: Heads
    is_last: bool

    def run(self, hidden: Tensor, positions: Tensor) -> Tensor:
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


def _forward_in_gpt_oss(layer: Any, hidden: Tensor, positions: Tensor, residual: Any) -> Any:
    return _forward_in_vllm(layer, positions, hidden, residual)


def _check_config(config: Any) -> None:
    parallel = config.parallel_config
    require(is_on(config, "fusion"), "additional_config turns fusion off")
    require(not envs.VLLM_BATCH_INVARIANT, "VLLM_BATCH_INVARIANT is set")
    require(not config.lora_config, "LoRA needs the layers apart")
    require(parallel.data_parallel_size == 1, "the model is data parallel")
    require(not config.model_config.uses_mrope, "its positions have several axes")
    returns_ids = config.aux_output_config.enable_return_routed_experts
    require(not returns_ids, "the experts' ids are to be returned")


def _attention_of(layer: Any) -> Any:
    return layer.self_attn if hasattr(layer, "self_attn") else layer.attn


def _call_stock(module: nn.Module, in_transformers: bool, x: Tensor) -> Tensor:
    result = module(x[None] if in_transformers else x)
    output: Tensor = result[0] if isinstance(result, tuple) else result  # beside a bias of None
    return output[0] if in_transformers else output


def _activation_of(module: nn.Module) -> Activation | None:
    if isinstance(module, GeluAndMul) and module.approximate == "tanh":
        return "gelu_tanh"
    return "silu" if isinstance(module, SiluAndMul) else None


class Fusion:
    """Making it only reads the model, and raises a Refusal for one that it cannot fuse."""

    def __init__(self, model: Any, architecture: str, config: Any, packers: Packers) -> None:
        prefix = architecture.removesuffix("ForCausalLM")
        family = FAMILIES.get(prefix)
        require(family, f"{architecture} is of no family that mircuda fuses")
        assert family
        _check_config(config)
        self._config, self._packers, self._family = config, packers, family
        self._model, self._body = model, model.model
        self._layers = [x for x in self._body.layers if not isinstance(x, PPMissingLayer)]
        for kind in map(type, self._layers):
            is_stock = kind.__module__.startswith(("transformers.models.", "vllm.model_executor."))
            names = (f"{prefix}DecoderLayer", _GPT_OSS_LAYER)
            require(is_stock and kind.__name__ in names, f"it has a {kind}")
        self._in_transformers = type(self._body).__module__.startswith("transformers.")
        self._glue = Glue(config.device_config.device, config.model_config.dtype)
        self._rotations = self._read_rotations()
        self._blocks = [*map(self._block, self._layers)]
        self._head_norms = [self._norms_of_heads(_attention_of(x)) for x in self._layers]

    def _read_rotations(self) -> list[tuple[Tensor, bool]]:
        """Each layer's table of angles, and whether they turn neighbouring columns."""
        config, attention = self._config, _attention_of(self._layers[0])
        if self._in_transformers:
            check_rope(self._body.rotary_emb)
            positions = torch.arange(
                config.model_config.max_model_len, device=config.device_config.device
            )
            table = angle_table(self._body.rotary_emb, positions, attention.attn.head_size)
            return [(table.to(self._glue.dtype), False)] * len(self._layers)
        require(not getattr(attention, "do_llama_4_scaling", False), "it scales its queries")
        ropes = [_attention_of(x).rotary_emb for x in self._layers]
        for rope in ropes:
            is_table = type(rope).forward_native is RotaryEmbedding.forward_native
            require(is_table, f"its rope is a {type(rope).__name__}")
        tables = {x: x.cos_sin_cache.to(self._glue.dtype) for x in set(ropes)}
        return [(tables[x], not x.is_neox_style) for x in ropes]

    def _norm(self, module: Any) -> Norm:
        adds_one = isinstance(module, GemmaRMSNorm)
        is_plain = isinstance(module, RMSNorm) and module.variance_size_override is None
        require(is_plain or adds_one, f"it has a {type(module).__name__}")
        return TracedNorm(self._glue, module.weight, module.variance_epsilon, adds_one)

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

    def _stock(self, module: nn.Module) -> Callable[..., Tensor]:
        """It does its own sum over the ranks."""
        return partial(_call_stock, module, self._in_transformers)

    def _projection(self, attention: Any, name: str) -> Any:
        layer = getattr(attention, name, None)
        require(isinstance(layer, LinearBase), f"it has no {name}")
        assert layer is not None
        return self._layer(attention, name) if layer in self._packers else self._stock(layer)

    def _block(self, layer: Any) -> Block:
        require(getattr(layer, "ada_rms_norm_t_cond", None) is None, "its norms are conditioned")
        mlp = layer.block_sparse_moe if hasattr(layer, "block_sparse_moe") else layer.mlp
        norm, after_o, after = self._norm(layer.post_attention_layernorm), None, None
        if self._family.norms_outputs:
            after_o, norm = norm, self._norm(layer.pre_feedforward_layernorm)
            after = self._norm(layer.post_feedforward_layernorm)
        qkv, o = (self._projection(_attention_of(layer), x) for x in ("qkv_proj", "o_proj"))
        has_experts = hasattr(mlp, "experts")
        try:
            stages = [self._mixture(mlp, norm)] if has_experts else self._mlp(mlp, norm, after)
        except Refusal as reason:
            leave_to_vllm("routing" if has_experts else "an MLP's activation", str(reason))
            stages = [Stage(self._stock(mlp), norm, after, adds=True)]
        first = Stage(qkv, self._norm(layer.input_layernorm))
        return Block(first, Stage(o, None, after_o, adds=True), stages)

    def _mlp(self, mlp: Any, norm: Norm, after: Norm | None) -> list[Stage]:
        activation = next(filter(None, map(_activation_of, mlp.modules())), None)
        require(activation, "it is neither SiLU nor tanh GELU")
        up = self._layer(mlp, "gate_up_proj", activation=activation)
        return [Stage(up, norm), Stage(self._layer(mlp, "down_proj"), None, after, adds=True)]

    def _mixture(self, mlp: Any, norm: Norm) -> Stage:
        runner, placement = mlp.experts, self._config.parallel_config.expert_placement_strategy
        require(placement == "linear", f"its experts are placed by {placement}")
        require(not self._in_transformers and type(runner) is MoERunner, "it routes by itself")
        require(runner.shared_experts is None, "it has a shared expert")
        router, gate = runner.router, gate_of(mlp)
        is_plain = type(router) is FusedTopKRouter and router.scoring_func == "softmax"
        require(is_plain, f"its router is a {type(router).__name__}")
        matrix = Matrix.plain(gate.weight, gate.bias)
        return Stage(self._layer(runner, "routed_experts", router=matrix), norm, adds=True)

    def _pack(self, layer: Any, block: Block) -> Block:
        config = self._config
        qkv, o, (*mlp, last) = block.fused(config.scheduler_config.max_num_batched_tokens, False)
        if mlp and _is_ours(block.o):
            o = prefetching(o, _attention_of(layer).o_proj.mircuda, layer.mlp.gate_up_proj.mircuda)
        if config.parallel_config.tensor_parallel_size > 1:
            o = summed_over_ranks(o) if _is_ours(block.o) else o
            last = summed_over_ranks(last) if _is_ours(block.mlp[-1]) else last
        return Block(qkv, o, [*mlp, last])

    def apply(self) -> None:
        graphs = self._model.mircuda_graphs = dict[int, bool]()
        forward: Callable[..., Any] = _forward_in_vllm
        if self._in_transformers:
            forward = _forward_in_transformers
        elif type(self._layers[0]).__name__ == _GPT_OSS_LAYER:
            forward = _forward_in_gpt_oss
        parts = zip(self._layers, self._blocks, self._rotations, self._head_norms, strict=True)
        for layer, block, (angles, pairs), norms in parts:
            # Sleep at level 2 keeps only buffers.
            layer.register_buffer("mircuda_angles", angles, persistent=False)
            stock, follows = _attention_of(layer).attn, _is_ours(block.qkv)
            heads = Heads(stock, self._config, angles, pairs, norms, graphs, follows)
            layer.mircuda_fused = _Fused(self._pack(layer, block), heads, layer is self._layers[-1])
            layer.forward = MethodType(forward, layer)
        shorten_steps(self._model, self._config)
