"""Reads operands, constant expressions and the values of initialisers."""

import operator
import re
import struct
from collections.abc import Callable
from typing import Any

from jaxkern._ptx.ir import (
    Address,
    Element,
    Float,
    Group,
    Modified,
    Name,
    Operand,
    Pair,
    Reference,
    Register,
    Value,
    Vector,
)
from jaxkern._ptx.tokens import Tokens, is_identifier

_FLOAT = re.compile(
    r"0[fF]([\da-fA-F]{8})|0[dD]([\da-fA-F]{16})|\d*+\.\d*+(?:[eE].*)?|\d++[eE].*", re.ASCII
)
_BYTE_MASKS = {0xFF << 8 * byte: byte for byte in range(8)}
_MASK = 2**64 - 1


def _divide(a: Any, b: Any) -> Any:
    if isinstance(a, float) or isinstance(b, float):
        return a / b
    return abs(a) // abs(b) * (-1 if (a < 0) != (b < 0) else 1)


_LEVELS: list[dict[str, Callable[[Any, Any], Any]]] = [
    {"||": lambda a, b: bool(a or b)},
    {"&&": lambda a, b: bool(a and b)},
    {"|": operator.or_},
    {"^": operator.xor},
    {"&": operator.and_},
    {"==": operator.eq, "!=": operator.ne},
    {"<": operator.lt, ">": operator.gt, "<=": operator.le, ">=": operator.ge},
    {"<<": lambda a, b: a << min(b, 64), ">>": operator.rshift},
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul, "/": _divide, "%": lambda a, b: (a & _MASK) % (b & _MASK)},
]
_BINARY = {sign: (level, f) for level, signs in enumerate(_LEVELS) for sign, f in signs.items()}
_UNARY: dict[str, Callable[[Any], Any]] = {
    "+": operator.pos,
    "-": operator.neg,
    "!": operator.not_,
    "~": lambda a: ~a & _MASK,
}


Resolver = Callable[[str], Register | Name]  # What a name means where it stands.


def read_operand(
    tokens: Tokens, resolve: Resolver, in_call: bool = False, depth: int = 0
) -> Operand:
    tokens.check_depth(depth)

    def item() -> Operand:
        return read_operand(tokens, resolve, depth=depth + 1)

    if tokens.token == "[":
        return _address(tokens, item)
    if tokens.token == "(" and in_call:
        return Group(tokens.enclosed("(", item, ")"))
    first: Operand
    if tokens.token == "{":
        first = Vector(tokens.enclosed("{", item, "}"))
    elif (name := _name(tokens, resolve)) is None:
        return _constant(tokens)
    elif isinstance(name, Name) and tokens.token == "[":
        first = Element(name, _address(tokens, item))
    else:
        first = name
    return Pair(first, item()) if tokens.accept("|") else first


def named(
    base: Register | Name, prefix: str = "", selector: str = "", offset: int = 0
) -> Register | Name | Modified:
    """The operand for a name with what was written around it."""
    if isinstance(base, Name):
        base, selector, offset = Name(base.name + selector, offset), "", 0
    return Modified(base, prefix, selector, offset) if prefix or selector or offset else base


def read_value(tokens: Tokens, masked: bool = False) -> Value:
    """One scalar of an initialiser."""
    if tokens.token == "generic" or _is_name(tokens.token):
        name = tokens.take()
        generic = name == "generic" and tokens.accept("(")
        if generic:
            name = tokens.identifier()
            tokens.expect(")")
        return Reference(name, _offset(tokens), generic)
    value = _constant(tokens)
    if masked or value not in _BYTE_MASKS or not tokens.accept("("):
        return value
    byte = _BYTE_MASKS[value]  # type: ignore[index]
    inner = read_value(tokens, masked=True)
    if isinstance(inner, Float):
        tokens.fail("a mask applies only to an integer or an address")
    tokens.expect(")")
    return inner >> 8 * byte & 0xFF if isinstance(inner, int) else inner._replace(byte=byte)


