"""How a call meets a mesh: varying axes under `shard_map`, and explicitly sharded batches."""

from __future__ import annotations

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax.core import ShapedArray
from jax.sharding import ManualAxisType, NamedSharding, PartitionSpec
from jaxlib.mlir import ir
from jaxlib.mlir.dialects import sdy

from jaxkern._errors import ArgumentError
from jaxkern._types import Shape


def make_varying(arrays: Sequence[Any]) -> list[Any]:
    """The arrays, each varying over every manual axis that any of them varies over.

    Call it outside any custom derivative: its transpose sums a replicated array's cotangent.
    """
    if not jax.sharding.get_abstract_mesh().manual_axes:
        return list(arrays)
    varying = [jax.typeof(x).manual_axis_type.varying for x in arrays]
    union = frozenset().union(*varying)
    return [
        x if axes == union else jax.lax.pcast(x, tuple(sorted(union - axes)), to="varying")
        for x, axes in zip(arrays, varying, strict=True)
    ]


def check_whole(title: str, names: Sequence[str], arrays: Sequence[Any]) -> None:
    """Raises if an array is split over an explicit mesh, since a kernel indexes all of it."""
    for name, array in zip(names, arrays, strict=True):
        aval = jax.typeof(array)
        spec = aval.sharding.spec
        if any(spec.partitions if spec.unreduced or spec.reduced else spec) or spec.unreduced:
            raise ArgumentError(
                f"{title}\n  `{name}` is sharded as {aval.str_short()}, but a kernel sees the "
                "whole array.\n  Launch it inside jax.shard_map, vmap over the sharded axis, name "
                "the argument in an op's batch_argnames, or replicate it with jax.reshard."
            )


def batch_spec(avals: Sequence[ShapedArray], levels: int) -> tuple[Any, ...]:
    """The explicit mesh axes over which each of the leading `levels` axes is split."""
    specs = [(*aval.sharding.spec, *[None] * levels) for aval in avals]
    return tuple(next(filter(None, (spec[i] for spec in specs)), None) for i in range(levels))


def result_aval(
    operands: Sequence[ShapedArray], batch: Shape, shape: Shape, dtype: Any, summed: Shape = ()
) -> ShapedArray:
    """A result that varies as the operands do, and whose batch axes are split as theirs are."""
    spec = PartitionSpec(*_without(batch_spec(operands, len(batch)), summed), *[None] * len(shape))
    varying = frozenset().union(*(aval.manual_axis_type.varying for aval in operands))
    return ShapedArray(
        (*batch, *shape),
        dtype,
        sharding=NamedSharding(_mesh(operands), spec),
        manual_axis_type=ManualAxisType(varying=varying),
    )


def _without(spec: tuple[Any, ...], summed: Shape) -> tuple[Any, ...]:
    return tuple(None if i in summed else axes for i, axes in enumerate(spec, -len(spec)))


def per_shard(
    function: Callable[..., Sequence[jax.Array]],
    *operands: jax.Array,
    batch: Shape,
    summed: Sequence[Shape] = (),
) -> Sequence[jax.Array]:
    """`function(*operands, batch=...)` on each device's part of an explicitly sharded batch.

    `summed` has, for each result, the batch axes that it is a sum over, counted from the end.
    """
    avals = [jax.typeof(x) for x in operands]
    mesh, spec = _mesh(avals), batch_spec(avals, len(batch))
    if not any(spec):
        return function(*operands, batch=batch)
    in_specs = tuple(
        PartitionSpec(
            *(None if n == 1 else axes for axes, n in zip(spec, aval.shape, strict=False))
        )
        for aval in avals
    )

    def on_shards(*shards: jax.Array) -> Sequence[jax.Array]:
        local = jnp.broadcast_shapes(*(shard.shape[: len(batch)] for shard in shards))
        results = list(function(*shards, batch=local))
        for i, axes in enumerate(summed):
            if names := jax.tree.leaves([spec[axis] for axis in axes]):
                results[i] = jax.lax.psum(results[i], tuple(names))
        return results

    mapped = jax.shard_map(
        on_shards,
        mesh=mesh,
        in_specs=in_specs,
        out_specs=[PartitionSpec(*_without(spec, axes)) for axes in summed] or PartitionSpec(*spec),
        axis_names=frozenset(mesh.explicit_axes),
        check_vma=False,
    )
    with jax.sharding.use_abstract_mesh(mesh):
        return mapped(*map(jax.reshard, operands, in_specs))


