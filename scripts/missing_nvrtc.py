"""Prints the wheel to install if the library finds no usable NVRTC: missing_nvrtc.py LIBRARY"""

import os
import sys
from ctypes import CDLL, byref, c_char_p, c_int32


def main(path: str) -> None:
    library = CDLL(path)
    if library.mircuda_compiler_query(byref(c_int32()), byref(c_char_p())) == 0:
        return
    if os.environ.get("MIRCUDA_NVRTC"):  # the library would look nowhere else
        library.mircuda_last_error.restype = c_char_p
        sys.exit(library.mircuda_last_error().decode())
    driver = c_int32()
    library.mircuda_driver_version(byref(driver))
    is_cuda_12 = driver.value // 1000 == 12
    print("nvidia-cuda-nvrtc-cu12==12.9.*" if is_cuda_12 else "nvidia-cuda-nvrtc==13.0.*")


if __name__ == "__main__":
    main(sys.argv[1])
