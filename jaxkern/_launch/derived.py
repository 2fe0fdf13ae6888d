"""The kernel of a derivative, for one target: asked of `_autodiff`, kept on disk, and launched."""

from __future__ import annotations

import dataclasses
import functools
import json
import math
import os
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern._arch import INTERPRETER_ARCH, real_arch
from jaxkern._arguments.binding import Binding, Buffer, Role, Slot
from jaxkern._autodiff import derive, library
from jaxkern._autodiff.derive import Derivation, Derived, Step, Survey
from jaxkern._autodiff.order import FAILED
from jaxkern._autodiff.reading import Facts, address_of
from jaxkern._autodiff.shadows import OVERFLOW
from jaxkern._autodiff.tree import Memory, Start
from jaxkern._call.layout import Total
from jaxkern._compile.base import Compiled, Function
from jaxkern._errors import LaunchError
from jaxkern._launch import program
from jaxkern._launch.launch import Launch
from jaxkern._launch.primitive import launch_p
from jaxkern._launch.sharing import Axes
from jaxkern._ptx.passes.scalars import TracedScalar
from jaxkern._target import driver, limits
from jaxkern._target.device import Device
from jaxkern._target.limits import Geometry
from jaxkern._toolchain import cache, fingerprints, nvrtc, toolkit
from jaxkern._toolchain.ptxas import assemble
from jaxkern._types import CType, Kind, Shape


def survey(launch: Launch, steps: tuple[Step, ...], inputs: tuple[int, ...]) -> Survey:
    """Raises if there is no derivative in those operands."""
    request = _request(launch, launch.target, steps)
    outputs, log = _cached(request, "survey", lambda: derive.survey(request, inputs), inputs)
    return Survey(tuple(outputs), log)


def check(launch: Launch, steps: tuple[Step, ...]) -> None:
    """Raises now what lowering would."""
    _check_fit(launch, launch.target, _derived(launch, launch.target, steps), 1)


