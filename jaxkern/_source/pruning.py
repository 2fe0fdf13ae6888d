"""Decides which declarations the compiler does not see. Those that a kernel may use, it sees.

The danger is a silent change of meaning: without one overload, specialisation or member, a call
may still compile and choose another.
"""

from __future__ import annotations

import copy
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator

from jaxkern._source import blanking, heads, standard, standins
from jaxkern._source.declarations import Category, Declaration, Outline
from jaxkern._source.files import SourceFile
from jaxkern._source.preprocess import Stream
from jaxkern._source.tokens import join, places, words
from jaxkern._source.uses import LIBRARIES, Uses

_HOST_CODE = "host code"
_OTHER_KERNEL = ""
_HOLLOW = "its objects, which hold data of the host's"
# An abstract class has no objects, whose layout would be wrong without the members that went.
_ABSTRACT = "{ virtual __device__ void holds_data_of_the_host() = 0;"
_NOT_VARIABLES = words("""
    const constexpr typedef using static_assert namespace template struct class union enum concept
""")
_CONSTRAINTS = words("enable_if enable_if_t requires is_same is_same_v conditional_t")
_VIRTUAL = words("virtual override")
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


class Pruner(Uses):
    """The declarations to leave out of one compilation, which is for the names in `wanted`.

    Host code and other kernels go at once. In a source that has host code, anything else that
    the compiler rejects goes too, unless a chain of names leads to it from what is wanted.
    `is_in_library` tells the names that a library, whose tokens were not read, may use.
    """

    def __init__(
        self,
        stream: Stream,
        outline: Outline,
        wanted: Iterable[str],
        is_in_library: Callable[[str], bool],
    ) -> None:
        super().__init__(stream, outline, wanted, is_in_library)
        self._substitutes: dict[Declaration, str] = {}  # the texts in place of what was dropped
        self._openings: dict[Declaration, Declaration] = {}  # of the classes that were hollowed
        self._device_names = {d.name for d in self._all if d.on_device and not d.is_kernel}
        self._kernel_names = {d.qualified_name for d in self._all if d.is_kernel}
        self.dropped = {d: _HOST_CODE for d in self._all if self._is_surely_host(d)}
        self.dropped |= dict.fromkeys(self._stray_prototypes(), _OTHER_KERNEL)
        self._drop_unused()
        members = (member for found in self._all for member in found.members)
        self._has_host_code = (
            any(self.dropped.values())
            or any(m.category is Category.FUNCTION and self._is_unmarked(m) for m in members)
            or any(map(standins.is_host_only, stream.foreign))
            or "cuda_tile.h" in stream.foreign  # Older compilers reject Tile code just as well.
        )
        if self._has_host_code:
            self._drop_users_of_host_types()

    def _stray_prototypes(self) -> Iterator[Declaration]:
        """Those of kernels that no definition matches. They would make the name ambiguous."""
        for found in self._all:
            if found.is_kernel and found.body is None and found.template is None:
                others = (d for d in self._by_name[found.name] if d.scope == found.scope)
                counts = {self._arity(d) for d in others if d.is_kernel and d.body is not None}
                if counts and not found.is_instantiation and self._arity(found) not in counts:
                    yield found

    def _arity(self, function: Declaration) -> int:
        return len(heads.head(self._texts, function).slots)

    def _drop_users_of_host_types(self) -> None:
        """Drops at once what the compiler would reject, which saves it an attempt for each."""
        for found in self._all:
            for member in found.members if found not in self.dropped else ():
                if self._is_host_method(member) and self._is_plainly_host(member):
                    self.dropped[member] = _HOST_CODE
                elif member.words & _VIRTUAL and self._is_for_host_type(member, member.head):
                    self.dropped[member] = _HOST_CODE  # Another keeps the pointer to the table.
                    self._substitutes[member] = (
                        f"virtual __device__ void __jk_{member.first}() {{}}"
                    )
            selector = found.head if found.specialized else found.parameters
            if self._is_for_host_type(found, selector):  # No kernel selects it.
                self.dropped.setdefault(found, _HOST_CODE)
        needed = self._closure(())
        for found in self._all:
            if found in needed and _may_be_hollow(found):
                fields = (m for m in found.members if _is_field(m) and self._has_host_type(m))
                if not all(map(self._make_opaque, fields)):
                    self._hollow(found, needed, with_bases=False)
        self._drop_dependents(self._closure(()) if self._openings else needed)

    def _is_for_host_type(self, found: Declaration, selector: range) -> bool:
        has_default = "=" in self._texts[found.parameters.start : found.parameters.stop]
        is_chosen_by_it = not (found.is_kernel or has_default or self._is_constrained(found))
        return is_chosen_by_it and self._names_host_type(selector)

    def _make_opaque(self, field: Declaration) -> bool:
        """Makes a pointer to data of the host's a `void*`, which keeps the layout of its class."""
        text = " ".join(self._texts[field.first : field.stop])
        match = re.fullmatch(r"[^()=]* \* (\w+( = (nullptr|NULL|0))? ;)", text)
        if match is None or len(field.names) != 1:
            return False
        self.dropped[field] = "it points to data of the host's, and is now a void*"
        self._substitutes[field] = f"void* {match[1]}"
        return True

    def _drop_dependents(self, needed: set[Declaration]) -> None:
        """Drops what is not `needed` and names a type of the host, or one that went."""
        gone: set[str] = set()
        for found in self._all:
            for member in filter(self._borrows_what_went, found.members if found.bases else ()):
                self.dropped.setdefault(member, _HOST_CODE)
            if found.owner and self._has_lost([found.owner], found.name):  # `void A::f() {}`
                self.dropped.setdefault(found, _HOST_CODE)
            if found in self.dropped and found.category is not Category.FUNCTION:
                gone.update(() if found.specialized or self._is_unmarked(found) else found.names)
            if found in needed or found in self.dropped or "namespace" in found.words:
                continue
            is_dependent = bool(gone and gone & self._mentions(found)) and not self._is_hook(found)
            if is_dependent or self._has_host_type(found):
                self.dropped[found] = _HOST_CODE
                is_type = found.category is not Category.FUNCTION and not found.specialized
                gone.update(found.names if is_type else ())
        if gone:
            self._drop_unused()

    def _borrows_what_went(self, member: Declaration) -> bool:
        """Whether it is `using Base::f;`, and no `f` is left in that class."""
        is_borrowed = "using" in member.words and not member.bases.start
        return is_borrowed and self._has_lost(self._texts[member.first : member.stop], member.name)

    def _has_lost(self, classes: Iterable[str], name: str) -> bool:
        """Whether the classes of these names had such members, and all of them went."""
        owners = (found for each in classes for found in self._by_name.get(each, ()))
        named = [member for owner in owners for member in owner.members if name in member.names]
        return bool(named) and all(m in self.dropped or m.parent in self.dropped for m in named)

    def _is_constrained(self, found: Declaration) -> bool:
        """Whether a type in its head may be one that it is *not* for."""
        return not _CONSTRAINTS.isdisjoint(self._texts[found.first : found.head.stop])

    def _is_hook(self, found: Declaration) -> bool:
        """Whether a library that was only skimmed may use it."""
        is_candidate = found.specialized or (found.on_device and not found.is_kernel)
        return is_candidate and self._is_in_library(found.name)

    def _is_host_method(self, found: Declaration) -> bool:
        is_function = found.category is Category.FUNCTION
        return is_function and self._is_unmarked(found) and not found.words & _VIRTUAL

    def _is_plainly_host(self, member: Declaration) -> bool:
        calls = set(self._texts[member.first : member.stop]).difference(
            self._by_name, ("Tensor", "cudaStream_t")
        )
        return (
            "__host__" in member.words
            or self._has_host_type(member)
            or standins.names_host_api(calls)
        )

    def _has_host_type(self, found: Declaration) -> bool:
        """Whether what is left of it names a type such as `std::vector`."""
        return any(map(self._names_host_type, self._remaining(found)))

    def _names_host_type(self, span: range) -> bool:
        tokens = self._texts[span.start : span.stop]
        for at in places("::", tokens[1:-1]):
            scope, name = tokens[at], tokens[at + 2]
            if not standins.is_host_type(scope, name) or tokens[at - 2 : at] == ["cuda", "::"]:
                continue
            own = (d for d in self._by_name.get(name, ()) if scope in d.scope)
            if not any(d.body is not None or d.bases.start for d in own):
                return True
        return False

    def _drop_unused(self) -> None:
        optional = {d for d in self._all if d.is_kernel or self._is_unmarked(d)}
        used = self._closure({d for d in self._all if d not in optional})
        for found in self._all:
            if found in optional and (found not in used or found.is_instantiation):
                is_kernel = found.is_kernel or found.qualified_name in self._kernel_names
                self.dropped.setdefault(found, _OTHER_KERNEL if is_kernel else _HOST_CODE)

    def _is_unmarked(self, found: Declaration) -> bool:
        """Whether it is a function or a variable that nvcc would keep from device code."""
        if found.on_device or (found.specialized and found.name in self._device_names):
            return False
        if found.category is Category.FUNCTION:
            return "constexpr" not in found.words and not self._has_device_prototype(found)
        return (
            found.category is Category.OTHER
            and bool(found.names)
            and not found.words & _NOT_VARIABLES
        )

    def _has_device_prototype(self, function: Declaration) -> bool:
        """For nvcc, the qualifiers of a function's declarations add up."""
        return function.name in self._device_names and any(
            other.category is Category.FUNCTION
            and other.body is None
            and other.qualified_name == function.qualified_name
            and other.on_device
            and not other.is_kernel
            and heads.same_function(self._texts, function, other)
            for other in self._by_name[function.name]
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
                    fields = [m for m in self._at(file, line, found.members) if _is_field(m)]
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
                    self._leave_declared(each, _HOST_CODE)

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
        if not _may_be_hollow(found):
            return False
        members = list(self._at(file, line, found.members))
        if self._openings and "abstract class" in message and any(map(_is_field, members)):
            return True  # The field is of a class that was hollowed.
        spans = [range(m.first, m.stop) for m in members if _is_field(m)] + [found.bases]
        names = {token for span in spans for token in self._texts[span.start : span.stop]}
        return not names.isdisjoint(_quoted(message)) and _blames_host(message, gone)

    def _hollow(self, found: Declaration, needed: set[Declaration], with_bases: bool) -> None:
        """Leaves a class its constants and its types, unless the kernel plainly uses an object."""
        assert found.body is not None
        if self._is_used_as_object(found, needed):
            return
        first = found.bases.start if with_bases else found.body.start
        if found in self._openings and self._openings[found].first < first:
            return
        opening = self._openings[found] = Declaration(first - 1, found.scope, found)
        opening.stop, opening.names = found.body.start, [found.name]
        self.dropped[opening], self._substitutes[opening] = _HOLLOW, _ABSTRACT
        for member in found.members:
            is_method = member.category is Category.FUNCTION and "static" not in member.words
            if is_method or _is_field(member):
                self.dropped.setdefault(member, "")
                self._substitutes.pop(member, None)  # Its offset would be wrong.
        for user in self._all:
            for member in (user, *user.members):
                takes_it = (
                    found.name in self._texts[member.parameters.start : member.parameters.stop]
                )
                if takes_it and self._is_host_method(member):
                    self.dropped.setdefault(member, _HOST_CODE)

    def _is_used_as_object(self, found: Declaration, needed: set[Declaration]) -> bool:
        """Whether a kernel takes it, or its size is asked for, which would change in silence."""
        names = {found.name}
        for alias in (d for d in self._all if d.words & {"using", "typedef"}):
            names.update(alias.names if names & self._mentions(alias) else ())
        for user in needed:
            tokens = self._texts[user.first : user.stop]
            if user.is_kernel:
                parameters = self._texts[user.parameters.start : user.parameters.stop]
                if any(
                    a == found.name and b != "::" for a, b in itertools.pairwise([*parameters, ""])
                ):
                    return True
            for at in (i for i, token in enumerate(tokens) if token in ("sizeof", "alignof")):
                if not names.isdisjoint(
                    itertools.takewhile(lambda t: t != ")", tokens[at : at + 64])
                ):
                    return True
        return False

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
            _is_field(found) or found.category is Category.CLASS or "virtual" in found.words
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


def _may_be_hollow(found: Declaration) -> bool:
    return found.category is Category.CLASS and not found.words & {"union", "enum"}


def _quoted(message: str) -> list[str]:
    """The names that a message quotes, without their scopes."""
    names = message.split('"')[1::2] or re.findall(r"^([\w:]+) is not a template", message)
    return [text.rpartition("::")[2] for text in names]


def _is_field(member: Declaration) -> bool:
    is_data = member.category is Category.OTHER and member.parent is not None
    return is_data and member.words.isdisjoint(
        ("static", "using", "typedef", "friend", "static_assert")
    )


def _blames_host(message: str, gone: set[str]) -> bool:
    """Whether an error is about a name of the host's libraries, or about one that is `gone`."""
    return bool(re.search(_HOST_ERROR, message) or gone.intersection(_quoted(message)))
