"""What every origin of kernels provides: C++ source, a binary, CuPy or a function pointer."""

from __future__ import annotations

import abc
import functools
import hashlib
import weakref
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import TypeVar, Union

from jaxkern._errors import ArgumentError
from jaxkern._types import DeviceVariable, Parameter

_T = TypeVar("_T")

Hint = Union["ArrayHint", "ScalarHint", Mapping[str, "Hint"], None]
"""What template deduction may know of an argument. A mapping holds the fields of a struct."""


@dataclass(frozen=True)
class ArrayHint:
    """An input or output array. `dtype` is a NumPy name."""

    dtype: str
    shape: tuple[int, ...]
    marked: bool = False  # by `jk.out` or its like
    weak: bool = False
    written: bool = False  # marked by any but `jk.const`
    # Those of a dataclass that also stands for an array.
    fields: Mapping[str, Hint] | None = field(default=None, hash=False)


@dataclass(frozen=True)
class ScalarHint:
    """A number. C++ templates are never deduced from one; CuPy's Python kernels are."""

    dtype: str
    weak: bool


@dataclass(frozen=True)
class DType:
    """A template argument given as a dtype, which each source spells in its own way."""

    name: str


@dataclass(frozen=True, eq=False, repr=False)
class Compiled:
    """One kernel, built for one target. Equal content means equal objects."""

    name: str  # as the user would write it, with template arguments
    symbol: str
    arch: str
    signature: tuple[Parameter, ...]
    ptx: str | None = None
    cubin: bytes | None = None  # None for a virtual architecture
    log: str = ""
    sources: tuple[tuple[str, str], ...] = ()  # the user's files by their names in the PTX
    variables: tuple[DeviceVariable, ...] = ()  # those that `compile` was asked for
    ptxas_options: tuple[str, ...] = ()  # to pass again when the PTX is rewritten
    assumes_aligned: bool = False  # the source may assume more alignment than its PTX shows
    tile: bool = False
    cooperative: bool = False  # launched so without being asked
    pointer: int = 0  # a CUfunction of this process, in place of an image

    @property
    def has_machine_code(self) -> bool:
        return bool(self.cubin or self.pointer)

    @functools.cached_property
    def digest(self) -> str:
        """A hash of all that decides how the kernel runs."""
        facts = (self.name, self.symbol, self.arch, self.ptxas_options, self.assumes_aligned)
        kind = (self.tile, self.cooperative)
        types = [(parameter.name, parameter.ctype) for parameter in self.signature]
        text = repr((facts, kind, types, self.variables, self.pointer, self.sources)) + (
            self.ptx or ""
        )
        return hashlib.sha256(text.encode() + (self.cubin or b"")).hexdigest()

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Compiled) and self.digest == other.digest

    def __hash__(self) -> int:
        return hash(self.digest)

    def __repr__(self) -> str:
        return f"{self.name}({', '.join(map(repr, self.signature))})"


def once_per_kernel(analyse: Callable[[Compiled], _T]) -> Callable[[Compiled], _T]:
    """Remembers an answer for as long as the kernel lives, since each lowering asks again."""
    answers: weakref.WeakKeyDictionary[Compiled, _T] = weakref.WeakKeyDictionary()

    @functools.wraps(analyse)
    def remembered(compiled: Compiled) -> _T:
        try:
            return answers[compiled]
        except KeyError:
            pass
        return answers.setdefault(compiled, analyse(compiled))

    return remembered


class Function(abc.ABC):
    """A function that may still be a template. Immutable; it memoises what it compiles."""

    name: str
    is_kernel: bool = True  # False for a `__device__` function
    is_pointer: bool = False  # whether it is a function that another has loaded

    @abc.abstractmethod
    def instantiate(self, arguments: Sequence[DType | str]) -> Function:
        """The function with leading template arguments, each a dtype or C++ text."""

    def deduce(self, args: Sequence[Hint], kwargs: Mapping[str, Hint]) -> Function:
        """The function with its remaining type parameters deduced from a call's arguments."""
        return self

    @abc.abstractmethod
    def compile(self, arch: str, variables: tuple[str, ...] = ()) -> Compiled:
        """Builds the kernel for `arch`, keeping and describing the named module variables."""

    def compile_to_derive(self, arch: str, variables: tuple[str, ...], more: str) -> Compiled:
        """The PTX to take derivatives from. A source gets `more` C++ after it, which may replace
        the functions of CUDA's library."""
        return self.compile(arch, variables)

    def check_launch(self, compiled: Compiled) -> None:  # noqa: B027
        """Raises if what `compile` gave can be inspected, but must not be launched."""


class Unit(abc.ABC):
    """A collection of functions: what a `Module` wraps."""

    @abc.abstractmethod
    def names(self) -> Sequence[str]:
        """The qualified names of its functions."""

    @abc.abstractmethod
    def function(self, name: str) -> Function | None:
        """The function of that name, or None if there is none."""

    @abc.abstractmethod
    def define(self, macros: Mapping[str, object]) -> Unit:
        """The unit with more macros."""

    @abc.abstractmethod
    def evaluate(self, expression: str, arch: str) -> bool | int | float:
        """The value of a constant C++ expression."""


def lookup(name: str, known: Sequence[str], what: str) -> str | None:
    """The one of the qualified names `known` that `name` is, or is the end of."""
    if name.removeprefix("::") in known:
        return name.removeprefix("::")
    found = [full for full in dict.fromkeys(known) if full.endswith("::" + name)]
    if len(found) > 1:
        raise ArgumentError(
            f"{name} may be any of the {what} {', '.join(found)}. "
            f'Give its full name, as in "{found[0]}".'
        )
    return found[0] if found else None
