"""Questions for the CUDA driver. Its bindings are slow to import, so most launches ask none."""

from __future__ import annotations

import contextlib
import functools
import weakref
from collections.abc import Iterable, Iterator
from typing import Any

import jax

from jaxkern._compile.base import Compiled
from jaxkern._errors import LaunchError, ToolchainError
from jaxkern._toolchain.toolkit import GPU_EXTRAS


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
            f"  Install NVIDIA's driver, and JAX's GPU plugin with {GPU_EXTRAS}."
        )
    return driver


def call(name: str, *args: Any) -> Any:
    """Calls a driver function, and returns its one result, a list of several, or None."""
    status, *results = getattr(api(), name)(*args)
    if status != api().CUresult.CUDA_SUCCESS:
        text = api().cuGetErrorString(status)[1] or b""
        raise LaunchError(f"{name} failed with {status.name}: {text.decode()}.")
    return results[0] if len(results) == 1 else results or None


def default_ordinal() -> int:
    api()
    chosen = jax.config.jax_default_device
    try:
        on_gpu = getattr(chosen, "platform", None) == "gpu"
        return (chosen if on_gpu else jax.local_devices(backend="cuda")[0]).local_hardware_id
    except RuntimeError as error:
        raise ToolchainError(
            f"This needs a GPU, and JAX has none: {error}\n"
            f"  Install JAX's GPU plugin with {GPU_EXTRAS}, and let JAX_PLATFORMS allow cuda."
        ) from None


@functools.cache
def _primary_context(ordinal: int) -> Any:
    return call("cuDevicePrimaryCtxRetain", call("cuDeviceGet", ordinal))


@contextlib.contextmanager
def default_context() -> Iterator[None]:
    """Makes the context that JAX uses on its default GPU current."""
    call("cuCtxPushCurrent", _primary_context(default_ordinal()))
    try:
        yield
    finally:
        call("cuCtxPopCurrent")


def device_attribute(name: str, ordinal: int | None = None) -> int:
    """A `CUdevice_attribute`, named without its prefix, of that GPU or else the default one."""
    attribute = getattr(api().CUdevice_attribute, f"CU_DEVICE_ATTRIBUTE_{name}")
    gpu = call("cuDeviceGet", default_ordinal() if ordinal is None else ordinal)
    return call("cuDeviceGetAttribute", attribute, gpu)


def total_memory(ordinal: int) -> int:
    return call("cuDeviceTotalMem", call("cuDeviceGet", ordinal))


def read_memory(address: Any, size: int) -> bytes:
    data = bytearray(size)
    with default_context():
        call("cuMemcpyDtoH", data, address, size)
    return bytes(data)


class Handle(int):
    """The address of a `CUfunction`, which stays loaded as long as this number is held."""

    owner: LoadedKernel


class LoadedKernel:
    """A kernel loaded for inspection, apart from the copies that programs launch."""

    def __init__(self, compiled: Compiled, settings: tuple[tuple[int, int], ...] = ()) -> None:
        self._compiled = compiled  # the driver loads lazily from its cubin
        self._settings = settings
        self._kernel = None
        if not compiled.pointer:
            with self._blaming(), default_context():
                library = call("cuLibraryLoadData", compiled.cubin, None, None, 0, None, None, 0)
                weakref.finalize(self, api().cuLibraryUnload, library).atexit = False
                self._kernel = call("cuLibraryGetKernel", library, compiled.symbol.encode())
                self._library = library

    def function(self) -> Any:
        """The `CUfunction` on the default GPU."""
        with self._blaming(), default_context():
            if self._kernel is None:
                function = api().CUfunction(self._compiled.pointer)
            else:
                function = call("cuKernelGetFunction", self._kernel)
            for number, value in self._settings:
                which = api().CUfunction_attribute(number)
                present = call("cuFuncGetAttribute", which, function)
                # Of another's function, only the limit on shared memory is set, and only raised.
                if present < value or (present != value and self._kernel is not None):
                    call("cuFuncSetAttribute", function, which, value)
        return function

    def handle(self) -> Handle:
        handle = Handle(int(self.function()))
        handle.owner = self
        return handle

    def attributes(self, numbers: Iterable[int]) -> list[Any]:
        """The value of each `CUfunction_attribute`, or None if it is too new."""
        function = self.function()
        known = {int(which): which for which in api().CUfunction_attribute}
        with self._blaming(), default_context():
            call("cuFuncGetAttribute", known[0], function)  # Any driver knows this one.
            answers = [n in known and api().cuFuncGetAttribute(known[n], function) for n in numbers]
        return [answer[1] if answer and not answer[0] else None for answer in answers]

    def variable(self, symbol: str) -> bytes:
        """The present value of a module variable."""
        with self._blaming(), default_context():
            return read_memory(*call("cuLibraryGetGlobal", self._library, symbol.encode()))

    def occupancy(self, threads: int, shared: int) -> int:
        """The resident blocks of a multiprocessor."""
        function = self.function()
        with self._blaming(), default_context():
            return call("cuOccupancyMaxActiveBlocksPerMultiprocessor", function, threads, shared)

    @contextlib.contextmanager
    def _blaming(self) -> Iterator[None]:
        try:
            yield
        except LaunchError as error:
            subject = f"{self._compiled.name}, built for {self._compiled.arch}"
            raise LaunchError(f"The driver refused {subject}: {error}") from None
