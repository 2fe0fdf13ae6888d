"""Reads a kernel into a tree, for one launch: its sizes are constants, and each access is named.

    ld.param.u64 p, [x];                (x is at 1 << 40)
    add.s64 q, p, i;
    ld.global.f32 v, [q+4];             ld.nc.f32 v, x[i+4];

Every memory gets a made-up address, far from all others. A pointer is then a plain number, and one
that may reach several memories tells by its value which it does.
"""

from __future__ import annotations

import struct
from typing import NamedTuple

from jaxkern._autodiff import structure, tree
from jaxkern._autodiff.code import Code, float_of, number
from jaxkern._autodiff.tree import Memory, Routine, Start, Underivable, constant, retyped
from jaxkern._ptx import flow, ir, opcodes
from jaxkern._ptx.ir import Instruction, Register
from jaxkern._ptx.opcodes import Effect
from jaxkern._ptx.passes.inline import call_parts
from jaxkern._ptx.pointers import UNKNOWN, Pointee, Pointers

DYNAMIC = "dynamic shared memory"
_NULL = "null"
_SHARED_STEP, _STEP = 2**19, 2**40  # Shared addresses must fit in 32 bits.
_SCOPES = frozenset(("cta", "cluster", "gpu", "sys"))
_ORDERINGS = _SCOPES | {"volatile", "relaxed", "acquire", "release", "acq_rel"}
_OWN = ("local", "shared")
_DROPPED = ("prefetch", "prefetchu", "applypriority", "discard", "griddepcontrol", "pmevent")


class Facts(NamedTuple):
    """What is known of a launch when it is traced."""

    grid: tuple[int, int, int]
    block: tuple[int, int, int]
    shared: int
    parameters: tuple[tuple[int | None, ...], ...]  # their bytes, with None for those of floats
    buffers: tuple[Memory, ...]
    slots: tuple[tuple[int, int, str | None], ...]  # a parameter, an offset, and a buffer or null
    symbols: tuple[tuple[str, str], ...]  # a variable, and the buffer that it is given


def address_of(buffer: int) -> int:
    """The made-up address of one of a launch's buffers."""
    return (buffer + 1) * _STEP


class Refusals(list[Underivable]):
    """What cannot be derived is an error only if it is still there once the tree is simplified."""

    def check(self, routine: Routine) -> None:
        for instruction in tree.instructions(routine.body):
            if instruction.spelling == "jk.refuse":
                raise self[instruction.operands[-1]]  # type: ignore[index]


def read(module: ir.Module, entry: ir.Function, facts: Facts) -> tuple[Routine, Refusals]:
    reader = _Reader(module, entry, facts)
    structure.structure(structure.with_end(entry), reader.code, reader.translate)
    operands = tuple(each.name for each in facts.buffers if each.start is Start.GIVEN)
    results = tuple(each.name for each in facts.buffers if each.is_kept)
    body, memories = reader.code.body, reader.memories
    return Routine(body, memories, facts.grid, facts.block, operands, results), reader.refusals


