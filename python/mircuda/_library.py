"""The C library: its functions, errors, handles and enumerations."""

import ctypes
import logging
import weakref
from collections.abc import Callable, Mapping
from ctypes import c_bool, c_char_p, c_int32, c_int64, c_size_t, c_void_p
from functools import cache
from importlib import metadata
from typing import Any, Literal, NamedTuple, NoReturn, TypeVar

import torch

from . import _native

Key = TypeVar("Key")


class Error(RuntimeError):
    """A failure of the library. `status` is its MIRCUDA_ERROR_ number."""

    status = 0


class ArgumentError(Error, ValueError):
    """An argument or tensor is missing, misshapen, of the wrong type or on the wrong device."""

    status = 1


class UnsupportedError(Error):
    """Well formed, but not something that mircuda runs."""

    status = 2


class FileError(Error):
    """A file is missing, unreadable or damaged."""

    status = 3


OUT_OF_MEMORY = 4  # a status without a class of its own


def fail(status: int, message: str) -> NoReturn:
    error = {kind.status: kind for kind in Error.__subclasses__()}.get(status, Error)(message)
    error.status = status
    raise error


def _check(status: Any, *_: object) -> Any:
    if status:
        fail(status, function("last_error")().decode(errors="replace"))


# The result, then the parameters, a letter each. "!" is a status.
_TYPES: dict[str, Any] = {"!": c_int32, "-": None, "i": c_int32, "l": c_int64, "z": c_size_t}
_TYPES |= {"p": c_void_p, "s": c_char_p, "b": c_bool}
_SIGNATURES = {
    "s": "version last_error",
    "si": "format_name",
    "-pp": "set_log",
    "-p": """device_close checkpoint_close layout_destroy weights_destroy moe_layer_destroy
        linear_destroy moe_destroy dequantize_destroy head_destroy fp8_destroy attention_destroy""",
    "!p": "matrix_check",
    "!pp": """device_open fp8_quantize stream_synchronize moe_layer_get_params moe_layer_get_call
        weights_repack attention_run compiler_query layout_warm jit_get_counters""",
    "!ppp": """layout_create weights_create linear_create dequantize_create head_create fp8_create
        head_measure moe_create attention_create kernel_launch""",
    "!pppp": "kernel_load",
    "!pipp": "moe_layer_fill",
    "bpp": "layout_equal",
    "!ppppp": "moe_layer_create",
    "pp": "moe_layer_operation checkpoint_config",
    "!pz": "pool_trim",
    "zp": "layout_bytes moe_layer_bytes attention_scratch_bytes",
    "lp": """layout_inputs layout_outputs checkpoint_layer_count checkpoint_block_count
        checkpoint_tensor_count""",
    "!sp": "checkpoint_open",
    "ip": "checkpoint_dtype",
    "lps": "config_count",
    "spl": "checkpoint_layer_name checkpoint_block_name checkpoint_tensor_name config_key",
    "!psp": """checkpoint_matrix checkpoint_block checkpoint_tensor checkpoint_expert_count
        config_integer config_number config_bool config_string""",
    "!psip": "checkpoint_expert",
    "!psiip": "checkpoint_stored_expert",
}
_library = ctypes.CDLL(_native.__file__)


@cache
def function(name: str) -> Callable[..., Any]:
    """mircuda_<name>, which raises instead of returning a status."""
    letters = next(key for key, names in _SIGNATURES.items() if name in names.split())
    found = _library[f"mircuda_{name}"]
    found.restype, *found.argtypes = (_TYPES[letter] for letter in letters)
    if letters.startswith("!"):
        found.errcheck = _check
    return found


class Handle:
    """Owns an object of the library, which mircuda_<kind>_create or _open makes."""

    def __init__(self, kind: str, *arguments: object) -> None:
        opens = kind in ("device", "checkpoint")
        create, destroy = ("open", "close") if opens else ("create", "destroy")
        self.kind = kind
        self._as_parameter_ = pointer = c_void_p()
        function(f"{kind}_{create}")(*arguments, ctypes.byref(pointer))
        self.address = pointer.value or 0
        weakref.finalize(self, function(f"{kind}_{destroy}"), pointer).atexit = False


