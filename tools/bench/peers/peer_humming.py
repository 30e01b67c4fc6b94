"""Humming, from the humming-kernels package. Written against release 0.1.22."""

import json
from collections.abc import Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from itertools import product
from typing import Any

import humming
import torch
from humming.config import LayerConfig
from humming.forward import humming_forward
from humming.jit.compiler import NVRTCCompiler
from humming.kernel.humming import HummingKernel
from humming.schema import HummingInputSchema, HummingWeightSchema
from humming.transform import prepare_layer_config, transform_humming_tensors
from humming.tune import get_heuristics_config
from humming.utils.cpu import get_parallel_build_workers
from layers import (
    DTYPE,
    GROUP,
    ExpertKernel,
    Fp4Layer,
    Int4Layer,
    Kernel,
    LayerType,
    Peer,
    RowScaledLayer,
    Shape,
    Weights,
    pack_rows,
)

INDEXED = '{"gemm_type": "indexed"}'
SCHEMAS: dict[str, dict[str, Any]] = {
    "int4": {
        "b_dtype": humming.dtypes.uint4,
        "weight_scale_group_size": GROUP,
        "has_zero_point": True,
    },
    "mxfp4": {
        "b_dtype": humming.dtypes.float4e2m1,
        "bs_dtype": humming.dtypes.float8e8m0,
        "weight_scale_group_size": 32,
    },
    "nvfp4": {
        "b_dtype": humming.dtypes.float4e2m1,
        "bs_dtype": humming.dtypes.float8e4m3,
        "weight_scale_group_size": 16,
        "weight_scale_2_type": "tensor",
    },
    "int8": {"b_dtype": humming.dtypes.uint8},
    "fp8": {"b_dtype": humming.dtypes.float8e4m3},
}


@cache
def layer_config(
    shape: Shape, experts: int | None = None, schema: str = "int4", activations: str | None = None
) -> LayerConfig:
    return prepare_layer_config(
        shape_n=shape.n,
        shape_k=shape.k,
        weight_schema=HummingWeightSchema(**SCHEMAS[schema]),
        input_schema=HummingInputSchema(a_dtype=getattr(humming.dtypes, activations))
        if activations
        else None,
        num_experts=experts,
        torch_dtype=DTYPE,
    )


def tunings(config: LayerConfig, tokens: int) -> dict[str, str]:
    """Humming's own choice of kernel, and the same with dependent launch, as JSON by column name.

    A call without a tuning runs the former too, but first builds kernels for every token count.
    """
    default = get_heuristics_config(config, shape_m=tokens)
    settings = {"humming": default}
    if config.sm_version >= 90:
        settings["humming-pdl"] = default | {"use_pdl": True}
    return {name: json.dumps(tuning) for name, tuning in settings.items()}


def expert_tuning(config: LayerConfig, slots: int, pdl: bool) -> dict[str, Any]:
    tuning: dict[str, Any] = get_heuristics_config(config, shape_m=slots, gemm_type="indexed")
    return tuning | ({"use_pdl": True} if pdl else {})


def build_in_parallel(builds: Iterable[tuple[str, Any, str]]) -> None:
    """Each is the JSON of a layer, of its kind of product and of a tuning."""
    with ThreadPoolExecutor(get_parallel_build_workers()) as pool:
        for layer, kind, tuning in builds:
            pool.submit(HummingKernel.prepare_kernels, layer, kind, tuning)
    NVRTCCompiler.shutdown_workers()


def tensors_of(layer: Int4Layer) -> Weights:
    codes, zeros = layer.packed()
    return {"weight": codes, "weight_scale": layer.scales, "zero_point": zeros}


