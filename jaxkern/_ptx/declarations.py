"""Reads variables, parameters and initialisers."""

import math
import re

from jaxkern._ptx.operands import read_integer, read_value
from jaxkern._ptx.syntax import TYPE_SIZES, Value, Variable
from jaxkern._ptx.tokens import Tokens

SPACES = frozenset((".reg", ".param", ".local", ".shared", ".global", ".const"))
_LANES = {".v2": 2, ".v4": 4, ".v8": 8}
_DECIMAL = re.compile(r"\s*(?:0|[1-9]\d{0,17})\s*", re.ASCII)
_DIGITS = re.compile(r"\{([\d\s,]*+)\}", re.ASCII)
_MAX_PADDING = 1024  # Zeros that one short row of a nested initialiser may stand for.


def read_variables(tokens: Tokens, linkage: str = "") -> tuple[Variable, ...]:
    """One statement, which may declare several."""
    kind = _kind(tokens, linkage)
    variables = tokens.separated(lambda: _declarator(tokens, kind))
    tokens.expect(";")
    return variables


def read_parameters(tokens: Tokens) -> tuple[Variable, ...]:
    """A list in parentheses, if there is one."""
    if tokens.token != "(":
        return ()
    return tokens.enclosed("(", lambda: _declarator(tokens, _kind(tokens, "")), ")")


def skip_attribute(tokens: Tokens) -> bool:
    """Skips `.attribute(.managed)` or `.attribute(.unified(1, 2))`."""
    if not tokens.accept(".attribute"):
        return False

    def attribute() -> None:
        tokens.take()
        if tokens.token == "(":
            tokens.enclosed("(", tokens.integer, ")")

    tokens.enclosed("(", attribute, ")")
    return True


def _kind(tokens: Tokens, linkage: str) -> Variable:
    """All that comes before the name."""
    space = type_name = ""
    lanes, is_pointer = 1, False
    aligns = [0, 1]  # Of the variable and, after `.ptr`, of what it points to.
    while tokens.token.startswith("."):
        word = tokens.token.partition("::")[0]
        if skip_attribute(tokens):
            continue
        if tokens.accept(".align"):
            aligns[is_pointer] = tokens.integer()
            if aligns[is_pointer].bit_count() != 1:
                tokens.fail("an alignment must be a power of two")
            continue
        if word in SPACES:
            space = space or word[1:]
        elif word in _LANES:
            lanes = _LANES[word]
        elif word[1:] in TYPE_SIZES:
            type_name = word[1:]
        elif word == ".ptr":
            is_pointer = True
        else:
            tokens.expected("a type")
        tokens.take()
    if not (space and type_name):
        tokens.expected("a type" if space else "a state space such as `.param`")
    align = aligns[0] or TYPE_SIZES[type_name] * lanes
    return Variable("", space, type_name, lanes, (), align, None, linkage, (), aligns[1])


def _declarator(tokens: Tokens, kind: Variable) -> Variable:
    name = tokens.identifier()
    if tokens.accept("<"):
        family = tokens.integer()
        tokens.expect(">")
        return kind._replace(name=name, family=family)
    shape: list[int] = []
    while tokens.accept("["):
        shape.append(0 if tokens.token == "]" else read_integer(tokens))
        if shape[-1] < 0:
            tokens.fail(f"`{name[:40]}` has a negative size")
        tokens.check_depth(len(shape))
        tokens.expect("]")
    values: list[Value] = []
    if tokens.accept("="):
        if kind.type.endswith("ref"):
            tokens.skip_past("}")
        else:
            values = _initializer(tokens, shape + [kind.lanes] * (kind.lanes > 1))
        if shape[:1] == [0]:
            shape[0] = -(-len(values) // max(math.prod(shape[1:]) * kind.lanes, 1))
        if len(values) > math.prod(shape) * kind.lanes:
            tokens.fail(f"`{name[:40]}` has more initial values than elements")
    return kind._replace(name=name, shape=tuple(shape), initializer=tuple(values))


def _initializer(tokens: Tokens, shape: list[int]) -> list[Value]:
    if tokens.token != "{":
        return [read_value(tokens)]
    if not shape:
        return list(tokens.enclosed("{", lambda: read_value(tokens), "}"))
    if len(shape) == 1 and (table := _DIGITS.match(tokens.text, tokens.start)):
        items = table[1].split(",")
        if all(map(_DECIMAL.fullmatch, set(items))):
            tokens.seek(table.end())
            return list(map(int, items))
    values: list[Value] = []
    row = math.prod(shape[1:])

    def item() -> None:
        if tokens.token == "{" and row:
            padding = -len(values) % row
            if padding > _MAX_PADDING:
                tokens.fail(f"a row of the initialiser leaves out more than {_MAX_PADDING} values")
            values.extend([0] * padding)
        values.extend(_initializer(tokens, shape[1:]))

    tokens.enclosed("{", item, "}")
    return values
