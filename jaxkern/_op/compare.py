"""Compares arrays within their dtype's tolerance, and says where they differ."""

from __future__ import annotations

import dataclasses
import numbers
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._errors import ArgumentError


@dataclasses.dataclass(frozen=True)
class Tolerance:
    """What the user allows. Left at None, `atol` is `rtol` times a typical expected value."""

    rtol: float | None = None
    atol: float | None = None

    def __post_init__(self) -> None:
        for name, value in (("rtol", self.rtol), ("atol", self.atol)):
            if value is not None and not (isinstance(value, numbers.Real) and value >= 0):
                raise ArgumentError(f"{name} must be a number that is not negative, got {value!r}.")

    def of(self, *dtypes: Any, digits: float = 0.6) -> Tolerance:
        """With `rtol` defaulting to that share of the digits of the coarsest dtype."""
        rtol = epsilon(*dtypes) ** digits if self.rtol is None else self.rtol
        return Tolerance(rtol, self.atol)

    def around(self, expected: np.ndarray) -> np.ndarray:
        """How far each element may be from `expected`."""
        sizes = np.where(np.isfinite(expected), abs(expected), 0)
        rtol = self.rtol or 0.0
        return rtol * sizes + (rtol * typical(expected) if self.atol is None else self.atol)


def typical(values: np.ndarray) -> float:
    """The upper quartile of the magnitudes that are finite and not zero."""
    sizes = abs(values[np.isfinite(values) & (values != 0)] * 1.0)
    return float(np.percentile(sizes, 75)) if sizes.size else 1.0


def epsilon(*dtypes: Any) -> float:
    """The largest machine epsilon among the dtypes, in which integers are exact."""
    inexact = [dtype for dtype in dtypes if jnp.issubdtype(dtype, jnp.inexact)]
    return max((float(jnp.finfo(dtype).eps) for dtype in inexact), default=0.0)


def wide(array: Any) -> np.ndarray:
    """A NumPy copy: floats in double precision, and PRNG keys as their data."""
    if jnp.issubdtype(array.dtype, jax.dtypes.prng_key):
        array = jax.random.key_data(array)
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        return np.asarray(array).astype(np.complex128)
    if jnp.issubdtype(array.dtype, jnp.floating):
        return np.asarray(array).astype(np.float64)
    return np.asarray(array)


def mismatches(found: np.ndarray, expected: np.ndarray, allowed: Any) -> np.ndarray:
    """Whether each element of `found` is further from `expected` than `allowed`. NaN equals NaN."""
    with np.errstate(invalid="ignore", over="ignore"):
        same = (found == expected) | (np.isnan(found) & np.isnan(expected))
        # Large integers that differ may be equal as floats.
        close = (abs(found * 1.0 - expected * 1.0) <= allowed) & (np.asarray(allowed) > 0)
    return np.asarray(~(same | close | np.isposinf(allowed)))


def difference(found: np.ndarray, expected: np.ndarray, allowed: Any) -> str | None:
    """Where the `mismatches` are, in words, or None."""
    wrong = mismatches(found, expected, allowed)
    if not wrong.any():
        return None
    with np.errstate(invalid="ignore", over="ignore"):
        errors = abs(found * 1.0 - expected * 1.0)

    def at(flat: Any) -> str:
        index = np.unravel_index(flat, wrong.shape)
        values = f"got {_number(found[index])}, expected {_number(expected[index])}"
        return f"at index {list(map(int, index))}, {values}" if index else values

    first, worst = np.argmax(wrong), np.argmax(np.where(wrong, errors, -1))
    if wrong.size == 1:
        return at(first)
    text = f"{wrong.sum()} of {wrong.size} elements differ; the first is {at(first)}"
    return text if worst == first else f"{text}; the worst is {at(worst)}"


def _number(value: Any) -> str:
    return f"{value:.9g}" if isinstance(value, np.inexact) else str(value)
