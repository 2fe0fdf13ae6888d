"""`jk.tune` itself."""

from __future__ import annotations

from collections.abc import Callable, Iterable
from typing import Any

import jax

from jaxkern._errors import ArgumentError, CompileError, Error, LaunchError, ToolchainError
from jaxkern._tune.call import TunedCall
from jaxkern._tune.expected import Expected
from jaxkern._tune.results import Tuning, explain_failures
from jaxkern._tune.search import search
from jaxkern._tune.space import configurations, require_concrete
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

    Times are remembered on disk, and nothing else changes: pass `**tuning.best` to `fn`.

    Args:
        fn: Any function that JAX can trace. Several threads call it at once.
        args: Concrete arrays, or pytrees of them. Other values reach `fn` as they are.
        where: Only configurations for which `where(**config)` holds are tried.
        expected: What `fn` should return, within the tolerance of its dtype.
        choices: The values to try for each keyword of `fn`.

    Raises:
        Error: If every configuration fails to compile, to launch or to give `expected`.
    """
    if not callable(fn):
        raise ArgumentError(f"jk.tune takes the function to time first, but got {fn!r}.")
    for position, argument in enumerate(args, start=1):
        require_concrete(f"argument {position}", argument)
    require_concrete("`expected`", expected)
    configs = configurations(choices, where)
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
