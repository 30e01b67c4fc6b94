"""Times the host's part of an eager call of one token, beside torch.nn.functional.linear.

Calls are enqueued in runs too short to fill the GPU's queue, so nothing waits for a kernel. The
candidates take turns, and each figure is the median run over its calls, in microseconds.
"""

import statistics
import time
from collections.abc import Callable

import mircuda
import torch
from engines import random_matrix
from layers import DTYPE, Shape
from measure import GPU, check, random_layer
from torch.nn.functional import linear

SHAPES = (Shape(4096, 4096), Shape(2048, 512))
RUNS, CALLS = 51, 200


def call_us(call: Callable[[], object]) -> float:
    torch.cuda.synchronize()
    start = time.perf_counter()
    for _ in range(CALLS):
        call()
    return (time.perf_counter() - start) / CALLS * 1e6


def time_shape(shape: Shape) -> dict[str, float]:
    plain = torch.nn.Linear(*shape, bias=False, dtype=DTYPE, device=GPU)
    packed = mircuda.Linear(random_matrix(shape), max_tokens=1)
    check(shape, packed)
    inputs, weight = random_layer(shape).random_input(1), plain.weight
    calls = {
        "F.linear": lambda: linear(inputs, weight),
        "nn.Linear": lambda: plain(inputs),
        "mircuda.Linear": lambda: packed(inputs),
        "its forward": lambda: packed.forward(inputs),
    }
    runs = [{name: call_us(call) for name, call in calls.items()} for _ in range(RUNS)]
    return {name: statistics.median(run[name] for run in runs) for name in calls}


if __name__ == "__main__":
    with torch.no_grad():
        for shape in SHAPES:
            print(shape, *(f"{name} {us:.2f}" for name, us in time_shape(shape).items()), sep="   ")
