"""Expands the source's own macros, to see the declarations that they make."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import NamedTuple

from jaxkern._errors import CompileError
from jaxkern._source.tokens import split

_MAX_NESTING = 200
_MAX_STEPS = 1 << 20
_STEPS_PER_TOKEN = 16


class Macro(NamedTuple):
    """`parameters` is None for a macro without parentheses."""

    parameters: tuple[str, ...] | None
    body: tuple[str, ...]
    variadic: bool = False
    directive: str = ""


class _Final(str):
    """A macro's name met within its own expansion, which is never expanded."""


class _ExpansionEnd(str):
    """Marks where the expansion of the named macro ends."""


def is_final(token: str) -> bool:
    """Whether the token names a macro, but came out of that macro's own expansion."""
    return isinstance(token, _Final)


class Macros:
    """The macros in force, and a bound on the work of expanding them."""

    def __init__(self, table: dict[str, Macro] | None = None) -> None:
        self.table = table or {}
        self._active: set[str] = set()
        self._steps = _MAX_STEPS

    def define(self, directive: str) -> str:
        """Records a `#define` line, and returns the macro's name."""
        name, *rest = split(directive)[2:] or [""]
        if ")" in rest and re.search(r"define(?:\s|\\\n)++[\w$]++\(", directive):
            close = rest.index(")")
            names = [token for token in rest[1:close] if token not in (",", "...")]
            variadic = rest[close - 1] == "..."
            if variadic and rest[close - 2] in ("(", ","):
                names.append("__VA_ARGS__")
            self.table[name] = Macro(tuple(names), tuple(rest[close + 1 :]), variadic, directive)
        else:
            self.table[name] = Macro(None, tuple(rest), False, directive)
        return name

    def allow(self, tokens: int) -> None:
        """Raises the bound in proportion to more source text."""
        self._steps += _STEPS_PER_TOKEN * tokens

    def spend(self, steps: int, name: str) -> None:
        """Counts work done for the macro or header `name`."""
        self._steps -= steps
        if self._steps < 0:
            raise CompileError(
                f"Expanding `{name}` takes the source past the limit of {_MAX_STEPS:,} tokens plus "
                f"{_STEPS_PER_TOKEN} for each token written. Use a loop or a template instead."
            )

    def expand(self, tokens: list[str], depth: int = 0) -> list[str]:
        """`tokens` with all macros expanded."""
        if self.table.keys().isdisjoint(tokens):
            return tokens
        if depth > _MAX_NESTING:
            raise CompileError(f"Macro calls nest deeper than the limit of {_MAX_NESTING}.")
        return self._rescan(tokens[::-1], [], 0, depth)[0]

    def expand_at(self, tokens: list[str], index: int) -> tuple[list[str], int]:
        """The expansion of the macro at `index`, and the index that follows its arguments."""
        return self._rescan([tokens[index]], tokens, index + 1, 0)

    def _rescan(
        self, stack: list[str], rest: list[str], index: int, depth: int
    ) -> tuple[list[str], int]:
        def following() -> Iterator[str]:
            nonlocal index
            while stack or index < len(rest):
                if not stack:
                    index += 1
                    yield rest[index - 1]
                elif isinstance(token := stack.pop(), _ExpansionEnd):
                    self._active.discard(token)
                else:
                    yield _Final(token) if token in self._active else token

        result: list[str] = []
        while stack:
            name = stack.pop()
            if isinstance(name, _ExpansionEnd):
                self._active.discard(name)
            elif name not in self.table or isinstance(name, _Final) or name in self._active:
                result.append(_Final(name) if name in self._active else name)
            elif (macro := self.table[name]).parameters is None:
                self._push(stack, name, self._substitute(name, macro, {}, depth))
            elif _peek(stack, rest, index) == "(":
                arguments = _arguments(macro, following())
                self.spend(sum(map(len, arguments.values())), name)
                self._push(stack, name, self._substitute(name, macro, arguments, depth))
            else:
                result.append(name)
        return result, index

    def _push(self, stack: list[str], name: str, tokens: list[str]) -> None:
        self._active.add(name)
        stack.append(_ExpansionEnd(name))
        stack.extend(reversed(tokens))

    def _substitute(
        self, name: str, macro: Macro, arguments: dict[str, list[str]], depth: int
    ) -> list[str]:
        body = ["", *_resolve_optional(macro.body, bool(arguments.get("__VA_ARGS__"))), ""]
        result: list[str] = []
        expanded: dict[str, list[str]] = {}
        for before, token, after in zip(body, body[1:], body[2:], strict=False):
            if token == "##" or (token == "#" and after in arguments):
                continue
            if token not in arguments:
                part = [token]
            elif before == "#":
                part = ['"' + re.sub(r'["\\]', r"\\\g<0>", " ".join(arguments[token])) + '"']
            elif "##" in (before, after):
                part = arguments[token] or [""]
            else:
                if token not in expanded:
                    expanded[token] = self.expand(arguments[token], depth + 1)
                part = expanded[token]
            if before == "##" and result:
                part = _paste(result.pop(), part)
            self.spend(len(part) + (len(part[0]) >> 4 if part else 0) + 1, name)
            result += part
        return [token for token in result if token]


def _peek(stack: list[str], rest: list[str], index: int) -> str:
    for token in reversed(stack):
        if not isinstance(token, _ExpansionEnd):
            return token
    return rest[index] if index < len(rest) else ""


def _paste(left: str, right: list[str]) -> list[str]:
    if left == ",":  # `, ##__VA_ARGS__` loses its comma if there are no arguments.
        return [left, *right] if right[0] else right
    return [left + right[0], *right[1:]]


def _arguments(macro: Macro, tokens: Iterator[str]) -> dict[str, list[str]]:
    names = macro.parameters or ()
    values: list[list[str]] = [[]]
    depth = 0
    next(tokens)
    for token in tokens:
        depth += (token == "(") - (token == ")")
        if depth < 0:
            break
        if token == "," and not depth and not (macro.variadic and len(values) >= len(names)):
            values.append([])
        elif token[0] != "#":
            values[-1].append(token)
    return {name: values[i] if i < len(values) else [] for i, name in enumerate(names)}


def _resolve_optional(body: tuple[str, ...], present: bool) -> Iterator[str]:
    """The body with each `__VA_OPT__(...)` replaced by its content or by nothing."""
    tokens = iter(body)
    for token in tokens:
        if token != "__VA_OPT__":
            yield token
            continue
        depth = 0
        for inner in tokens:
            depth += (inner == "(") - (inner == ")")
            if depth <= 0:
                break
            if present and (depth > 1 or inner != "("):
                yield inner
