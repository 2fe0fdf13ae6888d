"""The stack of a GPU's threads. The driver sizes it for any kernel but a recursive one."""

from __future__ import annotations

import os
import re
import warnings

from jaxkern._compile.base import Compiled, once_per_kernel
from jaxkern._errors import ArgumentError
from jaxkern._ptx.recursion import may_recurse

_VARIABLE = "JAXKERN_STACK_BYTES"
_MOST = 512 * 1024  # of local memory, for one thread

# The record in .nv.info by which a recent ptxas says so. That of CUDA 13.0 gives no sign.
_UNBOUNDED = b"\x04\x1e\x04\x00\xff\xff\xff\xff"


def asked() -> int:
    """The bytes for each thread that the environment asks for, or 0."""
    text = os.environ.get(_VARIABLE, "").strip()
    if text and not (re.fullmatch("[0-9]{1,9}", text) and 0 < int(text) <= _MOST):
        raise ArgumentError(f"{_VARIABLE} must be a number of bytes up to {_MOST}, got {text!r}.")
    return int(text or 0)


def needed(compiled: Compiled) -> int:
    """The bytes to reserve for each thread, or 0 to leave that to the driver."""
    if compiled.pointer:  # Its code cannot be seen.
        return asked()
    if not _is_unbounded(compiled):
        return 0
    if not asked():
        # Nothing can say it later: the fault ends the context, with an error that names no cause.
        warnings.warn(
            f"{compiled.name} may recurse, so the compiler cannot size its stack. A GPU gives "
            "each thread 1024 bytes, and a stack overflow ends in CUDA_ERROR_ILLEGAL_ADDRESS.\n"
            f"  Set {_VARIABLE} to what the deepest call needs, or to 1024 if that is enough. "
            "The GPU reserves it for every thread that it can hold.",
            stacklevel=1,
        )
    return asked()


@once_per_kernel
def _is_unbounded(compiled: Compiled) -> bool:
    if compiled.ptx is not None:
        return may_recurse(compiled.ptx, compiled.symbol)
    if compiled.cubin is None or _UNBOUNDED not in compiled.cubin:
        return False
    from jaxkern._binary import cubin  # It is slow to import, but the record may be another's.

    return cubin.read(compiled.cubin, compiled.name).kernels[compiled.symbol].has_unbounded_stack
