"""Lowers a launch that one program makes many times as one function, which XLA then inlines.

XLA gets the same program either way. But converting each call's image and barriers from StableHLO
takes a fifth of the time to compile a long unrolled loop. Other launches stay where they are
written, so that their StableHLO reads as the program does.
"""

from __future__ import annotations

import functools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.interpreters import mlir

from jaxkern._call import staging
from jaxkern._launch.launch import Launch

MANY = 32

# A lowering rule runs once for all equal calls and cannot count them, so tracing does.
_counts: weakref.WeakKeyDictionary[Launch, Tally] = weakref.WeakKeyDictionary()


class Tally:
    """How often the latest trace that made a launch has made it."""

    def __init__(self) -> None:
        self._trace: Callable[[], object] = lambda: None
        self.count = 0
        self.loop: object = None  # `lax.scan` or `lax.while_loop`, if in the body of one

    def add(self, trace: Any) -> None:
        if self._trace() is not trace:
            self._trace, self.count, self.loop = weakref.ref(trace), 0, staging.loop()
        self.count += 1


def tally(launch: Launch) -> Tally:
    return _counts.setdefault(launch, Tally())


def lower(
    rule: Callable[..., Sequence[Any]],
    platform: str | None,
    ctx: Any,
    operands: Sequence[Any],
    launch: Launch,
    batch: tuple[int, ...],
) -> Sequence[Any]:
    """`rule` with the other arguments, inside a function of its own if that pays."""
    is_common = launch in _counts and _counts[launch].count >= MANY
    is_stored = ctx.module_context.lowering_parameters.for_export
    if platform != "cuda" or not is_common or is_stored or launch.binding.returns_nothing:
        return rule(platform, ctx, operands, launch, batch)
    body = functools.partial(rule, platform, launch=launch, batch=batch)
    bind = functools.partial(_function_p.bind, body=body, results=tuple(ctx.avals_out))
    return mlir.lower_fun(bind, multiple_results=True)(ctx, *operands)


_function_p = type(jax.lax.add_p)("jaxkern_launch")  # Profiles show this name.
_function_p.multiple_results = True
_function_p.def_abstract_eval(lambda *_, body, results: results)
mlir.register_lowering(
    _function_p, lambda ctx, *operands, body, results: body(ctx, operands), inline=False
)
