"""Lowers a checked launch: to a launch of the guarded kernel, and a call that reports its fault.

The first is like any other, with one more buffer, so batches, meshes and CUDA graphs need to know
nothing of checks. The second waits for it, and the outputs pass through it in place. So XLA can
neither drop it nor run anything on those outputs before it.
"""

from __future__ import annotations

import dataclasses
import math
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import mlir

from jaxkern._arch import ALWAYS_FITS, INTERPRETER_ARCH
from jaxkern._arguments.binding import Buffer, Role, Slot
from jaxkern._call import meshes, registry
from jaxkern._call.custom_call import fenced
from jaxkern._call.layout import layout
from jaxkern._compile.base import Compiled
from jaxkern._compile.unit import SourceFunction
from jaxkern._launch import lowering, program, stack
from jaxkern._launch.launch import Launch
from jaxkern._launch.primitive import launch_p
from jaxkern._ptx import guards
from jaxkern._ptx.guards.library import text_of
from jaxkern._ptx.guards.record import RECORD_BYTES
from jaxkern._ptx.guards.regions import Passed, Region
from jaxkern._ptx.lines import SourceLines
from jaxkern._ptx.parser import parse
from jaxkern._ptx.passes.kernel import Unrewritable, fit_blocks, fit_registers
from jaxkern._ptx.printer import to_text
from jaxkern._record import record
from jaxkern._target.device import Device
from jaxkern._toolchain.ptxas import assemble
from jaxkern._types import CType, Kind, Parameter, Shape

REPORT = "jaxkern_report_v1"
_VERSION = 1
_SPACES = {"shared": 1, "local": 2, "heap": 3}  # as `Space` in csrc/report.cc
_WORDS = RECORD_BYTES // 4
_KEY_WORD = 3  # It holds the top of the inverted key, so it is zero only without a fault.
_RECORD = Buffer("the fault record", Role.OUTPUT, (_WORDS,), np.dtype(np.uint32), True)
_RECORD_POINTER = Parameter("faults", CType("void*", Kind.POINTER, 8, 8))
_DEFAULT_STACK = 1024

_warned: weakref.WeakKeyDictionary[object, set[str]] = weakref.WeakKeyDictionary()


def warn_unchecked(function: object, name: str, reason: str) -> None:
    """Warns once for a function and a reason."""
    if reason not in _warned.get(function, ()):
        warnings.warn(f"{name} runs unchecked, since {reason}.", stacklevel=1)
        _warned.setdefault(function, set()).add(reason)


def lower(
    platform: str, ctx: Any, operands: Sequence[Any], launch: Launch, batch: Shape
) -> Sequence[Any]:
    try:
        inner, guarded = _guarded(platform, launch)
    except Unrewritable as reason:
        warn_unchecked(launch.function, launch.compiled.name, str(reason))
        return lowering.lower(platform, ctx, operands, launch, batch)
    binding = launch.binding

    def run(*values: jax.Array) -> list[jax.Array]:
        given = dict(zip(binding.operands, values, strict=True))
        starts = [
            given[index] if index in given else _poison(buffer, len(batch))
            for index, buffer in enumerate(binding.buffers)
        ]
        blank = jnp.zeros((1,) * len(batch) + _RECORD.shape, _RECORD.dtype)
        *results, records = launch_p.bind(*starts, blank, launch=inner, batch=batch)
        return [_first(records), *results]

    findings = jax.core.ShapedArray(_RECORD.shape, _RECORD.dtype)
    written = mlir.lower_fun(run, multiple_results=True)(
        ctx.replace(avals_out=[findings, *ctx.avals_out]), *operands
    )
    levels = layout(binding, [aval.shape for aval in ctx.avals_in], batch).batch
    if not all(isinstance(size, int) for size in batch[1:]):
        levels = (1,)  # Without the sizes of the inner axes, an example goes by its flat index.
    legend = _legend(inner, guarded, levels)
    return _report(ctx, launch, legend, findings, written)


