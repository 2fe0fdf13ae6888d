"""The shape of a launch, from what the user wrote between CUDA's <<< and >>>."""

from __future__ import annotations

import operator
from typing import Any

import jax
import numpy as np

from jaxkern._arguments.arrays import describe
from jaxkern._arguments.markers import Const, InOut, Out
from jaxkern._errors import LaunchError
from jaxkern._target.limits import Dim3, Geometry, covering

_DEFAULT_BLOCKS: dict[int, Dim3] = {1: (256, 1, 1), 2: (16, 16, 1), 3: (8, 8, 4)}


def geometry(
    name: str, grid: Any, block: Any, shared: Any, threads: Any, cluster: Any, cooperative: Any
) -> Geometry:
    """Checks all about a launch of the kernel `name` that does not depend on its code."""
    if (grid is None) == (threads is None):
        raise LaunchError(
            f"{name} takes either a grid or threads=, but got "
            f"{'neither' if grid is None else 'both'}.\n"
            f"  Write {name}(grid, block)(arguments) or {name}(threads=n)(arguments)."
        )
    if not isinstance(cooperative, bool | np.bool_):
        raise LaunchError(f"{name}: cooperative is True or False, but got {describe(cooperative)}.")
    blocks = None if block is None else dim3(name, "block", block, least=1)
    clusters = None if cluster is None else dim3(name, "cluster", cluster, least=1)
    rest = size(name, "shared", shared), clusters, bool(cooperative)
    if threads is None:
        return Geometry(dim3(name, "grid", grid), blocks, *rest)
    totals = dim3(name, "threads", threads)
    own = blocks or _DEFAULT_BLOCKS[len(threads) if isinstance(threads, tuple | list) else 1]
    grids = covering(totals, own, clusters)
    return Geometry(grids, own, *rest, totals=totals, block_is_default=blocks is None)


def dim3(name: str, what: str, value: Any, least: int = 0) -> Dim3:
    """An int or up to three as x, y and z."""
    items = value if isinstance(value, tuple | list) else (value,)
    if not 1 <= len(items) <= 3:
        raise LaunchError(f"{name}: {what} takes one to three sizes (x, y, z), but got {value!r}.")
    x, y, z = (size(name, what, item, least) for item in (*items, 1, 1)[:3])
    return x, y, z


def size(name: str, what: str, value: Any, least: int = 0) -> int:
    """An int that is known when tracing."""
    try:
        number = operator.index(value) if not isinstance(value, bool) else None
    except (TypeError, jax.errors.InconclusiveDimensionOperation):
        number = None
    if number is None:
        raise LaunchError(f"{name}: {what} takes ints, but got {_explain(name, value)}")
    if number < least:
        raise LaunchError(f"{name}: {what} must be at least {least}, but got {number}.")
    return number


def second_call(name: str) -> str:
    """Advice for one who gives the kernel's arguments along with its sizes."""
    return f"The kernel's arguments go in a second call: {name}(grid, block)(arguments)."


def _explain(name: str, value: Any) -> str:
    if jax.export.is_symbolic_dim(value):
        return (
            f"the symbolic size {value}.\n"
            "  A launch is fixed when tracing: export once for each concrete shape."
        )
    if isinstance(value, Out | InOut | Const):
        return f"a buffer.\n  {second_call(name)}"
    if getattr(value, "ndim", 0) or isinstance(value, tuple):
        return f"{describe(value)}.\n  {second_call(name)}"
    if isinstance(value, jax.core.Tracer):
        return (
            f"the traced {describe(value)}.\n"
            "  It must be known when tracing: compute it from shapes, or use static_argnames."
        )
    return f"{describe(value)}." + ("\n  Divide with //." if isinstance(value, float) else "")
