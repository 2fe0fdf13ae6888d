"""Points the includes of a source at the texts that the compiler is given.

A literal one is rewritten. What `#include MACRO` names only the compiler knows for sure, so it is
made to ask for that under a prefix, where it finds nothing on disk:

    #include CONFIG    ->    #include __JK_HEADER(3, CONFIG)    ->    <jaxkern/3/"config.h">

Each name that preprocessing foresaw is a header of one line, which includes the real one. Any other
fails, and the error says what to add for the next attempt.
"""

from __future__ import annotations

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence

from jaxkern._source import constants, standins
from jaxkern._source.blanking import Edit, apply
from jaxkern._source.files import SourceFile, Tree
from jaxkern._source.preprocess import Stream
from jaxkern._source.tokens import uncommented

MACRO = "__JK_HEADER"
DEFINITION = f"#define {MACRO}(site, ...) <{standins.FOLDER}site/__VA_ARGS__>\n"
PREFIX = rf"{standins.FOLDER}(\d+)/"

IncludeSite = tuple[SourceFile, int]
"""A computed include, by its offset."""


class Includes:
    """The `files` that `roots` may reach. `surprises` are the headers that were not foreseen."""

    def __init__(
        self,
        tree: Tree,
        roots: Sequence[SourceFile],
        stream: Stream,
        surprises: tuple[tuple[IncludeSite, str], ...] = (),
    ) -> None:
        self._tree, self._stream, self._surprises = tree, stream, surprises
        self.files = tree.reach(roots)
        # The compiler looks for the operand of `__has_include(MACRO)` by its plain name.
        is_computed = any(file.has_computed_tests for file in self.files)
        tested = {h[1:-1]: tree.resolve(file, h) for file, h in stream.tested if is_computed}
        self._tested_standard = [
            h[1:-1] for f, h in stream.tested if tested.get(h[1:-1]) == "" and self._exists(f, h)
        ]
        self._tested = {name: file for name, file in tested.items() if isinstance(file, SourceFile)}
        if self._tested:
            self.files = tree.reach([*self.files, *self._tested.values()])
        self._sites = [(file, start) for file in self.files for start, *_ in file.computed]
        self._named = [
            (number, header)
            for number, site in enumerate(self._sites)
            for header in dict.fromkeys(stream.included.get(site, ()))
        ]
        self._named += [(self._sites.index(site), header) for site, header in surprises]

    @property
    def is_known(self) -> bool:
        """Whether `files` and `links` tell all that the compiler will read."""
        return not (self._surprises or any(file.has_unfollowed_requests for file in self.files))

    def after(self, log: str) -> Includes | None:
        """The includes with the header that the compiler asked for in vain, if there is one."""
        match = re.search(rf'open source file "{PREFIX}(".+"|<.+)"', log)
        if not match:
            return None
        site = self._sites[int(match[1])]
        header = match[2] if match[2][0] == '"' else match[2] + ">"
        if (site, header) in self._surprises:
            return None
        found = self._tree.resolve(site[0], _trimmed(header))
        roots = [*self.files, found] if isinstance(found, SourceFile) else self.files
        return Includes(self._tree, roots, self._stream, (*self._surprises, (site, header)))

    def links(self) -> list[str]:
        """Where each include leads, which with the texts decides what the compiler sees."""
        headers = [(file, request["header"]) for file in self.files for request in file.requests]
        headers += [(self._sites[number][0], header) for number, header in self._named]
        return [self._target(file, header) for file, header in headers]

    def texts(self, edits: Mapping[SourceFile, list[Edit]]) -> dict[str, str]:
        """Each file by its alias, after `edits`, with its includes pointing at those aliases."""
        numbers = {site: number for number, site in enumerate(self._sites)}
        texts = {name: f'#include "{file.alias}"\n' for name, file in self._tested.items()}
        texts |= dict.fromkeys(self._tested_standard, "\n")
        pragmas: dict[SourceFile, list[Edit]] = defaultdict(list)
        for number, ((file, start, old), text) in enumerate(self._stream.replacements.items()):
            texts[name := f"{standins.FOLDER}pragma/{number}.h"] = constants.with_private_names(
                text
            )
            line = f'#include "{name}"' + "\n" * old.count("\n")
            pragmas[file].append((start, start + len(old), line))
        for file in self.files:
            changes = [*edits.get(file, ()), *pragmas[file]]
            for start, directive, operand in file.computed:
                line = f"#include {MACRO}({numbers[file, start]}, {uncommented(operand)})"
                changes.append((start, start + len(directive), line + "\n" * directive.count("\n")))
            text = self._redirect(file, apply(file.text, changes) if changes else file.text)
            is_for_nvcc = not file.is_for_nvrtc
            texts[file.alias] = constants.with_private_names(text) if is_for_nvcc else text
        for number, header in self._named:
            file, start = self._sites[number]
            texts[f"{standins.FOLDER}{number}/{header.removesuffix('>')}"] = (
                f'#line {file.line_number(start)} "{file.alias}"\n'
                f"#include {self._target(file, _trimmed(header))}\n"
            )
        return texts

    def _target(self, file: SourceFile, header: str) -> str:
        found = self._tree.resolve(file, header)
        name = found.alias if isinstance(found, SourceFile) else found
        # In quotes, CUDA's own headers would be looked for in the working directory too.
        return (
            f"<{header[1:-1]}>" if name is None else f'"{name or standins.remnant(header[1:-1])}"'
        )

    def _exists(self, file: SourceFile, header: str) -> bool:
        """Whether `__has_include` may be true. A library's code for NVRTC knows what that lacks."""
        is_standard = standins.is_standard(header[1:-1]) and not file.is_for_nvrtc
        return is_standard or self._tree.resolve(file, header) != ""

    def _redirect(self, file: SourceFile, text: str) -> str:
        changes = []
        written = {request["header"] for request in file.requests}
        for request in (file if text is file.text else SourceFile("", text, "")).requests:
            header = request["header"]
            if header in written and (request[0][0] == "#" or self._exists(file, header)):
                changes.append((*request.span("header"), self._target(file, header)))
        return apply(text, changes)


def _trimmed(header: str) -> str:
    return f"<{header[1:-1].strip()}>" if header[0] == "<" else header
