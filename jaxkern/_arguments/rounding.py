"""Notices a float that JAX has rounded to 32 bits on its way to a 64-bit parameter.

Without `jax_enable_x64`, tracing rounds every double. That is harmless for a `float` parameter, and
only the launch knows which it has. So an op says here that it has traced doubles, and a launch that
needs one whole tells the op to start again. The state is in the key of JAX's trace caches, so no
cached trace can hide such a launch.
"""

from __future__ import annotations

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp


class NeedsWhole(Exception):
    """Asks the op that is being called to keep its doubles out of the trace."""


# The size of the largest of NumPy's doubles, which leave no mark as Python's do by a weak type; and
# whether an op is there to catch `NeedsWhole`.
_state = jax.make_user_context(default_value=(0, False))

WARNING = (
    "may have got a float64 that JAX has already rounded to float32.\n"
    "Set jax_enable_x64, or pass the op a Python or NumPy number from outside any jit."
)


def watching(largest: int, can_retry: bool) -> contextlib.AbstractContextManager[object]:
    """The context in which an op traces doubles. With `can_retry`, it catches `NeedsWhole`."""
    outer_largest, outer_can_retry = _state.value
    return _state((max(largest, outer_largest), can_retry or outer_can_retry))


def capture() -> Callable[[], contextlib.AbstractContextManager[object]]:
    """Gives the context for an op's rules, which may be traced after its call has returned."""
    return functools.partial(watching, _state.value[0], False)


def is_suspect(value: Any, dtype: Any) -> bool:
    """Whether an array for a parameter of `dtype` may have been rounded for good."""
    is_wide = jnp.dtype(dtype) in (jnp.float64, jnp.complex128)
    if not is_wide or value.dtype not in (jnp.float32, jnp.complex64):
        return False
    largest, can_retry = _state.value
    most = max(largest, 1 if jax.typeof(value).weak_type else 0)
    suspect = isinstance(value.size, int) and 0 < value.size <= most
    if suspect and can_retry:
        raise NeedsWhole
    return suspect
