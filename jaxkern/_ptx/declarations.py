"""Reads variables, parameters, initialisers and directives."""

import math
import re

from jaxkern._ptx.ir import TYPE_SIZES, Directive, Value, Variable
from jaxkern._ptx.operands import read_integer, read_value
from jaxkern._ptx.tokens import Tokens

LINKAGES = (".extern", ".visible", ".weak", ".common")
SPACES = frozenset((".reg", ".param", ".local", ".shared", ".global", ".const"))
_LANES = {".v2": 2, ".v4": 4, ".v8": 8}
_DECIMAL = re.compile(r"\s*(?:0|[1-9]\d{0,17})\s*", re.ASCII)
# CUDA's headers leave hundreds of variables in a module, so the usual form bypasses the tokens.
_PLAIN = re.compile(
    r"""\.(reg|param|local|shared|global|const) \s++ (?:\.align \s++ (1|2|4|8|16) \s++)?
    \.(pred|[bsu](?:8|16|32|64)|f32|f64) \s++ ([A-Za-z_$][\w$]*+|%[\w$]++)
    (?: \[([1-9]\d{0,17})\] | \s*+=\s*+(-?[1-9]\d{0,17})(?=;) )? (?=\s*+[;,)<])""",
    re.VERBOSE | re.ASCII,
)
_DIGITS = re.compile(r"\{([\d\s,]*+)\}", re.ASCII)


def starts_variable(tokens: Tokens) -> bool:
    return tokens.token in SPACES or tokens.token == ".align"


def read_linkage(tokens: Tokens) -> str:
    return tokens.take()[1:] if tokens.token in LINKAGES else ""


def read_variables(tokens: Tokens, linkage: str = "") -> list[tuple[Variable, int | None]]:
    """One statement's variables, each with the size of its family: `%r<10>` is %r0 to %r9."""
    first = _variable(tokens, linkage)
    variables = [(first, _family(tokens))]
    while tokens.accept(","):
        kind = first._replace(shape=(), initializer=(), sampler="")
        variables.append((_declarator(tokens, kind), _family(tokens)))
    tokens.expect(";")
    return variables


def read_parameters(tokens: Tokens) -> tuple[Variable, ...]:
    """A list in parentheses, if there is one."""
    if tokens.token != "(":
        return ()
    return tokens.enclosed("(", lambda: _variable(tokens, ""), ")")


def read_attribute(tokens: Tokens) -> str:
    """`.attribute(.managed)` or `.attribute(.unified(1, 2))`, if there is one."""
    start = tokens.start
    if not tokens.accept(".attribute"):
        return ""

    def attribute() -> None:
        tokens.take()
        if tokens.token == "(":
            tokens.enclosed("(", tokens.integer, ")")

    tokens.enclosed("(", attribute, ")")
    return tokens.since(start)


def read_pragma(tokens: Tokens) -> tuple[str, ...]:
    """The strings of a pragma, if there is one."""
    if not tokens.accept(".pragma"):
        return ()
    strings = tokens.separated(tokens.string)
    tokens.expect(";")
    return strings


def read_directives(tokens: Tokens) -> tuple[Directive, ...]:
    """Those that follow a function's parameters."""
    directives = []
    while tokens.token.startswith(".") and tokens.token not in (*LINKAGES, ".entry", ".func"):
        if strings := read_pragma(tokens):
            directives.append(Directive("pragma", strings))
            continue
        name = tokens.take()[1:]
        has_values = tokens.token[:1].isdigit() or tokens.token.startswith('"')
        values = tokens.separated(lambda: _number_or_string(tokens)) if has_values else ()
        directives.append(Directive(name, values))
    return tuple(directives)


def _number_or_string(tokens: Tokens) -> int | str:
    return tokens.string() if tokens.token.startswith('"') else tokens.integer()


def _variable(tokens: Tokens, linkage: str) -> Variable:
    match = _PLAIN.match(tokens.text, tokens.start)
    if match is None:
        return _declarator(tokens, _kind(tokens, linkage))
    tokens.seek(match.end())
    space, align, kind, name, size, value = match.groups()
    shape, values = (int(size),) if size else (), (int(value),) if value else ()
    return Variable(name, space, kind, 1, shape, int(align or TYPE_SIZES[kind]), linkage, values)


def _family(tokens: Tokens) -> int | None:
    if not tokens.accept("<"):
        return None
    size = tokens.integer()
    tokens.expect(">")
    return size


def _kind(tokens: Tokens, linkage: str) -> Variable:
    """All that comes before the name."""
    kind = Variable("", "", "", align=0, linkage=linkage)
    while tokens.token.startswith("."):
        word = tokens.token.partition("::")[0]
        if word == ".attribute":
            kind = kind._replace(attribute=read_attribute(tokens))
        elif word == ".ptr":
            start = tokens.start
            tokens.take()
            if tokens.token in SPACES:
                tokens.take()
            align = _alignment(tokens) if tokens.token == ".align" else 1
            kind = kind._replace(pointee_align=align, pointer=tokens.since(start))
        elif word == ".align":
            kind = kind._replace(align=_alignment(tokens))
        elif word in SPACES:
            tokens.take()
            kind = kind._replace(space=word[1:])
        elif word in _LANES:
            kind = kind._replace(lanes=_LANES[tokens.take()[:3]])
        elif word[1:] in TYPE_SIZES:
            tokens.take()
            kind = kind._replace(type=word[1:])
        else:
            tokens.expected("a type")
    if not (kind.space and kind.type):
        tokens.expected("a type" if kind.space else "a state space such as `.param`")
    return kind._replace(align=kind.align or TYPE_SIZES[kind.type] * kind.lanes)


def _alignment(tokens: Tokens) -> int:
    tokens.expect(".align")
    align = tokens.integer()
    if align.bit_count() != 1:
        tokens.fail("an alignment must be a power of two")
    return align


def _declarator(tokens: Tokens, kind: Variable) -> Variable:
    name = tokens.identifier()
    shape: list[int] = []
    while tokens.accept("["):
        shape.append(0 if tokens.token == "]" else read_integer(tokens))
        if shape[-1] < 0:
            tokens.fail(f"`{name[:40]}` has a negative size")
        tokens.check_depth(len(shape))
        tokens.expect("]")
    if not tokens.accept("="):
        return kind._replace(name=name, shape=tuple(shape))
    start = tokens.start
    if kind.type.endswith("ref"):
        tokens.skip_past("}")
        return kind._replace(name=name, shape=tuple(shape), sampler=tokens.since(start))
    values, rows = _initializer(tokens)
    if shape[:1] == [0]:
        shape[0] = max(rows, -(-len(values) // max(math.prod(shape[1:]) * kind.lanes, 1)))
    if len(values) > math.prod(shape) * kind.lanes:
        tokens.fail(f"`{name[:40]}` has more initial values than elements")
    return kind._replace(name=name, shape=tuple(shape), initializer=tuple(values))


def _initializer(tokens: Tokens, depth: int = 0) -> tuple[list[Value], int]:
    """The values, and the number of rows in braces. ptxas does not pad a short row."""
    tokens.check_depth(depth)
    if tokens.token != "{":
        return [read_value(tokens)], 0
    if table := _DIGITS.match(tokens.text, tokens.start):
        items = table[1].split(",")
        if all(map(_DECIMAL.fullmatch, set(items))):
            tokens.seek(table.end())
            return list(map(int, items)), 0
    rows = tokens.enclosed("{", lambda: (tokens.token, _initializer(tokens, depth + 1)[0]), "}")
    return [value for _, row in rows for value in row], sum(first == "{" for first, _ in rows)
