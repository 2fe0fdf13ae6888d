"""Reads a function's body into basic blocks, and flattens its scopes by renaming."""

import collections
import functools
import re

from jaxkern._ptx import declarations
from jaxkern._ptx.ir import (
    Address,
    Block,
    Float,
    Function,
    Instruction,
    Location,
    Name,
    Operand,
    Prototype,
    Register,
    Targets,
    Variable,
    Vector,
    fresh,
)
from jaxkern._ptx.opcodes import Effect, effect
from jaxkern._ptx.operands import named, read_operand
from jaxkern._ptx.tokens import IDENTIFIER, MAX_DEPTH, Tokens

_POSITION = r"\d{1,10}\s++\d{1,10}\s++\d{1,10}\b"
# Nearly every statement has one of these forms, which bypass the tokens. Each is told by the last
# group that it closes.
_COMMON = rf"""\s*+(?:
    (?:@\s*+(?P<negation>!?)\s*+(?P<guard>{IDENTIFIER})\s*+)?
      (?P<opcode>(?>[A-Za-z_]\w*+(?:\s*+\.\w++(?:::\w++)*+)*+)) (?!\$|\s*+:)
      \s*+(?P<instruction>[^;]*+);
  | \.loc\s++(?P<position>{_POSITION})
      (?:\s*+,\s*+function_name\s++(?P<function>[\w$.]++(?:\s*+\+\s*+\d++)?))?
      (?:\s*+,\s*+inlined_at\s++(?P<caller>{_POSITION}))? (?P<location>)
  | (?P<label>{IDENTIFIER})\s*+: (?P<table>(?=\s*+\.(?:branchtargets|calltargets|callprototype)\b))?
  | \.reg\s*+\.(?P<type>pred|[bsuf](?:16|32|64))\s++(?P<register>{IDENTIFIER})\s*+;
  | (?P<opening>\{{) | (?P<closing>\}})
)"""
_STATEMENT = re.compile(_COMMON, re.VERBOSE | re.ASCII)
_DECIMAL = r"-?(?:0|[1-9]\d{0,17})"
_NAME = r"(?!WARP_SZ)(?:[A-Za-z_$]|%\w)[\w$]*+"
_SIMPLE_OPERAND = re.compile(
    rf"""\s*+(?:
        ({_NAME})(\.[xyz])? | ({_DECIMAL}) | 0f([\dA-F]{{8}}) | \[({_NAME})(?:\+({_DECIMAL}))?\]
    )\s*+""",
    re.VERBOSE | re.ASCII,
)
_SIMPLE_VECTOR = re.compile(r"\s*+\{([^{}]*+)\}\s*+")
_COMMA = re.compile(r",(?![^{}]{0,1024}+\})")  # outside a vector
_MAX_FAMILY = 1024


class _Scope(dict[str, Operand]):
    """The names between a pair of braces. As a dict, it reads the commonest operands' text."""

    def __init__(self, parent: "_Scope | None", variables: list[Variable]) -> None:
        self.parent = parent
        self.depth: int = parent.depth + 1 if parent is not None else 0
        self.variables = variables  # of the whole function
        self.names: dict[str, Register | Name] = {}
        self.families: dict[str, tuple[str, int]] = {}
        self.labels: dict[str, str] = {}  # as written, and as they end up

    def __missing__(self, text: str) -> Operand:
        # A register's first mention is the commonest case by far.
        stem = text.rstrip("0123456789")
        kind, size = self.families.get(stem, ("", 0))
        if size and 0 < len(text) - len(stem) < 10 and int(text[len(stem) :]) < size:
            register = self[text] = self.names.get(text) or self.declare_register(text, kind)
            return register
        match = _SIMPLE_OPERAND.fullmatch(text)
        if match is None:
            vector = _SIMPLE_VECTOR.fullmatch(text)
            if vector is None:
                raise KeyError(text)
            return Vector(tuple(map(self.__getitem__, vector[1].split(","))))
        name, selector, number, single, base, offset = match.groups()
        operand: Operand
        if name:
            operand = self.resolve(name)
            if selector:
                operand = named(operand, "", selector)
        elif base:
            operand = Address(self.resolve(base), int(offset or 0))
        else:
            operand = int(number) if number else Float(int(single, 16), 32)
        self[text] = operand
        return operand

    def declare_register(self, name: str, kind: str) -> Register:
        found = self.names[name] = Register(name if self.parent is None else fresh(name), kind)
        return found

    def declare(self, variable: Variable, family: int | None) -> None:
        operand = variable.operand
        if not isinstance(operand, Register):
            names = [variable.name + str(i) for i in range(family)] if family else [variable.name]
            for name in names:
                self.names[name] = Name(name if self.parent is None else fresh(name))
                self.variables.append(variable._replace(name=self.names[name].name))
        elif family is None:
            self.declare_register(*operand)
        else:
            self.families[operand.name] = operand.type, family

    def resolve(self, name: str) -> Register | Name:
        """Labels may be used before they are declared, so they are resolved last."""
        scope: _Scope | None = self
        while scope is not None:
            if name in scope.names:
                return scope.names[name]
            if scope.families and (kind := scope._family_of(name)):
                return scope.declare_register(name, kind)
            scope = scope.parent
        return Name(name)

    def _family_of(self, name: str) -> str | None:
        for cut in range(min(len(name) - len(name.rstrip("0123456789")), 10), 0, -1):
            family = self.families.get(name[:-cut])
            if family is not None and int(name[-cut:]) < family[1]:
                return family[0]
        return None

    def label(self, name: str) -> str:
        scope: _Scope | None = self
        while scope is not None and name not in scope.labels:
            scope = scope.parent
        return name if scope is None else scope.labels[name]


