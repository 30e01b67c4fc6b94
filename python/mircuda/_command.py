"""The `mircuda` command of the package: the C program, but for a `warm` that knows the loader."""

import ctypes
import os
import signal
import sys
from contextlib import suppress
from importlib.util import find_spec
from pathlib import Path
from typing import NoReturn

from ._library import Error, function

PROGRAM = Path(__file__).with_name("_program")


def _run_program(arguments: list[str]) -> NoReturn:
    """With this package's NVRTC, since a cache entry serves only the compiler that made it."""
    version, path = ctypes.c_int32(), ctypes.c_char_p()
    with suppress(Error):  # the program says so if it needs one
        function("compiler_query")(ctypes.byref(version), ctypes.byref(path))
        os.environ["MIRCUDA_NVRTC"] = os.fsdecode(path.value or b"")
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)  # Python ignores it, which exec would pass on
    os.execv(PROGRAM, ["mircuda", *arguments])


def main() -> int:
    arguments = sys.argv[1:]
    if arguments[:1] != ["warm"]:
        _run_program(arguments)
    if "--layers" in arguments or not all(map(find_spec, ("transformers", "accelerate"))):
        _run_program([x for x in arguments if x != "--layers"])
    from ._warm import run

    return run(arguments[1:])
