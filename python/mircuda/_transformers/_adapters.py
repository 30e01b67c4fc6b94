"""Modules that give mircuda's layers the calling conventions of transformers' own."""

from collections.abc import Callable, Sequence

from torch import Tensor, nn

from .._linear import Embedding, Linear
from .._module import Sealed, WeightInfo
from .._moe import MoE


class GatedMlp(Sealed):
    def __init__(self, gate_up_proj: Linear, down_proj: Linear) -> None:
        super().__init__()
        self.gate_up_proj = gate_up_proj
        self.down_proj = down_proj

    def forward(self, input: Tensor) -> Tensor:
        output: Tensor = self.down_proj(self.gate_up_proj(input))
        return output


class ScaledActivation(nn.Module):
    """AutoAWQ has multiplied the next layer's columns by `scales`. No layer fuses this one."""

    def __init__(self, activation: Callable[[Tensor], Tensor], scales: Tensor) -> None:
        super().__init__()
        self.activation = activation
        self.scales = nn.Parameter(scales, requires_grad=False)

    def forward(self, input: Tensor) -> Tensor:
        return self.activation(input) / self.scales


class _Latest:
    """The input of a joined call, and its outputs. Threads replace and read the pair as a whole."""

    call: tuple[Tensor, Sequence[Tensor]] | None = None


class Projection(Sealed):
    """One of q, k and v. The first runs all three, and the others reuse that for the same input."""

    def __init__(self, joined: Linear, widths: Sequence[int], index: int, latest: _Latest) -> None:
        super().__init__()
        self.joined = joined
        self._widths, self._index, self._latest = widths, index, latest

    def forward(self, input: Tensor) -> Tensor:
        call = self._latest.call if self._index else None
        if call is None or call[0] is not input:
            call = (input, self.joined(input).split_with_sizes(self._widths, -1))
        self._latest.call = call if self._index + 1 < len(self._widths) else None
        return call[1][self._index]


def projections(joined: Linear, widths: Sequence[int]) -> list[nn.Module]:
    latest = _Latest()
    return [Projection(joined, widths, index, latest) for index in range(len(widths))]


class ScaledEmbedding(Sealed):
    """Gemma's, whose scale is rounded to the model's type."""

    embed_scale: Tensor

    def __init__(self, embedding: Embedding, scale: Tensor) -> None:
        super().__init__()
        self.embedding = embedding
        scale = scale.to(embedding.packed.device, embedding.dtype)
        self.register_buffer("embed_scale", scale, persistent=False)

    @property
    def weight(self) -> WeightInfo:
        return self.embedding.weight

    def forward(self, ids: Tensor) -> Tensor:
        output: Tensor = self.embedding(ids) * self.embed_scale
        return output


class ScorelessMoE(Sealed):
    """For callers that unpack an output and router scores, and drop the scores."""

    def __init__(self, moe: MoE) -> None:
        super().__init__()
        self.moe = moe

    def forward(self, input: Tensor) -> tuple[Tensor, None]:
        return self.moe(input), None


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