class Dense(Peer[LayerType]):
    version = humming.__version__
    schema: str
    activations: str | None = None  # the type that each token is rounded to

    def __init__(self) -> None:
        # Kernels that split K leave these zeroed, so calls on one stream can share them.
        count = humming.ops.get_stream_k_locks_numel()
        self.locks = torch.zeros(count, dtype=torch.int32, device="cuda")

    def config(self, shape: Shape) -> LayerConfig:
        return layer_config(shape, schema=self.schema, activations=self.activations)

    def compile(self, shapes: Sequence[Shape], token_counts: Sequence[int]) -> None:
        builds = set()
        for shape, tokens in product(shapes, token_counts):
            # A case that fails here fails again when it is timed, and is reported then.
            with suppress(Exception):
                config = self.config(shape)
                builds |= {(config.to_str(), None, x) for x in tunings(config, tokens).values()}
        build_in_parallel(builds)

    def kernels(self, shape: Shape, tokens: int) -> dict[str, Kernel]:
        config = self.config(shape)

        def kernel(tuning: str) -> Kernel:
            return lambda inputs, weights: humming_forward(
                config, inputs, **weights, locks=self.locks, tuning_config=tuning
            )

        return {name: kernel(tuning) for name, tuning in tunings(config, tokens).items()}


class HummingMxfp4(Dense[Fp4Layer]):
    schema = "mxfp4"

    def pack(self, layer: Fp4Layer) -> Weights:
        tensors = {"weight": pack_rows(layer.codes), "weight_scale": layer.scales}
        if "weight_scale_2_type" in SCHEMAS[self.schema]:
            tensors["weight_scale_2"] = torch.tensor([layer.factor], device=layer.codes.device)
        weights: Weights = transform_humming_tensors(self.config(layer.shape), tensors)
        return weights


class HummingNvfp4(HummingMxfp4):
    schema = "nvfp4"


class HummingMxfp4Fp8(HummingMxfp4):
    activations = "float8e4m3"


class HummingFp8(Dense[RowScaledLayer]):
    schema = "fp8"
    activations = "float8e4m3"

    def pack(self, layer: RowScaledLayer) -> Weights:
        codes = layer.codes.view(torch.uint8)
        if self.schema == "int8":  # it counts from the lowest
            codes = codes ^ 0x80
        tensors = {"weight": codes.view(torch.int32), "weight_scale": layer.scales.to(DTYPE)}
        weights: Weights = transform_humming_tensors(self.config(layer.shape), tensors)
        return weights


class HummingInt8(HummingFp8):
    schema = activations = "int8"


class Humming(Dense[Int4Layer]):
    schema = "int4"

    def compile_experts(self, shapes: Sequence[Shape], experts: int, slots: int) -> None:
        configs = [layer_config(shape, experts) for shape in shapes]
        build_in_parallel(
            (config.to_str(), INDEXED, json.dumps(expert_tuning(config, slots, pdl)))
            for config, pdl in product(configs, (False, True))
        )

    def pack(self, layer: Int4Layer) -> Weights:
        weights: Weights = transform_humming_tensors(self.config(layer.shape), tensors_of(layer))
        return weights

    def pack_experts(self, layer: Int4Layer, experts: int) -> Weights:
        """A bank in which every expert is a copy of the layer."""
        stacks = {name: torch.stack([x] * experts) for name, x in tensors_of(layer).items()}
        weights: Weights = transform_humming_tensors(layer_config(layer.shape, experts), stacks)
        return weights

    def expert_kernel(self, shape: Shape, experts: int, slots: int, pdl: bool) -> ExpertKernel:
        """For one token. Its slots are sorted ahead of time, which spares Humming a launch."""
        config = layer_config(shape, experts)
        tuning = expert_tuning(config, slots, pdl)
        tuning_json = json.dumps(tuning)
        # Each slot has a block of rows to itself, padded with an index that is out of range.
        rows = torch.full((slots, tuning["block_shape"][0]), slots, dtype=torch.int32)
        rows[:, 0] = torch.arange(slots)
        rows = rows.flatten().to(self.locks.device)
        row_count = rows.new_tensor(len(rows))
        return lambda inputs, ids, weights: humming_forward(
            config,
            inputs,
            **weights,
            sorted_ids=rows,
            expert_ids=ids,
            num_tokens_padded=row_count,
            top_k=slots // len(inputs),
            locks=self.locks,
            compute_config=INDEXED,
            tuning_config=tuning_json,
        )


class HummingInt4Fp8(Humming):
    activations = "float8e4m3"


class HummingInt4Int8(Humming):
    activations = "int8"
