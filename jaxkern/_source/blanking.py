"""Takes declarations out of a text, keeping its directives and its line numbers."""

from __future__ import annotations

import bisect
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping

from jaxkern._source.declarations import Declaration
from jaxkern._source.files import SourceFile
from jaxkern._source.macros import is_final
from jaxkern._source.preprocess import Stream

Edit = tuple[int, int, str]
"""Replaces a file's text between two offsets."""

MARK = "__JK_EXPANDS_TO"
"""Text that has this needs the stand-in `expansion.h`."""

# What these expand to is not known here, so it cannot be compared.
_POSITIONAL = r"__COUNTER__|\w__LINE__|__LINE__\w"


def blank(
    stream: Stream, dropped: Mapping[Declaration, str], kept: Iterable[Declaration]
) -> dict[SourceFile, list[Edit]]:
    """The edits that put a text in place of each of `dropped`, unless it is among `kept` too.

    That happens where a file is read twice.
    """
    edits: dict[SourceFile, list[Edit]] = defaultdict(list)
    in_use = {stream.starts[declaration.first] for declaration in kept}
    for first, stop, inside in _runs(stream, dropped):
        file, start = stream.locate(stream.starts[first])
        last_file, end = stream.locate(stream.ends[stop - 1])
        if file is last_file and not (file in stream.repeated and stream.starts[first] in in_use):
            written = range(*(bisect.bisect_left(file.tokens.starts, at) for at in (start, end)))
            text = _remainder(
                stream, range(first, stop), {d: dropped[d] for d in inside}, file, written
            )
            edits[file] += _around_directives(file, start, end, written, text)
    return dict(edits)


def apply(text: str, edits: Iterable[Edit]) -> str:
    """The text after `edits`. One that starts within another is ignored."""
    parts, cursor = [], 0
    for start, end, replacement in sorted(edits):
        if start >= cursor:
            parts += [text[cursor:start], replacement]
            cursor = end
    return "".join(parts) + text[cursor:]


def _runs(
    stream: Stream, dropped: Iterable[Declaration]
) -> Iterator[tuple[int, int, list[Declaration]]]:
    """Stretches of tokens to replace, widened to whole macro calls, with what they drop."""
    starts = stream.starts
    rest = sorted(dropped, key=lambda found: (-found.first, found.stop))
    while rest:
        first = cursor = rest[-1].first
        while first and starts[first - 1] == starts[first]:
            first -= 1
        inside, stop = [], cursor + 1
        while rest and rest[-1].first < stop:
            if (found := rest.pop()).first >= cursor:
                inside.append(found)
                cursor, stop = found.stop, max(stop, found.stop)
            while stop < len(starts) and starts[stop] == starts[stop - 1]:
                stop += 1
        yield first, stop, inside


def _remainder(
    stream: Stream, run: range, inside: dict[Declaration, str], file: SourceFile, written: range
) -> str:
    """What is left of a run. Where that is part of a macro's expansion, the compiler checks it."""
    parts, cursor = [], run.start
    for found, replacement in inside.items():
        parts += [_spelled(stream, cursor, found.first), replacement]
        cursor = found.stop
    parts.append(_spelled(stream, cursor, run.stop))
    if any(parts[::2]):
        call = [file.tokens.texts[index] for index in written]
        expansion = _spelled(stream, run.start, run.stop)
        is_plain = not any(token[0] == "#" for token in call)
        boundary = next((i for i, d in enumerate(inside) if d.words), None)
        if is_plain and boundary is not None and not re.search(_POSITIONAL, expansion):
            parts[2 * boundary + 1] += f" {MARK}(({' '.join(call)}), ({expansion}))"
    return " ".join(filter(None, parts))


def _spelled(stream: Stream, first: int, stop: int) -> str:
    """Expanded tokens as text, in which a macro's call within its own expansion is none."""
    tokens = stream.texts[first:stop]
    return " ".join(f"{token} __JK_NOTHING" if is_final(token) else token for token in tokens)


def _around_directives(
    file: SourceFile, start: int, end: int, written: range, text: str
) -> Iterator[Edit]:
    """Puts `text` at `start`, and leaves directives and line breaks, up to the column of `end`."""
    texts, starts = file.tokens
    for index in written:
        if texts[index][0] == "#":
            yield start, starts[index], text + "\n" * file.text.count("\n", start, starts[index])
            start, text = starts[index] + len(texts[index]), ""
    column = end - max(start, file.text.rfind("\n", start, end) + 1)
    yield start, end, text + "\n" * file.text.count("\n", start, end) + " " * column
