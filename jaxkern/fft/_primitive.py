"""The JAX primitive of a transform, and its derivatives."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jaxkern._arguments.binding import Role
from jaxkern._call.primitive import define
from jaxkern._errors import Error
from jaxkern._types import Shape
from jaxkern.fft import _lowering
from jaxkern.fft._transform import Transform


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


fft_p = define("jaxkern_fft", "transform", _lowering.lower)
ad.primitive_jvps[fft_p] = _jvp
ad.primitive_transposes[fft_p] = _transpose
