"""The PTX parser. It takes linear time, and any text gives a `Module` or a `CompileError`."""

import functools
import re

from jaxkern._ptx.declarations import SPACES, read_parameters, read_variables, skip_attribute
from jaxkern._ptx.operands import read_operand
from jaxkern._ptx.syntax import (
    Address,
    Declaration,
    Directive,
    Float,
    Function,
    Instruction,
    Label,
    Location,
    Module,
    Name,
    Operand,
    Prototype,
    Scope,
    Span,
    Targets,
    Variable,
)
from jaxkern._ptx.tokens import IDENTIFIER, Tokens, blank_comments

_LINKAGES = (".extern", ".visible", ".weak", ".common")
_VERSION = re.compile(r"(\d{1,4})\.(\d{1,4})")
_POSITION = r"\d{1,10}\s++\d{1,10}\s++\d{1,10}\b"
# Nearly every statement is a label, a `.loc` or an instruction, so these bypass the tokens.
_STATEMENT = re.compile(
    rf"""\s*+(?:
        (?P<label>{IDENTIFIER})\s*+:
      | \.loc\s++(?P<position>{_POSITION})
          (?:\s*+,\s*+function_name\s++[\w$.]++(?:\s*+\+\s*+\d++)?)?
          (?:\s*+,\s*+inlined_at\s++(?P<caller>{_POSITION}))?
      | (?P<instruction>(?:@\s*+(?P<negation>!?)\s*+(?P<guard>{IDENTIFIER})\s*+)?
          (?P<opcode>(?>[A-Za-z_]\w*(?:\s*+\.\w+(?:::\w+)*)*)) (?P<operands>[^;]*+);)
    )""",
    re.VERBOSE | re.ASCII,
)
_DECIMAL = r"-?(?:0|[1-9]\d{0,17})"
_NAME = r"(?!WARP_SZ)(?:[A-Za-z_$]|%\w)[\w$]*+"
_SIMPLE_OPERAND = re.compile(
    rf"""\s*+(?:
        ({_NAME}(?:\.[xyz])?) | ({_DECIMAL}) | 0f([\dA-F]{{8}}) | \[({_NAME})(?:\+({_DECIMAL}))?\]
    )\s*+""",
    re.VERBOSE | re.ASCII,
)


@functools.lru_cache(maxsize=4)
def parse(text: str) -> Module:
    """The module that `text` spells. Callers share the result, so they must not change it."""
    return _ModuleReader(blank_comments(text)).read()


