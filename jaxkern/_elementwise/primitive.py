"""The primitive of an elementwise function, which gives its value and any partial derivatives.

Its operands have the rank of its results, and size 1 where they are broadcast. `vmap` only adds
an axis, so the kernel is written last, for the shapes that it then has. Its JVP asks it for the
partial derivatives of the next order, so no order and no mode needs a tape.
"""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import jax
import jax.numpy as jnp
import numpy as np
from jax.custom_derivatives import SymbolicZero
from jax.interpreters import ad, mlir

from jaxkern._arguments import geometry
from jaxkern._arguments.binding import Binding, Buffer, Role
from jaxkern._arguments.markers import out
from jaxkern._call import meshes
from jaxkern._call.layout import is_symbolic
from jaxkern._call.primitive import apply, define
from jaxkern._elementwise import kernel, pieces
from jaxkern._elementwise.instance import Instance
from jaxkern._elementwise.kernel import VALUE, Direction, Mapping, Partial
from jaxkern._errors import Error
from jaxkern._launch.call import prepare
from jaxkern._op.op import op
from jaxkern._types import Shape

if TYPE_CHECKING:
    from jaxkern._launch.derivatives import Derivative


@dataclasses.dataclass(frozen=True, repr=False)
class Task:
    """A function's value, then its other `partials`, from the lowest order up."""

    instance: Instance
    options: Callable[[], Any]  # restores those of the trace
    partials: tuple[Partial, ...] = (VALUE,)

    @property
    def binding(self) -> Binding:
        """The results of one example, which is one element."""
        names = ("derivative" if partial else "value" for partial in self.partials)
        results = (Buffer(name, Role.OUTPUT, (), self.instance.dtype, False) for name in names)
        return Binding((), tuple(results), (), (), (), ())

    def __repr__(self) -> str:
        slopes = [tuple(d.argument for d in partial) for partial in self.partials[1:]]
        title = f"jk.elementwise({self.instance.function.expression})"
        return f"{title} and its derivatives in {slopes}" if slopes else title

    def __call__(self, operands: Sequence[jax.Array]) -> list[jax.Array]:
        shape = jnp.broadcast_shapes(*(x.shape for x in operands))
        return elementwise_p.bind(*operands, task=self, batch=shape)


def _run(*operands: jax.Array, task: Task, batch: Shape, devices: int) -> Sequence[jax.Array]:
    if is_symbolic(batch) or (devices > 1 and math.prod(batch) > 1):
        return pieces.over(functools.partial(_launch, task), operands, batch, devices)
    return _launch(task, 1, *operands)


def _launch(task: Task, examples: int, *operands: jax.Array) -> Sequence[jax.Array]:
    shape = jnp.broadcast_shapes(*(x.shape for x in operands))
    with task.options():
        mapping = kernel.mapping(task.instance, operands, task.partials, examples)
        block = kernel.BLOCK if examples == 1 else min(kernel.BLOCK, mapping.threads)
        if mapping.seeds:
            derivative, values = _seeded(mapping, task, operands, shape, block)
            return mapping.kernel._dispatch.jitted(_apply, derivative)(*values)
        launch = mapping.kernel(threads=mapping.threads, block=block)
        return [launch(*_arguments(mapping, task, operands, shape))]


def example(operands: Sequence[Any]) -> Sequence[Any]:
    """Operands that a kernel can be written for now: these, unless a size is symbolic."""
    if any(is_symbolic(x.shape) for x in operands):
        return [np.zeros(1, x.dtype) for x in operands]
    return operands


def _arguments(mapping: Mapping, task: Task, operands: Sequence[Any], batch: Shape) -> list[Any]:
    outputs = [
        out(batch, task.instance.dtype) if partial in task.partials else None
        for partial in mapping.partials
    ]
    return [*operands, *outputs, math.prod(batch)]


def _seeded(
    mapping: Mapping, task: Task, operands: Sequence[Any], batch: Shape, block: int = kernel.BLOCK
) -> tuple[Derivative, Sequence[jax.Array]]:
    """The launch with its slopes settled, and its operands."""
    from jaxkern._launch.derivatives import Derivative  # A first result need not pay for it.

    function = mapping.kernel._function
    shape = geometry.geometry(function.name, None, block, 0, mapping.threads, None, False)
    launch, binder = prepare(
        function, shape, (), {}, _arguments(mapping, task, operands, batch), {}
    )
    return Derivative(launch).then("seeded", mapping.seeds), binder.operands


