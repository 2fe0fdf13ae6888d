"""Spells out, in stand-ins that `guards` expands, what a kernel asks of the driver's functions.

call __assertfail, (text, ...);     jk.fault.assertion %text;
call (p), malloc, (n);              ...; jk.block %p, %p, %n;     // a region of its own
call free, (p);                     jk.free %p; jk.clean %c; @%c call free, (p);
call vprintf, ("%s", values);       a loop that reads the string; jk.clean %c; @%c call ...
"""

import collections
import re

from jaxkern._ptx import control, ir, opcodes
from jaxkern._ptx.builder import Builder, register
from jaxkern._ptx.flow import Flow
from jaxkern._ptx.guards.provenance import Anchors
from jaxkern._ptx.initializers import initial_bytes
from jaxkern._ptx.passes.inline import call_parts
from jaxkern._ptx.passes.kernel import Unrewritable

_CONVERSION = re.compile(r"%([-+ #0]*[\d*]*)(\.[\d*]*)?([hlzjtL]*)(.)")


def is_trusted(name: str) -> bool:
    """The slow paths of the math library stay calls, and are not checked."""
    return name.startswith("__internal_")


def text_of(variable: ir.Variable) -> str:
    return initial_bytes(variable)[0].partition(b"\0")[0].decode(errors="replace")


def spelled_out(module: ir.Module, entry: ir.Function) -> ir.Function:
    """`entry` has been inlined. It raises if a call remains whose accesses would go unchecked."""
    graph, anchors, code = control.graph(entry), Anchors(Flow(entry)), Builder()
    repeated = {index for loop in graph.loops.values() for index in loop.blocks}
    for index, block in enumerate(entry.blocks):
        code.label(block.label, block.pragmas)
        is_repeated = index in repeated or not graph.is_reducible
        _Calls(module, entry, anchors, block, is_repeated).build(code)
    return entry._replace(blocks=code.blocks())


