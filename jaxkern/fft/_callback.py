"""Reads a callback's signature, in our form or cuFFT's, and binds its further arguments."""

from __future__ import annotations

import dataclasses
import math
import weakref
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
from jaxkern._types import CType, Kind, Parameter
from jaxkern.fft import _cufft_form
from jaxkern.fft._request import Load, Request, Store
from jaxkern.fft._source import argument_types
from jaxkern.fft._transform import Callback, Signature

_FORMS = {
    False: "A load is `T load(size_t i, ...)`, or cuFFT's "
    "`T load(void* dataIn, size_t offset, void* callerInfo, void* sharedPointer)`.",
    True: "A store is `void store(size_t i, T value, ...)`, or cuFFT's "
    "`void store(void* dataOut, size_t offset, T value, void* callerInfo, void* sharedPointer)`.",
}

_known: weakref.WeakKeyDictionary[SourceFunction, dict[tuple[str, bool], Signature]]
_known = weakref.WeakKeyDictionary()

_NULL = Parameter("", CType("void*", Kind.POINTER, 8, 8))


def signature(function: SourceFunction, arch: str, is_store: bool) -> Signature:
    """The signature of a load or a store for `arch`. Raises if it is neither form of one."""
    known = _known.setdefault(function, {})
    if (arch, is_store) not in known:
        known[arch, is_store] = _read_signature(function, arch, is_store)
    return known[arch, is_store]


def _read_signature(function: SourceFunction, arch: str, is_store: bool) -> Signature:
    result, declared = function.prototype(arch)
    parameters = tuple(Parameter(p.name, p.ctype.by_value) for p in declared)
    found = Signature(function.expression, result.by_value, parameters, is_store)
    if fault := _fault(found):
        raise ArgumentError(f"{found}\n  {fault}.\n  {_FORMS[is_store]}")
    if all(parameter.ctype.kind is not Kind.STRUCT for parameter in parameters):
        return found
    # Only a kernel's structs come with their fields.
    laid_out = argument_types(function, len(parameters)).compile(arch).signature
    pairs = zip(parameters, laid_out, strict=True)
    return dataclasses.replace(
        found, parameters=tuple(Parameter(p.name, q.ctype) for p, q in pairs)
    )


def _fault(found: Signature) -> str | None:
    parameters, role = found.parameters, "a store" if found.is_store else "a load"
    if found.is_cufft_style:
        pointers = all(parameter.ctype.kind is Kind.POINTER for parameter in parameters[-2:])
        if len(parameters) != 4 + found.is_store or not pointers:
            return f"starts with a pointer, but lacks the parameters of {role} for cuFFT"
    elif len(parameters) < 1 + found.is_store:
        return f"has too few parameters for {role}"
    index = parameters[found.index].ctype
    if index.kind is not Kind.SCALAR or jnp.dtype(index.dtype).kind not in "iu":
        return f"has {index.name} where {role} has its integer index"
    if found.is_store and found.result.kind is not Kind.VOID:
        return f"returns {found.result.name}, but a store writes its outputs and returns void"
    if found.dtype is None:
        verb = "takes a value of" if found.is_store else "returns"
        return (
            f"{verb} {found.value.name}, but T must be float, double, float2, double2 or a "
            "complex type"
        )
    for parameter in parameters:
        if parameter.ctype.kind in (Kind.REFERENCE, Kind.FOREIGN):
            return f"has the parameter `{parameter}`, which is no pointer, number or struct"
    return None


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
    return function.with_deduced(
        hints, {name: hint(value) for name, value in request.kwargs.items()}
    )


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
