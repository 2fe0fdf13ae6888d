"""Emits the custom call: its buffers as the layout stores them, their aliases and barriers."""

from __future__ import annotations

import functools
import math
import re
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.interpreters import mlir
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import stablehlo

from jaxkern._arguments.binding import Binding, Buffer, Role
from jaxkern._call import meshes, partition, recording
from jaxkern._call.layout import Layout, check_fits
from jaxkern._types import Shape


def custom_call(
    ctx: Any,
    operands: Sequence[Any],
    target: str,
    attributes: dict[str, Any],
    binding: Binding,
    layout: Layout,
    fillers: int = 0,
) -> Sequence[Any]:
    """Calls `target`. A buffer that is written and has a starting value is an aliased operand."""
    buffers, given, results = binding.buffers, binding.operands, binding.results
    stored = []
    for buffer, axes, pitch in zip(buffers, layout.leading, layout.pitches, strict=True):
        check_fits(attributes["kernel"], buffer, axes, pitch)  # now with its padding
        example = _stored_example(buffer, pitch)
        is_open = bool(layout.open)
        stored.append(
            partition.stored_shape(layout, buffer, axes, example) if is_open else (*axes, *example)
        )
    stored_in = [_with_shape(a, stored[i]) for a, i in zip(ctx.avals_in, given, strict=True)]
    stored_out = [_with_shape(a, stored[i]) for a, i in zip(ctx.avals_out, results, strict=True)]

    def store(*values: jax.Array) -> list[jax.Array]:
        pairs = zip(values, given, strict=True)
        return [_store(x, buffers[i], layout, i, stored[i]) for x, i in pairs]

    def restore(*values: jax.Array) -> list[jax.Array]:
        return [_restore(x, buffers[i], layout, i) for x, i in zip(values, results, strict=True)]

    operands = list(_convert(ctx, store, operands, ctx.avals_in, stored_in))
    if partition.is_uneven(layout):
        stored_in.append(ShapedArray(partition.marks_shape(layout), jnp.int32))
        marks = functools.partial(partition.marks, stored_in[-1].shape)
        operands += _convert(ctx, marks, [], [], stored_in[-1:])
    operands = fenced(operands)
    if meshes.may_be_partitioned(ctx):
        # XLA gathers an operand after its barrier, and then slices off the padding of uneven
        # shards. So we gather it, between two barriers: the first keeps its producer sharded.
        levels = len(layout.batch) if layout.devices > 1 else 0
        operands = fenced([meshes.replicated(x, levels) for x in operands])
    call = jax.ffi.ffi_lowering(
        partition.target(target, layout),
        operand_output_aliases=partition.aliases(binding),
        has_side_effect=binding.returns_nothing,
        extra_attributes=partition.attributes(
            layout, [a.shape for a in stored_in], [a.shape for a in stored_out]
        ),
    )
    stored_ctx = ctx.replace(avals_in=stored_in, avals_out=stored_out)
    with _named(ctx, attributes["kernel"]):
        written = list(call(stored_ctx, *operands, **attributes))
    outputs = [place for place, i in enumerate(results) if buffers[i].role is Role.OUTPUT]
    for place in outputs[:1] * fillers:  # In place, and inside the barriers.
        filler = jax.ffi.ffi_lowering(recording.FILLER, operand_output_aliases={0: 0})
        avals = [stored_out[place]]
        (written[place],) = filler(ctx.replace(avals_in=avals, avals_out=avals), written[place])
    return _convert(ctx, restore, fenced(written), stored_out, ctx.avals_out)


def _named(ctx: Any, kernel: str) -> ir.Location:
    """XLA names an instruction after the end of its location, and a profile's events after that."""
    name = "/".join(filter(None, [str(ctx.name_stack), re.sub(r"\W+", "_", kernel).strip("_")]))
    return ir.Location.name(name)  # JAX adds the caller's line when it inlines the rule.


def fenced(values: Sequence[Any]) -> list[Any]:
    """Puts each value behind a barrier, so that the handler gets whole arrays.

    On a GPU, XLA fuses a neighbouring slice or update into a custom call, and passes a pointer
    into the larger array. It checks the slice's size but not its offset, lets a result overlap an
    operand, and forgets every alias of the call. No buffer can be spared, not even a plain input
    or output: its offset is not known until XLA has inlined and simplified the whole program.

    A barrier copies nothing itself. Each value has its own, since one over several makes a tuple,
    which that fusion has a mode to see through, and keeps the results that nobody reads alive.
    """
    return [stablehlo.OptimizationBarrierOp([value]).results[0] for value in values]


def _with_shape(aval: Any, shape: Shape) -> Any:
    if aval.shape == shape:
        return aval
    return aval.update(shape=shape, sharding=aval.sharding.update(spec=jax.P()))


def _convert(
    ctx: Any, function: Callable[..., Any], values: Any, before: Sequence[Any], after: Sequence[Any]
) -> Any:
    if list(before) == list(after):
        return values
    rule = mlir.lower_fun(function, multiple_results=True)
    return rule(ctx.replace(avals_in=before, avals_out=after), *values)


def _stored_example(buffer: Buffer, pitch: int) -> Shape:
    return buffer.shape if pitch == buffer.nbytes else (pitch // buffer.dtype.itemsize,)


def _store(x: jax.Array, buffer: Buffer, layout: Layout, index: int, shape: Shape) -> jax.Array:
    axes = x.shape[: x.ndim - len(buffer.shape)]
    if layout.pitches[index] != buffer.nbytes:
        size = math.prod(buffer.shape)
        x = jnp.pad(x.reshape(*axes, size), [(0, 0)] * len(axes) + [(0, shape[-1] - size)])
    return partition.store(x, layout, shape) if layout.open else jnp.broadcast_to(x, shape)


def _restore(x: jax.Array, buffer: Buffer, layout: Layout, index: int) -> jax.Array:
    axes, pitch = layout.leading[index], layout.pitches[index]
    if layout.open:
        x = partition.restore(x, layout, axes, _stored_example(buffer, pitch))
    if pitch == buffer.nbytes:
        return x
    return x[..., : math.prod(buffer.shape)].reshape(*axes, *buffer.shape)
