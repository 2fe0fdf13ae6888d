"""A cursor over the tokens of PTX text."""

import re
from collections.abc import Callable
from typing import NoReturn, TypeVar

from jaxkern._errors import CompileError

T = TypeVar("T")

IDENTIFIER = r"[A-Za-z_$%][\w$]*+"
MAX_DEPTH = 64  # Of scopes, brackets and expressions.

_TOKEN = re.compile(
    r"""\s*+(
        [A-Za-z_$][\w$]*+ | %[\w$]++ | \.[A-Za-z_]\w*+(?:::\w+)*
      | (?:\d++\.\d*+|\.\d++)(?:[eE][-+]?\d+)? | \d++[eE][-+]?\d+ | \d\w*+
      | "(?:[^"\\\n]|\\.)*" | << | >> | [<>=!]= | && | \|\| | \S | \Z
    )""",
    re.VERBOSE | re.ASCII,
)
_STRING_OR_COMMENT = re.compile(r'"(?:[^"\\\n]|\\.)*"?|//[^\n]*|/\*(?s:.*?)(?:\*/|\Z)')
_INTEGER = re.compile(
    r"(0[xX][\da-fA-F]{1,64}|0[bB][01]{1,64})U?|(0[0-7]{0,64})U?|([1-9]\d{0,63})U?"
)
is_identifier = re.compile(r"[A-Za-z_$][\w$]*|%[\w$]+", re.ASCII).fullmatch


def blank_comments(text: str) -> str:
    """`text` with spaces for its comments, keeping every position and line."""

    def blank(match: re.Match[str]) -> str:
        found = match[0]
        if found[0] == '"':
            return found
        return "\n".join([" " * len(line) for line in found.split("\n")])

    return _STRING_OR_COMMENT.sub(blank, text)


def integer_value(token: str) -> int | None:
    match = _INTEGER.fullmatch(token)
    if match is None:
        return None
    return int(match[2], 8) if match[2] else int(match[1] or match[3], 0)


class Tokens:
    """`token` is the next token, or "" at the end. It lies from `start` to `end`."""

    def __init__(self, text: str) -> None:
        self.text = text
        self.seek(0)

    def seek(self, position: int) -> None:
        match = _TOKEN.match(self.text, position)
        assert match is not None
        self.consumed = position
        self.token: str = match[1]
        self.start, self.end = match.span(1)

    def take(self) -> str:
        token = self.token
        self.seek(self.end)
        return token

    def accept(self, token: str) -> bool:
        if self.token != token:
            return False
        self.seek(self.end)
        return True

    def expect(self, token: str) -> None:
        if not self.accept(token):
            self.expected(f"`{token}`")

    def identifier(self) -> str:
        if not is_identifier(self.token):
            self.expected("a name")
        return self.take()

    def integer(self) -> int:
        value = integer_value(self.token)
        if value is None or value >= 2**64:
            self.expected("an integer of at most 64 bits")
        self.take()
        return value

    def string(self) -> str:
        if len(self.token) < 2 or self.token[0] != '"':
            self.expected("a string")
        return self.take()[1:-1]

    def separated(self, item: Callable[[], T]) -> tuple[T, ...]:
        """One or more items with commas between them."""
        items = [item()]
        while self.accept(","):
            items.append(item())
        return tuple(items)

    def enclosed(self, opening: str, item: Callable[[], T], closing: str) -> tuple[T, ...]:
        self.expect(opening)
        items = () if self.token == closing else self.separated(item)
        self.expect(closing)
        return items

    def skip_past(self, character: str) -> None:
        found = self.text.find(character, self.start)
        if found < 0:
            self.fail(f"no `{character}` follows")
        self.seek(found + 1)

    def since(self, start: int) -> str:
        """The text from `start` to the end of the last token taken."""
        return self.text[start : self.consumed]

    def check_depth(self, depth: int) -> None:
        if depth > MAX_DEPTH:
            self.fail(f"it is nested more than {MAX_DEPTH} deep")

    def expected(self, what: str) -> NoReturn:
        found = f"`{self.token[:40]}`" if self.token else "the end of the text"
        self.fail(f"expected {what}, but found {found}")

    def fail(self, problem: str) -> NoReturn:
        number = self.text.count("\n", 0, self.start) + 1
        first = max(self.text.rfind("\n", 0, self.start) + 1, self.start - 80)
        line = self.text[first : self.start + 80].partition("\n")[0].strip()
        raise CompileError(f"Cannot read line {number} of the PTX: {problem}.\n  {line}")
