"""Lets a caller fill the outputs that have no fill, so that what a kernel misses shows."""

from __future__ import annotations

import jax
import jax.numpy as jnp
import numpy as np

enabled = jax.make_user_context(default_value=False)
"""A context, read while tracing."""


def value(dtype: np.dtype) -> np.ndarray:
    """NaN, or an unlikely number where the dtype has none."""
    if jnp.issubdtype(dtype, jnp.integer):
        return np.array(jnp.iinfo(dtype).max // 11 * 7 + 1, dtype)
    return np.array(np.nan).astype(dtype)
