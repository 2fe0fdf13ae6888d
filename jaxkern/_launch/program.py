"""The code that a launch runs on each platform: as compiled, or rewritten for this call."""

from __future__ import annotations

import contextlib
import struct
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple

from jaxkern._arch import ALWAYS_FITS, INTERPRETER_ARCH, real_arch
from jaxkern._arguments.binding import Slot
from jaxkern._call.layout import Layout
from jaxkern._compile.base import Compiled
from jaxkern._errors import ArgumentError, CompileError, Error
from jaxkern._launch import specializing, stack, variables
from jaxkern._launch.launch import Launch
from jaxkern._ptx import analysis
from jaxkern._ptx.ir import Module
from jaxkern._ptx.parser import parse
from jaxkern._target import limits
from jaxkern._target.device import Device, device
from jaxkern._target.limits import Geometry

# The passes, the printer and the packing analyses are imported where they are used, since an
# unchanged launch needs none of them.
if TYPE_CHECKING:
    from jaxkern._launch.batching import Fold
    from jaxkern._ptx.passes.batch import Batch
    from jaxkern._ptx.passes.specialize import Constants


@dataclass(frozen=True)
class Program:
    """An image, with the parameters and pointer slots of the kernel in it, and its real sizes."""

    image: bytes
    symbol: str
    parameters: tuple[bytes, ...]
    slots: tuple[Slot, ...]
    geometry: Geometry
    fold: Fold | None = None  # None for a launch an example
    written: tuple[str, ...] = ()  # the variables that the handler resets before each launch
    stack: int = 0
    waits: bool = False  # for the kernel before it, and so may start early


class _Changes(NamedTuple):
    """What to change in a kernel, besides loading its traced scalars."""

    constants: Constants = ()
    waits: bool = False
    batch: Batch | None = None


def gpu_target(name: str, traced: Device) -> Device:
    """The GPU to lower `name` for, given the target that was in force when tracing."""
    target = device() if traced.is_interpreter else traced
    if target.is_interpreter:
        raise Error(
            f"{name} is lowered for CUDA, but this machine has no GPU to compile for.\n"
            '  Name one when tracing, as in jk.options(arch="sm_90a"), or set JAXKERN_ARCH.'
        )
    return target


def compiled_for(platform: str, launch: Launch) -> Compiled:
    """The launch's kernel for the platform that it is lowered for."""
    traced = launch.compiled
    if platform == "cpu":
        limits.check_interpretable(traced.name, launch.geometry, bool(launch.binding.descriptors))
        arch = INTERPRETER_ARCH
    else:
        arch = real_arch(gpu_target(traced.name, launch.target).arch)
    compiled = traced
    if arch != launch.target.arch:
        compiled = launch.function.compile(arch, tuple(v.name for v in traced.variables))
    if (compiled.signature, compiled.variables) != (traced.signature, traced.variables):
        raise CompileError(
            f"The kernel's types depend on the architecture.\n  Traced for {traced.arch}: "
            f"{traced!r}\n  Lowered for {arch}: {compiled!r}\n"
            f'  Trace it under jk.options(arch="{arch}"), or keep __CUDA_ARCH__ out of its types.'
        )
    if platform == "cpu" and compiled.ptx is None:
        limits.needs_gpu(
            compiled.name, "a Tile kernel" if compiled.tile else "a kernel without PTX"
        )
    return compiled


def alignments(launch: Launch, compiled: Compiled) -> list[int]:
    """The alignment in bytes that every example of each buffer needs on the GPU."""
    binding = launch.binding
    needs = [1] * len(binding.buffers)
    shown = [1] * len(binding.slots)
    if compiled.ptx is not None:
        pointers = tuple((slot.parameter, slot.offset) for slot in binding.slots)
        shown = list(analysis.alignments(compiled.ptx, compiled.symbol, pointers))
    least = 16 if compiled.ptx is None or compiled.assumes_aligned else 1
    for slot, alignment in zip(binding.slots, shown, strict=True):
        needs[slot.buffer] = max(least, alignment)
    for descriptor in binding.descriptors:
        needs[descriptor.slot.buffer] = 128 if descriptor.swizzle else 16
    return needs


def for_cpu(launch: Launch, compiled: Compiled) -> Program:
    """The interpreter loops over a batch, so that each example sees only its own memory."""
    return _single(launch, compiled, _Changes())


def for_gpu(launch: Launch, compiled: Compiled, layout: Layout, may_wait: bool) -> Program:
    """In a rehearsal `compiled` is the interpreter's, and only the image's form differs."""
    reserved = stack.needed(compiled)
    waits, is_brief = _waiting(compiled) if may_wait else (False, False)
    changes = _Changes(specializing.chosen(launch, compiled, layout.examples, is_brief), waits)
    if layout.examples > 1:
        from jaxkern._launch import batching
        from jaxkern._ptx.passes.kernel import Unrewritable

        try:
            return replace(_batched(launch, compiled, layout, changes), stack=reserved, waits=waits)
        except Unrewritable as reason:
            batching.warn_of_loop(launch, layout.examples, reason, layout.is_symbolic)
    single = _single(launch, compiled, changes)
    return replace(single, written=variables.written(compiled), stack=reserved, waits=waits)


