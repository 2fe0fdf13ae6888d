"""`jk.tune` itself: checks what it is given, and lists the configurations."""

from __future__ import annotations

import contextlib
import inspect
import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import jax
import numpy as np

from jaxkern._arguments.arrays import describe
from jaxkern._errors import ArgumentError, CompileError, Error, LaunchError, ToolchainError
from jaxkern._tune.call import OUTSIDE, TunedCall
from jaxkern._tune.expected import Expected
from jaxkern._tune.results import Tuning, explain_failures
from jaxkern._tune.search import search
from jaxkern._tune.trial import Trial


def tune(
    fn: Callable[..., Any],
    /,
    *args: Any,
    where: Callable[..., Any] | None = None,
    expected: Any = None,
    **choices: Iterable[Any],
) -> Tuning:
    """Times `fn(*args, **config)` under `jit` for every combination of `choices`.

    Times are remembered on disk, and nothing else changes: pass `**tuning.best` to `fn`. A
    configuration that raises or gives a wrong answer is recorded and skipped.

    Args:
        fn: Any function that JAX can trace. Several threads call it at once.
        *args: Concrete arrays, or pytrees of them. Other values reach `fn` as they are.
        where: Only configurations for which `where(**config)` holds are tried.
        expected: What `fn` should return, within the tolerance of its dtype.
        **choices: The values to try for each keyword of `fn`.

    Raises:
        ArgumentError: If an argument is traced, a choice is no list, or nothing is left to try.
        Error: If every configuration fails to compile, to launch or to give `expected`.

    Example:
        >>> cu = jk.Module("__global__ void twice(const float* x, float* y) { *y = 2 * *x; }")
        >>> def twice(x, block):
        ...     return cu.twice(1, block)(x, jk.out(x))
        >>> tuning = jk.tune(twice, jnp.ones(1), block=[1, 2048], expected=jnp.full(1, 2.0))
        >>> print(twice(jnp.ones(1), **tuning.best))
        [2.]
    """
    if not callable(fn):
        raise ArgumentError(f"jk.tune takes the function to time first, but got {fn!r}.")
    for position, argument in enumerate(args, start=1):
        _require_concrete(f"argument {position}", argument)
    _require_concrete("`expected`", expected)
    configs = _configurations(choices, where)
    with jax.core.eval_context():  # The caller may be tracing, and have concrete arrays even so.
        call = TunedCall(fn, args)
        answer = None if expected is None else Expected(expected)
        trials = [Trial(call, config, answer) for config in configs]
        search(call.name, trials)
    results = [trial.result() for trial in trials]
    if all(result.error for result in results):
        kinds = (ArgumentError, CompileError, LaunchError, ToolchainError)
        kind = next((k for k in kinds if all(isinstance(t.cause, k) for t in trials)), Error)
        raise kind(explain_failures(call.name, results)) from trials[0].cause
    return Tuning(results)


def _configurations(
    choices: Mapping[str, Any], where: Callable[..., Any] | None
) -> list[dict[str, Any]]:
    """The product of the choices, without those that `where` rejects."""
    if where is not None and not callable(where):
        raise ArgumentError(f"jk.tune: `where` is a function of the choices, but got {where!r}.")
    if where is not None:
        _check_keywords(where, choices)
    lists = [_values(name, values) for name, values in choices.items()]
    configs = [dict(zip(choices, values, strict=True)) for values in itertools.product(*lists)]
    kept = [config for config in configs if where is None or where(**config)]
    if not kept:
        raise ArgumentError(
            f"jk.tune: `where` rejects all {len(configs)} configurations, so there is nothing to "
            "time.\n  Loosen it, or add choices."
        )
    return kept


def _check_keywords(where: Callable[..., Any], choices: Mapping[str, Any]) -> None:
    try:
        with contextlib.suppress(ValueError):  # A built-in may have no signature.
            inspect.signature(where).bind(**choices)
    except TypeError as error:
        raise ArgumentError(
            f"jk.tune: `where` gets every choice by its name, but {error}.\n"
            f"  Write where=lambda {', '.join(choices)}: ..., or let **_ take the others."
        ) from None


def _values(name: str, values: Any) -> list[Any]:
    _require_concrete(f"`{name}`", values)
    if isinstance(values, np.ndarray | jax.Array):
        values = values.tolist()
    if isinstance(values, str | bytes | Mapping) or not isinstance(values, Iterable):
        raise ArgumentError(
            f"jk.tune: `{name}` is a list of values to try, but got {values!r}.\n"
            f"  To hold it fixed, write {name}=[{values!r}]."
        )
    if not (listed := list(values)):
        raise ArgumentError(f"jk.tune: `{name}` is empty.\n  Give at least one value to try.")
    return listed


def _require_concrete(what: str, tree: Any) -> None:
    """Raises unless the arrays in `tree` have values that repeated calls leave alone."""
    for leaf in jax.tree.leaves(tree):
        if isinstance(leaf, jax.core.Tracer):
            raise ArgumentError(
                f"jk.tune runs the function, so it needs concrete arrays, but {what} holds the "
                f"tracer {describe(leaf)}.\n  {OUTSIDE}"
            )
        if isinstance(leaf, jax.ShapeDtypeStruct):
            raise ArgumentError(
                f"jk.tune runs the function, so it needs concrete arrays, but {what} holds "
                f"{leaf!r}.\n  Pass an array of that shape with typical values."
            )
        if isinstance(leaf, jax.Ref):
            raise ArgumentError(
                f"jk.tune calls the function many times, which would overwrite the jax.Ref in "
                f"{what}.\n  Pass ref[...], and make a jax.new_ref of it inside the function."
            )
