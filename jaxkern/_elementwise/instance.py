"""Chooses a device function's template arguments and its result dtype for the arrays of a call."""

from __future__ import annotations

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxkern._arguments.arrays import describe, is_key
from jaxkern._compile import templates
from jaxkern._compile.base import ArrayHint, DType
from jaxkern._compile.unit import SourceFunction
from jaxkern._errors import ArgumentError
from jaxkern._source.heads import Declarator, Head
from jaxkern._types import CType, Kind

_FLOAT_NAMES = {"float": DType("float32"), "double": DType("float64")}


@dataclasses.dataclass(frozen=True)
class Instance:
    """A device function with all its template arguments."""

    function: SourceFunction
    parameters: tuple[CType, ...]
    result: CType
    dtype: np.dtype  # of the output array


def is_float(dtype: Any) -> bool:
    """Whether it is a real floating-point dtype."""
    return jnp.issubdtype(dtype, jnp.floating)


def widened(dtype: Any) -> np.dtype:
    """The dtype to compute in: float32 for narrower floats, as in XLA."""
    dtype = jnp.dtype(dtype)
    return jnp.dtype("float32") if is_float(dtype) and dtype.itemsize < 4 else dtype


def head_of(function: SourceFunction) -> Head:
    """The declaration of a function that is not overloaded."""
    assert function.head is not None
    return function.head


def type_arguments(function: SourceFunction, arrays: Sequence[Any], arch: str) -> list[DType | str]:
    """The template arguments. Each type is the promoted dtype of the arrays that it stands for."""
    head = head_of(function)
    for slot, array in zip(head.slots, arrays, strict=False):
        if is_key(array.dtype):
            raise ArgumentError(
                f"{function.name}: `{slot.name}` got a PRNG key. Pass its jax.random.key_data."
            )
    explicit = [_FLOAT_NAMES.get(a, a) if isinstance(a, str) else a for a in function.arguments]
    if len(explicit) == len(head.template or ()):
        return explicit
    hints = []
    for slot in head.slots[: len(arrays)]:
        peers = [x for s, x in zip(head.slots, arrays, strict=False) if _bare(s) == _bare(slot)]
        is_open = _bare(slot) in [(s.name,) for s in (head.template or ())[len(explicit) :]]
        hints.append(ArrayHint(jnp.result_type(*peers).name, ()) if is_open else None)
    pointers = head._replace(slots=tuple(s._replace(type=(*_bare(s), "*")) for s in head.slots))
    scan = function.unit.source.scan(arch)
    return list(templates.deduce(scan, function.name, pointers, explicit, hints, {}))


def instantiate(
    function: SourceFunction, stored: Sequence[DType | str], widen: bool, arch: str
) -> Instance:
    """The function for arrays of the `stored` types. `widen` computes narrow floats as float."""
    computed = [
        DType(widened(a.name).name) if widen and isinstance(a, DType) else a for a in stored
    ]
    template = function.unit.function(function.name)
    assert template is not None
    chosen = template.instantiate(computed)
    result, parameters = chosen.prototype(arch)
    types = tuple(parameter.ctype.by_value for parameter in parameters)
    for slot, ctype in zip(head_of(function).slots, types, strict=True):
        _require_scalar(function.name, f"its parameter `{slot.name}`", ctype)
    result = result.by_value
    _require_scalar(function.name, "its result", result)
    return Instance(chosen, types, result, _output_dtype(function, stored, result, arch))


def check_arguments(instance: Instance, arrays: Sequence[Any]) -> None:
    """Refuses a conversion that would drop a fraction or an imaginary part."""
    slots = head_of(instance.function).slots
    for slot, ctype, array in zip(slots, instance.parameters, arrays, strict=False):
        for kind in (jnp.inexact, jnp.complexfloating):
            if jnp.issubdtype(array.dtype, kind) and not jnp.issubdtype(str(ctype.dtype), kind):
                dtype = jax.dtypes.canonicalize_dtype(jnp.dtype(ctype.dtype))
                source = f"jnp.real({slot.name})" if array.dtype.kind == "c" else slot.name
                raise ArgumentError(
                    f"{instance.function.expression}: `{slot.name}` is {ctype.name}, but got "
                    f"{describe(array)}.\n  Cast it with jnp.astype({source}, jnp.{dtype})."
                )
    if jax.dtypes.canonicalize_dtype(instance.dtype) != instance.dtype:
        raise ArgumentError(
            f"{instance.function.expression} returns {instance.result.name}, and 64-bit arrays "
            'need jax_enable_x64.\n  Call jax.config.update("jax_enable_x64", True), or return a '
            "32-bit type."
        )


def _bare(slot: Declarator) -> tuple[str, ...]:
    return tuple(token for token in slot.type if token not in ("&", "&&"))


def _require_scalar(name: str, what: str, ctype: CType) -> None:
    if ctype.kind not in (Kind.SCALAR, Kind.CHAR, Kind.ENUM):
        raise ArgumentError(
            f"jk.elementwise needs a function from scalars to a scalar, but {name} has "
            f"{ctype.name} as {what}.\n  Wrap it in such a function, or write a kernel."
        )


def _output_dtype(
    function: SourceFunction, stored: Sequence[DType | str], result: CType, arch: str
) -> np.dtype:
    """A float result that depends on the template takes the dtype of the arrays, however narrow."""
    dtype, slots = jnp.dtype(result.dtype), head_of(function).template or ()
    pairs = zip(slots, stored, strict=False)
    floats = {s.name: a.name for s, a in pairs if isinstance(a, DType) and is_float(a.name)}
    if not floats or not is_float(dtype):
        return dtype
    scan = function.unit.source.scan(arch)
    declaration = scan.overloads(function.name)[0]
    assert declaration.template is not None
    words = scan.stream.texts[declaration.template.stop : declaration.parameters.start]
    if "auto" in words and declaration.body is not None:
        trailing = scan.stream.texts[declaration.parameters.stop : declaration.body.start]
        words = trailing if "->" in trailing and "decltype" not in trailing else list(floats)
    named = [floats[word] for word in words if word in floats]
    return jnp.result_type(*named) if named else dtype
