"""Lowers a launch to one custom call."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import mlir

from jaxkern._errors import Error
from jaxkern._launch import plan, program, registry
from jaxkern._launch.binding import Binding, Buffer
from jaxkern._launch.launch import Launch
from jaxkern._launch.layout import layout, leading_shapes

Shape = tuple[int, ...]


def lower(
    platform: str,
    ctx: Any,
    operands: Sequence[Any],
    launch: Launch,
    batch: Shape,
) -> Any:
    binding = launch.binding
    if 0 in batch:
        empty = mlir.lower_fun(lambda: [jnp.zeros(a.shape, a.dtype) for a in ctx.avals_out], True)
        return empty(ctx.replace(avals_in=()))
    compiled = program.compiled_for(platform, launch)
    if compiled.pointer and ctx.module_context.lowering_parameters.for_export:
        raise Error(
            f"{compiled.name} is a function pointer of this process, so it cannot be exported.\n"
            "  Load its cubin or PTX with jk.load, or its source with jk.Module."
        )
    if compiled.pointer:  # An executable may outlive the kernel, which holds the function's owner.
        ctx.module_context.add_keepalive(launch.function)
    leading = leading_shapes(binding, [aval.shape for aval in ctx.avals_in], batch)
    pitches = [buffer.nbytes for buffer in binding.buffers]
    if platform == "cuda" and math.prod(batch) > 1:
        needs = zip(pitches, program.alignments(launch, compiled), leading, strict=True)
        pitches = [n + -n % need if math.prod(axes) > 1 else n for n, need, axes in needs]
    places = layout(batch, leading, pitches)
    if platform == "cpu":
        code = program.for_cpu(launch, compiled)
    else:
        code = program.for_gpu(launch, compiled, places)
    key, image = registry.publish(ctx, code.image, by_key=bool(compiled.pointer))
    attributes = {
        "kernel": compiled.name,
        "plan": plan.encode(launch, code, places, key),
        "image": image,
    }
    return custom_call(ctx, operands, registry.LAUNCH, attributes, binding, leading, pitches)


def custom_call(
    ctx: Any,
    operands: Sequence[Any],
    target: str,
    attributes: dict[str, Any],
    binding: Binding,
    leading: Sequence[Shape],
    pitches: Sequence[int],
) -> Any:
    """Calls `target` with buffers of those batch axes, whose examples are `pitches` bytes apart."""
    buffers, results = binding.buffers, binding.results
    aliases = {n: results.index(i) for n, i in enumerate(binding.operands) if i in results}
    stored = [
        jax.ShapeDtypeStruct((*axes, *_stored_shape(buffer, pitch)), buffer.dtype)
        for buffer, axes, pitch in zip(buffers, leading, pitches, strict=True)
    ]
    shapes = [aval.shape for aval in (*ctx.avals_in, *ctx.avals_out)]
    effectful = binding.returns_nothing
    if shapes == [stored[i].shape for i in (*binding.operands, *results)]:
        rule = jax.ffi.ffi_lowering(
            target, operand_output_aliases=aliases, has_side_effect=effectful
        )
        return rule(ctx, *operands, **attributes)

    def padded_call(*values: jax.Array) -> list[jax.Array]:
        call = jax.ffi.ffi_call(
            target,
            [stored[i] for i in results],
            input_output_aliases=aliases,
            has_side_effect=effectful,
        )
        pairs = zip(values, binding.operands, strict=True)
        written = call(*(_store(x, buffers[i], stored[i].shape) for x, i in pairs), **attributes)
        return [_restore(x, buffers[i], leading[i]) for x, i in zip(written, results, strict=True)]

    return mlir.lower_fun(padded_call, multiple_results=True)(ctx, *operands)


def _stored_shape(buffer: Buffer, pitch: int) -> Shape:
    return buffer.shape if pitch == buffer.nbytes else (pitch // buffer.dtype.itemsize,)


def _store(x: jax.Array, buffer: Buffer, shape: Shape) -> jax.Array:
    axes = x.shape[: x.ndim - len(buffer.shape)]
    if shape[len(axes) :] != buffer.shape:
        size = math.prod(buffer.shape)
        x = jnp.pad(x.reshape(*axes, size), [(0, 0)] * len(axes) + [(0, shape[-1] - size)])
    return jnp.broadcast_to(x, shape)


def _restore(x: jax.Array, buffer: Buffer, axes: Shape) -> jax.Array:
    if x.shape == (*axes, *buffer.shape):
        return x
    return x[..., : math.prod(buffer.shape)].reshape(*axes, *buffer.shape)
