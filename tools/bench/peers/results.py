"""Measurements and failures, and their presentation as a table or CSV."""

import csv
import math
import sys
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import astuple, dataclass, field, fields
from typing import TextIO

# mircuda's own columns; every other name is a peer.
OWN_COLUMNS = ("floor", "plain", "chained")


def with_context(shape: str, context: object) -> str:
    return f"{shape}@{context}" if context else shape


@dataclass(frozen=True)
class Timing:
    op: str
    shape: str
    tokens: int
    name: str
    us: float
    version: str = ""
    relative_error: float | None = None


@dataclass
class Results:
    timings: list[Timing] = field(default_factory=list)
    failures: list[str] = field(default_factory=list)

    def extend(self, other: "Results") -> None:
        self.timings += other.timings
        self.failures += other.failures

    @contextmanager
    def attempt(self, what: str) -> Iterator[None]:
        """Records an exception of the block as a failure of `what`, and lets the run go on."""
        try:
            yield
        except Exception as error:
            print(f"{what} failed:\n{traceback.format_exc()}", file=sys.stderr)
            reason = str(error).strip().partition("\n")[0]
            self.failures.append(f"{what}: {type(error).__name__}: {reason}")

    def report(self, csv_file: TextIO | None) -> int:
        """Prints the table, writes and closes the file, and gives the exit status."""
        print(self.table())
        if csv_file:
            with csv_file:
                self.write_csv(csv_file)
        return 1 if self.failures else 0

    def write_csv(self, file: TextIO) -> None:
        writer = csv.writer(file, lineterminator="\n")
        writer.writerow(column.name for column in fields(Timing))
        for timing in self.timings:
            writer.writerow(f"{x:.6g}" if isinstance(x, float) else x for x in astuple(timing))

    def table(self) -> str:
        """A row for each shape and token count, then the peers' versions and the failures."""
        cases: dict[tuple[str, int], dict[str, float]] = {}
        for timing in self.timings:
            cases.setdefault((timing.shape, timing.tokens), {})[timing.name] = timing.us
        versions = {t.name: t.version for t in self.timings if t.name not in OWN_COLUMNS}
        peers = list(versions)

        rows = [["shape", "tokens", *OWN_COLUMNS, *peers, "best peer", "/ plain", "/ chained"]]
        rows += [[shape, str(tokens), *_cells(us, peers)] for (shape, tokens), us in cases.items()]
        widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
        return "\n".join(
            [
                *("  ".join(map(str.rjust, row, widths)) for row in rows),
                "",
                "Microseconds a call. The ratios are best peer / mircuda: above 1, mircuda wins.",
                *(f"{name}: {version}" for name, version in versions.items()),
                *(f"FAILED {failure}" for failure in self.failures),
            ]
        )


def _cells(us: dict[str, float], peers: Sequence[str]) -> list[str]:
    def text(value: float) -> str:
        return "-" if math.isnan(value) else f"{value:.2f}"

    best_us, best = min(((us[name], name) for name in peers if name in us), default=(math.nan, "-"))
    times = [text(us.get(name, math.nan)) for name in (*OWN_COLUMNS, *peers)]
    ratios = [text(best_us / us.get(name, math.nan)) for name in ("plain", "chained")]
    return [*times, best, *ratios]
