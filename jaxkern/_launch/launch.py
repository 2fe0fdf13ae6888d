"""All that is static about a launch: the one parameter of the primitive."""

from __future__ import annotations

import functools
from dataclasses import dataclass, field

import jax

from jaxkern._arguments.binding import Binding
from jaxkern._compile.base import Compiled, Function
from jaxkern._launch.origins import Origin
from jaxkern._target import options
from jaxkern._target.attributes import Settings
from jaxkern._target.device import Device
from jaxkern._target.limits import Geometry

rehearsing = jax.make_user_context(default_value=False)
"""For tests: what is traced under `rehearsing(True)` gives the interpreter the GPU's own layout,
plan and rewritten PTX. It then no longer sees one example reach into another's memory."""


@dataclass(frozen=True, repr=False)
class Launch:
    """`compiled` is `function` built for `target`, which was in force when tracing."""

    function: Function
    compiled: Compiled
    target: Device
    geometry: Geometry
    settings: Settings
    binding: Binding
    origin: Origin | None
    rehearsed: bool = field(default_factory=lambda: rehearsing.value)
    checked: bool = field(default_factory=lambda: options.current().checked)
    specialize: bool | None = field(default_factory=lambda: options.current().specialize)

    @property
    def modes(self) -> tuple[bool, bool, bool | None]:
        """The last fields. A launch that lowering makes on this one's behalf takes them over,
        since the options of the trace are no longer in force by then."""
        return self.rehearsed, self.checked, self.specialize

    def __hash__(self) -> int:
        return self._hash

    @functools.cached_property
    def _hash(self) -> int:  # JAX hashes it at every call site, in several caches.
        return hash((self.compiled, self.geometry, self.binding.parameters, self.binding.buffers))

    def __repr__(self) -> str:
        shape = self.geometry
        return f"{self.compiled.name}<<<{shape.grid}, {shape.block}, {shape.shared}>>>"
