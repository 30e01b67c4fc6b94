"""Finds machine code that touches a register while a wgmma under way still owns it.

ptxas means to prevent that, but has been seen not to, and the result is then silently wrong.

Usage: check_wgmma.py CACHE_FOLDER, with nvdisasm on the PATH.
"""

import re
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor
from pathlib import Path
from typing import NamedTuple

INSTRUCTION = re.compile(r"\s+/\*([0-9a-f]{4,})\*/\s+(@!?U?P\w+ )?\s*(\S+)\s*(.*?)\s*;")
LABEL = re.compile(r"\.L_x_\d+")
WRITES_NO_REGISTER = re.compile("ST|R2UR|ISETP|FSETP|RED|BAR|WARPSYNC|NANOSLEEP")
DEEPEST_WAIT = 4


class Instruction(NamedTuple):
    address: str
    predicate: str | None
    name: str
    operands: str


class Owned(NamedTuple):
    """By one group of wgmmas."""

    sums: frozenset[int] = frozenset()
    weights: frozenset[int] = frozenset()


# The committed groups, oldest first, and then the open one.
Pending = tuple[Owned, ...]


def disassemble(entry: bytes) -> tuple[list[Instruction], dict[str, int]]:
    with tempfile.NamedTemporaryFile() as cubin:
        cubin.write(entry[entry.index(b"\x7fELF") :])
        cubin.flush()
        listing = subprocess.check_output(["nvdisasm", "-c", cubin.name], text=True)
    code: list[Instruction] = []
    labels = {}
    for line in listing.splitlines():
        if label := LABEL.match(line):
            labels[label[0]] = len(code)
        elif instruction := INSTRUCTION.match(line):
            code.append(Instruction(*instruction.groups()))
    return code, labels


def registers(operand: str, count: int) -> set[int]:
    first = re.match(r"\s*(?:P\w+, )?R(\d+)", operand)
    return {int(first[1]) + i for i in range(count)} if first else set()


def advance(pending: Pending, instruction: Instruction) -> Pending:
    operands = instruction.operands.split(",")
    if "GMMA" in instruction.name:
        sums = registers(operands[0], int(instruction.name.split("x")[1]) // 2)
        group = Owned(pending[-1].sums | sums, pending[-1].weights | registers(operands[1], 4))
        committed = (Owned(),) if "gsb" in instruction.operands else ()
        return (*pending[:-1], group, *committed)[-DEEPEST_WAIT:]
    if instruction.name.startswith("WARPGROUP.DEPBAR"):
        return pending[-1 - int(operands[1], 16) :]
    return pending


def trespasses(pending: Pending, instruction: Instruction) -> bool:
    name, operands = instruction.name, instruction.operands
    width = 4 if ".128" in name else 2 if re.search(r"\.64|WIDE|CS2R", name) else 1
    written = set() if WRITES_NO_REGISTER.match(name) else registers(operands, width)
    used = written | set(map(int, re.findall(r"\bR(\d+)", operands)))
    return "GMMA" not in name and any(
        used & group.sums or written & group.weights for group in pending
    )


def walk(code: list[Instruction], labels: dict[str, int]) -> Iterator[tuple[Pending, Instruction]]:
    """Every instruction, in every state that some path reaches it in."""
    seen = set()
    paths: list[tuple[int, Pending]] = [(0, (Owned(),))]
    while paths:
        at, pending = state = paths.pop()
        if at == len(code) or state in seen:
            continue
        seen.add(state)
        instruction = code[at]
        yield pending, instruction
        target = LABEL.search(instruction.operands) if instruction.name.startswith("BRA") else None
        if target:
            paths.append((labels[target[0]], pending))
        conditional = instruction.predicate or "," in instruction.operands
        if conditional or not (target or instruction.name == "EXIT"):
            paths.append((at + 1, advance(pending, instruction)))


def hazards(path: Path) -> set[str]:
    return {
        f"{path.name} at {instruction.address}: {instruction.name} {instruction.operands}"
        for pending, instruction in walk(*disassemble(path.read_bytes()))
        if trespasses(pending, instruction)
    }


def main() -> int:
    if len(sys.argv) != 2:
        sys.exit(__doc__)
    entries = Path(sys.argv[1]).glob("*.mircuda-kernel")
    kernels = [path for path in entries if b"gemm_wgmma" in path.read_bytes()]
    with ProcessPoolExecutor() as pool:
        found = [lines for lines in pool.map(hazards, kernels) if lines]
    for lines in found:
        print(*sorted(lines), sep="\n")
    print(f"{len(found)} of {len(kernels)} wgmma kernels have hazards")
    return 1 if found or not kernels else 0


if __name__ == "__main__":
    sys.exit(main())
