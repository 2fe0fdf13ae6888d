"""The one table of what each opcode reads, writes and touches.

An opcode that it lacks is `UNKNOWN`: it may read and write all its operands and any memory. An
analysis must then give its safe answer, and the printer passes it through.
"""

import enum
from collections.abc import Iterator
from typing import NamedTuple

from jaxkern._ptx.ir import (
    SINK,
    TYPE_SIZES,
    Address,
    Element,
    Group,
    Instruction,
    Modified,
    Pair,
    Register,
    Vector,
    leaves,
)


class Effect(enum.Flag):
    NONE = 0
    LOADS = enum.auto()  # through its last address
    STORES = enum.auto()  # through its first address
    WARP = enum.auto()  # It meets other lanes, or asks about them.
    BLOCK = enum.auto()  # It waits for other threads of its block or cluster.
    ORDERS = enum.auto()  # It orders memory accesses, or completes asynchronous ones.
    JUMPS = enum.auto()  # It ends a basic block.
    CALLS = enum.auto()
    CARRY = enum.auto()  # It reads or writes the carry flag.
    OTHER = enum.auto()  # It has a state or an effect that none of these describes.
    ANY = LOADS | STORES | WARP | BLOCK | ORDERS | CALLS | CARRY | OTHER


class Opcode(NamedTuple):
    has_result: bool  # Whether its first operand is written, unless that is an address.
    effect: Effect = Effect.NONE
    updates: bool = False  # Whether it reads its result too.


_E = Effect
_PLAIN = Opcode(True)
_GROUPS = {
    _PLAIN: """
        abs add and bfe bfi bfind bmsk brev clmad clz cnot copysign cos createpolicy cvt cvta div
        dp2a dp4a ex2 fma fns getctarank isspacep istypep lg2 lop3 mad mad24 mapa max min mov mul
        mul24 neg not or popc prmt rcp rem rsqrt sad selp set setp shf shl shr sin slct sqrt sub
        szext tanh testp xor vabsdiff vadd vmad vmax vmin vset vshl vshr vsub vabsdiff2 vadd2
        vavrg2 vmax2 vmin2 vset2 vsub2 vabsdiff4 vadd4 vavrg4 vmax4 vmin4 vset4 vsub4
        """,
    Opcode(True, _E.CARRY): "addc madc subc",
    Opcode(True, _E.LOADS): "ld ldu suld suq tex tld4 txq multimem.ld_reduce",
    Opcode(False, _E.STORES): "st sust multimem.st discard",
    Opcode(True, _E.LOADS | _E.STORES): "atom",
    Opcode(False, _E.LOADS | _E.STORES): "red sured multimem.red",
    Opcode(False, _E.LOADS | _E.STORES | _E.ORDERS): "cp",
    Opcode(False, _E.STORES | _E.ORDERS): "tensormap",
    Opcode(False): "applypriority prefetch prefetchu",
    Opcode(True, _E.WARP): "activemask elect match mma movmatrix redux shfl vote wmma.mma",
    Opcode(True, _E.WARP | _E.LOADS): "ldmatrix wmma.load",
    Opcode(False, _E.WARP | _E.STORES): "stmatrix wmma.store",
    Opcode(False, _E.WARP | _E.ORDERS): "bar.warp",
    Opcode(False, _E.BLOCK | _E.ORDERS): "bar barrier",
    Opcode(True, _E.BLOCK | _E.ORDERS): "bar.red barrier.red",
    Opcode(True, _E.BLOCK | _E.ORDERS | _E.LOADS | _E.STORES): "mbarrier",
    Opcode(False, _E.ORDERS): "fence membar griddepcontrol",
    Opcode(False, _E.JUMPS): "bra brx exit ret trap",
    Opcode(True, _E.ANY): "call",
    Opcode(True, _E.OTHER): "alloca stacksave",
    Opcode(False, _E.OTHER): "brkpt nanosleep pmevent setmaxnreg stackrestore",
    Opcode(True, _E.ANY & ~_E.CALLS, updates=True): "clusterlaunchcontrol tcgen05 wgmma",
}
# These are no PTX. Derivatives and guards use them, and expand them before anything is printed.
_STAND_INS = {
    "jk": _PLAIN,
    "jk.gather": Opcode(True, _E.WARP),
    "jk.finish": Opcode(False, _E.OTHER),
    "jk.report": Opcode(False, _E.OTHER),
    "jk.refuse": Opcode(True, _E.OTHER),
    "jk.heap": Opcode(True, _E.OTHER),
    **dict.fromkeys(("jk.fault", "jk.free", "jk.enter", "jk.leave"), Opcode(False, _E.OTHER)),
}
_TABLE: dict[str, Opcode] = {
    name: opcode for opcode, names in _GROUPS.items() for name in names.split()
} | _STAND_INS
UNKNOWN = Opcode(True, Effect.ANY, updates=True)

