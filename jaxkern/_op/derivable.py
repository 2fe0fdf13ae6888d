"""Tells `op.check` what kind of derivative a function of one array has."""

from __future__ import annotations

from collections.abc import Callable

import jax
import jax.numpy as jnp

from jaxkern._launch.derivatives import derivative_p
from jaxkern._op.leaves import Leaves
from jaxkern._op.staging import primitives

_CHOSEN = ("custom_jvp_call", "custom_vjp_call", "stop_gradient")


def is_derived(function: Callable[[jax.Array], Leaves], x: jax.Array) -> bool:
    """Whether a derived kernel takes part in its derivative, and both modes work for `x`."""

    def both_modes(x: jax.Array) -> tuple[Leaves, jax.Array]:
        tangents = jax.jvp(function, [x], [x])[1]
        values, back = jax.vjp(function, x)
        return tangents, back(values)[0]

    try:
        traced = jax.jit(both_modes).trace(x)
    except Exception:  # JAX has no one class for a function that it cannot differentiate.
        return False
    if derivative_p.name not in primitives(traced.jaxpr.jaxpr):
        return False
    # A tape that overflows has printed its own message, and makes the whole gradient NaN.
    return not jnp.isnan(traced.lower().compile()(x)[1]).all()


def has_chosen_derivative(function: Callable[[jax.Array], Leaves], x: jax.Array) -> bool:
    """Whether a part of it has a rule or stops the gradient, and so may be a surrogate."""
    return any(name.startswith(_CHOSEN) for name in primitives(jax.make_jaxpr(function)(x).jaxpr))
