"""Registers the handlers with XLA, and lets them find their images."""

from __future__ import annotations

import hashlib
import re
import threading
import zlib
from typing import Any

import jax
from jax.interpreters import mlir

from jaxkern._call import recording
from jaxkern._errors import ToolchainError

LAUNCH = "jaxkern_launch_v1"

# XLA parses and hashes an attribute at every call site, so larger images go by their key, and
# the runs of zeros that make up most of a small cubin are shortened.
_LARGEST_INLINE_IMAGE = 32 * 1024

_lock = threading.Lock()
_registered: set[tuple[str, str]] = set()


def native() -> Any:
    """The extension module."""
    try:
        import jaxkern._native as module
    except ImportError as error:
        raise ToolchainError(
            f"jaxkern's extension module did not load: {error}\n"
            "  In a checkout, the folder jaxkern/ hides the installed package: run from another "
            "folder, or install with `pip install -e .`."
        ) from error
    return module


def register() -> None:
    """Lets this process run exported functions that launch kernels. It starts JAX's backends.

    A process that has lowered a launch of its own need not call it. A second call does nothing.

    Raises:
        ToolchainError: If jaxkern's extension module does not load.

    Example:
        >>> cu = jk.Module("__global__ void twice(const float* x, float* y) { *y = 2 * *x; }")
        >>> twice = jax.jit(lambda x: cu.twice(1, 1)(x, jk.out(x)))
        >>> stored = jax.export.export(twice, disabled_checks=jk.export_checks())(3.0).serialize()
        >>> jk.register()  # in any later process
        >>> print(jax.export.deserialize(stored).call(3.0))
        6.0
    """
    with _lock:
        if _registered:
            return
        jax.devices()  # A handler with state can be registered only once its backend is up.
        targets = native().targets()
        may_record = recording.obstacle() is None  # It may raise, so before any is registered.
        split = {name for name, *_ in targets if "_split_" in name or "_uneven_" in name}
        for name in split:
            jax.ffi.register_ffi_target_as_batch_partitionable(name)
        for name, platform, state, handlers in targets:
            if _is_up(platform):
                if name not in split:  # Those are more names of a handler, with the same state.
                    jax.ffi.register_ffi_type(f"{name}_{platform}", state, platform=platform)
                is_recorded = may_record and (name, platform) == (LAUNCH, "CUDA")
                if not (is_recorded and recording.start(native(), name)):
                    jax.ffi.register_ffi_target(name, handlers, platform=platform)
                _registered.add((name, platform))
            elif platform == "CUDA":
                # JAX's plugin can compile for a topology without a GPU, and must then know the
                # target. The other stages need the driver, and wait for the process that runs it.
                jax.ffi.register_ffi_target(name, {"execute": handlers["execute"]}, platform)
                _registered.add((name, platform))


def _is_up(platform: str) -> bool:
    try:
        return bool(jax.local_devices(backend=platform.lower()))
    except RuntimeError:
        return False


def export_checks() -> list[jax.export.DisabledSafetyCheck]:
    """The `disabled_checks` with which `jax.export.export` accepts jaxkern's custom calls.

    Raises:
        ToolchainError: If jaxkern's extension module does not load.

    Example:
        >>> cu = jk.Module("__global__ void twice(const float* x, float* y) { *y = 2 * *x; }")
        >>> twice = jax.jit(lambda x: cu.twice(1, 1)(x, jk.out(x)))
        >>> with jk.options(arch="sm_90a"):  # This machine needs no GPU.
        ...     jax.export.export(twice, platforms=["cuda"], disabled_checks=jk.export_checks())(
        ...         jax.ShapeDtypeStruct((), jnp.float32)
        ...     ).platforms
        ('cuda',)
    """
    names = sorted({name for name, *_ in native().targets()})
    return [jax.export.DisabledSafetyCheck.custom_call(name) for name in names]


def publish(ctx: mlir.LoweringRuleContext, image: bytes, by_key: bool = False) -> tuple[str, bytes]:
    """The key of an image, and what a custom call's `image` attribute must hold to run it."""
    register()
    key = f"{zlib.crc32(image):08x}{hashlib.sha256(image).hexdigest()[:32]}"
    exporting = ctx.module_context.lowering_parameters.for_export
    if not by_key and (exporting or len(image) <= _LARGEST_INLINE_IMAGE):
        return key, re.sub(rb"\0{1,255}", lambda zeros: bytes((0, len(zeros[0]))), image)
    ctx.module_context.add_keepalive(native().Image(key, image))
    return key, b""
