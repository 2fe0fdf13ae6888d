"""Writes the plan that csrc/plan.cc reads.

Exports store it, so a change to it needs a new version, and the old ones must stay readable.
"""

from __future__ import annotations

from jaxkern._arguments.binding import Binding, Role
from jaxkern._call import partition
from jaxkern._call.layout import Layout
from jaxkern._launch.launch import Launch
from jaxkern._launch.program import Program
from jaxkern._record import record

VERSION = 2
_LOOP = -1
_INPUT, _UNINITIALISED, _INITIALISED = range(3)


def encode(
    launch: Launch, program: Program, layout: Layout, image_key: str, peers: tuple[int, bool]
) -> bytes:
    shape, fold, binding = program.geometry, program.fold, launch.binding
    return record(
        VERSION,
        launch.compiled.name,
        program.symbol,
        image_key,
        shape.grid,
        shape.block,
        shape.cluster or (0, 0, 0),
        shape.shared,
        shape.cooperative,
        bool(program.written),
        list(launch.settings),
        list(program.parameters),
        list(layout.batch),
        fold.dimension if fold else _LOOP,
        buffers(binding, layout),
        list(program.slots),
        list(binding.symbols),
        [(d.slot, d.data_type, d.swizzle, list(d.dims), list(d.box)) for d in binding.descriptors],
        (fold.examples_per_launch, fold.pack) if fold else (1, 1),
        list(program.written),
        program.stack,
        launch.rehearsed,
        partition.describe(binding, layout),
        peers,
    )


def buffers(binding: Binding, layout: Layout) -> list[tuple[object, ...]]:
    operands = {buffer: index for index, buffer in enumerate(binding.operands)}
    results = {buffer: index for index, buffer in enumerate(binding.results)}
    fields: list[tuple[object, ...]] = []
    for i, (buffer, strides) in enumerate(zip(binding.buffers, layout.strides, strict=True)):
        if buffer.role is Role.INPUT:
            place = (_INPUT, operands[i])
        else:
            place = (_INITIALISED if buffer.initialised else _UNINITIALISED, results[i])
        dtype = buffer.dtype
        fields.append(
            (buffer.name, dtype.name, dtype.itemsize, place, buffer.nbytes, list(strides))
        )
    return fields
