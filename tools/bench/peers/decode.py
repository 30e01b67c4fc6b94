"""Times mircuda.from_pretrained(folder).generate(ids, max_new_tokens=256) on one sequence.

The checkpoint is random int4 in groups of 128, with a bf16 head; gpt-oss has MXFP4 experts and is
otherwise bf16, as released. It goes into a temporary folder (17 GB for the largest; see TMPDIR).
Every call has a prompt of a length not seen before.

  greedy    no other argument
  sampled   do_sample=True, temperature=0.7, top_k=50, top_p=0.9
  penalty   the same with repetition_penalty=1.05, which needs all logits
  eager     disable_compile=True, which is transformers' own loop, on fewer tokens

`prompt ms` is a whole call for one token. `decode` is the tokens a second after that one, and
`whole` those of the entire call. Each is the median of a few calls. Granite stands for the families
that have no chain of mircuda's calls. Run it twice to see the first call with a warm kernel cache.
"""

import argparse
import statistics
import sys
import time
from itertools import count
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import geometries
import torch
from measure import in_own_process
from results import Results

MODELS = geometries.MODELS | {
    "granite-3.3-8b": geometries.MODELS["llama-3.1-8b"]
    | {
        "model_type": "granite",
        "vocab_size": 49159,
        "intermediate_size": 12800,
        "num_hidden_layers": 40,
        "tie_word_embeddings": True,
    },
    # transformers' defaults are those of gpt-oss-120b.
    "gpt-oss-20b": {
        "model_type": "gpt_oss",
        "num_hidden_layers": 24,
        "num_local_experts": 32,
        "max_position_embeddings": 131072,
    },
}
SAMPLED = {"do_sample": True, "temperature": 0.7, "top_k": 50, "top_p": 0.9}
MODES: dict[str, dict[str, Any]] = {
    "greedy": {},
    "sampled": SAMPLED,
    "penalty": SAMPLED | {"repetition_penalty": 1.05},
    "eager": {"disable_compile": True, "max_new_tokens": 12},
}
NEW_TOKENS, CALLS = 256, 3


class Timer:
    def __init__(self, model: Any, prompt: int) -> None:
        self.model, self.lengths = model, count(prompt)

    def call(self, **options: Any) -> tuple[float, int]:
        """The seconds, and the new tokens."""
        ids = torch.randint(self.model.config.vocab_size, (1, next(self.lengths)))
        ids = ids.to(self.model.device)
        start = time.perf_counter()
        output = self.model.generate(ids, **{"max_new_tokens": NEW_TOKENS} | options).cpu()
        return time.perf_counter() - start, output.shape[1] - ids.shape[1]

    def row(self, **options: Any) -> str:
        one = options | {"max_new_tokens": 1}
        prompt = statistics.median(self.call(**one)[0] for _ in range(CALLS))
        calls = [self.call(**options) for _ in range(CALLS)]
        decode = statistics.median((tokens - 1) / (seconds - prompt) for seconds, tokens in calls)
        whole = statistics.median(tokens / seconds for seconds, tokens in calls)
        return f"{1000 * prompt:11.1f}{decode:9.1f}{whole:9.1f}"


def load(name: str) -> Any:
    # Importing transformers may start CUDA, which the parent process must not.
    import mircuda
    from checkpoints import write_checkpoint

    torch.manual_seed(0)
    with TemporaryDirectory() as folder:
        write_checkpoint(Path(folder), MODELS[name])
        return mircuda.from_pretrained(folder, progress=False)


def report(name: str, timer: Timer, modes: list[str]) -> None:
    first, second = (timer.call()[0] for _ in range(2))
    for mode in modes:
        print(f"{name:<16}{mode:<9}{timer.row(**MODES[mode])}", flush=True)
    print(f"{name:<16}the first call took {first:.2f} s, and the second {second:.2f}", flush=True)


def time_model(name: str, prompt: int, modes: list[str]) -> None:
    report(name, Timer(load(name), prompt), modes)


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", choices=MODELS, action="append", help="default: all")
    parser.add_argument("--mode", choices=MODES, action="append", help="default: all")
    parser.add_argument("--prompt", type=int, default=870, help="the first length (%(default)s)")
    arguments = parser.parse_args()
    results = Results()
    print(f"{'model':<16}{'mode':<9}{'prompt ms':>11}{'decode':>9}{'whole':>9}", flush=True)
    for model in arguments.model or MODELS:
        with results.attempt(model):
            in_own_process(time_model, model, arguments.prompt, arguments.mode or [*MODES])
    for failure in results.failures:
        print(f"FAILED {failure}")
    return 1 if results.failures else 0


if __name__ == "__main__":
    sys.exit(main())
