"""Prints the IR as PTX, which assembles to the machine code of the text that was parsed."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import Any

from jaxkern._ptx import ir

# Stands in a fresh name for a tag that no other name holds, which only the whole text can tell.
_TAG = "\0"


def to_text(module: ir.Module) -> str:
    printer = _Printer(module.target)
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
    def __init__(self, target: tuple[str, ...] = ()) -> None:
        # NVRTC writes `[%SP+0]` before sm_100, and `[%SP]` from there on. The IR does not tell them
        # apart, but when ptxas does not optimise, it picks other instructions for each.
        is_old = any(re.fullmatch(r"sm_\d\da?", each) for each in target)
        self.frame = "%SP+0" if is_old and "debug" in target else "%SP"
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
        text = f".{variable.linkage} " if variable.linkage else ""
        text += f".{variable.space}"
        if variable.attribute:
            text += f" {variable.attribute}"
        if _shows_alignment(variable):
            text += f" .align {variable.align}"
        if variable.lanes > 1:
            text += f" .v{variable.lanes}"
        text += f" .{variable.type} {variable.pointer}".rstrip() + f" {self.name(variable.name)}"
        for size in variable.shape:
            text += f"[{size or ''}]"
        if variable.initializer:
            shape = [*variable.shape, variable.lanes] if variable.lanes > 1 else variable.shape
            return f"{text} = {self._nested(variable.initializer, shape)}"
        return f"{text} = {variable.sampler}" if variable.sampler else text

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
                    yield self._locate(location)
                if instruction.pragmas:
                    yield "\t" + _directive(ir.Directive("pragma", instruction.pragmas))
                yield f"\t{self.instruction(instruction)};"

    def _locate(self, location: ir.Location) -> str:
        """A caller is named by its position, so its own `.loc` must be the latest one there."""
        chain = [location]
        while (outer := chain[-1].inlined_at) and self.locations.get(outer[:3]) is not outer:
            chain.append(outer)
        lines = []
        for each in reversed(chain):
            file, line, column, outer, function = each
            self.locations[file, line, column] = each
            text = f"\t.loc {file} {line} {column}"
            if function:
                text += f", function_name {function}"
            if outer:
                text += f", inlined_at {outer.file} {outer.line} {outer.column}"
            lines.append(text)
        return "\n".join(lines)

    def instruction(self, instruction: ir.Instruction) -> str:
        opcode, modifiers, operands, guard, _, _ = instruction
        text = f"{opcode}.{'.'.join(modifiers)}" if modifiers else opcode
        if guard:
            text = f"@{self.operand(guard)} {text}"
        return f"{text} {self._list(operands)}" if operands else text

    def _list(self, operands: Sequence[ir.Operand]) -> str:
        known = self.registers  # Most operands are registers that have been seen.
        return ", ".join([known.get(x) or self.operand(x) for x in operands])

    def operand(self, operand: ir.Operand) -> str:
        # The commonest kinds come first, since a pattern costs several times as much.
        if isinstance(operand, ir.Register):
            text = self.registers[operand] = self.name(operand.name)
            return text
        if isinstance(operand, int):
            return str(operand)
        if isinstance(operand, ir.Address):
            return self._address(operand)
        match operand:
            case ir.Float(bits, width):
                return f"0f{bits:08X}" if width == 32 else f"0d{bits:016X}"
            case ir.Name(name, offset):
                return self.name(name) + _offset(offset)
            case ir.Modified(base, prefix, selector, offset):
                return f"{prefix}{self.operand(base)}{selector}{_offset(offset)}"
            case ir.Element(array, at):
                return self.operand(array) + self.operand(at)
            case ir.Vector(items):
                return f"{{{self._list(items)}}}"
            case ir.Group(items):
                return f"({self._list(items)})"
        return f"{self.operand(operand.first)}|{self.operand(operand.second)}"

    def _address(self, address: ir.Address) -> str:
        base, offset, rest, unified = address
        text = self.operand(base) + _offset(offset) if base else str(offset)
        if text == "%SP":
            text = self.frame
        if rest:
            text += f", {self._list(rest)}"
        return f"[{text}].unified" if unified else f"[{text}]"


def _shows_alignment(variable: ir.Variable) -> bool:
    return variable.type == "b8" or variable.align != ir.TYPE_SIZES[variable.type] * variable.lanes


def _offset(offset: int) -> str:
    return f"+{offset}" if offset else ""


def _directive(directive: ir.Directive) -> str:
    values = ", ".join(f'"{v}"' if isinstance(v, str) else str(v) for v in directive.values)
    return f".{directive.name} {values}".rstrip() + (";" if directive.name == "pragma" else "")
