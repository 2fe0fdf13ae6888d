"""The line of the user's source that an instruction came from."""

import posixpath
from collections.abc import Mapping
from typing import NamedTuple

from jaxkern._ptx import ir

_QUOTED = 160  # characters of a line


class SourceLine(NamedTuple):
    file: str
    number: int
    text: str


class SourceLines:
    """`sources` are the user's files, by their names in the module."""

    def __init__(self, module: ir.Module, sources: Mapping[str, str]) -> None:
        self.files = module.files
        self.sources = {name: text.split("\n") for name, text in sources.items()}

    def find(self, location: ir.Location | None) -> SourceLine | None:
        """The innermost line in the user's files, or without those the outermost of any."""
        while location is not None:
            file = self.files.get(location.file, "")
            lines = self.sources.get(file)
            if location.line and (lines or not (self.sources or location.inlined_at)):
                text = "".join((lines or [])[location.line - 1 : location.line]).strip()
                quoted = text[:_QUOTED].encode(errors="replace").decode()
                return SourceLine(posixpath.basename(file), location.line, quoted)
            location = location.inlined_at
        return None
