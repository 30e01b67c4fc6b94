"""Modules that give mircuda's layers the calling conventions of transformers' own."""

from collections.abc import Callable, Sequence
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn import functional

from .. import _linear
from .._generate._router import RouterGlue
from .._library import Handle, UnsupportedError
from .._module import Sealed, WeightInfo
from .._moe import MoE
from .._packing import Part
from ._weight import ReadOnly, refuse_writing


class _Readable(Sealed):
    """Has the `weight` and `bias` of the PyTorch module that it stands for."""

    _bias: Tensor | None = None

    def _describe(self) -> WeightInfo:
        raise NotImplementedError

    def _rows(self, ids: Tensor) -> Tensor:
        raise NotImplementedError

    @property
    def weight(self) -> Any:
        info = self._describe()
        if torch.compiler.is_compiling():
            return info
        return ReadOnly.of(self._rows, info.shape, info.dtype, info.device)

    @property
    def bias(self) -> Any:
        bias = self._bias
        if bias is None or torch.compiler.is_compiling():
            return bias
        return ReadOnly.of(bias.__getitem__, bias.shape, bias.dtype, bias.device)

    def __setattr__(self, name: str, value: Any) -> None:
        if name in ("weight", "bias"):
            raise refuse_writing()
        super().__setattr__(name, value)


# peft and others find layers by PyTorch's classes, whose __init__ is never called.
class Linear(_Readable, _linear.Linear, nn.Linear):
    def _describe(self) -> WeightInfo:
        return WeightInfo(self.packed.device, self.dtype, (self.out_features, self.in_features))

    @cached_property
    def _table(self) -> _linear.Embedding:
        return _linear.Embedding.tied_to(self)

    def _rows(self, ids: Tensor) -> Tensor:
        return self._table.forward(ids)


class Embedding(_Readable, _linear.Embedding, nn.Embedding):
    padding_idx = max_norm = None
    norm_type, scale_grad_by_freq, sparse = 2.0, False, False

    @classmethod
    def sharing(cls, other: "Linear | Embedding") -> "Embedding":
        made = cls.__new__(cls)
        made._prepare(other._layout, other._weights, other.dtype, other._describe().shape)
        return made

    def _prepare(self, layout: Handle, weights: Part, *more: Any) -> None:
        super()._prepare(layout, weights, *more)
        self._layout, self._weights = layout, weights

    def _describe(self) -> WeightInfo:
        return WeightInfo(self.packed.device, self.dtype, (self.num_embeddings, self.embedding_dim))

    def _rows(self, ids: Tensor) -> Tensor:
        return _linear.Embedding.forward(self, ids)


class ScaledEmbedding(Embedding):
    """Gemma's, whose scale is rounded to the model's type."""

    embed_scale: Tensor

    def set_scale(self, scale: Tensor | float) -> None:
        rounded = torch.as_tensor(scale).to(self.packed.device, self.dtype)
        self.register_buffer("embed_scale", rounded, persistent=False)

    def forward(self, ids: Tensor, *, out: Tensor | None = None) -> Tensor:
        return super().forward(ids, out=out).mul_(self.embed_scale)


class _Latest:
    """The input of a joined call, and its outputs. Threads replace and read the pair as a whole."""

    call: tuple[Tensor, Sequence[Tensor]] | None = None


class Projection(_Readable, nn.Linear):
    """One of joined matrices. The first runs all, and the others reuse that for the same input."""

    def __init__(
        self, joined: _linear.Linear, widths: Sequence[int], index: int, latest: _Latest
    ) -> None:
        super().__init__()
        self._widths, self._index, self._latest = widths, index, latest
        self.in_features, self.out_features = joined.in_features, widths[index]
        self.join(joined)

    def join(self, joined: _linear.Linear) -> None:
        self.joined = joined
        self._is_gated = joined.out_features != sum(self._widths)
        self.__dict__.pop("_table", None)

    def _describe(self) -> WeightInfo:
        return self.joined.weight._replace(shape=(self.out_features, self.in_features))

    @cached_property
    def _table(self) -> _linear.Embedding:
        return _linear.Embedding.tied_to(self.joined)

    def _rows(self, ids: Tensor) -> Tensor:
        return self._table.forward(ids + sum(self._widths[: self._index]))

    def forward(self, input: Tensor) -> Tensor:
        if self._is_gated:  # its kernels give only the product of the two
            return functional.linear(input, self.weight, self._bias)
        call = self._latest.call if self._index else None
        if call is None or call[0] is not input:
            call = (input, self.joined(input).split_with_sizes(self._widths, -1))
        self._latest.call = call if self._index + 1 < len(self._widths) else None
        return call[1][self._index]