def _apply(derivative: Derivative, values: Sequence[jax.Array]) -> Sequence[jax.Array]:
    launch = derivative.launch
    return apply(
        lambda *operands, batch: derivative(operands, batch),
        launch.compiled.name,
        launch.binding,
        values,
        0 in launch.geometry.grid,
    )


def _eagerly(*operands: jax.Array, task: Task, batch: Shape) -> Sequence[jax.Array]:
    """An eager launch, whose executable dies with its module. One of `task` would not."""
    # Under `jax.disable_jit`, a scalar may come as a number.
    arrays = [jnp.asarray(x) for x in operands]
    run = functools.partial(_run, task=task, devices=meshes.automatic_size(arrays))
    return meshes.per_shard(run, *arrays, batch=batch)


def _lower(_: str | None, ctx: Any, operands: Sequence[Any], task: Task, batch: Shape) -> Any:
    run = functools.partial(_run, task=task, batch=batch, devices=meshes.automatic_devices(ctx))
    return mlir.lower_fun(run)(ctx, *operands)


def jvp(
    primals: Sequence[jax.Array], tangents: Sequence[Any], task: Task
) -> tuple[list[jax.Array], list[jax.Array] | None]:
    """The task's results, and their tangents unless those are zero."""
    moved = {
        direction: tangent
        for i, tangent in enumerate(tangents)
        if not isinstance(tangent, SymbolicZero | ad.Zero) and tangent.dtype != jax.dtypes.float0
        for direction in kernel.directions(i, primals[i].dtype)
    }
    if not moved or not jnp.issubdtype(task.instance.dtype, jnp.inexact):
        return task(primals), None
    more = {_further(partial, direction) for partial in task.partials for direction in moved}
    partials = sorted(more.union(task.partials), key=lambda partial: (len(partial), partial))
    wider = dataclasses.replace(task, partials=tuple(partials))
    _require_derivable(wider, primals)
    found = dict(zip(partials, wider(primals), strict=True))

    def tangent_of(partial: Partial) -> jax.Array:
        terms = (_term(t, d.part, found[_further(partial, d)]) for d, t in moved.items())
        return functools.reduce(jnp.add, terms)

    return [found[partial] for partial in task.partials], list(map(tangent_of, task.partials))


def _further(partial: Partial, direction: Direction) -> Partial:
    return tuple(sorted((*partial, direction)))


def _require_derivable(task: Task, operands: Sequence[jax.Array]) -> None:
    """Raises now what would otherwise be raised when the op is lowered."""
    from jaxkern._launch import derived

    operands = example(operands)
    shape = jnp.broadcast_shapes(*(x.shape for x in operands))
    if 0 in shape:
        return
    with task.options():
        mapping = kernel.mapping(task.instance, operands, task.partials)
        derivative, _ = _seeded(mapping, task, operands, shape)
        title = f"jk.elementwise({task.instance.function.name}) cannot be differentiated."
        try:
            derived.survey(derivative.launch, derivative.steps, ())
        except Error as error:  # Its first line names the kernel, which the user has never seen.
            first, _, reason = str(error).partition("\n")
            if not first.endswith("cannot be differentiated."):
                raise
            raise Error(f"{title}\n{reason}") from None


def _term(tangent: jax.Array, part: int, slope: jax.Array) -> jax.Array:
    if jnp.iscomplexobj(tangent):
        tangent = tangent.imag if part else tangent.real
    sharding = jax.typeof(slope).sharding
    placement = sharding if sharding.mesh.explicit_axes else None
    spread = jnp.broadcast_to(tangent.astype(slope.dtype), slope.shape, out_sharding=placement)
    return _product(spread, slope)


@op
def _product(tangent: jax.Array, slope: jax.Array) -> jax.Array:
    """A zero tangent stays zero, even where the slope is infinite."""
    return jnp.where(tangent == 0, tangent, tangent * slope)


_product.deftranspose(lambda cotangent, tangent, slope: _product(cotangent, slope))


def _jvp(primals: Sequence[Any], tangents: Sequence[Any], *, task: Task, batch: Shape) -> Any:
    values, pushed = jvp(primals, tangents, task)
    if pushed is None:
        return values, [ad.Zero(jax.typeof(x).to_tangent_aval()) for x in values]
    return values, pushed


def _refuse(*_: Any, task: Task, batch: Shape) -> NoReturn:
    raise Error(
        f"jk.elementwise({task.instance.function.name}) has no transpose.\n"
        "  If it is linear, give it a rule with deftranspose."
    )


elementwise_p = define("jaxkern_elementwise", "task", _lower, _eagerly)
ad.primitive_jvps[elementwise_p] = _jvp
ad.primitive_transposes[elementwise_p] = _refuse
