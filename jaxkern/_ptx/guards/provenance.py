"""Which region each pointer came from.

Arrays lie side by side, so an index that leaves `x` may land in `y`. An access must therefore be
held to the region that its pointer was made from, and not to any. Each register gets a set of
origins. Where that has several, as after `p = c ? x : y`, a tag beside the register says which:

    selp.b64 %p, %x, %y, %c;            selp.b32 %tag, 0, 1, %c;
                                        selp.b64 %p, %x, %y, %c;

Memory has no tags. But where only the starts of regions are stored in it, as in `{x, y}[i]`, the
value of a loaded pointer shows its region. Any other that went through memory, or through
arithmetic that is not followed here, is loose: it may reach any region. So a doubt makes the check
weaker, and never raises a false alarm.
"""

import collections
import functools
from collections.abc import Callable, Iterable

from jaxkern._ptx import ir, opcodes
from jaxkern._ptx.builder import Builder, register
from jaxkern._ptx.flow import Flow, derives
from jaxkern._ptx.guards.regions import Regions
from jaxkern._ptx.opcodes import Effect

# The origins that are no region's number. Of two, the lower is the more doubtful.
NUMBER = -1  # It leaves a pointer in its region when it is added.
LOADED = -2  # a number, or a pointer that was stored
MIXED = -3  # made from addresses in another way, such as `x - y`
FOREIGN = -4  # an address of memory whose size is not known here
LOOSE = 4095  # the tag of all these

Origins = frozenset[int]
_NUMBER = frozenset([NUMBER])
_COPIES = ("mov", "cvt", "cvta", "mapa")
_LOW_BITS = 2**20  # A mask below this takes an address's alignment, and drops the address.
_FOREIGN_NAMES = ("%envreg", "%reserved_smem")


class Anchors:
    """The registers that hold a fixed offset from a name, or from the address in a parameter."""

    def __init__(self, flow: Flow) -> None:
        self._definitions = flow.definitions

    def of(self, operand: ir.Operand | None) -> tuple[str | tuple[str, int], int] | None:
        offset = 0
        for _ in range(32):
            if isinstance(operand, ir.Address):
                offset, operand = offset + operand.offset, operand.base
            if isinstance(operand, ir.Name):
                return operand.name, offset + operand.offset
            found = self._definitions.get(operand, ()) if isinstance(operand, ir.Register) else ()
            if len(found) != 1 or not isinstance(found[0].operands[0], ir.Register):
                return None
            match found[0].spelling, found[0].operands[1:]:
                case "add.s64" | "add.u64" | "add.s32", (source, int(added)):
                    operand, offset = source, offset + added
                case "ld.param.u64" | "ld.param.b64", (ir.Address() as address,):
                    slot = self.of(address)
                    return (
                        ((slot[0], slot[1]), offset) if slot and isinstance(slot[0], str) else None
                    )
                case _, (source,) if found[0].opcode in ("mov", "cvta"):
                    operand = source
                case _:
                    return None
        return None


