"""Lowers a transform to the custom call of csrc/cuda/fft.cc.

Exports store its attributes, so a change to them needs a new version.
"""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Sequence
from typing import Any

import jax
import numpy as np
from jax.core import ShapedArray
from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from jaxkern._arguments.binding import Binding, Buffer, Role
from jaxkern._call import partition, registry
from jaxkern._call.custom_call import custom_call
from jaxkern._call.layout import layout
from jaxkern._launch import program
from jaxkern._record import record
from jaxkern._target.device import Device
from jaxkern._types import Shape
from jaxkern.fft import _entries, _library, _unfused
from jaxkern.fft._entries import ArgumentBlock, End, load_entry, store_entry
from jaxkern.fft._library import Needs
from jaxkern.fft._spec import Spec
from jaxkern.fft._transform import Transform

TARGET = "jaxkern_fft_v1"
# Version 2 is for an open batch. Its sizes are those of one example, and its plan has more fields.
VERSION, OPEN_VERSION = 1, 2

_ALIGNMENT = 256
_LEAST_SCRATCH = 3 * _ALIGNMENT
# cuFFT transforms a row of up to this many bytes in one kernel, as a rule.
_SINGLE_PASS_BYTES = 32 << 10


class FusedCall:
    """The custom call of a transform whose operands have `shapes`. Raises `Unfusable`."""

    def __init__(
        self,
        transform: Transform,
        shapes: Sequence[Shape],
        batch: Shape,
        target: Device,
        is_portable: bool,
        devices: int = 1,
    ) -> None:
        """A portable call assumes nothing that depends on this machine's cuFFT."""
        self.transform, self.spec, self.target = transform, transform.spec, target
        self.binding = _with_scalars_converted(transform)
        self.places = layout(self.binding, shapes, batch, self._alignments, devices)
        spec, load, store = self.spec, transform.load, transform.store
        is_as_given = (spec.shape, spec.dtype) == (spec.input.shape, spec.input.dtype)
        is_direct = is_as_given and self.places.leading[:1] == (batch,) and not spec.to_real
        # cuFFT may transform two real rows as one, so a load must put zeros for any padding.
        has_load = load.function is not None or not is_direct or partition.is_uneven(self.places)
        has_store = store.function is not None or spec.scale != 1
        cufft = None if is_portable else _library.version()
        _library.check_lengths(spec, has_load, has_store, cufft)

        # cuFFT may keep intermediate values in its output, and in the input of a transform to
        # reals. Its own pointers carry an array only where that can do no harm.
        first = len(load.binding.buffers)
        self.input = None if spec.to_real else _largest(load.binding)
        self.output = None if store.function else first
        self.block = ArgumentBlock()
        shared = (spec, self.places, self.block)
        images = _entries.images(
            load_entry(End(load, 0, self.input), *shared) if has_load else None,
            store_entry(End(store, first, self.output), *shared) if has_store else None,
            arch=f"sm_{target.capability}",
        )

        def recipe(version: int, examples: int) -> bytes:
            rows = examples * math.prod(spec.shape[: -len(spec.lengths)])
            sizes = (list(spec.lengths), rows, len(self.block.data))
            return record(version, _cufft_type(spec), spec.inverse, sizes, *images)

        whole = recipe(VERSION, self.places.examples)
        self.recipe = recipe(OPEN_VERSION, 1) if self.places.open else whole
        self.needs = self._estimate() if is_portable else _library.try_plan(whole)

    def _alignments(self) -> list[int]:
        """What the callbacks need of each example of each buffer."""
        needs = []
        for end in (self.transform.load, self.transform.store):
            count = len(end.binding.buffers)
            if end.function:
                launch = _unfused.launch(self.transform, end, self.target)
                needs += program.alignments(launch, launch.compiled)[:count]
            else:
                needs += [1] * count
        return needs

    def _bytes(self, side: jax.ShapeDtypeStruct) -> int:
        return self.places.examples * side.size * side.dtype.itemsize

    def _estimate(self) -> Needs:
        """What cuFFT usually needs. Where that falls short, the handler allocates its own."""
        spec = self.spec
        row = spec.lengths[-1] * 2 * spec.real_dtype.itemsize
        if len(spec.lengths) == 1 and row <= _SINGLE_PASS_BYTES:
            return Needs(0, single_pass=True)
        return Needs(max(map(self._bytes, (spec.input, spec.output))), single_pass=False)

    def _scratch_bytes(self) -> int:
        """As `FftSite::Arrange` lays out cuFFT's input, its output and its work area."""
        spills = not self.needs.single_pass
        parts = (
            self._bytes(self.spec.input) * (spills and self.spec.to_real),
            self._bytes(self.spec.output) * (spills and self.output is None),
            self.needs.work_bytes,
        )
        return sum((size // _ALIGNMENT + 1) * _ALIGNMENT for size in parts)

    def _array(self, buffer: int) -> tuple[bool, int, int]:
        """Whether a buffer is a result, its place among those or the operands, and its bytes."""
        is_result = buffer in self.binding.results
        place = (self.binding.results if is_result else self.binding.operands).index(buffer)
        examples = 1 if self.places.open else math.prod(self.places.leading[buffer])
        return is_result, place, examples * self.places.pitches[buffer]

    def _open_fields(self) -> tuple[Any, ...]:
        if not self.places.open:
            return ()
        strides = [(at, self._array(buffer), level) for at, buffer, level in self.block.strides]
        return partition.describe(self.binding, self.places), self.block.sizes, strides

    def lower(self, ctx: Any, operands: Sequence[Any]) -> Sequence[Any]:
        size, binding = self._scratch_bytes(), self.binding
        axes: Shape = ()
        if self.places.open and size > _LEAST_SCRATCH:  # It grows with the batch.
            size, axes = size // self.places.examples + _LEAST_SCRATCH, self.places.open
        key, image = registry.publish(ctx, self.recipe)
        plan = record(
            key,
            self.block.data,
            (True, len(binding.results), size),
            [(offset, self._array(buffer)) for offset, buffer in self.block.slots],
            *(False if i is None else (True, self._array(i)) for i in (self.input, self.output)),
            *self._open_fields(),
        )
        scratch = Buffer("scratch", Role.SCRATCH, (size,), np.dtype(np.uint8), initialised=False)
        dtypes = [binding.buffers[i].dtype for i in binding.operands]
        ctx = ctx.replace(
            avals_in=[a.update(dtype=d) for a, d in zip(ctx.avals_in, dtypes, strict=True)],
            avals_out=[*ctx.avals_out, ShapedArray((*axes, size), scratch.dtype)],
        )
        leading, pitches = (*self.places.leading, axes), (*self.places.pitches, size)
        return custom_call(
            ctx,
            list(map(_converted, operands, dtypes)),
            TARGET,
            {"kernel": repr(self.transform), "plan": plan, "image": image},
            dataclasses.replace(binding, buffers=(*binding.buffers, scratch)),
            dataclasses.replace(self.places, leading=leading, pitches=pitches),
        )[:-1]


def _with_scalars_converted(transform: Transform) -> Binding:
    """The buffers of the call, in which each traced scalar has the type of its parameter."""
    buffers = list(transform.binding.buffers)
    for end, first in ((transform.load, 0), (transform.store, len(transform.load.binding.buffers))):
        for scalar in end.binding.scalars:
            i = first + scalar.buffer
            buffers[i] = dataclasses.replace(buffers[i], dtype=jax.numpy.dtype(scalar.dtype))
    return dataclasses.replace(transform.binding, buffers=tuple(buffers))


def _converted(operand: Any, dtype: np.dtype) -> Any:
    """Unlike `astype`, this reaches 64 bits while x64 is off."""
    wanted = ir.RankedTensorType.get(operand.type.shape, mlir.dtype_to_ir_type(dtype))
    return operand if operand.type == wanted else stablehlo.convert(wanted, operand)


def _largest(binding: Binding) -> int | None:
    sizes = [buffer.nbytes for buffer in binding.buffers]
    return sizes.index(max(sizes)) if any(sizes) else None


def _cufft_type(spec: Spec) -> int:
    single = 0x2A if spec.from_real else 0x2C if spec.to_real else 0x29
    return single + 0x40 * (spec.real_dtype.itemsize == 8)
