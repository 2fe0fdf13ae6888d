"""Cuts preprocessed tokens into declarations, without knowing any types."""

from __future__ import annotations

import enum
import functools
import re
from collections.abc import Iterator

from jaxkern._errors import CompileError
from jaxkern._source.tokens import CLOSERS, OPENERS, is_name, words

_MAX_NESTING = 200

KERNEL_QUALIFIERS = ("__global__", "__tile_global__")
ATTRIBUTES = words("""
    __align__ __attribute__ __block_size__ __cluster_dims__ __declspec __launch_bounds__ __maxnreg__
    __pragma _Pragma alignas asm explicit noexcept throw
""")
TYPE_WORDS = words("""
    auto bool char double float int long short signed unsigned void wchar_t __int128
""")
_NOT_NAMES = ATTRIBUTES | TYPE_WORDS | {"decltype", "sizeof", "static_assert", "const", "typeof"}
_AFTER_PARAMETERS = ATTRIBUTES | {"const", "volatile", "override", "final", "try", "__restrict__"}
_AFTER_NAME = (";", "=", "[", "{", ":", "final", "__attribute__")
_CLASS_KEYS = ("struct", "class", "union", "enum")
_BINDING = "nv_exec_check_disable|hd_warning_disable"  # the pragmas that are about one declaration
_DEVICE = re.compile(r"__(device|tile|constant|shared|managed)__|[A-Z\d_]*DEVICE[A-Z_]*")


class Category(enum.Enum):
    FUNCTION = "function"
    CLASS = "type"
    OTHER = "declaration"  # variables, aliases, assertions and `using`


class Declaration:
    """The tokens `first` up to `stop`, at namespace scope or in the class `parent`."""

    def __init__(self, first: int, scope: tuple[str, ...], parent: Declaration | None) -> None:
        self.first = self.stop = first
        self.scope, self.parent = scope, parent
        self.category = Category.OTHER
        self.names: list[str] = []  # all that it declares, the main name first
        self.words: set[str] = set()  # specifiers and other names outside any brackets
        self.template: range | None = None  # the tokens of the template parameters
        self.parameters = range(0)
        self.bases = range(0)
        self.body: range | None = None
        self.specialized = False  # its name has template arguments, or it follows `template <>`
        self.owner = ""  # the A of `void A::f() {}`
        self.members: list[Declaration] = []

    @property
    def name(self) -> str:
        return self.names[0] if self.names else ""

    @property
    def qualified_name(self) -> str:
        return "::".join(filter(None, (*self.scope, self.owner, self.name)))

    @property
    def head(self) -> range:
        """The tokens that select it among its namesakes, which its bases and its value do not."""
        if self.specialized and self.bases.start:
            return range(self.first, self.bases.start)
        return range(self.first, self.stop if self.body is None else self.body.start)

    @property
    def is_kernel(self) -> bool:
        """Whether it is `__global__` or `__tile_global__`, which `words` tells apart."""
        return self.category is Category.FUNCTION and not self.words.isdisjoint(KERNEL_QUALIFIERS)

    @functools.cached_property  # It is asked for only once the outline is complete.
    def on_device(self) -> bool:
        return self.is_kernel or any(map(_DEVICE.fullmatch, self.words.difference(self.names)))

    @property
    def is_instantiation(self) -> bool:
        return "template" in self.words and self.template is None


