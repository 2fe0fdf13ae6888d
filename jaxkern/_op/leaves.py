"""Flat lists of arrays with None for zero, and functions of them: staged, and differentiated."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad, partial_eval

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


def tangent_avals(avals: Sequence[Any]) -> Leaves:
    """The type of each tangent, or None where there is none."""
    return [a.to_tangent_aval() if a is not None and is_inexact(a) else None for a in avals]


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


class Staged:
    """Takes the leaves that it was traced with, then the traced values that it closed over."""

    tree: Any  # of the result

    def __init__(
        self,
        function: Callable[[Leaves], Any],
        leaves: Leaves,
        leaf_names: Sequence[str] = (),
        name: str = "rule",
    ) -> None:
        def flat(*xs: Any) -> Leaves:
            outs, self.tree = jax.tree.flatten(function(list(xs)))
            return outs

        flat.__name__ = flat.__qualname__ = name
        if leaf_names:
            flat.__signature__ = _signature(leaf_names)  # type: ignore[attr-defined]
        closed = jax.make_jaxpr(flat)(*leaves)
        self.avals, self.effects = closed.out_avals, closed.effects
        self._count = len(leaves)
        self._traced = [isinstance(const, jax.core.Tracer) for const in closed.consts]
        self._tracers = [c for c, traced in zip(closed.consts, self._traced, strict=True) if traced]
        self._consts = [None if t else c for c, t in zip(closed.consts, self._traced, strict=True)]
        self._jaxpr = closed.jaxpr

    def __call__(self, operands: Leaves) -> Any:
        return self.tree.unflatten(self.flat(operands))

    def flat(self, operands: Leaves) -> Leaves:
        """The leaves of the result."""
        consts = scatter(operands[self._count :], self._traced, self._consts)
        return jax.core.eval_jaxpr(self._jaxpr, consts, *operands[: self._count])

    def take_tracers(self) -> Leaves:
        """Hands over the traced values that the function closed over, and forgets them."""
        tracers, self._tracers = self._tracers, []
        return tracers

    def reads(self, count: int) -> list[bool]:
        """Which leaves the first `count` results depend on."""
        wanted = [index < count for index in range(len(self.avals))]
        return list(partial_eval.dce_jaxpr(self._jaxpr, wanted)[1])[-self._count :]

    def forwarded(self) -> list[int | None]:
        """For each result, the index of the leaf that it merely is, if any."""
        indices = {id(var): index for index, var in enumerate(self._jaxpr.invars)}
        return [indices.get(id(var)) for var in self._jaxpr.outvars]


def _signature(names: Sequence[str]) -> inspect.Signature | None:
    """Makes JAX's errors about a traced value name the user's argument."""
    identifiers = [re.sub(r"\W+", "_", name).rstrip("_") for name in names]
    try:
        kind = inspect.Parameter.POSITIONAL_ONLY
        return inspect.Signature([inspect.Parameter(name, kind) for name in identifiers])
    except ValueError:
        return None
