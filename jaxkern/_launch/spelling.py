"""Gets a few bytes to an eager launch without copying them to the device.

That copy takes longer than all the rest of a call. So the device keeps an array for each of the 256
bytes, a call passes those that spell its numbers, and its program joins them.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

MOST_BYTES = 32
"""Each is an operand, which costs about a microsecond. More go in one copy."""

_alphabets: dict[Any, Sequence[jax.Array]] = {}  # by the sharding of a device's arrays


def spelled(function: Callable[..., Any]) -> Callable[..., Any]:
    """`function`, whose last operand of bytes it may get in pieces."""

    def call(*operands: Any) -> Any:
        data = operands[-1]
        alphabet = _alphabet(getattr(operands[0], "sharding", None))
        if alphabet is None:
            return function(*operands)
        return function(*operands[:-1], *[alphabet[byte] for byte in data.tobytes()])

    return call


def _alphabet(sharding: Any) -> Sequence[jax.Array] | None:
    """The arrays on the one device of `sharding`. They are not committed, so results stay free."""
    known = _alphabets.get(sharding)
    if known and not known[0].is_deleted():  # Some programs delete all of `jax.live_arrays()`.
        return known
    if sharding is None or sharding.num_devices > 1 or not jax.sharding.get_abstract_mesh().empty:
        return None
    (device,) = sharding.device_set
    with jax.default_device(device):
        known = _alphabets[sharding] = jax.device_put(list(np.arange(256, dtype="u1")[:, None]))
    return known
