"""Which part of which op is being traced, so that a launch that lacks a derivative can name it."""

from __future__ import annotations

import contextlib
import contextvars
from collections.abc import Iterator
from typing import NamedTuple

from jaxkern._errors import Error


class Origin(NamedTuple):
    """An op's name, and its rule such as "JVP rule", or None for its body."""

    op: str
    rule: str | None = None

    def __str__(self) -> str:
        return f"the {self.rule} of op `{self.op}`" if self.rule else f"op `{self.op}`"


_current: contextvars.ContextVar[Origin | None] = contextvars.ContextVar("origin", default=None)


def current() -> Origin | None:
    """The innermost op being traced. A primitive keeps it in its parameters."""
    return _current.get()


@contextlib.contextmanager
def inside(origin: Origin) -> Iterator[None]:
    """Marks what is traced inside as belonging to `origin`."""
    token = _current.set(origin)
    try:
        yield
    finally:
        _current.reset(token)


def no_transpose(kernel: str, origin: Origin | None) -> Error:
    """The error for transposing a launch, as reverse mode does to a JVP rule."""
    if origin is None:
        return Error(
            f"A launch of {kernel} cannot be transposed.\n"
            "  Wrap it in a function decorated with @jk.op, and give that a rule with deftranspose."
        )
    return Error(
        f"Reverse mode and jax.linear_transpose need the transpose of {origin}, "
        f"but its launch of {kernel} has none.\n"
        f"  For reverse mode, add {origin.op}.defvjp(fwd, bwd). If the launch is linear, put it in "
        f"an op with deftranspose(rule, argnum). Or give `{origin.op}` a `reference`."
    )