_LANES = {"v2": 2, "v4": 4, "v8": 8}
_SPACES = ("param", "global", "shared", "local", "const")
_described: dict[tuple[str, tuple[str, ...]], Opcode] = {}


def describe(instruction: Instruction) -> Opcode:
    key = instruction[:2]
    if key not in _described:
        name, modifiers = key
        qualified = (_TABLE.get(f"{name}.{modifier}") for modifier in modifiers)
        found = next(filter(None, qualified), None) or _TABLE.get(name, UNKNOWN)
        if "cc" in modifiers:
            found = found._replace(effect=found.effect | Effect.CARRY)
        _described[key] = found
    return _described[key]


def effect(instruction: Instruction) -> Effect:
    return describe(instruction).effect


def has_result(instruction: Instruction) -> bool:
    """Whether the first operand is written."""
    if not instruction.operands:
        return False
    first = instruction.operands[0]
    if instruction.opcode == "call":
        return isinstance(first, Group)
    if isinstance(first, Register | Vector | Pair | Modified) or first == SINK:
        return describe(instruction).has_result
    return False


def first_source(instruction: Instruction) -> int:
    """The position of the first operand that is read."""
    opcode = describe(instruction)
    if opcode is _PLAIN and instruction.operands and type(instruction.operands[0]) is Register:
        return 1
    if opcode.updates or not has_result(instruction):
        return 0
    return 0 if isinstance(instruction.operands[0], Modified) else 1  # `v.x` keeps the rest of `v`.


def writes(instruction: Instruction) -> list[Register]:
    if not has_result(instruction):
        return []
    first = instruction.operands[0]
    if isinstance(first, Register):
        return [first]
    return [leaf for leaf in leaves(first) if isinstance(leaf, Register)]


def reads(instruction: Instruction) -> Iterator[Register]:
    """With the guard."""
    for operand in (*instruction.operands[first_source(instruction) :], instruction.guard):
        if isinstance(operand, Register):
            yield operand
        elif isinstance(operand, tuple):
            yield from (leaf for leaf in leaves(operand) if isinstance(leaf, Register))


def addresses(instruction: Instruction) -> list[int]:
    """The positions of the operands that are addresses."""
    return [i for i, x in enumerate(instruction.operands) if isinstance(x, Address | Element)]


def stores_through(instruction: Instruction, position: int) -> bool:
    """Whether the memory at that operand, which is an address, may be written."""
    if Effect.STORES not in effect(instruction):
        return False
    # A copy has its destination first, then its source, and then perhaps a barrier.
    return instruction.opcode != "cp" or position != 1


def space(instruction: Instruction) -> str | None:
    """The first state space that the instruction names."""
    for modifier in instruction.modifiers:
        name = modifier.partition("::")[0]
        if name in _SPACES:
            return name
    return None


def types(instruction: Instruction) -> list[str]:
    """The types that the instruction names. That of a conversion's result comes first."""
    return [name for name in instruction.modifiers if name in TYPE_SIZES]


def access(instruction: Instruction) -> tuple[int, int]:
    """The bytes in one element of a load, store or atomic, and the number of elements."""
    lanes = [_LANES[name] for name in instruction.modifiers if name in _LANES]
    return max(map(TYPE_SIZES.__getitem__, types(instruction)), default=16), max(lanes, default=1)
