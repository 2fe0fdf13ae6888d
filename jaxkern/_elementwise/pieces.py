"""An elementwise function whose shape is not final, as a vmap over pieces whose shape is.

A kernel is written for one shape. On an automatic mesh XLA picks each device's part later, and an
export may leave sizes symbolic. Only a vmapped axis can follow either.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Callable, Sequence

import jax

from jaxkern._call.layout import concrete
from jaxkern._types import Shape


def over(
    launch: Callable[..., Sequence[jax.Array]],
    operands: Sequence[jax.Array],
    shape: Shape,
    devices: int,
) -> list[jax.Array]:
    """Maps `launch(examples, *pieces)` over operands that broadcast to `shape`."""
    if devices == 1:
        levels = max(i for i, size in enumerate(shape, 1) if not isinstance(size, int))
        shapes = [x.shape for x in operands]
        batch = shape[:levels]
    else:
        # Any axis may be split, so a piece is what a device would have of the last one.
        last = shape[-1]
        size = last // devices if isinstance(last, int) and last % devices == 0 else 1
        batch = (*shape[:-1], last // size)
        shapes = [
            (*x.shape[:-1], *((1, 1) if x.shape[-1] == 1 else (batch[-1], size))) for x in operands
        ]
    function = functools.partial(launch, math.prod(concrete(batch)))
    for level in reversed(range(len(batch))):
        if batch[level] != 1:
            function = jax.vmap(function, tuple(None if s[level] == 1 else 0 for s in shapes))
    squeezed = [(*(n for n in s[: len(batch)] if n != 1), *s[len(batch) :]) for s in shapes]
    results = function(*(x.reshape(own) for x, own in zip(operands, squeezed, strict=True)))
    return [result.reshape(shape) for result in results]
