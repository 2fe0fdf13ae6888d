"""Primitives that compute nothing, and only steer what `vmap` and differentiation do."""

from __future__ import annotations

from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir, partial_eval

from jaxkern._op.leaves import Leaves, is_ref


def tied(outputs: Leaves, inputs: Leaves) -> Leaves:
    """The outputs, each batched under `vmap` if any input is.

    JAX batches a function and its derivative rule apart. If an output is batched in one only,
    its cotangent is silently counted once for each example.
    """
    arrays = [x for x in inputs if not is_ref(x)]
    return [tie_p.bind(output, *arrays) for output in outputs]


def cut(arrays: Leaves) -> Leaves:
    """`jax.lax.stop_gradient`, which can also be transposed."""
    return [cut_p.bind(x) for x in arrays]


def either(plain: jax.Array, fused: jax.Array) -> jax.Array:
    """One value, from an op itself or from a JVP kernel that also reads the tangents.

    `fused` comes for free, but `jax.jacfwd` and `jax.linearize` need `plain`, which does not seem
    to depend on the tangents.
    """
    return either_p.bind(plain, fused)


def _to_first(cotangent: Any, first: Any, *others: Any) -> Leaves:
    return [cotangent if ad.is_undefined_primal(first) else None] + [None] * len(others)


def _tie_batch(axis: Any, operands: Any, dims: Any) -> tuple[jax.Array, int | None]:
    output, dim = operands[0], dims[0]
    if dim is None and any(other is not None for other in dims):
        output, dim = batching.broadcast(output, axis.size, 0, axis.explicit_mesh_axis), 0
    return tie_p.bind(output, *operands[1:]), dim


def _either_jvp(primals: Any, tangents: Any) -> tuple[jax.Array, Any]:
    if any(type(tangent) is ad.Zero for tangent in tangents):
        return either(*primals), tangents[0]
    return either(*primals), either(*tangents)


def _either_batch(operands: Any, dims: Any) -> tuple[jax.Array, int | None]:
    return either(*operands) if dims[0] == dims[1] else operands[0], dims[0]


tie_p = core.Primitive("jaxkern_tie")
tie_p.def_impl(lambda output, *inputs: output)
tie_p.def_abstract_eval(lambda output, *inputs: output)
ad.primitive_jvps[tie_p] = lambda primals, tangents: (tie_p.bind(*primals), tangents[0])
ad.primitive_transposes[tie_p] = _to_first
batching.fancy_primitive_batchers[tie_p] = _tie_batch
mlir.register_lowering(tie_p, lambda context, output, *inputs: [output])

cut_p = core.Primitive("jaxkern_cut")
cut_p.def_impl(lambda x: x)
cut_p.def_abstract_eval(lambda x: x)
ad.defjvp(cut_p, None)
ad.primitive_transposes[cut_p] = lambda cotangent, x: [None]
batching.defvectorized(cut_p)
mlir.register_lowering(cut_p, lambda context, x: [x])

either_p = core.Primitive("jaxkern_either")
either_p.def_impl(lambda plain, fused: fused)
either_p.def_abstract_eval(lambda plain, fused: plain)
ad.primitive_jvps[either_p] = _either_jvp
ad.primitive_transposes[either_p] = _to_first
batching.primitive_batchers[either_p] = _either_batch
partial_eval.custom_partial_eval_rules[either_p] = lambda trace, plain, fused: plain
mlir.register_lowering(either_p, lambda context, plain, fused: [fused])
