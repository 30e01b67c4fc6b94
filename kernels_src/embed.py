"""Writes the kernel sources as a C table: embed.py OUTPUT ROOT SOURCE..."""

import sys
from pathlib import Path


def main(output: Path, root: Path, sources: list[Path]) -> None:
    lines = ['#include "jit/spec.h"']
    for index, source in enumerate(sources):
        numbers = ",".join(str(byte) for byte in source.read_text("ascii").encode() + b"\0")
        lines.append(f"static const char text{index}[] = {{{numbers}}};")
    entries = ", ".join(f'{{"{s.relative_to(root)}", text{i}}}' for i, s in enumerate(sources))
    lines.append(f"const struct mircuda_source mc_sources[] = {{{entries}}};")
    lines.append(f"const size_t mc_source_count = {len(sources)};")
    output.write_text("\n".join(lines) + "\n")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), [Path(name) for name in sys.argv[3:]])