class _ModuleReader:
    def __init__(self, text: str) -> None:
        self.tokens = Tokens(text)
        self.variables: dict[str, Variable] = {}
        self.functions: dict[str, Function] = {}
        self.aliases: dict[str, str] = {}
        self.files: dict[int, str] = {}
        self.sections: list[tuple[str, Span]] = []
        self.bodies = _BodyReader(self.tokens)

    def read(self) -> Module:
        tokens = self.tokens
        tokens.expect(".version")
        version = _VERSION.fullmatch(tokens.token) or tokens.expected("a version such as 8.0")
        tokens.take()
        tokens.expect(".target")
        target = tokens.separated(tokens.identifier)
        address_size = tokens.integer() if tokens.accept(".address_size") else 32
        while tokens.token:
            self._statement()
        return Module(
            tokens.text,
            (int(version[1]), int(version[2])),
            target,
            address_size,
            self.variables,
            self.functions,
            self.aliases,
            self.files,
            tuple(self.sections),
        )

    def _statement(self) -> None:
        tokens = self.tokens
        start = tokens.start
        if tokens.accept(".file"):
            number = tokens.integer()
            self.files[number] = _unescape(tokens.string())
            while tokens.accept(","):
                tokens.integer()
        elif tokens.accept(".section"):
            name = tokens.take()
            tokens.skip_past("}")
            self.sections.append((name, (start, tokens.consumed)))
        elif tokens.accept(".alias"):
            name = tokens.identifier()
            tokens.expect(",")
            self.aliases[name] = tokens.identifier()
            tokens.expect(";")
        elif not (_skip_pragma(tokens) or tokens.accept(";")):
            self._declaration()

    def _declaration(self) -> None:
        tokens = self.tokens
        start = tokens.start
        linkage = tokens.take()[1:] if tokens.token in _LINKAGES else ""
        if tokens.token in (".entry", ".func"):
            function = self._function(start, linkage)
            known = self.functions.get(function.name)
            if known and known.scopes and function.scopes:
                tokens.seek(start)
                tokens.fail(f"`{function.name[:80]}` is defined twice")
            if not (known and known.scopes):
                self.functions[function.name] = function
        elif tokens.token in SPACES or tokens.token == ".align":
            for variable in read_variables(tokens, linkage):
                if linkage != "extern" or variable.name not in self.variables:
                    self.variables[variable.name] = variable
        else:
            tokens.expected("a function or a variable")

    def _function(self, start: int, linkage: str) -> Function:
        tokens = self.tokens
        is_entry = tokens.take() == ".entry"
        skip_attribute(tokens)
        results = read_parameters(tokens)
        name = tokens.identifier()
        opening = tokens.start if tokens.token == "(" else tokens.consumed
        parameters = read_parameters(tokens)
        parameter_span = (opening, tokens.consumed)
        directives = _read_directives(tokens)
        body_start = tokens.end
        instructions: tuple[Instruction, ...] = ()
        scopes: tuple[Scope, ...] = ()
        if tokens.token == "{":
            instructions, scopes = self.bodies.read(results + parameters)
        elif tokens.token and tokens.token not in (*_LINKAGES, ".entry", ".func"):
            tokens.expect(";")
        return Function(
            name,
            is_entry,
            linkage,
            results,
            parameters,
            directives,
            instructions,
            scopes,
            (start, tokens.consumed),
            parameter_span,
            body_start,
        )


class _SimpleOperands(dict[str, Operand]):
    """The commonest operands by their text. Any other text is a `KeyError`."""

    def __missing__(self, text: str) -> Operand:
        match = _SIMPLE_OPERAND.fullmatch(text)
        if match is None:
            raise KeyError(text)
        name, number, single, base, offset = match.groups()
        operand: Operand
        if name:
            operand = Name(name)
        elif base:
            operand = Address(base, int(offset or 0))
        else:
            operand = int(number) if number else Float(int(single, 16), 32)
        self[text] = operand
        return operand


