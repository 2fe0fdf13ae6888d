"""Checks a callback's signature, and binds its further arguments as a launch does."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._arguments.arrays import describe, is_array
from jaxkern._arguments.bind import Binder
from jaxkern._arguments.binding import Binding, Buffer, Role, Slot
from jaxkern._arguments.fields import by_position, hint
from jaxkern._arguments.markers import Const, Out, out
from jaxkern._compile.unit import SourceFunction
from jaxkern._errors import ArgumentError
from jaxkern._target.device import device
from jaxkern._types import CType, Kind, Parameter
from jaxkern.fft import _cufft_form, _spec
from jaxkern.fft._request import Load, Request, Store
from jaxkern.fft._signature import signature
from jaxkern.fft._transform import Callback, Signature

_NULL = Parameter("", CType("void*", Kind.POINTER, 8, 8))


def plain(name: str, role: Role, array: Any) -> Callback:
    """The end of a transform that has no callback, for an array of that shape and dtype."""
    buffer = Buffer(name, role, tuple(array.shape), np.dtype(array.dtype), role is Role.INPUT)
    return Callback(Binding((bytes(8),), (buffer,), (Slot(0, 0, 0),), (), (), ()))


def bind(
    request: Request, arch: str, result: jax.ShapeDtypeStruct | None = None
) -> tuple[Callback, Binder]:
    """A load, or a store of `result`, and the binder that holds its operands."""
    is_store = isinstance(request, Store)
    function = _deduced(request, is_store)
    found = signature(function, arch, is_store)
    further = [found.parameters[position] for position in found.further]
    if found.is_cufft_style:
        values = _cufft_arguments(found, further, request.args, request.kwargs, result)
    else:
        title = f"{found}\n  after its {'index and value' if is_store else 'index'},"
        values = _by_position(title, further, request.args, request.kwargs)

    # The other parameters are bound to null, so that errors count as the declaration does.
    given = dict(zip(found.further, values, strict=True))
    parameters = [p if k in given else _NULL for k, p in enumerate(found.parameters)]
    binder = Binder(str(found))
    binder.add_arguments(parameters, [given.get(k) for k in range(len(parameters))], {})
    binding = _only(binder.binding(), found.further)
    _check_roles(found, binding)
    if found.is_cufft_style:
        gives_shape = isinstance(request, Load) and request.shape is None
        _cufft_form.check_pointers(found, function, arch, binding, gives_shape)
    return Callback(binding, function, found), binder


def check_offsets(name: str, load: Load, s: Any, axes: Any) -> None:
    """Warns if a load in cuFFT's form, whose data gives the shape, is resized to `s`."""
    found = signature(_deduced(load, False), device().arch, False)
    if not found.is_cufft_style:
        return
    further = [found.parameters[position] for position in found.further]
    values = _cufft_arguments(found, further, load.args, load.kwargs, None)
    shape = next(v.array.shape for v in values if isinstance(v, Const) and v.array.shape)
    axes, lengths = _spec.axes_and_lengths(name, shape, s, axes)
    ordered = tuple(length for _, length in sorted(zip(axes, lengths, strict=True)))
    spec = _spec.Spec(name, shape, np.dtype(np.float32), ordered, "backward")
    _cufft_form.check_resize(found, shape, spec.input.shape)


def _by_position(
    title: str, further: Sequence[Parameter], args: Sequence[Any], kwargs: Mapping[str, Any]
) -> list[Any]:
    try:
        return by_position("", further, args, kwargs)
    except ArgumentError as error:
        raise ArgumentError(f"{title} {str(error).lstrip()}") from None


def _deduced(request: Request, is_store: bool) -> SourceFunction:
    function = request.function._function
    assert isinstance(function, SourceFunction)
    hints = [None] * (1 + is_store) + [hint(value) for value in request.args]
    return function.deduce(hints, {name: hint(value) for name, value in request.kwargs.items()})


def _cufft_arguments(
    found: Signature,
    further: Sequence[Parameter],
    args: Sequence[Any],
    kwargs: Mapping[str, Any],
    result: jax.ShapeDtypeStruct | None,
) -> list[Any]:
    """The data pointer and `callerInfo`. Both are optional, and neither needs `jk.const`."""
    names = {"callerInfo": 1, "caller_info": 1} | {p.name: k for k, p in enumerate(further)}
    is_info_alone = found.is_store and len(args) == 1 and is_array(args[0])
    values = dict(enumerate(args, start=is_info_alone))
    values |= {names.get(name, 2): value for name, value in kwargs.items()}
    if len(values) != len(args) + len(kwargs) or not values.keys() <= {0, 1}:
        got = [*map(describe, args), *(f"{name}=" for name in kwargs)]
        raise ArgumentError(
            f"{found}\n  has cuFFT's parameters, so it takes its data and optionally `callerInfo`, "
            f"but got {', '.join(got)}."
        )
    data, info = values.get(0), values.get(1)
    if result is None:
        data = Const(data) if is_array(data) else data
    elif 0 not in values:
        data = out(result)
    elif isinstance(data, Out) and data.dtype is None:
        data = dataclasses.replace(data, dtype=result.dtype)
    return [data, Const(info) if is_array(info) else info]


def _only(binding: Binding, positions: Sequence[int]) -> Binding:
    """The binding of the parameters at `positions`, numbered from 0."""
    return dataclasses.replace(
        binding,
        parameters=tuple(binding.parameters[position] for position in positions),
        slots=tuple(s._replace(parameter=positions.index(s.parameter)) for s in binding.slots),
        scalars=tuple(s._replace(parameter=positions.index(s.parameter)) for s in binding.scalars),
    )


def _check_roles(found: Signature, binding: Binding) -> None:
    if binding.descriptors:
        _refuse(found, "cannot take a tensor map.", "Pass the array to a pointer parameter.")
    if found.is_store and binding.returns_nothing:
        _refuse(found, "has no output, so the transform would give nothing.", "Pass jk.out(...).")
    if not found.is_store and binding.results:
        _refuse(
            found,
            f"got an output for `{binding.buffers[binding.results[0]].name}`, but a load may run "
            "more than once for an element, so it must be pure.",
            "Write outputs in a Store.",
        )


def check_index(found: Signature, shape: tuple[int, ...]) -> None:
    """Raises unless the callback's index type can count the elements of `shape`."""
    index = found.parameters[found.index]
    if math.prod(shape) - 1 > jnp.iinfo(index.ctype.dtype).max:
        _refuse(
            found,
            f"has an index of type {index.type}, too narrow for the shape {shape}.",
            "Declare it as size_t.",
        )


def check_value(found: Signature, name: str, dtype: np.dtype) -> None:
    """Raises unless a store takes values of `dtype`."""
    if found.dtype != dtype:
        lane = "double" if np.finfo(dtype).bits == 64 else "float"
        _refuse(
            found,
            f"takes values of {found.parameters[found.index + 1].type}, but this {name} gives "
            f"{dtype}.",
            f"Declare the value as {lane}{'2' * (dtype.kind == 'c')}, or change the input's type.",
        )


def _refuse(found: Signature, problem: str, advice: str) -> NoReturn:
    raise ArgumentError(f"{found}\n  {problem}\n  {advice}")
