"""Makes the examples of a `vmap` more rows of an op, where that saves a gradient for each.

A vmapped backward rule gives each example its own gradient of a shared weight, and JAX then sums
them. With `batch_argnames` one call on all the rows gives the sum directly. Its residuals must come
from a forward rule on all the rows too, so the choice is made when the op is differentiated.

The op's results pass through a primitive that computes nothing. It notes each `vmap`, and its JVP
either hands on the tangents that the op gave, or makes the call again and leaves the first unused.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax.extend import core
from jax.interpreters import ad, batching, mlir

from jaxkern._op.leaves import Leaves, is_inexact, leading, present, pull, scatter
from jaxkern._op.partition import Rows
from jaxkern._op.staging import Staged

_MOST_ELEMENTS = 2**31  # A kernel that was written for one example may index with an int.


class _Level(NamedTuple):
    """One `vmap`: its size, and the leaves that it maps. Their axes lead, outermost first."""

    size: Any
    mapped: tuple[bool, ...]


def mergeable(rows: Rows, leaves: Leaves) -> Any:
    """`rows(leaves)`, which remembers its arguments."""
    outs, tree = jax.tree.flatten(rows(leaves))
    has_weight = any(is_inexact(x) and not b for x, b in zip(leaves, rows.batched, strict=True))
    if has_weight and not rows.shares_key(leaves):
        outs = rows_p.bind(*outs, *leaves, rows=rows, levels=())
    return jax.tree.unflatten(tree, outs)


def _split(operands: Sequence[Any], rows: Rows) -> tuple[Leaves, Leaves]:
    count = len(operands) - len(rows.batched)
    return list(operands[:count]), list(operands[count:])


def _batch(
    axis: Any, operands: Leaves, dims: Leaves, *, rows: Rows, levels: tuple[_Level, ...]
) -> tuple[Leaves, Leaves]:
    (outs, leaves), (out_dims, leaf_dims) = _split(operands, rows), _split(dims, rows)
    if not present(leaf_dims):
        is_shared = not present(out_dims)  # Otherwise the op has asked for its axis_index.
        return rows_p.bind(*operands, rows=rows, levels=levels) if is_shared else outs, out_dims
    outs = [leading(axis, x, dim) for x, dim in zip(outs, out_dims, strict=True)]
    pairs = zip(leaves, leaf_dims, strict=True)
    leaves = [x if dim is None else jnp.moveaxis(x, dim, 0) for x, dim in pairs]
    level = _Level(axis.size, tuple(dim is not None for dim in leaf_dims))
    return rows_p.bind(*outs, *leaves, rows=rows, levels=(level, *levels)), [0] * len(outs)


def _jvp(
    primals: Leaves, tangents: Leaves, *, rows: Rows, levels: tuple[_Level, ...]
) -> tuple[Leaves, Leaves]:
    (outs, leaves), (d_outs, d_leaves) = _split(primals, rows), _split(tangents, rows)
    moved = [type(t) is not ad.Zero and is_inexact(jax.typeof(t)) for t in d_leaves]
    shares_weight = any(m and not b for m, b in zip(moved, rows.batched, strict=True))
    if not shares_weight or not any(_is_rows(rows, level) for level in levels):
        return outs, d_outs
    merged = _merged(rows, levels)
    if not _can_merge(merged, leaves, moved, outs):
        return outs, d_outs
    chosen = [[x for x, m in zip(xs, moved, strict=True) if m] for xs in (leaves, d_leaves)]
    outs, d_outs = jax.jvp(lambda xs: merged(scatter(xs, moved, leaves)), chosen[:1], chosen[1:])
    return outs, [
        t if is_inexact(x) else ad.Zero(jax.typeof(x).to_tangent_aval())
        for x, t in zip(outs, d_outs, strict=True)
    ]


def _is_rows(rows: Rows, level: _Level) -> bool:
    """Whether its examples share all but the batch, as those of an ensemble do not."""
    return all(b or not m for m, b in zip(level.mapped, rows.batched, strict=True))


def _merged(rows: Rows, levels: Sequence[_Level]) -> Callable[[Leaves], Leaves]:
    """The op under its `vmap`s, of which only those that are not more rows remain."""
    kept = [level for level in levels if _is_rows(rows, level)]

    def on_rows(leaves: Leaves) -> Leaves:
        spread = [
            _spread(x, kept, index) if b else x
            for index, (x, b) in enumerate(zip(leaves, rows.batched, strict=True))
        ]
        return jax.tree.leaves(rows(spread, len(kept) + 1))

    function = on_rows
    for place, level in reversed(list(enumerate(levels))):
        if not _is_rows(rows, level):
            outer = [other for other in levels[:place] if _is_rows(rows, other)]
            axes = [
                sum(other.mapped[index] for other in outer) if m else None
                for index, m in enumerate(level.mapped)
            ]
            function = jax.vmap(function, (axes,), len(outer))
    return function


def _spread(x: jax.Array, levels: Sequence[_Level], index: int) -> jax.Array:
    """Repeats the rows of leaf `index` for the examples that share them."""
    shared = [axis for axis, level in enumerate(levels) if not level.mapped[index]]
    if not shared:
        return x
    x = jnp.expand_dims(x, shared)
    return jnp.broadcast_to(x, (*(level.size for level in levels), *x.shape[len(levels) :]))


def _can_merge(
    merged: Callable[[Leaves], Leaves], leaves: Leaves, moved: list[bool], outs: Leaves
) -> bool:
    """Whether the op and its backward pass take so many rows, and may be run a second time."""

    def both_passes(xs: Leaves) -> Leaves:
        values = merged(xs)
        avals = [jax.typeof(x) if m else None for x, m in zip(xs, moved, strict=True)]
        pull(merged, xs, avals, [x if is_inexact(x) else None for x in values])
        return values

    if not all(isinstance(n := jnp.size(x), int) and n < _MOST_ELEMENTS for x in (*leaves, *outs)):
        return False
    try:
        staged = Staged(both_passes, leaves)
    except Exception:  # A block or a grid has grown too large, or the op has a limit of its own.
        return False
    types = [
        [_placement(aval) for aval in avals] for avals in (staged.avals, map(jax.typeof, outs))
    ]
    return types[0] == types[1] and not staged.has_side_effects and not staged.take_tracers()


def _placement(aval: Any) -> tuple[Any, ...]:
    return aval.shape, aval.dtype, aval.sharding.spec, aval.manual_axis_type


def _transpose(cts: Leaves, *operands: Any, rows: Rows, levels: Any) -> Leaves:
    pairs = zip(cts, _split(operands, rows)[0], strict=True)
    return [ct if ad.is_undefined_primal(x) else None for ct, x in pairs] + [None] * len(
        rows.batched
    )


def _outs(*operands: Any, rows: Rows, levels: Any) -> Leaves:
    return _split(operands, rows)[0]


rows_p = core.Primitive("jaxkern_rows")
rows_p.multiple_results = True
rows_p.def_impl(_outs)
rows_p.def_abstract_eval(_outs)
ad.primitive_jvps[rows_p] = _jvp
ad.primitive_transposes[rows_p] = _transpose
batching.fancy_primitive_batchers[rows_p] = _batch
mlir.register_lowering(rows_p, lambda context, *operands, **params: _outs(*operands, **params))
