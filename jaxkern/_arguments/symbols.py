"""Which values a `__constant__` or `__device__` variable takes."""

from __future__ import annotations

import math
from collections.abc import Callable
from typing import Any

import numpy as np

from jaxkern._arguments import arrays
from jaxkern._arguments.arrays import Mismatch, describe, is_array
from jaxkern._types import DeviceVariable


def as_array(variable: DeviceVariable, value: Any, warn: Callable[[str], None]) -> Any:
    """The array to copy to the variable, or None for numbers, which have yet to be packed."""
    ctype, element = variable.ctype, arrays.innermost(variable.ctype)
    if ctype.const or element.const:
        raise Mismatch(
            "is const, so the compiler has folded its value into the code.\n"
            "Remove const or constexpr from its declaration."
        )
    arrays.check_pointee(ctype, value, "is")
    if isinstance(value, np.generic) and element.dtype is None:
        value = np.asarray(value)
    if not is_array(value):
        if element.dtype is not None:
            return None
        raise Mismatch(
            f"is {ctype.name}, but got {describe(value)}.\nPass its {ctype.size} bytes as an array."
        )
    spec = arrays.storage(value.shape, value.dtype)
    if (nbytes := math.prod(spec.shape) * spec.dtype.itemsize) != ctype.size:
        raise Mismatch(
            f"is {ctype.name}, of {ctype.size} bytes, but got {describe(value)}, of "
            f"{nbytes}.\nPass an array of exactly its size and type."
        )
    arrays.check_elements(ctype, spec, "Pass an array of {}.", "is")
    if problem := arrays.misreading(ctype, spec, "is"):
        warn(problem)
    if isinstance(value, np.ndarray) and arrays.needs_x64(spec.dtype):
        return np.frombuffer(value.tobytes(), np.uint8)  # JAX would narrow it, but not its bytes.
    return value
