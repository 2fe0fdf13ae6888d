"""Reads NVRTC's log, and retells it in terms of the user's own files and Python strings."""

from __future__ import annotations

import linecache
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from jaxkern._source.files import SourceFile

_HEADLINE = (
    r"(?:\./)?(?P<file>\S.*?)\((?P<line>\d+)\): "
    r"(?P<severity>(?:catastrophic |internal )?error|warning|remark|note)(?P<message>[ :].*)"
)
_NOISE = (
    r"Remark: The warnings can be|.*errors? detected in the compilation|Compilation terminated"
    r"|\S.*precompiled header"
)
_PLACE = r"\bat line (\d+) of (?:\./)?(\S[^\n)]*)"
_MAX_ERRORS = 10
_MAX_WIDTH = 300
_CONTEXT = 100

PythonLine = tuple[str, int]
"""The Python file and line that gave a source as a string."""


class Diagnostic(NamedTuple):
    """One message. Those of ptxas and of the options have no `file`."""

    file: str
    line: int
    severity: str
    message: str
    details: list[str]

    @property
    def is_error(self) -> bool:
        return "error" in self.severity

    @property
    def places(self) -> list[tuple[str, int]]:
        """Its own place, then those of the instantiations that led there, the outermost last."""
        trace = [d for d in self.details if "instantiation of" in d or "generation of" in d]
        chain = re.findall(_PLACE, "\n".join(trace))
        return [(self.file, self.line), *((file, int(line)) for line, file in chain)]


def parse(log: str) -> list[Diagnostic]:
    """The messages of a log."""
    found: list[Diagnostic] = []
    for text in log.split("\n"):
        if not text.strip() or re.match(_NOISE, text):
            continue
        if match := re.fullmatch(_HEADLINE, text):
            file, line, severity, message = match.groups()
            found.append(Diagnostic(file, int(line), severity, message, []))
        elif text[0].isspace() and found:
            found[-1].details.append(text)
        else:
            severity = "error" if re.search(r"error|fatal", text, re.IGNORECASE) else ""
            found.append(Diagnostic("", 0, severity, text, []))
    return found


class Teller:
    """Words places and messages. With an `origin`, the `inline` file's are in a Python file."""

    def __init__(
        self, files: Iterable[SourceFile], inline: SourceFile | None, origin: PythonLine | None
    ) -> None:
        self.files = {file.name: file for file in files}
        self._inline, self._origin = inline, origin

    def place(self, name: str, line: int) -> str:
        file = self.files.get(name)
        if file is not self._inline or file is None or self._origin is None:
            return f"{(file and file.label) or name}:{line}"
        path, call = self._origin
        if found := _find_in_python(file.text.split("\n"), line, self._origin):
            return f"{path}:{found} (line {line} of the source)"
        return f"line {line} of the source given at {path}:{call}"

    def tell(self, diagnostic: Diagnostic) -> str:
        name, line, severity, message, details = diagnostic
        if not name:
            return "\n".join((message, *details))
        details = [re.sub(_PLACE, self._at, detail[: 4 * _MAX_WIDTH]) for detail in details]
        caret = next((i for i, detail in enumerate(details) if detail.strip() == "^"), 0)
        if caret and (file := self.files.get(name)):
            # The compiler echoes the line as it saw it: after our edits, and with lines joined.
            own = file.text[slice(*file.line_span(line))].rstrip()
            if own and own.split() != details[caret - 1].split():
                details[caret - 1 : caret + 1] = ["  " + own[:_MAX_WIDTH]]
        message = re.sub(_PLACE, self._at, message)
        where = "" if name == "__nv_name_map" else self.place(name, line) + ": "
        return "\n".join((f"{where}{severity}{message}", *(details if where else ())))

    def _at(self, match: re.Match[str]) -> str:
        if match[2] == "__nv_name_map":
            return "by the launch"
        return "at " + self.place(match[2], int(match[1]))

    def tell_errors(self, errors: Sequence[Diagnostic]) -> str:
        told = list(dict.fromkeys(map(self.tell, errors[:_MAX_ERRORS])))
        more = len(errors) - _MAX_ERRORS
        return "\n".join(told + [f"... and {more} more errors."] * (more > 0))


def _find_in_python(lines: list[str], line: int, origin: PythonLine) -> int | None:
    """The line of the Python file that best continues into the neighbours of the faulty one.

    Matching text, not syntax, also finds strings that were formatted, dedented or concatenated.
    """
    path, call = origin
    linecache.checkcache(path)
    python = [_plain(text) for text in linecache.getlines(path)]
    nearby = range(max(1, line - _CONTEXT), min(len(lines), line + _CONTEXT) + 1)
    wanted = {number: text for number in nearby if (text := _plain(lines[number - 1]))}
    votes: Counter[int] = Counter()
    holders = defaultdict(list)
    for number, text in wanted.items():
        holders[number] = [i for i, written in enumerate(python, 1) if text in written]
        for holder in holders[number]:
            votes[holder - number + line] += len(text)
    # A line that was formatted is not there as it is, so its neighbours must place it.
    neighbours = [n for n in (line - 1, line + 1) if len(wanted.get(n, "")) > 8]
    candidates = holders[line] or [h - n + line for n in neighbours for h in holders[n]]
    enough = min(12, sum(map(len, wanted.values())))
    candidates = [candidate for candidate in candidates if votes[candidate] >= enough]
    return max(candidates, key=lambda c: (votes[c], c <= call + line, -abs(c - call)), default=None)


def _plain(text: str) -> str:
    return re.sub(r"[\s\\]", "", text).replace("{{", "{").replace("}}", "}")
