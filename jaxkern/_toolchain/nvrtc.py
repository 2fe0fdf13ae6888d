"""One call of NVRTC. The library is loaded at the first.

It is called by its path and not through cuda.bindings, which take whichever NVRTC the process has
loaded: JAX's plugin loads every one that is installed, and PyTorch its own. Only this one matches
the headers, the ptxas and the cache's keys.
"""

from __future__ import annotations

import ctypes
import functools
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from jaxkern._errors import ToolchainError
from jaxkern._toolchain import toolkit

MAIN_NAME = "jaxkern.cu"


class Result(NamedTuple):
    """`outputs` has the images that were asked for, and `names` the mangled name expressions."""

    ok: bool
    log: str
    outputs: dict[str, bytes]
    names: list[str]


@functools.cache
def _library() -> ctypes.CDLL:
    found = toolkit.nvrtc()
    try:
        for path in found.builtins:  # NVRTC asks for them by name, and finds only a loaded copy.
            ctypes.CDLL(path)
        library = ctypes.CDLL(found.path)
    except OSError as error:
        raise ToolchainError(
            f"Cannot load NVRTC from {found.path}: {error}. "
            f"Run: pip install --force-reinstall {toolkit.wheel('nvrtc')}"
        ) from error
    library.nvrtcGetErrorString.restype = ctypes.c_char_p
    return library


def supported_architectures() -> list[int]:
    """The compute capabilities that this NVRTC knows, such as 90."""
    count = ctypes.c_int()
    _call("GetNumSupportedArchs", ctypes.byref(count))
    _call("GetSupportedArchs", numbers := (ctypes.c_int * count.value)())
    return list(numbers)


def set_precompiled_heap(size: int) -> None:
    """Sets the room for precompiled headers, which makes the existing ones useless."""
    _library().nvrtcSetPCHHeapSize(ctypes.c_size_t(size))


def run(
    source: str,
    headers: Mapping[str, str],
    options: Sequence[str],
    expressions: Sequence[str],
    outputs: Sequence[str],
) -> Result:
    """Compiles `source`. `outputs` are among "PTX", "CUBIN", "LTOIR" and "TileIR"."""
    program = ctypes.c_void_p()
    files = (len(headers), _strings(headers.values()), _strings(headers))
    _call("CreateProgram", ctypes.byref(program), source.encode(), MAIN_NAME.encode(), *files)
    try:
        for expression in expressions:
            _call("AddNameExpression", program, expression.encode())
        status = _library().nvrtcCompileProgram(program, len(options), _strings(options))
        log = _read(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            return Result(False, log or _name_of(status), {}, [])
        images = {kind: _read(program, kind) for kind in outputs}
        return Result(True, log, images, [_lowered(program, each) for each in expressions])
    finally:
        _library().nvrtcDestroyProgram(ctypes.byref(program))


def _strings(texts: Iterable[str]) -> ctypes.Array[ctypes.c_char_p]:
    encoded = [text.encode() for text in texts]
    return (ctypes.c_char_p * len(encoded))(*encoded)


def _lowered(program: ctypes.c_void_p, expression: str) -> str:
    name = ctypes.c_char_p()
    _call("GetLoweredName", program, expression.encode(), ctypes.byref(name))
    return (name.value or b"").decode()


def _read(program: ctypes.c_void_p, kind: str) -> bytes:
    size = ctypes.c_size_t()
    _call(f"Get{kind}Size", program, ctypes.byref(size))
    buffer = ctypes.create_string_buffer(size.value)
    if size.value:
        _call(f"Get{kind}", program, buffer)
    return buffer.raw


def _call(name: str, *args: Any) -> None:
    if status := getattr(_library(), f"nvrtc{name}")(*args):
        raise ToolchainError(f"NVRTC at {toolkit.nvrtc().path} failed with {_name_of(status)}.")


def _name_of(status: int) -> str:
    return _library().nvrtcGetErrorString(status).decode()
