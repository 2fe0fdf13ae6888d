"""Rewrites what nvcc accepts and NVRTC does not, once the compiler has pointed at its line.

Each rewrite has the meaning that nvcc gives the original, and keeps the line.
"""

from __future__ import annotations

import re
from collections.abc import Iterator

from jaxkern._source.blanking import Edit
from jaxkern._source.files import SourceFile
from jaxkern._source.scan import Scan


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
    if "cast to type" in message:  # `(float[2]){1, 2}`
        for match in re.compile(r"\(([\w: ]+(?:\[\w+\])+)\)(?= *\{)").finditer(
            file.text, start, end
        ):
            yield *match.span(), f"::__jk::__alias<{match[1]}>"