class Outline:
    """The declarations in `texts`. If its brackets are not `balanced`, they are only a guess."""

    def __init__(self, texts: list[str]) -> None:
        self.texts = texts
        self.balanced = True
        self._closers = self._match_brackets()
        self.declarations = list(self._scope(range(len(texts)), (), None, 0))

    def _match_brackets(self) -> dict[int, int]:
        closers, open_ = {}, []
        for index, token in enumerate(self.texts):
            if token in OPENERS:
                open_.append(index)
            elif token in CLOSERS:
                if open_ and OPENERS[self.texts[open_[-1]]] == token:
                    closers[open_.pop()] = index
                else:
                    self.balanced = False
        self.balanced &= not open_
        return closers

    def _inside(self, opener: int, stop: int) -> range:
        return range(opener + 1, self._closers.get(opener, stop))

    def _scope(
        self, span: range, scope: tuple[str, ...], parent: Declaration | None, depth: int
    ) -> Iterator[Declaration]:
        if depth > _MAX_NESTING:
            raise CompileError(f"Scopes nest deeper than the limit of {_MAX_NESTING}.")
        texts, index = self.texts, span.start
        while index < span.stop:
            if texts[index] == ";" or (parent and texts[index + 1 : index + 2] == [":"]):
                index += 1 if texts[index] == ";" else 2  # An empty declaration, or `public:`.
                continue
            if texts[index] == "_Pragma" and not re.search(
                _BINDING, "".join(texts[index : index + 3])
            ):
                index = self._inside(index + 1, span.stop).stop + 1  # It outlives what follows.
                continue
            found = Declaration(index, scope, parent)
            self._read(found, span.stop)
            index = found.stop
            if found.body is not None and found.category is Category.OTHER:
                # A namespace or extern "C".
                for inner in self._scope(found.body, (*scope, *found.names), parent, depth + 1):
                    inner.words |= found.words & {"extern"}
                    yield inner
                continue
            if found.body is not None and found.category is Category.CLASS:
                if "enum" in found.words:
                    found.names += [texts[i] for i in found.body if texts[i - 1] in ("{", ",")]
                else:
                    found.members = list(self._scope(found.body, scope, found, depth + 1))
            yield found

    def _read(self, found: Declaration, stop: int) -> None:
        """Reads one declaration, or the head of a namespace."""
        texts, index = self.texts, found.first
        name, owner, arguments, previous = "", "", False, ""
        tail = ""  # The token after which no function's name can follow.
        while index < stop:
            token, after = texts[index], index + 1
            if token == ";":
                index = after
                break
            if token == "{":
                inside = self._inside(index, stop)
                after = inside.stop + 1
                if self._open_brace(found, inside, previous, tail):
                    index = after
                    break
                tail = "" if tail == ":" and found.category is Category.CLASS else tail
            elif token in OPENERS:
                inside = self._inside(index, stop)
                after = inside.stop + 1
                if token == "(" and name and not tail and "typedef" not in found.words:
                    found.category, found.parameters, found.body = Category.FUNCTION, inside, None
                    found.names, found.owner, found.specialized = [name], owner, arguments
                elif token == "(" and not tail and texts[index + 1 : index + 2] == ["*"]:
                    found.names += filter(is_name, texts[inside.start : inside.stop])
            elif token == "<" and is_name(previous) and tail != "=":
                after = self._skip_angles(index, stop)
                if previous == "template":
                    found.template = range(index + 1, after - 1)
                elif name and not tail:
                    arguments, index = True, after
                    if (
                        found.template is not None
                        and "".join(texts[after : after + 1]) in _AFTER_NAME
                    ):
                        found.names = [name]  # A specialisation of a class or a variable.
                    found.specialized |= found.names == [name]
                    previous = ">"
                    continue
            elif token == "operator" and not tail:
                after = self._skip_operator(index, stop)
                name, arguments, previous, index = "operator", False, token, after
                continue
            elif token in ("=", ":", "->", "requires") and not tail:
                if token != "requires" or found.category is Category.FUNCTION:
                    tail = token
                    found.bases = range(after, after)
            elif token == "," and tail == "=" and found.words.isdisjoint(("using", "template")):
                tail = ""  # Those declare one name, so their commas are within `<a, b>`.
            elif is_name(token) and not tail:
                self._note_word(found, index, previous)
            if token == "::":
                owner = name
            elif previous != "::":
                owner = ""
            name = token if is_name(token) and token not in _NOT_NAMES else ""
            arguments, previous, index = False, texts[min(after, stop) - 1], after
        found.stop = min(index, stop)
        found.specialized |= found.template is not None and not found.template

    def _note_word(self, found: Declaration, index: int, previous: str) -> None:
        token, following = self.texts[index], "".join(self.texts[index + 1 : index + 2])
        found.words.add(token)
        if found.category is Category.FUNCTION and token not in _AFTER_PARAMETERS:
            found.category, found.names = Category.OTHER, []  # That was a macro's call.
        if token in _NOT_NAMES or token in _CLASS_KEYS or token in ("final", "namespace"):
            return
        if {"using", "namespace"} <= found.words:
            return
        if (
            "namespace" in found.words
            or following in (",", *_AFTER_NAME)
            or (following in ("<", "(") and (previous in _CLASS_KEYS or "typedef" in found.words))
        ):
            found.names.append(token)

    def _open_brace(self, found: Declaration, inside: range, previous: str, tail: str) -> bool:
        """Notes what a brace holds, and says whether it ends the declaration."""
        if found.category is Category.FUNCTION:
            if tail == "=" or (tail == ":" and previous not in (")", "}", "...")):
                return False
        elif "namespace" in found.words or previous[:1] == '"':
            found.category = Category.OTHER
        else:
            if tail != "=" and found.body is None and not found.words.isdisjoint(_CLASS_KEYS):
                found.category, found.body = Category.CLASS, inside
                found.bases = range(found.bases.start, inside.start - 1) if tail else range(0)
            return False
        found.body = inside
        return True

    def _skip_angles(self, index: int, stop: int) -> int:
        """The index after the `>` that closes this `<`, or where it plainly was none."""
        texts, depth = self.texts, 0
        while index < stop:
            token = texts[index]
            if token in (";", "__global__", "__device__", "__host__"):
                break
            if token == "{" and texts[index - 1] == ")":
                break
            if token in OPENERS:
                index = self._inside(index, stop).stop
            elif token == "<" and is_name(texts[index - 1]):
                depth += 1
            elif token in (">", ">>"):
                depth -= len(token)
            index += 1
            if depth <= 0:
                break
        return index

    def _skip_operator(self, index: int, stop: int) -> int:
        index = min(index + 2, stop)
        while index < stop and self.texts[index] not in ("(", ";", "{"):
            index += 1
        return index
