"""Prints the IR as PTX, which assembles to the machine code of the text that was parsed."""

import math
from collections.abc import Iterator, Sequence
from typing import Any

from jaxkern._ptx import ir

# Stands in a fresh name for a tag that no other name holds, which only the whole text can tell.
_TAG = "\0"


def to_text(module: ir.Module) -> str:
    printer = _Printer()
    lines = [
        f".version {module.version[0]}.{module.version[1]}",
        f".target {', '.join(module.target)}",
        f".address_size {module.address_size}",
        *map(printer.item, module.items),
    ]
    text, tag = "\n".join(lines) + "\n", "_jk"
    while tag in text:
        tag = f"_jk{len(text)}{tag[3:]}_"
    return text.replace(_TAG, tag)


def instruction_text(instruction: ir.Instruction) -> str:
    """For messages."""
    return _Printer().instruction(instruction).replace(_TAG, "_")


class _Printer:
    def __init__(self) -> None:
        self.numbered: dict[str, str] = {}
        self.registers: dict[Any, str] = {}  # of the function that is being printed
        self.locations: dict[tuple[int, ...], ir.Location] = {}

    def name(self, name: str) -> str:
        if "?" not in name:
            return name
        if name not in self.numbered:
            self.numbered[name] = f"{ir.stem(name)}{_TAG}{len(self.numbered)}"
        return self.numbered[name]

    def item(self, item: ir.Item) -> str:
        match item:
            case ir.Function():
                return self.function(item)
            case ir.Variable():
                return f"{self.variable(item)};"
            case ir.Alias(name, function):
                return f".alias {name}, {function};"
        return item.text

    def variable(self, variable: ir.Variable) -> str:
        words = [
            variable.linkage and f".{variable.linkage}",
            f".{variable.space}",
            variable.attribute,
            f".align {variable.align}" if _shows_alignment(variable) else "",
            f".v{variable.lanes}" if variable.lanes > 1 else "",
            f".{variable.type}",
            variable.pointer,
            self.name(variable.name) + "".join(f"[{n or ''}]" for n in variable.shape),
            variable.sampler and f"= {variable.sampler}",
        ]
        if variable.initializer:
            shape = [*variable.shape, variable.lanes] if variable.lanes > 1 else variable.shape
            words += ["=", self._nested(variable.initializer, shape)]
        return " ".join(filter(None, words))

    def _nested(self, values: Sequence[ir.Value], shape: Sequence[int]) -> str:
        if not shape:
            return self._value(values[0])
        if len(shape) == 1:
            return f"{{{', '.join(map(self._value, values))}}}"
        row = math.prod(shape[1:])
        rows = (self._nested(values[i : i + row], shape[1:]) for i in range(0, len(values), row))
        return f"{{{', '.join(rows)}}}"

    def _value(self, value: ir.Value) -> str:
        if not isinstance(value, ir.Reference):
            return self.operand(value)
        text = self.name(value.name)
        text = (f"generic({text})" if value.generic else text) + _offset(value.offset)
        return text if value.byte is None else f"0xFF{'00' * value.byte}({text})"

    def _signature(self, function: ir.Function | ir.Prototype, name: str) -> str:
        results = f"({', '.join(map(self.variable, function.results))}) "
        parameters = ",".join(f"\n\t{self.variable(each)}" for each in function.parameters)
        directives = "".join(f"\n{_directive(each)}" for each in function.directives)
        return f"{results if function.results else ''}{name}({parameters}){directives}"

    def function(self, function: ir.Function) -> str:
        words = [
            function.linkage and f".{function.linkage}",
            ".entry" if function.is_entry else ".func",
            function.attribute,
            self._signature(function, self.name(function.name)),
        ]
        head = " ".join(filter(None, words))
        if not function.blocks:
            return f"{head};"
        self.registers, self.locations = {}, {}
        body = list(self._body(function))
        lines = [
            *(f"\t{self.variable(variable)};" for variable in function.variables),
            *self._declarations({p.name for p in function.results + function.parameters}),
            *map(self._table, function.tables),
        ]
        return "\n".join([head, "{", *lines, *body, "}"])

    def _declarations(self, parameters: set[str]) -> Iterator[str]:
        for register, text in self.registers.items():
            if register.name not in parameters:
                yield f"\t.reg .{register.type.replace('.', ' .')} {text};"

    def _table(self, table: ir.Targets | ir.Prototype) -> str:
        if isinstance(table, ir.Prototype):
            return f"\t{self.name(table.name)}: .callprototype {self._signature(table, '_ ')};"
        return f"\t{self.name(table.name)}: .{table.kind} {', '.join(map(self.name, table.names))};"

    def _body(self, function: ir.Function) -> Iterator[str]:
        location = None
        for block in function.blocks:
            if block.label:
                yield f"{self.name(block.label)}:"
            if block.pragmas:
                yield "\t" + _directive(ir.Directive("pragma", block.pragmas))
            for instruction in block.instructions:
                if instruction.location is not location and instruction.location is not None:
                    location = instruction.location
                    yield from self._locate(location)
                if instruction.pragmas:
                    yield "\t" + _directive(ir.Directive("pragma", instruction.pragmas))
                yield f"\t{self.instruction(instruction)};"

    def _locate(self, location: ir.Location) -> Iterator[str]:
        """A caller is named by its position, so its own `.loc` must be the latest one there."""
        chain = [location]
        while (outer := chain[-1].inlined_at) and self.locations.get(outer[:3]) is not outer:
            chain.append(outer)
        for each in reversed(chain):
            self.locations[each[:3]] = each
            text = f"\t.loc {each.file} {each.line} {each.column}"
            if each.function:
                text += f", function_name {each.function}"
            if outer := each.inlined_at:
                text += f", inlined_at {outer.file} {outer.line} {outer.column}"
            yield text

    def instruction(self, instruction: ir.Instruction) -> str:
        guard = f"@{self.operand(instruction.guard)} " if instruction.guard else ""
        return f"{guard}{instruction.spelling} {self._list(instruction.operands)}".rstrip()

    def _list(self, operands: Sequence[ir.Operand]) -> str:
        known = self.registers  # Most operands are registers that have been seen.
        return ", ".join([known.get(x) or self.operand(x) for x in operands])

    def operand(self, operand: ir.Operand) -> str:
        match operand:
            case ir.Register():
                return self.registers.setdefault(operand, self.name(operand.name))
            case int():
                return str(operand)
            case ir.Float(bits, width):
                return f"0f{bits:08X}" if width == 32 else f"0d{bits:016X}"
            case ir.Name(name, offset):
                return self.name(name) + _offset(offset)
            case ir.Modified(base, prefix, selector, offset):
                return f"{prefix}{self.operand(base)}{selector}{_offset(offset)}"
            case ir.Address(base, offset, rest, unified):
                start = self.operand(base) + _offset(offset) if base else str(offset)
                inside = ", ".join([start, *map(self.operand, rest)])
                return f"[{inside}].unified" if unified else f"[{inside}]"
            case ir.Element(array, at):
                return self.operand(array) + self.operand(at)
            case ir.Vector(items):
                return f"{{{self._list(items)}}}"
            case ir.Group(items):
                return f"({self._list(items)})"
        return f"{self.operand(operand.first)}|{self.operand(operand.second)}"


def _shows_alignment(variable: ir.Variable) -> bool:
    return variable.type == "b8" or variable.align != ir.TYPE_SIZES[variable.type] * variable.lanes


def _offset(offset: int) -> str:
    return f"+{offset}" if offset else ""


def _directive(directive: ir.Directive) -> str:
    values = ", ".join(f'"{v}"' if isinstance(v, str) else str(v) for v in directive.values)
    return f".{directive.name} {values}".rstrip() + (";" if directive.name == "pragma" else "")