class _Reader:
    def __init__(self, module: ir.Module, entry: ir.Function, facts: Facts) -> None:
        self.facts, self.code, self.refusals = facts, Code(), Refusals()
        self.memories = {each.name: each for each in facts.buffers}
        self.addresses = {_NULL: 0} | {name: address_of(i) for i, name in enumerate(self.memories)}
        self.aliases = dict(facts.symbols)
        for variable in (*entry.parameters, *entry.variables, *flow.reachable(module, entry)[1]):
            self._declare(variable)
        names = [parameter.name for parameter in entry.parameters]
        self.known = dict(zip(names, map(list, facts.parameters), strict=True))
        slots: dict[str, list[Pointee]] = {name: [] for name in names}
        for parameter, offset, buffer in facts.slots:
            slots[names[parameter]].append(Pointee(offset, buffer or _NULL))
            address = self.addresses[buffer or _NULL].to_bytes(8, "little")
            self.known[names[parameter]][offset : offset + 8] = address
        own = {v.name for v in (*entry.variables, *module.variables.values()) if v.space in _OWN}
        self.passed = {v.name for v in entry.variables if v.space == "param"}
        self.pointers = Pointers(entry, slots, own | slots.keys())
        self.stored = {
            memory
            for each in entry.instructions
            for i in opcodes.addresses(each)
            if opcodes.stores_through(each, i)
            for memory in self._memories(each.operands[i])
        }
        self.unfused: dict[Register, Instruction] = {}  # products that a sum may take in
        self.grid_and_block = {"%nctaid": facts.grid, "%ntid": facts.block}

    def _declare(self, variable: ir.Variable) -> None:
        name, size = variable.name, variable.size
        if variable.space == "shared" and not size:
            self.aliases[name], name, size = DYNAMIC, DYNAMIC, self.facts.shared
        if name in self.aliases or name in self.memories:
            return
        start = Start.ANY if variable.space in _OWN else Start.GIVEN
        is_fixed = variable.space in ("const", "param")
        self.memories[name] = Memory(
            name, variable.space, size, start, variable=variable, is_read_only=is_fixed
        )
        step = _SHARED_STEP if variable.space == "shared" else _STEP
        self.addresses[name] = step * len(self.addresses)

    def _memories(self, address: ir.Operand) -> list[str]:
        found = self.pointers.memories(address) if isinstance(address, ir.Address) else []
        return list(dict.fromkeys(self.aliases.get(name, name) for name in found))

    def _refuse(self, old: Instruction, reason: str, advice: str = "") -> list[Register]:
        self.refusals.append(Underivable(old.location, reason, advice))
        self.code.emit("jk.refuse", len(self.refusals) - 1)
        return [constant(0, result.bits) for result in opcodes.writes(old)]

    def translate(self, old: Instruction, new: Instruction) -> list[Register]:
        leaves = (leaf for operand in old.operands for leaf in ir.leaves(operand))
        if any(isinstance(leaf, Register) and "." in leaf.type for leaf in leaves):
            return self._refuse(old, "This uses a vector register.", "Use `{a, b}` in its place")
        if old.opcode in _DROPPED:
            return []
        if old.opcode == "call":
            return self._call(old)
        if old.opcode == "cp" and "bulk" not in old.modifiers and "mbarrier" not in old.modifiers:
            return self._copy(old, new) if old.operands[1:] else []
        if reason := _unsupported(old):
            return self._refuse(old, reason)
        if positions := opcodes.addresses(old):
            return self._access(old.operands[positions[0]], self._constants(new), positions[0])
        return self._computation(self._constants(new))

    def _call(self, call: Instruction) -> list[Register]:
        name = call_parts(call)[1]
        if name == "__assertfail":
            self.code.emit("trap")
        elif name in ("malloc", "free"):
            return self._refuse(call, "This uses the device's heap.", "Pass it a `jk.scratch`")
        elif not name:
            reason = "This calls a virtual function, or one through a pointer."
            return self._refuse(call, reason, "Call it directly")
        elif name != "vprintf":  # The launch that gives the value prints.
            reason = "This calls a function that is recursive or has no definition."
            return self._refuse(call, reason, "Write it as a loop")
        return [constant(0, result.bits) for result in opcodes.writes(call)]

    def _constants(self, new: Instruction) -> Instruction:
        """The instruction with a register for each float literal, address and size."""
        kind, first = (opcodes.types(new) or ["b32"])[-1], opcodes.has_result(new)

        def known(operand: ir.Operand, bits: int) -> ir.Operand:
            if isinstance(operand, ir.Float):
                return _float(operand, kind)
            if isinstance(operand, ir.Vector):
                count = len(operand.items) if new.opcode == "mov" else 1
                return ir.Vector(tuple(known(item, bits // count) for item in operand.items))
            if isinstance(operand, ir.Name) and (value := self._named(operand)) is not None:
                return constant(value, bits)
            if isinstance(operand, int) and new.opcode in ("mov", "st"):
                return constant(operand, 1 if kind == "pred" else max(bits, 16))
            return operand

        bits = 8 * ir.TYPE_SIZES[kind]
        sources = (known(operand, bits) for operand in new.operands[first:])
        return new._replace(operands=(*new.operands[:first], *sources))

    def _named(self, operand: ir.Name) -> int | None:
        name, _, axis = operand.name.partition(".")
        if name in self.grid_and_block and axis in "xyz":
            return self.grid_and_block[name]["xyz".index(axis)]
        sizes = {"%ctaid": self.facts.grid, "%tid": self.facts.block}
        if name in sizes and axis in "xyz" and sizes[name]["xyz".index(axis)] == 1:
            return 0
        if name == "%dynamic_smem_size":
            return self.facts.shared
        address = self.addresses.get(self.aliases.get(operand.name, operand.name))
        return None if address is None else address + operand.offset

    def _computation(self, new: Instruction) -> list[Register]:
        first, *sources = new.operands or (None,)
        if new.opcode == "cvta":
            assert isinstance(first, Register)
            return [self.code.op(first.bits, f"mov.b{first.bits}", sources[0])]
        if new.opcode == "isspacep":
            return [self._is_in(opcodes.space(new), sources[0])]
        names = [x.name for source in sources for x in ir.leaves(source) if type(x) is ir.Name]
        if any(name[0] != "%" for name in names):  # A function, which only a call could use.
            return [constant(0, result.bits) for result in opcodes.writes(new)]
        if new.opcode in ("add", "sub", "mul") and _may_fuse(new):
            results = [self._rounded(new)]
        else:
            results = self.code.add(new)
        if _rounds_to_integer(new):
            return [self.code.op(x.bits, f"jk.flat.f{x.bits}", x, 0) for x in results]
        return results

    def _rounded(self, new: Instruction) -> Register:
        """Decides now what is fused. ptxas might fuse a value otherwise where the reverse sweep
        computes it again, and a branch on it would then go another way."""
        result, a, b = new.operands
        assert isinstance(result, Register)
        rest, bits = ".".join(new.modifiers), result.bits
        product = next((self.unfused[x] for x in (a, b) if x in self.unfused), None)  # type: ignore[index]
        if new.opcode == "mul" or product is None or product.modifiers != new.modifiers:
            result = self.code.op(bits, f"{new.opcode}.rn.{rest}", a, b)
            if new.opcode == "mul" and new.modifiers[-1] in ("f32", "f64"):
                self.unfused[result] = new
            return result
        _, x, y = product.operands
        other, negate = b if a in self.unfused else a, f"neg.{new.modifiers[-1]}"
        if new.opcode == "sub" and a in self.unfused:
            other = self.code.op(bits, negate, other)
        elif new.opcode == "sub":
            x = self.code.op(bits, negate, x)
        return self.code.op(bits, f"fma.rn.{rest}", x, y, other)

    def _is_in(self, space: str | None, address: ir.Operand) -> Register:
        found = tree.FALSE
        for memory in self.memories.values():
            if memory.space == space:
                found = self.code.either(found, self._reaches(memory.name, address)[1])
        return found

    def _reaches(
        self, memory: str, address: ir.Operand, more: int = 0
    ) -> tuple[Register, Register]:
        """The offset of an address in a memory, and whether that memory is the nearest."""
        if isinstance(address, ir.Name):
            address = constant(self._named(address) or 0, 64)
        bits = address.bits if isinstance(address, Register) else 64
        offset = self.code.op(bits, f"add.s{bits}", address, more - self.addresses[memory])
        step = _SHARED_STEP if self.memories[memory].space == "shared" else _STEP
        centred = self.code.op(bits, f"add.s{bits}", offset, step // 2)
        return offset, self.code.op(1, f"setp.lt.u{bits}", centred, step)

    def _access(self, written: ir.Operand, new: Instruction, position: int) -> list[Register]:
        address, names = new.operands[position], self._memories(written)
        if self.passed.intersection(names):  # to or from a call, which is dropped or refused
            return [constant(0, result.bits) for result in opcodes.writes(new)]
        if not names or UNKNOWN in names or not isinstance(address, ir.Address):
            reason = "This goes through a pointer that comes from no argument or variable."
            return self._refuse(new, reason, "Pass that memory as an argument")
        found = [self.memories[name] for name in names if name in self.memories]
        space, is_store = opcodes.space(new), tree.stores(new)
        if space is not None and len(found) > 1:
            found = [m for m in found if (m.space == "shared") == (space == "shared")]
        found = [memory for memory in found if not (is_store and memory.is_read_only)]
        if not found:
            self.code.emit("trap")
        results = [constant(0, result.bits) for result in opcodes.writes(new)]
        for memory in found:
            offset, is_inside = self._reaches(memory.name, address.base or 0, address.offset)
            is_inside = tree.TRUE if len(found) == 1 else is_inside
            if is_inside == tree.FALSE:
                continue
            with self.code.when(is_inside):
                place = tree.at(memory.name, *self.code.split(offset))
                own = self._named_access(new, position, memory, place)
            results = [
                self.code.select(is_inside, *pair) for pair in zip(own, results, strict=True)
            ]
        return results

    def _named_access(
        self, new: Instruction, position: int, memory: Memory, place: ir.Element
    ) -> list[Register]:
        operands = (*new.operands[:position], place, *new.operands[position + 1 :])
        if new.opcode not in ("ld", "ldu", "st"):
            kept = (m for m in new.modifiers if m.partition("::")[0] not in ("global", "shared"))
            return self.code.add(new._replace(modifiers=tuple(kept), operands=operands))
        size, count = opcodes.access(new)
        modifiers = [m for m in new.modifiers if m in _ORDERINGS and memory.space != "local"]
        if new.opcode != "st" and (memory.is_read_only or memory.name not in self.stored):
            modifiers = ["nc"]
        kind = opcodes.types(new)[0]
        if memory.space == "param" and place.at.base is None:
            lanes = enumerate(ir.lanes(operands[0]))
            return [
                self._parameter(memory, place.at.offset + i * size, kind, x)
                for i, x in lanes
                if x != ir.SINK
            ]
        modifiers += [f"v{count}", kind] if count > 1 else [kind]
        return self.code.emit(".".join([new.opcode[:2], *modifiers]), *operands[:2])

    def _parameter(self, memory: Memory, offset: int, kind: str, result: ir.Operand) -> Register:
        assert isinstance(result, Register)
        size = ir.TYPE_SIZES[kind]
        data = self.known[memory.name][offset : offset + size]
        if None in data or len(data) < size:
            return self.code.op(result.bits, f"ld.nc.{kind}", tree.at(memory.name, None, offset))
        return constant(int.from_bytes(data, "little", signed=kind[0] == "s"), result.bits)  # type: ignore[arg-type]

    def _copy(self, old: Instruction, new: Instruction) -> list[Register]:
        """An asynchronous copy, done at once. It reads `present` bytes, and fills in zeros."""
        to, source, size, *rest = new.operands
        assert (
            isinstance(to, ir.Address) and isinstance(source, ir.Address) and isinstance(size, int)
        )
        present = rest[0] if len(rest) > ("L2::cache_hint" in new.modifiers) else size
        if isinstance(present, Register) and present.bits == 1:
            present = self.code.op(32, "selp.b32", 0, size, present)
        for offset in range(0, size, 4):
            is_read, word = self.code.op(1, "setp.gt.u32", present, offset), constant(0, 32)
            load = retyped(new, "ld.b32", word, source._replace(offset=source.offset + offset))
            with self.code.when(is_read):
                (loaded,) = self._access(old.operands[1], load, 1)
            value = self.code.select(is_read, loaded, word)
            store = retyped(new, "st.b32", to._replace(offset=to.offset + offset), value)
            self._access(old.operands[0], store, 0)
        return []


def _unsupported(instruction: Instruction) -> str | None:
    opcode, modifiers = instruction.opcode, instruction.modifiers
    if opcode in ("mbarrier", "mapa") or "cluster" in modifiers or "arrive" in modifiers:
        return "This waits for threads in a way that has no order to reverse."
    is_plain = len(opcodes.addresses(instruction)) <= 1 and not any(
        isinstance(x, ir.Address) and x.rest for x in instruction.operands
    )
    if not is_plain or (Effect.OTHER in opcodes.effect(instruction) and opcode != "nanosleep"):
        return f"There is no rule for the instruction `{instruction.spelling}`."
    return None


def _rounds_to_integer(instruction: Instruction) -> bool:
    """Whether it adds about 2^23 or 1.5 * 2^23 to a float, which leaves no room for a fraction.

    Sines and exponentials reduce their argument so, CUDA's of a half among them.
    """
    addends = {"add": (1, 2), "sub": (2,), "fma": (3,)}.get(instruction.opcode, ())
    unit = {"f32": 2**23, "f64": 2**52}.get(instruction.modifiers[-1]) if addends else None
    operands = (instruction.operands[position] for position in addends if unit)
    sizes = [abs(float_of(x) or 0) for x in operands if isinstance(x, Register)]
    return any(0 <= size - magic * (unit or 0) < 1024 for size in sizes for magic in (1, 1.5))


def _may_fuse(instruction: Instruction) -> bool:
    is_rounded = any(name in instruction.modifiers for name in ("rn", "rz", "rm", "rp"))
    return not is_rounded and "f" in instruction.modifiers[-1]


def _float(value: ir.Float, kind: str) -> Register:
    if kind not in ("f32", "f64") or value.width == int(kind[1:]):
        return constant(value.bits, value.width)
    data = value.bits.to_bytes(value.width // 8, "little")
    return number(struct.unpack("<f" if value.width == 32 else "<d", data)[0], int(kind[1:]))
