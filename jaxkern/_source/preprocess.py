"""Follows a source's own includes, conditions and macros, to find what it declares and where.

CUDA's headers are not read here, so a condition on one of their macros may be misjudged. The
compiler is therefore made to confirm each decision (see `verdicts`), and the text is read again
with those that it overturns.

Of a large library only the directives are read, since the rest would take longer than compiling.
"""

from __future__ import annotations

import bisect
import functools
import operator
import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from jaxkern._source import conditions, constants, standins
from jaxkern._source.files import SourceFile, Tree, check_depth
from jaxkern._source.macros import Macro, Macros
from jaxkern._source.tokens import is_name, split

_KEYWORD = r"(?s)\#(?:\s|\\\n|/\*.*?\*/)*+(\w*)"

# NVRTC ignores push_macro and pop_macro. The source's own macros are defined again from their text,
# and the compiler sees to it that no other is lost.
_NO_STACK = (
    "NVRTC has no pop_macro, and jaxkern cannot restore this macro. Define it again instead."
)
_PUSH = "#ifdef {name}\n#define __JK_HAD_{name}\n#endif\n"
_POP = f"#if defined(__JK_HAD_{{name}}) && !defined({{name}})\n#error {_NO_STACK}\n#endif\n"
_POP_CHANGED = f"#undef {{name}}\n{_POP}"

DirectiveSite = tuple[str, int]
"""A directive, by its file's name and its offset."""


class Reading(NamedTuple):
    """How to read a source."""

    verdicts: Mapping[DirectiveSite, bool] = {}  # the compiler's, on conditions that were misjudged
    opened: frozenset[str] = frozenset()  # the files of libraries that are read in full
    names_host: bool = True  # whether `constants.HOST` is defined


class Stream:
    """The tokens that the compiler will parse. Those of a macro have the span of its whole call.

    A position is an offset into the files laid end to end.
    """

    def __init__(self) -> None:
        self.macros = Macros()  # as they stand at the end
        self.texts: list[str] = []
        self.starts: list[int] = []
        self.ends: list[int] = []
        self.bases: dict[SourceFile, int] = {}
        self.repeated: set[SourceFile] = set()  # files that gave tokens more than once
        self.skipped: set[str] = set()  # tokens in branches not taken
        self.consulted: set[str] = set()  # tokens in conditions
        self.defined: set[str] = set()  # macros
        self.foreign: set[str] = set()  # included headers that are not the user's
        self.included: dict[tuple[SourceFile, int], list[str]] = {}  # what each `#include` named
        self.tested: list[tuple[SourceFile, str]] = []  # the headers in `__has_include`
        # Whether each condition held, or None if that varied. Include guards are left out.
        self.decisions: dict[tuple[SourceFile, int], bool | None] = {}
        self.has_doubts = False  # whether a condition had a name that CUDA may define
        self.asks_for_host = False  # whether a condition had one of `constants.HOST`
        self.skimmed: dict[SourceFile, list[range]] = {}  # the selected text that gave no tokens
        # The text to include in place of each pragma that NVRTC would ignore.
        self.replacements: dict[tuple[SourceFile, int, str], str] = {}
        self._order: list[SourceFile] = []

    def place(self, file: SourceFile) -> int:
        """The position at which `file` starts."""
        if file not in self.bases:
            last = self._order[-1:]
            self.bases[file] = sum(self.bases[f] + len(f.text) + 1 for f in last)
            self._order.append(file)
        return self.bases[file]

    def locate(self, position: int) -> tuple[SourceFile, int]:
        """The file and the offset of a position."""
        file = self._order[
            bisect.bisect_right(self._order, position, key=self.bases.__getitem__) - 1
        ]
        return file, position - self.bases[file]

    def line_of(self, index: int) -> tuple[SourceFile, int]:
        """The file and the line of a token."""
        file, offset = self.locate(self.starts[index])
        return file, file.line_number(offset)


def preprocess(
    tree: Tree, files: Sequence[SourceFile], predefined: Mapping[str, object], reading: Reading
) -> Stream:
    """The tokens of `files`, one after the other."""
    reader = _Reader(tree, reading)
    for name, value in predefined.items():
        reader.macros.table[name] = Macro(None, (str(value),))
    for file in files:
        reader.read(file, 0)
    return reader.stream


@functools.lru_cache(maxsize=4096)
def keyword_of(directive: str) -> tuple[str, int]:
    """The word after the `#`, and the offset of what follows it."""
    match = re.match(_KEYWORD, directive)
    return (match[1], match.end()) if match else ("", 0)


