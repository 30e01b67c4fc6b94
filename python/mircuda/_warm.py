"""`mircuda warm`: loads a model on a described GPU, and has generate() prepare its steps there.

Both are the code that a real start runs, so what they prepare cannot differ.
"""

import argparse
import re
import sys
from ctypes import byref
from typing import Any

import torch

from . import _gpu, _structs
from ._attention import MAX_SEQUENCES
from ._generate._decoder import Decoder
from ._generate._refusal import Refusal
from ._library import FP8_INPUTS, ROUNDINGS, SCHEMES, Error, function
from ._ops import MAX_TOKENS
from ._transformers._load import from_pretrained

_DTYPES = {"bf16": torch.bfloat16, "f16": torch.float16, "f32": torch.float32}


def _architecture(text: str) -> int:
    found = re.fullmatch(r"(?:sm_)?([89]\d|[1-9]\d\d)a?", text)
    if not found:
        raise argparse.ArgumentTypeError(f"expected sm_80 or later, such as sm_90a, got {text!r}")
    return int(found[1])


def _count(text: str) -> int:
    if not text.isdecimal() or not 1 <= int(text) <= 1 << 30:
        raise argparse.ArgumentTypeError(f"expected 1 to {1 << 30}, got {text!r}")
    return int(text)


def _parse(arguments: list[str]) -> dict[str, Any]:
    """Leaves out the options of from_pretrained that are not given."""
    parser = argparse.ArgumentParser(
        "mircuda warm",
        description="Compile into the cache what from_pretrained() and generate() need for a "
        "model. Needs no GPU.",
        argument_default=argparse.SUPPRESS,
    )
    add = parser.add_argument
    add("name_or_path", metavar="MODEL", help="a folder, a GGUF file or a Hub id")
    add("--arch", type=_architecture, default=None, help="such as sm_90a; the GPU's by default")
    add("--max-batch", type=_count, default=MAX_SEQUENCES, help="the most sequences in generate()")
    add("--layers", action="store_true", help="each layer alone instead, as a C program has them")
    add = parser.add_argument_group("as in from_pretrained()").add_argument
    add("--dtype", choices=_DTYPES, type=str.lower)
    add("--max-tokens", type=_count, help=f"{MAX_TOKENS} by default")
    add("--activations", choices=[x for x in ROUNDINGS if x])
    add("--fp8-input", choices=[x for x in FP8_INPUTS if x])
    add("--quantize", choices=[x for x in SCHEMES if x])
    add("--gguf-file", metavar="NAME")
    add("--no-join", dest="join", action="store_false")
    add("--no-fuse-moe", dest="fuse_moe", action="store_false")
    options = vars(parser.parse_args(arguments))
    return options | {"dtype": _DTYPES.get(options.get("dtype", ""), "auto")}


def _complain(text: str) -> None:
    print(f"mircuda: {text}", file=sys.stderr)


def _present_architecture() -> int:
    if torch.cuda.is_available():
        major, minor = torch.cuda.get_device_capability(0)
        return int(10 * major + minor)
    _complain("there is no GPU here, so this compiles for sm_90a; --arch names another")
    return 90


def _prepare_generate(model: Any, max_batch: int) -> None:
    try:
        decoder = Decoder(model)
    except Refusal:
        return  # its steps are the model's own forward pass
    for batch in range(1, min(max_batch, MAX_SEQUENCES) + 1):
        decoder.fused_blocks(batch, prefetches=False)
    decoder.head.prepare_exact(1)


def run(arguments: list[str]) -> int:
    """The exit status. The process can use no real GPU afterwards."""
    options = _parse(arguments)
    architecture, max_batch = (
        options.pop("arch") or _present_architecture(),
        options.pop("max_batch"),
    )
    try:
        gpu = _gpu.describe(architecture)
        model = from_pretrained(**options, device_map=gpu.device, progress=sys.stderr.isatty())
        _prepare_generate(model, max_batch)
    except Error as error:
        _complain(str(error))
        return 1
    except (OSError, ValueError) as error:
        _complain(f"transformers cannot load it; --layers warms without that: {error}")
        return 1
    counters = _structs.JitCounters()
    function("jit_get_counters")(gpu.handle, byref(counters))
    if counters.disk_errors:
        _complain("not all kernels reached the cache; set MIRCUDA_CACHE_DIR to a writable folder")
        return 1
    print(
        f"{counters.entries} kernels for {type(model).__name__} in {model.dtype} on "
        f"sm_{architecture}: {counters.misses} compiled, {counters.disk_hits} already cached"
    )
    return 0
