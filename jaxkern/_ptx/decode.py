"""Decodes the IR into the image that the interpreter runs.

An image holds what one kernel can reach, with every name resolved. Exports store it, so later
releases must go on reading each version. Version 1 is a record (see `_record.py`) of:

    version
    places     a list of (file, line, text of the line); the first stands for "unknown"
    the number of variables, and the number of functions
    variables  each (name, label, space, bytes, alignment, initial bytes, relocations); the
               kernel's parameters come first, and dynamic shared memory has zero bytes
    functions  each (name, defined, bits of each register as bytes, list of the sizes of its
               local variables, results, parameters, code); the kernel comes first

A relocation is (offset, first byte of the address, bytes, generic, operand). Code is text with
a line for each instruction: `place guard opcode operands...`, where the opcode is spelt as in
PTX. Results and parameters are operands too, and a 128-bit register is a vector of two. Numbers
are hexadecimal, and an operand is one of:

    r5  n5           a register, or its negation     i1f  f3f800000  d0   a literal's bits
    v2+8  l0+8       an address in a variable of the module, or of the call
    F1  L2a          a function; an instruction      %tid.x   _   ?name   special; none; unknown
    [ a ;  { a b ;   an address; a vector            ( a b ;  < a b ;     a list; `a|b`
"""

from __future__ import annotations

import functools
from collections.abc import Iterable

from jaxkern import _native  # type: ignore[attr-defined]
from jaxkern._errors import CompileError
from jaxkern._ptx import ir
from jaxkern._ptx.initializers import initial_bytes, readable_name
from jaxkern._ptx.lines import SourceLines
from jaxkern._record import record

_VERSION = 1
_MASK = 2**64 - 1
_OPAQUE = ("texref", "samplerref", "surfref")
# Cooperative groups of several warps keep their state in shared memory that the driver zeroes.
_RESERVED = ir.Variable(
    "%reserved_smem_offset_1", "shared", "b64", shape=(64,), align=8, initializer=(0,) * 64
)


@functools.lru_cache(maxsize=4)
def decode(module: ir.Module, symbol: str, sources: tuple[tuple[str, str], ...] = ()) -> bytes:
    """The image of the kernel `symbol`. `sources` are the user's files, by their PTX names."""
    image = _Linker(module, module.entry(symbol), dict(sources)).image()
    problem = "It has 32-bit addresses." if module.address_size != 64 else _native.refusal(image)
    if problem:
        raise CompileError(
            f"The CPU interpreter cannot run `{readable_name(symbol, first=True)}`:\n  {problem}\n"
            "  Run it on a GPU, or give its op a `reference` and run that under "
            "jk.options(use_reference=True)."
        )
    return image


class _Linker:
    """Numbers the places, variables and functions as the kernel comes to use them."""

    def __init__(self, module: ir.Module, kernel: ir.Function, sources: dict[str, str]) -> None:
        self.module = module
        self.lines = SourceLines(module, sources)
        self.places: dict[tuple[str, int, str], int] = {("", 0, ""): 0}
        self.variables = list(kernel.parameters)
        self.functions = [kernel]
        self.numbers: dict[object, int] = {id(v): i for i, v in enumerate(self.variables)}
        self.numbers[id(kernel)] = 0

    def image(self) -> bytes:
        functions: list[object] = []
        variables: list[object] = []
        while len(functions) < len(self.functions) or len(variables) < len(self.variables):
            functions += [_Body(self, f).encode() for f in self.functions[len(functions) :]]
            variables += [self._encode(v) for v in self.variables[len(variables) :]]
        counts = len(variables), len(functions)
        return record(_VERSION, list(self.places), counts, *variables, *functions)

    def place(self, location: ir.Location | None) -> int:
        line = self.lines.find(location)
        return self.places.setdefault(line, len(self.places)) if line else 0

    def symbol(self, name: str) -> str:
        """The operand for a name that no function declares."""
        if name in self.module.variables:
            return self.variable(self.module.variables[name])
        function = self.module.functions.get(self.module.aliases.get(name, name))
        if function is not None and not function.is_entry:
            return f"F{self._number(id(function), function, self.functions):x}"
        if name == _RESERVED.name:
            return self.variable(_RESERVED)
        if name == "WARP_SZ":
            return "i20"
        return name if name == "_" or name.startswith("%") else f"?{name}"

    def variable(self, variable: ir.Variable) -> str:
        dynamic = variable.space == "shared" and variable.size == 0
        if variable.type in _OPAQUE or (variable.linkage == "extern" and not dynamic):
            return f"?{variable.name}"
        return (
            f"v{self._number('dynamic' if dynamic else id(variable), variable, self.variables):x}"
        )

    def _number(self, key: object, item: object, items: list) -> int:
        if key not in self.numbers:
            self.numbers[key] = len(items)
            items.append(item)
        return self.numbers[key]

    def _encode(self, variable: ir.Variable) -> tuple[object, ...]:
        data, references = initial_bytes(variable)
        relocations = []
        for offset, size, to in references:
            target = self.symbol(to.name)
            if target[0] not in "vF":
                raise CompileError(f"`{variable.name}` points to `{to.name}`, which needs a GPU.")
            target += f"+{to.offset & _MASK:x}"
            relocations.append((offset, to.byte or 0, size, to.generic, target))
        name = ir.stem(variable.name)
        label = readable_name(name)
        if variable.space == "param":
            label = f"parameter {self.numbers[id(variable)] + 1}"
        alignment = max(1, min(variable.align, 64))
        return name, label, variable.space, variable.size, alignment, data, relocations


