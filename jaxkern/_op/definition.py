"""What an op is made of, and how a call of it is traced."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import inspect
import types
from collections.abc import Iterable
from typing import Any, NoReturn

import jax

from jaxkern._call.meshes import make_varying
from jaxkern._errors import Error
from jaxkern._op import call as calls
from jaxkern._op.call import Argument, OpCall
from jaxkern._op.derivatives import Operation, Rules, UserFunction
from jaxkern._op.leaves import Leaves
from jaxkern._op.partition import over_rows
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
        arguments = self.bind(args, kwargs)
        leaves = jax.tree.leaves(calls.traced(arguments))
        return self.apply(OpCall(self.name, arguments), leaves)

    def apply(self, call: OpCall, leaves: Leaves) -> Any:
        """Applies the op to the traced leaves of a call."""
        return over_rows(functools.partial(self._on_shard, call), leaves, call, self.batch_argnames)

    def _on_shard(self, call: OpCall, leaves: Leaves) -> Any:
        if not self.rules:
            return call.body(self.function, call.unflatten(call.restored(leaves)))
        if self.rules.reference and options.current().use_reference:
            return call.like_body(
                self.rules.reference, "reference", call.unflatten(call.restored(leaves))
            )
        leaves = make_varying(leaves)
        operation = Operation(self.function, self.rules, call, leaves)
        closed_over = _constant(operation.body.take_tracers(), self.name)
        return operation.outputs.tree.unflatten(operation([*leaves, *closed_over]))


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


def _constant(closed_over: Leaves, name: str) -> Leaves:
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
