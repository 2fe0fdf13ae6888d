"""Tells from the text whether a device variable is left for other code to fill."""

from __future__ import annotations

from collections.abc import Sequence

from jaxkern._source.tokens import is_name, split

_QUALIFIERS = frozenset(("__device__", "__constant__", "__managed__"))
_CHANGES = frozenset(
    ("=", "+=", "-=", "*=", "/=", "%=", "&=", "|=", "^=", "<<=", ">>=", "++", "--")
)


def is_filled(source: str, name: str, is_aggregate: bool) -> bool:
    """Whether `name` has no initialiser, and some use of it may store in it.

    Only the source can show an initialiser of zeros, since PTX leaves those out.
    """
    tokens = [";", *split(source), ";"]
    is_stored = False
    for at in (i for i, token in enumerate(tokens) if token in (name, f'"{name}"')):
        end = _past_selectors(tokens, at + 1)
        if not _is_declared(tokens, at):
            is_stored |= _may_store(tokens, at, end, is_aggregate)
        elif tokens[end] in ("=", "{", "("):
            return False
    return is_stored


def _past_selectors(tokens: Sequence[str], at: int) -> int:
    """Past `[i].field[j]`."""
    depth = 0
    while at < len(tokens) - 1 and (depth or "." in tokens[at - 1 : at + 1] or tokens[at] == "["):
        depth += {"[": 1, "]": -1}.get(tokens[at], 0)
        at += 1
    return at


def _is_declared(tokens: Sequence[str], at: int) -> bool:
    """Whether a qualifier comes before it in its statement, and no bracket opens in between."""
    depth = 0
    for position in range(at - 1, -1, -1):
        token = tokens[position]
        depth += {")": 1, "}": 1, "(": -1, "{": -1}.get(token, 0)
        if token == ";" or depth < 0:
            return False
        if token in _QUALIFIERS:
            return True
    return False


def _may_store(tokens: Sequence[str], at: int, end: int, is_aggregate: bool) -> bool:
    """All but a plain read may: `cudaMemcpyToSymbol(v, ...)` and `fill(v)` look alike."""
    is_whole = end == at + 1
    while at > 2 and tokens[at - 1] == "::":
        at -= 2
    before, after = tokens[at - 1], tokens[end]
    if before in (".", "->") or (is_name(before) and before not in ("else", "do", "return")):
        return False  # It is a member, or the declaration of a namesake.
    is_argument = before in ("(", ",") and after in (")", ",")
    is_changed = after in _CHANGES or after == "(" or before in ("&", "++", "--")
    return is_changed or is_argument or (is_whole and is_aggregate)
