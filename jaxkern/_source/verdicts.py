"""Makes the compiler confirm each decision that preprocessing took, and learns from its answer.

Which code is dropped, and what a macro's call declares, rests on those decisions. Each condition
keeps its line and its value, but divides by zero if it comes out the other way:

    #ifdef CUB_VERSION    ->    #if (defined(CUB_VERSION)) && 1 / 0      where it seemed false
    #if N > 2             ->    #if (N > 2) || 1 / 0                     where it seemed true
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Collection, Iterable

from jaxkern._source.blanking import Edit
from jaxkern._source.files import SourceFile
from jaxkern._source.preprocess import DirectiveSite, Stream, keyword_of
from jaxkern._source.tokens import split, uncommented

SYMPTOM = "division by zero"


def _checked(stream: Stream) -> Iterable[tuple[SourceFile, int, str, bool]]:
    for (file, start), holds in stream.decisions.items():
        if holds is not None:
            yield file, start, file.token_at(start), holds


def checks(stream: Stream, exempt: Collection[DirectiveSite]) -> dict[SourceFile, list[Edit]]:
    """The edits that put a check into each condition."""
    edits = defaultdict(list)
    for file, start, directive, holds in _checked(stream):
        keyword, end = keyword_of(directive)
        condition = uncommented(directive[end:])
        if keyword.endswith("def") and condition:
            condition = f"{'!' * keyword.endswith('ndef')}defined({split(condition)[0]})"
        # NVRTC knows no #elifdef, and a faulty condition is best reported as it was written.
        is_plain = keyword in ("if", "ifdef", "ifndef", "elif")
        if is_plain and condition and not condition.isdigit() and (file.name, start) not in exempt:
            line = f"#{keyword.removesuffix('ndef').removesuffix('def')} ({condition})"
            line += (" || 1 / 0" if holds else " && 1 / 0") + "\n" * directive.count("\n")
            edits[file].append((start, start + len(directive), line))
    return dict(edits)


def overturned(stream: Stream, places: Collection[tuple[str, int]]) -> dict[DirectiveSite, bool]:
    """The true values of the conditions at the files and lines where the symptom showed."""
    return {
        (file.name, start): not holds
        for file, start, _, holds in _checked(stream)
        if (file.name, file.line_number(start)) in places
    }
