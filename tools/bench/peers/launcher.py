"""Compiles CUDA files and launches their kernels on PyTorch's stream, chained or not."""

import ctypes
from functools import cache
from pathlib import Path
from typing import Any, TypeAlias

import torch
from cuda.bindings import driver, nvrtc
from torch import Tensor

Argument: TypeAlias = Tensor | int | float


def checked(result: tuple[Any, ...]) -> Any:
    status, *values = result
    if int(status):
        raise RuntimeError(f"CUDA: {status!r}")
    return values[0] if values else None


@cache
def compiled(path: Path) -> bytes:
    major, minor = torch.cuda.get_device_capability()
    options = [f"-arch=sm_{major}{minor}", f"-DMIRCUDA_ARCH={major}{minor}", f"-I{path.parent}"]
    program = checked(nvrtc.nvrtcCreateProgram(path.read_bytes(), path.name.encode(), 0, [], []))
    (failure,) = nvrtc.nvrtcCompileProgram(program, len(options), [x.encode() for x in options])
    if int(failure):
        log = bytes(checked(nvrtc.nvrtcGetProgramLogSize(program)))
        checked(nvrtc.nvrtcGetProgramLog(program, log))
        raise RuntimeError(log.decode())
    cubin = bytes(checked(nvrtc.nvrtcGetCUBINSize(program)))
    checked(nvrtc.nvrtcGetCUBIN(program, cubin))
    return cubin


def as_c(argument: Argument) -> Any:
    if isinstance(argument, Tensor):
        return ctypes.c_void_p(argument.data_ptr())
    if isinstance(argument, int):
        return ctypes.c_int(argument)
    return ctypes.c_float(argument)


class Launcher:
    """One kernel. A chained one asks for the largest carve-out, as mircuda's do."""

    def __init__(self, path: Path, name: str, chained: bool) -> None:
        module = checked(driver.cuModuleLoadData(compiled(path)))
        self.function = checked(driver.cuModuleGetFunction(module, name.encode()))
        self.attributes = []
        if chained and torch.cuda.get_device_capability() >= (9, 0):
            carve_out = (
                driver.CUfunction_attribute.CU_FUNC_ATTRIBUTE_PREFERRED_SHARED_MEMORY_CARVEOUT
            )
            checked(driver.cuFuncSetAttribute(self.function, carve_out, 100))
            attribute, ids = driver.CUlaunchAttribute(), driver.CUlaunchAttributeID
            attribute.id = ids.CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION
            attribute.value.programmaticStreamSerializationAllowed = 1
            self.attributes.append(attribute)

    def __call__(self, blocks: int, threads: int, *arguments: Argument) -> None:
        config = driver.CUlaunchConfig()
        config.gridDimX, config.gridDimY, config.gridDimZ = blocks, 1, 1
        config.blockDimX, config.blockDimY, config.blockDimZ = threads, 1, 1
        config.hStream = torch.cuda.current_stream().cuda_stream
        if self.attributes:
            config.attrs, config.numAttrs = self.attributes, len(self.attributes)
        values = [as_c(argument) for argument in arguments]
        addresses = (ctypes.c_void_p * len(values))(*map(ctypes.addressof, values))
        checked(driver.cuLaunchKernelEx(config, self.function, ctypes.addressof(addresses), 0))
