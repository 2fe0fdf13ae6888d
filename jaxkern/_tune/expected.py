"""Checks a configuration's answer against the one that the user expects."""

from __future__ import annotations

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._arguments.arrays import without_keys
from jaxkern._errors import ArgumentError
from jaxkern._op.compare import Tolerance, difference, typical, wide
from jaxkern._tune import keys

_SAMPLE = 1 << 16


class Expected:
    """The right answer. `digest` is a hash of it."""

    def __init__(self, tree: Any) -> None:
        leaves, self._tree = jax.tree.flatten_with_path(tree)
        self._parts = [_Part(jax.tree_util.keystr(path), _on_host(leaf)) for path, leaf in leaves]
        self.digest = f"{self._tree} {keys.digest(part.values for part in self._parts)}"

    def mismatch(self, result: Any) -> str | None:
        """How `result` is wrong, or None. Lists and tuples count as alike."""
        leaves, tree = jax.tree.flatten_with_path(result)
        paths = [jax.tree_util.keystr(path) for path, _ in leaves]
        if paths != [part.path for part in self._parts]:
            return f"The result has the structure {tree}, but `expected` has {self._tree}."
        for part, (_, found) in zip(self._parts, leaves, strict=True):
            if problem := part.mismatch(without_keys(found)):
                return f"The result{part.path} differs from `expected`: {problem}."
        return None


class _Part:
    """One array of the answer."""

    def __init__(self, path: str, values: np.ndarray) -> None:
        self.path, self.values = path, values

    def mismatch(self, found: jax.Array) -> str | None:
        if found.shape != self.values.shape:
            return f"it has the shape {found.shape}, not {self.values.shape}"
        rtol = Tolerance().of(found.dtype, self.values.dtype).rtol or 0.0
        tolerance = Tolerance(rtol, rtol * self._typical)
        if self._is_surely_close(found, tolerance):
            return None
        wanted = wide(self.values)
        return difference(wide(found), wanted, tolerance.around(wanted))

    @functools.cached_property
    def _typical(self) -> float:
        """The size of a typical element, from a sample unless that misses all that are not 0."""
        flat = self.values.reshape(-1)
        sample = flat
        if flat.size > _SAMPLE:
            sample = flat[np.random.default_rng(0).integers(flat.size, size=_SAMPLE)]
        return typical(wide(sample if sample.any() else flat))

    def _is_surely_close(self, found: jax.Array, tolerance: Tolerance) -> bool:
        """Spares copying a large right answer to the host, which takes longer than compiling it."""
        are_real = all(jnp.issubdtype(x.dtype, jnp.floating) for x in (found, self.values))
        if found.size <= _SAMPLE or not are_real:
            return False
        return bool(_all_close(found, self._on_device, tolerance.rtol, tolerance.atol))

    @functools.cached_property
    def _on_device(self) -> jax.Array:
        return jax.device_put(self.values)


@jax.jit
def _all_close(found: jax.Array, wanted: jax.Array, rtol: float, atol: float) -> jax.Array:
    common = np.float64 if np.float64 in (found.dtype, wanted.dtype) else np.float32
    return jnp.allclose(found.astype(common), wanted.astype(common), rtol, atol, equal_nan=True)


def _on_host(value: Any) -> np.ndarray:
    array = np.asarray(without_keys(value))
    if array.dtype.kind in "OSUMm":
        raise ArgumentError(
            f"jk.tune: `expected` is the arrays that the function should return, but holds "
            f"{value!r}.\n  If that is a reference function, pass its result."
        )
    return array
