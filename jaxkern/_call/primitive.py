"""What the primitives of launches, FFTs and elementwise functions have in common.

Each has two parameters. One holds all that is static, with the `binding` of one example. `batch`
holds the sizes of the vmapped axes, outermost first. They lead every result, and every operand
too, which has size 1 along those that its examples share.
"""

from __future__ import annotations

import functools
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.core import ShapedArray
from jax.interpreters import batching, mlir

from jaxkern._arguments.binding import Binding, Role
from jaxkern._call import meshes
from jaxkern._call.layout import check_fits, result_axes, summed_axes
from jaxkern._types import Shape

if TYPE_CHECKING:
    from jax.extend.core import Primitive
else:  # The same class. Importing jax.extend brings Pallas, and delays a first result by 30 ms.
    Primitive = type(jax.lax.add_p)

Lowering = Callable[[str | None, Any, Sequence[Any], Any, Shape], Sequence[Any]]


def define(
    name: str,
    parameter: str,
    lower: Lowering,
    run: Callable[..., Sequence[jax.Array]] | None = None,
) -> Primitive:
    """A primitive with every rule but its derivatives, whose static part is called `parameter`.

    `lower(platform, ctx, operands, static, batch)` gets one device's part of a batch that is not
    empty. The platform is "cpu", "cuda", or None for any other. An eager call is `run` with the
    arguments of `bind`, which by default compiles the lowering.
    """
    primitive = Primitive(name)
    primitive.multiple_results = True
    primitive.def_impl(functools.partial(_eagerly, run or _jitted(primitive, parameter), parameter))
    primitive.def_effectful_abstract_eval(
        lambda *operands, batch, **params: _abstract_eval(params[parameter], operands, batch)
    )
    batching.primitive_batchers[primitive] = functools.partial(_add_batch_axis, primitive)
    for platform in (None, "cpu", "cuda"):
        rule = functools.partial(_lower, primitive, functools.partial(lower, platform))
        mlir.register_lowering(primitive, rule, platform=platform)
    return primitive


def apply(
    bind: Callable[..., Sequence[jax.Array]],
    title: str,
    binding: Binding,
    values: Sequence[jax.Array],
    is_empty: bool,
) -> Sequence[jax.Array]:
    """`bind(*operands, batch=())` for one example. An empty call gives its starting values."""
    buffers = binding.buffers
    meshes.check_whole(title, [buffers[i].name for i in binding.operands], values)
    pairs = zip(binding.operands, values, strict=True)
    operands = {i: jnp.broadcast_to(value, buffers[i].shape) for i, value in pairs}
    if not is_empty:
        return bind(*operands.values(), batch=())
    return [
        operands[i].astype(buffers[i].dtype)
        if i in operands
        else jnp.zeros(buffers[i].shape, buffers[i].dtype)
        for i in binding.results
    ]


def _jitted(primitive: Primitive, parameter: str) -> Callable[..., Sequence[jax.Array]]:
    def bind(*operands: jax.Array, **params: Any) -> Any:
        return primitive.bind(*operands, **params)

    return jax.jit(bind, static_argnames=(parameter, "batch"))


def _eagerly(
    run: Callable[..., Sequence[jax.Array]], parameter: str, *operands: jax.Array, **params: Any
) -> Sequence[jax.Array]:
    nans, infs = jax.debug_nans.value, jax.debug_infs.value
    # On finding one, JAX would run `bind` again without jit, and so come back here.
    with jax.disable_jit(False), jax.debug_nans(False), jax.debug_infs(False):
        results = run(*operands, **params)
    if nans or infs:
        _check_numbers(params[parameter], results, nans, infs)
    return results


def _check_numbers(static: Any, results: Sequence[jax.Array], nans: bool, infs: bool) -> None:
    """What `jax.debug_nans` and `jax.debug_infs` ask for. Scratch may hold anything."""
    buffers = [static.binding.buffers[i] for i in static.binding.results]
    tests: dict[str, tuple[bool, np.ufunc]] = {"nan": (nans, np.isnan), "inf": (infs, np.isinf)}
    for buffer, result in zip(buffers, results, strict=True):
        if buffer.role is Role.OUTPUT and jnp.issubdtype(result.dtype, jnp.inexact):
            parts = [np.asarray(shard.data) for shard in result.addressable_shards]
            for kind, (is_wanted, test) in tests.items():
                if is_wanted and any(test(part).any() for part in parts):
                    raise FloatingPointError(
                        f"invalid value ({kind}) encountered in {static}, in `{buffer.name}`"
                    )


def _abstract_eval(
    static: Any, operands: Sequence[ShapedArray], batch: Shape
) -> tuple[list[ShapedArray], Any]:
    binding = static.binding
    buffers = [binding.buffers[i] for i in binding.results]
    results = []
    for buffer in buffers:
        if axes := batch and result_axes(buffer, batch):
            check_fits(static, buffer, axes, buffer.nbytes)
        summed = summed_axes(buffer)
        results.append(meshes.result_aval(operands, axes, buffer.shape, buffer.dtype, summed))
    # An effect slows dispatch tenfold, so only a call that would otherwise be dropped has one.
    return results, _side_effects() if binding.returns_nothing else frozenset()


@functools.cache
def _side_effects() -> Any:
    """The effects that keep one of JAX's own FFI calls alive."""
    call = jax.ffi.ffi_call("jaxkern_effect", (), has_side_effect=True)
    return jax.make_jaxpr(lambda: call())().effects


def _add_batch_axis(
    primitive: Primitive,
    operands: Sequence[jax.Array],
    axes: Sequence[int | None],
    *,
    batch: Shape,
    **params: Any,
) -> tuple[Sequence[jax.Array], list[int]]:
    """Adds an outermost axis to `batch`, without copying what the examples share."""
    pairs = list(zip(operands, axes, strict=True))
    size = next(x.shape[axis] for x, axis in pairs if axis is not None)
    moved = [x[None] if axis is None else jnp.moveaxis(x, axis, 0) for x, axis in pairs]
    results = primitive.bind(*moved, batch=(size, *batch), **params)
    return results, [0] * len(results)


def _lower(
    primitive: Primitive,
    lower: Callable[..., Sequence[Any]],
    ctx: Any,
    *operands: Any,
    batch: Shape,
    **params: Any,
) -> Sequence[Any]:
    def traced(function: Callable[..., Sequence[jax.Array]]) -> Sequence[Any]:
        return mlir.lower_fun(function, multiple_results=True)(ctx, *operands)

    (static,) = params.values()
    bind = functools.partial(primitive.bind, **params)
    if any(meshes.batch_spec(ctx.avals_in, len(batch))):
        summed = [summed_axes(static.binding.buffers[i]) for i in static.binding.results]
        return traced(functools.partial(meshes.per_shard, bind, batch=batch, summed=summed))
    if 0 in batch:
        return traced(lambda *_: [jnp.zeros(aval.shape, aval.dtype) for aval in ctx.avals_out])
    devices = getattr(ctx.module_context.axis_context, "num_devices", 1)
    if static.binding.returns_nothing and devices > 1:  # XLA will not place an effect itself.
        once = functools.partial(bind, batch=batch)
        return traced(meshes.on_first_device(once, ctx.avals_in, ctx.avals_out, devices))
    return lower(ctx, operands, static, batch)
