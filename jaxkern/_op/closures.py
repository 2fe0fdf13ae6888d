"""Ops made inside a transformation, whose functions may close over its traced values."""

from __future__ import annotations

import contextlib
import functools
import types
from collections.abc import Iterable
from typing import Any, NoReturn

import jax

from jaxkern._errors import Error
from jaxkern._op.leaves import Leaves


def hold_tracers(functions: Iterable[Any]) -> bool:
    """Whether a traced value is in reach of the functions' closures."""
    queue, seen = list(functions), set()
    for item in queue:
        if isinstance(item, jax.core.Tracer):
            return True
        if id(item) not in seen:
            seen.add(id(item))
            # A cell may be empty, and a dict may have keys that JAX cannot sort.
            for held in _held(item):
                with contextlib.suppress(ValueError, TypeError):
                    queue += jax.tree.leaves(held.cell_contents)
    return False


def _held(item: Any) -> Iterable[types.CellType]:
    if isinstance(item, functools.partial):
        return [types.CellType((item.func, item.args, item.keywords))]
    return item.__closure__ or () if isinstance(item, types.FunctionType) else ()


def constant(closed_over: Leaves, name: str) -> Leaves:
    """Refuses to differentiate in values that the op's rules know nothing of."""

    def refuse(*_: Any) -> NoReturn:
        raise Error(
            f"op `{name}` is differentiated with respect to a value that it closes over, "
            "but its rules cover only its arguments.\n"
            "  Pass the value as an argument, or apply jax.lax.stop_gradient to it."
        )

    identity = jax.custom_jvp(lambda xs: xs)
    identity.defjvp(refuse)
    return identity(closed_over) if closed_over else []
