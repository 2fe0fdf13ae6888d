"""An open batch: XLA may split it over an automatic mesh, and the handler reads its sizes.

XLA's partitioner splits the leading axes of all buffers of high enough rank in the same way, and
gives each device the others whole. So a buffer is stored as `[1, *levels, *example]`, or flat if
all examples read the same. csrc/open_batch.h is the handler's side.
"""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import mlir
from jaxlib.mlir import ir

from jaxkern._arguments.binding import Binding, Buffer, Role
from jaxkern._call.layout import Layout
from jaxkern._types import Shape


def target(name: str, layout: Layout) -> str:
    """The name under which XLA treats the handler `name` as the layout needs."""
    if layout.devices == 1:
        return name
    stem, _, version = name.rpartition("_")
    return f"{stem}_{'uneven' if is_uneven(layout) else 'split'}_{version}"


def is_flat(buffer: Buffer, axes: Shape) -> bool:
    return buffer.role is Role.INPUT and all(size == 1 for size in axes)


def stored_levels(layout: Layout, axes: Shape) -> Shape:
    """The size on each level of a buffer with those batch axes.

    An axis of size 1 would be split like any other, and all devices but the first would get
    padding. So what examples share along one level, but not along all, is repeated for each device.
    """
    pairs = zip(layout.open, axes, strict=True)
    return tuple(_repeats(layout, size) if own == 1 else own for size, own in pairs if size != 1)


def _repeats(layout: Layout, size: Any) -> int:
    return min(size, layout.devices) if isinstance(size, int) else layout.devices


def is_uneven(layout: Layout) -> bool:
    """Whether XLA may pad a level, which it does when the shards do not divide it."""
    sizes = _sizes(layout)
    return layout.devices > 1 and any(not isinstance(n, int) or n % layout.devices for n in sizes)


def _sizes(layout: Layout) -> Shape:
    return tuple(size for size in layout.open if size != 1)


def marks_shape(layout: Layout) -> Shape:
    sizes = _sizes(layout)
    return (1, *(_repeats(layout, n) if isinstance(n, int) else n for n in sizes), len(sizes))


def marks(shape: Shape) -> list[jax.Array]:
    """The operand from which a handler learns where its shard starts, and so where padding does."""
    column = (*shape[:-1], 1)
    counts = [n - jax.lax.broadcasted_iota(jnp.int32, column, i) for i, n in enumerate(shape[:-1])]
    return [jnp.concatenate(counts[1:], -1, dtype=jnp.int32)]


def describe(binding: Binding, layout: Layout) -> Any:
    """The fields of a record that `OpenBatch` reads, after one that says whether there are any."""
    if not layout.open:
        return False
    operands, results = binding.operands, binding.results
    axes = [axis for axis, size in enumerate(layout.open) if size != 1]
    levels = []
    for axis, count in zip(axes, marks_shape(layout)[1:], strict=False):
        size = layout.open[axis]
        whole = next(i for i, own in enumerate(layout.leading) if own[axis] != 1)
        place = (True, results.index(whole)) if whole in results else (False, operands.index(whole))
        if isinstance(size, int):
            shards = (n for n in range(2, layout.devices + 1) if layout.devices % n == 0)
            levels.append((place, size, count, sorted({-(-size // n) for n in shards if size % n})))
        else:
            levels.append((place, 0, 0, []))
    return True, levels, is_uneven(layout) and (True, len(operands)), [*aliases(binding).items()]


def aliases(binding: Binding) -> dict[int, int]:
    """The result of each operand that is a starting value."""
    results = binding.results
    return {n: results.index(i) for n, i in enumerate(binding.operands) if i in results}


def attributes(layout: Layout, operands: Sequence[Shape], results: Sequence[Shape]) -> Any:
    """Shardy follows the rule to spread shardings, and the partitioner then splits by the count."""
    if layout.devices == 1:
        return None
    # A symbolic size has none to give. Shardy reads sizes only to split an axis into factors.
    sizes = [n if isinstance(n, int) else layout.devices for n in _sizes(layout)]
    count = 1 + len(sizes)

    def factors(shape: Shape) -> Iterator[int]:
        """Only the levels are in common. A result's leading 1 may be sharded too, and if that
        reached the operands, all devices but the first would run on padding."""
        for axis, size in enumerate(shape):
            if 0 < axis < count:
                yield axis - 1
            else:
                sizes.append(size)
                yield len(sizes) - 1

    def side(shapes: Sequence[Shape]) -> str:
        return ", ".join(f"[{', '.join(map(_name, factors(shape)))}]" for shape in shapes)

    mappings = f"({side(operands)})->({side(results)})"
    named = ", ".join(f"{_name(i)}={size}" for i, size in enumerate(sizes))
    rule, frontend = f"#sdy.op_sharding_rule<{mappings} {{{named}}}, custom>", {}
    found = {}
    if layout.is_symbolic:
        # Until its sizes are known the call has more operands, which a parsed rule would not fit.
        # This is the form in which XLA itself carries a rule through HLO.
        frontend["xla.sdy.sharding_rule"] = rule
    else:
        found["sdy.sharding_rule"] = ir.Attribute.parse(rule)
    frontend["num_batch_dims"] = str(count)
    return {**found, "mhlo.frontend_attributes": mlir.ir_attribute(frontend)}


def _name(factor: int) -> str:
    """Shardy's: i to z, and then z_1 and on."""
    return chr(ord("i") + factor) if factor <= 17 else f"z_{factor - 17}"


def store(x: jax.Array, layout: Layout, shape: Shape) -> jax.Array:
    """`x`, which has the traced batch axes and then those of a stored example, in that `shape`."""
    if len(shape) == 1:
        return x.reshape(shape)
    axes = (own for size, own in zip(layout.open, x.shape, strict=False) if size != 1)
    levels = (1, *axes)
    return jnp.broadcast_to(x.reshape(*levels, *shape[len(levels) :]), shape)


def restore(x: jax.Array, layout: Layout, axes: Shape, example: Shape) -> jax.Array:
    """A stored result with those batch axes. Along a shared one each device has its own sum."""
    if x.ndim > 1:
        levels = (own for size, own in zip(layout.open, axes, strict=True) if size != 1)
        shared = [i for i, own in enumerate(levels, 1) if own == 1 and x.shape[i] != 1]
        x = x.sum(shared) if shared else x
    return x.reshape(*axes, *example)


def stored_shape(layout: Layout, buffer: Buffer, axes: Shape, example: Shape) -> Shape:
    """A buffer with no batch axes at all is one for each device."""
    if not axes or is_flat(buffer, axes):
        return (math.prod(example),)
    return (1, *stored_levels(layout, axes), *(example or (1,)))
