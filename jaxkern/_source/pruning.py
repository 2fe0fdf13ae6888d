"""Decides which declarations the compiler does not see. Those that a kernel may use, it sees."""

from __future__ import annotations

import bisect
import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator

from jaxkern._source import standins
from jaxkern._source.declarations import Declaration, Outline, Role
from jaxkern._source.files import File
from jaxkern._source.preprocess import Stream

Edit = tuple[int, int, str]
"""Replaces a file's text between two offsets."""

_CALLED_UNNAMED = ("operator", "begin", "end", "get", "swap")
_NOT_VARIABLES = {
    "const",
    "constexpr",
    "typedef",
    "using",
    "static_assert",
    "namespace",
    "template",
}
_NOT_VARIABLES |= {"struct", "class", "union", "enum", "concept"}
_HOST_SCOPES = ("at", "c10", "torch", "py", "pybind11")


class Pruner:
    """The declarations to leave out of one compilation, which is for the names in `wanted`.

    Host code and other kernels go at once. In a source that has host code, anything else that
    the compiler rejects goes too, unless a chain of names leads to it from what is wanted.
    """

    def __init__(self, stream: Stream, outline: Outline, wanted: Iterable[str]) -> None:
        self._stream, self._texts = stream, stream.texts
        self._all = outline.declarations if outline.balanced else []
        self._wanted = {*wanted}
        self._by_name: dict[str, list[Declaration]] = defaultdict(list)
        for declaration in self._all:
            for name in declaration.names:
                self._by_name[name].append(declaration)
        self._device_names = {d.name for d in self._all if d.on_device and not d.is_kernel}
        self._kernel_names = {d.qualified_name for d in self._all if d.is_kernel}
        self.dropped: dict[Declaration, str] = {}  # with the reason, or "" for another kernel
        self._drop_unused()
        self._has_host_code = (
            any(self.dropped.values())
            or any(map(standins.is_host_only, stream.foreign))
            or "cuda_tile.h" in stream.foreign  # Older compilers reject Tile code just as well.
        )

    def _drop_unused(self) -> None:
        optional = {d for d in self._all if d.is_kernel or self._is_host(d)}
        self.dropped = {
            d: "host code" for d in self._all if d in optional and self._is_surely_host(d)
        }
        used = self._closure(d for d in self._all if d not in optional)
        for declaration in self._all:
            is_kernel = declaration.is_kernel
            if declaration in optional and (
                declaration not in used or declaration.is_instantiation
            ):
                self.dropped.setdefault(declaration, "" if is_kernel else "host code")

    def _is_host(self, declaration: Declaration) -> bool:
        if declaration.on_device:
            return False
        if declaration.role is Role.FUNCTION:
            return "constexpr" not in declaration.words
        return (
            declaration.role is Role.OTHER
            and declaration.words.isdisjoint(_NOT_VARIABLES)
            and bool(declaration.names)
        )

    def _is_surely_host(self, declaration: Declaration) -> bool:
        """Whether it is a function that no kernel can call, whatever it is named."""
        if declaration.role is not Role.FUNCTION or not self._is_host(declaration):
            return False
        if declaration.qualified_name in self._kernel_names and not declaration.specialized:
            return True
        tokens = self._texts[declaration.first : declaration.stop]
        pairs = set(itertools.pairwise(tokens))
        return (
            "__host__" in declaration.words
            or ("<<", "<") in pairs
            or standins.names_host_api(tokens)
        )

    def _closure(self, roots: Iterable[Declaration]) -> set[Declaration]:
        """The `roots` and all that they, or the wanted names, mention."""
        reached: set[Declaration] = set()
        seen = self._wanted.union(_CALLED_UNNAMED)
        queue = [*roots, *(d for name in seen for d in self._by_name.get(name, ()))]
        for declaration in queue:
            if declaration not in reached and declaration not in self.dropped:
                reached.add(declaration)
                names = self._mentions(declaration) - seen
                seen |= names
                queue += (d for name in names for d in self._by_name.get(name, ()))
        return reached

    def _mentions(self, declaration: Declaration) -> set[str]:
        names, index = set(), declaration.first
        for member in declaration.members:
            if member in self.dropped:
                names.update(self._texts[index : member.first])
                index = member.stop
        return names.union(self._texts[index : declaration.stop])

    def keeps_unmarked_functions(self) -> bool:
        """Whether functions without `__device__` are left, such as `constexpr` ones and members."""
        kept = [d for d in self._all if d not in self.dropped]
        for declaration in kept:
            kept += declaration.members
        return any(d.role is Role.FUNCTION and d.body is not None and not d.on_device for d in kept)

    def drop_rejected(self, errors: Iterable[tuple[File, int, str]]) -> bool:
        """Drops what may go among the declarations at these lines. Says whether anything went."""
        if not self._has_host_code:
            return False
        needed, before = self._closure(()), len(self.dropped)
        gone = {
            name
            for d in self.dropped
            if d.role is not Role.FUNCTION and not d.parent
            for name in d.names
        }
        for file, line, message in errors:
            for declaration in list(self._at(file, line)):
                if self._may_drop(declaration, needed, gone, message):
                    self.dropped.setdefault(declaration, message)
        return len(self.dropped) > before

    def _may_drop(
        self, declaration: Declaration, needed: set[Declaration], gone: set[str], message: str
    ) -> bool:
        if "static assertion" in message:
            return False
        if declaration.parent:  # Without a data member or a virtual function, the layout changes.
            is_function = declaration.role is Role.FUNCTION and "virtual" not in declaration.words
            implicit = declaration.name in ("operator", declaration.parent.name)
            return (
                is_function
                and self._is_host(declaration)
                and (not implicit or self._is_surely_host(declaration))
            )
        if declaration not in needed or declaration.is_instantiation:
            return True
        if declaration.is_kernel:
            return False
        if self._is_for_missing_type(declaration, gone, message):
            return True
        # With no other candidate, a real use of it fails to compile instead of changing meaning.
        alone = declaration.name not in self._device_names and not declaration.specialized
        return alone and declaration.name != "operator" and self._is_host(declaration)

    def _is_for_missing_type(self, declaration: Declaration, gone: set[str], message: str) -> bool:
        """Whether it is an overload or a specialisation for a type that no kernel here can name."""
        if len(self._by_name.get(declaration.name, ())) < 2 and declaration.name != "operator":
            return False
        tokens = self._texts[
            declaration.first : declaration.body.start if declaration.body else declaration.stop
        ]
        return any(
            f'"{token}"' in message and (token in gone or (i > 1 and tokens[i - 2] in _HOST_SCOPES))
            for i, token in enumerate(tokens)
        )

    def _at(self, file: File, line: int) -> Iterator[Declaration]:
        """The declarations and members that touch a line."""
        if file not in self._stream.bases:
            return
        start, end = (self._stream.bases[file] + offset for offset in file.line_span(line))
        starts, ends = self._stream.starts, self._stream.ends
        level = self._all
        while level:
            level = [d for d in level if starts[d.first] <= end and start < ends[d.stop - 1]]
            yield from level
            level = [member for d in level for member in d.members]

    def edits(self) -> dict[File, list[Edit]]:
        """How to blank what was dropped, keeping directives and line numbers."""
        stream, edits = self._stream, defaultdict(list)
        copies = Counter(stream.starts[d.first] for d in self._all if d not in self.dropped)
        for first, stop, kept in self._runs():
            file, start = stream.locate(stream.starts[first])
            last_file, end = stream.locate(stream.ends[stop - 1])
            if file is last_file and not (file in stream.repeated and copies[stream.starts[first]]):
                edits[file].append((start, end, " ".join(kept) + _blank(file, start, end)))
        return edits

    def _runs(self) -> Iterator[tuple[int, int, list[str]]]:
        """Stretches of tokens to replace, widened to whole macro calls, and what stays of them."""
        starts, texts = self._stream.starts, self._texts
        spans = sorted((d.first, d.stop) for d in self.dropped)
        index = 0
        while index < len(spans):
            first = cursor = spans[index][0]
            while first and starts[first - 1] == starts[first]:
                first -= 1
            kept, stop = texts[first:cursor], cursor + 1
            while index < len(spans) and spans[index][0] < stop:
                kept += texts[cursor : spans[index][0]]
                cursor = max(cursor, spans[index][1])
                stop = max(stop, cursor)
                while stop < len(starts) and starts[stop] == starts[stop - 1]:
                    stop += 1
                index += 1
            yield first, stop, kept + texts[cursor:stop]

    def report(self) -> list[tuple[File, int, str]]:
        """The file, line and description of all that was dropped, other kernels aside."""
        lines = []
        for declaration, reason in sorted(self.dropped.items(), key=lambda item: item[0].first):
            if reason:
                file, offset = self._stream.locate(self._stream.starts[declaration.first])
                name = declaration.name or self._texts[declaration.first]
                what = f"dropped {declaration.role.value} `{name}`: {reason}"
                lines.append((file, file.line_number(offset), what))
        return lines


def _blank(file: File, start: int, end: int) -> str:
    """The directives and line breaks between two offsets."""
    texts, starts = file.tokens
    parts = []
    for index in range(bisect.bisect_left(starts, start), bisect.bisect_left(starts, end)):
        if texts[index][0] == "#":
            parts += ["\n" * file.text.count("\n", start, starts[index]), texts[index]]
            start = starts[index] + len(texts[index])
    column = end - max(start, file.text.rfind("\n", start, end) + 1)
    return "".join(parts) + "\n" * file.text.count("\n", start, end) + " " * column
