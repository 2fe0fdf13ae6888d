"""Evaluates the expression of an `#if`, once its macros are expanded."""

from __future__ import annotations

import operator
import re
from collections.abc import Callable

_MAX_NESTING = 100


def _divide(a: int, b: int) -> int:
    return 0 if not b else abs(a) // abs(b) * (1 if (a < 0) == (b < 0) else -1)


_LEVELS: tuple[dict[str, Callable[[int, int], int]], ...] = (
    dict.fromkeys(("||", "or"), lambda a, b: bool(a or b)),
    dict.fromkeys(("&&", "and"), lambda a, b: bool(a and b)),
    {"|": operator.or_},
    {"^": operator.xor},
    {"&": operator.and_},
    {"==": operator.eq, "!=": operator.ne},
    {"<": operator.lt, "<=": operator.le, ">": operator.gt, ">=": operator.ge},
    {"<<": lambda a, b: a << (b & 63), ">>": lambda a, b: a >> (b & 63)},
    {"+": operator.add, "-": operator.sub},
    {"*": operator.mul, "/": _divide, "%": lambda a, b: a - b * _divide(a, b)},
)
_BINARY = {name: (i, apply) for i, level in enumerate(_LEVELS) for name, apply in level.items()}
_UNARY: dict[str, Callable[[int], int]] = {
    "!": operator.not_,
    "not": operator.not_,
    "~": operator.invert,
    "-": operator.neg,
    "+": operator.pos,
}


def holds(tokens: list[str]) -> bool:
    """Whether the condition is true. One that makes no sense is left for the compiler to refuse."""
    try:
        return bool(_expression(tokens[::-1], -1, 0))
    except (IndexError, ValueError):
        return False


def _expression(stack: list[str], lowest: int, depth: int) -> int:
    value = _operand(stack, depth + 1)
    while stack and stack[-1] in _BINARY and _BINARY[stack[-1]][0] >= lowest:
        level, apply = _BINARY[stack.pop()]
        value = apply(value, _expression(stack, level + 1, depth + 1))
        value = (value + 2**63) % 2**64 - 2**63
    if lowest < 0 and stack[-1:] == ["?"]:
        stack.pop()
        then = _expression(stack, -1, depth + 1)
        stack.pop()
        otherwise = _expression(stack, -1, depth + 1)
        return then if value else otherwise
    return value


def _operand(stack: list[str], depth: int) -> int:
    if depth > _MAX_NESTING:
        raise ValueError
    token = stack.pop()
    if token in _UNARY:
        return _UNARY[token](_operand(stack, depth + 1))
    if token == "(":
        value = _expression(stack, -1, depth)
        stack.pop()
        return value
    if token[0].isdigit():
        digits = token.replace("'", "").rstrip("uUlL")
        return int(digits, 8 if re.fullmatch(r"0\d+", digits) else 0)
    if token[0] == "'":
        return ord(token[1])
    if stack[-1:] == ["("]:  # A question to the compiler, such as __has_builtin(x).
        del stack[
            len(stack) - 1 - next((i for i, t in enumerate(reversed(stack)) if t == ")"), 0) :
        ]
    return token == "true"
