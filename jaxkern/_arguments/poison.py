"""Lets a caller fill the outputs that have no fill, so that what a kernel misses shows."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

NAN, HIGH, LOW = 1, 2, 3
"""The kinds of poison. What differs between them was not written: NaN alone may be a right answer,
and vanishes in a maximum."""

enabled = jax.make_user_context(default_value=0)
"""A context that holds the kind, or 0, and is read while tracing."""


def value(dtype: np.dtype) -> np.ndarray:
    """NaN, or an unlikely number where the dtype has none; or else a high or a low number."""
    kind = enabled.value
    if jnp.issubdtype(dtype, jnp.bool_):
        return np.array(kind != HIGH)
    if jnp.issubdtype(dtype, jnp.integer):
        limits = jnp.iinfo(dtype)
        choices = {NAN: limits.max // 11 * 7 + 1, HIGH: limits.max - 1, LOW: limits.min + 1}
        return np.array(choices[kind], dtype)
    largest = min(float(jnp.finfo(dtype).max), 1e30)
    return np.array({NAN: np.nan, HIGH: largest, LOW: -largest}[kind]).astype(dtype)
