"""Compares arrays within a tolerance, says where they differ, and estimates slopes to compare."""

from __future__ import annotations

import dataclasses
import numbers
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._arguments.arrays import without_keys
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
    array = without_keys(array)
    if jnp.issubdtype(array.dtype, jnp.complexfloating):
        return np.asarray(array).astype(np.complex128)
    if jnp.issubdtype(array.dtype, jnp.floating):
        return np.asarray(array).astype(np.float64)
    return np.asarray(array)


def like(values: np.ndarray, array: jax.Array) -> jax.Array:
    """The values with the dtype and the place of `array`."""
    with np.errstate(over="ignore"):
        values = np.asarray(values).astype(array.dtype)
    return jax.device_put(values, array.sharding if array.committed else None)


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


class Slope(NamedTuple):
    """An estimate of a derivative, and how far off each element may be."""

    value: np.ndarray
    error: np.ndarray
    resolution: np.ndarray  # A slope below this does not move the rounded value at any step.


def scales(x: np.ndarray) -> np.ndarray:
    """A power of two near the size of each element, by which it can move with little rounding."""
    sizes = np.where(np.isfinite(x), abs(x), 0)
    floor = np.median(sizes[sizes > 0]) if sizes.any() else 1.0
    return 2.0 ** np.floor(np.log2(np.maximum(sizes, floor)))


def slopes(function: Callable[[float], list[np.ndarray]], epsilon: float) -> list[Slope]:
    """The derivative at 0 of each result. Each element takes the step that suits it best.

    These finite differences know their own error, so that kinks and rounding raise no false alarm.
    """
    steps = np.array([4.0**-n for n in range(1, 16) if 4.0**-n >= 2 * epsilon] or [0.25])
    centres = function(0.0)
    above = zip(*(function(step) for step in steps), strict=True)
    below = zip(*(function(-step) for step in steps), strict=True)
    with np.errstate(invalid="ignore", over="ignore"):
        return [
            _best_step(centre, np.stack(up), np.stack(down), steps, epsilon)
            for centre, up, down in zip(centres, above, below, strict=True)
        ]


def _best_step(
    centre: np.ndarray, up: np.ndarray, down: np.ndarray, steps: np.ndarray, epsilon: float
) -> Slope:
    steps = steps.reshape(-1, *[1] * centre.ndim)
    central = (up - down) / (2 * steps)
    bend = abs(up + down - 2 * centre) / (2 * steps)  # to the one-sided slopes
    change = abs(np.diff(central, axis=0))
    drift = np.concatenate([change, change[-1:]]) if len(change) else 0
    finite = abs(centre[np.isfinite(centre)])
    size = abs(centre) + (np.median(finite) if finite.size else 0) + abs(central)
    moves = ((up != centre) | (down != centre)).any(axis=0)
    errors = bend + drift + moves * epsilon * size / steps
    errors = np.where(np.isfinite(errors), errors, np.inf)
    best = np.argmin(errors, axis=0)[None]
    value, error = (np.take_along_axis(a, best, 0)[0] for a in (central, errors))
    # A long step may jump a pole or a whole period, and look smooth. Then shorter ones disagree.
    settled = (errors < 0.1 * abs(central)) & (steps < steps.ravel()[best])
    error = np.fmax(error, np.where(settled, abs(central - value) - 2 * errors, 0).max(axis=0))
    resolution = np.where(np.isfinite(centre), epsilon * abs(centre) / steps[0], 0)
    return Slope(np.where(np.isfinite(error), value, 0), 2 * error, resolution)
