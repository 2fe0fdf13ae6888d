"""Where each example of each buffer lies in memory under vmap."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

from jaxkern._arguments.binding import Binding, Buffer
from jaxkern._errors import ArgumentError
from jaxkern._types import Shape

_SYMBOLIC_SIZE = 2**20  # What a symbolic axis counts as, where speed depends on it.


@dataclass(frozen=True)
class Total(Buffer):
    """A result that holds the sum over some batch axes, and has size 1 along those.

    In a launch it starts as zeros, and the examples all add to it atomically.
    """

    axes: tuple[int, ...]  # negative, since a further vmap puts its axis first


def summed_axes(buffer: Buffer) -> tuple[int, ...]:
    return buffer.axes if isinstance(buffer, Total) else ()


def result_axes(buffer: Buffer, batch: Shape) -> Shape:
    """The batch axes of a result. Every example needs its own copy of what it overwrites."""
    return tuple(1 if i in summed_axes(buffer) else n for i, n in enumerate(batch, -len(batch)))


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
    open: Shape = ()
    """If the handler must read the batch's sizes from its buffers, the axes as they were traced.
    Each that is not of size 1 is then a level, and `batch` and `strides` are only stand-ins."""
    devices: int = 1
    """Over how many XLA may split an open batch."""

    @property
    def examples(self) -> int:
        """For an open batch, an estimate of those on one device."""
        return max(math.prod(self.batch) // self.devices, 2 if self.open else 1)

    @property
    def is_symbolic(self) -> bool:
        return is_symbolic(self.open)


def is_symbolic(shape: Shape) -> bool:
    return not all(isinstance(size, int) for size in shape)


def layout(
    binding: Binding,
    operand_shapes: Sequence[Shape],
    batch: Shape,
    alignments: Callable[[], Sequence[int]] | None = None,
    devices: int = 1,
) -> Layout:
    """Pads the examples of each buffer to its alignment.

    `alignments` is called only for several examples, since it has to parse the kernel. XLA may
    split the batch over `devices`.
    """
    shapes, written = dict(zip(binding.operands, operand_shapes, strict=True)), binding.results
    leading = tuple(
        result_axes(buffer, batch) if i in written else shapes[i][: len(batch)]
        for i, buffer in enumerate(binding.buffers)
    )
    pitches = [buffer.nbytes for buffer in binding.buffers]
    sizes, own = concrete(batch), [concrete(axes) for axes in leading]
    if alignments and math.prod(sizes) > 1:
        needs = zip(pitches, alignments(), own, strict=True)
        pitches = [n + -n % need if math.prod(axes) > 1 else n for n, need, axes in needs]
    is_open = is_symbolic(batch) or (devices > 1 and math.prod(sizes) > 1)
    levels = _levels(sizes, own, pitches, may_merge=not is_open)
    return Layout(leading, tuple(pitches), *levels, *((batch, devices) if is_open else ()))


def check_fits(title: object, buffer: Buffer, batch: Shape, pitch: int) -> None:
    """Refuses a batch of examples of `pitch` bytes, for which XLA's sizes would overflow."""
    if math.prod(size for size in batch if isinstance(size, int) and size) * pitch >= 2**63:
        raise ArgumentError(
            f"{title}\n  `{buffer.name}`, of {pitch} bytes an example, spans 2**63 bytes or more "
            f"under vmap over {batch}.\n  Check its shape, or map over fewer examples."
        )


def concrete(axes: Shape) -> Shape:
    """The sizes, with a stand-in for each symbolic one. Several must not overflow a stride."""
    count = sum(not isinstance(size, int) for size in axes)
    stand_in = max(round(_SYMBOLIC_SIZE ** (1 / max(count, 1))), 2)
    return tuple(size if isinstance(size, int) else stand_in for size in axes)


def _levels(
    batch: Shape, leading: Sequence[Shape], pitches: Sequence[int], may_merge: bool
) -> tuple[Shape, tuple[tuple[int, ...], ...]]:
    """Merging joins two axes wherever every buffer steps through them as through one."""
    sizes: list[int] = []
    levels: list[list[int]] = []
    for axis, size in enumerate(batch):
        if size == 1:
            continue
        strides = [
            pitch * math.prod(shape[axis + 1 :]) if shape[axis] > 1 else 0
            for shape, pitch in zip(leading, pitches, strict=True)
        ]
        if may_merge and levels and levels[-1] == [stride * size for stride in strides]:
            size *= sizes.pop()
            levels.pop()
        sizes.append(size)
        levels.append(strides)
    return tuple(sizes), tuple(tuple(level[i] for level in levels) for i in range(len(pitches)))
