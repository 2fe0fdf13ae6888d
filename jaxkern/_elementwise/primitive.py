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
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxkern._elementwise import kernel
from jaxkern._elementwise.instance import Instance
from jaxkern._errors import Error
from jaxkern._launch import sharding
from jaxkern._launch.arguments import out
from jaxkern._launch.primitive import batch_rule


@dataclasses.dataclass(frozen=True, repr=False)
class Task:
    """A function's value, then its derivatives in the arguments `wrt`."""

    instance: Instance
    wrt: tuple[int, ...]
    options: Callable[[], Any]  # restores those of the trace

    def __repr__(self) -> str:
        return self.instance.function.expression + (
            f" and its derivatives in {self.wrt}" if self.wrt else ""
        )


def _run(*operands: jax.Array, task: Task, batch: tuple[int, ...]) -> Sequence[jax.Array]:
    avals = [jax.typeof(x) for x in operands]
    if any(sharding.batch_spec(avals, len(batch))):
        return sharding.per_shard(functools.partial(_run, task=task), avals, batch)(*operands)
    with task.options():
        mapping = kernel.mapping(task.instance, operands, task.wrt)
        outputs = [out(batch, task.instance.dtype) for _ in range(1 + len(task.wrt))]
        launch = mapping.kernel(threads=mapping.threads, block=kernel.BLOCK)
        results = launch(*operands, *outputs, math.prod(batch))
    return results if task.wrt else [results]


def _abstract_eval(*operands: Any, task: Task, batch: tuple[int, ...]) -> list[Any]:
    return [sharding.result_aval(operands, batch, (), task.instance.dtype)] * (1 + len(task.wrt))


def _refuse(*_: Any, task: Task, batch: tuple[int, ...]) -> NoReturn:
    name = task.instance.function.name
    raise Error(
        f"jk.elementwise({name}) has automatic first derivatives only, and no transpose.\n"
        "  For more, give it a defjvp rule that is written with ops or plain JAX, or deftranspose "
        "if it is linear."
    )


elementwise_p = Primitive("jaxkern_elementwise")
elementwise_p.multiple_results = True
elementwise_p.def_impl(_run)
elementwise_p.def_abstract_eval(_abstract_eval)
ad.primitive_jvps[elementwise_p] = ad.primitive_transposes[elementwise_p] = _refuse
batching.primitive_batchers[elementwise_p] = functools.partial(batch_rule, elementwise_p)
mlir.register_lowering(elementwise_p, mlir.lower_fun(_run))
