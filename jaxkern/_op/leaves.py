"""Flat lists of arrays with None for zero, and functions of them, differentiated."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, batching

Leaves = list[Any]
"""Arrays or their types, in which None is a zero or is not wanted."""


def scatter(values: Sequence[Any], mask: Sequence[bool], rest: Leaves | None = None) -> Leaves:
    """Puts `values` where `mask` is true, and elsewhere what `rest` has there, or None."""
    remaining = iter(values)
    others = [None] * len(mask) if rest is None else rest
    return [next(remaining) if m else other for m, other in zip(mask, others, strict=True)]


def present(leaves: Sequence[Any]) -> Leaves:
    """The leaves that are not None."""
    return [leaf for leaf in leaves if leaf is not None]


def instantiate(leaves: Leaves, avals: Sequence[Any]) -> Leaves:
    """An array for each type in `avals`, with zeros for None."""
    return [
        ad.zeros_like_aval(aval) if leaf is None and aval is not None else leaf
        for leaf, aval in zip(leaves, avals, strict=True)
    ]


def is_inexact(aval: Any) -> bool:
    """Whether values of this type have derivatives."""
    return jnp.issubdtype(aval.dtype, jnp.inexact)


def is_ref(leaf: Any) -> bool:
    """Whether it is a `jax.Ref`, traced or not."""
    return isinstance(leaf, jax.Ref)


def tangent_avals(avals: Sequence[Any]) -> Leaves:
    """The type of each tangent, or None where there is none."""
    return [a.to_tangent_aval() if a is not None and is_inexact(a) else None for a in avals]


def leading(axis: Any, x: jax.Array, dim: int | None) -> jax.Array:
    """For a batching rule: `x` with the batch as its axis 0, repeated if it has none."""
    if dim is None:
        return batching.broadcast(x, axis.size, 0, axis.explicit_mesh_axis)
    return jnp.moveaxis(x, dim, 0)


def push(function: Callable[[Leaves], Leaves], primals: Leaves, tangents: Leaves) -> Leaves:
    """`jax.jvp` that leaves alone the inputs whose tangent is None."""
    mask = [tangent is not None for tangent in tangents]
    chosen = [primal for primal, m in zip(primals, mask, strict=True) if m]
    moved = lambda xs: function(scatter(xs, mask, primals))  # noqa: E731
    return jax.jvp(moved, [chosen], [present(tangents)])[1]


def pull(
    function: Callable[[Leaves], Leaves], primals: Leaves, avals: Leaves, cts: Leaves
) -> Leaves:
    """`jax.vjp` in the inputs that have a type in `avals`."""
    mask = [aval is not None for aval in avals]
    chosen = [primal for primal, m in zip(primals, mask, strict=True) if m]
    _, back = jax.vjp(_restricted(function, primals, mask, cts), chosen)
    return scatter(back(present(cts))[0], mask)


def transpose(
    function: Callable[[Leaves], Leaves], others: Leaves, avals: Leaves, cts: Leaves
) -> Leaves:
    """`jax.linear_transpose` in the inputs that have a type in `avals`."""
    mask = [aval is not None for aval in avals]
    zeros = [ad.zeros_like_aval(aval) for aval in present(avals)]
    back = jax.linear_transpose(_restricted(function, others, mask, cts), zeros)
    return scatter(back(present(cts))[0], mask)


def _restricted(
    function: Callable[[Leaves], Leaves], primals: Leaves, mask: list[bool], cts: Leaves
) -> Callable[[Leaves], Leaves]:
    """`function` from the inputs that `mask` picks to the outputs that have a cotangent."""

    def restricted(xs: Leaves) -> Leaves:
        outs = function(scatter(xs, mask, primals))
        return [out for out, ct in zip(outs, cts, strict=True) if ct is not None]

    return restricted
