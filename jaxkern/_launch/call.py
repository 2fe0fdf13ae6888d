"""Runs a call of a kernel: by a remembered route if it has one, and else by binding it."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import math
import weakref
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

import jax
import numpy as np

from jaxkern._arch import HOPPER
from jaxkern._arguments import rounding  # noqa: F401  It makes a user context: see below.
from jaxkern._arguments.binding import Binding, Role
from jaxkern._arguments.fields import hint
from jaxkern._arguments.markers import Const, InOut, Out, TensorMap
from jaxkern._arguments.scalars import poisoning
from jaxkern._call import meshes
from jaxkern._call.staging import UNTRANSFORMED, current_trace, is_staged, is_writer
from jaxkern._compile.base import Function, Unit
from jaxkern._errors import Error, LaunchError
from jaxkern._launch import changing, origins, repeats, routes, spelling
from jaxkern._launch.changing import Cell, History, Trail
from jaxkern._launch.launch import Launch, rehearsing
from jaxkern._launch.routes import Fork, Packer, Route, Unkeyed
from jaxkern._target import limits, options
from jaxkern._target.attributes import Settings
from jaxkern._target.device import Device, device
from jaxkern._target.driver import LoadedKernel
from jaxkern._target.limits import Geometry
from jaxkern._toolchain import nvrtc

if TYPE_CHECKING:
    from jaxkern._arguments.bind import Binder

# A first launch needs these only once it is compiled. None may call `jax.make_user_context`, which
# in the middle of a trace would change its key in JAX's caches.
nvrtc.import_meanwhile(
    "jaxkern._arguments.bind",
    "jaxkern._launch.primitive",
    "jaxkern._launch.lowering",
    "jaxkern._native",
)

MOST_PROGRAMS = 2048
"""A module keeps so many programs, and as many routes to programs."""

# The second is eager too, but under `vmap` or `grad`. The last is staged with neither.
_EAGER, _TRANSFORMED, _STAGED, _WRITTEN = range(4)
# Operands are in the order of such arguments. Names and fields may come in any.
_FLAT = (jax.Array, np.ndarray, np.generic, int, float, Out, InOut, Const, type(None))
_ALLOWED = (None, "allow")
_x64, _transfer_guard = jax.enable_x64, jax.transfer_guard_host_to_device

_Fills = tuple[tuple[int, np.dtype, bytes], ...]  # with their positions among the operands


class Dispatcher:
    """Runs and inspects a module's kernels. What it compiles and loads dies with it."""

    def __init__(self, unit: Unit | None = None) -> None:
        self.unit = unit  # None for a kernel that belongs to no module
        self.jitted = functools.lru_cache(MOST_PROGRAMS)(_jitted)
        self.loaded = functools.cache(LoadedKernel)
        self._history = functools.lru_cache(MOST_PROGRAMS)(lambda launch, mode: History())
        self._forks: dict[tuple[Any, ...], Fork] = {}
        self._routes = 0

    def call(
        self,
        function: Function,
        shape: Geometry,
        settings: Settings,
        symbols: Mapping[str, Any],
        args: Sequence[Any],
        kwargs: Mapping[str, Any],
    ) -> Any:
        """Launches `function`, and returns its outputs: one array, a tuple or None.

        It is quick only if equal shapes are one object.
        """
        trace, mode = current_trace(), _EAGER
        if type(trace) is not UNTRANSFORMED:
            mode = _WRITTEN if is_writer(trace) else _STAGED if is_staged(trace) else _TRANSFORMED
        # These are all that `prepare` reads besides the arguments.
        parts = [function, id(shape), settings, mode, options.state(), origins.current()]
        parts += _x64.value, poisoning.value, rehearsing.value, _transfer_guard.value, len(args)
        named = (kwargs, symbols) if kwargs or symbols else ()
        key: tuple[Any, ...] | None
        try:
            arrays, numbers = routes.split(args, named, parts)
            fork = self._forks.get(key := tuple(parts))
        except (Unkeyed, TypeError):  # The latter is for what has no hash.
            arrays, numbers, key, fork = [], [], None, None
        route = fork and fork.route(numbers, arrays)
        if route:
            if route.check:
                route.check()
            operands = route.pick(arrays) if route.pick else arrays
            if mode:
                operands = meshes.make_varying(operands)
                route.tally.add(trace)
            return route.finish(route.run(*operands))

        launch, binder = prepare(function, shape, settings, symbols, args, kwargs)
        run, results = self._run(launch, binder.operands, mode)
        run.tally.add(trace)
        returned = binder.outputs(results)
        if key is not None:
            with contextlib.suppress(Unkeyed):
                is_ordered = not named and all(isinstance(value, _FLAT) for value in args)
                run = _without_jit(launch, run) if mode == _WRITTEN else run
                route = _route(launch, run, arrays, is_ordered, results, returned)
                names = [parameter.name for parameter in launch.compiled.signature]
                trails = routes.trails_of(args, kwargs, symbols, names) if run.cells else []
                self._remember(key, shape, numbers, route, _packer(run, trails, numbers))
        return returned

    def _run(self, launch: Launch, operands: list[Any], mode: int) -> tuple[_Run, Sequence[Any]]:
        """Runs a launch that has been bound. An eager one keeps its changing numbers apart."""

        def started(static: Launch, fills: _Fills, values: list[Any], cells: list[Cell]) -> Any:
            function = self.jitted(_apply, (static, fills))
            if cells and mode == _EAGER and values[-1].size <= spelling.MOST_BYTES:
                function = spelling.spelled(function)
            run = _Run(function, values, cells, repeats.tally(static))
            return run, run.function(*meshes.make_varying(values))

        if mode in (_STAGED, _WRITTEN):
            return started(launch, (), operands, [])
        launch = dataclasses.replace(launch, specialize=False)
        history = self._history(changing.without_numbers(launch), mode)
        fills = _fills(launch.binding, operands)
        fills = fills if history.keeps_fills(fills) else ()
        taken = {position for position, *_ in fills}
        operands = [value for i, value in enumerate(operands) if i not in taken]
        # Derivatives and packing are worked out from the integers, so there they stay known.
        cells = history.changing(launch, only_floats=mode == _TRANSFORMED)
        if not cells or _transfer_guard.value not in _ALLOWED:
            return started(launch, fills, operands, [])
        loading, data = changing.loading(launch, cells)
        with contextlib.suppress(Error):  # A kernel that cannot be rewritten compiles for each.
            return started(loading, fills, [*operands, data], cells)
        outcome = started(launch, fills, operands, [])
        history.is_rewritable = False
        return outcome

    def _remember(
        self,
        key: tuple[Any, ...],
        shape: Geometry,
        numbers: list[Any],
        route: Route,
        packer: Packer | None,
    ) -> None:
        self._routes += 1
        if self._routes > MOST_PROGRAMS:  # A route is quickly found again, and needs no order.
            self._forks, self._routes = {}, 1
        fork = self._forks.setdefault(key, Fork(shape))
        if packer:
            fork.packing = packer, route
        else:
            fork.by_numbers[tuple(numbers)] = route


