"""What an op is made of, and how a call of it is traced.

The code for rules and for `batch_argnames` is imported late, since a plain op needs neither.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import types
from collections.abc import Callable, Iterable
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern._call.meshes import make_varying
from jaxkern._errors import Error
from jaxkern._op import call as calls
from jaxkern._op.call import Argument, OpCall
from jaxkern._op.leaves import Leaves, is_ref
from jaxkern._op.rules import Rules, UserFunction, constant, is_native
from jaxkern._op.staging import is_eager
from jaxkern._target import options


@dataclasses.dataclass(frozen=True)
class Definition:
    """An op as it stands. Defining a rule makes a new one, and with it new traces."""

    function: UserFunction
    name: str
    signature: inspect.Signature
    static_argnames: tuple[str, ...]
    batch_argnames: tuple[str, ...]
    rules: Rules
    takes_arrays: bool = False  # and no pytrees

    def fields(self) -> dict[str, Any]:
        """What a pickle holds. Later releases must read it, so it names no class of ours."""
        return {**vars(self), "rules": dict(vars(self.rules))}

    @classmethod
    def from_fields(cls, fields: dict[str, Any]) -> Definition:
        return cls(**{**fields, "rules": Rules(**fields["rules"])})

    def functions(self) -> list[UserFunction | None]:
        """All that the user supplied."""
        rules = self.rules
        others = rules.reference, rules.fwd, rules.bwd, rules.jvp, *rules.transposes.values()
        return [self.function, *others]

    def static_places(self) -> set[int | str]:
        """The names of the static arguments, and the positions of those that have one."""
        parameters = enumerate(self.signature.parameters.values())
        positional = [(i, p.name) for i, p in parameters if p.kind <= p.POSITIONAL_OR_KEYWORD]
        return {*self.static_argnames, *(i for i, n in positional if n in self.static_argnames)}

    def bind(self, args: Any, kwargs: Any) -> list[Argument]:
        """The arguments of a call."""
        return calls.bind(self.name, self.signature, self.static_argnames, args, kwargs)

    def trace(self, args: Any, kwargs: Any) -> Any:
        """Applies the op to traced arguments."""
        return self.with_arguments(self._apply_to, args, kwargs)

    def with_arguments(self, use: Callable[[list[Argument]], Any], args: Any, kwargs: Any) -> Any:
        """`use(arguments)`.

        An object such as a Flax `Param` stays as it is. If the op cannot use that, it gets the
        array that `jax.numpy` would take it for.
        """
        arguments = self.bind(args, kwargs)
        arrays = calls.as_arrays(arguments)
        if arrays is None or self.takes_arrays:
            return use(arrays or arguments)
        try:
            return use(arguments)
        except (AttributeError, TypeError) as error:
            if isinstance(error, Error):
                raise
            return use(arrays)

    def _apply_to(self, arguments: list[Argument]) -> Any:
        leaves = jax.tree.leaves(calls.traced(arguments))
        if is_eager():  # `jax.jit` has not made arrays of them.
            leaves = [x if is_ref(x) else jnp.asarray(x) for x in leaves]
        return self.apply(OpCall(self.name, arguments), leaves)

    def apply(self, call: OpCall, leaves: Leaves) -> Any:
        """Applies the op to the traced leaves of a call."""
        batched = self.batched(call)
        if not any(batched):
            return self._on_shard(call, leaves)
        from jaxkern._op.merging import mergeable
        from jaxkern._op.partition import Rows

        rows = Rows(self._on_shard, call, batched)
        is_final = call.is_chunk or is_eager() or any(map(is_ref, leaves))
        return (
            rows(leaves) if is_final or hold_tracers(self.functions()) else mergeable(rows, leaves)
        )

    def batched(self, call: OpCall) -> list[bool]:
        """Which leaves of the call are in `batch_argnames`."""
        owners = [call.dynamic[owner] for owner in call.owners]
        return [not {a.name, a.parameter}.isdisjoint(self.batch_argnames) for a in owners]

    def _on_shard(self, call: OpCall, leaves: Leaves) -> Any:
        rules = self.rules
        if not rules:
            return call.body(self.function, call.unflatten(call.restored(leaves)))
        if rules.reference and (
            options.current().use_reference or (is_eager() and not is_native())
        ):
            return self._reference(call, leaves)
        from jaxkern._op.derivatives import Operation

        arrays = iter(make_varying([x for x in leaves if not is_ref(x)]))
        leaves = [x if is_ref(x) else next(arrays) for x in leaves]
        operation = Operation(self.function, rules, call, leaves)
        if operation.holds_refs and (rules.reference or rules.transposes):
            return self._with_refs(call, leaves)
        closed_over = constant(operation.body.take_tracers() if operation.body else [], self.name)
        outs = operation([*leaves, *closed_over])
        return operation.outputs.tree.unflatten(outs)

    def _with_refs(self, call: OpCall, leaves: Leaves) -> Any:
        """A derivative from the reference or a transpose would run it again, and write twice."""
        if self.rules.reference and not is_native():
            return self._reference(call, leaves)
        rules = dataclasses.replace(self.rules, reference=None, transposes={})
        return dataclasses.replace(self, rules=rules)._on_shard(call, leaves)

    def _reference(self, call: OpCall, leaves: Leaves) -> Any:
        assert self.rules.reference
        values = call.unflatten(call.restored(leaves))
        return call.like_body(self.rules.reference, "reference", values)


def hold_tracers(functions: Iterable[Any]) -> bool:
    """Whether a traced value is in reach of the closures of an op made in a transformation."""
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
