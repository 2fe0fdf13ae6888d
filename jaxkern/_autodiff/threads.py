"""How threads relate: which values they share, and which places each has to itself."""

from __future__ import annotations

import collections
import enum
import functools
import math
from typing import NamedTuple

from jaxkern._autodiff import tree
from jaxkern._autodiff.digits import Digits
from jaxkern._autodiff.linear import Atom, Context, Integers, Linear
from jaxkern._autodiff.tree import If, Loop, Node, Routine
from jaxkern._ptx import ir, opcodes
from jaxkern._ptx.ir import Instruction, Register
from jaxkern._ptx.opcodes import Effect

_MOST_COMPARED = 256  # accesses of one memory, which are compared in pairs


class Spread(enum.IntEnum):
    """Among which threads a value is the same."""

    BLOCK = 0
    WARP = 1
    THREAD = 2


class Site(NamedTuple):
    """The offsets from `low` to `high` that leave `residue` when divided by `modulus`."""

    group: int
    low: int
    high: int
    modulus: int
    residue: int

    def shifted(self, more: int) -> Site:
        residue = (self.residue + more) % self.modulus
        return Site(self.group, self.low + more, self.high + more, self.modulus, residue)

    def meets(self, other: Site, size: int = 1, other_size: int = 1) -> bool:
        """Whether so many bytes from here may overlap so many from there."""
        if self.group != other.group or self.low >= other.high + other_size:
            return False
        modulus = math.gcd(self.modulus, other.modulus)
        gap = (other.residue - self.residue) % modulus
        return other.low < self.high + size and (gap < size or modulus - gap < other_size)


def size_of(access: Instruction) -> int:
    return math.prod(opcodes.access(access))


