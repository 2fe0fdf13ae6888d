"""What a callback declares, in our form or in cuFFT's."""

from __future__ import annotations

import dataclasses
import weakref

import jax.numpy as jnp

from jaxkern._compile.unit import SourceFunction
from jaxkern._errors import ArgumentError
from jaxkern._types import Kind, Parameter
from jaxkern.fft._source import argument_types
from jaxkern.fft._transform import Signature

_FORMS = {
    False: "A load is `T load(size_t i, ...)`, or cuFFT's "
    "`T load(void* dataIn, size_t offset, void* callerInfo, void* sharedPointer)`.",
    True: "A store is `void store(size_t i, T value, ...)`, or cuFFT's "
    "`void store(void* dataOut, size_t offset, T value, void* callerInfo, void* sharedPointer)`.",
}

_known: weakref.WeakKeyDictionary[SourceFunction, dict[tuple[str, bool], Signature]]
_known = weakref.WeakKeyDictionary()


def signature(function: SourceFunction, arch: str, is_store: bool) -> Signature:
    """The signature of a load or a store for `arch`. Raises if it is neither form of one."""
    known = _known.setdefault(function, {})
    if (arch, is_store) not in known:
        known[arch, is_store] = _read(function, arch, is_store)
    return known[arch, is_store]


def _read(function: SourceFunction, arch: str, is_store: bool) -> Signature:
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
