"""Tells an eager call from one that is being traced into a program."""

from __future__ import annotations

import inspect
from typing import Any

import jax

_Base: Any = type(jax.lax.add_p)


class _Probe(_Base):
    """Binding it gives the current trace. JAX's own function for that is in `jax.extend`, whose
    import would delay a first result by 30 ms."""

    def bind_with_trace(self, trace: Any, *_: Any) -> Any:
        return trace


current_trace = _Probe("jaxkern_probe").bind

with jax.core.eval_context():
    UNTRANSFORMED = type(current_trace())
    """The type of the current trace outside any transformation."""


def is_writer(trace: Any) -> bool:
    """Whether it writes what is bound into a program, as it is."""
    return type(trace).__name__ == "DynamicJaxprTrace"


def is_staged(trace: Any) -> bool:
    """Whether a program is being built, as by `jit` or `scan`. An eager `vmap` builds none."""
    while trace is not None and not is_writer(trace):
        trace = getattr(trace, "parent_trace", None)
    return trace is not None


_LOOPS = {inspect.unwrap(each).__code__: each for each in (jax.lax.scan, jax.lax.while_loop)}


def loop() -> object:
    """The innermost of `lax.scan` and `lax.while_loop` that is tracing its body, or None.

    Neither a trace nor a lowering rule is told, so this looks at the callers. It is only a hint: a
    function that JAX has traced before is not traced again for a loop.
    """
    frame = inspect.currentframe()
    while frame is not None and frame.f_code not in _LOOPS:
        frame = frame.f_back
    return frame and _LOOPS[frame.f_code]