def read_integer(tokens: Tokens) -> int:
    value = _constant(tokens)
    if not isinstance(value, int):
        tokens.fail("expected an integer, but found a float")
    return value


def _is_name(token: str) -> bool:
    return token != "WARP_SZ" and is_identifier(token) is not None


def _name(tokens: Tokens, resolve: Resolver) -> Register | Name | Modified | None:
    start = tokens.start
    prefix = tokens.take() if tokens.token in ("!", "-") else ""
    if not _is_name(tokens.token):
        tokens.seek(start)
        return None
    base, selectors = resolve(tokens.take()), []
    while tokens.token.startswith("."):
        selectors.append(tokens.take())
    return named(base, prefix, "".join(selectors), _offset(tokens))


def _offset(tokens: Tokens) -> int:
    return read_integer(tokens) if tokens.token in ("+", "-") else 0


def _address(tokens: Tokens, item: Callable[[], Operand]) -> Address:
    items = tokens.enclosed("[", item, "]")
    rest = items[1:], tokens.accept(".unified")
    match items[:1]:
        case (Register() as base,):
            return Address(base, 0, *rest)
        case (Name(name, offset),):
            return Address(Name(name), offset, *rest)
        case (Modified(base, "", selector, offset),):
            return Address(named(base, "", selector), offset, *rest)
        case (int(offset),):
            return Address(None, offset, *rest)
    tokens.fail("an address must start with a name or an integer")


def _constant(tokens: Tokens) -> int | Float:
    try:
        value = _expression(tokens, 0)
    except (ArithmeticError, TypeError, ValueError):
        tokens.fail("the constant expression has no value")
    if isinstance(value, float):
        return Float(int.from_bytes(struct.pack("<d", value), "little"), 64)
    return value


def _expression(tokens: Tokens, depth: int) -> Any:
    value = _binary(tokens, 0, depth)
    if not tokens.accept("?"):
        return value
    chosen = _expression(tokens, depth + 1)
    tokens.expect(":")
    other = _expression(tokens, depth + 1)
    return chosen if _number(value) else other


def _binary(tokens: Tokens, lowest: int, depth: int) -> Any:
    value = _unary(tokens, depth)
    while tokens.token in _BINARY and _BINARY[tokens.token][0] >= lowest:
        level, function = _BINARY[tokens.take()]
        right = _binary(tokens, level + 1, depth + 1)
        value = _wrap(function(_number(value), _number(right)))
    return value


def _unary(tokens: Tokens, depth: int) -> Any:
    tokens.check_depth(depth)
    if tokens.token in _UNARY:
        sign = tokens.take()
        value = _unary(tokens, depth + 1)
        if isinstance(value, Float) and sign == "-":
            return value._replace(bits=value.bits ^ 1 << value.width - 1)
        return _wrap(_UNARY[sign](_number(value)))
    if not tokens.accept("("):
        return _literal(tokens)
    if tokens.token in (".s64", ".u64"):
        bias = 2**63 if tokens.take() == ".s64" else 0
        tokens.expect(")")
        return (_number(_unary(tokens, depth + 1)) + bias & _MASK) - bias
    value = _expression(tokens, depth + 1)
    tokens.expect(")")
    return value


def _literal(tokens: Tokens) -> int | float | Float:
    if tokens.accept("WARP_SZ"):
        return 32
    match = _FLOAT.fullmatch(tokens.token)
    if match is None:
        if not tokens.token[:1].isdigit():
            tokens.expected("an operand")
        return tokens.integer()
    tokens.take()
    digits = match[1] or match[2]
    return Float(int(digits, 16), 4 * len(digits)) if digits else float(match[0])


def _number(value: Any) -> Any:
    if not isinstance(value, Float):
        return value
    data = value.bits.to_bytes(value.width // 8, "little")
    return struct.unpack("<f" if value.width == 32 else "<d", data)[0]


def _wrap(value: Any) -> Any:
    if isinstance(value, float):
        return value
    return int(value) if -(2**63) <= value <= _MASK else value & _MASK