class Threads:
    def __init__(self, routine: Routine) -> None:
        self.routine, self.integers = routine, Integers(routine)
        self.accesses: dict[str, list[Instruction]] = collections.defaultdict(list)
        for instruction in tree.instructions(routine.body):
            if memory := tree.memory_of(instruction):
                self.accesses[memory].append(instruction)
        self._sites: dict[int, Site] = {}

    def context(self, node: Node) -> Context:
        return self.integers.contexts[id(node)]

    def offset(self, access: Instruction) -> Linear:
        place = tree.element(access)
        assert place is not None
        return self.integers.form(place.at.base, self.context(access)).shifted(place.at.offset)

    def site(self, access: Instruction) -> Site:
        """Where it may start. It is taken to be aligned and in bounds, as the kernel must be."""
        if id(access) not in self._sites:
            place, form, at = tree.element(access), self.offset(access), self.context(access)
            assert place is not None
            size, last = size_of(access), self.routine.memories[place.array.name].size
            low, high = self.integers.lower(form, at), self.integers.upper(form, at)
            if high - low >= 2**31:  # It may wrap, and then only the low bits are known.
                low, high, form = 0, last, form.plus(Linear({None: 2**31}))
            modulus, residue = form.modulus or 2**40, form.constant
            if modulus % size:
                modulus, residue = size, 0
            self._sites[id(access)] = Site(
                place.array.offset, max(low, 0), min(high, last - size), modulus, residue % modulus
            )
        return self._sites[id(access)]

    # Values

    @functools.cached_property
    def _spreads(self) -> dict[Atom, Spread]:
        rows = Spread.THREAD if self.routine.block[0] % 32 else Spread.WARP
        found: dict[Atom, Spread] = {"lane": Spread.THREAD, "tid.x": Spread.THREAD}
        found |= {"warp": Spread.WARP, "tid.y": rows, "tid.z": rows}
        nodes, changed = list(tree.walk(self.routine.body)), True
        while changed:
            changed = False
            for node in nodes:
                for atom, spread in self._spread_of(node, found):
                    changed |= spread > found.get(atom, Spread.BLOCK)
                    found[atom] = max(spread, found.get(atom, Spread.BLOCK))
        return found

    def _spread_of(self, node: Node, found: dict[Atom, Spread]) -> list[tuple[Atom, Spread]]:
        def widest(atoms: list[Atom]) -> Spread:
            own = (atom[0] if type(atom) is tuple else atom for atom in atoms)
            return max((found.get(atom, Spread.BLOCK) for atom in own), default=Spread.BLOCK)

        if isinstance(node, If):
            return [(node, widest([node.condition]))]
        if isinstance(node, Loop):
            carried = [(each.register, widest([node.again, *each[1:]])) for each in node.carried]
            return [(node, widest([node.again])), *carried]
        at, results, memory = self.context(node), opcodes.writes(node), tree.memory_of(node)
        spread = widest(list(opcodes.reads(node)))
        if node.opcode == "setp" and (compared := self.integers.difference(node, at)):
            spread = widest(list(_without_lane(*compared).terms))
        elif results and results[0] not in (form := self.integers.form(results[0], at)).terms:
            spread = widest(list(form.terms))
        elif Effect.BLOCK in opcodes.effect(node):
            spread = Spread.BLOCK
        elif node.opcode in ("vote", "redux", "activemask"):
            spread = max(Spread.WARP, widest([*at.around, *node.operands[1:][-1:]]))
        elif node.opcode == "ld" and self.routine.memories[memory or ""].space in _COMMON:
            spread = spread if tree.is_pure(node) else max(spread, widest(list(at.around)))
        elif not tree.is_pure(node) or isinstance(node.operands[-1], ir.Name):
            spread = Spread.THREAD
        return [(result, spread) for result in results]

    def spread(self, atom: Atom) -> Spread:
        """Of a register, or of whether a thread takes a branch or goes on with a loop."""
        return self._spreads.get(atom, Spread.BLOCK)

    def is_warp_wide(self, access: Instruction) -> bool:
        """Whether the lanes that run it together all reach one place."""
        place = tree.element(access)
        return place is not None and self.spread(place.at.base) <= Spread.WARP

    def has_whole_warps(self, node: Node) -> bool:
        """Whether all 32 lanes of a warp run it, if one does."""
        is_alike = all(self.spread(each) <= Spread.WARP for each in self.context(node).around)
        return is_alike and math.prod(self.routine.block) % 32 == 0

    # Places

    def _rivals(self, access: Instruction) -> list[Instruction] | None:
        """The accesses that may touch what this one does, itself among them."""
        every, site = self.accesses[tree.memory_of(access) or ""], self.site(access)
        if len(every) > _MOST_COMPARED:
            return None
        size = size_of(access)
        return [x for x in every if x is access or site.meets(self.site(x), size, size_of(x))]

    def _owners(self, access: Instruction) -> list[Atom]:
        """The indices that tell apart the threads which share the memory."""
        space = self.routine.memories[tree.memory_of(access) or ""].space
        indices = self.integers.indices
        return indices if space == "global" else [i for i in indices if "ctaid" not in str(i)]

    def is_alone(self, access: Instruction) -> bool:
        """Whether each place that it touches is touched once in all, by it."""
        loops = [node for node in self.context(access).around if isinstance(node, Loop)]
        rivals = self._rivals(access)
        if rivals is None or len({self.offset(each).constant for each in rivals}) < len(rivals):
            return False
        return self._separates(rivals, self._owners(access) + loops)

    def is_private(self, access: Instruction) -> bool:
        """Whether no other thread touches what this one does."""
        if self.routine.memories[tree.memory_of(access) or ""].space not in _COMMON:
            return True
        rivals = self._rivals(access)
        return rivals is not None and self._separates(rivals, self._owners(access))

    def _separates(self, accesses: list[Instruction], atoms: list[Atom]) -> bool:
        """Whether an offset tells which constant it has, and the value of each of these atoms."""
        forms = list(map(self.offset, accesses))
        if any(form.terms != forms[0].terms for form in forms):
            return False
        contexts = tuple({id(at): at for at in map(self.context, accesses)}.values())
        digits = Digits(self.integers, contexts)
        if digits.span(forms[0]) >= (2**31 if any(map(_is_narrow, accesses)) else 2**62):
            return False
        constants = [form.constant for form in forms]
        told = digits.told(forms[0], max(map(size_of, accesses)), constants)
        return told is not None and all(a in told or not digits.span(Linear({a: 1})) for a in atoms)

    def count(self, access: Instruction) -> int | None:
        """How often it runs in the whole launch, where the guards tell."""
        at = self.context(access)
        if not at.is_exact:
            return None
        free = {*self.integers.indices, *(node for node in at.around if isinstance(node, Loop))}
        groups: dict[frozenset[Atom], list[Linear]] = collections.defaultdict(list)
        guards = list(at.guards)
        for guard in at.guards[::-1]:
            others = [each for each in guards if each is not guard]
            if self.integers.upper(guard, Context(tuple(others))) <= 0:
                guards = others
        for guard in guards:
            groups[frozenset(guard.terms)].append(guard)
        total = 1
        for atoms, own in groups.items():
            if not atoms <= free or (count := self._solutions(own)) is None:
                return None
            total, free = total * count, free - atoms
        return total * math.prod(self.integers.ranges[atom][1] + 1 for atom in free)

    def _solutions(self, guards: list[Linear]) -> int | None:
        """For guards that all bound one number, whose digits are their atoms."""
        digits, size = {atom: abs(factor) for atom, factor in guards[0].terms.items()}, 1
        for atom, factor in sorted(digits.items(), key=lambda term: term[1]):
            if factor != size:
                return None
            size *= self.integers.ranges[atom][1] + 1
        low, high = 0, size - 1
        for guard in guards:
            if guard.terms == digits:
                high = min(high, -guard.constant)
            elif guard.times(-1).terms == digits:
                low = max(low, guard.constant)
            else:
                return None
        return max(high - low + 1, 0)


_COMMON = ("global", "shared", "const", "param")


def _is_narrow(access: Instruction) -> bool:
    place = tree.element(access)
    return bool(place and isinstance(place.at.base, Register) and place.at.base.bits < 64)


def _without_lane(relation: str, form: Linear) -> Linear:
    """Drops the lane from a comparison whose edge lies between two warps, as in `tid < 32`."""
    factor, rest = form.terms.get("lane"), form.without("lane")
    if factor not in (1, -1) or rest.modulus % 32 or relation in ("eq", "ne"):
        return form
    lowest = rest.constant + min(31 * factor, 0)
    edge = 0 if relation in ("lt", "ge") else 1
    return rest if (lowest - edge) % 32 == 0 else form
