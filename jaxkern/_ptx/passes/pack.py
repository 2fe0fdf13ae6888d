"""Runs several consecutive blocks of a grid along x in one real block, side by side.

A GPU starts blocks at a fixed rate, which is all that small ones wait for. With 64 blocks of 4
threads in a real block of 256:

    mov.u32 %b, %ctaid.x;               div.u32 %slot, %tid.x, 4;
                                        mad.lo.u32 %b, %ctaid.x, 64, %slot;
    mov.u32 %t, %tid.x;                 rem.u32 %t, %tid.x, 4;
    mov.u32 %p, row;                    mad.lo.u32 %p, %slot, 16, row;   // shared, 64 times as long
    bar.sync 0;                         bar.warp.sync %four_lanes;

`packing.footprint` says whether that keeps the kernel's meaning. The kernel must not read
`%nctaid.x`, and must end by itself in the blocks past its last: `fold_batch` sees to both.
"""

from jaxkern._ptx import ir, opcodes
from jaxkern._ptx.builder import Builder, rebuilt
from jaxkern._ptx.flow import reachable
from jaxkern._ptx.idle import is_plain_barrier
from jaxkern._ptx.packing import (
    SIZE_DIRECTIVES,
    WARP,
    Footprint,
    alignment,
    shared_variables,
    stride,
)
from jaxkern._ptx.passes.kernel import Unrewritable
from jaxkern._ptx.passes.specials import Seen, digit, quotient, special, with_specials


def pack_blocks(module: ir.Module, symbol: str, each: Footprint, count: int) -> ir.Module:
    """The real block then has `count * each.width` threads along x."""
    functions, variables = reachable(module, module.entry(symbol))
    outer = {variable.name: variable for variable in shared_variables((), variables)}
    packed = (_packed(function, outer, each, count) for function in functions if function.blocks)
    module = module.with_functions(*packed)
    return module.with_items(
        _widened(item, each, count)
        if isinstance(item, ir.Variable) and item.name in outer
        else item
        for item in module.items
    )


def _packed(
    function: ir.Function, outer: dict[str, ir.Variable], each: Footprint, count: int
) -> ir.Function:
    arrays = {name: outer[name] for name in outer.keys() - function.own_names()}
    arrays |= {variable.name: variable for variable in shared_variables([function], ())}

    def replace(code: Builder, instruction: ir.Instruction) -> None:
        if is_plain_barrier(instruction):
            _synchronise(code, instruction.guard, each.width)
            return
        if instruction.opcode in ("bra", "brx", "call", "ret"):  # A warp now holds several blocks.
            modifiers = tuple(name for name in instruction.modifiers if name != "uni")
            instruction = instruction._replace(modifiers=modifiers)
        code.add(_in_own_copy(code, instruction, arrays, each) if arrays else instruction)

    prologue = Builder()
    if function.is_entry and each.threads < each.width:
        is_spare = prologue.value(1, "setp.ge.u32", _thread(prologue, each.width), each.threads)
        prologue.emit("ret", guard=is_spare)
    function = rebuilt(with_specials(function, _seen(each, count)), replace, prologue)
    return function._replace(
        variables=tuple(_widened(variable, each, count) for variable in function.variables),
        directives=tuple(d for d in function.directives if d.name not in SIZE_DIRECTIVES),
    )


def _slot(code: Builder, width: int) -> ir.Register:
    """Which of the real block's blocks this thread is in."""
    return quotient(code, special(code, "%tid.x"), width)


def _thread(code: Builder, width: int) -> ir.Register:
    return code.value(32, "rem.u32", special(code, "%tid.x"), width)


def _seen(each: Footprint, count: int) -> dict[str, Seen]:
    def block_index(code: Builder, axis: int) -> ir.Operand | None:
        if axis:
            return None
        real = special(code, "%ctaid.x")
        return code.value(32, "mad.lo.u32", real, count, _slot(code, each.width))

    return {
        "%ctaid": block_index,
        "%tid": lambda code, axis: digit(code, _thread(code, each.width), each.shape, axis),
        "%ntid": lambda _, axis: each.block[axis],
        "%dynamic_smem_size": lambda *_: each.dynamic_shared,
    }


def _synchronise(code: Builder, guard: ir.Guard | None, width: int) -> None:
    """`__syncthreads()` for one block. Both forms count threads that have ended as having come."""
    if width > WARP:
        # A barrier of its own, with a count, would wait for ever for a warp that has ended. So the
        # blocks meet at one: the nth barrier of each is the nth of all. They may come to it at
        # different places, which `bar.sync` does not allow.
        code.emit("barrier.sync", 0, guard=guard)
        return
    lanes: ir.Operand = 2**width - 1
    if width < WARP:
        first = code.value(32, "and.b32", special(code, "%tid.x"), WARP - width)
        lanes = code.value(32, "shl.b32", lanes, first)
    code.emit("bar.warp.sync", lanes, guard=guard)


def _widened(variable: ir.Variable, each: Footprint, count: int) -> ir.Variable:
    if variable.space != "shared":
        return variable
    align = alignment(variable, variable.size or each.dynamic_shared, each.width)
    if not variable.size:
        return variable._replace(align=align)
    size = count * stride(variable, variable.size, each.width)
    return variable._replace(type="b8", lanes=1, shape=(size,), align=align)


def _in_own_copy(
    code: Builder, instruction: ir.Instruction, arrays: dict[str, ir.Variable], each: Footprint
) -> ir.Instruction:
    """The instruction with the address of this block's copy for each shared variable."""

    def change(leaf: ir.Register | ir.Name) -> ir.Operand:
        if isinstance(leaf, ir.Register) or leaf.name not in arrays:
            return leaf
        variable, bits = arrays[leaf.name], _address_bits(instruction)
        step = stride(variable, variable.size, each.width) if variable.size else each.dynamic_stride
        start, slot = code.value(bits, f"mov.u{bits}", leaf), _slot(code, each.width)
        return code.value(bits, f"mad.{'lo' if bits == 32 else 'wide'}.u32", slot, step, start)

    return instruction.renamed(change)


def _address_bits(instruction: ir.Instruction) -> int:
    """The width in which the instruction takes the address of a shared variable that it names."""
    is_shared = opcodes.space(instruction) == "shared"
    if instruction.opcode == "mov" or (instruction.opcode == "cvta" and is_shared):
        if isinstance(instruction.operands[1], ir.Name) and "to" not in instruction.modifiers:
            return 8 * opcodes.access(instruction)[0]
    elif is_shared and not any(isinstance(x, ir.Element | ir.Name) for x in instruction.operands):
        return 32
    raise Unrewritable(f"`{instruction.spelling}` names a shared variable")
