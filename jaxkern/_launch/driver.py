"""Questions for the CUDA driver. Its bindings are slow to import, so most launches ask none."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterator
from typing import Any

import jax

from jaxkern._compile.base import Compiled
from jaxkern._errors import LaunchError, ToolchainError


@functools.cache
def api() -> Any:
    """`cuda.bindings.driver`, initialised."""
    from cuda.bindings import driver

    try:
        (status,) = driver.cuInit(0)
    except (RuntimeError, OSError) as error:
        status = error
    if status != driver.CUresult.CUDA_SUCCESS:
        raise ToolchainError(
            "This needs a GPU and its driver. Looked for libcuda.so.1 and got: "
            f"{getattr(status, 'name', status)}\n"
            "  Install NVIDIA's driver, and JAX's GPU plugin with jaxkern's extra `cuda13`."
        )
    return driver


def call(name: str, *args: Any) -> Any:
    """Calls a driver function, and returns its one result, a list of several, or None."""
    status, *results = getattr(api(), name)(*args)
    if status != api().CUresult.CUDA_SUCCESS:
        text = api().cuGetErrorString(status)[1] or b""
        raise LaunchError(f"{name} failed with {status.name}: {text.decode()}.")
    return results[0] if len(results) == 1 else results or None


def _default_ordinal() -> int:
    api()
    chosen = jax.config.jax_default_device
    try:
        on_gpu = getattr(chosen, "platform", None) == "gpu"
        return (chosen if on_gpu else jax.local_devices(backend="cuda")[0]).local_hardware_id
    except RuntimeError as error:
        raise ToolchainError(
            f"This needs a GPU, and JAX has none: {error}\n"
            "  Install JAX's GPU plugin with jaxkern's extra `cuda13`."
        ) from None


@functools.cache
def _primary_context(ordinal: int) -> Any:
    return call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", ordinal))


@contextlib.contextmanager
def default_context() -> Iterator[None]:
    """Makes the context that JAX uses on its default GPU current."""
    call("cuCtxPushCurrent", _primary_context(_default_ordinal()))
    try:
        yield
    finally:
        call("cuCtxPopCurrent")


def device_attribute(name: str) -> int:
    """A `CUdevice_attribute` of the default GPU, named without its prefix."""
    attribute = getattr(api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    return call("cuDeviceGetAttribute", attribute, call("cuDeviceGet", _default_ordinal()))


class LoadedKernel:
    """A kernel loaded for inspection, apart from the copies that programs launch."""

    def __init__(self, compiled: Compiled, settings: tuple[tuple[int, int], ...] = ()) -> None:
        self._compiled = compiled  # the driver loads lazily from its cubin
        self._settings = settings
        self._kernel = None
        if not compiled.pointer:
            library = call("cuLibraryLoadData", compiled.cubin, None, None, 0, None, None, 0)
            weakref.finalize(self, api().cuLibraryUnload, library).atexit = False
            self._kernel = call("cuLibraryGetKernel", library, compiled.symbol.encode())

    def function(self) -> Any:
        """The `CUfunction` on the default GPU."""
        if self._kernel is None:
            return api().CUfunction(self._compiled.pointer)
        with default_context():
            function = call("cuKernelGetFunction", self._kernel)
            for attribute, value in self._settings:
                call("cuFuncSetAttribute", function, api().CUfunction_attribute(attribute), value)
        return function

    def attribute(self, attribute: int) -> int:
        with default_context():
            which = api().CUfunction_attribute(attribute)
            return call("cuFuncGetAttribute", which, self.function())

    def occupancy(self, threads: int, shared: int) -> int:
        """The resident blocks of a multiprocessor."""
        with default_context():
            query = "cuOccupancyMaxActiveBlocksPerMultiprocessor"
            return call(query, self.function(), threads, shared)
