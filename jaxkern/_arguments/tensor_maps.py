"""Checks a `jk.tensor_map` against the rules of TMA, and describes it for the driver."""

from __future__ import annotations

import math

from jaxkern._arch import MOST_SHARED
from jaxkern._arguments.arrays import Mismatch
from jaxkern._arguments.binding import Buffer, Descriptor, Slot
from jaxkern._arguments.markers import TensorMap

# CUtensorMapDataType. The type matters to reductions; other dtypes move as unsigned words.
_DATA_TYPES = {"int32": 3, "int64": 5, "float16": 6, "float32": 7, "float64": 8, "bfloat16": 9}
_UNSIGNED = {1: 0, 2: 1, 4: 2, 8: 4}
_SWIZZLES = {None: 0, 32: 1, 64: 2, 128: 3}
# Older drivers take 2**32, but a kernel's coordinates are signed and have 32 bits.
_LONGEST_AXIS = 2**31


def descriptor(tensor_map: TensorMap, buffer: Buffer, slot: Slot) -> Descriptor:
    problem = _problem(tensor_map, buffer.shape, buffer.dtype.itemsize)
    if problem:
        raise Mismatch(
            f"got a tensor map over {buffer.dtype}{list(buffer.shape)} with the box "
            f"{tensor_map.box}.\n{problem}"
        )
    data_type = _DATA_TYPES.get(buffer.dtype.name, _UNSIGNED[buffer.dtype.itemsize])
    swizzle = _SWIZZLES[tensor_map.swizzle]
    return Descriptor(slot, data_type, swizzle, buffer.shape[::-1], tensor_map.box[::-1])


def _problem(tensor_map: TensorMap, shape: tuple[int, ...], itemsize: int) -> str | None:
    box, swizzle = tensor_map.box, tensor_map.swizzle
    if not 1 <= len(shape) <= 5 or not all(1 <= size <= _LONGEST_AXIS for size in shape):
        return "TMA takes one to five axes, each of 1 to 2**31 elements."
    if itemsize not in _UNSIGNED:
        return "TMA takes elements of 1, 2, 4 or 8 bytes."
    if math.prod(shape[1:]) * itemsize >= 2**40:
        return "TMA takes strides below 2**40 bytes."
    if len(box) != len(shape):
        return f"The box needs a size for each of the {len(shape)} axes."
    if not all(1 <= size <= 256 for size in box):
        return "Each size of the box must be 1 to 256."
    if (nbytes := math.prod(box) * itemsize) > MOST_SHARED:
        return f"The box has {nbytes} bytes, but no block has over {MOST_SHARED} of shared memory."
    if len(shape) > 1 and shape[-1] * itemsize % 16:
        return (
            f"Rows must be a multiple of 16 bytes, not {shape[-1] * itemsize}: pad the last axis."
        )
    if box[-1] * itemsize % 16:
        return f"The box's last axis must be a multiple of 16 bytes, not {box[-1] * itemsize}."
    if swizzle and box[-1] * itemsize > swizzle:
        return (
            f"With swizzle={swizzle}, the box's last axis can be {swizzle} bytes at most, "
            f"not {box[-1] * itemsize}."
        )
    return None
