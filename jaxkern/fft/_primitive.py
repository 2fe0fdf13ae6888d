"""The JAX primitive of a transform: fused into cuFFT where it can be, and otherwise unfused."""

from __future__ import annotations

import dataclasses
import functools
import threading
import warnings
import weakref
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad, mlir

from jaxkern._arch import INTERPRETER_ARCH
from jaxkern._arguments.binding import Role
from jaxkern._call import meshes
from jaxkern._call.layout import is_symbolic
from jaxkern._call.primitive import define
from jaxkern._errors import CompileError, Error, ToolchainError
from jaxkern._launch import program
from jaxkern._target.device import Device
from jaxkern._types import Shape
from jaxkern.fft import _fused, _splitting, _unfused
from jaxkern.fft._callback import plain, signature
from jaxkern.fft._library import Unfusable
from jaxkern.fft._spec import Spec
from jaxkern.fft._transform import Transform

_lock = threading.Lock()
_warned: weakref.WeakKeyDictionary[object, set[str]] = weakref.WeakKeyDictionary()


def _lower(
    platform: str | None, ctx: Any, operands: Sequence[Any], transform: Transform, batch: Shape
) -> Sequence[Any]:
    devices = 1 if transform.binding.returns_nothing else meshes.automatic_devices(ctx)
    avoids_xla = _splitting.XLA_GATHERS and devices > 1 and any(size != 1 for size in batch)

    def unfused(target: Device) -> Sequence[Any]:
        run = functools.partial(_unfused.run, transform, target, batch, avoids_xla)
        return mlir.lower_fun(run, multiple_results=True)(ctx, *operands)

    def fused(target: Device) -> Sequence[Any]:
        shapes = [aval.shape for aval in ctx.avals_in]
        is_portable = _is_export(ctx) or not target.is_local
        call = _fused.FusedCall(transform, shapes, batch, target, is_portable, devices)
        return call.lower(ctx, operands)

    if transform.is_plain:
        try:
            can_plan = platform == "cuda" and transform.target.is_local and not _is_export(ctx)
            if (
                can_plan
                and len(transform.spec.lengths) <= 3
                and (avoids_xla or _gains(ctx, transform))
            ):
                return fused(transform.target)
        except (Unfusable, ToolchainError):
            pass  # There are no callbacks, so XLA's transform is all that was promised.
        return unfused(transform.target)
    target = _target(platform, transform)
    if platform == "cpu":
        return unfused(target)
    try:
        results = fused(target)
        if transform.modes[1]:
            from jaxkern._launch.checked import warn_unchecked  # Few need what it imports.

            function = transform.load.function or transform.store.function
            warn_unchecked(function, repr(transform), "cuFFT runs its callbacks")
        return results
    except Unfusable as error:
        reason = str(error)
    except CompileError:  # If the fault is the user's, the unfused kernels report it.
        reason = (
            f"they do not compile for sm_{target.capability} without its suffix, or the store's "
            "source does not compile in a namespace, which keeps it apart from the load's"
        )
    results = unfused(target)
    _warn_once(transform, reason)
    return results


def _is_export(ctx: Any) -> bool:
    return ctx.module_context.lowering_parameters.for_export


def _gains(ctx: Any, transform: Transform) -> bool:
    """Whether generated callbacks save a plain transform a pass, and cost it no partitioning."""
    spec = transform.spec
    is_bare = not spec.inverse and spec.scale == 1 and spec.dtype == spec.input.dtype
    has_pass = not is_bare or spec.shape != spec.input.shape
    return has_pass and not meshes.may_be_partitioned(ctx)


def _target(platform: str | None, transform: Transform) -> Device:
    """What to compile the callbacks for. Raises if their types differ from those traced."""
    if platform is None:
        raise Error(
            f"{transform} runs on CUDA GPUs and on the CPU only.\n"
            "  For other platforms, wrap the call in @jk.op(reference=...)."
        )
    if platform == "cpu":
        target = Device(INTERPRETER_ARCH, is_interpreter=True)
    else:
        target = program.gpu_target(repr(transform), transform.target)
    for end in (transform.load, transform.store):
        if end.function and end.signature:
            found = signature(end.function, target.arch, end.signature.is_store)
            if found != end.signature:
                raise CompileError(
                    "The callback's types depend on the architecture.\n"
                    f"  Traced for {transform.target.arch}: {end.signature}\n"
                    f"  Lowered for {target.arch}: {found}\n  Keep __CUDA_ARCH__ out of its types."
                )
    return target


def _warn_once(transform: Transform, reason: str) -> None:
    text = (
        f"{transform} of lengths {transform.spec.lengths} runs its callbacks unfused, with the "
        f"same values but more passes over memory: {reason}."
    )
    with _lock:
        said = _warned.setdefault(transform.load.function or transform.store.function, set())
        is_new = text not in said
        said.add(text)
    if is_new:
        warnings.warn(text, stacklevel=1)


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
    spec, cotangent = transform.spec, ad.instantiate_zeros(cotangents[0])
    function: Any = spec.apply_transposably
    if would_be_gathered(spec, operands[0].aval):
        name, norm = ("ifftn", "forward") if spec.inverse else ("fftn", "backward")
        dtype = np.promote_types(spec.dtype, np.complex64)
        unscaled = Spec(name, spec.lengths, dtype, spec.lengths, norm)
        if spec == unscaled:  # Its matrix is symmetric.
            return [by_rows(spec, transform.target, cotangent)]
        rows = functools.partial(by_rows, unscaled, transform.target)
        function = functools.partial(_splitting.through_complex, spec, rows)
    return jax.linear_transpose(function, operands[0].aval)(cotangent)


def would_be_gathered(spec: Spec, aval: Any) -> bool:
    """Whether the batch of such an array may be split over devices, but XLA's FFT of it is not."""
    mesh, count = aval.sharding.mesh, len(spec.lengths)
    if not _splitting.XLA_GATHERS or 0 in aval.shape or is_symbolic(aval.shape[-count:]):
        return False
    if any(aval.sharding.spec[aval.ndim - count :]):
        return False
    if any(mesh.shape[name] > 1 for name in mesh.explicit_axes):
        return not is_symbolic(aval.shape)  # These versions cannot refine a shard_map's sizes.
    return meshes.automatic_size([aval]) > 1


def by_rows(spec: Spec, target: Device, x: jax.Array) -> jax.Array:
    """A transform without callbacks, in which each axis that is not transformed is as if mapped."""
    count = len(spec.lengths)
    spec = dataclasses.replace(spec, shape=x.shape[-count:])
    load = plain("a", Role.INPUT, jax.ShapeDtypeStruct(spec.shape, spec.dtype))
    transform = Transform(spec, load, plain("result", Role.OUTPUT, spec.output), target, None)
    return fft_p.bind(x, transform=transform, batch=x.shape[:-count])[0]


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


fft_p = define("jaxkern_fft", "transform", _lower)
ad.primitive_jvps[fft_p] = _jvp
ad.primitive_transposes[fft_p] = _transpose