class _BodyReader:
    """Reads function bodies. Each distinct opcode and simple operand is read once in a module."""

    def __init__(self, tokens: Tokens) -> None:
        self.tokens = tokens
        self.opcodes: dict[str, tuple[str, tuple[str, ...]]] = {}
        self.operands = _SimpleOperands()
        self.locations: dict[tuple[int, ...], Location] = {}

    def read(
        self, parameters: tuple[Variable, ...]
    ) -> tuple[tuple[Instruction, ...], tuple[Scope, ...]]:
        tokens = self.tokens
        scope: Scope | None = Scope()
        assert scope is not None
        scope.names.update({parameter.name: parameter for parameter in parameters})
        scopes = [scope]
        instructions: list[Instruction] = []
        location = None
        position = tokens.end
        while scope is not None:
            match = _STATEMENT.match(tokens.text, position)
            if match is None:
                tokens.seek(position)
                scope = self._directive(scope, scopes)
                position = tokens.consumed
                continue
            position = match.end()
            if match["instruction"]:
                instructions.append(self._instruction(match, scope, location))
            elif match["position"]:
                location = self._location(match["position"], match["caller"])
            else:
                tokens.seek(position)
                name = match["label"]
                scope.names[name] = _read_labelled(tokens, name, len(instructions))
                position = tokens.consumed
        return tuple(instructions), tuple(scopes)

    def _directive(self, scope: Scope, scopes: list[Scope]) -> Scope | None:
        """Reads a brace or a declaration, and gives the scope that holds after it."""
        tokens = self.tokens
        if tokens.accept("}"):
            return scope.parent
        if tokens.accept("{"):
            tokens.check_depth(scope.depth + 1)
            scopes.append(Scope(scope))
            return scopes[-1]
        linkage = tokens.take()[1:] if tokens.token in _LINKAGES else ""
        if tokens.token in SPACES or tokens.token == ".align":
            for variable in read_variables(tokens, linkage):
                if variable.family is None:
                    scope.names[variable.name] = variable
                else:
                    scope.families[variable.name] = variable
        elif not (_skip_pragma(tokens) or tokens.accept(";")):
            tokens.expected("a declaration, `}` or an instruction that ends in `;`")
        return scope

    def _instruction(
        self, match: re.Match[str], scope: Scope, location: Location | None
    ) -> Instruction:
        negation, predicate, spelling, text = match.group("negation", "guard", "opcode", "operands")
        if spelling not in self.opcodes:
            opcode, *rest = "".join(spelling.split()).split(".")
            self.opcodes[spelling] = opcode, tuple(rest)
        opcode, modifiers = self.opcodes[spelling]
        try:
            operands = tuple(map(self.operands.__getitem__, text.split(","))) if text else ()
        except KeyError:
            operands = self._operands(*match.span("operands"), opcode == "call")
        guard = Name(predicate, 0, negation) if predicate else None
        start, end = match.span("instruction")
        return Instruction(opcode, modifiers, operands, guard, scope, location, start, end)

    def _operands(self, start: int, end: int, in_call: bool) -> tuple[Operand, ...]:
        tokens = self.tokens
        tokens.seek(start)
        operands: tuple[Operand, ...] = ()
        if tokens.token != ";":
            operands = tokens.separated(lambda: read_operand(tokens, in_call))
        if tokens.start != end:
            tokens.expected("`,` or `;`")
        return operands

    def _location(self, position: str, caller: str | None) -> Location:
        outer = None
        if caller:  # The latest `.loc` at the caller's position says where that was inlined.
            outer = self.locations.get(_position(caller)) or Location(*_position(caller))
        own = _position(position)
        location = self.locations[own] = Location(*own, outer)
        return location


def _position(text: str) -> tuple[int, int, int]:
    file, line, column = text.split()
    return int(file), int(line), int(column)


def _read_labelled(tokens: Tokens, name: str, index: int) -> Declaration:
    """What follows `name:`."""
    declaration: Declaration
    if tokens.accept(".branchtargets") or tokens.accept(".calltargets"):
        declaration = Targets(name, tokens.separated(tokens.identifier))
    elif tokens.accept(".callprototype"):
        results = read_parameters(tokens)
        tokens.expect("_")
        declaration = Prototype(name, results, read_parameters(tokens))
        _read_directives(tokens)
    else:
        return Label(name, index)
    tokens.expect(";")
    return declaration


def _read_directives(tokens: Tokens) -> dict[str, Directive]:
    directives = {}
    while tokens.token.startswith(".") and tokens.token not in (*_LINKAGES, ".entry", ".func"):
        if not _skip_pragma(tokens):
            start = tokens.start
            name = tokens.take()[1:]
            values = tokens.separated(tokens.integer) if tokens.token[:1].isdigit() else ()
            while tokens.token.startswith('"') or tokens.token == ",":
                tokens.take()
            directives[name] = Directive(values, (start, tokens.consumed))
    return directives


def _skip_pragma(tokens: Tokens) -> bool:
    if not tokens.accept(".pragma"):
        return False
    tokens.separated(tokens.string)
    tokens.expect(";")
    return True


def _unescape(path: str) -> str:
    """Compilers write quotes, backslashes and the bytes beyond ASCII as C does."""

    def byte(match: re.Match[bytes]) -> bytes:
        return bytes([int(match[1], 8)]) if match[1] else match[2]

    data = re.sub(rb"\\(?:([0-3][0-7]{2})|(.))", byte, path.encode(errors="replace"))
    return data.decode(errors="replace")
