"""Chooses how a GPU runs a batch: in one grid, with small blocks packed, or in a loop."""

from __future__ import annotations

import math
import warnings
import weakref
from typing import NamedTuple

from jaxkern._arch import ALWAYS_FITS, MAX_GRID
from jaxkern._call.layout import Layout
from jaxkern._compile.base import Compiled, Function
from jaxkern._launch.launch import Launch
from jaxkern._launch.specializing import known
from jaxkern._ptx.packing import Footprint, footprint
from jaxkern._ptx.parser import parse
from jaxkern._ptx.passes.kernel import Unrewritable
from jaxkern._target.limits import Dim3

BUSY_BLOCKS = 2048
"""Packing leaves at least so many real blocks. With fewer, it would only leave multiprocessors
idle, and make examples that branch apart take turns in one warp."""

_MOST_PACKED_SHARED = 16 * 1024  # Blocks with more would waste much of a multiprocessor's.
_MOST_QUIET_LAUNCHES = 64

_warned: weakref.WeakKeyDictionary[Function, set[str]] = weakref.WeakKeyDictionary()


class Fold(NamedTuple):
    """A launch multiplies `dimension` of `grid` by its examples, and divides it by `pack`."""

    dimension: int
    grid: Dim3
    examples_per_launch: int
    pack: int = 1
    footprint: Footprint | None = None  # of each of the kernel's blocks, if they are packed


def check_foldable(launch: Launch, compiled: Compiled, layout: Layout) -> None:
    """Raises `Unrewritable` for what the launch alone shows. The passes know of more."""
    binding = launch.binding
    if compiled.tile:
        raise Unrewritable("it is a Tile kernel")
    if compiled.pointer:
        raise Unrewritable(
            "the kernel is a function pointer", "Load it from its source or its PTX."
        )
    if compiled.ptx is None:
        raise Unrewritable("the kernel has no PTX", "Load it from PTX, or a fatbin that holds PTX.")
    if launch.geometry.cooperative:
        raise Unrewritable("all blocks of a cooperative launch must be resident at once")
    for symbol in binding.symbols:
        if any(layout.strides[symbol.buffer]):
            raise Unrewritable(
                f"each example has its own value of `{binding.buffers[symbol.buffer].name}`",
                "Pass it as an argument, and not in `symbols`.",
            )
    if any(any(layout.strides[each.slot.buffer]) for each in binding.descriptors):
        raise Unrewritable("each example has its own tensor map")


def fold(launch: Launch, examples: int) -> Fold:
    """Takes the slowest dimension that is long enough, since it needs the fewest divisions."""
    grid, cluster = launch.geometry.grid, launch.geometry.cluster or (1, 1, 1)
    dimensions = [0] if grid == (1, 1, 1) else [2, 1, 0]
    folds = [_along(d, grid) for d in dimensions if math.prod(cluster[d + 1 :]) == 1]
    return max(folds, key=lambda fold: min(fold.examples_per_launch, examples))


def _along(dimension: int, grid: Dim3) -> Fold:
    blocks = math.prod(grid[dimension:])
    x, y, z = (*grid[:dimension], blocks, 1, 1)[:3]
    return Fold(dimension, (x, y, z), MAX_GRID[dimension] // blocks)


def packed(launch: Launch, compiled: Compiled, examples: int) -> Fold | None:
    """A fold with several of the kernel's blocks in each real one, where that is safe and pays."""
    shape, along_x = launch.geometry, _along(0, launch.geometry.grid)
    spare = min(examples * math.prod(shape.grid) // BUSY_BLOCKS, along_x.examples_per_launch)
    if spare < 2 or shape.cluster or launch.settings:
        return None
    assert compiled.ptx is not None
    each = footprint(parse(compiled.ptx), compiled.symbol, known(launch), shape.shared)
    if each is None:
        return None
    shared = max(each.static_shared + each.dynamic_stride, 1)
    most = min(spare, ALWAYS_FITS // each.width, _MOST_PACKED_SHARED // shared)
    if most < 2:
        return None
    pack = 1 << most.bit_length() - 1  # Few sizes of batch then need a cubin of their own.
    # Only the last launch may end within a real block, since the kernel knows only that end.
    per_launch = along_x.examples_per_launch // pack * pack
    return Fold(0, along_x.grid, per_launch, pack, each)


def warn_of_loop(
    launch: Launch, launches: int, reason: Unrewritable, is_symbolic: bool = False
) -> None:
    """Warns once for a kernel and a reason, if the launches are many."""
    if launches <= _MOST_QUIET_LAUNCHES or str(reason) in _warned.get(launch.function, ()):
        return
    advice = reason.advice or "Give the kernel the batch as an axis of its own, in place of vmap."
    count = "a launch for each example" if is_symbolic else f"{launches} launches"
    warnings.warn(
        f"vmap of {launch.compiled.name} loops over {count}, since {reason}.\n  {advice}",
        stacklevel=1,
    )
    _warned.setdefault(launch.function, set()).add(str(reason))
