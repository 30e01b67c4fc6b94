"""Works out which modules of a model give way to which of mircuda's, and swaps them."""

import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from .. import _gpu
from .._block import Block
from .._checkpoint import _copy
from .._generate._router import shorten_router
from .._library import Activation, Activations, ArgumentError, UnsupportedError
from .._linear import Linear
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
# Blocks that are not called as MoE is.
_CONVENTIONS: dict[str, Callable[[MoE], nn.Module]] = {
    "GptOssMLP": _adapters.ScorelessMoE,
    "Llama4TextMoe": _adapters.ScorelessMoE,
    "DeepseekV4SparseMoeBlock": _adapters.TokenlessMoE,
}
_ROUTES_APART = "Gemma4TextDecoderLayer"

# Several matrices are the rows of one linear layer, in order.
Layer: TypeAlias = "Matrix | tuple[Matrix, ...] | Block"


class Options(NamedTuple):
    dtype: torch.dtype
    max_tokens: int
    join: bool
    activations: Activations | None = None


@dataclass(frozen=True)
class Replacement:
    """Modules that share packed weights, and so a device: that of the first path."""

    paths: Sequence[str]
    nbytes: int
    build: Callable[[torch.device], Sequence[nn.Module]]

    def install(self, model: nn.Module, modules: Sequence[nn.Module]) -> None:
        for path, module in zip(self.paths, modules, strict=True):
            model.set_submodule(path, module.train(model.training))
            if isinstance(module, _adapters.Experts):
                shorten_router(model.get_submodule(path.rpartition(".")[0]), module.glue)


def _packed_bytes(*matrices: Matrix, gated: bool = False) -> int:
    return Layout(matrices, gated).nbytes


def _is_embedding(module: nn.Module) -> bool:
    scaled = type(module).__name__.endswith("ScaledWordEmbedding")
    return type(module).forward is nn.Embedding.forward or scaled


def can_replace(module: nn.Module) -> bool:
    kind = type(module)
    is_linear = kind.forward is nn.Linear.forward or kind.__name__ in ("FalconLinear", "Conv1D")
    return is_linear or _is_embedding(module)


def can_fuse(module: nn.Module, block: Block) -> bool:
    """Whether one layer can stand for the whole module."""
    known = type(module).__name__ in (*_CONVENTIONS, _ROUTES_APART)
    fits = known or len(inspect.signature(module.forward).parameters) == 1
    return fits and block.router is not None and block.token_experts is None


def block_parts(module: nn.Module) -> Sequence[str]:
    """What follows a block's path in the paths of the modules that its fused layer replaces."""
    return (".experts", ".router") if type(module).__name__ == _ROUTES_APART else ("",)


def _members(layer: Matrix | tuple[Matrix, ...]) -> tuple[Matrix, ...]:
    return layer if isinstance(layer, tuple) else (layer,)


def _check_fit(path: str, module: nn.Module, matrices: Sequence[Matrix]) -> None:
    kind = type(module).__name__
    if not can_replace(module):
        raise UnsupportedError(f"{path}: expected a Linear or an Embedding, got {kind}")
    expected = list(module.get_parameter("weight").shape)[:: -1 if kind == "Conv1D" else 1]
    outputs = sum(matrix.outputs for matrix in matrices)
    for matrix in matrices:
        if [outputs, matrix.inputs] != expected:
            raise ArgumentError(f"{path}: expected [outputs, inputs] of {expected}, got {matrix}")
        if getattr(module, "bias", None) is not None and not matrix.has_bias:
            raise ArgumentError(f"{path}.bias: the model has this tensor, but it is missing")


def _given_tensors(matrix: Matrix) -> list[Tensor]:
    """There are none for a checkpoint's matrix, which lies in mapped files."""
    return [x for x in matrix._owners if isinstance(x, Tensor)]


def _bias_of(matrix: Matrix) -> Tensor:
    struct = matrix._struct
    if not matrix.has_bias:
        return torch.zeros(matrix.outputs)
    given = [x for x in _given_tensors(matrix) if x.data_ptr() == struct.bias.data]
    bias = given[0] if given else _copy(struct.bias)
    return bias[struct.first_row :: max(struct.row_step, 1)][: matrix.outputs]


