"""Turns a tree into a module of plain PTX, with a real address for each memory."""

from __future__ import annotations

import dataclasses
import math
from collections.abc import Callable
from typing import NamedTuple

from jaxkern._arch import capability_of
from jaxkern._autodiff import library, tree
from jaxkern._autodiff.activity import is_sum
from jaxkern._autodiff.code import Copier
from jaxkern._autodiff.expand import expand
from jaxkern._autodiff.flatten import Flattener
from jaxkern._autodiff.reading import DYNAMIC
from jaxkern._autodiff.threads import Threads, size_of
from jaxkern._autodiff.tree import Memory, Routine, Start
from jaxkern._ptx import analysis, ir
from jaxkern._ptx.ir import Instruction, Register
from jaxkern._ptx.passes.inline import inline

_SLAB = "shared memory that does not fit"
# Atomics on one address take turns. So a small sum that all blocks add to is kept in many copies.
_MOST_COPIES, _BLOCKS_A_COPY, _MOST_COPIED_BYTES = 128, 16, 1 << 20


class Emitted(NamedTuple):
    """The kernel takes its old parameters, and then a pointer for each of the buffers."""

    module: ir.Module
    buffers: list[Memory]
    copies: dict[str, int]  # The buffer is so many of the memory, whose sum it stands for.
    shared: int  # dynamic
    sums: list[str]  # the buffers that start as zeros, and are only added to atomically


def emit(
    routine: Routine,
    original: ir.Module,
    head: ir.Function,
    max_shared: int,
    compile_function: Callable[[str], ir.Module],
    message: Callable[[int], str],
) -> Emitted:
    """`head` is the kernel to fill. `message` says that a tape of so many bytes has overflowed."""
    routine = expand(routine, capability_of(original.target[0]))
    places = _Places(routine, max_shared)
    places.nodes(routine.body)
    flat = Flattener(places.code.body, message)
    own = [m.variable for m in places.used.values() if m.variable and m.space != "param"]
    own = [variable for variable in own if variable.size] + places.variables + flat.variables
    entry = head._replace(
        parameters=(*head.parameters, *places.parameters),
        variables=tuple(v for v in own if v.space in ("local", "param")),
        blocks=flat.blocks(),
        directives=(),
        tables=(),
    )
    items: dict[object, ir.Item] = {v.name: v for v in own if v.space not in ("local", "param")}
    items |= {each.name: each for each in flat.declarations}
    version = original.version
    for function, kind in flat.functions:
        found = compile_function(library.body(function, kind))
        version = max(version, found.version)
        for item in found.items:
            if isinstance(item, ir.Function | ir.Variable):
                items.setdefault((item.name, bool(getattr(item, "blocks", ()))), _internal(item))
    files = [item for item in original.items if isinstance(item, ir.File)]
    module = ir.Module(version, original.target[:1], 64, (*items.values(), entry, *files))
    called = {library.symbol(*each) for each in flat.functions}
    module = inline(module, entry.name, called)
    module = module.with_items(x for x in module.items if getattr(x, "name", "") not in called)
    sums = [memory.name for memory in places.buffers if places.is_only_summed(memory)]
    return Emitted(module, places.buffers, places.copies, places.shared, sums)


def _internal(item: ir.Function | ir.Variable) -> ir.Item:
    return item._replace(linkage="") if item.linkage != "extern" else item


