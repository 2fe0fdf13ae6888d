"""Replaces calls by the bodies that they call, and their parameters by registers.

    st.param.f32 [in], %x;              mov.b32 %in, %x;
    call (out), twice, (in);            add.f32 %out, %in, %in;
    ld.param.f32 %y, [out];             mov.b32 %y, %out;

Calls through pointers first become direct (`indirect`), and recursion a loop (`frames`). A call
stays where those cannot help, or if its function is only declared.
"""

import functools
import itertools
from collections import defaultdict
from collections.abc import Container

from jaxkern._ptx import ir, opcodes
from jaxkern._ptx.builder import Builder, rebuilt, register
from jaxkern._ptx.passes import frames, indirect
from jaxkern._ptx.passes.kernel import Unrewritable

MOST_INSTRUCTIONS = 200_000


def inline(
    module: ir.Module, symbol: str, only: Container[str] | None = None, guarded_stack: int = 0
) -> ir.Module:
    """The module with the calls in one kernel inlined, or with `only` those of some functions.

    `guarded_stack` is for `guards`. Recursion then goes as deep as it would on so many bytes of
    stack, and stand-ins say why a call fails, and when a local variable comes and goes.
    """
    module = indirect.direct(module, bool(guarded_stack))
    entry = _Inliner(module, only, guarded_stack).expanded(module.entry(symbol))
    return module.with_functions(_promoted(entry))


def call_parts(call: ir.Instruction) -> tuple[tuple[ir.Operand, ...], str, tuple[ir.Operand, ...]]:
    """The results, the function's name, which is empty for a pointer, and the arguments."""
    operands = list(call.operands)
    results = operands.pop(0) if opcodes.has_result(call) else ir.Group(())
    arguments = next((x for x in operands if isinstance(x, ir.Group)), ir.Group(()))
    assert isinstance(results, ir.Group)
    name = operands[0].name if operands and isinstance(operands[0], ir.Name) else ""
    return results.items, name, arguments.items


class _Inliner:
    def __init__(self, module: ir.Module, only: Container[str] | None, guarded_stack: int) -> None:
        self.module, self.only, self.guarded_stack = module, only, guarded_stack
        self.done: dict[str, ir.Function | None] = {}  # None while it is being expanded

    def expanded(self, function: ir.Function) -> ir.Function:
        self.done[function.name] = None
        variables, tables = dict.fromkeys(function.variables), list(function.tables)
        size = sum(len(block.instructions) for block in function.blocks)

        def replace(code: Builder, instruction: ir.Instruction) -> None:
            nonlocal size
            callee = self._callee(instruction) if instruction.opcode == "call" else None
            if callee is None:
                code.add(instruction)
                return
            size += sum(len(block.instructions) for block in callee.blocks)
            if size > MOST_INSTRUCTIONS:
                raise Unrewritable(f"it has more than {MOST_INSTRUCTIONS:,} instructions, inlined")
            with code.only_if(instruction.guard):
                site = _Site(instruction, callee)
                self._mark(code, "jk.enter", site)
                site.build(code)
                self._mark(code, "jk.leave", site)
            variables.update(dict.fromkeys(site.variables))
            tables.extend(site.tables)

        result = rebuilt(function, replace)
        result = result._replace(variables=tuple(variables), tables=tuple(tables))
        result = frames.looped(
            result, lambda each: self._called(each) == function.name, self.guarded_stack
        )
        # One that calls back into its caller is part of that one's loop, and of no use elsewhere.
        del self.done[function.name]
        if all(self.done.get(self._called(each), True) for each in result.instructions):
            self.done[function.name] = result
        return result

    def _mark(self, code: Builder, spelling: str, site: "_Site") -> None:
        for variable in site.variables if self.guarded_stack else ():
            if variable.space == "local" and ir.stem(variable.name) != frames.FRAMES:
                code.emit(spelling, ir.Name(variable.name))

    def _called(self, instruction: ir.Instruction) -> str:
        name = call_parts(instruction)[1] if instruction.opcode == "call" else ""
        return self.module.aliases.get(name, name)

    def _callee(self, call: ir.Instruction) -> ir.Function | None:
        name = call_parts(call)[1]
        callee = self.module.functions.get(self.module.aliases.get(name, name))
        if callee is None or not callee.blocks or not (self.only is None or name in self.only):
            return None
        return self.done[callee.name] if callee.name in self.done else self.expanded(callee)


