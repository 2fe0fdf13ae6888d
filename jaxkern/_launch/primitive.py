"""The JAX primitive of a launch.

`batch` holds the sizes of the vmapped axes, outermost first. They lead every result, and every
operand too, which has size 1 along those that its examples share.
"""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.interpreters import ad, batching, mlir

from jaxkern._errors import Error
from jaxkern._launch import arrays, sharding
from jaxkern._launch.binding import Role
from jaxkern._launch.launch import Launch
from jaxkern._launch.origins import no_derivative, no_transpose

if TYPE_CHECKING:
    from jax.extend.core import Primitive
else:  # The same class. Importing jax.extend brings Pallas, and delays a first result by 30 ms.
    Primitive = type(jax.lax.add_p)

launch_p = Primitive("jaxkern_launch")
launch_p.multiple_results = True


def run_jitted(primitive: Primitive, *parameters: str) -> None:
    """Makes an eager `bind` of a primitive with those parameters run its lowering."""

    def bind(*operands: jax.Array, **params: Any) -> Any:
        return primitive.bind(*operands, **params)

    jitted = jax.jit(bind, static_argnames=parameters)

    def impl(*operands: jax.Array, **params: Any) -> Sequence[jax.Array]:
        with jax.disable_jit(False):
            return jitted(*operands, **params)

    primitive.def_impl(impl)


@functools.cache
def _side_effects() -> Any:
    """The effects that keep one of JAX's own FFI calls alive."""
    call = jax.ffi.ffi_call("jaxkern_effect", (), has_side_effect=True)
    return jax.make_jaxpr(lambda: call())().effects


def _abstract_eval(
    *operands: ShapedArray, launch: Launch, batch: tuple[int, ...]
) -> tuple[list[ShapedArray], Any]:
    buffers = (launch.binding.buffers[i] for i in launch.binding.results)
    results = [sharding.result_aval(operands, batch, b.shape, b.dtype) for b in buffers]
    return results, _side_effects() if launch.binding.returns_nothing else frozenset()


def batch_rule(
    primitive: Primitive,
    operands: Sequence[jax.Array],
    axes: Sequence[int | None],
    *,
    batch: tuple[int, ...],
    **params: Any,
) -> tuple[Sequence[jax.Array], list[int]]:
    """Adds an outermost axis to `batch`, without copying what the examples share."""
    pairs = list(zip(operands, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    moved = [x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]
    results = primitive.bind(*moved, batch=arrays.static_shape((size, *batch)), **params)
    return results, [0] * len(results)


def _jvp(
    primals: Sequence[jax.Array], tangents: Sequence[Any], *, launch: Launch, batch: tuple[int, ...]
) -> tuple[Sequence[jax.Array], list[ad.Zero]]:
    outputs = (buffer for buffer in launch.binding.buffers if buffer.role is Role.OUTPUT)
    if any(jnp.issubdtype(buffer.dtype, jnp.inexact) for buffer in outputs):
        raise no_derivative(launch.compiled.name, launch.origin)
    results = launch_p.bind(*primals, launch=launch, batch=batch)
    return results, [ad.Zero(jax.typeof(result).to_tangent_aval()) for result in results]


def _transpose(*_: Any, launch: Launch, batch: tuple[int, ...]) -> NoReturn:
    raise no_transpose(launch.compiled.name, launch.origin)


def _lower(
    platform: str | None, ctx: Any, *operands: Any, launch: Launch, batch: tuple[int, ...]
) -> Any:
    # It brings the PTX rewrites, which importing need not pay for.
    from jaxkern._launch import lowering

    if platform is None:
        raise Error(
            f"{launch.compiled.name} runs on CUDA GPUs and on the CPU only.\n"
            "  For other platforms, wrap the launch in @jk.op(reference=...)."
        )
    if any(sharding.batch_spec(ctx.avals_in, len(batch))):
        each = sharding.per_shard(
            functools.partial(launch_p.bind, launch=launch), ctx.avals_in, batch
        )
        return mlir.lower_fun(each, multiple_results=True)(ctx, *operands)
    devices = getattr(ctx.module_context.axis_context, "num_devices", 1)
    if launch.binding.returns_nothing and devices > 1:  # XLA will not place an effect itself.
        bind = functools.partial(launch_p.bind, launch=launch, batch=batch)
        once = sharding.on_first_device(bind, ctx.avals_in, ctx.avals_out, devices)
        return mlir.lower_fun(once, multiple_results=True)(ctx, *operands)
    return lowering.lower(platform, ctx, operands, launch, batch)


run_jitted(launch_p, "launch", "batch")
launch_p.def_effectful_abstract_eval(_abstract_eval)
batching.primitive_batchers[launch_p] = functools.partial(batch_rule, launch_p)
ad.primitive_jvps[launch_p] = _jvp
ad.primitive_transposes[launch_p] = _transpose
mlir.register_lowering(launch_p, functools.partial(_lower, None))
mlir.register_lowering(launch_p, functools.partial(_lower, "cpu"), platform="cpu")
mlir.register_lowering(launch_p, functools.partial(_lower, "cuda"), platform="cuda")