class _Run(NamedTuple):
    """A jitted function and its operands, the last of which holds the `cells` if there are any."""

    function: Callable[..., Sequence[Any]]
    operands: list[Any]
    cells: list[Cell]
    tally: repeats.Tally


_dispatchers: weakref.WeakValueDictionary[int, Dispatcher] = weakref.WeakValueDictionary()


def dispatcher_of(unit: Unit) -> Dispatcher:
    """The one that all of the unit's modules and kernels share, unpickled ones too."""
    return _dispatchers.setdefault(id(unit), Dispatcher(unit))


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
    from jaxkern._arguments.bind import Binder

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


def _without_jit(launch: Launch, run: _Run) -> _Run:
    """Binds the primitive itself if `_apply` would add nothing, which is quicker to trace.

    A transformation is better off with the `jit`, whose transformed program JAX remembers.
    """
    from jaxkern._launch.primitive import launch_p

    shapes = [launch.binding.buffers[i].shape for i in launch.binding.operands]
    given = [x.shape if isinstance(x, jax.Array) else None for x in run.operands]
    if given != shapes or 0 in launch.geometry.grid:
        return run
    return run._replace(function=functools.partial(launch_p.bind, launch=launch, batch=()))


def _route(
    launch: Launch, run: _Run, arrays: list[Any], is_ordered: bool, results: Any, returned: Any
) -> Route:
    binding, function = launch.binding, launch.function
    for scalar in binding.scalars:  # Whether it was rounded depends on the op that is being traced.
        source = binding.buffers[scalar.buffer].dtype
        if scalar.dtype in ("float64", "complex128") and source in (np.float32, np.complex64):
            raise Unkeyed
    has_check = type(function).check_launch is not Function.check_launch
    check = functools.partial(function.check_launch, launch.compiled) if has_check else None
    pick, constants = routes.picking(arrays, run.operands, is_ordered)
    finish = routes.finishing(results, returned)
    return Route(run.function, pick, constants, finish, check, run.tally)


