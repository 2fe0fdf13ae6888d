"""Carries 64-bit numbers through an op's `jax.jit`, which would narrow them without x64.

Such a number goes in the static part of a pytree node, so the op is traced for each value. That is
done for an integer that does not fit, and for floats once a launch has asked for one whole.
"""

from __future__ import annotations

import dataclasses
import warnings
from collections.abc import Callable, Collection, Mapping
from contextlib import AbstractContextManager
from typing import Any

import jax
import numpy as np

from jaxkern._arguments import rounding
from jaxkern._arguments.arrays import describe, needs_x64

_INEXACT = (float, complex)  # NumPy's 64-bit scalars are subclasses.
_SINGLE = np.finfo(np.float32)
_TINY, _HUGE = float(_SINGLE.smallest_subnormal), float(_SINGLE.max)

SAFE: set[type] = {int, bool, str, type(None)}
"""The types that JAX never narrows in silence. Those of its arrays join as they are met."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class Whole:
    """A `number` that is not traced, and a zero of its type that holds its place in the trace."""

    zero: Any
    number: Any = dataclasses.field(metadata={"static": True})
    text: str = dataclasses.field(metadata={"static": True})  # 0.0 == -0.0, but not as text


def is_whole(leaf: Any) -> bool:
    return isinstance(leaf, Whole)


def zero_like(number: Any) -> Any:
    """A zero that JAX gives the same type as the Python or NumPy `number`."""
    if isinstance(number, np.generic):
        return number.dtype.type(0)
    return next(kind() for kind in (int, float, complex) if isinstance(number, kind))


def watching_floats() -> AbstractContextManager[object]:
    """The context for a call whose only doubles are Python's."""
    return rounding.watching(0, can_retry=True)


class Carrier:
    """Calls the jitted `function` of the op `name`. `static` has both positions and names.

    `watched` is the same function traced under `watching_floats`, which is quicker to call.
    """

    def __init__(
        self,
        name: str,
        function: Callable[..., Any],
        static: Collection[int | str],
        watched: Callable[..., Any] | None = None,
    ) -> None:
        self._watched = watched
        self._name, self.function, self._static = name, function, static
        self._needs_doubles = False

    def __call__(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        """Leaves the arguments as they are if it can: this runs at every eager call."""
        queue = [*args, *kwargs.values()]
        largest, has_doubles = 0, False
        for leaf in queue:  # The common cases come first, and are not flattened.
            kind = type(leaf)
            if kind in SAFE or (kind is dict and SAFE.issuperset(map(type, leaf.values()))):
                continue
            if kind is float and (_TINY <= abs(leaf) <= _HUGE or not leaf):
                has_doubles = has_doubles or not jax.enable_x64.value
            elif not (inner := jax.tree_util.tree_leaves(leaf)) or inner[0] is not leaf:
                queue += () if SAFE.issuperset(map(type, inner)) else inner
            elif isinstance(leaf, jax.Array):
                SAFE.add(kind)
            elif not _is_in_range(leaf):
                return self._carefully(args, kwargs)
            elif _is_double(leaf):
                largest, has_doubles = max(largest, getattr(leaf, "size", 0)), True
        try:
            if not has_doubles:
                return self.function(*args, **kwargs)
            if self._watched and not (self._needs_doubles or largest):
                return self._watched(*args, **kwargs)
            if not self._needs_doubles:
                with rounding.watching(largest, can_retry=True):
                    return self.function(*args, **kwargs)
        except rounding.NeedsWhole:
            if not has_doubles:  # It is for an op that has called this one.
                raise
            self._needs_doubles = True
        except OverflowError:  # A Python int does not fit.
            pass
        return self._carefully(args, kwargs)

    def _carefully(self, args: tuple[Any, ...], kwargs: Mapping[str, Any]) -> Any:
        given: dict[Any, Any] = {**dict(enumerate(args)), **kwargs}
        names = [name for name in given if name not in self._static]
        leaves, tree = jax.tree.flatten([given[name] for name in names])

        def call(wrapped: list[Any]) -> Any:
            values = given | dict(zip(names, jax.tree.unflatten(tree, wrapped), strict=True))
            keywords = {name: values[name] for name in kwargs}
            return self.function(*map(values.get, range(len(args))), **keywords)

        leaves = [self._kept(leaf) for leaf in leaves]
        doubles = [leaf for leaf in leaves if _is_double(leaf)]
        from_numpy = [x for x in doubles if isinstance(x, np.ndarray | np.generic)]
        if doubles and not self._needs_doubles:
            try:
                with rounding.watching(max((x.size for x in from_numpy), default=0), True):
                    return call(leaves)
            except rounding.NeedsWhole:
                self._needs_doubles = True
        # Arrays are still rounded, and so is a number that the op passes through JAX itself.
        rounded = max((x.size for x in from_numpy if not _survives(x)), default=0)
        with rounding.watching(rounded, can_retry=False):
            return call([_wrapped(x) if _is_double(x) and not np.ndim(x) else x for x in leaves])

    def _kept(self, leaf: Any) -> Any:
        """The leaf, or its `Whole` if it is out of the range that JAX would narrow it to."""
        if _is_in_range(leaf):
            return leaf
        if not np.ndim(leaf):
            return _wrapped(leaf)
        warnings.warn(
            f"op `{self._name}` got {describe(leaf)} with values that do not fit in 32 bits, so "
            "JAX will wrap them around.\n  Set jax_enable_x64.",
            stacklevel=1,
        )
        return leaf


def _wrapped(leaf: Any) -> Whole:
    number = leaf[()] if isinstance(leaf, np.ndarray) else leaf
    return Whole(zero_like(number), number, repr(number))


def _is_double(leaf: Any) -> bool:
    """Whether it is a float on the host that JAX would round."""
    if isinstance(leaf, _INEXACT):
        return not jax.enable_x64.value
    return isinstance(leaf, np.ndarray) and leaf.dtype.kind in "fc" and needs_x64(leaf.dtype)


def _is_in_range(leaf: Any) -> bool:
    if isinstance(leaf, int):
        limit = 2**63 if jax.enable_x64.value else 2**31
        return -limit <= leaf < limit
    if _is_double(leaf):
        size = 0 if getattr(leaf, "ndim", 0) else abs(leaf)
        return not (0 < size < _TINY or _HUGE < size < np.inf)
    if isinstance(leaf, np.ndarray | np.integer) and leaf.dtype.kind in "iu":
        return not needs_x64(leaf.dtype) or _survives(leaf)
    return True


def _survives(array: Any) -> bool:
    """Whether JAX's narrowing keeps its values."""
    with np.errstate(all="ignore"):
        narrow = array.astype(jax.dtypes.canonicalize_dtype(array.dtype))
    return np.array_equal(narrow, array, equal_nan=True)