def run(
    launch: Launch,
    steps: tuple[Step, ...],
    platform: str,
    devices: int,
    operands: Sequence[Any],
    batch: Shape,
    shared: Sequence[Axes],
) -> list[jax.Array]:
    """The results of the derivative, each flat after its batch axes and summed over `shared`."""
    target = _target(launch, platform)
    derived = _derived(launch, target, steps)
    examples = math.prod(size for size in batch if isinstance(size, int))
    _check_fit(launch, target, derived, -(-examples // devices))
    given = dict(zip(derived.operands, operands, strict=True))
    totals = {n: axes for n, axes in zip(derived.results, shared, strict=True) if n in derived.sums}
    used = (given[memory.name] for memory in derived.buffers if memory.name in given)
    if all(x.shape[: len(batch)] != batch for x in used):  # No buffer would show the batch's sizes.
        totals = {}
    own = _launch(launch, target, derived, totals)
    values = [
        _starting(derived.buffers[index], own.binding.buffers[index], given, len(batch))
        for index in own.binding.operands
    ]
    written = launch_p.bind(*values, launch=own, batch=batch)
    found = {derived.buffers[i].name: x for i, x in zip(own.binding.results, written, strict=True)}
    flags = [x for x in (found.get(OVERFLOW), given.get(FAILED)) if x is not None]
    results = []
    for name, axes in zip(derived.results, shared, strict=True):
        result, axes = found[name], tuple(axis + len(batch) for axis in axes)
        if axes and name not in totals:
            result = result.sum(axes, keepdims=True)
        for flag in flags if steps[-1].mode != "record" else ():
            flag = flag.any(axes, keepdims=True).astype(flag.dtype) if axes else flag
            result = _spoiled(launch, target, flag, result, result.shape[:-1])
        if name in derived.copies:
            result = result.reshape(*result.shape[:-1], derived.copies[name], -1).sum(-2)
        results.append(result)
    return results


# All ones are a NaN in every type. `jnp.where` would cost a pass over the array each time.
_SPOIL = """extern "C" __global__ void spoil(const int* flag, short* x, size_t n) {
  for (size_t i = blockIdx.x * 256 + threadIdx.x; *flag && i < n; i += gridDim.x * 256) x[i] = -1;
}"""


def _spoiled(launch: Launch, target: Device, flag: Any, result: Any, batch: Shape) -> jax.Array:
    """The result, or NaN where a tape has overflowed."""
    ptx = _ptx(target, _SPOIL)
    cubin = None if target.is_interpreter else assemble(ptx, target.arch)
    compiled = Compiled("spoil", "spoil", target.arch, (), ptx, cubin)
    buffers = (
        Buffer(OVERFLOW, Role.INPUT, (1,), flag.dtype, True),
        Buffer("derivative", Role.OUTPUT, result.shape[-1:], result.dtype, True),
    )
    count = buffers[1].nbytes // 2
    parameters = bytes(8), bytes(8), count.to_bytes(8, "little")
    binding = Binding(parameters, buffers, (Slot(0, 0, 0), Slot(1, 1, 0)), (), (), ())
    shape = Geometry((min(count // 2**16 + 1, 256), 1, 1), (256, 1, 1), 0, None, False)
    own = Launch(_Fixed(compiled), compiled, target, shape, (), binding, None, *launch.modes)
    return launch_p.bind(flag, result, launch=own, batch=batch)[0]


def _starting(memory: Memory, buffer: Buffer, given: dict[str, Any], levels: int) -> jax.Array:
    if memory.start is Start.ZERO:
        return jnp.zeros((1,) * levels + buffer.shape, buffer.dtype)
    value = given[memory.name]
    return value.reshape(value.shape[:levels] + buffer.shape).astype(buffer.dtype)


def _target(launch: Launch, platform: str) -> Device:
    program.compiled_for(platform, launch)  # It raises if the kernel is another one there.
    if platform == "cpu":
        return Device(INTERPRETER_ARCH, is_interpreter=True)
    target = program.gpu_target(launch.compiled.name, launch.target)
    return dataclasses.replace(target, arch=real_arch(target.arch))


def _title(launch: Launch) -> str:
    return f"{launch.compiled!r}" + (f", in {launch.origin}," if launch.origin else "")


def _request(launch: Launch, target: Device, steps: tuple[Step, ...]) -> Derivation:
    compiled, shape, binding = launch.compiled, launch.geometry, launch.binding
    if compiled.ptx is None:
        reason = "It has only machine code, and no PTX to derive from."
        raise derive.refusal(_title(launch), reason, "" if compiled.tile else "Load its source")
    if shape.cluster or limits.resources(compiled).uses_grid_sync:
        reason = "Its blocks wait for each other, which has no order to reverse."
        raise derive.refusal(_title(launch), reason, "Split it into several launches")
    if binding.descriptors:
        raise derive.refusal(_title(launch), "There is no rule for a tensor map.")
    names = tuple(variable.name for variable in compiled.variables)
    own = launch.function.compile_to_derive(_virtual(target), names, _stand_ins())
    assert own.ptx is not None
    scalars = tuple(
        TracedScalar(each.parameter, _dtype(binding, each.buffer), each.dtype, each.offset)
        if each.start is None
        else TracedScalar(each.parameter, each.dtype, each.dtype, each.offset, each.start)
        for each in binding.scalars
    )
    facts = _facts(launch, [variable.symbol for variable in own.variables])
    fields = (own.ptx, own.symbol, own.sources, scalars, facts, shape.tape, target.max_shared)
    return Derivation(_title(launch), *fields, steps)


_stand_ins = functools.cache(library.stand_ins)


def _virtual(target: Device) -> str:
    return target.arch.replace("sm_", "compute_")


def _dtype(binding: Binding, buffer: int) -> str:
    """A kernel rounds a scalar to bfloat16 with integers, so here JAX does that first."""
    is_rounded = any(x.buffer == buffer and x.dtype == "bfloat16" for x in binding.scalars)
    return "bfloat16" if is_rounded else binding.buffers[buffer].dtype.name


def _facts(launch: Launch, symbols: list[str]) -> Facts:
    binding, shape = launch.binding, launch.geometry
    assert shape.block is not None
    variables = {each.buffer for each in binding.symbols}
    buffers = []
    for index, buffer in enumerate(binding.buffers):
        dtype = _dtype(binding, index)
        buffers.append(
            Memory(
                f"buffer {index}",
                "global",
                math.prod(buffer.shape) * jnp.dtype(dtype).itemsize,
                Start.GIVEN if buffer.initialised else Start.ANY,
                dtype,
                buffer.name,
                is_read_only=buffer.role is Role.INPUT and index not in variables,
                is_kept=buffer.role is Role.OUTPUT,
            )
        )
    parameters, slots = program.with_scalars(launch)
    known: list[list[int | None]] = [list(data) for data in parameters]
    pointees: dict[tuple[int, int], str | None] = {}
    for index, parameter in enumerate(launch.compiled.signature):
        for offset, ctype in _leaves(parameter.ctype, 0):
            if ctype.kind is Kind.POINTER:
                pointees[index, offset] = None
            elif ctype.dtype and jnp.issubdtype(ctype.dtype, jnp.inexact):
                known[index][offset : offset + ctype.size] = [None] * ctype.size
    pointees |= {(slot.parameter, slot.offset): buffers[slot.buffer].name for slot in slots}
    given = tuple(zip(symbols, (buffers[x.buffer].name for x in binding.symbols), strict=True))
    places = tuple((*place, name) for place, name in pointees.items())
    sizes = shape.grid, shape.block, shape.shared
    return Facts(*sizes, tuple(map(tuple, known)), tuple(buffers), places, given)


def _leaves(ctype: CType, offset: int) -> Iterator[tuple[int, CType]]:
    if ctype.kind is Kind.STRUCT:
        for field in ctype.fields:
            yield from _leaves(field.ctype, offset + field.offset)
    elif ctype.kind is Kind.ARRAY and ctype.element:
        for index in range(ctype.count):
            yield from _leaves(ctype.element, offset + index * ctype.element.size)
    else:
        yield offset, ctype


def _cached(request: Derivation, kind: str, make: Callable[[], Any], *facts: object) -> Any:
    own = fingerprints.of_package("_autodiff", "_ptx", "_ptx/passes")
    name = cache.entry_name(request.symbol, kind, request, own, toolkit.nvrtc().identity, *facts)
    return json.loads(cache.fetch(name, lambda: json.dumps(make(), default=_plain).encode()))


def _plain(value: Memory | Start) -> Any:
    return value.value if isinstance(value, Start) else vars(value)


def _derived(launch: Launch, target: Device, steps: tuple[Step, ...]) -> Derived:
    request, compile_function = _request(launch, target, steps), functools.partial(_ptx, target)
    found = Derived(*_cached(request, "derived", lambda: derive.derive(request, compile_function)))
    buffers: list[Any] = found.buffers
    return found._replace(buffers=[Memory(**{**x, "start": Start(x["start"])}) for x in buffers])


def _ptx(target: Device, source: str) -> str:
    """Of a small source of our own."""
    options = [f"--gpu-architecture={_virtual(target)}", "--relocatable-device-code=true"]

    def make() -> bytes:
        result = nvrtc.run(source, {}, [*options, "--minimal"], [], ["PTX"])
        assert result.ok, result.log
        return result.outputs["PTX"].rstrip(b"\0")

    name = cache.entry_name("function", "ptx", source, options, toolkit.nvrtc().identity)
    return cache.fetch(name, make).decode()


@dataclasses.dataclass(frozen=True)
class _Fixed(Function):
    """A kernel that was made for one target, and is lowered for no other."""

    compiled: Compiled

    def instantiate(self, arguments: Sequence[Any]) -> Function:
        return self

    def compile(self, arch: str, variables: tuple[str, ...] = ()) -> Compiled:
        return self.compiled


def _launch(launch: Launch, target: Device, derived: Derived, shared: dict[str, Axes]) -> Launch:
    old, options = launch.compiled, launch.compiled.ptxas_options
    name = f"{old.name} ({derived.symbol.rpartition('_')[2]})"
    cubin = None if target.is_interpreter else assemble(derived.ptx, target.arch, options)
    compiled = Compiled(
        name, derived.symbol, target.arch, (), derived.ptx, cubin, "", old.sources, (), options
    )
    parameters, slots = program.with_scalars(launch)
    made_up = list(map(bytearray, parameters))
    for buffer, parameter, offset in slots:
        made_up[parameter][offset : offset + 8] = address_of(buffer).to_bytes(8, "little")
    count = len(derived.buffers)
    binding = Binding(
        (*map(bytes, made_up), *[bytes(8)] * count),
        tuple(_buffer(memory, derived, shared.get(memory.name)) for memory in derived.buffers),
        tuple(Slot(index, len(made_up) + index, 0) for index in range(count)),
        (),
        (),
        (),
    )
    shape = dataclasses.replace(launch.geometry, shared=derived.shared, cooperative=False)
    settings = limits.with_shared(
        name, shape.shared, limits.resources(compiled).static_shared, (), target
    )
    function = _Fixed(compiled)
    return Launch(function, compiled, target, shape, settings, binding, None, *launch.modes)


def _buffer(memory: Memory, derived: Derived, shared: Axes | None) -> Buffer:
    is_seen = memory.name in derived.operands or memory.name in derived.results
    dtype = jnp.dtype("float32" if memory.dtype == "float64" and not is_seen else memory.dtype)
    count = memory.size // dtype.itemsize * derived.copies.get(memory.name, 1)
    is_initialised = memory.start is not Start.ANY
    role = Role.INPUT if memory.is_read_only and is_initialised else Role.SCRATCH
    fields = memory.label, Role.OUTPUT if memory.is_kept else role, (count,), dtype, is_initialised
    return Total(*fields, shared) if shared else Buffer(*fields)


def _check_fit(launch: Launch, target: Device, derived: Derived, examples: int) -> None:
    size = examples * sum(memory.size for memory in derived.buffers if memory.label == "tape")
    if size > (room := _device_bytes(target)):
        threads = examples * math.prod(launch.geometry.grid) * launch.geometry.threads
        raise LaunchError(
            f"{_title(launch)} needs a tape of {size / 2**30:,.1f} GiB for its derivative: "
            f"{size // threads:,} bytes for each of {threads:,} threads. The device has "
            f"{room / 2**30:,.1f} GiB.\n  If its loops end sooner, say how much is enough with "
            "kernel(..., tape=bytes). Or launch it on less at a time, or give the op a rule."
        )


def _device_bytes(target: Device) -> float:
    if target.is_interpreter:
        return os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
    if not target.is_local:
        return math.inf
    gpu = jax.local_devices(backend="cuda")[0]
    # The allocators `cuda_async` and `platform` may state no limit, and then have the whole GPU.
    limit = (gpu.memory_stats() or {}).get("bytes_limit")
    return limit or driver.total_memory(gpu.local_hardware_id)
