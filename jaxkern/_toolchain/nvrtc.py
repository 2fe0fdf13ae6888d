"""One call of NVRTC, through cuda-python. The library is loaded at the first."""

from __future__ import annotations

import contextlib
import ctypes
import functools
import importlib
import sys
import threading
import types
import warnings
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from jaxkern._errors import ToolchainError
from jaxkern._toolchain import pathfinder, toolkit

MAIN_NAME = "jaxkern.cu"

_pending: list[str] = []


class Attempt(NamedTuple):
    """`outputs` has the images that were asked for, and `names` the mangled name expressions."""

    ok: bool
    log: str
    outputs: dict[str, bytes]
    names: list[str]

    @property
    def ptx(self) -> str:
        return self.outputs["PTX"].rstrip(b"\0").decode(errors="replace")


@functools.cache
def _api() -> Any:
    found = toolkit.nvrtc()
    try:
        pathfinder.defer()
        from cuda.bindings import nvrtc

        _load(found)
        _, *version = nvrtc.nvrtcVersion()
    except (OSError, ImportError, RuntimeError) as error:
        raise ToolchainError(
            f"Cannot load NVRTC from {found.path}: {error}. "
            f"Run: pip install --force-reinstall {toolkit.wheel('nvrtc')}"
        ) from error
    problem = (
        f"Other code in this process has bound cuda.bindings to NVRTC {version[0]}.{version[1]}, "
        f"which is not {found.path}.\n  Compile a kernel with jaxkern before that code runs, or "
        "install the packages of one CUDA version only."
    )
    if version[0] != found.version[0]:
        raise ToolchainError(problem)
    if found.builtins and version[1] != found.version[1]:  # Only they tell the minor version.
        warnings.warn(problem, stacklevel=1)
    return nvrtc


def _load(found: toolkit.Nvrtc) -> None:
    """Loads the library so that the bindings, which choose at their first call, take this one.

    Left alone they take the newest that is loaded, and JAX's plugin loads all that are installed.
    Only this one matches the headers, ptxas and the cache's keys.
    """
    for path in found.builtins:  # NVRTC asks for them by name, and finds only a loaded copy.
        ctypes.CDLL(path)
    library = ctypes.CDLL(found.path, ctypes.RTLD_GLOBAL)  # They look among global symbols first.
    # Up to 12.9.6, as PyTorch may pin, they ask only cuda-pathfinder, which takes no version.
    # 13.3 and 13.4 ask it too, and running it would be a sixth of a first result.
    answer = types.SimpleNamespace(_handle_uint=library._handle)
    for name in ("cuda.bindings._bindings.cynvrtc", "cuda.bindings._internal.nvrtc"):
        if loader := sys.modules.get(name):
            vars(loader)["load_nvidia_dynamic_lib"] = lambda *_, **__: answer


def supported_architectures() -> list[int]:
    """The compute capabilities that this NVRTC knows, such as 90."""
    return list(_api().nvrtcGetSupportedArchs()[1])


def set_precompiled_heap(size: int) -> None:
    """Sets the room for precompiled headers, which makes the existing ones useless."""
    _api().nvrtcSetPCHHeapSize(size)


def import_meanwhile(*modules: str) -> None:
    """Has these imported during the next compilation, for which NVRTC releases the GIL."""
    _pending.extend(modules)


@contextlib.contextmanager
def _importing() -> Iterator[None]:
    modules, _pending[:] = [name for name in _pending if name not in sys.modules], []

    def work() -> None:
        for name in modules:
            with contextlib.suppress(ImportError):  # Whoever needs it will say so.
                importlib.import_module(name)

    thread = threading.Thread(target=work, name="jaxkern imports")
    if modules:
        with contextlib.suppress(RuntimeError):  # No thread starts while Python exits.
            thread.start()
    try:
        yield
    finally:
        if thread.is_alive():  # A fork must not find an import half done.
            thread.join()


def run(
    source: str,
    headers: Mapping[str, str],
    options: Sequence[str],
    expressions: Sequence[str],
    outputs: Sequence[str],
) -> Attempt:
    """Compiles `source`. `outputs` are among "PTX", "CUBIN", "LTOIR" and "TileIR"."""
    api = _api()
    texts, names = ([item.encode() for item in items] for items in (headers.values(), headers))
    program = _checked(
        api.nvrtcCreateProgram(source.encode(), MAIN_NAME.encode(), len(texts), texts, names)
    )
    try:
        for expression in expressions:
            _checked(api.nvrtcAddNameExpression(program, expression.encode()))
        words = [option.encode() for option in options]
        with _importing():
            (status,) = api.nvrtcCompileProgram(program, len(words), words)
        log = _read(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")
        if status:
            return Attempt(False, log or status.name, {}, [])
        lowered = [_checked(api.nvrtcGetLoweredName(program, e.encode())) for e in expressions]
        images = {kind: _read(program, kind) for kind in outputs}
        return Attempt(True, log, images, [name.decode() for name in lowered])
    finally:
        api.nvrtcDestroyProgram(program)


def _read(program: Any, kind: str) -> bytes:
    buffer = bytearray(_checked(getattr(_api(), f"nvrtcGet{kind}Size")(program)))
    if buffer:
        _checked(getattr(_api(), f"nvrtcGet{kind}")(program, buffer))
    return bytes(buffer)


def _checked(result: tuple[Any, ...]) -> Any:
    if result[0]:
        raise ToolchainError(f"NVRTC at {toolkit.nvrtc().path} failed with {result[0].name}.")
    return result[-1]
