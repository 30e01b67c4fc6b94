"""Times FlashAttention 3 beside `mircuda bench attention`, for one new bf16 token a sequence.

The peer is what vLLM runs between q, k, v and o: its kernels for the rotation and the append, then
its build of FlashAttention 3, which cannot do either itself. Like mircuda it has cold caches of
16-position pages in random order, and is timed in a CUDA graph. Its scheduler's metadata is made
beforehand and not counted, and it gets the fastest `num_splits` in each case. Standard error also
has its time without the rotation and the append.

Needs PyTorch with CUDA, a Hopper GPU and vLLM 0.36, of which it loads only two libraries. Whatever
is missing or fails is listed under the table and makes the exit status 1; the rest is still timed.
"""

import argparse
import sys
from itertools import product

from measure import in_own_process, time_mircuda
from peer_flash import Heads, time_flash_attention
from results import Results


def numbers(text: str, separator: str = ",") -> list[int]:
    parts = text.split(separator)
    if not all(part.isdecimal() and int(part) for part in parts):
        raise argparse.ArgumentTypeError(f"expected positive numbers, got {text!r}")
    return [*map(int, parts)]


def heads(text: str) -> Heads:
    return Heads(*numbers(text, "x"))


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    default = "default: %(default)s"
    parser.add_argument(
        "--shape", type=heads, default="32x8x128", metavar="HEADSxKV_HEADSxHEAD_SIZE", help=default
    )
    parser.add_argument("--tokens", type=numbers, default="1,4,16,64", help=f"sequences; {default}")
    parser.add_argument("--context", type=numbers, default="128,1024,4096,32000", help=default)
    parser.add_argument("--mircuda", default="build/tools/mircuda", metavar="PROGRAM", help=default)
    parser.add_argument(
        "--csv", type=argparse.FileType("w"), metavar="FILE", help="also write every figure here"
    )
    arguments = parser.parse_args()
    shape, tokens, contexts = arguments.shape, arguments.tokens, arguments.context
    results = Results()
    with results.attempt("mircuda"):
        results.extend(time_mircuda("attention", arguments.mircuda, [shape], tokens, contexts))
    with results.attempt("fa3"):
        results.extend(in_own_process(time_flash_attention, shape, [*product(tokens, contexts)]))
    return results.report(arguments.csv)


if __name__ == "__main__":
    sys.exit(main())
