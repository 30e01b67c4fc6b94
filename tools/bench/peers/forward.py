"""Times decoding of one sequence in transformers, eagerly and as a CUDA graph, in tokens a second.

Weights are random: bf16, or int4 in groups of 128 with zero points. A step is a forward pass over a
static cache and an arg-max. Each engine's layers are checked against the dequantized product first.

  mircuda            as from_pretrained sets a model up
  mircuda-unjoined   without joining q, k and v or gate and up, like the peers
  bf16               transformers itself; bf16-grouped runs experts with grouped_mm
  int4pack, humming  the peers of `python3 tools/bench/peers`; humming-pdl has dependent launch

Needs mircuda[transformers], and for Humming `pip install humming-kernels`. Whatever is missing or
fails is listed under the table and makes the exit status 1; the rest is still timed.
"""

import argparse
import statistics
import sys
import time
from collections.abc import Callable
from typing import Any

import torch
from geometries import MODELS
from measure import in_own_process
from results import Results

COMMON_ENGINES = ["mircuda", "mircuda-unjoined", "bf16", "humming", "humming-pdl"]
ENGINES = {
    "llama-3.1-8b": [*COMMON_ENGINES, "int4pack"],
    "qwen3-30b-a3b": [*COMMON_ENGINES, "bf16-grouped"],
}
CACHE_TOKENS = 256
ROUNDS, ROUND_TOKENS, WARM_UP_TOKENS = 5, 10, 3


class Decoder:
    """Keeps all its state on the GPU, so that a step can be captured."""

    def __init__(self, model: Any) -> None:
        from transformers import StaticCache

        self.model = model
        self.cache = StaticCache(model.config, CACHE_TOKENS)
        self.places = torch.arange(CACHE_TOKENS, device=model.device).view(1, 1, 1, -1)
        self.token, self.position = (self.places.new_zeros(1, 1) for _ in range(2))

    def step(self) -> None:
        self.logits = self.model(
            self.token,
            position_ids=self.position,
            attention_mask=self.places <= self.position,
            past_key_values=self.cache,
        ).logits
        self.token.copy_(self.logits.argmax(-1))
        self.position += 1

    def tokens_a_second(self, step: Callable[[], None]) -> float:
        def seconds(tokens: int) -> float:
            start = time.perf_counter()
            for _ in range(tokens):
                step()
            torch.cuda.synchronize()
            return time.perf_counter() - start

        seconds(WARM_UP_TOKENS)
        median = statistics.median(seconds(ROUND_TOKENS) for _ in range(ROUNDS))
        if not self.logits.isfinite().all():
            raise ValueError("expected finite logits")
        return ROUND_TOKENS / median


def time_engine(model_name: str, engine: str) -> tuple[float, float, float]:
    """Tokens a second, eager and as a graph, and the GiB of GPU memory in use."""
    # Importing transformers may start CUDA, which the parent process must not.
    from engines import build_model

    torch.manual_seed(0)
    decoder = Decoder(build_model(MODELS[model_name], engine))
    with torch.no_grad():
        eager = decoder.tokens_a_second(decoder.step)
        graph = torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            decoder.step()
        return eager, decoder.tokens_a_second(graph.replay), torch.cuda.memory_allocated() / 2**30


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    engines = sorted({engine for names in ENGINES.values() for engine in names})
    parser.add_argument("--model", choices=MODELS, action="append", help="default: all")
    parser.add_argument("--engine", choices=engines, action="append", help="default: all")
    arguments = parser.parse_args()
    results = Results()
    print(f"{'model':<15}{'engine':<18}{'eager':>8}{'graph':>8}{'GiB':>8}", flush=True)
    for model in arguments.model or MODELS:
        for engine in (x for x in ENGINES[model] if x in (arguments.engine or engines)):
            with results.attempt(f"{engine} on {model}"):
                cells = "".join(f"{x:8.1f}" for x in in_own_process(time_engine, model, engine))
                print(f"{model:<15}{engine:<18}{cells}", flush=True)
    for failure in results.failures:
        print(f"FAILED {failure}")
    return 1 if results.failures else 0


if __name__ == "__main__":
    sys.exit(main())
