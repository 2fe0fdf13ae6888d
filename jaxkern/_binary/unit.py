"""Code that is already compiled, as a collection of kernels with or without declarations."""

from __future__ import annotations

import abc
import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence

from jaxkern._binary import declared
from jaxkern._compile import dtypes
from jaxkern._compile.base import (
    ArrayHint,
    Compiled,
    DType,
    Function,
    Hint,
    ScalarHint,
    Unit,
    lookup,
)
from jaxkern._errors import ArgumentError, CompileError
from jaxkern._source import mangling
from jaxkern._source.mangling import CppName, canonical, demangle
from jaxkern._types import CType, DeviceVariable, Kind, Parameter


class BinaryCode(abc.ABC):
    """A file or a function pointer. `kernels` has the `undeclared` signature of each symbol."""

    label: str
    is_pointer = False
    kernels: Mapping[str, tuple[Parameter, ...]]

    @abc.abstractmethod
    def build(self, symbol: str, arch: str) -> tuple[Compiled, Mapping[str, int]]:
        """The kernel for `arch`, and the size of each variable of its image by symbol."""


def undeclared(
    symbol: str, sizes: Sequence[int], dtypes_shown: Sequence[str | None] = ()
) -> tuple[Parameter, ...]:
    """Opaque parameters, with the numeric types that a C++ symbol or else PTX shows."""
    texts = demangle(symbol).parameters
    if texts is not None and len(texts) == len(sizes):
        return tuple(Parameter("", _shown(*pair)) for pair in zip(texts, sizes, strict=True))
    pairs = zip(sizes, dtypes_shown or [None] * len(sizes), strict=True)
    return tuple(
        Parameter("", CType(f"<{size} bytes>", Kind.OPAQUE, size, dtype=dtype))
        for size, dtype in pairs
    )


def _shown(text: str, size: int) -> CType:
    text = re.sub(r"^([^*]+) const\*$", r"const \1*", text)
    dtype = _dtype(text.removeprefix("const ").removesuffix("*"))
    if not text.endswith("*"):
        return CType(text, Kind.OPAQUE, size, dtype=dtype)
    return CType(text, Kind.OPAQUE, size, element=CType(text[:-1], Kind.OPAQUE, dtype=dtype))


def _dtype(text: str) -> str | None:
    ctype = dtypes.classify(text, 0, 1, Kind.OPAQUE)
    return ctype.dtype if ctype.kind is Kind.SCALAR else None


class BinaryUnit(Unit):
    """The kernels of `code`. Those that `declarations` declares get their full types from it."""

    def __init__(self, code: BinaryCode, declarations: object) -> None:
        self.code = code
        self.symbols = {symbol: demangle(symbol) for symbol in code.kernels}
        self.declarations = None if declarations is None else declared.unit(declarations)
        self.compiled: dict[object, Compiled] = {}
        if self.declarations and not any(map(self._declaration, self.symbols.values())):
            raise CompileError(
                f"The declarations name none of the kernels that are present.\n"
                f"  Declared: {', '.join(self.declarations.names()) or 'no __global__ function'}\n"
                f"  {code.label} has: {', '.join(self.names()) or 'no kernel'}"
            )

    def names(self) -> Sequence[str]:
        return sorted({name.base for name in self.symbols.values()})

    def function(self, name: str) -> Function | None:
        """Also takes a symbol, a name with template arguments, or one without its namespaces."""
        if name in self.symbols:
            wanted, symbols = self.symbols[name], [name]
        else:
            wanted = mangling.parse(name)
            symbols = _symbols(wanted.base, self.symbols, "kernels")
        if not symbols:
            return None
        full = self.symbols[symbols[0]]
        declaration, is_pointer = self._declaration(full), self.code.is_pointer
        function = BinaryFunction(self, full.base, tuple(symbols), declaration, is_pointer)
        return function.instantiate(wanted.arguments) if wanted.arguments else function

    def _declaration(self, name: CppName) -> Function | None:
        if self.declarations is None:
            return None
        return self.declarations.function(name.base) or self.declarations.function(
            name.base.rpartition("::")[2]
        )

    def define(self, macros: Mapping[str, object]) -> Unit:
        raise ArgumentError(
            f"{self.code.label} is already compiled, so it takes no macros.\n"
            "  Build it again with them, or give its source to jk.Module."
        )

    def evaluate(self, expression: str, arch: str) -> bool | int | float:
        if self.declarations is None:
            raise CompileError(
                f"{self.code.label} is already compiled, so it cannot evaluate `{expression}`.\n"
                "  Pass the C++ that defines it as `declarations`."
            )
        return self.declarations.evaluate(expression, arch)


