"""A launch's derivatives as a JAX primitive, which has derivatives of the same kind.

Forward mode gives a function that is linear in its last operands, the tangents. Its transpose is
reverse mode. A kernel is derived only for what is lowered, so a gradient never builds the other.
"""

from __future__ import annotations

import dataclasses
import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.interpreters import ad, mlir

from jaxkern._arguments.binding import Binding, Buffer, Role
from jaxkern._autodiff.derive import Step
from jaxkern._call import meshes
from jaxkern._call.layout import Total
from jaxkern._call.primitive import define
from jaxkern._launch import derived, sharing
from jaxkern._launch.launch import Launch
from jaxkern._launch.lowering import check_platform
from jaxkern._launch.origins import no_transpose
from jaxkern._launch.primitive import launch_p
from jaxkern._types import Shape


@dataclasses.dataclass(frozen=True, repr=False)
class Derivative:
    """What `steps` make of a launch's function from its operands to its outputs."""

    launch: Launch
    steps: tuple[Step, ...] = ()
    shared: tuple[sharing.Axes, ...] = ()  # For reverse mode: what each result is summed over.

    def __repr__(self) -> str:
        return " of ".join([*(step.mode for step in reversed(self.steps)), repr(self.launch)])

    def then(self, *step: Any) -> Derivative:
        return Derivative(self.launch, (*self.steps, Step(*step)))

    @property
    def parent(self) -> Derivative:
        return Derivative(self.launch, self.steps[:-1])

    @property
    def kernel_steps(self) -> tuple[Step, ...]:
        """The steps, of which the last also says which cotangents the examples share."""
        *earlier, last = self.steps
        summed = tuple(i for i, axes in zip(last.inputs, self.shared, strict=False) if axes)
        return (*earlier, last._replace(summed=summed))

    @functools.cached_property
    def ends(self) -> tuple[list[Buffer], list[Buffer]]:
        """Its operands and its results."""
        if not self.steps:
            buffers = self.launch.binding.buffers
            return [x for x in buffers if x.initialised], [
                x for x in buffers if x.role is Role.OUTPUT
            ]
        (operands, results), (mode, inputs, outputs, words, *_) = self.parent.ends, self.steps[-1]
        if mode == "seeded":
            return operands, results
        if mode in ("record", "replay"):
            shape = self.launch.geometry
            sizes = max(words, 1) * math.prod(shape.grid) * shape.threads, 1
            log = [Buffer("log", Role.INPUT, (n,), np.dtype(np.uint32), True) for n in sizes]
            return (operands, results + log) if mode == "record" else (operands + log, results)
        tangents, cotangents = [operands[i] for i in inputs], [results[i] for i in outputs]
        if mode == "forward":
            return operands + tangents, cotangents
        return operands + cotangents, tangents

    @functools.cached_property
    def binding(self) -> Binding:
        """What the primitive's shared rules read the shapes of its results from."""
        pairs = zip(self.ends[1], self.shared or itertools.repeat(()), strict=False)
        results = (Total(x.name, Role.OUTPUT, x.shape, x.dtype, False, axes) for x, axes in pairs)
        return Binding((), tuple(results), (), (), (), ())

    def __call__(self, operands: Sequence[Any], batch: Shape) -> list[Any]:
        return derivative_p.bind(*operands, derivative=self, batch=batch)


def of_launch(
    primals: Sequence[Any], tangents: Sequence[Any], launch: Launch, batch: Shape
) -> tuple[list[Any], list[Any]]:
    """The JVP of a launch, whose results are its outputs and its scratch."""
    values, pushed = _jvp(primals, tangents, derivative=Derivative(launch), batch=batch)
    buffers = [launch.binding.buffers[index] for index in launch.binding.results]
    pairs = iter(zip(values, pushed, strict=True))

    def result(buffer: Buffer) -> tuple[Any, Any]:
        if buffer.role is Role.OUTPUT:
            return next(pairs)
        unused = jnp.zeros((*batch, *buffer.shape), buffer.dtype)
        return unused, _zero(unused)

    values, pushed = zip(*map(result, buffers), strict=True)  # type: ignore[assignment]
    return list(values), list(pushed)


def _zero(value: Any) -> ad.Zero:
    return ad.Zero(jax.typeof(value).to_tangent_aval())


def _value(function: Derivative, operands: Sequence[Any], batch: Shape) -> list[Any]:
    if function.steps:
        return function(operands, batch)
    binding = function.launch.binding
    results = launch_p.bind(*operands, launch=function.launch, batch=batch)
    pairs = zip(results, binding.results, strict=True)
    return [result for result, index in pairs if binding.buffers[index].role is Role.OUTPUT]


