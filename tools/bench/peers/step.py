"""Times the blocks of a one-token decode step beside `mircuda bench model --blocks-only`.

Weights are int4 in groups of 128, with q, k and v joined, and gate and up. Figures are in
microseconds, and mircuda's include attention over 1,024 positions. The peers have no attention of
their own and run none, so the ratios understate mircuda's lead.

A peer's whole step has fused kernels between its products (glue.cu): the experts' sum with the
residual and the norm, the activation, the router's scores, and top-k with softmax. "products" is a
dense step without any of these, although mircuda's figure includes them. A peer gets the fastest of
the settings that a column allows:

  plain    no dependent launch
  chained  with or without it

Needs PyTorch with CUDA, cuda-bindings, and for Humming `pip install humming-kernels`. Whatever is
missing or fails is listed under the table and makes the exit status 1; the rest is still timed.
"""

import argparse
import csv
import math
import subprocess
import sys
from collections.abc import Callable

from geometries import FILES, MODELS
from measure import in_own_process
from peer_step import StepTiming, time_steps
from results import Results

DENSE_PEERS, MOE_PEERS = ["int4pack", "humming"], ["humming"]
COLUMNS: dict[str, Callable[[StepTiming], bool]] = {
    "plain": lambda timing: not timing.chains,
    "chained": lambda timing: True,
}


def time_mircuda(program: str, model: str) -> dict[str, float]:
    command = [program, "bench", "model", str(FILES[model]), "--blocks-only", "--csv"]
    output = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    print(output, end="", file=sys.stderr)
    (row,) = csv.DictReader(output.splitlines())
    return {name: float(row[f"{name}_us"]) for name in (*COLUMNS, "floor")}


def table_row(model: str, engine: str, cells: list[str]) -> str:
    return f"{model:<15}{engine:<19}" + "".join(f"{cell:>17}" for cell in cells)


def peer_cells(timings: list[StepTiming], own: dict[str, float]) -> list[str]:
    best = {name: min(x.layers_us for x in timings if fits(x)) for name, fits in COLUMNS.items()}
    return [f"{us:.1f} ({us / own.get(name, math.nan):.2f}x)" for name, us in best.items()]


def compare(program: str, model: str, results: Results) -> list[str]:
    rows, own = [], {}
    with results.attempt(f"mircuda on {model}"):
        own = time_mircuda(program, model)
        rows.append(table_row(model, "floor", [f"{own['floor']:.1f}"] * len(COLUMNS)))
        rows.append(table_row(model, "mircuda", [f"{own[name]:.1f}" for name in COLUMNS]))
    for peer in MOE_PEERS if "num_experts" in MODELS[model] else DENSE_PEERS:
        with results.attempt(f"{peer} on {model}"):
            timings = in_own_process(time_steps, model, peer)
            for with_glue, engine in ((True, peer), (False, f"{peer}, products")):
                if chosen := [timing for timing in timings if timing.with_glue == with_glue]:
                    rows.append(table_row(model, engine, peer_cells(chosen, own)))
    return rows


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--model", choices=MODELS, action="append", help="default: all")
    parser.add_argument(
        "--mircuda", default="build/tools/mircuda", metavar="PROGRAM", help="default: %(default)s"
    )
    arguments = parser.parse_args()
    results = Results()
    rows = [table_row("model", "engine", list(COLUMNS))]
    for model in arguments.model or MODELS:
        rows += compare(arguments.mircuda, model, results)
    print(*rows, "", "The ratios are peer / mircuda: above 1, mircuda wins.", sep="\n")
    for failure in results.failures:
        print(f"FAILED {failure}")
    return 1 if results.failures else 0


if __name__ == "__main__":
    sys.exit(main())
