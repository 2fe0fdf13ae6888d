"""A user's function as a jaxpr, and what JAX's transformations would find inside it."""

from __future__ import annotations

import copy
import functools
import inspect
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import Any

import jax
from jax.extend import core
from jax.interpreters import partial_eval

from jaxkern._call.staging import current_trace, is_staged
from jaxkern._op.leaves import Leaves, is_ref, scatter

# No transformation looks for these: checkify has no check of them, and no remat policy picks them.
_INERT = (
    *("jit", "custom_jvp_call", "custom_vjp_call", "pvary", "stop_gradient"),
    *("reshape", "squeeze", "transpose", "broadcast_in_dim", "convert_element_type", "slice"),
)
_REPORTS = ("check", "debug_callback", "debug_print")


def is_eager() -> bool:
    """Whether a user's functions are to run as Python, on concrete values.

    `jax.disable_jit` asks for that. So does `jax.debug_nans`, when it runs a function again outside
    `jit` to find the line at fault.
    """
    if jax.debug_nans.value or jax.debug_infs.value:
        return not is_staged(current_trace())
    return jax.config.jax_disable_jit  # type: ignore[attr-defined]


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
        makes_refs = any(type(e).__name__ == "InternalMutableArrayEffect" for e in self.effects)
        self.holds_refs = makes_refs or any(map(is_ref, [*leaves, *closed.consts]))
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

    @property
    def has_side_effects(self) -> bool:
        """Whether running it twice, or not at all, would show."""
        return len(self.effects) > len(axis_effects(self.effects))

    @property
    def is_inert(self) -> bool:
        """Whether it holds only launches and changes of shape, and so loses nothing if hidden."""
        return all(
            name in _INERT or name.startswith("jaxkern_") for name in primitives(self._jaxpr)
        )

    @property
    def must_be_seen(self) -> bool:
        """Whether it holds what its author has put there for a transformation to find."""
        names = set(primitives(self._jaxpr))
        return bool(axis_effects(self.effects) or names & {"check", "name"})

    def rewritten(self, rewrite: Callable[[Any], Any]) -> Staged:
        """A copy with each equation, at any depth, replaced by any that `rewrite` gives."""
        other = copy.copy(self)
        other._jaxpr = _with_jaxprs(
            self._jaxpr, lambda jaxpr: jaxpr.replace(eqns=[rewrite(e) or e for e in jaxpr.eqns])
        )
        return other

    def take_tracers(self) -> Leaves:
        """Hands over the traced values that the function closed over, and forgets them."""
        tracers, self._tracers = self._tracers, []
        return tracers

    def reads(self, count: int) -> list[bool]:
        """Which leaves the first `count` results depend on."""
        wanted = [index < count for index in range(len(self.avals))]
        return list(partial_eval.dce_jaxpr(self._jaxpr, wanted)[1])[-self._count :]

    def variables(self) -> list[Any]:
        """Those of the leaves and then of the results. One value has one variable."""
        return [*self._jaxpr.invars[-self._count :][: self._count], *self._jaxpr.outvars]


def _signature(names: Sequence[str]) -> inspect.Signature | None:
    """Makes JAX's errors about a traced value name the user's argument."""
    identifiers = [re.sub(r"\W+", "_", name).rstrip("_") for name in names]
    try:
        kind = inspect.Parameter.POSITIONAL_ONLY
        return inspect.Signature([inspect.Parameter(name, kind) for name in identifiers])
    except ValueError:
        return None


def quietly(function: Callable[[Leaves], Any]) -> Callable[[Leaves], Any]:
    """The function without its checks and prints, for when only its derivative is wanted."""

    def quiet(leaves: Leaves) -> Any:
        arrays, tree = jax.tree.flatten(leaves)
        staged = Staged(lambda xs: function(jax.tree.unflatten(tree, xs)), arrays)
        if staged.has_side_effects:
            reports = (e for e in _equations(staged._jaxpr) if e.primitive.name in _REPORTS)
            effects = frozenset().union(*(equation.effects for equation in reports))
            staged._jaxpr = _with_jaxprs(staged._jaxpr, functools.partial(_silenced, effects))
        return staged([*arrays, *staged.take_tracers()])

    return function if is_eager() else quiet


def primitives(jaxpr: Any) -> Iterator[str]:
    """The names of its primitives, at any depth."""
    return (equation.primitive.name for equation in _equations(jaxpr))


def _equations(jaxpr: Any) -> Iterator[Any]:
    for equation in jaxpr.eqns:
        yield equation
        for inner in core.jaxprs_in_params(equation.params):
            yield from _equations(inner)


def axis_effects(effects: Iterable[Any]) -> frozenset[Any]:
    """Those that only say which named axes are used. JAX does not export their class."""
    return frozenset(effect for effect in effects if type(effect).__name__ == "NamedAxisEffect")


def _with_jaxprs(value: Any, change: Callable[[Any], Any]) -> Any:
    """A jaxpr or an equation's parameter, with `change` applied to each jaxpr, outermost first."""
    if type(value) is tuple:
        return tuple(_with_jaxprs(item, change) for item in value)
    if isinstance(value, core.Jaxpr):
        jaxpr = change(value)
        equations = [
            e.replace(params={name: _with_jaxprs(p, change) for name, p in e.params.items()})
            for e in jaxpr.eqns
        ]
        return jaxpr.replace(eqns=equations)
    if isinstance(value, core.ClosedJaxpr):
        return value.replace(jaxpr=_with_jaxprs(value.jaxpr, change))
    return value


def _silenced(effects: frozenset[Any], jaxpr: Any) -> Any:
    kept = [e for e in jaxpr.eqns if e.primitive.name not in _REPORTS]
    equations = [e.replace(effects=e.effects - effects) for e in kept]
    return jaxpr.replace(eqns=equations, effects=jaxpr.effects - effects)
