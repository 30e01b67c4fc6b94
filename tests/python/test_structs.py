"""The package's picture of the C API, held against the headers by the C compiler."""

import ctypes
import os
import re
import shlex
import subprocess
from pathlib import Path

from mircuda import _library, _structs
from mircuda._attention import MAX_POSITIONS, MAX_SEQUENCES

INCLUDE = Path(__file__).parents[2] / "include"


def assert_compiles(conditions):
    lines = ["#include <mircuda/mircuda.h>"]
    lines += [f'_Static_assert({condition}, "{condition}");' for condition in conditions]
    command = [
        *shlex.split(os.environ.get("CC", "cc")),
        f"-I{INCLUDE}",
        "-fsyntax-only",
        "-xc",
        "-",
    ]
    result = subprocess.run(command, input="\n".join(lines), text=True, capture_output=True)
    assert len(lines) > 1 and result.returncode == 0, result.stderr


def test_structs_match_the_headers():
    conditions = []
    for name, kind in vars(_structs).items():
        if not hasattr(kind, "_fields_"):
            continue
        struct = "struct mircuda" + re.sub("[A-Z]", lambda letter: f"_{letter[0].lower()}", name)
        conditions.append(f"sizeof({struct}) == {ctypes.sizeof(kind)}")
        for field, _ in kind._fields_:
            place = getattr(kind, field)
            conditions.append(f"offsetof({struct}, {field}) == {place.offset}")
            conditions.append(f"sizeof((({struct} *)0)->{field}) == {place.size}")
    assert_compiles(conditions)


def test_numbers_match_the_headers():
    errors = {x.__name__.removesuffix("Error"): x.status for x in _library.Error.__subclasses__()}
    enums = {
        "ACTIVATION": _library.ACTIVATIONS,
        "ACTIVATIONS": {"16_bits" if k == "16" else k: x for k, x in _library.ROUNDINGS.items()},
        "QUANTIZE": _library.SCHEMES,
        "GLOBAL": _library.GLOBAL_SCALES,
        "FP8_INPUT": _library.FP8_INPUTS,
        "SCORING": _library.SCORINGS,
        "GATE_ROWS": _library.GATE_ROWS,
        "MOE_FROM": _library.MOE_STARTS,
        "ATTENTION_MAX": {"sequences": MAX_SEQUENCES, "positions": MAX_POSITIONS},
        "ERROR": errors | {"memory": _library.OUT_OF_MEMORY},
        "MAX": {"rank": _structs.MAX_RANK, "joined": _structs.MAX_JOINED},
    }
    assert_compiles(
        f"MIRCUDA_{prefix}_{name.upper()} == {number}"
        for prefix, numbers in enums.items()
        for name, number in numbers.items()
        if name
    )


def test_types_match_the_library():
    name = _library._library.mircuda_dtype_name
    name.restype = ctypes.c_char_p
    for dtype, number in _library.DTYPES.items():
        short = str(dtype).removeprefix("torch.")
        assert name(number).decode() == re.sub("loat|(?<=u)int|(?<=i)nt|fnu?$", "", short).upper()
