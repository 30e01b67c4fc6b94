"""Humming, from the humming-kernels package. Written against release 0.1.22."""

import json
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from functools import cache
from itertools import product

import humming
import torch
from humming.config import LayerConfig
from humming.forward import humming_forward
from humming.jit.compiler import NVRTCCompiler
from humming.kernel.humming import HummingKernel
from humming.schema import HummingWeightSchema
from humming.transform import prepare_layer_config, transform_humming_tensors
from humming.tune import get_heuristics_config
from humming.utils.cpu import get_parallel_build_workers
from layers import DTYPE, GROUP, Int4Layer, Kernel, Peer, Shape, Weights
from torch import Tensor


@cache
def layer_config(shape: Shape) -> LayerConfig:
    schema = HummingWeightSchema(
        b_dtype=humming.dtypes.uint4, weight_scale_group_size=GROUP, has_zero_point=True
    )
    return prepare_layer_config(
        shape_n=shape.n, shape_k=shape.k, weight_schema=schema, torch_dtype=DTYPE
    )


def tunings(shape: Shape, tokens: int) -> dict[str, str]:
    """Humming's own choice of kernel, and the same with dependent launch, as JSON by column name.

    A call without a tuning runs the former too, but first builds kernels for every token count.
    """
    default = get_heuristics_config(layer_config(shape), shape_m=tokens)
    settings = {"humming": default}
    if layer_config(shape).sm_version >= 90:
        settings["humming-pdl"] = default | {"use_pdl": True}
    return {name: json.dumps(tuning) for name, tuning in settings.items()}


def pack_rows(nibbles: Tensor) -> Tensor:
    """Eight values to a word, the first in the lowest bits."""
    pairs = nibbles[:, 0::2] | nibbles[:, 1::2] << 4
    return pairs.flatten().view(torch.int32).view(len(nibbles), -1)


class Humming(Peer[Int4Layer]):
    version = humming.__version__

    def __init__(self) -> None:
        # Kernels that split K leave these zeroed, so calls on one stream can share them.
        count = humming.ops.get_stream_k_locks_numel()
        self.locks = torch.zeros(count, dtype=torch.int32, device="cuda")

    def compile(self, shapes: Sequence[Shape], token_counts: Sequence[int]) -> None:
        builds = set()
        for shape, tokens in product(shapes, token_counts):
            # A case that fails here fails again when it is timed, and is reported then.
            with suppress(Exception):
                layer = layer_config(shape).to_str()
                builds |= {(layer, tuning) for tuning in tunings(shape, tokens).values()}
        with ThreadPoolExecutor(get_parallel_build_workers()) as pool:
            for layer, tuning in builds:
                pool.submit(HummingKernel.prepare_kernels, layer, tuning_config=tuning)
        NVRTCCompiler.shutdown_workers()

    def pack(self, layer: Int4Layer) -> Weights:
        tensors = {
            "weight": pack_rows(layer.codes),
            "weight_scale": layer.scales,
            "zero_point": pack_rows(layer.zeros.T).T.contiguous(),
        }
        weights: Weights = transform_humming_tensors(layer_config(layer.shape), tensors)
        return weights

    def kernels(self, shape: Shape, tokens: int) -> dict[str, Kernel]:
        def kernel(tuning: str) -> Kernel:
            return lambda inputs, weights: humming_forward(
                layer_config(shape), inputs, **weights, locks=self.locks, tuning_config=tuning
            )

        return {name: kernel(tuning) for name, tuning in tunings(shape, tokens).items()}
