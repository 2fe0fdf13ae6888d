"""All that is static about a transform: the one parameter of its primitive."""

from __future__ import annotations

from dataclasses import dataclass, field

import jax.numpy as jnp
import numpy as np

from jaxkern._arguments.binding import Binding
from jaxkern._compile.unit import SourceFunction
from jaxkern._launch.launch import rehearsing
from jaxkern._launch.origins import Origin
from jaxkern._target import options
from jaxkern._target.device import Device
from jaxkern._types import CType, Kind, Parameter
from jaxkern.fft._spec import Spec


@dataclass(frozen=True)
class Signature:
    """A callback's declaration. A reference to const counts as the type that it refers to."""

    name: str
    result: CType
    parameters: tuple[Parameter, ...]
    is_store: bool

    def __str__(self) -> str:
        return f"{self.result.name} {self.name}({', '.join(map(repr, self.parameters))})"

    @property
    def is_cufft_style(self) -> bool:
        return bool(self.parameters) and self.parameters[0].ctype.kind is Kind.POINTER

    @property
    def index(self) -> int:
        """The position of the index. A store's value follows it."""
        return int(self.is_cufft_style)

    @property
    def further(self) -> tuple[int, ...]:
        """The positions of the parameters that the user gives arguments for."""
        count = len(self.parameters)
        return (0, count - 2) if self.is_cufft_style else tuple(range(1 + self.is_store, count))

    @property
    def value(self) -> CType:
        """The type that is loaded or stored."""
        return self.parameters[self.index + 1].ctype if self.is_store else self.result

    @property
    def dtype(self) -> np.dtype | None:
        """That of the value, or None if it is no number."""
        value = self.value
        if value.kind is Kind.VECTOR and value.count == 2 and value.dtype in ("float32", "float64"):
            return np.promote_types(value.dtype, np.complex64)
        return jnp.dtype(value.dtype) if value.kind in (Kind.SCALAR, Kind.CHAR) else None


@dataclass(frozen=True)
class Callback:
    """One end of a transform. Without a function, it reads or writes its one array.

    The parameters of `binding` are the further ones alone, those at `signature.further`.
    """

    binding: Binding
    function: SourceFunction | None = None
    signature: Signature | None = None


def _modes() -> tuple[bool, bool, bool | None]:
    return rehearsing.value, options.current().checked, options.current().specialize


@dataclass(frozen=True, repr=False)
class Transform:
    """The operands are the load's, then the store's. `target` was in force when tracing."""

    spec: Spec
    load: Callback
    store: Callback
    target: Device
    origin: Origin | None
    modes: tuple[bool, bool, bool | None] = field(default_factory=_modes)  # as `Launch.modes`

    @property
    def is_plain(self) -> bool:
        """Whether the user gave no callback."""
        return self.load.function is None and self.store.function is None

    @property
    def binding(self) -> Binding:
        """The buffers of both ends, the load's first, without their parameters."""
        return Binding((), self.load.binding.buffers + self.store.binding.buffers, (), (), (), ())

    def __repr__(self) -> str:
        ends = {"load": self.load.function, "store": self.store.function}
        named = [f"{role}={function.name}" for role, function in ends.items() if function]
        return f"jk.fft.{self.spec.name}({', '.join(named)})"
