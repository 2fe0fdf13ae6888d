"""A kernel that is only a function pointer of this process."""

from __future__ import annotations

import ctypes
import itertools
import os
import struct
from collections.abc import Mapping
from typing import Any

from jaxkern._arguments.arrays import describe
from jaxkern._binary.unit import BinaryCode, undeclared
from jaxkern._compile.base import Compiled
from jaxkern._errors import ArgumentError, LaunchError, ToolchainError
from jaxkern._target import driver

_PROCESS = os.urandom(16)
_OLDEST_DRIVER = 12040  # the first with cuFuncGetParamInfo


class Pointer(BinaryCode):
    """A `CUfunction` or `CUkernel`, as the `CUfunction` of the default GPU."""

    label = "The function pointer"
    is_pointer = True

    def __init__(self, handle: Any) -> None:
        self._owner = handle  # CuPy's handles and our own keep their module loaded.
        address = _address(handle)
        if (version := driver.call("cuDriverGetVersion")) < _OLDEST_DRIVER:
            raise ToolchainError(
                "from_pointer needs a driver for CUDA 12.4 (550 or later) to read the kernel's "
                f"parameters, but this one is for {version // 1000}.{version % 1000 // 10}.\n"
                "  Upgrade it, or give the kernel's cubin or PTX to jk.load."
            )
        with driver.default_context():
            function = _function(address)
            symbol = driver.call("cuFuncGetName", function).decode()
            answers = (driver.api().cuFuncGetParamInfo(function, i) for i in itertools.count())
            sizes = [size for *_, size in itertools.takewhile(lambda each: not each[0], answers)]
        self._address = int(function)
        self.kernels = {symbol: undeclared(symbol, sizes)}

    def build(self, symbol: str, arch: str) -> tuple[Compiled, Mapping[str, int]]:
        return Compiled(symbol, symbol, arch, self.kernels[symbol], pointer=self._address), {}


def _address(handle: Any) -> int:
    value = getattr(handle, "value" if isinstance(handle, ctypes.c_void_p) else "ptr", handle)
    is_handle = type(value).__name__ in ("CUfunction", "CUkernel")
    if isinstance(value, bool) or not (is_handle or hasattr(value, "__index__")):
        raise ArgumentError(
            f"from_pointer takes a CUfunction or a CUkernel, or its address, but got "
            f"{describe(handle)}."
        )
    if not _is_readable(address := int(value)):
        raise _no_function(address)
    return address


def _is_readable(address: int) -> bool:
    """The driver follows a handle unchecked, whereas the system reports a bad address."""
    if not 0 < address < 2**63 or address % 8:
        return False
    reader, writer = os.pipe()
    try:
        return os.write(writer, (ctypes.c_char * 64).from_address(address)) == 64
    except OSError:
        return False
    finally:
        os.close(reader)
        os.close(writer)


def _function(address: int) -> Any:
    api = driver.api()
    status, function = api.cuKernelGetFunction(api.CUkernel(address))
    function = api.CUfunction(address) if status else function
    try:
        driver.call("cuFuncGetAttribute", api.CUfunction_attribute(0), function)
    except LaunchError:
        raise _no_function(address) from None
    return function


def _no_function(address: int) -> ArgumentError:
    return ArgumentError(
        f"{address:#x} is not a CUfunction or a CUkernel of this process.\n"
        "  Its module or library must stay loaded."
    )


def pointer_image(compiled: Compiled) -> bytes:
    """The address, and a mark of this process.

    Only its hash enters the HLO, so no other process can hit it in the persistent cache, and a
    serialised executable fails to find it elsewhere.
    """
    return struct.pack("<Q", compiled.pointer) + _PROCESS
