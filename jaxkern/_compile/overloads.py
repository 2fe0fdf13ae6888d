"""Chooses among the kernels of one name, by the dtypes of a call's arguments.

As in C++, the choice must fit no argument worse than any other overload does, and a tie is an
error. The compiler gives each overload's types, and is told the choice by a cast of the name.
"""

from __future__ import annotations

import contextlib
import dataclasses
import functools
import operator
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxkern._compile import closeness, defaults, templates
from jaxkern._compile.base import Compiled, DType, Function, Hint
from jaxkern._compile.unit import SourceFunction, SourceUnit
from jaxkern._errors import ArgumentError, CompileError
from jaxkern._source import heads
from jaxkern._source.declarations import Declaration
from jaxkern._source.scan import Scan
from jaxkern._types import Kind, Parameter

_Arguments = tuple[DType | str, ...]


class _Overload(SourceFunction):
    """The overload of `parent` that its unit has the type of, as `__jk_overload<number>`."""

    def __init__(
        self,
        parent: SourceFunction,
        unit: SourceUnit,
        scan: Scan,
        number: int,
        arguments: _Arguments,
    ) -> None:
        super().__init__(unit, scan, parent.name, arguments)
        self._parent, self._number = parent, number
        self._overloads = [_kernels(scan, parent.name)[number]]

    @property
    def expression(self) -> str:
        assert self.head is not None
        alias = f"__jk_overload{self._number}"
        pointer = templates.neighbour(self.name, self.head, alias, self.spelled)
        return f"static_cast<{pointer}>(&{self._parent.expression})"

    def defaults(self, arch: str) -> dict[int, heads.Head]:
        return defaults.declared(self._scan, self.declaration)

    def types(self, arch: str) -> tuple[Parameter, ...] | None:
        """Its parameters, or None if it is a template that these arguments rule out."""

        def ask() -> tuple[Parameter, ...] | None:
            try:
                with self._by_name():
                    return self.prototype(arch)[1]
            except CompileError:
                if self.head and self.head.template is not None:
                    return None
                raise

        return self.remembered(("types", arch), ask)

    def whole_types(self, arch: str) -> tuple[Parameter, ...]:
        """Its parameters with the fields of their structs."""
        types = self.types(arch) or ()
        has_structs = any((p.ctype.element or p.ctype).kind is Kind.STRUCT for p in types)
        return self.compile(arch).signature if has_structs else types

    def _build(self, arch: str, variables: tuple[str, ...]) -> Compiled:
        with self._by_name() as name:
            return dataclasses.replace(super()._build(arch, variables), name=name)

    @contextlib.contextmanager
    def _by_name(self) -> Iterator[str]:
        """Keeps the cast, which the user did not write, out of errors."""
        name = f"{self.name}<{', '.join(self.spelled)}>" if self.arguments else self.name
        try:
            yield name
        except CompileError as error:
            raise CompileError(str(error).replace(self.expression, name, 1)) from None


class _Candidate(NamedTuple):
    function: _Overload
    places: list[int]  # the parameter that each argument is for
    distances: tuple[int, ...] = ()


class _Unfit(Exception):
    """Why an overload cannot take the call."""


