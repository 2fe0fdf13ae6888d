"""Rewrites what nvcc accepts and NVRTC does not, once the compiler has pointed at its line.

Each rewrite has the meaning that nvcc gives the original, and keeps the line.
"""

from __future__ import annotations

import re
from collections.abc import Iterator
from itertools import pairwise, takewhile

from jaxkern._source.blanking import Edit
from jaxkern._source.declarations import TYPE_WORDS, Category, Declaration
from jaxkern._source.files import SourceFile
from jaxkern._source.scan import Scan
from jaxkern._source.tokens import is_name

# `(float[2]){1, 2}` or `(Point){1, 2}`, where an operand starts and so no block can.
_COMPOUND_LITERAL = re.compile(
    r"(?:[=(,?:{+*/-]|\breturn)\s*(?P<cast>\((?P<type>[\w: ]+(?:\[\w+\])*)\))(?= *\{)"
)


def for_error(scan: Scan, file: SourceFile, line: int, message: str) -> Iterator[Edit]:
    """The edits that may mend an error."""
    start, end = file.line_span(line)
    if "must have a constant value" in message:  # `reference.kStatic`
        members = (member for found in scan.outline.declarations for member in found.members)
        statics = {name for member in members if "static" in member.words for name in member.names}
        for match in re.compile(r"(?<![\w.>])(\w+)\.(\w+)\b(?! *\()").finditer(
            file.text, start, end
        ):
            if match[2] in statics:
                yield *match.span(), f"__JK_CLASS_OF({match[1]})::{match[2]}"
    if "cast to type" in message or "expected an expression" in message:
        for match in _COMPOUND_LITERAL.finditer(file.text, max(start - 80, 0), end):
            if match.start("cast") >= start:
                yield *match.span("cast"), f"::__jk::__alias<{match['type']}>"
    if '"#" not expected' in message:  # `#define UNROLL #pragma unroll`
        for match in re.compile(r"\w+").finditer(file.text, start, end):
            macro = scan.stream.macros.table.get(match[0])
            if macro and macro.parameters is None and macro.body[:2] == ("#", "pragma"):
                yield *match.span(), f'_Pragma("{" ".join(macro.body[2:])}")'
    if "dynamic initialization" in message:  # `const float a = 1; const float b = 2 * a;`
        yield from _as_constexpr(scan, file, line)


def _as_constexpr(scan: Scan, file: SourceFile, line: int) -> Iterator[Edit]:
    """Marks the constants that nvcc folds, from which those of this line are worked out."""
    stream, texts = scan.stream, scan.stream.texts
    known: dict[str, list[Declaration]] = {}  # each with those that it needs
    for found in scan.outline.declarations:
        if found.category is not Category.OTHER or not found.words & {"const", "constexpr"}:
            continue
        whole = texts[found.first : found.stop]
        head = list(takewhile(lambda token: token not in ("=", "{"), whole))
        tokens = whole[len(head) :]
        calls = any(is_name(a) and a not in TYPE_WORDS and b == "(" for a, b in pairwise(tokens))
        if calls or not tokens or "*" in head or "[" in head:
            continue
        chain = list({d: 0 for t in tokens for d in known.get(t, ())} | {found: 0})
        known |= dict.fromkeys(found.names, chain)
        if stream.line_of(found.first) != (file, line) or known.keys().isdisjoint(tokens):
            continue
        for each in (d for d in chain if "constexpr" not in d.words):
            index = texts.index("const", each.first, each.stop)
            owner, at = stream.locate(stream.starts[index])
            if owner is file and file.token_at(at) == "const":
                # Added within the declaration, so that dropping all of it still prevails.
                yield at + len("const"), at + len("const"), "expr"
