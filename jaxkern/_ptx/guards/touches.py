"""The bytes that an instruction touches through each of its addresses."""

import re
from collections.abc import Callable
from typing import NamedTuple

from jaxkern._ptx import ir, opcodes
from jaxkern._ptx.builder import Builder
from jaxkern._ptx.passes.kernel import Unrewritable

READ, WRITE, ATOMIC = range(3)  # as `Attempt::Kind` in csrc/faults.h

_PLAIN = {"ld": READ, "ldu": READ, "st": WRITE, "atom": ATOMIC, "red": ATOMIC}
_HINTS = ("prefetch", "prefetchu", "applypriority", "createpolicy", "discard")  # They never fault.
_HANDLES = ("tex", "tld4", "txq", "suld", "sust", "sured", "suq")
_KNOWN = (*_PLAIN, *_HINTS, *_HANDLES, "cp", "mbarrier", "ldmatrix", "stmatrix", "wmma")
_BY_DESCRIPTOR = ("wgmma", "tcgen05")

IsUsed = Callable[[ir.Operand], bool]


class Touch(NamedTuple):
    address: ir.Address
    space: str | None  # None for a generic address
    kind: int
    size: int
    alignment: int
    element_size: int
    present_size: ir.Register | None = None  # 64 bits, if only the running kernel knows it
    further: ir.Register | None = None  # 64 bits that are added to the address
    is_idle: ir.Register | None = None  # where the thread's address is not used


def check_known(instruction: ir.Instruction) -> None:
    """Raises for an instruction whose accesses cannot be told."""
    opcode, modifiers = instruction.opcode, instruction.modifiers
    if "bulk" in modifiers or "tensormap" in instruction.spelling:
        raise Unrewritable("it uses TMA")
    is_remote_store = opcode in _PLAIN and "async" in modifiers
    is_unknown = opcode not in _KNOWN and opcodes.addresses(instruction)
    if opcode in _BY_DESCRIPTOR or is_remote_store or is_unknown:
        raise Unrewritable(f"it uses `{instruction.spelling}`")


def pointers(instruction: ir.Instruction) -> list[ir.Address]:
    """The addresses to check. Parameters are read in place, and lie in no memory of the user's."""
    if instruction.opcode in (*_HINTS, *_HANDLES) or opcodes.space(instruction) == "param":
        return []
    return [operand for operand in instruction.operands if isinstance(operand, ir.Address)]


def plain(instruction: ir.Instruction, is_used: IsUsed) -> Touch | None:
    """That of a load, a store or an atomic."""
    if instruction.opcode not in _PLAIN or not (found := pointers(instruction)):
        return None
    kind, (element, count) = _PLAIN[instruction.opcode], opcodes.access(instruction)
    size = alignment = element * count
    if kind == READ:
        # The compiler may widen a load over elements that nothing uses, and that need not exist.
        lanes = ir.lanes(instruction.operands[0])
        if len(lanes) == count:
            size = element * max((i + 1 for i, x in enumerate(lanes) if is_used(x)), default=1)
        for pragma in instruction.pragmas:
            if mask := re.fullmatch(r"used_bytes_mask (\w+)", pragma):
                size = min(size, int(mask[1], 0).bit_length() or size)
    return Touch(found[0], opcodes.space(instruction), kind, size, alignment, element)


def touches(code: Builder, instruction: ir.Instruction, is_used: IsUsed) -> list[Touch]:
    """Those of any instruction. What they need is computed in `code`."""
    if touch := plain(instruction, is_used):
        is_swap = "cas" in instruction.modifiers and touch.size <= 4
        return [_swap(code, instruction, touch) if is_swap else touch]
    opcode, space, found = instruction.opcode, opcodes.space(instruction), pointers(instruction)
    if not found:
        return []
    if "mbarrier" in instruction.spelling:
        return [Touch(found[0], space, WRITE, 8, 8, 8)]
    if opcode == "cp":
        return _copy(code, instruction, *found)
    if opcode == "wmma":
        return _tile(code, instruction, found[0])
    # Each of the first lanes gives the address of one row of 16 bytes.
    rows = 8 * next(int(name[1]) for name in instruction.modifiers if name in ("x1", "x2", "x4"))
    is_idle = code.value(1, "setp.ge.u32", code.value(32, "mov.u32", ir.Name("%laneid")), rows)
    kind = READ if opcode == "ldmatrix" else WRITE
    return [Touch(found[0], space, kind, 16, 16, 2, is_idle=is_idle)]


def _swap(code: Builder, swap: ir.Instruction, touch: Touch) -> Touch:
    """An atomic on a byte is written as a swap of the word around it, which may reach past the end
    of an array. So it counts only up to the last byte that it would change."""
    bits = 8 * touch.size
    changed = code.value(bits, f"xor.b{bits}", *swap.operands[2:4])
    wide = code.value(32, "cvt.u32.u16", changed) if bits == 16 else changed
    highest = code.value(32, "bfind.u32", code.value(32, "or.b32", wide, 1))
    size = code.value(32, "add.s32", code.value(32, "shr.u32", highest, 3), 1)
    return touch._replace(present_size=code.value(64, "cvt.u64.u32", size))


def _copy(code: Builder, copy: ir.Instruction, to: ir.Address, source: ir.Address) -> list[Touch]:
    size, *rest = copy.operands[2:]
    assert isinstance(size, int)
    write, read = (
        Touch(to, "shared", WRITE, size, size, size),
        Touch(source, "global", READ, size, size, size),
    )
    # What follows is how many bytes to read, or whether to read none, and then a cache policy.
    if "L2::cache_hint" in copy.modifiers:
        rest = rest[:-1]
    match rest:
        case []:
            return [write, read]
        case [int(count)]:
            return [write, read._replace(size=count)] if count else [write]
        case [ir.Register(type="pred") | ir.Modified() as ignores]:
            return [write, read._replace(is_idle=code.value(1, "mov.pred", ignores))]
    is_idle = code.value(1, "setp.eq.u32", rest[0], 0)
    return [
        write,
        read._replace(present_size=code.value(64, "cvt.u64.u32", rest[0]), is_idle=is_idle),
    ]


def _tile(code: Builder, instruction: ir.Instruction, address: ir.Address) -> list[Touch]:
    """The first and the last element of a matrix that a warp loads or stores."""
    modifiers = instruction.modifiers
    shape = next(filter(None, (re.fullmatch(r"m(\d+)n(\d+)k(\d+)", name) for name in modifiers)))
    m, n, k = map(int, shape.groups())
    rows, columns = (m, k) if "a" in modifiers else (k, n) if "b" in modifiers else (m, n)
    lines, length = (columns, rows) if "col" in modifiers else (rows, columns)
    bits = next(
        int(x[1]) for name in modifiers if (x := re.fullmatch(r"(?:[bsuf]|[bt]f)(\d+)", name))
    )
    stride = instruction.operands[2] if len(instruction.operands) > 2 else length
    wide = code.value(64, "mul.wide.s32", code.value(32, "mov.b32", stride), (lines - 1) * bits)
    size = max(bits // 8, 1)
    last = code.value(64, "add.s64", code.value(64, "shr.s64", wide, 3), length * bits // 8 - size)
    kind = READ if "load" in modifiers else WRITE
    first = Touch(address, opcodes.space(instruction), kind, size, max(size, 4), size)
    return [first, first._replace(alignment=1, further=last)]
