"""Follows chains of names from a kernel, to find all the declarations that it may use.

Names are all that is known here, so the answer has too much rather than too little.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Callable, Collection, Iterable, Iterator

from jaxkern._source.declarations import Category, Declaration, Outline
from jaxkern._source.files import SourceFile
from jaxkern._source.preprocess import Stream
from jaxkern._source.tokens import places, words

LIBRARIES = words("std thrust cub at c10 torch")
_CALLED_UNNAMED = words("operator begin end get swap")


class Uses:
    """What the names in `wanted` lead to, among the declarations that are not `dropped`."""

    def __init__(
        self,
        stream: Stream,
        outline: Outline,
        wanted: Iterable[str],
        is_in_library: Callable[[str], bool],
    ) -> None:
        self._stream, self._texts, self._is_in_library = stream, stream.texts, is_in_library
        self.dropped: dict[Declaration, str] = {}  # with reasons
        self._bodies: dict[Declaration, Declaration] = {}  # of functions that are left declared
        self._all = outline.declarations if outline.balanced else []
        in_library = (
            d for d in self._all if stream.skimmed and stream.line_of(d.first)[0].may_be_skimmed
        )
        shared = filter(is_in_library, {d.name for d in in_library if d.name})
        self._wanted = _CALLED_UNNAMED.union(wanted, shared)
        self._by_name: dict[str, list[Declaration]] = defaultdict(list)
        for declaration in self._all:
            for name in declaration.names:
                self._by_name[name].append(declaration)
        self._own_names = self._without_foreign_names()
        self._classes = {
            name
            for name, group in self._by_name.items()
            if all(
                not d.words.isdisjoint(("struct", "class")) and "using" not in d.words
                for d in group
            )
            and any(d.category is Category.CLASS for d in group)
        }

    def _closure(self, roots: Collection[Declaration]) -> set[Declaration]:
        """The `roots` and all that they, or the wanted names, mention."""
        reached: set[Declaration] = set()
        seen = set(self._wanted)
        queue = [*roots, *(d for name in seen for d in self._by_name.get(name, ()))]
        waiting: dict[str, list[Declaration]] = defaultdict(list)
        for declaration in queue:
            if declaration in reached or declaration in self.dropped:
                continue
            selectors = self._selectors(declaration)
            if selectors and selectors.isdisjoint(seen) and declaration not in roots:
                for name in selectors:
                    waiting[name].append(declaration)
                continue
            reached.add(declaration)
            names = self._mentions(declaration) - seen
            seen |= names
            queue += (d for name in names for d in self._by_name.get(name, ()))
            queue += (d for name in names for d in waiting.pop(name, ()))
        return reached

    def _selectors(self, found: Declaration) -> set[str]:
        """The source's classes without one of which no specialisation or operator is chosen."""
        if found.category is Category.FUNCTION:
            is_chosen_by_type = found.name in _CALLED_UNNAMED and not found.owner
            span = found.parameters if is_chosen_by_type else range(0)
        else:
            span = found.head if found.specialized else range(0)
        names = set(self._texts[span.start : span.stop]).intersection(self._classes) - {found.name}
        return names.difference(
            self._texts[found.first : found.template.stop] if found.template else ()
        )

    def _mentions(self, declaration: Declaration) -> set[str]:
        spans = self._remaining(declaration)
        return set().union(*(self._own_names[span.start : span.stop] for span in spans))

    def _without_foreign_names(self) -> list[str]:
        """The tokens, with the `pair` of `std::pair` kept apart from any of the source's own."""
        texts = list(self._texts)
        for at in places("::", texts[1:-1]):
            scope, found = texts[at], self._by_name.get(texts[at + 2], ())
            is_foreign = bool(found) and scope in LIBRARIES
            if is_foreign and not any(d.specialized or scope in (*d.scope, d.owner) for d in found):
                texts[at + 2] = ""
        return texts

    def _remaining(self, declaration: Declaration) -> Iterator[range]:
        """Its tokens, without those of the members that went."""
        index = declaration.first
        for part in declaration.members or [declaration]:
            is_gone = part in self.dropped and part is not declaration
            if gap := part if is_gone else self._bodies.get(part):
                yield range(index, gap.first)
                index = gap.stop
        yield range(index, declaration.stop)

    def needs(self, name: str) -> bool:
        """Whether a chain of names leads to this one from what is wanted."""
        return name in self._wanted or any(
            name in self._texts[d.first : d.stop] for d in self._closure(())
        )

    def declares(self, name: str) -> bool:
        """Whether the source declares the name at namespace scope."""
        return name in self._by_name

    def _at(
        self, file: SourceFile, line: int, among: list[Declaration] | None = None
    ) -> Iterator[Declaration]:
        """The declarations and members that touch a line."""
        if file not in self._stream.bases:
            return
        start, end = (self._stream.bases[file] + offset for offset in file.line_span(line))
        starts, ends = self._stream.starts, self._stream.ends
        level = self._all if among is None else among
        while level:
            level = [d for d in level if starts[d.first] <= end and start < ends[d.stop - 1]]
            yield from level
            level = [member for d in level for member in d.members]
