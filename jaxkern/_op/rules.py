"""What a user may say about an op's derivatives, and the limits of it."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, NoReturn

import jax

from jaxkern._errors import Error
from jaxkern._op.leaves import Leaves, is_ref

UserFunction = Callable[..., Any]


@dataclasses.dataclass(frozen=True)
class Rules:
    """All that the user has said about an op's derivatives."""

    reference: UserFunction | None = None
    fwd: UserFunction | None = None
    bwd: UserFunction | None = None
    vjp_zeros: bool = False
    jvp: UserFunction | None = None
    jvp_zeros: bool = False
    transposes: Mapping[int, UserFunction] = dataclasses.field(default_factory=dict)

    def __bool__(self) -> bool:
        return any((self.reference, self.fwd, self.jvp, self.transposes))


def is_native() -> bool:
    """Whether kernels run on the default backend. Elsewhere the reference does."""
    return jax.default_backend() in ("gpu", "cpu")


def closed_over_error(name: str) -> Error:
    """The error for differentiating in a value that the op's rules know nothing of."""
    return Error(
        f"op `{name}` is differentiated with respect to a value that it closes over, "
        "but its rules cover only its arguments.\n"
        "  Pass the value as an argument, or apply jax.lax.stop_gradient to it."
    )


def constant(closed_over: Leaves, name: str) -> Leaves:
    """Refuses to differentiate in values that the op's rules know nothing of."""

    def refuse(*_: Any) -> NoReturn:
        raise closed_over_error(name)

    identity = jax.custom_jvp(lambda xs: xs)
    identity.defjvp(refuse)
    return [x if is_ref(x) else identity(x) for x in closed_over]
