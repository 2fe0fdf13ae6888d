"""Which memory a pointer belongs to: a variable, or a buffer whose address is in a parameter.

A register may hold any of a set of sums of addresses, such as `x`, or `x - y` on the way to
`y + (x - y)`. The empty sum is a plain number. Order is ignored, so answers err towards more.
"""

from collections import Counter, defaultdict
from collections.abc import Iterable, Mapping
from typing import NamedTuple

from jaxkern._ptx import ir, opcodes

UNKNOWN = "?"
"""Stands for the memory of a pointer that the kernel did not get from a name or a slot."""

_Sum = tuple[tuple[str, int], ...]
_NUMBER: frozenset[_Sum] = frozenset([()])
_FOREIGN: frozenset[_Sum] = frozenset([((UNKNOWN, 1),)])
_MOST_SUMS = 64
# The operands whose address a result may still be, or be a part of.
_COPIES = {"mov": (1,), "cvt": (1,), "cvta": (1,), "shfl": (1,), "selp": (1, 2)}
_MASKS = {"shl": (1,), "shr": (1,), "bfe": (1,)} | dict.fromkeys(
    ("and", "or", "xor", "bfi", "prmt", "min", "max"), (1, 2)
)


class Pointee(NamedTuple):
    """The memory whose address a parameter holds at `offset`."""

    offset: int
    memory: str


class Pointers:
    """Of a function without calls. `slots` says what each parameter points to, by its name.

    `own` names the memories that start out with no address in them.
    """

    def __init__(
        self, function: ir.Function, slots: Mapping[str, Iterable[Pointee]], own: set[str]
    ) -> None:
        self._slots, self._own = slots, own
        self._sums: dict[ir.Register | str, frozenset[_Sum]] = defaultdict(frozenset)
        self._changed = True
        instructions = list(function.instructions)
        while self._changed:
            self._changed = False
            for instruction in instructions:
                self._visit(instruction)

    def memories(self, address: ir.Address) -> list[str]:
        """Those that an access may reach. None if it is no pointer at all."""
        sums = self._of(address.base)
        return sorted(each[0][0] for each in sums if len(each) == 1 and each[0][1] == 1)

    def _of(self, operand: ir.Operand | None) -> frozenset[_Sum]:
        if isinstance(operand, ir.Register):
            return self._sums[operand]
        if isinstance(operand, ir.Name) and not operand.name.startswith("%"):
            return frozenset([((operand.name, 1),)])
        if isinstance(operand, ir.Vector):
            return frozenset().union(*map(self._of, operand.items))
        return _NUMBER

    def _add(self, key: ir.Register | str, sums: frozenset[_Sum]) -> None:
        if not sums <= self._sums[key] and len(self._sums[key]) <= _MOST_SUMS:
            self._sums[key] |= sums
            if len(self._sums[key]) > _MOST_SUMS:
                self._sums[key] |= _FOREIGN
            self._changed = True

    def _visit(self, instruction: ir.Instruction) -> None:
        match instruction.opcode, instruction.operands:
            case "ld" | "ldu", (result, ir.Address() as address, *_):
                size = opcodes.access(instruction)[0]
                for lane, item in enumerate(ir.lanes(result)):
                    if isinstance(item, ir.Register):
                        self._add(item, self._loaded(address, lane * size, size))
            case "st", (ir.Address() as address, value, *_):
                for memory in self.memories(address):
                    self._add(memory, self._of(value))
            case _:
                for register in opcodes.writes(instruction):
                    is_wide = register.bits >= 32 or instruction.opcode == "mov"
                    self._add(register, self._computed(instruction) if is_wide else _NUMBER)

    def _loaded(self, address: ir.Address, offset: int, size: int) -> frozenset[_Sum]:
        found: set[_Sum] = set()
        start, is_direct = address.offset + offset, isinstance(address.base, ir.Name)
        for memory in self.memories(address):
            held = {
                ((slot.memory, 1),)
                for slot in self._slots.get(memory, ())
                if not is_direct or start - 8 < slot.offset < start + size
            }
            found |= held | self._sums[memory]
            if not held:
                found |= _FOREIGN if size >= 8 and memory not in self._own else _NUMBER
        return frozenset(found)

    def _computed(self, instruction: ir.Instruction) -> frozenset[_Sum]:
        opcode, operands = instruction.opcode, instruction.operands
        if opcodes.describe(instruction).effect & ~(opcodes.Effect.WARP | opcodes.Effect.CARRY):
            return _FOREIGN
        if any(name[0] == "f" for name in opcodes.types(instruction)) and opcode not in _COPIES:
            return _NUMBER
        if opcode in ("add", "sub") and len(operands) == 3:
            return _combined(self._of(operands[1]), self._of(operands[2]), opcode == "sub")
        if opcode in ("neg", "not"):
            return _combined(_NUMBER, self._of(operands[-1]), True)
        positions = (3,) if opcode == "mad" else _COPIES.get(opcode) or _MASKS.get(opcode, ())
        found = frozenset().union(*(self._of(operands[i]) for i in positions if i < len(operands)))
        return found if opcode in _COPIES or opcode == "mad" else found | _NUMBER


def _combined(left: frozenset[_Sum], right: frozenset[_Sum], subtracts: bool) -> frozenset[_Sum]:
    if right == _NUMBER:
        return left
    found = set()
    for a in left:
        for b in right:
            terms = Counter(dict(a))
            (terms.subtract if subtracts else terms.update)(dict(b))
            # A loaded number is an offset if it meets an address, and may be an address if not.
            if terms.pop(UNKNOWN, None) is not None and not any(terms.values()):
                terms[UNKNOWN] = 1
            kept = tuple(sorted(item for item in terms.items() if item[1]))
            if len(kept) <= 3 and all(abs(count) == 1 for _, count in kept):
                found.add(kept)
    return frozenset(found)