def projections(
    joined: _linear.Linear, widths: Sequence[int], biases: Sequence[Tensor | None]
) -> list[Projection]:
    latest = _Latest()
    made = [Projection(joined, widths, index, latest) for index in range(len(widths))]
    for projection, bias in zip(made, biases, strict=True):
        projection._bias = bias
    return made


class GatedMlp(nn.Module):
    """Gate, up and their activation are one layer, until something must come between them.

    Args:
        pack_apart: Gives gate and up as a layer without the activation.
    """

    gate_up_proj: _linear.Linear | None

    def __init__(
        self,
        halves: Sequence[Projection],
        act_fn: nn.Module,
        down_proj: nn.Module,
        pack_apart: Callable[[], _linear.Linear] | None,
    ) -> None:
        super().__init__()
        self.gate_up_proj = halves[0].joined
        self.gate_proj, self.up_proj = self._halves = tuple(halves)
        self.act_fn, self.down_proj = act_fn, down_proj
        self._pack_apart = pack_apart

    def __setattr__(self, name: str, value: Any) -> None:
        """This is how peft puts an adapter around a layer."""
        if name in ("gate_proj", "up_proj", "act_fn") and name in self._modules:
            if self._pack_apart:
                apart = self._pack_apart().train(self.training)
                for half in self._halves:
                    half.join(apart)
            self.gate_up_proj = self._pack_apart = None
        super().__setattr__(name, value)

    def forward(self, input: Tensor) -> Tensor:
        gate, up = self._halves
        hooks = gate._forward_hooks, gate._forward_pre_hooks, up._forward_hooks
        fused = None if any(hooks) or up._forward_pre_hooks else self.gate_up_proj
        if fused is None:
            hidden = self.act_fn(self.gate_proj(input)) * self.up_proj(input)
        else:
            hidden = fused(input)
        output: Tensor = self.down_proj(hidden)
        return output


class ScaledActivation(nn.Module):
    """AutoAWQ has multiplied the next layer's columns by `scales`. No layer fuses this one."""

    def __init__(self, activation: Callable[[Tensor], Tensor], scales: Tensor) -> None:
        super().__init__()
        self.activation = activation
        self.scales = nn.Parameter(scales, requires_grad=False)

    def forward(self, input: Tensor) -> Tensor:
        return self.activation(input) / self.scales


class ScorelessMoE(Sealed):
    """For callers that unpack an output and router scores, and drop the scores."""

    def __init__(self, moe: MoE) -> None:
        super().__init__()
        self.moe = moe

    def forward(self, input: Tensor) -> tuple[Tensor, None]:
        return self.moe(input), None


class TokenlessMoE(Sealed):
    """For callers that also pass the tokens, by which only other blocks of theirs route."""

    def __init__(self, moe: MoE) -> None:
        super().__init__()
        self.moe = moe

    def forward(self, input: Tensor, input_ids: Tensor | None = None) -> Tensor:
        output: Tensor = self.moe(input)
        return output


class DeferredRouter(Sealed):
    """Gemma 4 calls router and experts apart. This passes the router's input on as the "ids"."""

    def forward(self, input: Tensor) -> tuple[None, None, Tensor]:
        return None, None, input


class RoutingExperts(Sealed):
    """The experts behind a DeferredRouter."""

    def __init__(self, moe: MoE) -> None:
        super().__init__()
        self.moe = moe

    def forward(self, input: Tensor, router_input: Tensor, weights: None) -> Tensor:
        output: Tensor = self.moe(input, None, router_input)
        return output


class Experts(Sealed):
    """Routed experts behind the model's own router, called as transformers calls all of its own."""

    def __init__(self, moe: MoE) -> None:
        super().__init__()
        self.moe, self.num_experts = moe, len(moe.experts)
        self.glue = RouterGlue(moe.packed.device, moe.dtype)

    def forward(self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor) -> Tensor:
        shape = (*hidden_states.shape[:-1], top_k_index.shape[-1])
        ids, weights = (x.reshape(shape) for x in self.glue.routing(top_k_index, top_k_weights))
        output: Tensor = self.moe(hidden_states, ids=ids, weights=weights)
        return output


class Absent(nn.Module):
    """A part of the model that its checkpoint leaves out, such as a vision tower."""

    def __init__(self, path: str) -> None:
        super().__init__()
        self._reason = f"{path}: the checkpoint has no weights for it, and serves only text"

    def __getattr__(self, name: str) -> Any:
        raise AttributeError(vars(self).get("_reason", name))

    def forward(self, *_arguments: object, **_keywords: object) -> Any:
        raise UnsupportedError(self._reason)
