"""Reads NVRTC's log, retells it in terms of the user's own files and strings, and gives advice."""

from __future__ import annotations

import linecache
import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from jaxkern._arch import capability_of
from jaxkern._source.files import SourceFile
from jaxkern._source.pruning import Pruner
from jaxkern._source.scan import Scan
from jaxkern._toolchain import nvrtc, toolkit

_HEADLINE = (
    r"(?:\./)?(?P<file>\S.*?)\((?P<line>\d+)\): "
    r"(?P<severity>(?:catastrophic |internal )?error|warning|remark|note)(?P<message>[ :].*)"
)
_NOISE = (
    r"Remark: The warnings can be|.*errors? detected in the compilation|Compilation terminated"
    r"|\S.*precompiled header"
)
_PLACE = r"\bat line (\d+) of (?:\./)?(\S[^\n)]*)"
_LAUNCHES = (
    r"kernel launch from|device-side kernel launch|(__cudaPushCallConfiguration|cuda(Launch|Get"
    r'ParameterBuffer|Stream[A-Z]|Memcpy|DeviceSynchronize|GetLastError|Graph)\w*)" is undefined'
)
_TEXTURES = r'\b(texture|surface)("? is (not a template|undefined))|function "(tex|surf)[123C]\w+"'
_GNU = r"[=(,] *\(\{|\[\w*\]\) *\{|\? *:|\bcase\b.* \.\.\. "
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


def missing_include(errors: Sequence[Diagnostic]) -> str | None:
    """The header that could not be found, if that is among the errors."""
    matches = (
        re.search(r'(?:cannot|could not) open source file "(.*?)"', e.message) for e in errors
    )
    return next((match[1] for match in matches if match), None)


def advise(
    errors: Sequence[Diagnostic], scan: Scan, pruner: Pruner, teller: Teller, arch: str
) -> Iterator[str]:
    """A sentence or two for each likely cause."""
    messages = "\n".join(error.message for error in errors)
    header = missing_include(errors)
    if header:
        yield _advise_on_header(header, scan)
    if not scan.tree.main.label and re.search("missing closing quote|quoted string", messages):
        yield (
            'If a "\\n" in the source became a real line break, make the Python string raw: '
            'r"""...""".'
        )
    if (
        any(ord(character) > 127 for e in errors for character in "".join(e.details[:1]))
        and "token" in messages
    ):
        yield "The line has characters outside ASCII, such as curly quotes or a dash. Retype them."
    macro = re.search(r'identifier "([A-Z\d_]+|[A-Z][a-z]{0,3})" is undefined', messages)
    if macro and not pruner.declares(macro[1]):
        yield f'If {macro[1]} is a macro from the build, pass defines={{"{macro[1]}": ...}}.'
    for error in (e for e in errors if "function call is not allowed" in e.message):
        if call := re.match(
            r"\s*#\s*(?:el)?if\b.*?\b(?!defined)(\w+)\(", "".join(error.details[:1])
        ):
            yield (
                f"If {call[1]} is a macro of a header for the host, which is left out, pass "
                f'defines={{"{call[1]}(...)": 1}}, or 0.'
            )
    if re.search(_LAUNCHES, messages):
        yield (
            "A kernel cannot launch kernels or call CUDA's runtime here: dynamic parallelism is "
            "not supported. Launch each kernel from JAX, or make the child a __device__ function."
        )
    if re.search(_TEXTURES, messages):
        yield (
            "Textures and surfaces are not supported. Pass the array as a `const T* __restrict__`, "
            "and clamp and interpolate in the kernel."
        )
    if any(re.search(_GNU, line) for error in errors for line in error.details[:1]):
        yield (
            "NVRTC lacks GNU's extensions. Write a lambda for `({ ... })`, a named array for "
            "`(T[n]){ ... }`, `a ? a : b` for `a ?: b`, and each case of a range."
        )
    if any(
        re.search(r"[{,]\s*\.\w+ *=|^\s*\.\w+ *=", line) for e in errors for line in e.details[:1]
    ):
        yield 'For NVRTC, `{.field = ...}` needs options=["-std=c++20"].'
    if "--gpu-architecture" in messages:
        yield toolkit.advise_on_target(capability_of(arch), nvrtc.supported_architectures())
    for declaration, reason in pruner.dropped.items():
        if reason and f'"{declaration.name}"' in messages:
            file, line = scan.stream.line_of(declaration.first)
            place = teller.place(file.name, line)
            yield f"`{declaration.name}`, at {place}, was dropped: {reason}."


def _advise_on_header(header: str, scan: Scan) -> str:
    if header == "curand_kernel.h":
        wheel = "nvidia-curand-cu12" if toolkit.major_version() == 12 else "nvidia-curand"
        return f"It is cuRAND's. Run: pip install {wheel}"
    if os.path.isabs(header):
        return f"There is no file {header}. Correct its path, or give its text in headers."
    for folder in scan.tree.toolkits:
        if os.path.isfile(os.path.join(folder, header)):
            return (
                f"{folder} has it, but is not searched: it holds a CUDA toolkit, whose headers may "
                "not match the compiler. Copy or link what you need into another folder, and add "
                "that to include_dirs."
            )
    folders = ", ".join([*scan.tree.folders, *toolkit.headers().folders])
    return (
        f"The header {header} is not in {folders}. Add its folder to include_dirs, or give its "
        f'text in headers. If only host code needs it, pass headers={{"{header}": ""}}.'
    )
