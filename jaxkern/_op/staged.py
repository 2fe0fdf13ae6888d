"""A function of flat arrays, traced once and replayed."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.interpreters import partial_eval

from jaxkern._op.leaves import Leaves, scatter


class Staged:
    """Takes the leaves that it was traced with, then the traced values that it closed over."""

    tree: Any  # of the result

    def __init__(
        self,
        function: Callable[[Leaves], Any],
        leaves: Leaves,
        leaf_names: Sequence[str] = (),
        name: str = "rule",
    ) -> None:
        def flat(*xs: Any) -> Leaves:
            outs, self.tree = jax.tree.flatten(function(list(xs)))
            return outs

        flat.__name__ = flat.__qualname__ = name
        if leaf_names:
            flat.__signature__ = _signature(leaf_names)  # type: ignore[attr-defined]
        closed = jax.make_jaxpr(flat)(*leaves)
        self.avals, self.effects = closed.out_avals, closed.effects
        self._count = len(leaves)
        self._traced = [isinstance(const, jax.core.Tracer) for const in closed.consts]
        self._tracers = [c for c, traced in zip(closed.consts, self._traced, strict=True) if traced]
        self._consts = [None if t else c for c, t in zip(closed.consts, self._traced, strict=True)]
        self._jaxpr = closed.jaxpr

    def __call__(self, operands: Leaves) -> Any:
        return self.tree.unflatten(self.flat(operands))

    def flat(self, operands: Leaves) -> Leaves:
        """The leaves of the result."""
        consts = scatter(operands[self._count :], self._traced, self._consts)
        return jax.core.eval_jaxpr(self._jaxpr, consts, *operands[: self._count])

    def take_tracers(self) -> Leaves:
        """Hands over the traced values that the function closed over, and forgets them."""
        tracers, self._tracers = self._tracers, []
        return tracers

    def reads(self, count: int) -> list[bool]:
        """Which leaves the first `count` results depend on."""
        wanted = [index < count for index in range(len(self.avals))]
        return list(partial_eval.dce_jaxpr(self._jaxpr, wanted)[1])[-self._count :]

    def forwarded(self) -> list[int | None]:
        """For each result, the index of the leaf that it merely is, if any."""
        indices = {id(var): index for index, var in enumerate(self._jaxpr.invars)}
        return [indices.get(id(var)) for var in self._jaxpr.outvars]


def _signature(names: Sequence[str]) -> inspect.Signature | None:
    """Makes JAX's errors about a traced value name the user's argument."""
    identifiers = [re.sub(r"\W+", "_", name).rstrip("_") for name in names]
    try:
        kind = inspect.Parameter.POSITIONAL_ONLY
        return inspect.Signature([inspect.Parameter(name, kind) for name in identifiers])
    except ValueError:
        return None
