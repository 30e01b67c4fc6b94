"""Checks and times mircuda and its peers."""

import csv
import math
import multiprocessing
import pkgutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable, Sequence
from concurrent.futures import ProcessPoolExecutor
from dataclasses import dataclass
from functools import cache
from itertools import pairwise
from typing import TypeVar

import torch
from layers import (
    DTYPE,
    ROUNDED_MAX_ERROR,
    ExpertKernel,
    Fp8Layer,
    Head,
    Int4Layer,
    Int8Layer,
    Kernel,
    Layer,
    Mxfp4Layer,
    Nvfp4Layer,
    Peer,
    RowScaledLayer,
    Shape,
    Weights,
)
from results import OWN_COLUMNS, Results, Timing, with_context
from torch import Tensor

Result = TypeVar("Result")
LLAMA_SHAPES = "4096x4096 4096x28672 14336x4096"


@dataclass(frozen=True)
class Operation:
    layer: type[Layer]
    peers: dict[str, str]  # imported on use, since a peer need not be installed
    shapes: str  # the defaults
    tokens: str
    bench: str = ""  # the arguments of `mircuda bench`, if not just the operation's name
    max_error: float = 0  # if not the layer's


def fp4_operation(layer: type[Layer], humming: str, name: str) -> Operation:
    peers = {"cublas": "peer_torch:Cublas", "humming": f"peer_humming:{humming}"}
    return Operation(layer, peers, LLAMA_SHAPES, "1,16,256,4096", f"linear --format {name}")


def rounding_operation(
    layer: type[Layer], humming: str, arguments: str, **more_peers: str
) -> Operation:
    peers = {"cublas": "peer_torch:Cublas", "humming": f"peer_humming:{humming}", **more_peers}
    bench = f"linear {arguments}"
    return Operation(layer, peers, LLAMA_SHAPES, "256,4096", bench, ROUNDED_MAX_ERROR)


OPERATIONS = {
    "linear": Operation(
        Int4Layer,
        {
            "cublas": "peer_torch:Cublas",
            "int4pack": "peer_torch:Int4Pack",
            "humming": "peer_humming:Humming",
        },
        "4096x4096 4096x6144 4096x28672 14336x4096 8192x57344 28672x8192 2048x512 896x4864",
        "1,16,64,256,4096",
    ),
    "fp8": Operation(
        Fp8Layer,
        {
            "cublas": "peer_torch:Cublas",
            "scaled_mm": "peer_torch:ScaledMm",
            "scaled_mm-compiled": "peer_torch:ScaledMmCompiled",
        },
        "7168x2112 7168x4096 2048x7168 16384x7168",
        "1,16,64,128,4096",
    ),
    "mxfp4": fp4_operation(Mxfp4Layer, "HummingMxfp4", "mxfp4"),
    "nvfp4": fp4_operation(Nvfp4Layer, "HummingNvfp4", "nvfp4"),
    "int4-fp8": rounding_operation(Int4Layer, "HummingInt4Fp8", "--activations fp8"),
    "int4-int8": rounding_operation(Int4Layer, "HummingInt4Int8", "--activations int8"),
    "mxfp4-fp8": rounding_operation(
        Mxfp4Layer, "HummingMxfp4Fp8", "--format mxfp4 --activations fp8"
    ),
    "int8-int8": rounding_operation(
        Int8Layer,
        "HummingInt8",
        "--bits 8 --group -1 --activations int8",
        int_mm="peer_torch:IntMm",
    ),
    "fp8-fp8": rounding_operation(
        RowScaledLayer,
        "HummingFp8",
        "--format fp8 --group -1 --activations fp8",
        scaled_mm="peer_torch:ScaledMmByRow",
        alone="peer_torch:ScaledMmAlone",
    ),
    "head": Operation(Head, {"cublas": "peer_torch:CublasArgmax"}, "4096x128256 2816x262144", "1"),
}

GPU = torch.device("cuda")
COLD_BYTES = 200 << 20  # several times the L2 cache
MIN_REPLAY_US = 2000  # long enough that launching the graph does not count
REPLAYS = 7


def open_peer(op: str, name: str) -> Peer[Layer]:
    peer: Peer[Layer] = pkgutil.resolve_name(OPERATIONS[op].peers[name])()
    return peer


def cold_copies(weights: Weights) -> list[Weights]:
    count = math.ceil(COLD_BYTES / sum(tensor.nbytes for tensor in weights.values()))
    return [own_copy(weights) for _ in range(count)]


def checked_error(layer: Layer, output: Tensor, expected: Tensor, limit: float = 0) -> float:
    error, limit = layer.error(output, expected), limit or layer.MAX_ERROR
    if not error <= limit:
        raise ValueError(f"expected a relative error within {limit}, got {error:.3g}")
    return error