def _waiting(compiled: Compiled) -> tuple[bool, bool]:
    """Whether the kernel can wait for the one before it, and whether it also has no loop."""
    from jaxkern._ptx.passes.dependent import can_wait, has_loop

    assert compiled.ptx is not None
    module = parse(compiled.ptx)
    waits = can_wait(module, compiled.symbol)
    return waits, waits and not has_loop(module, compiled.symbol)


def _single(launch: Launch, compiled: Compiled, changes: _Changes) -> Program:
    """The program for one example at a time."""
    if compiled.pointer:
        from jaxkern._launch.pointers import pointer_image

        return Program(pointer_image(compiled), "", *with_scalars(launch), launch.geometry)
    image = _image(launch, compiled, changes)
    return Program(image, compiled.symbol, *with_scalars(launch), launch.geometry)


def _batched(launch: Launch, compiled: Compiled, layout: Layout, changes: _Changes) -> Program:
    from jaxkern._launch import batching
    from jaxkern._ptx.passes.kernel import Unrewritable

    batching.check_foldable(launch, compiled, layout)
    if packed := batching.packed(launch, compiled, layout.examples):
        with contextlib.suppress(Unrewritable):
            return _folded(launch, compiled, layout, packed, changes)
    fold = batching.fold(launch, layout.examples)
    program = _folded(launch, compiled, layout, fold, changes)
    too_large = Unrewritable("the batch has more blocks than a grid can", "Use a smaller grid.")
    batching.warn_of_loop(launch, -(-layout.examples // fold.examples_per_launch), too_large)
    return program


def _folded(
    launch: Launch, compiled: Compiled, layout: Layout, fold: Fold, changes: _Changes
) -> Program:
    from jaxkern._ptx.passes.batch import Batch, reciprocal

    parameters, slots = with_scalars(launch)
    moving = [slot for slot in slots if any(layout.strides[slot.buffer])]
    pointers = tuple((slot.parameter, slot.offset) for slot in moving)
    shape, each = launch.geometry, fold.footprint
    sizes = shape.grid, shape.cluster or (1, 1, 1)
    batch = Batch(fold.dimension, len(layout.batch), pointers, *sizes, fold.pack, each)
    values = [n for size in layout.batch[1:] for n in (size, reciprocal(size))]
    values += [stride for slot in moving for stride in layout.strides[slot.buffer]]
    shape = replace(shape, grid=fold.grid)
    if each:
        values.append(layout.examples)
        block = (fold.pack * each.width, 1, 1)
        shape = replace(shape, block=block, shared=fold.pack * each.dynamic_stride)
    parameters += tuple(struct.pack("<q", value) for value in (*values, 0))
    image = _image(launch, compiled, changes._replace(batch=batch))
    return Program(image, compiled.symbol, parameters, slots, shape, fold)


def with_scalars(launch: Launch) -> tuple[tuple[bytes, ...], tuple[Slot, ...]]:
    """The parameters and slots, followed by a pointer for each traced scalar."""
    binding = launch.binding
    pointers = enumerate(binding.scalars, start=len(binding.parameters))
    slots = tuple(Slot(scalar.buffer, parameter, 0) for parameter, scalar in pointers)
    return binding.parameters + (bytes(8),) * len(slots), binding.slots + slots


def _image(launch: Launch, compiled: Compiled, changes: _Changes) -> bytes:
    """A cubin where the kernel was compiled to one, and otherwise the interpreter's image."""
    is_changed = bool(any(changes) or launch.binding.scalars)
    releases = "launch_dependents" in (compiled.ptx or "")
    # A loaded binary keeps its machine code if it can: our ptxas may not even read its PTX.
    if compiled.cubin and not is_changed and not (releases and compiled.sources):
        return compiled.cubin
    assert compiled.ptx is not None
    module = _rewritten(launch, compiled, changes) if is_changed else parse(compiled.ptx)
    if releases:
        from jaxkern._ptx.passes.dependent import never_release

        module = never_release(module)
    if compiled.cubin:
        from jaxkern._ptx.printer import to_text
        from jaxkern._toolchain.ptxas import assemble

        return assemble(to_text(module), compiled.arch, compiled.ptxas_options)
    from jaxkern._ptx.decode import decode

    return decode(module, compiled.symbol, compiled.sources)


def _rewritten(launch: Launch, compiled: Compiled, changes: _Changes) -> Module:
    from jaxkern._ptx.passes import rewrite
    from jaxkern._ptx.passes.kernel import Unrewritable
    from jaxkern._ptx.passes.scalars import TracedScalar

    assert compiled.ptx is not None
    buffers = [launch.binding.buffers[scalar.buffer] for scalar in launch.binding.scalars]
    scalars = tuple(TracedScalar(*fields) for fields in launch.binding.scalar_loads)
    module, threads = parse(compiled.ptx), launch.geometry.threads
    most = threads if threads > ALWAYS_FITS else None
    constants, waits, batch = changes
    try:
        return rewrite(module, compiled.symbol, scalars, batch, most, constants, waits)
    except Unrewritable as reason:
        if batch is not None:
            raise
        names = ", ".join(f"`{buffer.name}`" for buffer in buffers)
        raise ArgumentError(
            f"{compiled!r}\n  cannot read {names} on the device: {reason}\n  Pass a Python number "
            "(under jit, list it in static_argnames), or make the parameter a pointer."
        ) from None