def on_first_device(
    function: Callable[..., Sequence[jax.Array]],
    operands: Sequence[ShapedArray],
    results: Sequence[ShapedArray],
    devices: int,
) -> Callable[..., Sequence[jax.Array]]:
    """`function` on whole operands, on one of the program's devices. Its results are not used."""
    mesh = _mesh(operands)
    if mesh.empty:
        mesh = jax.sharding.AbstractMesh((devices,), ("devices",))

    def for_effect(*arrays: jax.Array) -> None:
        function(*arrays)

    def on_each(*arrays: jax.Array) -> None:
        is_first = jax.lax.axis_index(mesh.axis_names) == 0
        jax.lax.cond(is_first, for_effect, lambda *_: None, *arrays)

    def run(*arrays: jax.Array) -> Sequence[jax.Array]:
        with jax.sharding.use_abstract_mesh(mesh):
            jax.shard_map(on_each, in_specs=PartitionSpec(), out_specs=None, check_vma=False)(
                *arrays
            )
        return [jnp.zeros(aval.shape, aval.dtype) for aval in results]

    return run


def may_be_partitioned(ctx: Any) -> bool:
    """Whether XLA may split what is being lowered over devices."""
    axes = ctx.module_context.axis_context
    if hasattr(axes, "manual_axes"):
        return set(axes.manual_axes) != set(axes.mesh.axis_names)
    return getattr(axes, "num_devices", None) != 1


def automatic_devices(ctx: Any) -> int:
    """Over how many devices XLA itself decides how to split what is being lowered."""
    axes = ctx.module_context.axis_context
    mesh = _mesh([*ctx.avals_in, *ctx.avals_out])
    if hasattr(axes, "manual_axes"):
        decided = {*axes.manual_axes, *mesh.explicit_axes}
        return math.prod(size for name, size in axes.mesh.shape.items() if name not in decided)
    return getattr(axes, "num_devices", 1) if mesh.empty or mesh.auto_axes else 1


def automatic_size(arrays: Sequence[Any]) -> int:
    """When tracing: over how many devices XLA may split the arrays, as far as their types tell.

    They tell nothing of a mesh that only `in_shardings` names.
    """
    mesh = _mesh([x if isinstance(x, ShapedArray) else jax.typeof(x) for x in arrays])
    return math.prod(mesh.shape[name] for name in mesh.auto_axes)


def cpu_peers(ctx: Any) -> tuple[int, bool]:
    """How many of this process's devices run what is being lowered, and if under `shard_map`."""
    axes = ctx.module_context.axis_context
    is_manual = hasattr(axes, "manual_axes")
    devices = axes.mesh.size if is_manual else getattr(axes, "num_devices", 1)
    return 1 if devices == 1 else max(devices // jax.process_count(), 1), is_manual


def replicated(value: Any, levels: int = 0) -> Any:
    """A lowered value, whole on each device but for the `levels` of an open batch.

    The empty mesh stands for whichever is in use.
    """
    axes = ", ".join("{?}" if 1 <= axis <= levels else "{}" for axis in range(value.type.rank))
    sharding = ir.Attribute.parse(f"#sdy.sharding<mesh<[]>, [{axes}]>")
    return sdy.ShardingConstraintOp(value, sharding).result


def _mesh(avals: Sequence[ShapedArray]) -> Any:
    meshes = (aval.sharding.mesh for aval in avals if not aval.sharding.mesh.empty)
    return next(meshes, jax.sharding.get_abstract_mesh())
