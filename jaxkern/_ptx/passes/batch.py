"""Makes one launch run a whole batch, while the kernel still sees the grid of one example.

One dimension of the real grid counts through that dimension of the example's grid, then through
the slower ones, and then through the examples. A GPU starts blocks in that same order, so those of
one example stay together. For a grid of (gx, 2, 3), folded into y:

    ld.param.u64 %x, [x];               div.u32 %example, %ctaid.y, 6;
                                        mad.lo.s64 %x, %example, %stride, %start;
    mov.u32 %r, %ctaid.y;               rem.u32 %r, %ctaid.y, 2;
    mov.u32 %r, %nctaid.z;              mov.u32 %r, 3;

The new parameters are 8 bytes each, and follow the old ones in this order:

1. the size of each level but the outermost, each followed by its `reciprocal`;
2. for each pointer that moves, its stride in bytes on each level, outermost first;
3. the number of examples, if blocks are to be packed;
4. the row-major index of the launch's first example.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from jaxkern._ptx.analysis import Extent, extent
from jaxkern._ptx.builder import Builder
from jaxkern._ptx.flow import reachable
from jaxkern._ptx.ir import Function, Module, Operand, Register, Variable
from jaxkern._ptx.packing import Footprint
from jaxkern._ptx.passes.kernel import Unrewritable, with_parameters
from jaxkern._ptx.passes.parameters import Patch, patched, read_parameter
from jaxkern._ptx.passes.specials import Seen, digit, quotient, special, with_specials
from jaxkern._ptx.variables import written_variables


class Batch(NamedTuple):
    """Nested batch axes, folded into a grid dimension."""

    dimension: int
    levels: int
    pointers: tuple[tuple[int, int], ...]  # Those that move: a parameter and a byte offset in it.
    grid: Extent = (1, 1, 1)  # Of one example. Sizes before `dimension` do not reach the code.
    cluster: Extent = (1, 1, 1)
    pack: int = 1  # For `pack_blocks`, whose last real block may have blocks to spare.
    footprint: Footprint | None = None


def fold_batch(module: Module, symbol: str, batch: Batch) -> Module:
    entry = module.entry(symbol)
    functions = reachable(module, entry)[0]
    _check(module, entry, functions, batch)
    seen = _seen(batch)
    module = module.with_functions(*(with_specials(f, seen) for f in functions if f.blocks))
    inner = 2 * (batch.levels - 1)
    count = inner + batch.levels * len(batch.pointers) + (2 if batch.footprint else 1)
    entry, added = with_parameters(module, module.entry(symbol), count)
    code = Builder()
    *values, first = (read_parameter(code, parameter, 0, 8) for parameter in added)
    within = quotient(code, _real_block(code, batch), math.prod(batch.grid[batch.dimension :]))
    example = code.value(64, "add.s64", code.value(64, "cvt.u64.u32", within), first)
    if batch.footprint:
        code.emit("ret", guard=code.value(1, "setp.ge.u64", example, values.pop()))
    indices = _unravelled(code, example, values[:inner])
    patches = _moved(code, entry.parameters, batch, indices, iter(values[inner:]))
    return module.with_functions(patched(module, entry, code, patches))


def _check(module: Module, entry: Function, functions: list[Function], batch: Batch) -> None:
    if written_variables(module, entry.name):
        raise Unrewritable(
            "the kernel may write a variable, which the examples would share",
            "Give it a jk.scratch buffer in place of the `__device__` variable.",
        )
    cluster = extent(entry, "reqnctapercluster") or batch.cluster
    along = batch.dimension
    if batch.grid[along] % cluster[along] or math.prod(cluster[along + 1 :]) > 1:
        raise Unrewritable("the kernel's clusters span the batch dimension")
    for function in functions:
        if function.is_entry and function is not entry:
            raise Unrewritable("the kernel launches another")
        if not function.blocks and "malloc" in function.name:
            raise Unrewritable(
                "the kernel calls `malloc` or `new`, whose heap the examples would share",
                "Give it a jk.scratch buffer in their place.",
            )
        if any(each.opcode == "clusterlaunchcontrol" for each in function.instructions):
            raise Unrewritable("the kernel takes over other blocks with `clusterlaunchcontrol`")


def _real_block(code: Builder, batch: Batch) -> Register:
    return special(code, f"%ctaid.{'xyz'[batch.dimension]}")


def _seen(batch: Batch) -> dict[str, Seen]:
    grid, cluster, first = batch.grid, batch.cluster, batch.dimension
    clusters = [blocks // size for blocks, size in zip(grid, cluster, strict=True)]

    def block_index(code: Builder, axis: int) -> Operand | None:
        if axis < first:
            return None
        return digit(code, _real_block(code, batch), grid[first:], axis - first)

    def cluster_index(code: Builder, axis: int) -> Operand | None:
        index = block_index(code, axis)
        return quotient(code, index, cluster[axis]) if isinstance(index, Register) else index

    return {
        "%ctaid": block_index,
        "%clusterid": cluster_index,
        "%nctaid": lambda _, axis: None if axis < first else grid[axis],
        "%nclusterid": lambda _, axis: None if axis < first else clusters[axis],
    }


def reciprocal(size: int) -> int:
    """Stands in for a division by a level's size, which is slow beside a small kernel."""
    return (2**64 - 1) // size


def _unravelled(code: Builder, example: Register, divisors: list[Register]) -> list[Register]:
    """The example's index on each level, outermost first."""
    indices = [example]
    for size, inverse in zip(divisors[-2::-2], divisors[::-2], strict=True):
        outer = code.value(64, "mul.hi.u64", indices[0], inverse)  # The quotient, or one less.
        inner = code.value(64, "sub.s64", indices[0], code.value(64, "mul.lo.s64", outer, size))
        is_short = code.value(1, "setp.ge.u64", inner, size)
        code.emit("add.s64", outer, outer, 1, guard=is_short)
        code.emit("sub.s64", inner, inner, size, guard=is_short)
        indices[:1] = outer, inner
    return indices


def _moved(
    code: Builder,
    parameters: tuple[Variable, ...],
    batch: Batch,
    indices: list[Register],
    strides: Iterator[Register],
) -> list[Patch]:
    patches = []
    for parameter, offset in batch.pointers:
        pointer = read_parameter(code, parameters[parameter], offset, 8)
        for index in indices:
            pointer = code.value(64, "mad.lo.s64", index, next(strides), pointer)
        patches.append(Patch(parameters[parameter], offset, 8, pointer))
    return patches
