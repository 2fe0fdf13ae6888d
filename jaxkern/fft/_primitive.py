"""The JAX primitive of a transform. `batch` means what it does for a launch."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.interpreters import ad, batching, mlir

from jaxkern._errors import Error
from jaxkern._launch import sharding
from jaxkern._launch.binding import Role
from jaxkern._launch.primitive import Primitive, batch_rule, run_jitted
from jaxkern.fft import _lowering
from jaxkern.fft._spec import Shape
from jaxkern.fft._transform import Transform

fft_p = Primitive("jaxkern_fft")
fft_p.multiple_results = True


def _abstract_eval(*operands: ShapedArray, transform: Transform, batch: Shape) -> list[ShapedArray]:
    binding = transform.store.binding
    buffers = (binding.buffers[i] for i in binding.results)
    return [sharding.result_aval(operands, batch, b.shape, b.dtype) for b in buffers]


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[Any], *, transform: Transform, batch: Shape
) -> tuple[Sequence[jax.Array], Sequence[Any]]:
    bind = functools.partial(fft_p.bind, transform=transform, batch=batch)
    if transform.is_plain:
        return bind(*primals), bind(ad.instantiate_zeros(tangents[0]))
    outputs = (buffer for buffer in transform.store.binding.buffers if buffer.role is Role.OUTPUT)
    if any(jnp.issubdtype(buffer.dtype, jnp.inexact) for buffer in outputs):
        raise _no_rule(transform, "differentiated", "defvjp or defjvp")
    results = bind(*primals)
    return results, [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]


def _transpose(
    cotangents: Sequence[Any], *operands: Any, transform: Transform, batch: Shape
) -> Sequence[jax.Array]:
    if not transform.is_plain:
        raise _no_rule(transform, "transposed", "deftranspose, or defvjp for reverse mode")
    transposed = jax.linear_transpose(transform.spec.apply_transposably, operands[0].aval)
    return transposed(ad.instantiate_zeros(cotangents[0]))


def _no_rule(transform: Transform, verb: str, rules: str) -> Error:
    advice = "Wrap the call in a function decorated with @jk.op, and give that"
    if transform.origin and transform.origin.rule:
        advice = f"It is called by {transform.origin}: make it an op of its own, with"
    elif transform.origin:
        advice = f"Give {transform.origin}"
    return Error(
        f"{transform} cannot be {verb}, since it has callbacks.\n"
        f"  {advice} a `reference` or a rule ({rules})."
    )


def _lower(
    platform: str | None, ctx: Any, *operands: Any, transform: Transform, batch: Shape
) -> Any:
    if any(sharding.batch_spec(ctx.avals_in, len(batch))):
        bind = functools.partial(fft_p.bind, transform=transform)
        each = sharding.per_shard(bind, ctx.avals_in, batch)
        return mlir.lower_fun(each, multiple_results=True)(ctx, *operands)
    return _lowering.lower(platform, ctx, operands, transform, batch)


run_jitted(fft_p, "transform", "batch")
fft_p.def_abstract_eval(_abstract_eval)
batching.primitive_batchers[fft_p] = functools.partial(batch_rule, fft_p)
ad.primitive_jvps[fft_p] = _jvp
ad.primitive_transposes[fft_p] = _transpose
mlir.register_lowering(fft_p, functools.partial(_lower, None))
mlir.register_lowering(fft_p, functools.partial(_lower, "cpu"), platform="cpu")
mlir.register_lowering(fft_p, functools.partial(_lower, "cuda"), platform="cuda")
