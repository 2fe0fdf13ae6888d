"""Splits C++ text into tokens, in linear time whatever the text."""

from __future__ import annotations

import functools
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

# Comments and literals that are never closed run to the end of their line or of the text.
_COMMENT = r"//(?:\\\n|[^\n])*+|/\*.*?(?:\*/|\Z)"
_QUOTED = r""""(?:\\.|[^"\\\n])*+"?|'(?:\\.|[^'\\\n])*+'?"""
_RAW = r'(?:u8|[uUL])?R"(?P<end>[^\s()\\"]{0,16})\(.*?(?:\)(?P=end)"|\Z)'
_NUMBER = r"\.?\d(?:[eEpP][-+]|'?\w|\.)*+"
_OPERATOR = r"::|->|\.\.\.|<<=?|>>=?|&&|\|\||\+\+|--|[-+*/%&|^<>=!]=|\#\#"
_DIRECTIVE = rf"\#(?:{_COMMENT}|{_NUMBER}|\w++|{_QUOTED}|\\\n|[^\n])*+"


@functools.cache
def _pattern(first: str) -> re.Pattern[str]:
    common = r"[][(){};,]"  # The last alternative would take these too, but later.
    token = rf"{common}|{first}{_RAW}|{_NUMBER}|[\w$]++|{_QUOTED}|{_OPERATOR}|."
    return re.compile(rf"(?:\s++|\\\n|{_COMMENT})*+({token}|\Z)", re.DOTALL)


OPENERS = {"(": ")", "[": "]", "{": "}"}
CLOSERS = frozenset(OPENERS.values())


class SourceTokens(NamedTuple):
    """Tokens and the offsets where they start. A whole directive is one token."""

    texts: list[str]
    starts: list[int]


def tokenize(text: str) -> SourceTokens:
    """The tokens of a file."""
    texts, starts = [], []
    shared: dict[str, str] = {}
    for match in _pattern(_DIRECTIVE + "|").finditer(text):
        if token := match[1]:
            texts.append(shared.setdefault(token, token))
            starts.append(match.start(1))
    return SourceTokens(texts, starts)


def directives(text: str) -> SourceTokens:
    """The directives alone, found many times faster than all tokens."""
    tokens, comment_end = SourceTokens([], []), 0
    comments = re.compile(r"/(?:/[^\n]*+|\*.*?(?:\*/|\Z))", re.DOTALL).finditer(text)
    comment = next(comments, None)
    for match in re.compile(_DIRECTIVE, re.DOTALL).finditer(text):
        start = match.start()
        while comment and comment.start() < start:
            comment_end, comment = comment.end(), next(comments, None)
        if start >= comment_end and not text[text.rfind("\n", 0, start) + 1 : start].strip():
            tokens.texts.append(match[0])
            tokens.starts.append(start)
    return tokens


def uncommented(text: str) -> str:
    """Part of a directive on one line, without a comment that would swallow what follows it."""
    pattern = r"""(?s)("[^"]*"|'\\?.')|/\*.*?(?:\*/|\Z)|//.*"""
    return re.sub(pattern, lambda match: match[1] or " ", text.replace("\\\n", "")).strip()


def split(text: str) -> list[str]:
    """The tokens without their places. Here `#` is an operator, so directives are split too."""
    pattern = _pattern("" if "#" in text else _DIRECTIVE + "|")  # Each takes milliseconds to build.
    return [token for token, _ in pattern.findall(text) if token]


def places(token: str, tokens: list[str]) -> list[int]:
    """Each index of a token, which is seldom there at all."""
    return [at for at, each in enumerate(tokens) if each == token] if token in tokens else []


def words(text: str) -> frozenset[str]:
    """The set of the words in `text`."""
    return frozenset(text.split())


def is_name(token: str) -> bool:
    """Whether the token is an identifier or a keyword."""
    return token.isidentifier() or ("$" in token and token.replace("$", "_").isidentifier())


def join(tokens: Sequence[str]) -> str:
    """The tokens as a person would write a type."""
    text = " ".join(tokens)
    return re.sub(r" (?=[,*&<>()\[\]]|::)|(?:(?<=[<(\[])|(?<=::)) ", "", text)


def nesting(tokens: Sequence[str]) -> Iterator[tuple[int, str]]:
    """Each token with its depth in brackets, angle brackets included. `>>` comes as two."""
    closers: list[str] = []
    previous = ""
    for token in tokens:
        in_angles = not closers or closers[-1] == ">"
        for part in (">", ">") if token == ">>" and in_angles else (token,):
            if closers and part == closers[-1]:
                closers.pop()
            yield len(closers), part
            if part in OPENERS:
                closers.append(OPENERS[part])
            elif part == "<" and in_angles and is_name(previous):
                closers.append(">")
        previous = token


def split_list(tokens: Sequence[str]) -> list[list[str]]:
    """The items of a list of parameters or template arguments."""
    items: list[list[str]] = [[]]
    for depth, token in nesting(tokens):
        if token == "," and not depth:
            items.append([])
        else:
            items[-1].append(token)
    return items if tokens else []