class _Site:
    """One copy of a function's body, with names of its own."""

    def __init__(self, call: ir.Instruction, callee: ir.Function) -> None:
        self.call, self.callee = call, callee
        # Shared memory and static variables are the same in every call.
        own = [v for v in callee.variables if v.space in ("local", "param")]
        own = [
            v for v in own if ir.stem(v.name) != frames.FRAMES
        ]  # They are large, and idle again.
        labels = [block.label for block in callee.blocks if block.label]
        self.names = {n: ir.fresh(n) for n in (*labels, *(x.name for x in (*own, *callee.tables)))}
        self.registers: dict[ir.Register, ir.Register] = {}
        self.variables = [v._replace(name=self.names.get(v.name, v.name)) for v in callee.variables]
        self.tables = [self._table(table) for table in callee.tables]

    def _table(self, table: ir.Targets | ir.Prototype) -> ir.Targets | ir.Prototype:
        if isinstance(table, ir.Targets):
            table = table._replace(names=tuple(self.names.get(n, n) for n in table.names))
        return table._replace(name=self.names[table.name])

    def _renamed(self, leaf: ir.Register | ir.Name) -> ir.Register | ir.Name:
        if isinstance(leaf, ir.Name):
            return leaf._replace(name=self.names.get(leaf.name, leaf.name))
        if leaf not in self.registers:
            self.registers[leaf] = leaf._replace(name=ir.fresh("%inlined"))
        return self.registers[leaf]

    def build(self, code: Builder) -> None:
        results, _, arguments = call_parts(self.call)
        for formal, actual in zip(self.callee.parameters, arguments, strict=False):
            self._pass(code, formal, actual, is_result=False)
        after = Builder()
        for formal, actual in zip(self.callee.results, results, strict=False):
            self._pass(after, formal, actual, is_result=True)
        end, located = ir.fresh("$return"), functools.cache(self._located)
        for block in self.callee.blocks:
            code.label(self.names.get(block.label, ""), block.pragmas)
            for each in block.instructions:
                each = each.renamed(self._renamed)._replace(location=located(each.location))
                if each.opcode == "ret":
                    each = each._replace(opcode="bra", modifiers=(), operands=(ir.Name(end),))
                code.add(each)
        code.label(end)
        code.extend(after.blocks())

    def _pass(
        self, code: Builder, formal: ir.Variable, actual: ir.Operand, is_result: bool
    ) -> None:
        if isinstance(actual, ir.Name) and formal.space == "param":
            self.names[formal.name] = actual.name
        elif formal.space == "reg":
            pair = [self._renamed(formal.operand), actual]
            code.emit(f"mov.{formal.type}", *(pair[::-1] if is_result else pair))
        else:
            name = self.names[formal.name] = ir.fresh("param")
            self.variables.append(formal._replace(name=name))
            if is_result:
                code.emit(f"ld.param.{formal.type}", actual, ir.Address(ir.Name(name)))
            else:
                code.emit(f"st.param.{formal.type}", ir.Address(ir.Name(name)), actual)

    def _located(self, location: ir.Location | None) -> ir.Location | None:
        if location is None:
            return self.call.location
        return location._replace(inlined_at=self._located(location.inlined_at))


def _promoted(function: ir.Function) -> ir.Function:
    """Parameters that no call takes become registers, or else local variables."""
    parameters = {v.name for v in function.variables if v.space == "param"}
    pieces: dict[str, dict[int, int]] = defaultdict(dict)  # the size at each offset
    in_memory = set()
    for each in function.instructions:
        names = {x.name for o in each.operands for x in ir.leaves(o) if x.name in parameters}
        if each.opcode == "call":
            parameters -= names
        elif not (found := _pieces(each, parameters)):
            in_memory |= names
        else:
            for name, offset, _ in found:
                size = max(opcodes.access(each)[0], pieces[name].get(offset, 0))
                pieces[name][offset] = size
    for name, sizes in pieces.items():
        offsets = sorted(sizes)
        if any(a + sizes[a] > b for a, b in itertools.pairwise(offsets)):
            in_memory.add(name)
    promoted, local = parameters - in_memory, parameters & in_memory
    cells = {
        (name, offset): register(max(8 * size, 16))._replace(name=ir.fresh("%passed"))
        for name in promoted
        for offset, size in pieces[name].items()
    }

    def replace(code: Builder, instruction: ir.Instruction) -> None:
        if found := _pieces(instruction, promoted):
            with code.only_if(instruction.guard):
                for name, offset, value in found:
                    _move(code, instruction, cells[name, offset], value)
        elif _pieces(instruction, local):
            spaces = ("local" if m.startswith("param") else m for m in instruction.modifiers)
            code.add(instruction._replace(modifiers=tuple(spaces)))
        else:
            code.add(instruction)

    kept = (v for v in function.variables if v.name not in promoted)
    variables = tuple(v._replace(space="local") if v.name in local else v for v in kept)
    return rebuilt(function, replace)._replace(variables=variables)


def _pieces(access: ir.Instruction, names: set[str]) -> list[tuple[str, int, ir.Operand]]:
    """The variable, offset and value of each element, for a load or store in one of `names`."""
    if access.opcode not in ("ld", "st") or len(access.operands) != 2:
        return []
    value, address = access.operands if access.opcode == "ld" else access.operands[::-1]
    if not (isinstance(address, ir.Address) and address.base and address.base.name in names):  # type: ignore[union-attr]
        return []
    name, size = address.base.name, opcodes.access(access)[0]  # type: ignore[union-attr]
    return [(name, address.offset + i * size, x) for i, x in enumerate(ir.lanes(value))]


def _move(code: Builder, access: ir.Instruction, cell: ir.Register, value: ir.Operand) -> None:
    """Does with a register what the access did with memory, where a load widens its value."""
    bits, kind = 8 * opcodes.access(access)[0], opcodes.types(access)[0]
    width = value.bits if isinstance(value, ir.Register) else cell.bits
    target, source = (value, cell) if access.opcode == "ld" else (cell, value)
    if target == ir.SINK:
        return
    if width == cell.bits and (bits == width or access.opcode == "st"):
        code.emit(f"mov.{kind if isinstance(value, ir.Float) else f'b{width}'}", target, source)
    else:
        sign = "s" if kind[0] == "s" else "u"
        code.emit(
            f"cvt.{sign}{width if target is value else cell.bits}.{sign}{bits}", target, source
        )