class _Places(Copier):
    """Decides where each memory is, and gives each access its address and its space."""

    def __init__(self, routine: Routine, max_shared: int) -> None:
        super().__init__()
        self.routine, self.threads = routine, Threads(routine)
        accesses = self.threads.accesses
        self.used = {n: m for n, m in routine.memories.items() if accesses[n] or m.is_kept}
        self.stored = {name for name in self.used if any(map(tree.stores, accesses[name]))}
        self.buffers: list[Memory] = []
        self.copies: dict[str, int] = {}
        self.parameters: list[ir.Variable] = []
        self.variables: list[ir.Variable] = []
        self.bases: dict[str, tuple[str, ir.Operand]] = {}  # a space, and an address in it
        self.shared = self._place_shared(max_shared)
        for name, memory in self.used.items():
            if name not in self.bases:
                self.bases[name] = memory.space, self._base(memory)

    def _base(self, memory: Memory) -> ir.Operand:
        if memory.space == "reg":
            return ir.Name(memory.name)  # `Flattener` makes it a register.
        if memory.space == "global" and memory.variable is None:
            return self._buffer(memory, self._count_copies(memory))
        variable = memory.variable
        if variable is None:
            variable = ir.Variable(ir.fresh("shadow"), "local", "b8", 1, (memory.size,), 16)
            self.variables.append(variable)
        return ir.Name(variable.name)

    def _buffer(self, memory: Memory, copies: int) -> Register:
        code, parameter = self.code, ir.Variable(ir.fresh("param"), "param", "u64", align=8)
        self.parameters.append(parameter)
        is_read_only = memory.name not in self.stored and memory.name != _SLAB
        self.buffers.append(dataclasses.replace(memory, is_read_only=is_read_only))
        base = code.op(64, "ld.param.u64", ir.Address(ir.Name(parameter.name)))
        base = code.op(64, "cvta.to.global.u64", base)
        if copies == 1:
            return base
        self.copies[memory.name] = copies
        block = code.flat_index("ctaid", self.routine.grid, 64)
        return code.op(
            64, "mad.lo.s64", code.op(64, "and.b64", block, copies - 1), memory.size, base
        )

    def is_only_summed(self, memory: Memory) -> bool:
        if not (memory.is_kept and memory.start is Start.ZERO):
            return False
        return all(x.opcode == "red" and is_sum(x) for x in self.threads.accesses[memory.name])

    def _count_copies(self, memory: Memory) -> int:
        """A power of two. Each copy keeps the alignment of its widest access."""
        accesses = self.threads.accesses[memory.name]
        if not (accesses and self.is_only_summed(memory)):
            return 1
        if memory.size % max(map(size_of, accesses)):
            return 1
        blocks = math.prod(self.routine.grid)
        atoms = {atom for each in accesses for atom in self.threads.offset(each).terms}
        if "ctaid.x" in atoms:
            return 1
        most = min(_MOST_COPIES, blocks // _BLOCKS_A_COPY, _MOST_COPIED_BYTES // memory.size)
        return 1 << max(most, 1).bit_length() - 1

    def _place_shared(self, max_shared: int) -> int:
        """What derivatives add follows the dynamic memory, or if need be goes to a buffer."""
        every = [memory for memory in self.used.values() if memory.space == "shared"]
        static = analysis.layout_size(m.variable for m in every if m.variable and m.name != DYNAMIC)
        dynamic = ir.Variable(ir.fresh("dynamic"), "shared", "b8", 1, (0,), 128, "extern")
        end, spilled, offsets = 0, 0, {}
        for memory in sorted(every, key=lambda memory: (memory.name != DYNAMIC, memory.size)):
            size = memory.size + -memory.size % 16
            if memory.variable and memory.name != DYNAMIC:
                continue
            if memory.name == DYNAMIC or static + -static % 128 + end + size <= max_shared:
                self.bases[memory.name], end = ("shared", ir.Name(dynamic.name, end)), end + size
            else:
                offsets[memory.name], spilled = spilled, spilled + size
        if self.bases:
            self.variables.append(dynamic)
        if offsets:
            slab = Memory(_SLAB, "global", spilled * math.prod(self.routine.grid), label=_SLAB)
            block = self.code.flat_index("ctaid", self.routine.grid, 64)
            base = self.code.op(64, "mad.lo.s64", block, spilled, self._buffer(slab, 1))
            for name, offset in offsets.items():
                self.bases[name] = "global", self.code.op(64, "add.s64", base, offset)
        return end

    def instruction(self, old: Instruction) -> None:
        new, place = self.renamed(old), tree.element(old)
        if place is not None:
            space, base = self.bases[place.array.name]
            position = old.operands.index(place)
            address = self._address(space, base, self.operand(place.at))
            modifiers = [m for m in new.modifiers if m != "nc"]
            if new.spelling.startswith("ld.") and space == "global":
                modifiers = modifiers if place.array.name in self.stored else ["nc", *modifiers]
            split = modifiers.index("aligned") + 1 if "aligned" in modifiers else 0
            new = new._replace(
                modifiers=(*modifiers[:split], space, *modifiers[split:]),
                operands=(*new.operands[:position], address, *new.operands[position + 1 :]),
            )
        self.bind(old, self.code.add(new))

    def _address(self, space: str, base: ir.Operand, at: ir.Address) -> ir.Address:
        code, bits, offset = self.code, 32 if space == "shared" else 64, at.offset
        if isinstance(base, ir.Name) and at.base is None:
            return ir.Address(ir.Name(base.name), base.offset + offset)
        if isinstance(base, ir.Name):
            offset += base.offset
            base = code.op(bits, f"mov.u{bits}", ir.Name(base.name))
        offset = tree.signed(offset, bits)
        if abs(offset) >= 2**23:  # An instruction holds no more.
            # As a float's bits it is not folded, so it joins the base and not each index.
            far = code.op(bits, f"mov.b{bits}", ir.Float(offset % 2**bits, bits))
            base, offset = code.op(bits, f"add.s{bits}", base, far), 0
        if isinstance(at.base, Register):
            own = code.op(bits, f"cvt.s{bits}.s{at.base.bits}", at.base)
            base = code.op(bits, f"add.s{bits}", base, own)
        assert isinstance(base, Register)
        return ir.Address(base, offset)
