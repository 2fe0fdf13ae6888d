"""What an op is made of, and how a call of it is traced."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from typing import Any, NoReturn

import jax

from jaxkern import _options
from jaxkern._errors import Error
from jaxkern._op import call as calls
from jaxkern._op.call import Argument, Call
from jaxkern._op.derivatives import Function, Operation, Rules
from jaxkern._op.form import Leaves
from jaxkern._op.partition import make_varying, over_rows


@dataclasses.dataclass(frozen=True)
class Definition:
    """An op as it stands. Defining a rule makes a new one, and with it new traces."""

    function: Function
    name: str
    signature: inspect.Signature
    static_argnames: tuple[str, ...]
    batch_argnames: tuple[str, ...]
    rules: Rules

    def bind(self, args: Any, kwargs: Any) -> list[Argument]:
        """The arguments of a call."""
        return calls.bind(self.name, self.signature, self.static_argnames, args, kwargs)

    def trace(self, args: Any, kwargs: Any) -> Any:
        """Applies the op to traced arguments."""
        arguments = self.bind(args, kwargs)
        return self.apply(Call(self.name, arguments), jax.tree.leaves(calls.traced(arguments)))

    def apply(self, call: Call, leaves: Leaves) -> Any:
        """Applies the op to the traced leaves of a call."""
        return over_rows(functools.partial(self._on_shard, call), leaves, call, self.batch_argnames)

    def _on_shard(self, call: Call, leaves: Leaves) -> Any:
        if not self.rules:
            return call.body(self.function, call.unflatten(leaves))
        if self.rules.reference and _options.current().use_reference:
            return call.like_body(self.rules.reference, "reference", call.unflatten(leaves))
        leaves = make_varying(leaves)
        operation = Operation(self.function, self.rules, call, leaves)
        closed_over = _constant(operation.body.take_tracers(), self.name)
        return operation.outputs.tree.unflatten(operation([*leaves, *closed_over]))


def _constant(closed_over: Leaves, name: str) -> Leaves:
    """Refuses to differentiate in values that the rules know nothing of."""

    def refuse(*_: Any) -> NoReturn:
        raise Error(
            f"op `{name}` is differentiated with respect to a value that it closes over, "
            "but its rules cover only its arguments.\n"
            "  Pass the value as an argument, or apply jax.lax.stop_gradient to it."
        )

    identity = jax.custom_jvp(lambda xs: xs)
    identity.defjvp(refuse)
    return identity(closed_over) if closed_over else []
