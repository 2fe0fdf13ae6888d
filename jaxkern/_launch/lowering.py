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


def lower(platform: str, ctx: Any, operands: Sequence[Any], launch: Launch, batch: Shape) -> Any:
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
        (*axes, *_stored_shape(buffer, pitch))
        for buffer, axes, pitch in zip(buffers, leading, pitches, strict=True)
    ]
    stored_in = [
        _with_shape(a, stored[i]) for a, i in zip(ctx.avals_in, binding.operands, strict=True)
    ]
    stored_out = [_with_shape(a, stored[i]) for a, i in zip(ctx.avals_out, results, strict=True)]

    def store(*values: jax.Array) -> list[jax.Array]:
        return [
            _store(x, buffers[i], stored[i]) for x, i in zip(values, binding.operands, strict=True)
        ]

    def restore(*values: jax.Array) -> list[jax.Array]:
        return [_restore(x, buffers[i], leading[i]) for x, i in zip(values, results, strict=True)]

    call = jax.ffi.ffi_lowering(
        target, operand_output_aliases=aliases, has_side_effect=binding.returns_nothing
    )
    operands = _convert(ctx, store, operands, ctx.avals_in, stored_in)
    written = call(ctx.replace(avals_in=stored_in, avals_out=stored_out), *operands, **attributes)
    return _convert(ctx, restore, written, stored_out, ctx.avals_out)


def _with_shape(aval: Any, shape: Shape) -> Any:
    if aval.shape == shape:
        return aval
    return aval.update(shape=shape, sharding=aval.sharding.update(spec=jax.P()))


def _convert(
    ctx: Any, function: Any, values: Any, before: Sequence[Any], after: Sequence[Any]
) -> Any:
    if list(before) == list(after):
        return values
    rule = mlir.lower_fun(function, multiple_results=True)
    return rule(ctx.replace(avals_in=before, avals_out=after), *values)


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