@dataclasses.dataclass(frozen=True, repr=False)
class BinaryFunction(Function):
    """One of `symbols`, which share a name. Its `declaration`, or else its arguments, say which."""

    unit: BinaryUnit
    name: str
    symbols: tuple[str, ...]
    declaration: Function | None
    is_pointer: bool
    given: int = 0  # template arguments so far

    def instantiate(self, arguments: Sequence[DType | str]) -> Function:
        if self.declaration:
            return dataclasses.replace(self, declaration=self.declaration.instantiate(arguments))
        symbols = [
            symbol
            for symbol in self.symbols
            if _starts_with(self.unit.symbols[symbol].arguments[self.given :], arguments)
        ]
        if not symbols:
            asked = ", ".join(a if isinstance(a, str) else a.name for a in arguments)
            raise CompileError(
                f"{self.name} was not built with the template arguments {asked}.{self._choices()}"
            )
        return dataclasses.replace(self, symbols=tuple(symbols), given=self.given + len(arguments))

    def deduce(self, args: Sequence[Hint], kwargs: Mapping[str, Hint]) -> Function:
        if self.declaration:
            return dataclasses.replace(self, declaration=self.declaration.deduce(args, kwargs))
        signatures = self.unit.code.kernels
        counted = [s for s in self.symbols if len(signatures[s]) == len(args)]
        if not counted:  # Binding will say so.
            return self
        conflicts = {symbol: _conflict(signatures[symbol], args) for symbol in counted}
        if all(conflicts.values()):
            raise ArgumentError(
                f"{self.name} does not take these arguments: {conflicts[counted[0]]}."
                f"{self._choices()}"
            )
        return dataclasses.replace(self, symbols=tuple(s for s in counted if not conflicts[s]))

    def compile(self, arch: str, variables: tuple[str, ...] = ()) -> Compiled:
        key = (self, arch, variables)
        if key not in self.unit.compiled:
            self.unit.compiled.setdefault(key, self._build(arch, variables))
        return self.unit.compiled[key]

    def _build(self, arch: str, variables: tuple[str, ...]) -> Compiled:
        code, symbol, declaration = self.unit.code, self.symbols[0], self.declaration
        if declaration:
            # The declarations may use what only the image's own architecture has.
            newest = code.build(symbol, arch.replace("sm_", "compute_"))[0].arch
            described = declaration.compile(newest)
            symbol = declared.matching_symbol(described, self.symbols, self._choices())
        elif len(self.symbols) > 1:
            raise ArgumentError(
                f"{self.name} may be any of several kernels.{self._choices()}\n"
                "  Choose one by its template arguments, or by its symbol: "
                f'module["{self.symbols[0]}"].'
            )
        compiled, sizes = code.build(symbol, arch)
        signature, found = compiled.signature, [self._variable(name, sizes) for name in variables]
        if declaration:
            signature = declared.checked_signature(described, signature)
            found = [declared.checked_variable(declaration, newest, each) for each in found]
        name = str(self.unit.symbols[symbol])
        return dataclasses.replace(compiled, name=name, signature=signature, variables=tuple(found))

    def _variable(self, name: str, sizes: Mapping[str, int]) -> DeviceVariable:
        names = {symbol: demangle(symbol) for symbol in sizes}
        symbols = [name] if name in sizes else _symbols(name, names, "variables")
        if len(symbols) != 1:
            own = sorted(str(names[symbol]) for symbol in sizes if not mangling.is_internal(symbol))
            raise ArgumentError(
                f"{self.unit.code.label} has no __constant__ or __device__ variable `{name}` to "
                f"fill. It has: {', '.join(own) or 'none'}."
            )
        size = sizes[symbols[0]]
        return DeviceVariable(name, symbols[0], CType("a variable", Kind.OPAQUE, size))

    def _choices(self) -> str:
        lines = (
            f"\n    {self.unit.symbols[s]}({', '.join(map(repr, self.unit.code.kernels[s]))})"
            for s in self.symbols[:20]
        )
        return f"\n  {self.unit.code.label} has:{''.join(lines)}"


def _symbols(name: str, names: Mapping[str, CppName], what: str) -> list[str]:
    """The symbols whose qualified name is `name`, or else ends with it."""
    found = lookup(name, [full.base for full in names.values()], what)
    return [symbol for symbol, full in names.items() if full.base == found]


def _starts_with(texts: Sequence[str], arguments: Sequence[DType | str]) -> bool:
    return len(texts) >= len(arguments) and all(
        _dtype(text) == given.name
        if isinstance(given, DType)
        else canonical(text) == canonical(given)
        for text, given in zip(texts, arguments, strict=False)
    )


def _conflict(signature: Sequence[Parameter], args: Iterable[Hint]) -> str | None:
    """What is surely wrong with the arguments. Signs, bytes and complex pairs may be meant."""
    for position, (parameter, hint) in enumerate(zip(signature, args, strict=False), start=1):
        ctype = parameter.ctype
        is_array = isinstance(hint, ArrayHint) and hint.shape != ()
        is_typed = isinstance(hint, ArrayHint) or (isinstance(hint, ScalarHint) and not hint.weak)
        # PTX gives a pointer the type of an integer, and a 0-d array may be either.
        if not is_typed or (ctype.dtype == "int64" and isinstance(hint, ArrayHint)):
            continue
        assert isinstance(hint, ArrayHint | ScalarHint)
        wanted = (ctype.element or ctype).dtype
        if wanted is None or wanted in ("int8", "uint8") or hint.dtype.startswith("complex"):
            continue
        if wanted.lstrip("u") != hint.dtype.lstrip("u") or (is_array and not ctype.element):
            verb = "points to" if ctype.element else "is"
            got = f"an array of {hint.dtype}" if is_array else hint.dtype
            return f"parameter {position} {verb} {wanted}, but got {got}"
    return None
