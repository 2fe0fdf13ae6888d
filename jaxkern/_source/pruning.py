"""Answers the compiler's errors by leaving out more, but nothing that a kernel may use.

As in `host_code`, a call must never come to choose another overload, specialisation or member.
"""

from __future__ import annotations

import copy
import re
from collections import Counter
from collections.abc import Iterable

from jaxkern._source import blanking, standard
from jaxkern._source.declarations import Category, Declaration
from jaxkern._source.files import SourceFile
from jaxkern._source.host_code import HOST_CODE, HostCode, is_field, may_be_hollow
from jaxkern._source.tokens import join, words
from jaxkern._source.uses import LIBRARIES

_HOST_SCOPES = words("at c10 torch py pybind11")
_HOST_ERROR = r"""(?x) namespace\ "(std|at|c10|torch|thrust)(::\w+)*"\ has\ no | exception\ handling
    | implied\ by\ constraint\ '[abcdSD]'
    | incomplete\ type\ "(const\ )?(at|c10|torch)::
    | identifier\ "(cu[a-zA-Z]*[A-Z]\w*|s?rand|exit|abort|f(open|close|read|write)|FILE|std\w+
        | str(len|n?cpy|n?cmp|n?cat|dup|str|chr)|mem(cmp|move)|(c|re)alloc|s?n?printf|fprintf
        | ato[if]|getenv|time|gettimeofday|(fmin|fmax|fabs|floor|ceil|sqrt|pow|exp|log)l)" """
_OF_A_USE = "static assertion|referenced but not defined"  # Dropping these would hide the fault.
_MANY_ERRORS = 10
_LOST_TYPE = "qualified name is not allowed|namespace name|dynamic initialization"


