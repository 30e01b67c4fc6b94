"""Times vLLM's offline engine with --quantization mircuda, beside vLLM's own kernels.

Both packages must be installed. The checkpoint has random weights. Engines run one after another.
mircuda-fp8 and mircuda-int8 round a prompt's activations to that type, as W4A8 does.

  start s      making the engine, with whatever the caches on disk hold
  batch N      tokens a second of greedy decoding after prompts of 128 tokens, median of 3
  prefill ms   one prompt of 2,048 tokens, median of 3
  apart        the mean distance of the best log-probabilities from the first engine's, in a mixed
               batch of prompts and decodes that is forced to the same tokens
"""

import argparse
import os
import random
import statistics
import sys
import time
from collections import Counter
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

from geometries import MODELS
from results import Results


def plugin(**options: object) -> dict[str, Any]:
    return {"quantization": "mircuda", "additional_config": {"mircuda": options}}


ENGINES: dict[str, dict[str, Any]] = {
    "default": {},
    **{x: {"linear_backend": x, "moe_backend": x} for x in ("marlin", "humming")},
    "mircuda": plugin(),
    **{f"mircuda-{x}": plugin(activations=x) for x in ("fp8", "int8")},
    "unfused": plugin(fusion=False),
}
BATCHES, PROMPT, SETTLED, GENERATED, PREFILL, CALLS = (1, 8, 64), 128, 8, 88, 2048, 3
# The lengths of each request's prompt and answer. They end apart, so batches have many sizes.
MIXED = ((700, 6), (33, 24), (1, 12), (1500, 9), (250, 18), (17, 21), (128, 15))
FORCED_TOKEN = 77
# With less, all requests soon give one token, and a batch reads far too few experts.
EMBEDDING_GAIN = 4000
OPTIONS = {
    "skip_tokenizer_init": True,
    "enable_prefix_caching": False,
    "max_model_len": PREFILL + 64,
    "max_num_batched_tokens": PREFILL,
    "max_num_seqs": max(BATCHES),
}

LogProbs = list[dict[int, float]]  # the best tokens at each step


def prompt(length: int, seed: int) -> dict[str, list[int]]:
    return {"prompt_token_ids": random.Random(seed).choices(range(100, 4000), k=length)}


def greedy(tokens: int, **more: Any) -> Any:
    from vllm import SamplingParams

    return SamplingParams(
        temperature=0, max_tokens=tokens, ignore_eos=True, detokenize=False, **more
    )


def log_probabilities(llm: Any) -> LogProbs:
    prompts = [prompt(length, length) for length, _ in MIXED]
    forced = [greedy(tokens, logprobs=10, allowed_token_ids=[FORCED_TOKEN]) for _, tokens in MIXED]
    answers = (x.outputs[0] for x in llm.generate(prompts, forced, use_tqdm=False))
    return [{id: x.logprob for id, x in step.items()} for one in answers for step in one.logprobs]


def distance(first: LogProbs, second: LogProbs) -> float:
    steps = zip(first, second, strict=True)
    return statistics.mean(abs(a[id] - b[id]) for a, b in steps for id in a.keys() & b.keys())


def decode_rate(engine: Any, batch: int) -> float:
    """Counts only while all requests are decoding."""
    lengths: Counter[str] = Counter()
    marks, tag = [], time.monotonic_ns()
    engine.sleep(level=0)  # or the first request may end before the last is added
    for index in range(batch):
        engine.add_request(f"{tag}-{index}", prompt(PROMPT, index), greedy(GENERATED))
    engine.wake_up(tags=["scheduling"])
    while engine.has_unfinished_requests():
        lengths |= Counter({x.request_id: len(x.outputs[0].token_ids) for x in engine.step()})
        if len(lengths) == batch and all(SETTLED <= x < GENERATED - 1 for x in lengths.values()):
            marks.append((time.perf_counter(), lengths.total()))
    return (marks[-1][1] - marks[0][1]) / (marks[-1][0] - marks[0][0])


def prefill_ms(llm: Any) -> float:
    request, start = prompt(PREFILL, 0), time.perf_counter()
    llm.generate(request, greedy(1), use_tqdm=False)
    return 1000 * (time.perf_counter() - start)


def speeds(llm: Any) -> list[float]:
    rates = [[decode_rate(llm.llm_engine, batch) for _ in range(CALLS)] for batch in BATCHES]
    return [*map(statistics.median, [*rates, [prefill_ms(llm) for _ in range(CALLS)]])]


def time_engine(folder: str, engine: str) -> tuple[list[float], LogProbs]:
    from vllm import LLM

    start = time.perf_counter()
    llm = LLM(folder, **OPTIONS, **ENGINES[engine])
    try:
        seconds, answers = time.perf_counter() - start, log_probabilities(llm)
        return [seconds, *speeds(llm)], answers
    finally:
        llm.llm_engine.engine_core.shutdown()


def write(folder: str, model: str, format: str) -> None:
    # Importing transformers may start CUDA, which the parent process must not.
    from checkpoints import write_checkpoint

    write_checkpoint(Path(folder), MODELS[model], EMBEDDING_GAIN, format)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", choices=MODELS, action="append", help="default: all")
    parser.add_argument("--engine", choices=ENGINES, action="append", help="default: all")
    parser.add_argument(
        "--format",
        choices=("awq", "fp8"),
        default="awq",
        help="int4 in groups (the default), or FP8 with a scale for each row and each token",
    )
    arguments = parser.parse_args()
    from measure import in_own_process

    os.environ.setdefault("VLLM_NO_USAGE_STATS", "1")
    os.environ.setdefault("VLLM_LOGGING_LEVEL", "WARNING")
    results = Results()
    columns = ("start s", *(f"batch {x}" for x in BATCHES), "prefill ms", "apart")
    print(f"{'model':<16}{'engine':<13}", *(f"{x:>11}" for x in columns), sep="", flush=True)
    for model in arguments.model or MODELS:
        with TemporaryDirectory() as folder:
            in_own_process(write, folder, model, arguments.format)
            first: LogProbs = []
            for engine in arguments.engine or ENGINES:
                with results.attempt(f"{model} on {engine}"):
                    figures, answers = in_own_process(time_engine, folder, engine)
                    first = first or answers
                    cells = "".join(f"{x:11.1f}" for x in figures)
                    print(
                        f"{model:<16}{engine:<13}{cells}{distance(first, answers):11.4f}",
                        flush=True,
                    )
    for failure in results.failures:
        print(f"FAILED {failure}")
    return 1 if results.failures else 0


if __name__ == "__main__":
    sys.exit(main())