class _Planner:
    def __init__(self, model: nn.Module, matrices: dict[str, Matrix], options: Options) -> None:
        self.modules = dict(model.named_modules())
        self.left = matrices
        self.dtype = options.dtype
        self.common: dict[str, Any] = {
            name: getattr(options, name) for name in ("dtype", "max_tokens", "activations")
        }

    def bias(self, device: torch.device, *matrices: Matrix) -> Tensor | None:
        if not any(matrix.has_bias for matrix in matrices):
            return None
        return torch.cat([_bias_of(matrix).to(device, self.dtype) for matrix in matrices])

    def linear(self, device: torch.device, *matrices: Matrix) -> _adapters.Linear:
        layer = _adapters.Linear(*matrices, device=device, **self.common)
        layer._bias = self.bias(device, *matrices)
        return layer

    def projections(
        self, device: torch.device, *matrices: Matrix, activation: Activation | None = None
    ) -> list[_adapters.Projection]:
        joined = Linear(*matrices, device=device, activation=activation, **self.common)
        biases = [self.bias(device, matrix) for matrix in matrices]
        return _adapters.projections(joined, tuple(x.outputs for x in matrices), biases)

    def take(self, paths: Sequence[str]) -> list[Matrix]:
        """The matrices of all these paths, or of none."""
        found = all(path in self.left for path in paths)
        return [self.left.pop(path) for path in paths] if found else []

    def block(self, block: Block, path: str, *tied: str) -> Replacement:
        kind = type(self.modules[path]).__name__
        if self.dtype == torch.float32:
            raise ArgumentError(f"dtype: expected BF16 or F16 for the experts of {path}, got F32")

        def build(device: torch.device) -> list[nn.Module]:
            if block.router is None:
                return [_adapters.Experts(MoE(block, device=device, start="ids", **self.common))]
            moe = MoE(block, device=device, **self.common)
            if kind == _ROUTES_APART:
                return [_adapters.RoutingExperts(moe), _adapters.DeferredRouter()]
            return [_CONVENTIONS[kind](moe) if kind in _CONVENTIONS else moe]

        paths = [x + part for x in (path, *tied) for part in block_parts(self.modules[path])]
        return Replacement(paths, block_bytes(block), lambda to: build(to) * (1 + len(tied)))

    def attention(self, path: str) -> Iterator[Replacement]:
        paths = [f"{path}.{name}_proj" for name in "qkv"]
        if matrices := self.take(paths):
            nbytes = _packed_bytes(*matrices)
            yield Replacement(paths, nbytes, lambda device: self.projections(device, *matrices))

    def mlp(self, path: str) -> Iterator[Replacement]:
        children = self.modules[path].children()
        act_fn = next((x for x in children if type(x).__name__ in _ACTIVATIONS), None)
        paths = [f"{path}.{name}_proj" for name in ("gate", "up", "down")]
        if act_fn is not None and (matrices := self.take(paths)):
            gate, up, down = matrices
            activation = _ACTIVATIONS[type(act_fn).__name__]

            def build(device: torch.device) -> list[nn.Module]:
                halves = self.projections(device, gate, up, activation=activation)
                # To keep a caller's tensors for that would hold the weights twice.
                keeps = not (_given_tensors(gate) or _given_tensors(up))
                apart = partial(Linear, gate, up, device=device, **self.common) if keeps else None
                return [_adapters.GatedMlp(halves, act_fn, self.linear(device, down), apart)]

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
        originals = [self.modules[path] for path in paths]

        def build(device: torch.device) -> list[nn.Module]:
            linear = self.linear(device, matrix) if not all(map(_is_embedding, originals)) else None
            first: _adapters.Embedding | None = None
            made: list[nn.Module] = []
            for original in originals:
                if linear is not None and not _is_embedding(original):
                    made.append(linear)
                    continue
                scale = getattr(original, "embed_scale", None)
                kind = _adapters.Embedding if scale is None else _adapters.ScaledEmbedding
                source = first if linear is None else linear
                if source is None:
                    table = first = kind(matrix, dtype=self.dtype, device=device)
                else:
                    table = kind.sharing(source)
                if isinstance(table, _adapters.ScaledEmbedding) and scale is not None:
                    table.set_scale(scale)
                made.append(table)
            return made

        return Replacement(paths, _packed_bytes(matrix), build)

    def single(self, path: str, *matrices: Matrix) -> Replacement:
        nbytes = _packed_bytes(*matrices)
        return Replacement([path], nbytes, lambda device: [self.linear(device, *matrices)])


def plan(model: nn.Module, layers: Mapping[str, Layer], options: Options) -> list[Replacement]:
    """Checks every layer against the model. It needs no GPU and reads no weight."""
    planner = _Planner(model, {k: x for k, x in layers.items() if isinstance(x, Matrix)}, options)
    for path, layer in layers.items():
        if not path or path not in planner.modules:
            raise ArgumentError(f"{path!r}: the model has no such submodule")
        if isinstance(layer, Matrix | tuple):
            _check_fit(path, planner.modules[path], _members(layer))
        elif not isinstance(layer, Block):
            raise ArgumentError(f"{path}: expected a Matrix or a Block, got {type(layer).__name__}")
    blocks: dict[int, tuple[Block, list[str]]] = {}
    for path, layer in layers.items():
        if isinstance(layer, Block):
            blocks.setdefault(id(layer), (layer, []))[1].append(path)
    planned = [planner.block(block, *paths) for block, paths in blocks.values()]
    planned += [planner.single(path, *x) for path, x in layers.items() if isinstance(x, tuple)]
    planned += planner.joined() if options.join else []
    for path in list(planner.left):
        if path in planner.left and _is_embedding(planner.modules[path]):
            planned.append(planner.embedding(path))
    return planned + [planner.single(path, matrix) for path, matrix in planner.left.items()]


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
    planned = plan(model, layers, Options(dtype, max_tokens, join))
    gpu = _gpu.open_gpu(device)
    for replacement in planned:
        replacement.install(model, replacement.build(gpu.device))
    gpu.release_staging()
    guard_loading(model)
