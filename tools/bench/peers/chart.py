"""Draws the CSV of `python3 tools/bench/peers`, a panel for each shape. Needs matplotlib."""

import argparse
import csv
import math
from collections import defaultdict
from typing import Any

from matplotlib import pyplot, ticker
from results import OWN_COLUMNS

Curves = dict[str, dict[int, float]]  # by column, then by token count

PANELS_ACROSS = 4
STYLES: dict[str, dict[str, Any]] = {
    "best peer": {"color": "#d95f02", "marker": "s"},
    "mircuda, plain": {"color": "#1f5fa8", "marker": "o"},
    "mircuda, chained": {"color": "#1f5fa8", "marker": "o", "fillstyle": "none", "ls": "--"},
    "floor": {"color": "#777777", "ls": ":"},
}


def read_shapes(path: str) -> dict[str, Curves]:
    shapes: dict[str, Curves] = defaultdict(lambda: defaultdict(dict))
    labels = dict(zip(OWN_COLUMNS, ("floor", "mircuda, plain", "mircuda, chained"), strict=True))
    with open(path, newline="") as file:
        for row in csv.DictReader(file):
            curve = shapes[row["shape"]][labels.get(row["name"], "best peer")]
            tokens = int(row["tokens"])
            curve[tokens] = min(curve.get(tokens, math.inf), float(row["us"]))
    return shapes


def draw_panel(panel: Any, shape: str, curves: Curves) -> None:
    for label, style in STYLES.items():
        panel.plot(list(curves[label]), list(curves[label].values()), label=label, ms=4, **style)
    panel.set(title=shape.replace("x", " \N{MULTIPLICATION SIGN} "), xscale="log", yscale="log")
    panel.set_xticks(list(curves["floor"]))
    panel.yaxis.set_major_locator(ticker.LogLocator(subs=(1, 3)))
    for axis in (panel.xaxis, panel.yaxis):
        axis.set_major_formatter("{x:g}")
    panel.minorticks_off()
    panel.spines[["top", "right"]].set_visible(False)
    panel.grid(axis="y", color="#eeeeee")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("csv")
    parser.add_argument("picture", help="such as docs/linear.svg")
    arguments = parser.parse_args()
    shapes = read_shapes(arguments.csv)
    rows = math.ceil(len(shapes) / PANELS_ACROSS)
    pyplot.rcParams.update({"svg.fonttype": "none", "font.size": 9})
    figure = pyplot.figure(figsize=(10, 0.6 + 2.3 * rows), layout="constrained")
    for index, (shape, curves) in enumerate(shapes.items(), 1):
        draw_panel(figure.add_subplot(rows, PANELS_ACROSS, index), shape, curves)
    figure.legend(handles=figure.axes[0].lines, loc="outside upper center", ncols=4, frameon=False)
    figure.supxlabel("tokens")
    figure.supylabel("microseconds a call")
    figure.savefig(arguments.picture, metadata={"Date": None})


if __name__ == "__main__":
    main()
