"""The op of an elementwise function: its signature, its value and its JVP rule."""

from __future__ import annotations

import contextlib
import inspect
import keyword
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp

from jaxkern._arguments.arrays import describe
from jaxkern._call import meshes
from jaxkern._compile.base import DType
from jaxkern._compile.unit import SourceFunction
from jaxkern._elementwise import instance as instances
from jaxkern._elementwise import integers, kernel, numbers
from jaxkern._elementwise.instance import Instance, head_of
from jaxkern._elementwise.primitive import Task, example, jvp
from jaxkern._errors import ArgumentError, CompileError
from jaxkern._kernel import DeviceFunction
from jaxkern._op.definition import Definition
from jaxkern._op.op import Op
from jaxkern._op.rules import Rules
from jaxkern._target import options
from jaxkern._target.device import device


def make_op(device_function: DeviceFunction) -> Op[..., jax.Array]:
    """The op that maps the function over its broadcast arguments."""
    mapped = Mapped(device_function)
    # As the op's own rule, it still serves forward mode once the user has added `defvjp`.
    rules = Rules(jvp=mapped.jvp, jvp_zeros=True)
    return Op(
        Definition(mapped, mapped.__name__, mapped.__signature__, (), (), rules, takes_arrays=True)
    )


class Mapped:
    """The op's function. It is no closure, so that it can be pickled."""

    def __init__(self, device_function: DeviceFunction) -> None:
        function = device_function._function
        assert isinstance(function, SourceFunction)
        if function.head is None:
            function.prototype(device().arch)  # It raises, and lists the overloads.
        if function.head is None or any(slot.is_pack for slot in function.head.slots):
            raise ArgumentError(
                f"jk.elementwise needs one fixed list of parameters, which {function.name} lacks.\n"
                "  Wrap it in a function that has one."
            )
        self._device_function, self._function = device_function, function
        self.__name__ = self.__qualname__ = function.name.rpartition("::")[2]
        self.__doc__ = f"The device function {function.name}, applied to each element."
        self.__signature__ = _signature(function)

    def __reduce__(self) -> tuple[Any, ...]:
        return Mapped, (self._device_function,)

    def __call__(self, *args: Any) -> jax.Array:
        task, operands = self._prepared(args)
        return task(operands)[0]

    def jvp(self, primals: Sequence[Any], tangents: Sequence[Any]) -> tuple[jax.Array, Any]:
        task, operands = self._prepared(primals)
        values, pushed = jvp(operands, tangents[: len(operands)], task)
        return values[0], pushed and pushed[0]

    def _prepared(self, args: Sequence[Any]) -> tuple[Task, list[jax.Array]]:
        arrays = _arrays(self._function.name, self.__signature__, args)
        instance, operands = numbers.with_whole(_instance(self._function, arrays), arrays, args)
        return Task(instance, options.capture()), operands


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
        rank = len(jnp.broadcast_shapes(*(x.shape for x in arrays)))
    except ValueError:
        shapes = ", ".join(
            f"`{p.name}` is {describe(x)}" for (p, _), x in zip(given, arrays, strict=True)
        )
        raise ArgumentError(f"{name}: the shapes do not broadcast together: {shapes}.") from None
    return [jax.lax.expand_dims(x, range(rank - x.ndim)) for x in meshes.make_varying(arrays)]


def _instance(function: SourceFunction, arrays: Sequence[jax.Array]) -> Instance:
    arch = device().arch
    stored = instances.type_arguments(function, arrays, arch)
    stored = integers.floats_if_needed(function, stored, arch)

    def compiled(widen: bool) -> Instance:
        instance = instances.instantiate(function, stored, widen, arch)
        instances.check_arguments(instance, arrays)
        probe = kernel.mapping(instance, example(arrays), (kernel.VALUE,))
        _ = probe.kernel.signature  # It may raise.
        return instance

    try:
        return compiled(widen=True)
    except CompileError:
        # It may be written for a narrow float itself, with that type's intrinsics.
        if any(isinstance(a, DType) and instances.widened(a.name) != a.name for a in stored):
            with contextlib.suppress(CompileError):
                return compiled(widen=False)
        raise