class _Reader:
    def __init__(self, tree: Tree, reading: Reading) -> None:
        self.tree, self.reading, self.stream = tree, reading, Stream()
        self.macros = self.stream.macros
        self.once: set[SourceFile] = set()
        self.guards: dict[SourceFile, str] = {}
        self.productive: set[SourceFile] = set()
        self.pushed: dict[str, list[Macro | None]] = {}
        # The macros that are not the source's own count in conditions only.
        self.standard = constants.BUILT_IN | constants.macros(True)[""]
        self.answers: dict[tuple[SourceFile, str], bool] = {}  # while no macro changes

    def _skims(self, file: SourceFile) -> bool:
        return file.may_be_skimmed and file.name not in self.reading.opened

    def read(self, file: SourceFile, depth: int) -> None:
        if file in self.once or self.guards.get(file) in self.macros.table:
            return
        check_depth(depth, file)
        is_skimmed = self._skims(file)
        texts, starts = file.directives if is_skimmed else file.tokens
        if file in self.stream.bases:
            self.macros.spend(len(texts) + len(file.text) // 16 + 16, file.name)
        else:
            self.macros.allow(len(file.text) // 8 if is_skimmed else len(texts))
        self.stream.place(file)
        marks = [i for i, token in enumerate(texts) if token[0] == "#"]
        branches: list[str] = []  # "taking", "seeking" or "done"
        index, productive, guarded = 0, False, marks[:1] == [0]
        for mark in [*marks, len(texts)]:
            if branches and branches[-1] != "taking":
                self.stream.skipped.update(texts[index:mark])
            elif is_skimmed:
                end = starts[mark] + len(texts[mark]) if mark < len(texts) else len(file.text)
                start = starts[mark - 1] + len(texts[mark - 1]) if mark else 0
                self.stream.skimmed.setdefault(file, []).append(range(start, end))
            elif index < mark:
                index, productive = self._copy(file, index, mark), True
            if mark < len(texts):
                self._obey(file, texts[mark], starts[mark], branches, depth)
                guarded &= branches[:1] == ["taking"] or mark == len(texts) - 1
            index = max(index, mark + 1)
        if guarded and split(texts[0])[1:2] == ["ifndef"] and marks[-1] == len(texts) - 1:
            self.guards[file] = split(texts[0])[-1]
            if self.guards[file] in self.stream.defined:
                self.stream.decisions.pop((file, starts[0]), None)
        if productive:
            (self.stream.repeated if file in self.productive else self.productive).add(file)

    def _copy(self, file: SourceFile, index: int, stop: int) -> int:
        """Emits tokens up to `stop`, or past it if a macro's arguments reach further."""
        stream, table = self.stream, self.macros.table
        (texts, starts), base = file.tokens, stream.bases[file]
        while index < stop:
            first = index
            while index < stop and texts[index] not in table:
                index += 1
            plain, places = texts[first:index], [base + start for start in starts[first:index]]
            stream.texts += plain
            stream.starts += places
            stream.ends += map(operator.add, places, map(len, plain))
            if index < stop:
                start = base + starts[index]
                expansion, index = self.macros.expand_at(texts, index)
                stream.texts += expansion
                stream.starts += [start] * len(expansion)
                stream.ends += [base + starts[index - 1] + len(texts[index - 1])] * len(expansion)
        return index

    def _obey(
        self, file: SourceFile, directive: str, start: int, branches: list[str], depth: int
    ) -> None:
        keyword = keyword_of(directive)[0]
        live = not branches or branches[-1] == "taking"
        if keyword in ("if", "ifdef", "ifndef"):
            branches.append(self._branch(file, directive, start) if live else "done")
        elif keyword in ("elif", "elifdef", "elifndef", "else") and branches:
            seeking = branches[-1] == "seeking"
            branches[-1] = self._branch(file, directive, start) if seeking else "done"
        elif keyword == "endif":
            del branches[-1:]
        elif not live:
            if not self._skims(file):
                self.stream.skipped.update(split(directive))
        else:
            self.answers.clear()
            if keyword == "define":
                self.stream.defined.add(self.macros.define(directive))
            elif keyword == "undef":
                self.macros.table.pop(name := split(directive)[-1], None)
                self.standard.pop(name, None)
            elif keyword == "pragma":
                self._pragma(file, directive, start)
            elif keyword == "include":
                self._include(file, directive, start, depth)

    def _pragma(self, file: SourceFile, directive: str, start: int) -> None:
        tokens = split(directive)[2:]
        name = "".join(tokens[2:3]).strip('"')
        if tokens == ["once"]:
            self.once.add(file)
        elif tokens[:1] == ["push_macro"] and is_name(name):
            macro = self.macros.table.get(name)
            self.pushed.setdefault(name, []).append(macro)
            if not (macro and macro.directive):
                self._replace(file, directive, start, _PUSH.format(name=name))
        elif tokens[:1] == ["pop_macro"] and self.pushed.get(name):
            current, macro = self.macros.table.pop(name, None), self.pushed[name].pop()
            if macro:
                self.macros.table[name] = macro
            if macro and macro.directive:
                self._replace(file, directive, start, f"#undef {name}\n{macro.directive}\n")
            else:
                text = _POP_CHANGED if current is not macro else _POP
                self._replace(file, directive, start, text.format(name=name))

    def _replace(self, file: SourceFile, directive: str, start: int, text: str) -> None:
        key = (file, start, directive)
        if self.stream.replacements.setdefault(key, text) != text:
            self.stream.replacements[key] = f"#error {_NO_STACK}\n"

    def _include(self, file: SourceFile, directive: str, start: int, depth: int) -> None:
        operand = split(directive)[2:]
        if operand and is_name(operand[0]):
            header = "".join(self.macros.expand(operand))
            header = header.replace(" ", "") if len(operand) > 1 else header
        else:
            header = match[0] if (match := re.search(r'"[^"]++"|<[^<>]++>', directive)) else ""
        if len(header) > 2:
            self.stream.included.setdefault((file, start), []).append(header)
            found = self.tree.resolve(file, header)
            if isinstance(found, SourceFile):
                self.read(found, depth + 1)
            else:
                self.stream.foreign.add(header[1:-1])
                for group in standins.macro_groups(header[1:-1]):
                    self.standard |= constants.macros(True)[group]

    def _branch(self, file: SourceFile, directive: str, start: int) -> str:
        if keyword_of(directive)[0] == "else":
            return "taking"
        if (file, directive) not in self.answers:
            self.answers[file, directive] = self._judge(file, directive)
        holds = self.reading.verdicts.get((file.name, start), self.answers[file, directive])
        if not self._skims(file):
            earlier = self.stream.decisions.get((file, start), holds)
            self.stream.decisions[file, start] = holds if earlier == holds else None
        return "taking" if holds else "seeking"

    def _judge(self, file: SourceFile, directive: str) -> bool:
        keyword, tokens = keyword_of(directive)[0], split(directive)[2:]
        if keyword.endswith("def"):
            tokens = ["!"] * keyword.endswith("ndef") + ["defined", *tokens[:1]]
        self.stream.consulted.update(tokens)
        tokens = self._answer(file, self.macros.expand(self._answer(file, tokens)))
        values = {t: self._value(file, t) for t in tokens if is_name(t) and t != "true"}
        return conditions.holds([part for t in tokens for part in split(values.get(t) or t)])

    def _value(self, file: SourceFile, name: str) -> str | None:
        """The text of a macro that is not the source's own, or None if there seems to be none."""
        if file.is_for_nvrtc or constants.AS_NVRTC in self.macros.table:
            self.stream.has_doubts |= not file.is_for_nvrtc
            return constants.BUILT_IN.get(name)
        if name in constants.HOST and self.reading.names_host:
            self.stream.asks_for_host |= not self._skims(file)
            return str(constants.HOST[name])
        if name not in self.standard:
            self.stream.has_doubts |= name.startswith(("_", "cuda")) or any(
                standins.substitute(header) != "" for header in self.stream.foreign
            )
        return self.standard.get(name)

    def _answer(self, file: SourceFile, tokens: list[str]) -> list[str]:
        """`tokens` with `defined` and `__has_include` replaced by their values."""
        result = []
        rest = iter(tokens)
        for token in rest:
            if token in ("defined", "__has_include"):
                operand = next(rest, "")
                if operand == "(":
                    inside = _until_closed(rest)
                    is_computed = token == "__has_include" and inside and is_name(inside[0])
                    operand = "".join(self.macros.expand(inside) if is_computed else inside)
                if token == "defined":
                    holds = operand in self.macros.table or self._value(file, operand) is not None
                else:
                    holds = len(operand) > 2 and self._has_include(file, operand)
                token = str(int(holds))
            result.append(token)
        return result

    def _has_include(self, file: SourceFile, header: str) -> bool:
        found = self.tree.resolve(file, header)
        if found is None:
            self.stream.has_doubts = True
            return header[1:3] == "cu"
        self.stream.tested.append((file, header))
        return bool(found) or (standins.is_standard(header[1:-1]) and not file.is_for_nvrtc)


def _until_closed(tokens: Iterator[str]) -> list[str]:
    """Takes the tokens up to the parenthesis that closes one just taken."""
    inside, depth = [], 1
    for token in tokens:
        depth += {"(": 1, ")": -1}.get(token, 0)
        if not depth:
            break
        inside.append(token)
    return inside