class Provenance:
    """Of a kernel whose calls are inlined."""

    def __init__(self, module: ir.Module, entry: ir.Function, regions: Regions) -> None:
        self.regions, self._flow = regions, Flow(entry)
        self.anchors = Anchors(self._flow)
        self._parameters = {p.name: (p, index) for index, p in enumerate(entry.parameters)}
        self._foreign = module.variables.keys() - regions.by_name.keys()
        self._origins: dict[ir.Register, Origins] = collections.defaultdict(frozenset)
        # What is stored in each region, and under LOOSE what may be stored in any.
        self._stored: dict[int, set[int]] = collections.defaultdict(set)
        self._tags: dict[ir.Register, ir.Register] = {}
        # The parameters that each register may hold an address in.
        self._inside: dict[ir.Register | str, list[str]] = collections.defaultdict(list)
        for name in self._parameters:
            self._inside[name].append(name)
            for each in self._made_from([name]):
                self._inside[each].append(name)
        instructions = list(entry.instructions)
        while sum(map(self._visit, instructions)):
            pass
        mapped = [r for each in instructions if each.opcode == "mapa" for r in opcodes.writes(each)]
        self.remote = {*mapped, *self._made_from(mapped)}
        """The registers that may point into another block of the cluster."""
        allocates = any(each.spelling in ("jk.block", "jk.heap") for each in instructions)
        self.is_open = bool(mapped) or allocates or any(FOREIGN in x for x in self._stored.values())
        """Whether a loose pointer may rightly reach memory that is in no region."""

    def _made_from(self, sources: Iterable[ir.Register | str]) -> set[ir.Register]:
        uses = filter(derives, self._flow.follow(sources, derives))
        return {result for use in uses for result in opcodes.writes(use.instruction)}

    def is_used(self, operand: ir.Operand) -> bool:
        return operand != ir.SINK and (
            not isinstance(operand, ir.Register) or operand in self._flow.uses
        )

    def of(self, operand: ir.Operand | None) -> Origins:
        if isinstance(operand, ir.Register):
            return self._origins[operand]
        if isinstance(operand, ir.Name):
            if operand.name.startswith(_FOREIGN_NAMES) or operand.name in self._foreign:
                return frozenset([FOREIGN])
            if operand.name in self._parameters:
                return _NUMBER
            return frozenset([self.regions.by_name.get(operand.name, NUMBER)])
        if isinstance(operand, ir.Modified | ir.Vector):
            return _mixed(map(self.of, ir.leaves(operand)))
        return _NUMBER

    def _visit(self, instruction: ir.Instruction) -> bool:
        """Whether it found something new."""
        is_new = Effect.STORES in opcodes.effect(instruction) and self._store(instruction)
        for result in opcodes.writes(instruction):
            found = self._computed(instruction, result)
            if not found <= self._origins[result]:
                self._origins[result] |= found
                is_new = True
        return is_new

    def _store(self, instruction: ir.Instruction) -> bool:
        addresses = [x for x in instruction.operands if isinstance(x, ir.Address)]
        if not addresses or opcodes.space(instruction) == "param":
            return False
        stored = set()
        for operand in instruction.operands[opcodes.first_source(instruction) :]:
            for value in ir.lanes(operand) if operand not in addresses else ():
                is_start = (anchor := self.anchors.of(value)) is not None and anchor[1] == 0
                stored |= {x if x < 0 or is_start else LOADED for x in self.of(value)} - {NUMBER}
        targets = [self._stored[x if x >= 0 else LOOSE] for x in self.of(addresses[0].base)]
        is_new = not all(stored <= target for target in targets)
        for target in targets:
            target |= stored
        return is_new

    def _computed(self, instruction: ir.Instruction, result: ir.Register) -> Origins:
        opcode, (target, *sources) = instruction.opcode, instruction.operands
        if result.bits < 32 and opcode != "mov":
            return _NUMBER
        if instruction.spelling == "jk.block":
            return frozenset([self.regions.by_block[id(instruction)]])
        if opcode == "ld" and opcodes.space(instruction) == "param":
            return self._from_parameter(instruction, result)
        effect = opcodes.effect(instruction)
        if effect & (Effect.OTHER | Effect.CALLS):
            return frozenset([FOREIGN])
        if Effect.LOADS in effect:
            return self._loaded(instruction) if opcodes.access(instruction)[0] >= 8 else _NUMBER
        if opcode == "cvta" and instruction.modifiers[0] == "param":
            names = self._parameters_behind(sources[0])
            own = frozenset(self.regions.of_parameter(*self._parameters[n]) for n in names)
            return own if len(own) == 1 else own | _NUMBER  # No tag says which.
        found = [self.of(source) for source in sources]
        if target != result:
            return _mixed(found)
        if opcode in _COPIES:
            return found[0]
        if opcode == "selp":
            return found[0] | found[1]
        if any(name[0] == "f" for name in opcodes.types(instruction)):
            return _NUMBER
        return _arithmetic(instruction, found)

    def _loaded(self, load: ir.Instruction) -> Origins:
        address = next((x for x in load.operands if isinstance(x, ir.Address)), ir.Address(None))
        sources, found = self.of(address.base), {NUMBER}
        is_loose = min(sources, default=0) < 0
        for number in range(len(self.regions.all)) if is_loose else sources:
            region = self.regions.all[number]
            if region.is_writable:
                found |= self._stored[number] | self._stored[LOOSE]
            if region.starts_with_addresses:
                found.add(LOADED)
        if min(found) < NUMBER:  # A pointer past the end of one region may equal another's start.
            return frozenset(max(x, MIXED) if x < 0 else LOADED for x in found)
        return frozenset(found)

    def _parameters_behind(self, operand: ir.Operand | None) -> list[str]:
        if isinstance(operand, ir.Name):
            return self._inside.get(operand.name, [])
        return self._inside.get(operand, []) if isinstance(operand, ir.Register) else []

    def _from_parameter(self, load: ir.Instruction, result: ir.Register) -> Origins:
        target, address = load.operands[:2]
        assert isinstance(address, ir.Address)
        size, anchor, slots = (
            opcodes.access(load)[0],
            self.anchors.of(address),
            self.regions.by_slot,
        )
        if anchor is None:
            names = self._parameters_behind(address.base)
            held = [number for (name, _), number in slots.items() if name in names]
            return frozenset([NUMBER, *held]) if size == 8 else _NUMBER
        name, start = anchor
        if name not in self._parameters or result not in ir.lanes(target):
            return _NUMBER  # A pointer that is taken for one is loose.
        start += size * ir.lanes(target).index(result)
        if size == 8 and (name, start) in slots:
            return frozenset([slots[name, start]])  # type: ignore[index]
        is_part = any((name, at) in slots for at in range(start - 7, start + size))
        return frozenset([MIXED]) if is_part else _NUMBER

    def want_tag(self, operand: ir.Operand | None) -> None:
        """Has `update_tags` keep the tag of this register, and of those that it is made from."""
        pending = [operand]
        while pending:
            each = pending.pop()
            if not isinstance(each, ir.Register) or each in self._tags:
                continue
            if _fixed_tag(self._origins[each]) is None:
                self._tags[each] = register(32)
                for definition in self._flow.definitions[each]:
                    pending += self._carriers(definition)

    def tag(self, operand: ir.Operand | None) -> ir.Register | int:
        """The number of the operand's region, or LOOSE."""
        fixed = _fixed_tag(self.of(operand))
        return self._tags[operand] if fixed is None else fixed  # type: ignore[index]

    def start_tags(self, code: Builder) -> None:
        for tag in self._tags.values():
            code.emit("mov.b32", tag, LOOSE)

    def update_tags(self, code: Builder, instruction: ir.Instruction) -> None:
        """To follow the instruction."""
        guard = instruction.guard
        for result in opcodes.writes(instruction):
            if (tag := self._tags.get(result)) is None:
                continue
            origins = self._computed(instruction, result)
            value: ir.Operand | None = _fixed_tag(origins)
            carriers = self._carriers(instruction) if value is None else []
            if len(carriers) == 2:
                value = code.value(
                    32, "selp.b32", *map(self.tag, carriers), instruction.operands[3]
                )
            elif carriers:
                value = self.tag(carriers[0])
            elif value is None and instruction.opcode == "ld":
                value = self._tag_by_address(code, result, origins)
            code.emit("mov.b32", tag, LOOSE if value is None else value, guard=guard)

    def _carriers(self, instruction: ir.Instruction) -> list[ir.Operand]:
        """The operand whose tag the result takes, or the two that `selp` chooses between."""
        opcode, (target, *sources) = instruction.opcode, instruction.operands
        if not isinstance(target, ir.Register):
            return []
        if opcode == "selp":
            return sources[:2]
        if opcode in _COPIES:
            return sources[:1]
        harmless = {NUMBER} if opcode == "sub" else {NUMBER, LOADED}
        places = [i for i, source in enumerate(sources) if not self.of(source) <= harmless]
        allowed = {
            "add": (0, 1),
            "or": (0, 1),
            "xor": (0, 1),
            "sub": (0,),
            "and": (0,),
            "mad": (2,),
        }
        is_carried = len(places) == 1 and places[0] in allowed.get(opcode, ())
        return [sources[places[0]]] if is_carried else []

    def _tag_by_address(self, code: Builder, pointer: ir.Register, origins: Origins) -> ir.Operand:
        """For a loaded pointer that is a start. An empty array may share its address."""
        regions, tag = self.regions.all, LOOSE
        for number in sorted((n for n in origins if n >= 0), key=lambda n: (regions[n].size, n)):
            is_it = code.value(1, "setp.eq.u64", pointer, regions[number].address(code, None))
            tag = code.value(32, "selp.b32", number, tag, is_it)  # type: ignore[assignment]
        return tag


