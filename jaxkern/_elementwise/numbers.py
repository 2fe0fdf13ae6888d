"""The numbers that an elementwise op has kept out of its trace, since JAX would narrow them."""

from __future__ import annotations

import dataclasses
import textwrap
import warnings
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._arguments import rounding, scalars
from jaxkern._arguments.arrays import Mismatch, needs_x64
from jaxkern._elementwise.instance import Instance, head_of
from jaxkern._errors import ArgumentError
from jaxkern._op.whole import zero_like
from jaxkern._types import CType


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float | complex | np.number) and not isinstance(value, bool)


def placeholder(value: Any) -> Any:
    """What takes part in deducing types and broadcasting: the value, or a zero for a number."""
    return zero_like(value) if _is_number(value) else value


def with_whole(
    instance: Instance, arrays: Sequence[jax.Array], args: Sequence[Any]
) -> tuple[Instance, list[jax.Array]]:
    """The instance and its operands, with each number of `args` in place of its zero."""
    operands, types = list(arrays), list(instance.parameters)
    for i, (slot, array) in enumerate(zip(head_of(instance.function).slots, arrays, strict=False)):
        what = f"{instance.function.expression}: `{slot.name}` is {types[i].name}"
        if not _is_number(args[i]):
            if rounding.is_suspect(array, types[i].dtype):
                warnings.warn(_indented(f"{what}, and {rounding.WARNING}"), stacklevel=1)
        elif needs_x64((number := _converted(args[i], types[i], what)).dtype):
            types[i] = _constant(types[i], number)
        else:
            operands[i] = jnp.full_like(array, number, number.dtype)
    return dataclasses.replace(instance, parameters=tuple(types)), operands


def _converted(number: Any, ctype: CType, what: str) -> np.ndarray:
    try:
        return scalars.convert(number, ctype.dtype, what)
    except Mismatch as mismatch:
        if isinstance(number, int):  # NumPy may have no type for it either.
            raise ArgumentError(_indented(mismatch)) from None
        warnings.warn(_indented(mismatch), stacklevel=1)
    with np.errstate(all="ignore"):
        return np.asarray(number).astype(jnp.dtype(ctype.dtype))


def _constant(ctype: CType, number: np.ndarray) -> CType:
    """No operand can hold it, so the kernel casts the zero to a type that stands for it."""
    words = ", ".join(f"{word}ull" for word in np.frombuffer(number.tobytes(), np.uint64))
    name = f"::__jk_map::_Constant<{ctype.name.removeprefix('const ')}, {words}>"
    return dataclasses.replace(ctype, name=name)


def _indented(problem: object) -> str:
    return textwrap.indent(str(problem), "  ").lstrip()
