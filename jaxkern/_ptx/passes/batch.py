"""Makes one launch run a whole batch, along a grid dimension that the kernel still sees as 1 wide.

    ld.param.u64 %x, [x];               mov.u32 %example, %ctaid.y;
                                        mad.lo.s64 %x, %example, %stride, %start;
    mov.u32 %r, %ctaid.y;               mov.u32 %r, 0;

The new parameters are 8 bytes each, and follow the old ones in this order:

1. the size of each level but the outermost;
2. for each pointer that moves, its stride in bytes on each level, outermost first;
3. the row-major index of the launch's first example.
"""

from typing import NamedTuple

from jaxkern._ptx.analysis import extent, may_write_variables
from jaxkern._ptx.builder import Builder
from jaxkern._ptx.flow import reachable
from jaxkern._ptx.ir import Function, Instruction, Module, Name, Operand, Register, Variable
from jaxkern._ptx.passes.kernel import Unrewritable, with_parameters
from jaxkern._ptx.passes.parameters import Patch, patched, read_parameter

_SEEN = {"%ctaid": 0, "%clusterid": 0, "%nctaid": 1, "%nclusterid": 1}  # along the batch
_SELECTORS = (("x", "r"), ("y", "g"), ("z", "b"))


class Batch(NamedTuple):
    """Nested batch axes, folded into a grid dimension."""

    dimension: int
    levels: int
    pointers: tuple[tuple[int, int], ...]  # Those that move: a parameter and a byte offset in it.


def fold_batch(module: Module, symbol: str, batch: Batch) -> Module:
    entry = module.entry(symbol)
    if may_write_variables(module, symbol):
        raise Unrewritable("the kernel may write a variable, which the examples would share")
    cluster = extent(entry, "reqnctapercluster")
    if cluster and cluster[batch.dimension] > 1:
        raise Unrewritable("the kernel's clusters span the batch dimension")
    functions = reachable(module, entry)[0]
    if any(function.is_entry and function is not entry for function in functions):
        raise Unrewritable("the kernel launches another")
    module = module.with_functions(*(_hidden(f, batch.dimension) for f in functions))
    count = batch.levels * (1 + len(batch.pointers))
    entry, added = with_parameters(module, module.entry(symbol), count)
    code = Builder()
    patches = _move_pointers(code, entry.parameters, added, batch)
    return module.with_functions(patched(module, entry, code, patches))


def _hidden(function: Function, dimension: int) -> Function:
    def seen(leaf: Register | Name) -> Operand:
        name, _, selector = leaf.name.partition(".")
        if isinstance(leaf, Register) or name not in _SEEN:
            return leaf
        if not selector:
            raise Unrewritable(f"the kernel reads `{name}` as a vector")
        return _SEEN[name] if selector in _SELECTORS[dimension] else leaf

    def hide(instruction: Instruction) -> Instruction:
        if instruction.opcode == "clusterlaunchcontrol":
            raise Unrewritable("the kernel takes over other blocks with `clusterlaunchcontrol`")
        # Only these may read a special register.
        return instruction.renamed(seen) if instruction.opcode in ("mov", "cvt") else instruction

    blocks = (b._replace(instructions=tuple(map(hide, b.instructions))) for b in function.blocks)
    return function._replace(blocks=tuple(blocks))


def _move_pointers(
    code: Builder, parameters: tuple[Variable, ...], own: list[Variable], batch: Batch
) -> list[Patch]:
    values = [read_parameter(code, parameter, 0, 8) for parameter in own]
    sizes, strides = values[: batch.levels - 1], iter(values[batch.levels - 1 : -1])
    block = code.value(32, "mov.u32", Name(f"%ctaid.{'xyz'[batch.dimension]}"))
    indices = [code.value(64, "add.s64", code.value(64, "cvt.u64.u32", block), values[-1])]
    for size in reversed(sizes):
        outer = code.value(64, "div.u64", indices[0], size)
        inner = code.value(64, "sub.s64", indices[0], code.value(64, "mul.lo.s64", outer, size))
        indices[:1] = outer, inner
    patches = []
    for parameter, offset in batch.pointers:
        pointer = read_parameter(code, parameters[parameter], offset, 8)
        for index in indices:
            pointer = code.value(64, "mad.lo.s64", index, next(strides), pointer)
        patches.append(Patch(parameters[parameter], offset, 8, pointer))
    return patches
