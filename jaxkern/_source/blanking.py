"""Takes declarations out of a text, keeping its directives and its line numbers."""

from __future__ import annotations

import bisect
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator

from jaxkern._source.declarations import Declaration
from jaxkern._source.files import SourceFile
from jaxkern._source.preprocess import Stream

Edit = tuple[int, int, str]
"""Replaces a file's text between two offsets."""


def blank(
    stream: Stream, dropped: Collection[Declaration], kept: Iterable[Declaration]
) -> dict[SourceFile, list[Edit]]:
    """The edits that remove `dropped`, unless the same text, read again, is among `kept`."""
    edits = defaultdict(list)
    in_use = {stream.starts[declaration.first] for declaration in kept}
    for first, stop, remaining in _runs(stream, dropped):
        file, start = stream.locate(stream.starts[first])
        last_file, end = stream.locate(stream.ends[stop - 1])
        if file is last_file and not (file in stream.repeated and stream.starts[first] in in_use):
            edits[file].append((start, end, " ".join(remaining) + _skeleton(file, start, end)))
    return dict(edits)


def apply(text: str, edits: Iterable[Edit]) -> str:
    """The text after `edits`. One that starts within another is ignored."""
    parts, cursor = [], 0
    for start, end, replacement in sorted(edits):
        if start >= cursor:
            parts += [text[cursor:start], replacement]
            cursor = end
    return "".join(parts) + text[cursor:]


def _runs(stream: Stream, dropped: Collection[Declaration]) -> Iterator[tuple[int, int, list[str]]]:
    """Stretches of tokens to replace, widened to whole macro calls, and what remains of them."""
    starts, texts = stream.starts, stream.texts
    spans = sorted(((d.first, d.stop) for d in dropped), reverse=True)
    while spans:
        first = cursor = spans[-1][0]
        while first and starts[first - 1] == starts[first]:
            first -= 1
        remaining, stop = texts[first:cursor], cursor + 1
        while spans and spans[-1][0] < stop:
            start, end = spans.pop()
            remaining += texts[cursor:start]
            cursor, stop = max(cursor, end), max(stop, end)
            while stop < len(starts) and starts[stop] == starts[stop - 1]:
                stop += 1
        yield first, stop, remaining + texts[cursor:stop]


def _skeleton(file: SourceFile, start: int, end: int) -> str:
    """The directives and line breaks between two offsets, up to the same column."""
    texts, starts = file.tokens
    parts = []
    for index in range(bisect.bisect_left(starts, start), bisect.bisect_left(starts, end)):
        if texts[index][0] == "#":
            parts += ["\n" * file.text.count("\n", start, starts[index]), texts[index]]
            start = starts[index] + len(texts[index])
    column = end - max(start, file.text.rfind("\n", start, end) + 1)
    return "".join(parts) + "\n" * file.text.count("\n", start, end) + " " * column
