"""`batch_argnames`: runs an op and its rules on each shard of an explicit mesh."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxkern._errors import ArgumentError
from jaxkern._op.call import OpCall
from jaxkern._op.leaves import Leaves
from jaxkern._op.structure import describe


def over_rows(
    function: Callable[[Leaves], Any], leaves: Leaves, call: OpCall, batch_argnames: Sequence[str]
) -> Any:
    """Calls `function`, under `shard_map` if the rows of the batch are sharded."""
    owners = [call.dynamic[owner] for owner in call.owners]
    batched = [a.name in batch_argnames or a.parameter in batch_argnames for a in owners]
    if not any(batched):
        return function(leaves)
    first = batched.index(True)

    def checked(leaves: Leaves) -> Any:
        result = function(leaves)
        outs = jax.tree.leaves_with_path(result)
        named = [(f"output{jax.tree_util.keystr(path)}", out) for path, out in outs]
        _check_rows(call.name, [(call.leaf_names[first], leaves[first]), *named])
        return result

    rows = [(n, x) for n, x, b in zip(call.leaf_names, leaves, batched, strict=True) if b]
    _check_rows(call.name, rows)
    shardings = [jax.typeof(x).sharding for _, x in rows]
    sharding = next((s for s in shardings if s.spec and s.spec[0]), None)
    if sharding is None:
        return checked(leaves)
    mesh, axes = sharding.mesh, sharding.spec[0]
    specs = [PartitionSpec(axes) if b else PartitionSpec() for b in batched]
    for name, leaf, spec in zip(call.leaf_names, leaves, specs, strict=True):
        _check_sharding(call.name, name, leaf, spec)
    # JAX cannot lower the residuals of a shard_map inside another, so there they are recomputed.
    on_shard = jax.checkpoint(checked) if mesh.manual_axes else checked
    with jax.sharding.use_abstract_mesh(mesh):
        placed = [
            jax.sharding.reshard(x, NamedSharding(mesh, s))
            for x, s in zip(leaves, specs, strict=True)
        ]
        names = frozenset(axes if isinstance(axes, tuple) else [axes])
        return jax.shard_map(
            on_shard, mesh=mesh, in_specs=(specs,), out_specs=PartitionSpec(axes), axis_names=names
        )(placed)


def _check_rows(op: str, arrays: list[tuple[str, Any]]) -> None:
    first_name, first = arrays[0]
    for name, array in arrays:
        shape = jax.typeof(array).shape
        if not shape or shape[0] != jax.typeof(first).shape[0]:
            other = "" if array is first else f" and `{first_name}` is {describe(first)}"
            raise ArgumentError(
                f"op `{op}`: `{name}` is {describe(array)}{other}.\n"
                "  The arguments in batch_argnames and all outputs must share their axis 0."
            )


def _check_sharding(op: str, name: str, leaf: Any, allowed: PartitionSpec) -> None:
    spec = jax.typeof(leaf).sharding.spec
    for axis, mesh_axes in enumerate(spec):
        if mesh_axes is not None and (axis >= len(allowed) or mesh_axes != allowed[axis]):
            raise ArgumentError(
                f"op `{op}`: axis {axis} of `{name}` is sharded over {mesh_axes!r}, but only "
                "axis 0 of the arguments in batch_argnames is partitioned, all in the same way.\n"
                "  Call the op inside jax.shard_map, or gather that axis with jax.sharding.reshard."
            )
