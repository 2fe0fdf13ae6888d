"""All that is static about a transform: the one parameter of its primitive."""

from __future__ import annotations

from dataclasses import dataclass

from jaxkern._launch.binding import Binding
from jaxkern._launch.device import Device
from jaxkern._launch.origins import Origin
from jaxkern.fft._callback import Callback
from jaxkern.fft._spec import Spec


@dataclass(frozen=True, repr=False)
class Transform:
    """The operands are the load's, then the store's. `target` was in force when tracing."""

    spec: Spec
    load: Callback
    store: Callback
    target: Device
    origin: Origin | None

    @property
    def is_plain(self) -> bool:
        """Whether the user gave no callback."""
        return self.load.function is None and self.store.function is None

    @property
    def buffers(self) -> Binding:
        """The buffers of both ends, the load's first, without their parameters."""
        return Binding((), self.load.binding.buffers + self.store.binding.buffers, (), (), (), ())

    def __repr__(self) -> str:
        ends = {"load": self.load.function, "store": self.store.function}
        named = [f"{role}={function.name}" for role, function in ends.items() if function]
        return f"jk.fft.{self.spec.name}({', '.join(named)})"