class BodyReader:
    """Reads the body at the cursor, of the function with that `head`."""

    def __init__(self, tokens: Tokens, head: Function, module_names: set[str]) -> None:
        self.tokens, self.head, self.module_names = tokens, head, module_names
        self.variables: list[Variable] = []
        self.root = _Scope(None, self.variables)
        for parameter in head.results + head.parameters:
            self.root.names[parameter.name] = parameter.operand
        self.blocks: list[tuple[_Scope, str, list[Instruction], list[str]]] = []
        self.is_open = False  # whether the last block takes more instructions
        self.pragmas: tuple[str, ...] = ()  # for the next instruction
        self.location: Location | None = None
        self.locations: dict[Location | None, Location] = {}
        self.tables: list[tuple[_Scope, Targets | Prototype]] = []
        self.labelled: list[_Scope] = []  # the inner scopes that have labels
        self.inner_jumps: list[tuple[_Scope, list[Instruction], int]] = []

    def read(self, skims: bool) -> Function:
        tokens, position, scope = self.tokens, self.tokens.end, self.root
        while True:
            match = _STATEMENT.match(tokens.text, position)
            if match is None:
                tokens.seek(position)
                self._directive(scope)
                position = tokens.consumed
                continue
            position, form = match.end(), match.lastgroup
            if form == "instruction":
                if not skims:
                    self._instruction(match, scope)
            elif form == "location":
                if not skims:
                    self._locate(*match.group("position", "function", "caller"))
            elif form == "label":
                self.blocks.append((scope, self._declare_label(scope, match["label"]), [], []))
                self.is_open = True
            elif form == "register":
                scope.clear()
                scope.declare_register(*match.group("register", "type"))
            elif form == "table":
                tokens.seek(position)
                self._table(scope, self._declare_label(scope, match["label"]))
                position = tokens.consumed
            elif form == "opening":
                scope = self._inner(scope, position - 1)
            elif scope.parent is not None:
                scope.clear()
                scope = scope.parent
            else:
                tokens.seek(position)
                return self._function()

    def _inner(self, scope: _Scope, brace: int) -> _Scope:
        if scope.depth >= MAX_DEPTH:
            self.tokens.seek(brace)
            self.tokens.check_depth(scope.depth + 1)
        return _Scope(scope, self.variables)

    def _directive(self, scope: _Scope) -> None:
        """Reads a declaration or a pragma."""
        tokens = self.tokens
        linkage = declarations.read_linkage(tokens)
        if declarations.starts_variable(tokens):
            scope.clear()  # What it has read may mean something else from here on.
            for variable, family in declarations.read_variables(tokens, linkage):
                if variable.space != "reg" and (family or 0) > _MAX_FAMILY:
                    tokens.fail(f"a family of variables may have {_MAX_FAMILY} members")
                scope.declare(variable, family)
        elif strings := declarations.read_pragma(tokens):
            if strings == ("nounroll",) and not self._open()[2]:
                self._open()[3].extend(strings)
            else:
                self.pragmas += strings
        elif not tokens.accept(";"):
            tokens.expected("a declaration, `}` or an instruction that ends in `;`")

    def _open(self) -> tuple[_Scope, str, list[Instruction], list[str]]:
        if not self.is_open:
            self.blocks.append((self.root, "", [], []))
            self.is_open = True
        return self.blocks[-1]

    def _declare_label(self, scope: _Scope, name: str) -> str:
        if not scope.labels and scope is not self.root:
            self.labelled.append(scope)
        scope.labels[name] = name
        return name

    def _table(self, scope: _Scope, name: str) -> None:
        tokens = self.tokens
        kind = tokens.take()[1:]
        table: Targets | Prototype
        if kind == "callprototype":
            results = declarations.read_parameters(tokens)
            tokens.expect("_")
            parameters = declarations.read_parameters(tokens)
            table = Prototype(name, results, parameters, declarations.read_directives(tokens))
        else:
            table = Targets(name, kind, tokens.separated(tokens.identifier))
        tokens.expect(";")
        self.tables.append((scope, table))

    def _instruction(self, match: re.Match[str], scope: _Scope) -> None:
        negation, predicate, spelling, text = match.group(1, 2, 3, 4)  # Quicker than by name.
        opcode, modifiers, ends_block = _split(spelling)
        text = text.replace(", ", ",")  # So that a register has one spelling, and is read once.
        items = _COMMA.split(text) if "{" in text else text.split(",")
        try:
            operands = tuple(map(scope.__getitem__, items)) if text else ()
        except KeyError:
            operands = self._operands(scope, *match.span("instruction"), opcode == "call")
        guard = named(scope.resolve(predicate), negation) if predicate else None
        instructions = (self.blocks[-1] if self.is_open else self._open())[2]
        if (ends_block or opcode == "call") and scope is not self.root:
            self.inner_jumps.append((scope, instructions, len(instructions)))
        instructions.append(
            Instruction(opcode, modifiers, operands, guard, self.location, self.pragmas)
        )
        self.pragmas, self.is_open = (), not ends_block

    def _operands(self, scope: _Scope, start: int, end: int, in_call: bool) -> tuple[Operand, ...]:
        tokens = self.tokens
        tokens.seek(start)
        operands: tuple[Operand, ...] = ()
        if tokens.token != ";":
            operands = tokens.separated(lambda: read_operand(tokens, scope.resolve, in_call))
        if tokens.start != end:
            tokens.expected("`,` or `;`")
        return operands

    def _locate(self, position: str, function: str | None, caller: str | None) -> None:
        own = location = _position(position)
        if caller or function:
            outer = _position(caller) if caller else None
            # The latest `.loc` at the caller's position says where that was inlined.
            outer = self.locations.get(outer, outer)
            location = Location(*own[:3], outer, "".join(function.split()) if function else "")
        self.location = self.locations[own] = location

    def _function(self) -> Function:
        self._rename_labels()
        if not self.blocks:
            self._open()
        blocks = tuple(
            Block(scope.label(label), tuple(instructions), tuple(pragmas))
            for scope, label, instructions, pragmas in self.blocks
        )
        tables = []
        for scope, table in self.tables:
            if isinstance(table, Targets):
                table = table._replace(names=tuple(map(scope.label, table.names)))
            tables.append(table._replace(name=scope.label(table.name)))
        return self.head._replace(
            variables=tuple(self.variables), tables=tuple(tables), blocks=blocks
        )

    def _rename_labels(self) -> None:
        """An inner label keeps its name unless it has a namesake: debug sections may use it."""
        counts = collections.Counter(n for s in (self.root, *self.labelled) for n in s.labels)
        for scope in self.labelled:
            for name in scope.labels:
                if counts[name] > 1 or name in self.root.names or name in self.module_names:
                    scope.labels[name] = fresh(name)
        for scope, instructions, index in self.inner_jumps if self.labelled else ():
            jump = instructions[index]
            operands = (
                Name(scope.label(x.name)) if isinstance(x, Name) else x for x in jump.operands
            )
            instructions[index] = jump._replace(operands=tuple(operands))


@functools.lru_cache(maxsize=4096)
def _split(spelling: str) -> tuple[str, tuple[str, ...], bool]:
    opcode, *rest = "".join(spelling.split()).split(".")
    return opcode, tuple(rest), Effect.JUMPS in effect(Instruction(opcode, tuple(rest), ()))


@functools.lru_cache(maxsize=4096)
def _position(text: str) -> Location:
    file, line, column = text.split()
    return Location(int(file), int(line), int(column))
