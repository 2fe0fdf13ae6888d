"""Turns a call of a transform into the primitive, after checking all that can be checked."""

from __future__ import annotations

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._arguments import arrays, markers
from jaxkern._arguments.binding import Role
from jaxkern._call import meshes
from jaxkern._call.primitive import apply
from jaxkern._errors import ArgumentError, LaunchError
from jaxkern._launch import origins
from jaxkern._target.device import device
from jaxkern._types import Shape
from jaxkern.fft import _callback, _cufft_form, _spec
from jaxkern.fft._primitive import by_rows, fft_p, would_be_gathered
from jaxkern.fft._request import Load, Store
from jaxkern.fft._spec import BadValue, Spec
from jaxkern.fft._transform import Callback, Transform

# Without callbacks, a smaller transform is left to XLA: linking a plan would never pay.
_SMALLEST_PLAIN_BYTES = 8 << 20


def transform(name: str, a: Any, s: Any, axes: Any, norm: Any, store: Any) -> Any:
    """`jk.fft.<name>`, with the arguments of the n-dimensional form."""
    norm = _spec.checked_norm(name, norm)
    if store is not None and not isinstance(store, Store):
        raise ArgumentError(
            f"jk.fft.{name}: store takes a jk.fft.Store(cu.name, ...), but got "
            f"{arrays.describe(store)}."
        )
    target = device()
    if isinstance(a, Load):
        load, binder = _callback.bind(a, target.arch)
        operands, shape, dtype = binder.operands, *_loaded(name, a, load)
    else:
        x = _as_array(name, a)
        if store is None:
            return _without_callbacks(name, x, s, axes, norm)
        operands, shape, dtype = [x], arrays.static_shape(x.shape), x.dtype
        load = _callback.plain("a", Role.INPUT, x)
    spec = Spec(name, shape, dtype, _trailing_lengths(name, shape, s, axes), norm)
    if store is None:
        end, outputs = _callback.plain("result", Role.OUTPUT, spec.output), lambda ys: ys[0]
    else:
        end, binder = _callback.bind(store, target.arch, spec.output)
        _check_store(spec, end)
        operands, outputs = [*operands, *binder.operands], binder.outputs
    has_data_shape = isinstance(a, Load) and a.shape is None
    if has_data_shape and s is not None and load.signature and load.signature.is_cufft_style:
        _cufft_form.check_resize(load.signature, shape, spec.input.shape)
    static = Transform(spec, load, end, target, origins.current())
    run = (a if isinstance(a, Load) else store).function._dispatch.jitted(_apply, static)
    return outputs(run(*meshes.make_varying(operands)))


def _as_array(name: str, a: Any) -> jax.Array:
    a = arrays.unwrapped(a)
    is_numeric = arrays.is_array(a) and (jnp.issubdtype(a.dtype, jnp.number) or a.dtype == bool)
    if not is_numeric:
        raise ArgumentError(
            f"jk.fft.{name} takes an array of numbers or a jk.fft.Load, but got "
            f"{arrays.describe(a)}." + "\n  Pass it as store=..." * isinstance(a, Store)
        )
    x = jnp.asarray(a)
    return x.astype(_spec.working_dtype(name, x.dtype))


def _loaded(name: str, request: Load, load: Callback) -> tuple[Shape, np.dtype]:
    """The shape and the dtype of the array that a load stands in for."""
    assert load.signature is not None
    if request.shape is not None:
        shape = markers.sizes("The shape of jk.fft.Load", request.shape)
    elif not (shape := next((b.shape for b in load.binding.buffers if b.shape), ())):
        raise ArgumentError(
            f"{load.signature}\n  has no array to take the input's shape from.\n"
            "  Give one: jk.fft.Load(..., shape=(batch, n))."
        )
    _callback.check_index(load.signature, shape)
    dtype = _spec.working_dtype(name, load.signature.dtype)
    if arrays.needs_x64(dtype):
        raise ArgumentError(
            f"{load.signature}\n  makes the transform one of {dtype}, which needs jax_enable_x64.\n"
            '  Call jax.config.update("jax_enable_x64", True), or return float or float2.'
        )
    return shape, dtype


def _trailing_lengths(name: str, shape: Shape, s: Any, axes: Any) -> Shape:
    axes, lengths = _spec.axes_and_lengths(name, shape, s, axes)
    if not _are_trailing(name, axes, len(shape)):
        raise BadValue(
            f"jk.fft.{name}: callbacks work over the last one, two or three axes, but got the axes "
            f"{axes} of an input of shape {shape}.\n"
            "  Name trailing axes, and let the callbacks' indices do any transposing."
        )
    return tuple(length for _, length in sorted(zip(axes, lengths, strict=True)))


def _are_trailing(name: str, axes: Shape, rank: int) -> bool:
    if not 1 <= len(axes) <= 3 or min(axes) != rank - len(axes):
        return False
    return "r" not in name or axes[-1] == rank - 1  # A real transform halves the last one named.


def _check_store(spec: Spec, store: Callback) -> None:
    assert store.signature is not None
    _callback.check_value(store.signature, spec.name, spec.output.dtype)
    _callback.check_index(store.signature, spec.output.shape)
    for buffer in () if spec.output.size else store.binding.buffers:
        if buffer.role is Role.OUTPUT and buffer.nbytes and not buffer.initialised:
            raise LaunchError(
                f"{store.signature}\n  never runs for an input of shape {spec.shape}, so nothing "
                f"would write `{buffer.name}`.\n  Give that output a fill."
            )


def _without_callbacks(name: str, x: jax.Array, s: Any, axes: Any, norm: str) -> jax.Array:
    """As `jax.numpy.fft`, over any axes. Large transforms get their scale and padding fused."""
    axes, lengths = _spec.axes_and_lengths(name, x.shape, s, axes)
    if not axes or not all(isinstance(length, int) for length in lengths):
        return getattr(jnp.fft, name.removesuffix("n") + "n")(x, s, axes, norm)
    last = tuple(range(x.ndim - len(axes), x.ndim))
    x = jnp.moveaxis(x, axes, last)
    spec = Spec(name, x.shape, x.dtype, lengths, norm)
    is_large = isinstance(x.size, int) and x.size * x.dtype.itemsize >= _SMALLEST_PLAIN_BYTES
    if would_be_gathered(spec, jax.typeof(x)):
        y = by_rows(spec, device(), x)
    elif is_large and len(axes) <= 3 and not any(jax.typeof(x).sharding.spec):
        load = _callback.plain("a", Role.INPUT, x)
        store = _callback.plain("result", Role.OUTPUT, spec.output)
        (y,) = _in_cufft(Transform(spec, load, store, device(), None), [x])
    else:
        y = _in_jax(spec, x)
    return jnp.moveaxis(y, last, axes)


def _apply(static: Transform, values: Sequence[jax.Array]) -> Sequence[jax.Array]:
    bind = functools.partial(fft_p.bind, transform=static)
    return apply(bind, repr(static), static.binding, values, 0 in static.spec.output.shape)


_in_cufft = jax.jit(_apply, static_argnums=0, inline=True)
_in_jax = jax.jit(Spec.apply_transposably, static_argnums=0, inline=True)