def _fixed_tag(origins: Origins) -> int | None:
    if max(origins, default=NUMBER) < 0:
        return LOOSE
    return min(origins) if len(origins) == 1 else None


def _mixed(operands: Iterable[Origins]) -> Origins:
    """What comes of an operation that keeps no region."""
    found = frozenset().union(*operands)
    if FOREIGN in found:
        return frozenset([FOREIGN])
    return frozenset(MIXED if origin >= 0 else origin for origin in found) or _NUMBER


def _arithmetic(instruction: ir.Instruction, found: list[Origins]) -> Origins:
    opcode, last = instruction.opcode, instruction.operands[-1]
    if opcode in ("add", "or", "xor") and len(found) == 2:
        return _pairs(_sum, *found)
    if opcode == "sub":
        return _pairs(_difference, *found)
    if opcode == "mad":
        return _pairs(_sum, _scaled(found[:2]), found[2])
    if opcode in ("and", "rem") and isinstance(last, int):
        if 0 <= last < _LOW_BITS:
            return _NUMBER
        if opcode == "and" and -last % 2 ** int(instruction.modifiers[-1][1:]) < _LOW_BITS:
            return found[0]  # It rounds down.
    return _scaled(found) if opcode in ("mul", "shl") else _mixed(found)


def _scaled(found: list[Origins]) -> Origins:
    """A loaded value that is multiplied is an index."""
    return frozenset(NUMBER if origin == LOADED else origin for origin in _mixed(found))


@functools.lru_cache(maxsize=256)
def _pairs(combine: Callable[[int, int], int], left: Origins, right: Origins) -> Origins:
    return frozenset(combine(a, b) for a in left for b in right)


def _sum(a: int, b: int) -> int:
    low, high = sorted((a, b))
    if low >= 0:
        return MIXED
    return high if high >= 0 and low >= LOADED else low


def _difference(a: int, b: int) -> int:
    if b == NUMBER:
        return a
    if a == b >= 0:
        return NUMBER
    return min(a, b, MIXED)
