"""Warns where a callback with cuFFT's parameters would not see what it was written for.

Its pointers are `void*`, so no declaration says what they hold. The casts in its body do.
"""

from __future__ import annotations

import math
import re
import warnings

import jax.numpy as jnp
import numpy as np

from jaxkern._arguments.arrays import ArraySpec, describe
from jaxkern._arguments.binding import Binding
from jaxkern._compile import dtypes
from jaxkern._compile.unit import SourceFunction
from jaxkern._types import CType, Kind
from jaxkern.fft._transform import Signature

_ALIASES = {
    "cufftReal": "float",
    "cufftDoubleReal": "double",
    "half": "__half",
    "half2": "__half2",
    **dict.fromkeys(["cufftComplex", "cuComplex", "cuFloatComplex"], "float2"),
    **dict.fromkeys(["cufftDoubleComplex", "cuDoubleComplex"], "double2"),
}
_CAST = r"(?:\(|_cast <) ((?:\w+ )+)\* (?:\)|> \() {} (?!\[|- ?>|\.)"


def check_pointers(
    found: Signature, function: SourceFunction, arch: str, binding: Binding, gives_shape: bool
) -> None:
    """Warns of an array that the callback reads or writes as another type.

    `gives_shape` says that the transform has one element for each of the data array's.
    """
    for slot in binding.slots:
        position = found.further[slot.parameter]
        pointee, buffer = found.parameters[position].ctype.element, binding.buffers[slot.buffer]
        if pointee is None or pointee.kind is not Kind.VOID or buffer.dtype == np.uint8:
            continue
        # The signature has no names at all if one is left out, as `sharedPointer` often is.
        name = function.head.slots[position].name if function.head else ""
        is_data, casts = position == 0, _casts(function, arch, name)
        if casts:
            if any(_can_hold(buffer.dtype, cast, is_data and gives_shape) for cast in casts):
                continue
            problem = f"casts `{name}` to {casts[0].name}*, but got"
        elif is_data and _lane(buffer.dtype).name in ("float32", "float64"):
            if _lane(buffer.dtype).name == _lane(np.dtype(found.dtype)).name:
                continue
            problem = f"has the precision of {found.dtype}, but its data is"
        else:
            continue
        warnings.warn(
            f"{found}\n  {problem} {describe(ArraySpec(buffer.shape, buffer.dtype))}, which is not "
            f"converted.\n  Cast the array. If it is meant, declare that parameter as a "
            "pointer to the array's type.",
            stacklevel=1,
        )


def _casts(function: SourceFunction, arch: str, name: str) -> list[CType]:
    """The types that the body casts the pointer `name` to, those that are known by name."""
    scan = function.unit.source.scan(arch)
    bodies = [found.body for found in scan.overloads(function.name) if found.body is not None]
    if not name or len(bodies) != 1:
        return []
    text = " ".join(scan.stream.texts[bodies[0].start : bodies[0].stop]) + " "
    names = re.findall(_CAST.format(re.escape(name)), re.sub(r"\b(const|volatile) ", "", text))
    types = [dtypes.classify(_ALIASES.get(n.strip(), n.strip()), 0, 1, Kind.OPAQUE) for n in names]
    return [ctype for ctype in types if ctype.dtype]


def _lane(dtype: np.dtype) -> np.dtype:
    return np.finfo(dtype).dtype if dtype.kind == "c" else dtype


def _can_hold(dtype: np.dtype, cast: CType, one_each: bool) -> bool:
    """Whether an array of `dtype` reads right as `cast`. Bytes may be an offset's unit."""
    wanted = jnp.dtype(cast.dtype)
    if wanted.itemsize * cast.count == 1:
        return True
    if one_each and wanted.itemsize * cast.count != dtype.itemsize:
        return False
    return _lane(dtype) == wanted


def check_resize(found: Signature, given: tuple[int, ...], resized: tuple[int, ...]) -> None:
    """Warns if `n` or `s` gives a load other offsets than cuFFT would."""
    rows = next((axis for axis, size in enumerate(resized) if size != 1), len(resized))
    is_prefix = given[rows + 1 :] == resized[rows + 1 :] and math.prod(resized) <= math.prod(given)
    if not is_prefix:
        warnings.warn(
            f"{found}\n  gets offsets into its data of shape {given}, where cuFFT and CuPy would "
            f"count in the resized {resized}.\n  For their meaning, pad or slice the data to that "
            f"shape. For this one, say so with jk.fft.Load(..., shape={given}).",
            stacklevel=1,
        )
