"""Finds the results of an op that come from memory which nothing wrote.

Comparing them would prove nothing: the op agrees with itself there, and finite differences of NaN
allow any derivative.
"""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._arguments import scalars
from jaxkern._op.compare import Tolerance, like, mismatches, wide
from jaxkern._op.leaves import Leaves, is_inexact

_INTERPRETER_POISON = {4: 0x7FFF7FFF, 8: 0x7FFF7FFF7FFF7FFF}  # by the integer's size


def require_written(
    subjects: Sequence[str], found: Leaves, run: Callable[[], Any], tolerance: Tolerance
) -> None:
    """Raises unless `run`, which gave `found` over NaN, gives the same over other poison."""
    for kind in (scalars.HIGH, scalars.LOW):
        with scalars.poisoning(kind):
            others = jax.tree.leaves(run())
        for subject, one, other in zip(subjects, found, others, strict=True):
            # Atomics may round differently from run to run, by a share of the largest terms.
            values = wide(one)
            largest = abs(values[np.isfinite(values)] * 1.0).max(initial=0)
            limit = tolerance.of(one.dtype)
            allowed = limit.around(values * 1.0) + (limit.rtol or 0) * largest
            _refuse(
                subject,
                mismatches(wide(other), values, allowed),
                "it changes with what an output or a scratch array held before the launch.\n  "
                "Write every element, with a grid that covers them all, or give the array a fill.",
            )


def require_no_interpreter_poison(
    subjects: Sequence[str], found: Leaves, op: Callable[[Leaves], Leaves], leaves: Leaves
) -> None:
    """Raises for the poison of shared and local memory, which cannot be varied.

    A NaN that is the op's answer, as to log(-1), goes away with other arguments. Poison stays.
    """
    if jax.default_backend() != "cpu":
        return
    suspects = [_looks_poisoned(x) for x in found]
    for low in (0.25, 1.25) if any(mask.any() for mask in suspects) else ():
        try:
            others = op([_positive(x, low) if is_inexact(x) else x for x in leaves])
            suspects = [mask & _looks_poisoned(x) for mask, x in zip(suspects, others, strict=True)]
        except jax.errors.JaxRuntimeError:  # The op does not take such arguments.
            return
    for subject, mask in zip(subjects, suspects, strict=True):
        _refuse(
            subject,
            mask,
            "it is NaN or 2147450879 whatever the arguments, as unwritten shared or local memory "
            "is.\n  Write that memory before reading it. If this value is meant, give the op a "
            "reference.",
        )


def _looks_poisoned(x: jax.Array) -> np.ndarray:
    values = wide(x)
    if is_inexact(x):  # NumPy's own NaN was put there on purpose, by a fill or a jnp.where.
        bits = np.array(values.real).view(np.uint64)
        return np.isnan(values.real) & (bits != np.float64(np.nan).view(np.uint64))
    if jnp.issubdtype(x.dtype, jnp.integer) and x.dtype.itemsize in _INTERPRETER_POISON:
        return values == _INTERPRETER_POISON[x.dtype.itemsize]
    return np.zeros(values.shape, bool)


def _positive(x: jax.Array, low: float) -> jax.Array:
    return like(np.random.default_rng(0).uniform(low, low + 0.5, x.shape), x)


def _refuse(subject: str, mask: np.ndarray, why: str) -> None:
    if mask.any():
        first = list(map(int, np.unravel_index(np.argmax(mask), mask.shape)))
        raise AssertionError(
            f"{subject} holds poison in {mask.sum()} of {mask.size} elements, the first at index "
            f"{first}: {why}"
        )
