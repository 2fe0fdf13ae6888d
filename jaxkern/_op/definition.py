"""What an op is made of, and how a call of it is traced."""

from __future__ import annotations

import dataclasses
import functools
import inspect
from typing import Any

import jax

from jaxkern._call.meshes import make_varying
from jaxkern._op import call as calls
from jaxkern._op import closures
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
        closed_over = closures.constant(operation.body.take_tracers(), self.name)
        return operation.outputs.tree.unflatten(operation([*leaves, *closed_over]))