@cache
def random_layer(shape: Shape) -> Int4Layer:
    """Layers of one shape are copies: what counts for the time is that each has its own memory."""
    return Int4Layer.random(shape, GPU)


def check(shape: Shape, run: Callable[[Tensor], Tensor], tokens: int = 1) -> None:
    layer = random_layer(shape)
    inputs = layer.random_input(tokens)
    checked_error(layer, run(inputs), layer.reference(inputs))


def random_values(*shape: int) -> Tensor:
    return torch.empty(shape, dtype=DTYPE, device=GPU).normal_(std=0.02)


def own_copy(weights: Weights) -> Weights:
    return {name: tensor.clone() for name, tensor in weights.items()}


def check_experts(
    shape: Shape, kernel: ExpertKernel, bank: Weights, experts: int, slots: int, rows: int
) -> None:
    """The bank has copies of the shape's random layer."""
    ids = torch.randperm(experts, device=GPU)[:slots].int()
    check(shape, lambda inputs: kernel(inputs, ids, bank)[-rows:], rows)


def replay_us(enqueue: Callable[[], object]) -> float:
    """The median time of a graph of this work."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        enqueue()
    # Replays are queued back to back, and the one before the first event warms up.
    events = []
    for _ in range(REPLAYS + 1):
        graph.replay()
        events.append(torch.cuda.Event(enable_timing=True))
        events[-1].record()
    torch.cuda.synchronize()
    milliseconds: list[float] = [start.elapsed_time(end) for start, end in pairwise(events)]
    return 1000 * statistics.median(milliseconds)


def call_us(kernel: Kernel, inputs: Tensor, copies: list[Weights]) -> float:
    def call_each(calls: list[Weights]) -> None:
        for weights in calls:
            kernel(inputs, weights)

    total = replay_us(lambda: call_each(copies))
    rounds = math.ceil(MIN_REPLAY_US / total)
    if rounds > 1:
        total = replay_us(lambda: call_each(copies * rounds))
    return total / (len(copies) * rounds)


def time_layer(op: str, peer: Peer[Layer], layer: Layer, token_counts: Sequence[int]) -> Results:
    results = Results()
    shape = layer.shape
    copies = cold_copies(peer.pack(layer))
    for tokens in token_counts:
        inputs = layer.random_input(tokens)
        expected = layer.reference(inputs)
        for column, kernel in peer.kernels(shape, tokens).items():
            case = f"{column} at {shape}, tokens {tokens}"
            with results.attempt(case):
                output = kernel(inputs, copies[0])
                error = checked_error(layer, output, expected, OPERATIONS[op].max_error)
                us = call_us(kernel, inputs, copies)
                print(f"{case}: {us:.2f} us, error {error:.1e}", file=sys.stderr)
                results.timings.append(
                    Timing(op, str(shape), tokens, column, us, peer.version, error)
                )
    return results


def time_peer_here(
    op: str, name: str, shapes: Sequence[Shape], token_counts: Sequence[int]
) -> Results:
    start = time.monotonic()
    peer = open_peer(op, name)
    device = torch.device("cuda", torch.cuda.current_device())
    peer.compile(shapes, token_counts)
    print(f"{name}: ready after {time.monotonic() - start:.1f} s", file=sys.stderr)

    results = Results()
    for shape in shapes:
        with results.attempt(f"{name} at {shape}"):
            torch.manual_seed(0)
            layer = OPERATIONS[op].layer.random(shape, device)
            results.extend(time_layer(op, peer, layer, token_counts))
    return results


def in_own_process(function: Callable[..., Result], *arguments: object) -> Result:
    """For each peer, since a faulting kernel ruins the CUDA context.

    Forking saves importing PyTorch again, and works as long as this process never uses CUDA.
    """
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as process:
        return process.submit(function, *arguments).result()


def time_peer(op: str, name: str, shapes: Sequence[Shape], token_counts: Sequence[int]) -> Results:
    return in_own_process(time_peer_here, op, name, shapes, token_counts)


def time_mircuda(
    op: str,
    program: str,
    shapes: Sequence[object],
    token_counts: Sequence[int],
    contexts: Sequence[int] = (),
) -> Results:
    bench = (OPERATIONS[op].bench if op in OPERATIONS else "") or op
    command = [
        program,
        "bench",
        *bench.split(),
        "--tokens",
        ",".join(map(str, token_counts)),
        "--csv",
    ]
    command += ["--shape", ",".join(map(str, shapes))]
    if contexts:
        command += ["--context", ",".join(map(str, contexts))]
    process = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=False)
    results = Results()
    for row in csv.DictReader(process.stdout.splitlines()):
        case = (op, with_context(row["shape"], row.get("context")), int(row["tokens"]))
        results.timings += [Timing(*case, name, float(row[f"{name}_us"])) for name in OWN_COLUMNS]
    if process.returncode != 0:
        results.failures.append(f"mircuda: {program} exited with status {process.returncode}")
    return results
