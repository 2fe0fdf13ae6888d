"""A choice between two ways to compute one value, for JVP rules that are a single kernel.

Such a kernel yields the value for free, but makes it seem to depend on the tangents. That
breaks `jax.jacfwd` and `jax.linearize`, which therefore get the value from the op itself.
"""

from __future__ import annotations

from typing import Any

import jax
from jax.extend import core
from jax.interpreters import ad, batching, mlir, partial_eval


def either(plain: jax.Array, fused: jax.Array) -> jax.Array:
    """`fused`, unless a transformation needs a value that is independent of the tangents."""
    return either_p.bind(plain, fused)


def _jvp(primals: Any, tangents: Any) -> tuple[jax.Array, Any]:
    if any(type(tangent) is ad.Zero for tangent in tangents):
        return either(*primals), tangents[0]
    return either(*primals), either(*tangents)


def _batch(operands: Any, dims: Any) -> tuple[jax.Array, int | None]:
    return either(*operands) if dims[0] == dims[1] else operands[0], dims[0]


either_p = core.Primitive("jaxkern_either")
either_p.def_impl(lambda plain, fused: fused)
either_p.def_abstract_eval(lambda plain, fused: plain)
ad.primitive_jvps[either_p] = _jvp
ad.primitive_transposes[either_p] = lambda ct, plain, fused: [ct, None]
batching.primitive_batchers[either_p] = _batch
partial_eval.custom_partial_eval_rules[either_p] = lambda trace, plain, fused: plain
mlir.register_lowering(either_p, lambda context, plain, fused: [fused])
