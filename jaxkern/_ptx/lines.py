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

    def innermost(self, location: ir.Location | None) -> ir.Location | None:
        """The innermost place in the user's files, or without those the outermost of any."""
        while location is not None:
            is_own = self.files.get(location.file, "") in self.sources
            if location.line and (is_own or not (self.sources or location.inlined_at)):
                return ir.Location(*location[:3])
            location = location.inlined_at
        return None

    def find(self, location: ir.Location | None) -> SourceLine | None:
        if (own := self.innermost(location)) is None:
            return None
        file = self.files.get(own.file, "")
        text = "".join(self.sources.get(file, [])[own.line - 1 : own.line]).strip()
        quoted = text[:_QUOTED].encode(errors="replace").decode()
        return SourceLine(posixpath.basename(file), own.line, quoted)
