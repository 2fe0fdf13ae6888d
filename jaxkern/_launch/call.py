"""Turns a call of a kernel into the primitive, after checking all that can be checked."""

from __future__ import annotations

import functools
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax

from jaxkern._arch import HOPPER
from jaxkern._arguments.bind import Binder
from jaxkern._arguments.binding import Binding, Role
from jaxkern._arguments.fields import hint
from jaxkern._arguments.markers import TensorMap
from jaxkern._call import meshes
from jaxkern._call.primitive import apply
from jaxkern._compile.base import Function, Unit
from jaxkern._errors import LaunchError
from jaxkern._launch import origins, variables
from jaxkern._launch.launch import Launch
from jaxkern._launch.primitive import launch_p
from jaxkern._target import limits
from jaxkern._target.attributes import Settings
from jaxkern._target.device import Device, device
from jaxkern._target.driver import LoadedKernel
from jaxkern._target.limits import Geometry

_MOST_PROGRAMS = 2048


class Dispatcher:
    """Runs and inspects a module's kernels. What it compiles and loads dies with it."""

    def __init__(self, unit: Unit | None = None) -> None:
        self.unit = unit  # None for a kernel that belongs to no module
        self.jitted = functools.lru_cache(_MOST_PROGRAMS)(_jitted)
        self.loaded = functools.cache(LoadedKernel)


_dispatchers: weakref.WeakValueDictionary[int, Dispatcher] = weakref.WeakValueDictionary()


def dispatcher_of(unit: Unit) -> Dispatcher:
    """The one that all of the unit's modules and kernels share, unpickled ones too."""
    return _dispatchers.setdefault(id(unit), Dispatcher(unit))


def _jitted(function: Callable[[Any, Sequence[jax.Array]], Any], static: Any) -> Any:
    """`function(static, operands)` under jit, as a new function, with which JAX's caches die.

    JAX would hold on to a static argument.
    """

    def launch(*operands: jax.Array) -> Any:
        return function(static, operands)

    # Since JAX 0.11, True leaves a call in the jaxpr, which makes lowering slower.
    inline: Any = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True
    return jax.jit(launch, inline=inline)


def call(
    dispatch: Dispatcher,
    function: Function,
    shape: Geometry,
    settings: Settings,
    symbols: Mapping[str, Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> Any:
    """Launches `function`, and returns its outputs: one array, a tuple or None."""
    launch, binder = prepare(function, shape, settings, symbols, args, kwargs)
    return binder.outputs(dispatch.jitted(_apply, launch)(*meshes.make_varying(binder.operands)))


def prepare(
    function: Function,
    shape: Geometry,
    settings: Settings,
    symbols: Mapping[str, Any],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
) -> tuple[Launch, Binder]:
    """What is static about the launch, and the binder that holds its operands."""
    target = device()
    if target.is_interpreter:  # Said first, since such a kernel seldom compiles for the CPU.
        uses_tma = any(isinstance(value, TensorMap) for value in (*args, *kwargs.values()))
        limits.check_interpretable(function.name, shape, uses_tma)
    hints = {name: hint(value) for name, value in kwargs.items()}
    function = function.deduce([hint(value) for value in args], hints)
    compiled = function.compile(target.arch, tuple(sorted(symbols)))
    function.check_launch(compiled)
    binder = Binder(repr(compiled), device_scalars=compiled.ptx is not None, device_fields=True)
    binder.add_arguments(compiled.signature, args, kwargs)
    for variable in compiled.variables:
        binder.add_symbol(variable, symbols[variable.name])
    binding = binder.binding()
    shape, settings = limits.checked(compiled, shape, settings, target)
    _check_written(compiled.name, shape, binding, target)
    return Launch(function, compiled, target, shape, settings, binding, origins.current()), binder


def _check_written(name: str, shape: Geometry, binding: Binding, target: Device) -> None:
    if binding.descriptors and target.capability < HOPPER:
        if target.is_interpreter:
            limits.needs_gpu(name, "a tensor map")
        raise LaunchError(f"{name}: tensor maps need sm_90 or later, not {target.arch}.")
    if math.prod(shape.grid):
        return
    for buffer in binding.buffers:
        if buffer.role is Role.OUTPUT and buffer.nbytes and not buffer.initialised:
            raise LaunchError(
                f"{name}: the grid {shape.grid} is empty, so nothing would write `{buffer.name}`, "
                f"{buffer.dtype}{list(buffer.shape)}.\n"
                "  Round the grid up, use threads=n, or give the output a fill."
            )


def _apply(launch: Launch, values: Sequence[jax.Array]) -> Sequence[jax.Array]:
    variables.warn_of_unfilled(launch.compiled)  # Here it costs a repeated launch nothing.
    bind = functools.partial(launch_p.bind, launch=launch)
    return apply(bind, launch.compiled.name, launch.binding, values, 0 in launch.geometry.grid)