@dataclasses.dataclass(frozen=True, repr=False)
class Overloaded(Function):
    """A call of an overloaded kernel. The choice waits for a target, which may add overloads."""

    function: SourceFunction
    args: tuple[Hint, ...] = dataclasses.field(hash=False)
    kwargs: tuple[tuple[str, Hint], ...] = dataclasses.field(hash=False)

    def __post_init__(self) -> None:
        object.__setattr__(self, "name", self.function.name)

    def instantiate(self, arguments: Sequence[DType | str]) -> Function:
        return dataclasses.replace(self, function=self.function.instantiate(arguments))

    def compile(self, arch: str, variables: tuple[str, ...] = ()) -> Compiled:
        return self._chosen(arch).compile(arch, variables)

    def compile_to_derive(self, arch: str, variables: tuple[str, ...], more: str) -> Compiled:
        return self._chosen(arch).compile_to_derive(arch, variables, more)

    def _chosen(self, arch: str) -> Function:
        scan = self.function.confirmed_scan(arch)
        kernels, fitting, reasons = _kernels(scan, self.name), [], []
        for number, kernel in enumerate(kernels):
            try:
                candidate = self._candidate(scan, number, kernel)
                fitting.append(self._measured(candidate, candidate.function.types(arch)))
            except _Unfit as unfit:
                reasons.append(f"\n  {scan.quote(kernel)}\n    {unfit}")
        if len(fitting) > 1:  # Only then is it worth compiling them, to see inside their structs.
            candidates, fitting = fitting, []
            for candidate in candidates:
                try:
                    fitting.append(self._measured(candidate, candidate.function.whole_types(arch)))
                except _Unfit as unfit:
                    reasons.append(f"\n  {scan.quote(candidate.function.declaration)}\n    {unfit}")
        if not fitting:
            return self._last_resort(arch, reasons)
        best = _best(fitting, len(self.function.arguments), arch)
        if len(best) > 1:
            quotes = "".join(f"\n  {scan.quote(c.function.declaration)}" for c in best[:10])
            raise ArgumentError(
                f"{self.name} is overloaded, and these fit the arguments equally well:{quotes}\n"
                "  Give each argument a dtype, as np.float32(x) and jk.out(shape, dtype) do, or "
                "give each kernel its own name."
            )
        return defaults.completed(best[0].function, len(self.args), dict(self.kwargs))

    def _candidate(self, scan: Scan, number: int, kernel: Declaration) -> _Candidate:
        """The overload with its template arguments, if its declaration takes such a call."""
        parent, head, named = self.function, scan.head(kernel), dict(self.kwargs)
        names, count = [slot.name for slot in head.slots], len(self.args)
        if unknown := [name for name in named if name not in names[count:]]:
            raise _Unfit(f"has no further parameter `{unknown[0]}`")
        if not any(slot.is_pack for slot in head.slots):
            optional = defaults.declared(scan, kernel)
            rest = range(count, len(names))
            if count > len(names) or any(names[i] not in named and i not in optional for i in rest):
                raise _Unfit(f"takes {len(names)} arguments, but got {count + len(named)}")
        arguments = parent.arguments
        try:
            if arguments:
                templates.check_explicit(self.name, head, arguments)
            if head.template:
                arguments = templates.deduce(scan, self.name, head, arguments, self.args, named)
        except ArgumentError as error:
            raise _Unfit(re.split(r"\.\s", str(error))[0]) from None
        unit = parent.remembered(scan, functools.partial(_with_aliases, parent, scan))
        make = functools.partial(_Overload, parent, unit, scan, number, arguments)
        function = parent.remembered((scan, number, arguments), make)
        return _Candidate(function, [*range(count), *map(names.index, named)])

    def _measured(self, candidate: _Candidate, types: Sequence[Parameter] | None) -> _Candidate:
        if types is None:
            raise _Unfit("does not compile for these template arguments")
        hints, distances = (*self.args, *(hint for _, hint in self.kwargs)), []
        for place, hint in zip(candidate.places, hints, strict=True):
            if place >= len(types):
                raise _Unfit(f"takes {len(types)} arguments, but got {len(hints)}")
            ctype = types[place].ctype
            if (distance := closeness.distance(ctype, hint)) is None:
                got = closeness.describe(hint)
                raise _Unfit(f"parameter {place + 1} is {ctype.name}, but got {got}")
            distances.append(distance)
        return candidate._replace(distances=tuple(distances))

    def _last_resort(self, arch: str, reasons: list[str]) -> Function:
        """Template arguments alone may name one kernel. If not, a faulty source has more to say."""
        if self.function.arguments:
            with contextlib.suppress(CompileError):
                self.function.compile(arch)
                return self.function
        self.function.unit.evaluate("0", arch)
        raise ArgumentError(
            f"{self.name} is overloaded, and none takes these arguments:{''.join(reasons[:20])}"
        )


def _best(candidates: list[_Candidate], explicit: int, arch: str) -> list[_Candidate]:
    """Those that no other beats. There is one, unless the call is ambiguous."""
    if explicit:  # Arguments in brackets that leave nothing to deduce say which is meant.
        candidates = [c for c in candidates if len(c.function.arguments) == explicit] or candidates

    def beats(a: _Candidate, b: _Candidate) -> bool:
        return a.distances != b.distances and all(map(operator.le, a.distances, b.distances))

    best = [c for c in candidates if not any(beats(other, c) for other in candidates)]
    if len({c.distances for c in best}) == 1:
        plain = [c for c in best if c.function.declaration.template is None]
        best = plain or best
    # Of templates with the same parameters, the cast itself picks the most specialised.
    types = {tuple(p.ctype for p in c.function.types(arch) or ()) for c in best}
    is_whole = all(c.places == best[0].places for c in best) and len(types) == 1
    return best[:1] if is_whole and len(best[0].places) == len(types.pop()) else best


def _kernels(scan: Scan, name: str) -> list[Declaration]:
    return [found for found in scan.overloads(name) if found.is_kernel]


def _with_aliases(function: SourceFunction, scan: Scan) -> SourceUnit:
    """The unit with a name for the type of each overload, declared where its own names are."""
    aliases = []
    for number, kernel in enumerate(_kernels(scan, function.name)):
        parameters = ", ".join(map(" ".join, heads.without_defaults(scan.stream.texts, kernel)))
        alias = f"using __jk_overload{number} = void (*)({parameters});"
        aliases.append(templates.beside(function.name, scan.head(kernel), alias))
    return function.unit.surround(after="".join(aliases))
