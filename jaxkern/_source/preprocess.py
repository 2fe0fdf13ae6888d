"""Follows a source's own includes, conditions and macros, to find what it declares and where.

The compiler preprocesses the text again and has the last word. CUDA's headers are not read here,
so a condition on one of their macros may be misjudged: `Stream.skipped` says what is in doubt.
"""

from __future__ import annotations

import bisect
import re
from collections.abc import Iterator, Mapping, Sequence

from jaxkern._source import conditions
from jaxkern._source.files import SourceFile, Tree, check_depth
from jaxkern._source.macros import Macro, Macros
from jaxkern._source.tokens import is_name, split

_KEYWORD = r"(?s)\#(?:\s|\\\n|/\*.*?\*/)*+(\w*)"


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


def preprocess(tree: Tree, files: Sequence[SourceFile], predefined: Mapping[str, object]) -> Stream:
    """The tokens of `files`, one after the other."""
    reader = _Reader(tree)
    for name, value in predefined.items():
        reader.macros.table[name] = Macro(None, (str(value),))
    for file in files:
        reader.read(file, 0)
    return reader.stream


class _Reader:
    def __init__(self, tree: Tree) -> None:
        self.tree, self.stream = tree, Stream()
        self.macros = self.stream.macros
        self.once: set[SourceFile] = set()
        self.guards: dict[SourceFile, str] = {}
        self.productive: set[SourceFile] = set()

    def read(self, file: SourceFile, depth: int) -> None:
        if file in self.once or self.guards.get(file) in self.macros.table:
            return
        check_depth(depth, file)
        texts = file.tokens.texts
        if file in self.stream.bases:
            self.macros.spend(len(texts) + len(file.text) // 16 + 16, file.name)
        else:
            self.macros.allow(len(texts))
        self.stream.place(file)
        marks = [i for i, token in enumerate(texts) if token[0] == "#"]
        branches: list[str] = []  # "taking", "seeking" or "done"
        index, productive, guarded = 0, False, marks[:1] == [0]
        for mark in [*marks, len(texts)]:
            if branches and branches[-1] != "taking":
                self.stream.skipped.update(texts[index:mark])
            elif index < mark:
                index, productive = self._copy(file, index, mark), True
            if mark < len(texts):
                self._obey(file, mark, branches, depth)
                guarded &= branches[:1] == ["taking"] or mark == len(texts) - 1
            index = max(index, mark + 1)
        if guarded and split(texts[0])[1:2] == ["ifndef"] and marks[-1] == len(texts) - 1:
            self.guards[file] = split(texts[0])[-1]
        if productive:
            (self.stream.repeated if file in self.productive else self.productive).add(file)

    def _copy(self, file: SourceFile, index: int, stop: int) -> int:
        """Emits tokens up to `stop`, or past it if a macro's arguments reach further."""
        stream, table = self.stream, self.macros.table
        (texts, starts), base = file.tokens, stream.bases[file]
        while index < stop:
            token, start = texts[index], base + starts[index]
            if token in table:
                expansion, index = self.macros.expand_at(texts, index)
                stream.texts += expansion
                stream.starts += [start] * len(expansion)
                stream.ends += [base + starts[index - 1] + len(texts[index - 1])] * len(expansion)
            else:
                stream.texts.append(token)
                stream.starts.append(start)
                stream.ends.append(start + len(token))
                index += 1
        return index

    def _obey(self, file: SourceFile, index: int, branches: list[str], depth: int) -> None:
        directive = file.tokens.texts[index]
        keyword = match[1] if (match := re.match(_KEYWORD, directive)) else ""
        live = not branches or branches[-1] == "taking"
        if keyword in ("if", "ifdef", "ifndef"):
            branches.append(self._branch(file, keyword, directive) if live else "done")
        elif keyword in ("elif", "elifdef", "elifndef", "else") and branches:
            seeking = branches[-1] == "seeking"
            branches[-1] = self._branch(file, keyword, directive) if seeking else "done"
        elif keyword == "endif":
            del branches[-1:]
        elif not live:
            self.stream.skipped.update(split(directive))
        elif keyword == "define":
            self.stream.defined.add(self.macros.define(directive))
        elif keyword == "undef":
            self.macros.table.pop(split(directive)[-1], None)
        elif keyword == "pragma" and split(directive)[2:] == ["once"]:
            self.once.add(file)
        elif keyword == "include":
            self._include(file, index, depth)

    def _include(self, file: SourceFile, index: int, depth: int) -> None:
        directive = file.tokens.texts[index]
        operand = split(directive)[2:]
        if operand and is_name(operand[0]):
            header = "".join(self.macros.expand(operand))
            header = header.replace(" ", "") if len(operand) > 1 else header
        else:
            header = match[0] if (match := re.search(r'"[^"]++"|<[^<>]++>', directive)) else ""
        if len(header) > 2:
            self.stream.included.setdefault((file, file.tokens.starts[index]), []).append(header)
            found = self.tree.resolve(file, header)
            if isinstance(found, SourceFile):
                self.read(found, depth + 1)
            else:
                self.stream.foreign.add(header[1:-1])

    def _branch(self, file: SourceFile, keyword: str, directive: str) -> str:
        tokens = split(directive)[2:]
        if keyword.endswith("def"):
            tokens = ["!"] * keyword.endswith("ndef") + ["defined", *tokens[:1]]
        self.stream.consulted.update(tokens)
        tokens = self._answer(file, self.macros.expand(self._answer(file, tokens)))
        return "taking" if keyword == "else" or conditions.holds(tokens) else "seeking"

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
                    token = str(int(operand in self.macros.table or operand == "__has_include"))
                else:
                    found = self.tree.resolve(file, operand) if len(operand) > 2 else ""
                    self.stream.tested += [(file, operand)] * isinstance(found, SourceFile)
                    token = str(int(bool(found) or (found is None and operand[1:3] == "cu")))
            result.append(token)
        return result


def _until_closed(tokens: Iterator[str]) -> list[str]:
    """Takes the tokens up to the parenthesis that closes one just taken."""
    inside, depth = [], 1
    for token in tokens:
        depth += {"(": 1, ")": -1}.get(token, 0)
        if not depth:
            break
        inside.append(token)
    return inside
