"""The JAX primitive of a launch, and its derivatives."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax.interpreters import ad

from jaxkern._arguments.binding import Role
from jaxkern._call.primitive import define
from jaxkern._launch.launch import Launch
from jaxkern._launch.origins import no_transpose


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[Any], *, launch: Launch, batch: tuple[int, ...]
) -> tuple[Sequence[jax.Array], list[ad.Zero]]:
    outputs = (buffer for buffer in launch.binding.buffers if buffer.role is Role.OUTPUT)
    if any(jnp.issubdtype(buffer.dtype, jnp.inexact) and buffer.nbytes for buffer in outputs):
        from jaxkern._launch import derivatives  # A first result need not pay for it.

        return derivatives.of_launch(primals, tangents, launch, batch)
    results = launch_p.bind(*primals, launch=launch, batch=batch)
    return results, [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]


def _transpose(*_: Any, launch: Launch, batch: tuple[int, ...]) -> NoReturn:
    raise no_transpose(launch.compiled.name, launch.origin)


def _lower(
    platform: str | None, ctx: Any, operands: Sequence[Any], launch: Launch, batch: tuple[int, ...]
) -> Sequence[Any]:
    # These bring the PTX rewrites, which importing need not pay for.
    if launch.checked and (platform == "cuda" or (platform == "cpu" and launch.rehearsed)):
        from jaxkern._launch import checked

        return checked.lower(platform, ctx, operands, launch, batch)
    from jaxkern._launch import lowering, repeats

    return repeats.lower(lowering.lower, platform, ctx, operands, launch, batch)


launch_p = define("jaxkern_launch", "launch", _lower)
ad.primitive_jvps[launch_p] = _jvp
ad.primitive_transposes[launch_p] = _transpose