class Pruner(HostCode):
    """The declarations to leave out of one compilation.

    Host code and other kernels go at once. In a source that has host code, anything else that
    the compiler rejects goes too, unless a chain of names leads to it from what is wanted.
    """

    def drop_rejected(self, errors: Iterable[tuple[SourceFile, int, str]]) -> bool:
        """Drops what may go among the declarations at these lines. Says whether anything went."""
        if not self._has_host_code:
            return False
        needed, before = self._closure(()), len(self.dropped)
        types = (d for d in self.dropped if d.category is not Category.FUNCTION)
        types = (d for d in types if not d.parent or d.words & {"typedef", "using"})
        gone = {name for declaration in (*types, *self._openings) for name in declaration.names}
        errors = list(errors)
        libraries = self._host_libraries(errors, needed)
        self._empty_host_functions(libraries)
        if len(self.dropped) > before:  # Their errors may have gone with those bodies.
            errors = [error for error in errors if error[0] not in libraries]
        for file, line, message in errors:
            for found in list(self._at(file, line)) if not re.search(_OF_A_USE, message) else ():
                if _outermost(found) in needed and self._holds_host_data(
                    found, file, line, gone, message
                ):
                    in_bases = (
                        _quoted(message)[-1] in self._texts[found.bases.start : found.bases.stop]
                    )
                    fields = [m for m in self._at(file, line, found.members) if is_field(m)]
                    is_pointer = len(fields) == 1 and not in_bases and found not in self._openings
                    if not (is_pointer and self._make_opaque(fields[0])):
                        self._hollow(found, needed, in_bases)
                elif found not in self.dropped:
                    victims = self._victims(found, needed, gone, message)
                    self.dropped |= {d: message for d in victims if d not in self.dropped}
        if len(self.dropped) > before:
            self._drop_dependents(self._closure(()))
        return len(self.dropped) > before

    def _host_libraries(
        self, errors: list[tuple[SourceFile, int, str]], needed: set[Declaration]
    ) -> set[SourceFile]:
        """The files without device code in which names lead to many errors, as in half.hpp."""
        counts = Counter(f for f, line, _ in errors if needed.intersection(self._at(f, line)))
        files = {file for file, count in counts.items() if count >= _MANY_ERRORS}
        for found in self._all if files else ():
            if any(each.on_device for each in (found, *found.members)):
                files.discard(self._stream.line_of(found.first)[0])
        return files

    def copy(self) -> Pruner:
        """One that goes on from here, and leaves this as it is."""
        other = copy.copy(self)
        other.dropped, other._openings = dict(self.dropped), dict(self._openings)
        other._substitutes, other._bodies = dict(self._substitutes), dict(self._bodies)
        return other

    def blames_host(self, messages: Iterable[str]) -> bool:
        """Whether some of these errors may be of host code that only seems to be needed."""
        gone = {name for found, reason in self.dropped.items() if reason for name in found.names}
        return self._has_host_code and any(
            _blames_host(m, gone) or re.search(_LOST_TYPE, m) for m in messages
        )

    def disable_rejected(self, errors: Iterable[tuple[SourceFile, int, str]]) -> bool:
        """Takes out what names lead to but the compiler rejects, so that any real use of it fails.

        A function loses its body, and stays among its overloads. Any other name goes with all
        that has it, and becomes an empty namespace, which hides those further out.
        """
        before, fresh = len(self.dropped), set[Declaration]()
        gone = {name for found in self.dropped if not found.parent for name in found.names}
        errors = list(errors)
        for file, line, message in errors:
            chain = [d for d in self._at(file, line) if d not in self.dropped]
            if not chain or chain[0].is_kernel or chain[0].parent or fresh.intersection(chain):
                continue
            function = next((d for d in chain if d.category is Category.FUNCTION), None)
            fresh.add(function or chain[0])
            if function and function.body is not None and function not in self._bodies:
                self._leave_declared(function, message)
            elif function and (_blames_host(message, gone) or re.search(_LOST_TYPE, message)):
                if self._names_missing_type(function, gone):
                    self.dropped[function] = message
            elif not function:
                self._hide(chain[0], message)
        self._empty_host_functions({file for file, _, _ in errors})
        if len(self.dropped) > before:
            self._drop_dependents(self._closure(()))
        return len(self.dropped) > before

    def _empty_host_functions(self, files: set[SourceFile]) -> None:
        """Leaves declared all that nvcc keeps from kernels, in place of one call an attempt."""
        for found in self._all if files else ():
            if found in self.dropped or self._stream.line_of(found.first)[0] not in files:
                continue
            for each in (found, *found.members):
                # What a constructor or a deduced type would give is not seen in the PTX's calls.
                is_plain = each.name != found.name or each is found
                is_plain &= "auto" not in each.words and each.owner != each.name
                is_whole = each.body is not None and not (
                    each in self.dropped or each in self._bodies
                )
                if is_plain and is_whole and self._is_host_method(each):
                    self._leave_declared(each, HOST_CODE)

    def _leave_declared(self, function: Declaration, message: str) -> None:
        assert function.body is not None
        has_initialisers = function.bases.start and self._texts[function.bases.start - 1] == ":"
        first = (function.bases.start if has_initialisers else function.body.start) - 1
        body = Declaration(function.first if function.owner else first, function.scope, function)
        body.stop, body.names = function.stop, function.names
        self._bodies[function], self.dropped[body] = body, message
        self._substitutes[body] = "" if function.owner else ";"  # Its class has declared it.
        # Other host code may call it, which the compiler allows only if another file could define
        # it. A kernel that calls it is refused for the symbol that its PTX lacks.
        for at in () if function.owner else range(function.first, function.parameters.start):
            token = self._texts[at]
            if token in ("inline", "__forceinline__") or (
                token == "static" and not function.parent
            ):
                specifier = Declaration(at, function.scope, function)
                specifier.stop, self.dropped[specifier] = at + 1, ""

    def _names_missing_type(self, function: Declaration, gone: set[str]) -> bool:
        """Whether its head has a type that no kernel here can name."""
        head = self._texts[function.first : function.head.stop]
        has_it = not (gone | LIBRARIES).isdisjoint(set(head) - {function.name})
        return has_it and not self._is_constrained(function)

    def _hide(self, found: Declaration, message: str) -> None:
        family = [d for d in self._by_name.get(found.name, ()) if d.scope == found.scope]
        primary = next((d for d in family if not d.specialized), None)
        is_plain = all(d.category is not Category.FUNCTION and len(d.names) == 1 for d in family)
        borrows = any("using" in d.words and not d.bases.start for d in family)
        if primary and is_plain and not borrows and "namespace" not in primary.words:
            self.dropped |= dict.fromkeys(family, message)
            self._substitutes[primary] = f"namespace {found.name} {{}}"

    def _holds_host_data(
        self, found: Declaration, file: SourceFile, line: int, gone: set[str], message: str
    ) -> bool:
        """Whether it is a class, and the error is that a base or a field has a type of the host."""
        if not may_be_hollow(found):
            return False
        members = list(self._at(file, line, found.members))
        if self._openings and "abstract class" in message and any(map(is_field, members)):
            return True  # The field is of a class that was hollowed.
        spans = [range(m.first, m.stop) for m in members if is_field(m)] + [found.bases]
        names = {token for span in spans for token in self._texts[span.start : span.stop]}
        return not names.isdisjoint(_quoted(message)) and _blames_host(message, gone)

    def _victims(
        self, found: Declaration, needed: set[Declaration], gone: set[str], message: str
    ) -> list[Declaration]:
        """What may go, given that the compiler rejects `found` with `message`."""
        parent = found.parent
        is_unused = found not in needed and not self._is_hook(found)
        if parent is None and (is_unused or found.is_instantiation):
            return [found]
        if "incompatible with template parameter" in message and found.body is None:
            return [found]  # Code for NVRTC declares what CUDA's library has since changed.
        namesakes = self._by_name.get(found.name, [])
        if parent:
            namesakes = [member for member in parent.members if member.name == found.name]
        is_alias = not found.words.isdisjoint(("typedef", "using")) and found.body is None
        blames_host = _blames_host(message, gone) or (is_alias and self._has_host_type(found))
        changes_layout = parent and (
            is_field(found) or found.category is Category.CLASS or "virtual" in found.words
        )
        if found.is_kernel or changes_layout:
            return []
        is_one_of_several = len(namesakes) > 1 or found.name == "operator"
        is_for_it = self._is_for_missing_type(found, gone, message)
        if is_one_of_several and is_for_it and not self._is_constrained(found):
            return [found]
        if "long double" in " ".join(self._texts[found.parameters.start : found.parameters.stop]):
            return [found] if blames_host else []  # Device code has no such type.
        if not self._is_unmarked(found):
            # A constant or an alias of the host's may seem needed only by a local variable's name.
            is_alone = (
                found.category is Category.OTHER and len(namesakes) == 1 and not found.on_device
            )
            hides = parent and (parent.bases or found.name in self._by_name)
            return [found] if blames_host and is_alone and not hides else []
        if not parent and standard.is_cudas(found.name) and (found.scope or not blames_host):
            return []  # A call of it would silently get CUDA's function.
        if blames_host or self._is_surely_host(found):
            return [found]
        # With no other candidate left, a real use fails to compile.
        is_implicit = parent and (parent.bases or found.name == parent.name)
        family = [d for d in namesakes if d.category is found.category and not d.is_kernel]
        is_whole = not is_implicit and found.name != "operator"
        return family if is_whole and all(map(self._is_unmarked, family)) else []

    def _is_for_missing_type(self, found: Declaration, gone: set[str], message: str) -> bool:
        """Whether the error is that its head has a type which no kernel here can name."""
        tokens = self._texts[found.first : found.head.stop]
        return any(
            f'"{token}"' in message and (token in gone or scope in _HOST_SCOPES)
            for scope, token in zip(["", "", *tokens], tokens, strict=False)
        )

    def edits(self) -> dict[SourceFile, list[blanking.Edit]]:
        """The edits that take out what was dropped."""
        kept = (declaration for declaration in self._all if declaration not in self.dropped)
        texts = {d: self._substitutes.get(d, "") for d in self.dropped}
        return blanking.blank(self._stream, texts, kept)

    def report(self) -> list[tuple[SourceFile, int, str]]:
        """The file, line and description of all that was dropped, other kernels aside."""
        lines = []
        for found, reason in sorted(self.dropped.items(), key=lambda item: item[0].first):
            if reason and found.parent not in self.dropped:
                name = found.name or join(self._texts[found.first : found.stop - 1][:8])
                what = f"dropped {found.category.value} `{name}`: {reason}"
                lines.append((*self._stream.line_of(found.first), what))
        return lines


def _outermost(found: Declaration) -> Declaration:
    return _outermost(found.parent) if found.parent else found


def _quoted(message: str) -> list[str]:
    """The names that a message quotes, without their scopes."""
    names = message.split('"')[1::2] or re.findall(r"^([\w:]+) is not a template", message)
    return [text.rpartition("::")[2] for text in names]


def _blames_host(message: str, gone: set[str]) -> bool:
    """Whether an error is about a name of the host's libraries, or about one that is `gone`."""
    return bool(re.search(_HOST_ERROR, message) or gone.intersection(_quoted(message)))
