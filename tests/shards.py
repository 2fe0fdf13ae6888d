"""Runs each device's part of a split call in turn on one device, as XLA's partitioner shapes it."""

import itertools
import math

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AbstractMesh, AxisType, NamedSharding
from jaxlib.mlir import ir

from jaxkern._call import partition

_DTYPES = {"f32": "float32", "i32": "int32", "ui8": "uint8", "complex<f32>": "complex64"}


def lowered_for(devices, function, *args, platform=None):
    """`function` for an automatic mesh of so many devices, which need not exist."""
    sharding = NamedSharding(AbstractMesh((devices,), ("d",), (AxisType.Auto,)), jax.P())
    specs = [jax.ShapeDtypeStruct(x.shape, x.dtype, sharding=sharding) for x in args]
    platform = platform or {"gpu": "cuda", "cpu": "cpu"}[jax.default_backend()]
    return jax.jit(function).trace(*specs).lower(lowering_platforms=(platform,))


def our_calls(lowered):
    found = []

    def visit(op):
        if op.name == "stablehlo.custom_call" and "jaxkern" in target_of(op):
            found.append(op)
        return ir.WalkResult.ADVANCE

    lowered.compiler_ir().operation.walk(visit)
    return found


def target_of(call):
    return call.attributes["call_target_name"].value


def on_each_shard(call, shards, *operands):
    """The results of `call` with its levels split into `shards`, as `[*levels, ...]`.

    Each of `operands` has an axis for each level, of size 1 where it is shared. As after the
    partitioner, the call has no aliases. Its padding holds NaNs and wild indices.
    """
    shapes, count = [tuple(value.type.shape) for value in call.operands], len(shards)
    stored = [_stored(x, shape, count) for x, shape in zip(operands, shapes, strict=False)]
    fills = [2**30 if x.dtype.kind == "i" else np.nan for x in stored]
    if len(stored) < len(shapes):
        stored, fills = [*stored, np.asarray(partition.marks(shapes[-1])[0])], [*fills, 0]
    wholes = [np.zeros(r.type.shape, _DTYPES[str(r.type.element_type)]) for r in call.results]
    attributes = {a.name: a.attr.value_bytes for a in call.attributes["mhlo.backend_config"]}

    @jax.jit
    def run(*parts):
        types = [_part(x, shards, (0,) * count, 0) for x in wholes]
        fenced = [jax.lax.optimization_barrier(x) for x in parts]
        return jax.ffi.ffi_call(target_of(call), types)(*fenced, **attributes)

    for index in itertools.product(*map(range, shards)):
        parts = [_part(x, shards, index, fill) for x, fill in zip(stored, fills, strict=True)]
        for whole, part in zip(wholes, run(*map(jnp.asarray, parts)), strict=True):
            if whole.ndim > 1:
                place = whole[_window(whole, shards, index)]
                place[...] = np.asarray(part)[tuple(map(slice, place.shape))]
    return [whole[0] for whole in wholes]


def _stored(x, shape, count):
    if len(shape) == 1:
        return x.reshape(shape)
    return np.broadcast_to(x.reshape(1, *x.shape[:count], *shape[count + 1 :]), shape)


def _window(x, shards, index):
    sizes = [math.ceil(size / n) for size, n in zip(x.shape[1:], shards, strict=False)]
    return slice(0, 1), *(slice(i * n, i * n + n) for i, n in zip(index, sizes, strict=True))


def _part(x, shards, index, fill):
    if x.ndim == 1:
        return x
    window = _window(x, shards, index)
    part = np.full((*(s.stop - s.start for s in window), *x.shape[len(window) :]), fill, x.dtype)
    part[tuple(map(slice, x[window].shape))] = x[window]
    return part