def _guarded(platform: str, launch: Launch) -> tuple[Launch, guards.Guarded]:
    """The launch of the guarded kernel, whose buffers all have starting values."""
    compiled = _with_lines(launch, program.compiled_for(platform, launch))
    binding, shape = launch.binding, launch.geometry
    assert compiled.ptx is not None and shape.block is not None
    passed = [_passed(slot, binding.buffers[slot.buffer]) for slot in binding.slots]
    is_together = shape.cooperative or shape.cluster is not None
    sizes = shape.grid, shape.block, shape.shared
    setting = guards.Setting(passed, *sizes, is_together, stack.asked() or _DEFAULT_STACK)
    guarded = guards.guard(parse(compiled.ptx), compiled.symbol, dict(compiled.sources), setting)
    if platform == "cpu":
        target = Device(INTERPRETER_ARCH, is_interpreter=True)
    else:
        target = program.gpu_target(compiled.name, launch.target)
        target = dataclasses.replace(target, arch=compiled.arch)
    module = guarded.module
    if shape.cooperative:  # The grid was sized to be resident with the kernel's own registers.
        each = -(-math.prod(shape.grid) // target.multiprocessors)
        module = fit_blocks(module, compiled.symbol, shape.block, each)
    elif shape.threads > ALWAYS_FITS:
        module = fit_registers(module, compiled.symbol, shape.threads)
    ptx = to_text(module)
    cubin = compiled.cubin and assemble(ptx, compiled.arch, compiled.ptxas_options)
    buffers = [dataclasses.replace(buffer, initialised=True) for buffer in binding.buffers]
    binding = dataclasses.replace(
        binding,
        parameters=(*binding.parameters, bytes(8)),
        buffers=(*buffers, _RECORD),
        slots=(*binding.slots, Slot(len(buffers), len(binding.parameters), 0)),
    )
    signature = compiled.signature and (*compiled.signature, _RECORD_POINTER)  # Derived: none.
    compiled = dataclasses.replace(compiled, signature=signature, ptx=ptx, cubin=cubin)
    inner = dataclasses.replace(
        launch, compiled=compiled, target=target, binding=binding, checked=False
    )
    return inner, guarded


def _with_lines(launch: Launch, compiled: Compiled) -> Compiled:
    """Only what is compiled for a virtual architecture says which line each instruction is from."""
    if compiled.tile:
        raise Unrewritable("it is a Tile kernel")
    if compiled.ptx is None:
        raise Unrewritable("it has only machine code, and no PTX")
    if launch.binding.descriptors:
        raise Unrewritable("it uses TMA")
    if compiled.cubin is None or not isinstance(launch.function, SourceFunction):
        return compiled
    names = tuple(variable.name for variable in compiled.variables)
    virtual = launch.function.compile(compiled.arch.replace("sm_", "compute_"), names)
    return dataclasses.replace(
        virtual, arch=compiled.arch, cubin=compiled.cubin, name=compiled.name
    )


def _passed(slot: Slot, buffer: Buffer) -> Passed:
    label = buffer.name, buffer.dtype.name, buffer.dtype.itemsize
    return Passed(slot.parameter, slot.offset, *label, buffer.nbytes, buffer.role is not Role.INPUT)


def _poison(buffer: Buffer, levels: int) -> jax.Array:
    """What the interpreter starts an output with: NaN, or a large integer."""
    dtype = buffer.dtype
    if dtype.itemsize > 1:
        data = b"\xff\x7f" * (dtype.itemsize // 2)
    elif jnp.issubdtype(dtype, jnp.floating):
        data = np.array(np.nan, dtype).tobytes()
    else:
        data = b"\x01" if dtype == np.bool_ else b"\x7f"
    with jax.enable_x64(True):  # Lowering may come after the block that allowed this dtype.
        return jnp.full((1,) * levels + buffer.shape, np.frombuffer(data, dtype)[0], dtype)


def _first(records: jax.Array) -> jax.Array:
    """The record of the first example that has a fault, with that one's index in its last word."""
    *batch, _ = records.shape
    if all(isinstance(size, int) and size == 1 for size in batch):
        return records.reshape(_WORDS)
    # Only reductions, so that XLA need not gather the records of a sharded batch.
    indices = jnp.zeros(batch, records.dtype)
    for axis, size in enumerate(batch):
        own = jax.lax.broadcasted_iota(records.dtype, batch, axis)
        indices = indices * jnp.asarray(size).astype(records.dtype) + own
    first = indices.min(where=records[..., _KEY_WORD] != 0, initial=np.uint32(2**32 - 1))
    row = records.max(range(len(batch)), where=(indices == first)[..., None], initial=0)
    return row.at[_WORDS - 2].set(first)


def _legend(launch: Launch, guarded: guards.Guarded, levels: Shape) -> bytes:
    """What csrc/report.cc needs to put a record into words. Exports store it."""
    lines = SourceLines(guarded.module, dict(launch.compiled.sources))
    places: dict[tuple[str, int, str], int] = {("", 0, ""): 0}
    place, sites = 0, []
    for cause, is_shared, suspects in guarded.sites:
        members = []
        for location, *attempt in suspects:
            line = lines.find(location)  # type: ignore[arg-type]
            place = places.setdefault(line, len(places)) if line else place
            members.append((place, *attempt))
        sites.append((int(cause), is_shared, members))
    shape, regions = launch.geometry, list(map(_described, guarded.regions))
    sizes = shape.grid, shape.block, list(levels), guarded.places
    return record(_VERSION, launch.compiled.name, *sizes, list(places), regions, sites)


def _described(region: Region) -> tuple[object, ...]:
    variable, is_buffer = region.variable, region.slot is not None
    text = text_of(variable) if variable and variable.name.startswith("$str") else ""
    label = region.name, region.kind, region.element_size, is_buffer
    return label, region.size, region.is_writable, _SPACES.get(region.space, 0), text


def _report(
    ctx: Any, launch: Launch, legend: bytes, findings: Any, written: Sequence[Any]
) -> Sequence[Any]:
    """The launch's results, from `written`, which has the findings ahead of them."""
    registry.register()
    avals = [findings, *ctx.avals_out]
    # XLA would gather sharded outputs for the call, so there they wait for its result instead.
    count = 1 if meshes.may_be_partitioned(ctx) else len(avals)
    call = jax.ffi.ffi_lowering(
        REPORT,
        operand_output_aliases={index: index for index in range(count)},
        has_side_effect=launch.binding.returns_nothing,
    )
    own = ctx.replace(avals_in=avals[:count], avals_out=avals[:count])
    passed = fenced(call(own, *fenced(written[:count]), kernel=launch.compiled.name, legend=legend))
    if count == len(avals):
        return passed[1:]
    after = mlir.lower_fun(_unless_found, multiple_results=True)
    return after(ctx.replace(avals_in=avals), *passed, *written[1:])


def _unless_found(findings: jax.Array, *results: jax.Array) -> list[jax.Array]:
    return [jnp.where(findings[_KEY_WORD] == 0, x, jnp.zeros_like(x)) for x in results]
