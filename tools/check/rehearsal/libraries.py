# SPDX-License-Identifier: Apache-2.0
# SPDX-FileCopyrightText: Copyright contributors to the vLLM project
"""Lets upstream's CUDA libraries load without a driver, so they define their ops."""

import ctypes

from tools.check.rehearsal.compiler import shared_library

_NO_DEVICE = 100
_LINKED = """
    CtxGetCurrent CtxSetCurrent DeviceGetAttribute DevicePrimaryCtxRetain
    DriverGetVersion GetErrorString GetProcAddress_v2 MemAddressFree MemAddressReserve
    MemCreate MemGetAllocationGranularity MemMap MemRelease MemSetAccess MemUnmap
    PointerGetAttribute TensorMapEncodeTiled
"""


def load_absent_driver() -> None:
    source = "".join(
        f'extern "C" int cu{name}() {{ return {_NO_DEVICE}; }}\n'
        for name in _LINKED.split()
    )
    ctypes.CDLL(shared_library(source, "-Wl,-soname,libcuda.so.1"))
