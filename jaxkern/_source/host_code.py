"""Finds the declarations that no kernel can use, before the compiler has seen any.

The danger is a silent change of meaning: without one overload, specialisation or member, a call
may still compile and choose another.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Callable, Iterable, Iterator

from jaxkern._source import heads, standins
from jaxkern._source.declarations import Category, Declaration, Outline
from jaxkern._source.preprocess import Stream
from jaxkern._source.tokens import places, words
from jaxkern._source.uses import Uses

HOST_CODE = "host code"
_OTHER_KERNEL = ""
_HOLLOW = "its objects, which hold data of the host's"
# An abstract class has no objects, whose layout would be wrong without the members that went.
_ABSTRACT = "{ virtual __device__ void holds_data_of_the_host() = 0;"
_NOT_VARIABLES = words("""
    const constexpr typedef using static_assert namespace template struct class union enum concept
""")
_CONSTRAINTS = words("enable_if enable_if_t requires is_same is_same_v conditional_t")
_VIRTUAL = words("virtual override")


class HostCode(Uses):
    """Drops host code and other kernels, for the names in `wanted`.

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
        self.dropped = {d: HOST_CODE for d in self._all if self._is_surely_host(d)}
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
                    self.dropped[member] = HOST_CODE
                elif member.words & _VIRTUAL and self._is_for_host_type(member, member.head):
                    self.dropped[member] = HOST_CODE  # Another keeps the pointer to the table.
                    self._substitutes[member] = (
                        f"virtual __device__ void __jk_{member.first}() {{}}"
                    )
            selector = found.head if found.specialized else found.parameters
            if self._is_for_host_type(found, selector):  # No kernel selects it.
                self.dropped.setdefault(found, HOST_CODE)
        needed = self._closure(())
        for found in self._all:
            if found in needed and may_be_hollow(found):
                fields = (m for m in found.members if is_field(m) and self._has_host_type(m))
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
                self.dropped.setdefault(member, HOST_CODE)
            if found.owner and self._has_lost([found.owner], found.name):  # `void A::f() {}`
                self.dropped.setdefault(found, HOST_CODE)
            if found in self.dropped and found.category is not Category.FUNCTION:
                gone.update(() if found.specialized or self._is_unmarked(found) else found.names)
            if found in needed or found in self.dropped or "namespace" in found.words:
                continue
            is_dependent = bool(gone and gone & self._mentions(found)) and not self._is_hook(found)
            if is_dependent or self._has_host_type(found):
                self.dropped[found] = HOST_CODE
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
                self.dropped.setdefault(found, _OTHER_KERNEL if is_kernel else HOST_CODE)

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
            if is_method or is_field(member):
                self.dropped.setdefault(member, "")
                self._substitutes.pop(member, None)  # Its offset would be wrong.
        for user in self._all:
            for member in (user, *user.members):
                takes_it = (
                    found.name in self._texts[member.parameters.start : member.parameters.stop]
                )
                if takes_it and self._is_host_method(member):
                    self.dropped.setdefault(member, HOST_CODE)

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


def may_be_hollow(found: Declaration) -> bool:
    return found.category is Category.CLASS and not found.words & {"union", "enum"}


def is_field(member: Declaration) -> bool:
    is_data = member.category is Category.OTHER and member.parent is not None
    return is_data and member.words.isdisjoint(
        ("static", "using", "typedef", "friend", "static_assert")
    )
