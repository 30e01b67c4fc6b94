"""Works out which modules of a model give way to which of mircuda's, and swaps them."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor, nn

from .. import _gpu
from .._block import Block
from .._library import Activation, ArgumentError, UnsupportedError
from .._linear import Embedding, Linear
from .._matrix import Matrix
from .._module import guard_loading
from .._moe import MoE, block_bytes
from .._ops import MAX_TOKENS
from .._packing import Layout
from . import _adapters
from ._families import FAMILIES

# In these families of transformers, <family>Attention gives q_proj, k_proj and v_proj one
# unchanged input, and <family>MLP is down_proj(activation(gate_proj(x)) * up_proj(x)).
_JOINABLE = {*FAMILIES, "Llama4Text", "Gemma2", "Gemma4Text", "DeepseekV2", "DeepseekV3", "Glm4Moe"}
_ACTIVATIONS: dict[str, Activation] = {
    "SiLU": "silu",
    "SiLUActivation": "silu",
    "GELUTanh": "gelu_tanh",
}
_RETURN_SCORES = ("GptOssMLP", "Llama4TextMoe")
_ROUTES_APART = "Gemma4TextDecoderLayer"


@dataclass(frozen=True)
class Replacement:
    """Modules that share packed weights, and so a device: that of the first path."""

    paths: Sequence[str]
    nbytes: int
    build: Callable[[torch.device], Sequence[nn.Module]]

    def install(self, model: nn.Module, modules: Sequence[nn.Module]) -> None:
        for path, module in zip(self.paths, modules, strict=True):
            model.set_submodule(path, module.train(model.training))


def _packed_bytes(*matrices: Matrix, gated: bool = False) -> int:
    return Layout(matrices, gated).nbytes


def _is_embedding(module: nn.Module) -> bool:
    scaled = type(module).__name__.endswith("ScaledWordEmbedding")
    return type(module).forward is nn.Embedding.forward or scaled


def _check_fit(path: str, module: nn.Module, matrix: Matrix) -> None:
    kind = type(module)
    transposed = kind.__name__ == "Conv1D"
    is_linear = kind.forward is nn.Linear.forward or kind.__name__ == "FalconLinear"
    if not (is_linear or transposed or _is_embedding(module)):
        raise UnsupportedError(f"{path}: expected a Linear or an Embedding, got {kind.__name__}")
    expected = list(module.get_parameter("weight").shape)[:: -1 if transposed else 1]
    if [matrix.outputs, matrix.inputs] != expected:
        raise ArgumentError(f"{path}: expected [outputs, inputs] of {expected}, got {matrix}")
    if getattr(module, "bias", None) is not None and not matrix.has_bias:
        raise ArgumentError(f"{path}.bias: the model has this tensor, but it is missing")


class _Planner:
    def __init__(
        self, model: nn.Module, matrices: dict[str, Matrix], dtype: torch.dtype, max_tokens: int
    ) -> None:
        self.modules = dict(model.named_modules())
        self.left = matrices
        self.dtype, self.max_tokens = dtype, max_tokens

    def linear(
        self, device: torch.device, *matrices: Matrix, activation: Activation | None = None
    ) -> Linear:
        return Linear(
            *matrices,
            dtype=self.dtype,
            device=device,
            activation=activation,
            max_tokens=self.max_tokens,
        )

    def take(self, paths: Sequence[str]) -> list[Matrix]:
        """The matrices of all these paths, or of none."""
        found = all(path in self.left for path in paths)
        return [self.left.pop(path) for path in paths] if found else []

    def block(self, path: str, block: Block) -> Replacement:
        kind = type(self.modules[path]).__name__

        def build(device: torch.device) -> list[nn.Module]:
            moe = MoE(block, dtype=self.dtype, device=device, max_tokens=self.max_tokens)
            if kind == _ROUTES_APART:
                return [_adapters.RoutingExperts(moe), _adapters.DeferredRouter()]
            return [_adapters.ScorelessMoE(moe) if kind in _RETURN_SCORES else moe]

        paths = [f"{path}.experts", f"{path}.router"] if kind == _ROUTES_APART else [path]
        return Replacement(paths, block_bytes(block), build)

    def attention(self, path: str) -> Iterator[Replacement]:
        paths = [f"{path}.{name}_proj" for name in "qkv"]
        if matrices := self.take(paths):
            widths = tuple(matrix.outputs for matrix in matrices)
            yield Replacement(
                paths,
                _packed_bytes(*matrices),
                lambda device: _adapters.projections(self.linear(device, *matrices), widths),
            )

    def mlp(self, path: str) -> Iterator[Replacement]:
        kinds = {type(child).__name__ for child in self.modules[path].children()}
        activation = next((_ACTIVATIONS[kind] for kind in kinds & _ACTIVATIONS.keys()), None)
        paths = [f"{path}.{name}_proj" for name in ("gate", "up", "down")]
        if activation and (matrices := self.take(paths)):
            gate, up, down = matrices

            def build(device: torch.device) -> list[nn.Module]:
                gate_up = self.linear(device, gate, up, activation=activation)
                return [_adapters.GatedMlp(gate_up, self.linear(device, down))]

            nbytes = _packed_bytes(gate, up, gated=True) + _packed_bytes(down)
            yield Replacement([path], nbytes, build)

    def joined(self) -> Iterator[Replacement]:
        for path, module in self.modules.items():
            kind = type(module)
            for suffix, join in (("Attention", self.attention), ("MLP", self.mlp)):
                family = kind.__name__.removesuffix(suffix)
                if family in _JOINABLE and kind.__module__.startswith("transformers.models."):
                    yield from join(path)

    def embedding(self, path: str) -> Replacement:
        """With every other module that has the same matrix."""
        matrix = self.left.pop(path)
        paths = [path, *(other for other, same in self.left.items() if same is matrix)]
        self.take(paths[1:])
        embeds = [_is_embedding(self.modules[path]) for path in paths]
        scales = [getattr(self.modules[path], "embed_scale", None) for path in paths]

        def build(device: torch.device) -> list[nn.Module]:
            linear = None if all(embeds) else self.linear(device, matrix)
            if linear is None:
                table = Embedding(matrix, dtype=self.dtype, device=device)
            else:
                table = Embedding.tied_to(linear)
            return [
                linear if linear is not None and not embed else _scaled(table, scale)
                for embed, scale in zip(embeds, scales, strict=True)
            ]

        return Replacement(paths, _packed_bytes(matrix), build)

    def single(self, path: str) -> Replacement:
        matrix = self.left.pop(path)
        return Replacement([path], _packed_bytes(matrix), lambda to: [self.linear(to, matrix)])


def _scaled(table: Embedding, scale: Tensor | float | None) -> nn.Module:
    return table if scale is None else _adapters.ScaledEmbedding(table, torch.as_tensor(scale))


def plan(
    model: nn.Module,
    layers: Mapping[str, Matrix | Block],
    dtype: torch.dtype,
    max_tokens: int,
    join: bool,
) -> list[Replacement]:
    """Checks every layer against the model. It needs no GPU and reads no weight."""
    matrices = {path: x for path, x in layers.items() if isinstance(x, Matrix)}
    planner = _Planner(model, matrices, dtype, max_tokens)
    for path, layer in layers.items():
        if not path or path not in planner.modules:
            raise ArgumentError(f"{path!r}: the model has no such submodule")
        if path in matrices:
            _check_fit(path, planner.modules[path], matrices[path])
        elif not isinstance(layer, Block):
            raise ArgumentError(f"{path}: expected a Matrix or a Block, got {type(layer).__name__}")
    # Blocks come first, as they take fewer types than the rest and refuse one before they pack.
    planned = [planner.block(path, x) for path, x in layers.items() if isinstance(x, Block)]
    planned += planner.joined() if join else []
    for path in list(planner.left):
        if path in planner.left and _is_embedding(planner.modules[path]):
            planned.append(planner.embedding(path))
    return planned + [planner.single(path) for path in list(planner.left)]


def replace_layers(
    model: nn.Module,
    layers: Mapping[str, Matrix | Block],
    *,
    dtype: torch.dtype = torch.bfloat16,
    device: _gpu.Device = "cuda",
    max_tokens: int = MAX_TOKENS,
    join: bool = True,
) -> None:
    """Replaces the modules at these paths, in place. They may be on the meta device.

    An embedding and a linear layer that are given the same Matrix share their packed weights.
    """
    planned = plan(model, layers, dtype, max_tokens, join)
    gpu = _gpu.open_gpu(device)
    for replacement in planned:
        replacement.install(model, replacement.build(gpu.device))
    gpu.release_staging()
    guard_loading(model)
