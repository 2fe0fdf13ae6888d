"""Where each example of each buffer lies in memory under vmap."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from jaxkern._arguments.binding import Binding, Buffer
from jaxkern._errors import ArgumentError
from jaxkern._types import Shape


@dataclass(frozen=True)
class Layout:
    """The buffers of a call as XLA stores them, and as a handler steps through them."""

    leading: tuple[Shape, ...]
    """The batch axes of each buffer."""
    pitches: tuple[int, ...]
    """The bytes of one example of each buffer, with its padding."""
    batch: Shape
    """The batch, merged into as few levels as possible."""
    strides: tuple[tuple[int, ...], ...]
    """By buffer, the bytes of a step at each of those levels."""

    @property
    def examples(self) -> int:
        return math.prod(self.batch)


def layout(
    binding: Binding,
    operand_shapes: Sequence[Shape],
    batch: Shape,
    alignments: Callable[[], Sequence[int]] | None = None,
) -> Layout:
    """Pads the examples of each buffer to its alignment.

    `alignments` is called only for several examples, since it has to parse the kernel.
    """
    shapes, written = dict(zip(binding.operands, operand_shapes, strict=True)), binding.results
    pitches = [buffer.nbytes for buffer in binding.buffers]
    # Every example needs its own copy of what is written.
    leading = [batch if i in written else shapes[i][: len(batch)] for i in range(len(pitches))]
    if alignments and math.prod(batch) > 1:
        needs = zip(pitches, alignments(), leading, strict=True)
        pitches = [n + -n % need if math.prod(axes) > 1 else n for n, need, axes in needs]
    return Layout(tuple(leading), tuple(pitches), *_merged(batch, leading, pitches))


def check_fits(title: object, buffer: Buffer, batch: Shape, pitch: int) -> None:
    """Refuses a batch of examples of `pitch` bytes, for which XLA's sizes would overflow."""
    if math.prod(filter(None, batch)) * pitch >= 2**63:
        raise ArgumentError(
            f"{title}\n  `{buffer.name}`, of {pitch} bytes an example, spans 2**63 bytes or more "
            f"under vmap over {batch}.\n  Check its shape, or map over fewer examples."
        )


def _merged(
    batch: Shape, leading: Sequence[Shape], pitches: Sequence[int]
) -> tuple[Shape, tuple[tuple[int, ...], ...]]:
    """Joins two axes wherever every buffer steps through them as through one."""
    sizes: list[int] = []
    levels: list[list[int]] = []
    for axis, size in enumerate(batch):
        if size == 1:
            continue
        strides = [
            pitch * math.prod(shape[axis + 1 :]) if shape[axis] > 1 else 0
            for shape, pitch in zip(leading, pitches, strict=True)
        ]
        if levels and levels[-1] == [stride * size for stride in strides]:
            size *= sizes.pop()
            levels.pop()
        sizes.append(size)
        levels.append(strides)
    return tuple(sizes), tuple(tuple(level[i] for level in levels) for i in range(len(pitches)))
