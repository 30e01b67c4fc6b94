"""The perplexity of a 16-bit model on a text: as it is, and with each `quantize` and `activations`.

The text is cut into windows that do not overlap, and each is one call. `from 16 bits` is the mean
Kullback-Leibler divergence of the next token's distribution from the unquantized model's.
"""

import argparse
from pathlib import Path
from typing import Any

import mircuda
import torch
from torch import Tensor
from torch.nn import functional
from transformers import AutoModelForCausalLM, AutoTokenizer

WEIGHTS, ACTIVATIONS = ("int8", "fp8", "nvfp4", "int4"), ("16", "int8", "fp8")


def log_probabilities(model: Any, window: Tensor) -> Tensor:
    logits: Tensor = model(window[None].to(model.device), use_cache=False).logits
    return logits[0, :-1].float().log_softmax(-1)


def score(model: Any, original: Any, windows: Tensor) -> str:
    losses, divergences = [], []
    for window in windows:
        ours, theirs = (log_probabilities(x, window) for x in (model, original))
        losses.append(functional.nll_loss(ours, window[1:].to(ours.device)))
        divergences.append(functional.kl_div(ours, theirs, reduction="batchmean", log_target=True))
    return f"{torch.stack(losses).mean().exp():12.3f}{torch.stack(divergences).mean():14.4f}"


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("model", help="a Hub id or a folder")
    parser.add_argument("text", type=Path, help="a file in UTF-8")
    parser.add_argument("--window", type=int, default=2048, help="its tokens (%(default)s)")
    parser.add_argument("--device", default="cuda", help="default: %(default)s")
    arguments = parser.parse_args()
    name, length = arguments.model, arguments.window
    tokenizer = AutoTokenizer.from_pretrained(name)
    ids = torch.tensor(tokenizer.encode(arguments.text.read_text("utf-8"), verbose=False))
    if not 2 <= length <= len(ids):
        parser.error(f"argument --window: expected 2 to the text's {len(ids)} tokens, got {length}")
    windows = ids.unfold(0, length, length)
    torch.set_grad_enabled(False)
    options = {"dtype": torch.bfloat16, "device_map": arguments.device}
    original = AutoModelForCausalLM.from_pretrained(name, **options)
    print(f"{len(windows)} windows of {length} tokens")
    print(f"{'weights':<9}{'activations':<12}{'perplexity':>12}{'from 16 bits':>14}")
    print(f"{'16':<9}{'16':<12}{score(original, original, windows)}", flush=True)
    options |= {"max_tokens": length, "progress": False}
    for weights in WEIGHTS:
        for kind in ACTIVATIONS:
            model = mircuda.from_pretrained(name, quantize=weights, activations=kind, **options)
            print(f"{weights:<9}{kind:<12}{score(model, original, windows)}", flush=True)


if __name__ == "__main__":
    main()
