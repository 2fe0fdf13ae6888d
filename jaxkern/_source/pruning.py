"""Decides which declarations the compiler does not see. Those that a kernel may use, it sees.

The danger is a silent change of meaning: without one overload, specialisation or member, a call
may still compile and choose another.
"""

from __future__ import annotations

import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator

from jaxkern._source import blanking, standins
from jaxkern._source.declarations import Category, Declaration, Outline
from jaxkern._source.files import SourceFile
from jaxkern._source.preprocess import Stream
from jaxkern._source.tokens import join, words

_HOST_CODE = "host code"
_OTHER_KERNEL = ""
_CALLED_UNNAMED = words("operator begin end get swap")
_NOT_VARIABLES = words("""
    const constexpr typedef using static_assert namespace template struct class union enum concept
""")
_HOST_SCOPES = words("at c10 torch py pybind11")
_HOST_ERROR = r"""(?x) namespace\ "(std|at|c10|torch|thrust)"\ has\ no | exception\ handling
    | identifier\ "(cu[a-zA-Z]*[A-Z]\w*|s?rand|exit|abort|f(open|close|read|write)|FILE|std\w+)" """


class Pruner:
    """The declarations to leave out of one compilation, which is for the names in `wanted`.

    Host code and other kernels go at once. In a source that has host code, anything else that
    the compiler rejects goes too, unless a chain of names leads to it from what is wanted.
    """

    def __init__(self, stream: Stream, outline: Outline, wanted: Iterable[str]) -> None:
        self._stream, self._texts = stream, stream.texts
        self._all = outline.declarations if outline.balanced else []
        self._wanted = _CALLED_UNNAMED.union(wanted)
        self._by_name: dict[str, list[Declaration]] = defaultdict(list)
        for declaration in self._all:
            for name in declaration.names:
                self._by_name[name].append(declaration)
        self._device_names = {d.name for d in self._all if d.on_device and not d.is_kernel}
        self._kernel_names = {d.qualified_name for d in self._all if d.is_kernel}
        self.dropped = {d: _HOST_CODE for d in self._all if self._is_surely_host(d)}  # with reasons
        self._drop_unused()
        members = (member for found in self._all for member in found.members)
        self._has_host_code = (
            any(self.dropped.values())
            or any(m.category is Category.FUNCTION and self._is_unmarked(m) for m in members)
            or any(map(standins.is_host_only, stream.foreign))
            or "cuda_tile.h" in stream.foreign  # Older compilers reject Tile code just as well.
        )

    def _drop_unused(self) -> None:
        optional = {d for d in self._all if d.is_kernel or self._is_unmarked(d)}
        used = self._closure(d for d in self._all if d not in optional)
        for found in self._all:
            if found in optional and (found not in used or found.is_instantiation):
                is_kernel = found.is_kernel or found.qualified_name in self._kernel_names
                self.dropped.setdefault(found, _OTHER_KERNEL if is_kernel else _HOST_CODE)

    def _is_unmarked(self, found: Declaration) -> bool:
        """Whether it is a function or a variable that nvcc would keep from device code."""
        if found.on_device or (found.specialized and found.name in self._device_names):
            return False
        if found.category is Category.FUNCTION:
            return "constexpr" not in found.words
        return (
            found.category is Category.OTHER
            and bool(found.names)
            and not found.words & _NOT_VARIABLES
        )

    def _is_surely_host(self, found: Declaration) -> bool:
        """Whether it is a function that no kernel can call, whatever it is named."""
        if found.category is not Category.FUNCTION or not self._is_unmarked(found):
            return False
        if found.qualified_name in self._kernel_names and not found.specialized:
            return True
        tokens = self._texts[found.first : found.stop]
        launches = ("<<", "<") in itertools.pairwise(tokens)
        return "__host__" in found.words or launches or standins.names_host_api(tokens)

    def _closure(self, roots: Iterable[Declaration]) -> set[Declaration]:
        """The `roots` and all that they, or the wanted names, mention."""
        reached: set[Declaration] = set()
        seen = set(self._wanted)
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

    def declares(self, name: str) -> bool:
        """Whether the source declares the name at namespace scope."""
        return name in self._by_name

    def keeps_unmarked_functions(self) -> bool:
        """Whether functions without `__device__` are left, such as `constexpr` ones and members."""
        kept = [d for d in self._all if d not in self.dropped]
        for declaration in kept:
            kept += declaration.members
        return any(
            d.category is Category.FUNCTION and d.body is not None and not d.on_device for d in kept
        )

    def drop_rejected(self, errors: Iterable[tuple[SourceFile, int, str]]) -> bool:
        """Drops what may go among the declarations at these lines. Says whether anything went."""
        if not self._has_host_code:
            return False
        needed, before = self._closure(()), len(self.dropped)
        types = (d for d in self.dropped if d.category is not Category.FUNCTION and not d.parent)
        gone = {name for declaration in types for name in declaration.names}
        for file, line, message in errors:
            for found in list(self._at(file, line)) if "static assertion" not in message else ():
                if found not in self.dropped:
                    victims = self._victims(found, needed, gone, message)
                    self.dropped |= {d: message for d in victims if d not in self.dropped}
        return len(self.dropped) > before

    def _victims(
        self, found: Declaration, needed: set[Declaration], gone: set[str], message: str
    ) -> list[Declaration]:
        """What may go, given that the compiler rejects `found` with `message`."""
        parent = found.parent
        if parent is None and (found not in needed or found.is_instantiation):
            return [found]
        namesakes = self._by_name.get(found.name, [])
        if parent:
            namesakes = [member for member in parent.members if member.name == found.name]
        blames_host = re.search(_HOST_ERROR, message) or gone.intersection(message.split('"')[1::2])
        changes_layout = parent and (
            found.category is not Category.FUNCTION or "virtual" in found.words
        )
        if found.is_kernel or changes_layout:
            return []
        is_one_of_several = len(namesakes) > 1 or found.name == "operator"
        if is_one_of_several and self._is_for_missing_type(found, gone, message):
            return [found]
        if not self._is_unmarked(found):
            # A constant or an alias of the host's may seem needed only by a local variable's name.
            is_alone = (
                found.category is Category.OTHER and len(namesakes) == 1 and not found.on_device
            )
            return [found] if blames_host and is_alone else []
        if blames_host or self._is_surely_host(found):
            return [found]
        # With no other candidate left, a real use fails to compile.
        is_implicit = parent and (parent.bases or found.name == parent.name)
        family = [d for d in namesakes if d.category is found.category and not d.is_kernel]
        is_whole = not is_implicit and found.name != "operator"
        return family if is_whole and all(map(self._is_unmarked, family)) else []

    def _is_for_missing_type(self, found: Declaration, gone: set[str], message: str) -> bool:
        """Whether the error is that its head has a type which no kernel here can name."""
        stop = found.body.start if found.body else found.stop
        if found.specialized and found.bases.start:  # Its bases or its value do not select it.
            stop = found.bases.start
        tokens = self._texts[found.first : stop]
        return any(
            f'"{token}"' in message and (token in gone or scope in _HOST_SCOPES)
            for scope, token in zip(["", "", *tokens], tokens, strict=False)
        )

    def _at(self, file: SourceFile, line: int) -> Iterator[Declaration]:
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

    def edits(self) -> dict[SourceFile, list[blanking.Edit]]:
        """The edits that take out what was dropped."""
        kept = (declaration for declaration in self._all if declaration not in self.dropped)
        return blanking.blank(self._stream, self.dropped, kept)

    def report(self) -> list[tuple[SourceFile, int, str]]:
        """The file, line and description of all that was dropped, other kernels aside."""
        lines = []
        for found, reason in sorted(self.dropped.items(), key=lambda item: item[0].first):
            if reason and found.parent not in self.dropped:
                name = found.name or join(self._texts[found.first : found.stop - 1][:8])
                what = f"dropped {found.category.value} `{name}`: {reason}"
                lines.append((*self._stream.line_of(found.first), what))
        return lines