def _packer(run: _Run, trails: list[Trail], numbers: list[Any]) -> Packer | None:
    """What writes the last operand for other numbers, if it writes the same one for these."""
    if run.cells:
        with contextlib.suppress(Unkeyed):
            packer = Packer(run.cells, trails, numbers)
            packed, bound = packer.packed(numbers), run.operands[-1]
            if packed is not None and np.array_equal(packed, bound):
                return packer
    return None


def _fills(binding: Binding, operands: Sequence[Any]) -> _Fills:
    """The fills that are one number. As operands, each would be copied to the device."""
    return tuple(
        (position, value.dtype, value.tobytes())
        for position, (i, value) in enumerate(zip(binding.operands, operands, strict=True))
        if binding.buffers[i].role is not Role.INPUT
        and type(value) is np.ndarray
        and not value.ndim
    )


def _apply(static: tuple[Launch, _Fills], operands: Sequence[Any]) -> list[Any]:
    """The launch's results, with None for scratch, in which `jax.debug_nans` must not look."""
    from jaxkern._call.primitive import apply
    from jaxkern._launch import variables
    from jaxkern._launch.primitive import launch_p

    (launch, fills), values = static, list(operands)
    for position, dtype, data in fills:
        values.insert(position, np.frombuffer(data, dtype).reshape(()))
    if len(values) > (count := len(launch.binding.operands)):  # The last is spelled out.
        values[count - 1 :] = [jax.lax.concatenate(values[count - 1 :], 0)]
    values = meshes.make_varying(values) if fills else values
    variables.warn_of_unfilled(launch.compiled)  # Here it costs a repeated launch nothing.
    bind, binding = functools.partial(launch_p.bind, launch=launch), launch.binding
    results = apply(bind, launch.compiled.name, binding, values, 0 in launch.geometry.grid)
    pairs = zip(binding.results, results, strict=True)
    return [result if binding.buffers[i].role is Role.OUTPUT else None for i, result in pairs]


def _jitted(function: Callable[[Any, Sequence[jax.Array]], Any], static: Any) -> Any:
    """`function(static, operands)` under jit, as a new function, with which JAX's caches die.

    JAX would hold on to a static argument.
    """

    def launch(*operands: jax.Array) -> Any:
        return function(static, operands)

    # Since JAX 0.11, True leaves a call in the jaxpr, which makes lowering slower.
    inline: Any = jax.Inline.JAX_EARLY if hasattr(jax, "Inline") else True
    return jax.jit(launch, inline=inline)
