"""Times mircuda beside its peers, on bf16 activations.

  --op linear  int4 weights in groups of 128, with zero points
  --op fp8     FP8 weights in blocks of 128x128; rounding the activations counts towards the time
  --op mxfp4   E2M1 weights with a power of two for every 32
  --op nvfp4   E2M1 weights with an E4M3 scale for every 16, and a global one
  --op head    the output head and its arg-max; mircuda's first pass is FP8

  --op int4-fp8, int4-int8, mxfp4-fp8, int8-int8, fp8-fp8
               weights, and what each token is rounded to, which counts towards the time; 8-bit
               weights have a scale for each row. scaled_mm-alone is cuBLAS's product with one
               scale, on tokens that were rounded beforehand.

Calls rotate through 200 MB or more of random weights, back to back in one CUDA graph, and each
figure is the median replay over the calls. A peer is checked against the dequantized product
before it is timed. mircuda is timed by `mircuda bench`, without dependent launch (plain) and with
it (chained); humming-pdl is Humming's default kernel with dependent launch.

Needs PyTorch with CUDA, and for Humming `pip install humming-kernels`. Whatever is missing or fails
is listed under the table and makes the exit status 1; the rest is still timed.
"""

import argparse
import re
import sys

from layers import GROUP, Shape
from measure import OPERATIONS, time_mircuda, time_peer
from results import Results

POSITIVE = "[1-9][0-9]*"


def parse_shape(text: str) -> Shape:
    match = re.fullmatch(f"({POSITIVE})x({POSITIVE})", text)
    if not match or int(match[1]) % GROUP:
        raise argparse.ArgumentTypeError(f"expected KxN with K a multiple of {GROUP}, got {text!r}")
    return Shape(int(match[1]), int(match[2]))


def parse_tokens(text: str) -> list[int]:
    if not re.fullmatch(f"{POSITIVE}(,{POSITIVE})*", text):
        raise argparse.ArgumentTypeError(f"expected positive counts such as 1,16, got {text!r}")
    return [int(count) for count in text.split(",")]


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python3 tools/bench/peers",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("--op", choices=OPERATIONS, default="linear", help="default: %(default)s")
    parser.add_argument(
        "--shape",
        type=parse_shape,
        action="append",
        metavar="KxN",
        help="may be repeated (default: shapes of well-known models)",
    )
    parser.add_argument("--tokens", type=parse_tokens, help="such as 1,16")
    parser.add_argument("--peers", help="some of the operation's, with commas (default: all)")
    parser.add_argument(
        "--mircuda", default="build/tools/mircuda", metavar="PROGRAM", help="default: %(default)s"
    )
    parser.add_argument(
        "--csv", type=argparse.FileType("w"), metavar="FILE", help="also write every figure here"
    )
    arguments = parser.parse_args()
    operation = OPERATIONS[arguments.op]
    arguments.shape = arguments.shape or [*map(parse_shape, operation.shapes.split())]
    arguments.tokens = arguments.tokens or parse_tokens(operation.tokens)
    known = ",".join(operation.peers)
    names = (arguments.peers or known).split(",")
    if not set(names) <= operation.peers.keys():
        parser.error(f"argument --peers: expected some of {known}, got {arguments.peers!r}")
    arguments.peers = names
    return arguments


def main() -> int:
    arguments = parse_arguments()
    op, shapes = arguments.op, arguments.shape
    results = Results()
    with results.attempt("mircuda"):
        results.extend(time_mircuda(op, arguments.mircuda, shapes, arguments.tokens))
    for name in arguments.peers:
        with results.attempt(name):
            results.extend(time_peer(op, name, shapes, arguments.tokens))
    return results.report(arguments.csv)


if __name__ == "__main__":
    sys.exit(main())