class Borrowed(NamedTuple):
    """An object of the library that lives as long as `owner`."""

    kind: str
    address: int
    owner: Handle


VERSION: str = function("version")().decode()

Activation = Literal["silu", "gelu_tanh", "clamped_swiglu", "relu_squared", "clamped_silu"]
Activations = Literal["16", "fp8", "int8", "fp8_blocks", "fp8_ue8m0"]
Fp8Input = Literal["never", "scaled", "powers_of_two"]
Scoring = Literal["softmax", "sigmoid", "sqrt_softplus"]
Quantize = Literal["fp8", "int8", "int4", "nvfp4"]
GlobalScale = Literal["factor", "divisor", "maximum"]
GateRows = Literal["first", "even"]
MoeStart = Literal["input", "scores", "ids"]

ACTIVATIONS = {
    None: 0,
    "silu": 1,
    "gelu_tanh": 2,
    "clamped_swiglu": 3,
    "relu_squared": 4,
    "clamped_silu": 5,
}
ROUNDINGS = {None: 0, "16": 1, "fp8_blocks": 2, "fp8_ue8m0": 3, "fp8": 4, "int8": 5}
FP8_INPUTS = {None: 0, "never": 1, "scaled": 2, "powers_of_two": 3}
SCORINGS = {"softmax": 0, "sigmoid": 1, "sqrt_softplus": 2}
SCHEMES = {None: 0, "fp8": 1, "int8": 2, "int4": 3, "nvfp4": 4}
GLOBAL_SCALES = {"factor": 0, "divisor": 1, "maximum": 2}
GATE_ROWS = {None: 0, "first": 1, "even": 2}
MOE_STARTS = {"input": 0, "scores": 1, "ids": 2}
_DTYPE_NAMES = """bfloat16 float16 float32 float64 int8 uint8 int16 uint16 int32 uint32 int64 uint64
    bool float8_e4m3fn float8_e5m2 float8_e8m0fnu"""
DTYPES = {getattr(torch, name): number for number, name in enumerate(_DTYPE_NAMES.split(), 1)}
_FORMAT_NUMBERS = range(512)  # GGUF's types start at 256
FORMATS = {x: n for n in _FORMAT_NUMBERS if (x := function("format_name")(n).decode()) != "none"}


def encode(name: str, value: Key, numbers: Mapping[Key, int]) -> int:
    if value not in numbers:
        raise ArgumentError(f"{name}: expected one of {list(numbers)}, got {value!r}")
    return numbers[value]


def choose_activations(activations: Activations | None, fp8_input: Fp8Input | None) -> int:
    """`fp8_input` is the older name, with words of its own."""
    numbers = (
        encode("activations", activations, ROUNDINGS),
        encode("fp8_input", fp8_input, FP8_INPUTS),
    )
    if all(numbers) and numbers[0] != numbers[1]:
        raise ArgumentError(f"activations: {activations!r} contradicts fp8_input={fp8_input!r}")
    return max(numbers)


def positive(name: str, count: int) -> int:
    """The library takes 0 for its default, and ctypes would cut off the high bits."""
    if not 1 <= count < 2**31:
        raise ArgumentError(f"{name}: expected at least 1 and less than 2**31, got {count}")
    return count


def decode(number: int, numbers: Mapping[Any, int]) -> Any:
    return next((value for value, known in numbers.items() if known == number), None)


def _log(_: object, level: int, message: bytes) -> None:
    severity = logging.WARNING if level == 1 else logging.DEBUG
    logging.getLogger("mircuda").log(severity, message.decode(errors="replace"))


_log_callback = ctypes.CFUNCTYPE(None, c_void_p, c_int32, c_char_p)(_log)
function("set_log")(_log_callback, None)

# The library asks the loader for NVRTC by name, and so gets a copy that is already loaded: this
# one, or under a CUDA 12 driver the one that PyTorch brought.
for _wheel in metadata.distributions(name="nvidia-cuda-nvrtc"):
    for _file in _wheel.files or ():
        if _file.match("libnvrtc.so.*"):
            ctypes.CDLL(str(_file.locate()))
