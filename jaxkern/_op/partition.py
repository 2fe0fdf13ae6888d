"""`batch_argnames`: runs an op and its rules on each device's part of the rows."""

from __future__ import annotations

import dataclasses
import functools
import math
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from jaxkern._arguments.arrays import is_key
from jaxkern._call import meshes
from jaxkern._errors import ArgumentError
from jaxkern._op.call import OpCall
from jaxkern._op.leaves import Leaves, is_inexact, is_ref
from jaxkern._op.staging import Staged, is_eager
from jaxkern._op.structure import describe

_NEGLIGIBLE_BYTES = 256 * 1024


@dataclasses.dataclass(frozen=True, eq=False, repr=False)
class Rows:
    """A call of an op, which may be made again with any number of rows."""

    function: Callable[[OpCall, Leaves], Any]
    call: OpCall
    batched: Sequence[bool]  # by leaf

    def __repr__(self) -> str:
        return self.call.name

    def __call__(self, leaves: Leaves, rank: int = 1) -> Any:
        """The op's result. The first `rank` axes of the batch and of that result all count rows."""
        named = list(zip(self.call.leaf_names, leaves, strict=True))
        _check_rows(self.call.name, self._of_batch(named))
        shardings = [jax.typeof(x).sharding for x in self._of_batch(leaves)]
        sharding = next((s for s in shardings if any(tuple(s.spec)[:rank])), None)
        on_shard = functools.partial(self._on_automatic_axes, rank=rank)
        if sharding is None:
            return on_shard(leaves)
        mesh, spec = sharding.mesh, PartitionSpec(*tuple(sharding.spec)[:rank])
        specs = [spec if b else PartitionSpec() for b in self.batched]
        for (name, leaf), allowed in zip(named, specs, strict=True):
            _check_sharding(self.call.name, name, leaf, allowed)
        names = frozenset(jax.tree.leaves(tuple(spec)))
        with jax.sharding.use_abstract_mesh(mesh):
            placed = [
                jax.sharding.reshard(x, NamedSharding(mesh, s))
                for x, s in zip(leaves, specs, strict=True)
            ]
            # JAX cannot lower the residuals of a shard_map inside another, so they are recomputed.
            body = jax.checkpoint(on_shard) if mesh.manual_axes else on_shard
            return jax.shard_map(
                body, mesh=mesh, in_specs=(specs,), out_specs=spec, axis_names=names
            )(placed)

    def _on_automatic_axes(self, leaves: Leaves, rank: int) -> Any:
        """XLA partitions a vmapped launch, so the op is vmapped over a chunk for each device.

        Which axes of the mesh the rows will be split over is not known yet. Any of them divide
        the number of devices, and so leave whole chunks on each.
        """
        sizes = self._of_batch(leaves)[0].shape[:rank]
        is_final = self.call.is_chunk or is_eager() or any(map(is_ref, leaves))
        devices = 1 if is_final else meshes.automatic_size(leaves)
        whole = functools.partial(self._in_chunks, self.call, leaves, sizes, ())
        if devices == 1 or not all(isinstance(size, int) and size for size in sizes):
            return whole()
        counts = [math.gcd(size, devices) for size in sizes]
        if rank > 1 and not self._can_spare_gradients(leaves, math.prod(counts), devices):
            counts = [math.gcd(math.prod(sizes), devices)]
        if math.prod(counts) == 1:
            return whole()
        if self.shares_key(leaves):
            _warn_of_gathering(self.call.name, "they share a PRNG key.\n  Give each row its own.")
            return whole()
        try:
            staged = Staged(
                lambda xs: self._in_chunks(self.call.on_chunk(), xs, sizes, counts), leaves
            )
        except Exception as error:  # If it fails on all the rows too, that is what to say.
            result = whole()
            _warn_of_gathering(self.call.name, f"it raises on a part of them: {error}")
            return result
        if staged.holds_refs:  # The chunks would all write one.
            return whole()
        return staged([*leaves, *staged.take_tracers()])

    def shares_key(self, leaves: Leaves) -> bool:
        """Then what a row draws depends on its place, and each chunk would draw the same."""
        return any(is_key(x.dtype) and not b for x, b in zip(leaves, self.batched, strict=True))

    def _can_spare_gradients(self, leaves: Leaves, chunks: int, devices: int) -> bool:
        """Whether a shared gradient for each of a device's chunks takes less than its rows.

        Cutting each axis by itself suits any sharding. Cutting all as one leaves a device one
        chunk, but XLA must move the rows if an inner axis is sharded.
        """
        shared = [x for x, b in zip(leaves, self.batched, strict=True) if not b and is_inexact(x)]
        spare = max(_bytes(self._of_batch(leaves)), devices * _NEGLIGIBLE_BYTES)
        return chunks * _bytes(shared) < spare

    def _in_chunks(
        self, call: OpCall, leaves: Leaves, sizes: Sequence[int], counts: Sequence[int]
    ) -> Any:
        """Cuts the leading axes, of `sizes`, into `counts` parts: each by itself, or all as one."""
        function = functools.partial(self._checked, call)
        if len(sizes) == 1 and not counts:
            return function(leaves)
        cut = sizes if len(counts) == len(sizes) else [math.prod(sizes)]
        counts = counts or [1]
        parts = [size // count for size, count in zip(cut, counts, strict=True)]
        pairs = [n for pair in zip(counts, parts, strict=True) for n in pair]
        mapped = [count for count in counts if count > 1]
        evens, front = range(0, len(pairs), 2), range(len(counts))

        def split(x: jax.Array) -> jax.Array:
            row = x.shape[len(sizes) :]
            x = jax.numpy.moveaxis(x.reshape(*pairs, *row), evens, front)
            return x.reshape(*mapped, math.prod(parts), *row)

        def join(x: jax.Array) -> jax.Array:
            row = x.shape[len(mapped) + 1 :]
            x = jax.numpy.moveaxis(x.reshape(*counts, *parts, *row), front, evens)
            return x.reshape(*sizes, *row)

        for _ in mapped:
            function = jax.vmap(function, ([0 if b else None for b in self.batched],))
        chunks = [split(x) if b else x for x, b in zip(leaves, self.batched, strict=True)]
        return jax.tree.map(join, function(chunks))

    def _checked(self, call: OpCall, leaves: Leaves) -> Any:
        result, first = self.function(call, leaves), self.batched.index(True)
        outs = jax.tree.leaves_with_path(result)
        named = [(f"output{jax.tree_util.keystr(path)}", out) for path, out in outs]
        _check_rows(call.name, [(call.leaf_names[first], leaves[first]), *named])
        return result

    def _of_batch(self, items: Sequence[Any]) -> list[Any]:
        return [item for item, b in zip(items, self.batched, strict=True) if b]


def _bytes(arrays: Leaves) -> int:
    return sum(x.size * x.dtype.itemsize for x in arrays)


def _warn_of_gathering(op: str, why: str) -> None:
    warnings.warn(f"Each device will compute all the rows of op `{op}`, since {why}", stacklevel=1)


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
