"""Times mircuda's int4 linear layer beside its peers: group 128, zero points, bf16.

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
from measure import PEERS, time_mircuda, time_peer
from results import Results

DEFAULT_SHAPES = [
    Shape(4096, 4096),
    Shape(4096, 6144),
    Shape(4096, 28672),
    Shape(14336, 4096),
    Shape(8192, 57344),
    Shape(28672, 8192),
    Shape(2048, 512),
    Shape(896, 4864),
]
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


def parse_peers(text: str) -> list[str]:
    names = text.split(",")
    if not set(names) <= PEERS.keys():
        raise argparse.ArgumentTypeError(f"expected some of {','.join(PEERS)}, got {text!r}")
    return names


def parse_arguments() -> argparse.Namespace:
    parser = argparse.ArgumentParser(
        prog="python3 tools/peers",
        description=__doc__,
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument(
        "--shape",
        type=parse_shape,
        action="append",
        metavar="KxN",
        help=f"may be repeated (default: {' '.join(map(str, DEFAULT_SHAPES))})",
    )
    parser.add_argument(
        "--tokens", type=parse_tokens, default="1,16,64,256,4096", help="default: %(default)s"
    )
    parser.add_argument(
        "--peers", type=parse_peers, default=",".join(PEERS), help="default: %(default)s"
    )
    parser.add_argument(
        "--mircuda", default="build/tools/mircuda", metavar="PROGRAM", help="default: %(default)s"
    )
    parser.add_argument(
        "--csv", type=argparse.FileType("w"), metavar="FILE", help="also write every figure here"
    )
    return parser.parse_args()


def main() -> int:
    arguments = parse_arguments()
    shapes = arguments.shape or DEFAULT_SHAPES
    results = Results()
    with results.attempt("mircuda"):
        results.extend(time_mircuda(arguments.mircuda, shapes, arguments.tokens))
    for name in arguments.peers:
        with results.attempt(name):
            results.extend(time_peer(name, shapes, arguments.tokens))
    print(results.table())
    if arguments.csv:
        with arguments.csv as file:
            results.write_csv(file)
    return 1 if results.failures else 0


if __name__ == "__main__":
    sys.exit(main())
