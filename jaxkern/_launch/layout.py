"""Where each example of each buffer lies in memory under vmap."""

from __future__ import annotations

import math
from collections.abc import Sequence
from dataclasses import dataclass

from jaxkern._launch.binding import Binding


@dataclass(frozen=True)
class Layout:
    """`batch` has as few levels as possible, and `strides` a size in bytes for each, by buffer."""

    batch: tuple[int, ...]
    strides: tuple[tuple[int, ...], ...]

    @property
    def examples(self) -> int:
        return math.prod(self.batch)


def leading_shapes(
    binding: Binding, operand_shapes: Sequence[tuple[int, ...]], batch: tuple[int, ...]
) -> list[tuple[int, ...]]:
    """The batch axes of each buffer. Every example needs its own copy of what is written."""
    shapes = dict(zip(binding.operands, operand_shapes, strict=True))
    written = set(binding.results)
    return [batch if i in written else shapes[i][: len(batch)] for i in range(len(binding.buffers))]


def layout(
    batch: tuple[int, ...], leading: Sequence[tuple[int, ...]], pitches: Sequence[int]
) -> Layout:
    """The layout of buffers with those batch axes, whose examples are `pitches` bytes apart."""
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
    by_buffer = tuple(tuple(level[i] for level in levels) for i in range(len(pitches)))
    return Layout(tuple(sizes), by_buffer)
