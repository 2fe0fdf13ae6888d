"""The gradient of an input that examples share: they all add to one, and need none of their own.

Axes count from the batch's end, as negative numbers, since a further vmap puts its axis first.
"""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax

from jaxkern._arguments.binding import Buffer, Role
from jaxkern._call.layout import is_symbolic
from jaxkern._types import Shape

Axes = tuple[int, ...]

# Atomic sums take turns, and each one rounds. So a large batch adds to several copies.
_EXAMPLES_A_COPY, _MOST_EXAMPLES_A_COPY = 2**12, 2**17
# Many threads of one example add to each place of an input that is this much smaller than it.
# A gradient for each example is then quicker, and its memory does not matter.
_NEGLIGIBLE = 8
# A symbolic axis cannot be cut into copies, and may be long. A small input then has one an example.
_SMALL_BYTES = 4096


def shared_axes(buffer: Buffer, shape: Shape, batch: Shape, example_bytes: int) -> Axes:
    """Along which axes the examples should add to one cotangent of an operand of that shape."""
    if buffer.role is not Role.INPUT or buffer.nbytes * _NEGLIGIBLE <= example_bytes:
        return ()
    axes = (i - len(batch) for i, size in enumerate(batch) if shape[i] == 1 and size != 1)
    is_small = buffer.nbytes <= _SMALL_BYTES
    return tuple(axis for axis in axes if isinstance(batch[axis], int) or not is_small)


def in_copies(
    run: Callable[[Sequence[Any], Shape, Sequence[Axes]], list[jax.Array]],
    operands: Sequence[Any],
    batch: Shape,
    shared: Sequence[Axes],
    devices: int,
) -> list[jax.Array]:
    """`run(operands, batch, shared)`, with an axis cut in two if too many examples share a sum.

    They then share it only along the outer part, so that neighbours add to different copies.
    """
    axes = max(shared, key=lambda axes: _examples(batch, axes), default=())
    if (examples := _examples(batch, axes) // devices) <= _EXAMPLES_A_COPY:
        return run(operands, batch, shared)
    axis = max(axes, key=batch.__getitem__)
    size, at = batch[axis], len(batch) + axis
    copies = _copies(size, examples, devices)

    def cut(shape: Shape) -> Shape:
        parts = (1, 1) if shape[at] == 1 else (size // copies, copies)
        return (*shape[:at], *parts, *shape[at + 1 :])

    def joined(x: jax.Array, axes: Axes) -> jax.Array:
        return x.sum(at + 1) if axis in axes else x.reshape(*x.shape[:at], size, *x.shape[at + 2 :])

    moved = [tuple(a - 1 if a <= axis else a for a in axes) for axes in shared]
    results = run([x.reshape(cut(x.shape)) for x in operands], cut(batch), moved)
    return list(map(joined, results, shared))


def _examples(batch: Shape, axes: Axes) -> int:
    sizes = tuple(batch[axis] for axis in axes)
    return 1 if is_symbolic(sizes) else math.prod(sizes)


def _copies(size: int, examples: int, devices: int) -> int:
    """A divisor of the axis. Devices that divide the axis must still divide its outer part."""
    part = 1 if size % devices else size // devices
    small = [n for n in range(1, math.isqrt(part) + 1) if part % n == 0]
    divisors = [*small, *(part // n for n in small), size]
    enough = [n for n in divisors if n == size or examples <= n * _MOST_EXAMPLES_A_COPY]
    return min(enough, key=lambda n: abs(math.log(n * _EXAMPLES_A_COPY / examples)))