class _Body:
    """Numbers the registers and the local variables of one function."""

    def __init__(self, linker: _Linker, function: ir.Function) -> None:
        self.linker = linker
        self.function = function
        self.registers = bytearray()
        self.locals: list[int] = []
        own = (*function.results, *function.parameters, *function.variables, *function.tables)
        self.declared = {each.name: each for each in own}
        self.texts: dict[ir.Register | str, str] = {}
        start = 0
        for block in function.blocks:
            self.texts[block.label] = f"L{start:x}"
            start += len(block.instructions)

    def encode(self) -> tuple[object, ...]:
        function = self.function
        results = parameters = ""
        if function.blocks and not function.is_entry:
            results, parameters = (
                " ".join(self._operand(variable.operand) for variable in variables)
                for variables in (function.results, function.parameters)
            )
        code = "".join(self._lines())
        name, defined = ir.stem(function.name), bool(function.blocks)
        return name, defined, bytes(self.registers), self.locals, results, parameters, code

    def _lines(self) -> Iterable[str]:
        location, place = None, 0
        for instruction in self.function.instructions:
            if instruction.location is not location:
                location = instruction.location
                place = self.linker.place(location) or place
            guard = self._operand(instruction.guard) if instruction.guard else "_"
            operands = "".join([" " + self._operand(x) for x in instruction.operands])
            yield f"{place:x} {guard} {instruction.spelling}{operands}\n"

    def _operand(self, operand: ir.Operand) -> str:
        match operand:
            case ir.Register():
                return self.texts.get(operand) or self._register(operand)
            case int():
                return f"i{operand & _MASK:x}"
            case ir.Float(bits, width):
                return f"{'f' if width == 32 else 'd'}{bits:x}"
            case ir.Name(name, offset):
                if name not in self.texts:
                    self.texts[name] = self._name(name)
                return _offset(self.texts[name], offset)
            case ir.Modified():
                return self._modified(operand)
            case ir.Address(base, offset, rest):
                start = _offset(self._operand(base), offset) if base else self._operand(offset)
                return " ".join(["[", start, *map(self._operand, rest), ";"])
            case ir.Vector(items):
                return self._group("{", items)
            case ir.Group(items):
                return self._group("(", items)
            case ir.Pair():
                return self._group("<", operand)
        return f"?{operand.array.name}[...]"

    def _group(self, bracket: str, items: Iterable[ir.Operand]) -> str:
        return " ".join([bracket, *map(self._operand, items), ";"])

    def _modified(self, operand: ir.Modified) -> str:
        base, prefix, selector, offset = operand
        text, unknown = self._operand(base), f"?{prefix}{ir.stem(base.name)}{selector}"
        if selector:
            elements = text.split()[1:-1]  # of a vector register
            position = max("xyzw".find(selector[1:]), "rgba".find(selector[1:]))
            text = elements[position] if 0 <= position < len(elements) else unknown
        if prefix:
            return f"n{text[1:]}" if prefix == "!" and text[0] == "r" else unknown
        return _offset(text, offset)

    def _register(self, register: ir.Register) -> str:
        bits, count = register.bits, int(register.type[1]) if "." in register.type else 1
        if bits == 128:
            bits, count = 64, 2 * count
        names = [f"r{len(self.registers) + lane:x}" for lane in range(count)]
        self.registers += bytes([bits] * count)
        self.texts[register] = names[0] if count == 1 else " ".join(["{", *names, ";"])
        return self.texts[register]

    def _name(self, name: str) -> str:
        match self.declared.get(name):
            case ir.Targets(names=names):
                return self._group("(", (ir.Name(each) for each in names if each != name))
            case ir.Prototype():
                return "_"
            case ir.Variable() as variable:
                if variable.space not in ("local", "param") or id(variable) in self.linker.numbers:
                    return self.linker.variable(variable)
                self.locals.append(variable.size)
                return f"l{len(self.locals) - 1:x}"
        return self.linker.symbol(name)


def _offset(text: str, offset: int) -> str:
    return f"{text}+{offset & _MASK:x}" if offset else text