class _Calls:
    """Those of one block. Nothing may come between a call and the stores of its arguments."""

    def __init__(
        self,
        module: ir.Module,
        entry: ir.Function,
        anchors: Anchors,
        block: ir.Block,
        is_repeated: bool,
    ) -> None:
        self.module, self.entry, self.anchors = module, entry, anchors
        self.is_repeated = is_repeated
        self.body: list[ir.Instruction | None] = list(block.instructions)
        self.before: dict[int, Builder] = collections.defaultdict(Builder)
        for index, each in enumerate(block.instructions):
            if each.opcode == "call":
                self._call(index, each)

    def build(self, code: Builder) -> None:
        for index, each in enumerate([*self.body, None]):
            if index in self.before:
                for block in self.before[index].blocks():
                    if block.label:
                        code.label(block.label)
                    for instruction in block.instructions:
                        code.add(instruction)
            if each:
                code.add(each)

    def _at(self, index: int, call: ir.Instruction) -> Builder:
        self.before[index].location = call.location
        return self.before[index]

    def _moves(
        self, opcode: str, indices: range
    ) -> dict[ir.Operand | None, tuple[int, ir.Operand]]:
        """For each parameter, the nearest load or store of it, with that one's value."""
        found: dict[ir.Operand | None, tuple[int, ir.Operand]] = {}
        for index in indices:
            each = self.body[index]
            if each and each.opcode == opcode and opcodes.space(each) == "param":
                address, value = each.operands if opcode == "st" else each.operands[::-1]
                if isinstance(address, ir.Address):
                    found.setdefault(address.base, (index, value))
        return found

    def _call(self, index: int, call: ir.Instruction) -> None:
        results, name, arguments = call_parts(call)
        callee = self.module.functions.get(self.module.aliases.get(name, name))
        if is_trusted(name):
            return
        stores = self._moves("st", range(index - 1, -1, -1))
        passed = [stores.get(argument, (index, argument)) for argument in arguments]
        if callee is None and not self._has_targets(call):
            # Inlining has made all other calls through pointers direct: no function has this type.
            pointer = call.operands[int(opcodes.has_result(call))]
            self._at(index, call).emit("jk.fault.call", pointer, guard=call.guard)
            self._drop(index, call, passed, ends=True)
        elif callee is None or callee.blocks:
            raise Unrewritable("it has a recursive or indirect call that cannot be inlined")
        elif name == "__assertfail":
            self._at(index, call).emit("jk.fault.assertion", passed[0][1], guard=call.guard)
            self._drop(index, call, passed, ends=callee.directive("noreturn") is not None)
        elif name == "malloc" and results and call.guard is None:
            self._malloc(index, call, passed[0], results[0])
        elif name == "free":
            self._at(passed[0][0], call).emit("jk.free", passed[0][1], guard=call.guard)
            self._only_if_clean(index, call, passed)
        elif name == "vprintf":
            self._print(index, call, passed)
        else:
            raise Unrewritable(f"it calls `{name}`")

    def _has_targets(self, call: ir.Instruction) -> bool:
        tables = [ir.Name(t.name) for t in self.entry.tables if isinstance(t, ir.Targets)]
        return call.operands[-1] in tables

    def _drop(
        self, index: int, call: ir.Instruction, passed: list[tuple[int, ir.Operand]], ends: bool
    ) -> None:
        results, _, arguments = call_parts(call)
        start = min((at for at, _ in passed), default=index)
        for at in range(start, len(self.body)):
            each = self.body[at]
            if each and each.opcode == "call" and at > index:
                break
            names = arguments if at < index else results
            if each and any(x in names for o in each.operands for x in ir.leaves(o)):
                self.body[at] = None
        self.body[index] = None
        if ends:
            self._at(index, call).emit("trap", guard=call.guard)

    def _only_if_clean(
        self, index: int, call: ir.Instruction, passed: list[tuple[int, ir.Operand]]
    ) -> None:
        code = self._at(min(at for at, _ in passed), call)
        guard = code.value(1, "jk.clean")
        if call.guard:
            guard = code.value(1, "and.pred", guard, call.guard)
        self.body[index] = call._replace(modifiers=(), guard=guard)

    def _malloc(
        self, index: int, call: ir.Instruction, passed: tuple[int, ir.Operand], result: ir.Operand
    ) -> None:
        loads = self._moves("ld", range(index + 1, len(self.body)))
        at, pointer = loads.get(result, (index, result))
        taker = self.body[at]
        if not isinstance(pointer, ir.Register) or taker is None:
            return
        size, raw = self._at(passed[0], call).value(64, "mov.b64", passed[1]), register(64)
        self.body[at] = taker.renamed(lambda leaf: raw if leaf == pointer else leaf)
        # A call in a loop has several blocks alive at once, whose bounds no register can hold.
        self._at(at + 1, call).emit(
            "jk.heap" if self.is_repeated else "jk.block", pointer, raw, size
        )

    def _print(
        self, index: int, call: ir.Instruction, passed: list[tuple[int, ir.Operand]]
    ) -> None:
        text, values = (self.anchors.of(value) for _, value in passed)
        if text is None or values is None or text[0] not in self.module.variables:
            return
        offsets = _string_offsets(text_of(self.module.variables[text[0]])[text[1] :])  # type: ignore[index]
        wanted = {(values[0], values[1] + offset) for offset in offsets}
        if wanted:
            self._only_if_clean(index, call, passed)
        for at in range(index - 1, -1, -1):
            store = self.body[at]
            if not store or store.opcode != "st" or opcodes.access(store)[0] != 8:
                continue
            if (anchor := self.anchors.of(store.operands[0])) is None:
                continue
            for lane, value in enumerate(ir.lanes(store.operands[1])):
                if (place := (anchor[0], anchor[1] + 8 * lane)) in wanted:
                    wanted.remove(place)
                    _read_string(self._at(at, call), value)


def _string_offsets(text: str) -> list[int]:
    """Where printf finds the strings that it reads to their end."""
    offsets, at = [], 0
    for width, precision, length, letter in _CONVERSION.findall(text):
        at += 4 * (width + precision).count("*")
        if letter != "%":
            size = 8 if letter in "eEfFgGaAps" or length.strip("h") else 4
            at += -at % size
            if letter == "s" and not precision:
                offsets.append(at)
            at += size
    return offsets


def _read_string(code: Builder, string: ir.Operand) -> None:
    at, again = code.value(64, "mov.b64", string), ir.fresh("$string")
    with code.only_if(code.value(1, "setp.ne.u64", at, 0)):
        code.label(again)
        character = code.value(32, "ld.u8", ir.Address(at))
        code.emit("add.s64", at, at, 1)
        code.emit("bra", ir.Name(again), guard=code.value(1, "setp.ne.u32", character, 0))
