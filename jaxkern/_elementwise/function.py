"""The op of an elementwise function: its signature, its value and its JVP rule."""

from __future__ import annotations

import contextlib
import functools
import inspect
import keyword
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.custom_derivatives import SymbolicZero

from jaxkern._arguments.arrays import describe, static_shape
from jaxkern._call import meshes
from jaxkern._compile.base import DType
from jaxkern._compile.unit import SourceFunction
from jaxkern._elementwise import instance as instances
from jaxkern._elementwise import kernel, numbers
from jaxkern._elementwise.hazards import hazard
from jaxkern._elementwise.instance import Instance, head_of
from jaxkern._elementwise.primitive import Task, elementwise_p
from jaxkern._errors import ArgumentError, CompileError, Error
from jaxkern._op.op import Op, op
from jaxkern._target import options
from jaxkern._target.device import device


def make_op(function: SourceFunction) -> Op:
    """The op that maps `function` over its broadcast arguments."""
    if function.head is None:
        function.prototype(device().arch)  # It raises, and lists the overloads.
    if function.head is None or any(slot.is_pack for slot in function.head.slots):
        raise ArgumentError(
            f"jk.elementwise needs one fixed list of parameters, which {function.name} lacks.\n"
            "  Wrap it in a function that has one."
        )
    signature = _signature(function)

    def prepared(args: Sequence[Any]) -> tuple[Instance, list[jax.Array]]:
        arrays = _arrays(function.name, signature, args)
        return numbers.with_whole(_instance(function, arrays), arrays, args)

    def value(*args: Any) -> jax.Array:
        return _bind(*prepared(args), ())[0]

    def rule(primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[jax.Array, Any]:
        instance, arrays = prepared(primals)
        return _jvp(instance, arrays, tangents[: len(arrays)])

    value.__name__ = value.__qualname__ = function.name.rpartition("::")[2]
    value.__doc__ = f"The device function {function.name}, applied to each element."
    value.__signature__ = signature  # type: ignore[attr-defined]
    result = op(value)
    result.defjvp(rule, symbolic_zeros=True)
    return result


def _signature(function: SourceFunction) -> inspect.Signature:
    """The C++ names. None stands for a parameter's default value."""
    parameters = []
    for index, slot in enumerate(head_of(function).slots):
        name = slot.name if slot.name.isidentifier() else f"_{index}"
        default = inspect.Parameter.empty if slot.default is None else None
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        name += "_" * keyword.iskeyword(name)
        parameters.append(inspect.Parameter(name, kind, default=default))
    return inspect.Signature(parameters)


def _arrays(name: str, signature: inspect.Signature, args: Sequence[Any]) -> list[jax.Array]:
    """The arguments up to the last one given, all of one rank."""
    given = list(zip(signature.parameters.values(), args, strict=True))
    while given and given[-1][1] is None and given[-1][0].default is None:
        given.pop()
    for parameter, value in given:
        if not isinstance(value, jax.Array | int | float | complex) and not hasattr(value, "dtype"):
            raise ArgumentError(
                f"{name}: `{parameter.name}` takes an array or a number, but got {describe(value)}."
            )
    arrays = [jnp.asarray(numbers.placeholder(value)) for _, value in given]
    try:
        rank = len(jnp.broadcast_shapes(*(static_shape(x.shape) for x in arrays)))
    except ValueError:
        shapes = ", ".join(
            f"`{p.name}` is {describe(x)}" for (p, _), x in zip(given, arrays, strict=True)
        )
        raise ArgumentError(f"{name}: the shapes do not broadcast together: {shapes}.") from None
    return [jax.lax.expand_dims(x, range(rank - x.ndim)) for x in meshes.make_varying(arrays)]


def _instance(function: SourceFunction, arrays: Sequence[jax.Array]) -> Instance:
    arch = device().arch
    stored = instances.type_arguments(function, arrays, arch)
    stored = _floats_for_integers(function, stored, arch)

    def compiled(widen: bool) -> Instance:
        instance = instances.instantiate(function, stored, widen, arch)
        instances.check_arguments(instance, arrays)
        _compile(instance, arrays, ())
        return instance

    try:
        return compiled(widen=True)
    except CompileError:
        # It may be written for a narrow float itself, with that type's intrinsics.
        if any(isinstance(a, DType) and instances.widened(a.name) != a.name for a in stored):
            with contextlib.suppress(CompileError):
                return compiled(widen=False)
        raise


def _floats_for_integers(
    function: SourceFunction, stored: list[DType | str], arch: str
) -> list[DType | str]:
    """Integers become floats, as for `jnp.sin`, if the template needs a float type."""
    integers = [
        index
        for index, argument in enumerate(stored)
        if index >= len(function.arguments)
        and isinstance(argument, DType)
        and not jnp.issubdtype(argument.name, jnp.inexact)
    ]
    if not integers or any(isinstance(a, DType) and instances.is_float(a.name) for a in stored):
        return stored
    chosen = function.instantiate(stored[len(function.arguments) :])

    def compiles(real: str) -> bool:
        try:
            return bool(kernel.probe(chosen, integers, real).signature)
        except CompileError:
            return False

    if compiles("int") or not compiles("float"):
        return stored
    real = DType(jnp.result_type(float).name)
    return [real if index in integers else argument for index, argument in enumerate(stored)]


def _compile(instance: Instance, arrays: Sequence[jax.Array], wrt: tuple[int, ...]) -> None:
    """Raises now what would otherwise be raised when the op is lowered."""
    _ = kernel.mapping(instance, arrays, wrt).kernel.signature


def _bind(instance: Instance, arrays: Sequence[jax.Array], wrt: tuple[int, ...]) -> list[jax.Array]:
    shape = jnp.broadcast_shapes(*(x.shape for x in arrays))
    return elementwise_p.bind(*arrays, task=Task(instance, wrt, options.capture()), batch=shape)


def _jvp(
    instance: Instance, arrays: Sequence[jax.Array], tangents: Sequence[Any]
) -> tuple[jax.Array, jax.Array | None]:
    wrt = tuple(
        i
        for i, tangent in enumerate(tangents)
        if type(tangent) is not SymbolicZero and tangent.dtype != jax.dtypes.float0
    )
    if not wrt or not jnp.issubdtype(instance.dtype, jnp.inexact):
        return _bind(instance, arrays, ())[0], None
    _require_template(instance, wrt)
    try:
        _compile(instance, arrays, wrt)
    except CompileError as error:
        reason = "it does not compile with dual numbers for its float type"
        raise _not_differentiable(instance, reason, f"\n{error}") from None
    value, *slopes = _bind(instance, arrays, wrt)
    sharded = jax.typeof(value).sharding
    placement = sharded if sharded.mesh.explicit_axes else None
    terms = [
        _product(
            jnp.broadcast_to(tangents[i].astype(slope.dtype), slope.shape, out_sharding=placement),
            slope,
        )
        for i, slope in zip(wrt, slopes, strict=True)
    ]
    return value, functools.reduce(jnp.add, terms)


def _require_template(instance: Instance, wrt: tuple[int, ...]) -> None:
    function = instance.function
    for index in wrt:
        if not kernel.takes_dual(function, index):
            name, ctype = head_of(function).slots[index].name, instance.parameters[index]
            reason = f"its parameter `{name}` is {ctype.name}, not a template's real float type"
            raise _not_differentiable(instance, reason)
    if found := hazard(function.unit.source.scan(device().arch), function.name):
        raise _not_differentiable(instance, found)


def _not_differentiable(instance: Instance, reason: str, details: str = "") -> Error:
    return Error(
        f"jk.elementwise({instance.function.name}) cannot be differentiated automatically: "
        f"{reason}.\n  Make it a template over its float type T and keep every value that depends "
        f"on its arguments in T, or give the op a rule with defjvp or defvjp.{details}"
    )


@op
def _product(tangent: jax.Array, slope: jax.Array) -> jax.Array:
    """A zero tangent stays zero, even where the slope is infinite."""
    return jnp.where(tangent == 0, tangent, tangent * slope)


_product.deftranspose(lambda cotangent, tangent, slope: _product(cotangent, slope))
