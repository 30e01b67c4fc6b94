"""Reads a model of a known family as blocks of mircuda's calls, or refuses it."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from .._attention import Attention
from .._linear import Linear
from .._moe import MoE
from .._transformers._adapters import GatedMlp, Projection, ScorelessMoE
from .._transformers._families import FAMILIES, WRAPPERS
from ._glue import Glue, Norm
from ._head import OutputHead
from ._refusal import require

# The others change their frequencies with the length.
_FIXED_ROPES = ("default", "linear", "llama3", "yarn")


class Stage(NamedTuple):
    """after(layer(before(x))), plus the residual if it `adds` one."""

    layer: Callable[..., Tensor]
    before: Norm | None = None
    after: Norm | None = None
    adds: bool = False
    takes_residual: bool = False  # the layer does the adding

    def __call__(self, x: Tensor, residual: Tensor | None = None) -> Tensor:
        x = self.before(x) if self.before else x
        if self.takes_residual:
            return self.layer(x, residual)
        x = self.layer(x)
        if self.after:
            return self.after(x, residual)
        return residual + x if self.adds and residual is not None else x

    def fused(self, tokens: int, then: "Stage | None" = None) -> "Stage":
        """With as much as possible done by the layer, which prefetches the weights of `then`."""
        if not hasattr(self.layer, "fused"):
            return self
        options: dict[str, Any] = {}
        keywords: dict[str, Tensor] = {}
        if self.before:
            options = {"norm_epsilon": self.before.epsilon, "norm_adds_one": self.before.adds_one}
            keywords["norm_weight"] = self.before.weight
        if then and isinstance(then.layer, Linear):
            keywords["prefetch"] = then.layer.packed
        adds = self.adds and not self.after
        layer = self.layer.fused(residual=adds, max_tokens=tokens, **options)
        return Stage(partial(layer.forward, **keywords), None, self.after, self.adds, adds)


class Heads(NamedTuple):
    """What lies between the projections of a block."""

    attention: Attention
    scale: float
    window: int | None
    rope: str | None  # the layer type, where the angles go by it
    norms: tuple[Norm, Norm] | None
    sinks: Tensor | None

    def split(self, qkv: Tensor) -> Sequence[Tensor]:
        attention = self.attention
        counts = (attention.heads, attention.kv_heads, attention.kv_heads)
        parts: Sequence[Tensor] = qkv.view(
            *qkv.shape[:-1], -1, attention.head_size
        ).split_with_sizes(counts, -2)
        return parts


class Block(NamedTuple):
    qkv: Stage
    o: Stage
    mlp: Sequence[Stage]

    def fused(self, tokens: int, prefetches: bool) -> "Block":
        o = self.o.fused(tokens, self.mlp[0] if prefetches else None)
        return Block(self.qkv.fused(tokens), o, [stage.fused(tokens) for stage in self.mlp])


def run_blocks(
    blocks: Sequence[Block], hidden: Tensor, attend: Callable[[int, Tensor], Tensor]
) -> Tensor:
    for index, block in enumerate(blocks):
        hidden = x = block.o(attend(index, block.qkv(hidden)), hidden)
        for stage in block.mlp:
            x = stage(x, hidden)
        hidden = x
    return hidden


def _joined(layers: Sequence[nn.Module]) -> Callable[..., Tensor]:
    places = [(x.joined, x._index) for x in layers if isinstance(x, Projection)]
    if places and places == [(places[0][0], index) for index in range(3)]:
        return places[0][0]
    return lambda x: torch.cat([layer(x) for layer in layers], -1)


def check_rope(rotary: Any) -> None:
    ropes = rotary.rope_type
    for rope in ropes.values() if isinstance(ropes, dict) else [ropes]:
        require(rope in _FIXED_ROPES, f"its rope is {rope}")


def angle_table(
    rotary: Any, positions: Tensor, size: int, rope: str | None = None, once: bool = False
) -> Tensor:
    """From a rotary embedding of transformers, in f32. `once` is as in Family."""
    like = positions.new_empty(0, dtype=torch.float32)
    cos, sin = rotary(like, positions[None], *([rope] if rope else []))
    require(cos.shape[2] == (size // 2 if once else size), "it rotates a part of each head")
    return torch.cat((cos[0, :, : size // 2], sin[0, :, : size // 2]), 1)


class Decoder:
    """It holds the model's parts, and not the model."""

    def __init__(self, model: Any) -> None:
        name = type(model).__name__
        body = model.model.language_model if name in WRAPPERS else getattr(model, "model", None)
        self._prefix = type(body).__name__.removesuffix("Model").removesuffix("Text")
        known = self._prefix in FAMILIES and name in (f"{self._prefix}ForCausalLM", *WRAPPERS)
        require(known and body is not None, f"{name} is of no family that has a chain")
        assert body is not None
        self._family, config = FAMILIES[self._prefix], body.config
        self._home = type(body).__module__
        self.dtype, self.device = body.embed_tokens.weight.dtype, body.embed_tokens.weight.device
        require(self.dtype in (torch.bfloat16, torch.float16), f"the model is in {self.dtype}")
        self._check_config(config)
        self.glue = Glue(self.device, self.dtype)
        require(len(body.layers) == config.num_hidden_layers, "layers were added or removed")
        self.embed, self._rotary = body.embed_tokens, self._own(body.rotary_emb, "RotaryEmbedding")
        check_rope(self._rotary)
        layers = [self._own(layer, "DecoderLayer") for layer in body.layers]
        self.heads = [self._heads(x.self_attn, config, index) for index, x in enumerate(layers)]
        self.blocks = [*map(self._block, layers)]
        self.norm, self.head = self._norm(body.norm), OutputHead(model.lm_head)
        # A wrapper takes an image's token out of the prompt if the embedding lacks it.
        self.embeds_all = getattr(model.config, "image_token_id", 0) < config.vocab_size
        self._fused: dict[tuple[int, bool], list[Block]] = {}

    @staticmethod
    def _check_config(config: Any) -> None:
        require(getattr(config, "is_causal", True), "its attention is not causal")
        caps = ("attn_logit_softcapping", "final_logit_softcapping")
        for name in ("use_bidirectional_attention", *caps):
            require(not getattr(config, name, None), f"it has {name}")
        kinds = set(getattr(config, "layer_types", None) or ())
        require(kinds <= {"full_attention", "sliding_attention"}, f"its layers are {kinds}")

    def _own(self, module: Any, suffix: str) -> Any:
        kind = type(module)
        expected = (self._home, self._prefix + suffix)
        require((kind.__module__, kind.__name__) == expected, f"it has a {kind.__name__}")
        return module

    def _norm(self, module: Any) -> Norm:
        weight, adds_one = self._own(module, "RMSNorm").weight, self._family.norms_add_one
        return Norm(
            self.glue, weight, module.eps if adds_one else module.variance_epsilon, adds_one
        )

    def _heads(self, module: Any, config: Any, index: int) -> Heads:
        family = self._family
        self._own(module, "Attention")
        require(module.is_causal and module.layer_idx == index, "its attention was rearranged")
        require(module.head_dim in range(64, 257, 16), f"its heads have {module.head_dim} columns")
        norms = (
            (self._norm(module.q_norm), self._norm(module.k_norm)) if family.norms_heads else None
        )
        require(not norms or norms[0].epsilon == norms[1].epsilon, "q and k differ in their norms")
        sinks, window = (
            module.sinks.detach() if family.sinks else None,
            family.window(config, index),
        )
        attention = Attention(
            heads=config.num_attention_heads,
            kv_heads=config.num_attention_heads // module.num_key_value_groups,
            head_size=module.head_dim,
            dtype=self.dtype,
            device=self.device,
            scale=module.scaling,
            norm_epsilon=norms[0].epsilon if norms else None,
            norm_adds_one=bool(norms and norms[0].adds_one),
            rotary_size=module.head_dim,
            window=window,
            sinks_dtype=None if sinks is None else sinks.dtype,
            follows_projection=True,
        )
        rope = config.layer_types[index] if family.angles_by_layer_type else None
        return Heads(attention, module.scaling, window, rope, norms, sinks)

    def _block(self, layer: Any) -> Block:
        attention, mlp = layer.self_attn, layer.mlp
        before, after_o, after = self._norm(layer.post_attention_layernorm), None, None
        if self._family.norms_outputs:
            after_o, before = before, self._norm(layer.pre_feedforward_layernorm)
            after = self._norm(layer.post_feedforward_layernorm)
        if isinstance(mlp, GatedMlp) and mlp.gate_up_proj is not None:
            stages = [Stage(mlp.gate_up_proj, before), Stage(mlp.down_proj, None, after, adds=True)]
        else:
            mlp = mlp.moe if isinstance(mlp, ScorelessMoE) else mlp
            require(isinstance(mlp, MoE) or hasattr(mlp, "down_proj"), "an MLP is of unknown kind")
            stages = [Stage(mlp, before, after, adds=True)]
        qkv = _joined([attention.q_proj, attention.k_proj, attention.v_proj])
        o = Stage(attention.o_proj, None, after_o, adds=True)
        return Block(Stage(qkv, self._norm(layer.input_layernorm)), o, stages)

    def fused_blocks(self, batch: int, prefetches: bool) -> list[Block]:
        key = (1 << (batch - 1).bit_length(), prefetches)
        if key not in self._fused:
            self.head.prepare(key[0])
            self._fused[key] = [block.fused(*key) for block in self.blocks]
        return self._fused[key]

    def angles(self, positions: int) -> dict[str | None, Tensor]:
        """The model's own, in f32, as Attention takes them."""
        ids, once = torch.arange(positions, device=self.device), self._family.angles_once
        sizes = {x.rope: x.attention.head_size for x in self.heads}
        return {x: angle_table(self._rotary, ids, size, x, once) for x, size in sizes.items()}
