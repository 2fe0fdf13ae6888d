"""The primitive of an elementwise function.

Its operands have the rank of its results, and size 1 where they are broadcast. `vmap` only adds
an axis, so the kernel is written last, for the shapes that it then has.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NoReturn

import jax
from jax.interpreters import ad, mlir

from jaxkern._arguments.binding import Binding, Buffer, Role
from jaxkern._arguments.markers import out
from jaxkern._call import meshes
from jaxkern._call.primitive import define
from jaxkern._elementwise import kernel
from jaxkern._elementwise.instance import Instance
from jaxkern._errors import Error
from jaxkern._types import Shape


@dataclasses.dataclass(frozen=True, repr=False)
class Task:
    """A function's value, then its derivatives in the arguments `wrt`."""

    instance: Instance
    wrt: tuple[int, ...]
    options: Callable[[], Any]  # restores those of the trace

    @property
    def binding(self) -> Binding:
        """The results of one example, which is one element."""
        result = Buffer("result", Role.OUTPUT, (), self.instance.dtype, initialised=False)
        return Binding((), (result,) * (1 + len(self.wrt)), (), (), (), ())

    def __repr__(self) -> str:
        return self.instance.function.expression + (
            f" and its derivatives in {self.wrt}" if self.wrt else ""
        )


def _run(*operands: jax.Array, task: Task, batch: Shape) -> Sequence[jax.Array]:
    with task.options():
        mapping = kernel.mapping(task.instance, operands, task.wrt)
        outputs = [out(batch, task.instance.dtype) for _ in range(1 + len(task.wrt))]
        launch = mapping.kernel(threads=mapping.threads, block=kernel.BLOCK)
        results = launch(*operands, *outputs, math.prod(batch))
    return results if task.wrt else [results]


def _eagerly(*operands: jax.Array, task: Task, batch: Shape) -> Sequence[jax.Array]:
    """An eager launch, whose executable dies with its module. One of `task` would not."""
    return meshes.per_shard(functools.partial(_run, task=task), *operands, batch=batch)


def _lower(_: str | None, ctx: Any, operands: Sequence[Any], task: Task, batch: Shape) -> Any:
    return mlir.lower_fun(functools.partial(_run, task=task, batch=batch))(ctx, *operands)


def _refuse(*_: Any, task: Task, batch: Shape) -> NoReturn:
    name = task.instance.function.name
    raise Error(
        f"jk.elementwise({name}) has automatic first derivatives only, and no transpose.\n"
        "  For more, give it a defjvp rule that is written with ops or plain JAX, or deftranspose "
        "if it is linear."
    )


elementwise_p = define("jaxkern_elementwise", "task", _lower)
elementwise_p.def_impl(_eagerly)
ad.primitive_jvps[elementwise_p] = ad.primitive_transposes[elementwise_p] = _refuse