def _jvp(
    primals: Sequence[Any], tangents: Sequence[Any], *, derivative: Derivative, batch: Shape
) -> tuple[list[Any], list[Any]]:
    is_recorded = bool(derivative.steps) and derivative.steps[-1].mode == "record"
    function = derivative.parent if is_recorded else derivative
    inputs = tuple(
        index
        for index, tangent in enumerate(tangents)
        if type(tangent) is not ad.Zero
        and jnp.issubdtype(tangent.dtype, jnp.inexact)
        and tangent.size
    )
    outputs, log = derived.survey(function.launch, function.steps, inputs) if inputs else ((), None)
    if log is None:
        values = _value(derivative, primals, batch)
    else:
        values = function.then("record", (), (), log)(primals, batch)
        function, primals = function.then("replay", (), (), log), [*primals, *values[-2:]]
        values = values if is_recorded else values[:-2]
    pushed: list[Any] = list(map(_zero, values))
    if outputs:
        operands = [*primals, *(tangents[index] for index in inputs)]
        found = function.then("forward", inputs, outputs)(operands, batch)
        for index, tangent in zip(outputs, found, strict=True):
            pushed[index] = _unbatched(tangent, jax.typeof(values[index]), batch)
    return values, pushed


def _transpose(
    cotangents: Sequence[Any], *operands: Any, derivative: Derivative, batch: Shape
) -> list[Any]:
    function, step, launch = derivative.parent, derivative.steps[-1], derivative.launch
    count = len(function.ends[0])
    if step.mode not in ("forward", "reverse") or any(
        map(ad.is_undefined_primal, operands[:count])
    ):
        raise no_transpose(launch.compiled.name, launch.origin)
    is_forward = step.mode == "forward"
    taken, given = (step.inputs, step.outputs) if is_forward else (step.outputs, step.inputs)
    wanted = {i: n for n, i in enumerate(taken, count) if ad.is_undefined_primal(operands[n])}
    known = {i: x for i, x in zip(given, cotangents, strict=True) if type(x) is not ad.Zero}
    inputs, outputs = map(tuple, (wanted, known) if is_forward else (known, wanted))
    if inputs and inputs != step.inputs:
        reached = derived.survey(launch, function.steps, inputs).outputs
        outputs = tuple(index for index in outputs if index in reached)
    results: list[Any] = [None] * len(operands)
    if not (inputs and outputs):
        return results
    turned = function.then("reverse" if is_forward else "forward", inputs, outputs)
    # The kernels see a complex number as two reals, and JAX's cotangent is the conjugate of that.
    more = [jnp.conj(known[index]) for index in (outputs if is_forward else inputs)]
    if is_forward:
        turned = _with_sharing(turned, [operands[wanted[i]].aval for i in inputs], batch)
    derived.check(launch, turned.kernel_steps)
    found = turned([*operands[:count], *more], batch)
    for index, value in zip(inputs if is_forward else outputs, found, strict=True):
        results[wanted[index]] = jnp.conj(_unbatched(value, operands[wanted[index]].aval, batch))
    return results


def _with_sharing(reverse: Derivative, inputs: Sequence[Any], batch: Shape) -> Derivative:
    """The reverse step, with one cotangent for each of its `inputs` that examples share."""
    cotangents = reverse.ends[0][-len(reverse.steps[-1].outputs) :]
    size = sum(buffer.nbytes for buffer in cotangents)
    pairs = zip(reverse.ends[1], inputs, strict=True)
    shared = tuple(sharing.shared_axes(buffer, x.shape, batch, size) for buffer, x in pairs)
    return dataclasses.replace(reverse, shared=shared) if any(shared) else reverse


def _unbatched(value: jax.Array, aval: Any, batch: Shape) -> jax.Array:
    """What examples share gets the sum of their parts."""
    axes = [axis for axis in range(len(batch)) if aval.shape[axis] != value.shape[axis]]
    return value.sum(axes, keepdims=True) if axes else value


def _lower(
    platform: str | None, ctx: Any, operands: Sequence[Any], derivative: Derivative, batch: Shape
) -> Sequence[Any]:
    launch, devices = derivative.launch, meshes.automatic_devices(ctx)
    platform = check_platform(platform, launch)
    kernel = functools.partial(derived.run, launch, derivative.kernel_steps, platform, devices)

    def run(*values: jax.Array) -> list[jax.Array]:
        shared = derivative.shared or [()] * len(ctx.avals_out)
        found = sharing.in_copies(kernel, values, batch, shared, devices)
        pairs = zip(found, ctx.avals_out, strict=True)
        return [flat.astype(aval.dtype).reshape(aval.shape) for flat, aval in pairs]

    return mlir.lower_fun(run, multiple_results=True)(ctx, *operands)


derivative_p = define("jaxkern_derivative", "derivative", _lower)
ad.primitive_jvps[derivative_p] = _jvp
ad.primitive_transposes[derivative_p] = _transpose
