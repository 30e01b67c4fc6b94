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
from vllm.model_executor.layers.rotary_embedding import RotaryEmbedding
from vllm.model_executor.models.utils import PPMissingLayer

from .._generate._decoder import Block, Stage, angle_table, check_rope, run_blocks
from .._generate._glue import Glue, Norm
from .._generate._refusal import Refusal, require
from .._library import Activation
from .._matrix import Matrix
from .._transformers._families import FAMILIES
from ._attention import Heads
from ._log import leave_to_vllm
from ._options import is_on
from ._runner import shorten_steps
from ._stages import TracedNorm, prefetching, summed_over_ranks

Packers = Mapping[nn.Module, Callable[..., Any]]


class _Unpacked(NamedTuple):
    """A stage's layer, which is packed once its fusions are known."""

    fused: Callable[..., Any]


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


def _check_config(config: Any) -> None:
    parallel = config.parallel_config
    require(is_on(config, "fusion"), "additional_config turns fusion off")
    require(not envs.VLLM_BATCH_INVARIANT, "VLLM_BATCH_INVARIANT is set")
    require(not config.lora_config, "LoRA needs the layers apart")
    require(parallel.data_parallel_size == 1, "the model is data parallel")
    require(not config.model_config.uses_mrope, "its positions have several axes")
    returns_ids = config.aux_output_config.enable_return_routed_experts
    require(not returns_ids, "the experts' ids are to be returned")


def _as_one_sequence(module: nn.Module, x: Tensor) -> Tensor:
    output: Tensor = module(x[None])
    return output[0]


def _activation_of(module: nn.Module) -> Activation | None:
    if isinstance(module, GeluAndMul) and module.approximate == "tanh":
        return "gelu_tanh"
    return "silu" if isinstance(module, SiluAndMul) else None


class Fusion:
    """Making it only reads the model, and raises a Refusal for one that it cannot fuse."""

    def __init__(self, model: Any, architecture: str, config: Any, packers: Packers) -> None:
        prefix = architecture.removesuffix("ForCausalLM")
        family = FAMILIES.get(prefix)
        require(family and not family.sinks, f"{architecture} is of no family that mircuda fuses")
        assert family
        _check_config(config)
        self._config, self._packers, self._family = config, packers, family
        self._model, self._body = model, model.model
        self._layers = [x for x in self._body.layers if not isinstance(x, PPMissingLayer)]
        for kind in map(type, self._layers):
            is_stock = kind.__module__.startswith(("transformers.models.", "vllm.model_executor."))
            require(is_stock and kind.__name__ == f"{prefix}DecoderLayer", f"it has a {kind}")
        self._in_transformers = type(self._body).__module__.startswith("transformers.")
        self._glue = Glue(config.device_config.device, config.model_config.dtype)
        self._rotations = self._read_rotations()
        self._blocks = [*map(self._block, self._layers)]
        self._head_norms = [self._norms_of_heads(x.self_attn) for x in self._layers]

    def _read_rotations(self) -> list[tuple[Tensor, bool]]:
        """Each layer's table of angles, and whether they turn neighbouring columns."""
        config, attention = self._config, self._layers[0].self_attn
        if self._in_transformers:
            check_rope(self._body.rotary_emb)
            positions = torch.arange(
                config.model_config.max_model_len, device=config.device_config.device
            )
            table = angle_table(self._body.rotary_emb, positions, attention.attn.head_size)
            return [(table.to(self._glue.dtype), False)] * len(self._layers)
        require(not getattr(attention, "do_llama_4_scaling", False), "it scales its queries")
        ropes = [x.self_attn.rotary_emb for x in self._layers]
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

    def _block(self, layer: Any) -> Block:
        require(getattr(layer, "ada_rms_norm_t_cond", None) is None, "its norms are conditioned")
        mlp = layer.block_sparse_moe if hasattr(layer, "block_sparse_moe") else layer.mlp
        norm, after_o, after = self._norm(layer.post_attention_layernorm), None, None
        if self._family.norms_outputs:
            after_o, norm = norm, self._norm(layer.pre_feedforward_layernorm)
            after = self._norm(layer.post_feedforward_layernorm)
        return Block(
            Stage(self._layer(layer.self_attn, "qkv_proj"), self._norm(layer.input_layernorm)),
            Stage(self._layer(layer.self_attn, "o_proj"), None, after_o, adds=True),
            self._mixture(mlp, norm) if hasattr(mlp, "experts") else self._mlp(mlp, norm, after),
        )

    def _mlp(self, mlp: Any, norm: Norm, after: Norm | None) -> list[Stage]:
        activation = next(filter(None, map(_activation_of, mlp.modules())), None)
        require(activation, "its activation is neither SiLU nor tanh GELU")
        up = self._layer(mlp, "gate_up_proj", activation=activation)
        return [Stage(up, norm), Stage(self._layer(mlp, "down_proj"), None, after, adds=True)]

    def _mixture(self, mlp: Any, norm: Norm) -> list[Stage]:
        try:
            return [self._whole_mixture(mlp, norm)]
        except Refusal as reason:
            leave_to_vllm("routing", str(reason))
        return [
            Stage(partial(_as_one_sequence, mlp) if self._in_transformers else mlp, norm, adds=True)
        ]

    def _whole_mixture(self, mlp: Any, norm: Norm) -> Stage:
        runner, placement = mlp.experts, self._config.parallel_config.expert_placement_strategy
        require(placement == "linear", f"its experts are placed by {placement}")
        require(not self._in_transformers and type(runner) is MoERunner, "it routes by itself")
        require(runner.shared_experts is None, "it has a shared expert")
        router, gate = runner.router, mlp.gate
        is_plain = type(router) is FusedTopKRouter and router.scoring_func == "softmax"
        require(is_plain, f"its router is a {type(router).__name__}")
        matrix = Matrix.plain(gate.weight, gate.bias)
        return Stage(self._layer(runner, "routed_experts", router=matrix), norm, adds=True)

    def _pack(self, layer: Any, block: Block) -> Block:
        config = self._config
        qkv, o, (*mlp, last) = block.fused(config.scheduler_config.max_num_batched_tokens, False)
        if mlp:
            o = prefetching(o, layer.self_attn.o_proj.mircuda, layer.mlp.gate_up_proj.mircuda)
        if config.parallel_config.tensor_parallel_size > 1:
            o = summed_over_ranks(o)
            if isinstance(block.mlp[-1].layer, _Unpacked):  # vLLM's own module does its sum
                last = summed_over_ranks(last)
        return Block(qkv, o, [*mlp, last])

    def apply(self) -> None:
        graphs = self._model.mircuda_graphs = dict[int, bool]()
        forward = _forward_in_transformers if self._in_transformers else _forward_in_vllm
        parts = zip(self._layers, self._blocks, self._rotations, self._head_norms, strict=True)
        for layer, block, (angles, pairs), norms in parts:
            # Sleep at level 2 keeps only buffers.
            layer.register_buffer("mircuda_angles", angles, persistent=False)
            layer.mircuda_fused = _Fused(
                self._pack(layer, block),
                Heads(layer.self_attn.attn, self._config, angles, pairs, norms, graphs),
                is_last=layer is self._layers[-1],
            )
            layer.forward = MethodType(forward, layer)
        shorten_steps(self._model, self._config)
