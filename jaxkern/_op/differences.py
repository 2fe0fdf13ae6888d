"""Finite differences that know their own error, so that kinks and rounding raise no false alarm."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple

import numpy as np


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
    """The derivative at 0 of each result. Each element takes the step that suits it best."""
    steps = np.array([h for h in 4.0 ** -np.arange(1, 16) if h >= 2 * epsilon] or [0.25])
    centres = function(0.0)
    above = zip(*(function(step) for step in steps), strict=True)
    below = zip(*(function(-step) for step in steps), strict=True)
    with np.errstate(invalid="ignore", over="ignore"):
        return [
            _best(centre, np.stack(up), np.stack(down), steps, epsilon)
            for centre, up, down in zip(centres, above, below, strict=True)
        ]


def _best(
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
