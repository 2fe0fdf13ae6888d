"""CUDA C++ source as a collection of functions."""

from __future__ import annotations

import contextlib
import functools
import os
import re
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from jaxkern._compile import build, defaults, templates
from jaxkern._compile.base import Compiled, DType, Function, Hint, Unit, lookup
from jaxkern._compile.diagnostics import PythonLine
from jaxkern._compile.source import (
    Source,
    checked_headers,
    checked_macros,
    checked_strings,
    depends_on_target,
)
from jaxkern._errors import ArgumentError, CompileError, MissingFileError
from jaxkern._source import files
from jaxkern._source.declarations import Declaration
from jaxkern._source.disk import Disk, is_resource
from jaxkern._source.heads import Head
from jaxkern._source.scan import Scan
from jaxkern._source.tokens import split
from jaxkern._toolchain import tile, undefined
from jaxkern._toolchain.flags import translate
from jaxkern._types import CType, Parameter

_T = TypeVar("_T")

# A function may exist for some targets only, and is looked for in each of these.
_LISTED_TARGETS = ("sm_90a", "sm_80", "sm_100a", "sm_120a", "sm_75")
_BINARIES = {b"\x7fELF": "a cubin or a host's binary", b"\x50\xed\x55\xba": "a fatbin"}
_FOR_LOAD = "Give a cubin, a fatbin or PTX to jk.load."


def from_text(text: object, *, origin: PythonLine | None = None, **settings: object) -> SourceUnit:
    """The unit of a string, which the Python file and line `origin` gave."""
    if not isinstance(text, str):
        raise ArgumentError(
            f"The source must be a str of CUDA C++, got {type(text).__name__}. Use "
            "Module.from_file for a path, and jk.load for a cubin, a fatbin or PTX."
        )
    if len(text) < 4096 and re.fullmatch(r"(?!.*//)[^\n;{}#*]+\.(cu|cuh|ptx|cubin|fatbin)", text):
        raise ArgumentError(
            f"{text!r} is a file's name, not CUDA C++. Use Module.from_file or jk.load."
        )
    return _unit(lambda: _source_text(text, "The text"), None, origin, Disk(), **settings)


def from_file(path: object, **settings: object) -> SourceUnit:
    """The unit of a file. It and its headers are read now."""
    disk = Disk()
    path = disk.mount(path) if is_resource(path) else path
    if not isinstance(path, str | os.PathLike):
        raise ArgumentError(f"The path must be a str or a Path, got {type(path).__name__}.")
    full = os.path.abspath(os.path.expanduser(os.fsdecode(path)))
    if not disk.find(full):
        problem = "is a folder" if disk.is_folder(full) else "does not exist"
        raise MissingFileError(f"{full:.300} {problem}. Give the path of a .cu or .cuh file.")
    return _unit(lambda: _source_text(_read(full, disk), full), full, None, disk, **settings)


def _read(path: str, disk: Disk) -> str:
    with contextlib.suppress(OSError), disk.open(path) as stream:
        if kind := _BINARIES.get(stream.read(4)):
            raise CompileError(f"{path} is {kind}, not CUDA C++.\n  {_FOR_LOAD}")
    return files.read(path, disk)


def _source_text(text: str, label: str) -> str:
    if re.match(r"(?s)\ufeff?(?:\s|//[^\n]*+|/\*.*?\*/)*+\.version\s", text):
        raise CompileError(f"{label} is PTX, not CUDA C++.\n  {_FOR_LOAD}")
    return text


def _unit(
    read: Callable[[], str],
    path: str | None,
    origin: PythonLine | None,
    disk: Disk,
    defines: object = None,
    options: object = (),
    include_dirs: object = (),
    headers: object = None,
) -> SourceUnit:
    macros, texts = checked_macros(defines), checked_headers(headers)
    words = checked_strings("options", options)
    if is_resource(include_dirs):
        include_dirs = [include_dirs]
    if isinstance(include_dirs, list | tuple):
        include_dirs = [disk.mount(each) if is_resource(each) else each for each in include_dirs]
    given = checked_strings("include_dirs", include_dirs)
    folders = [os.path.abspath(os.path.expanduser(folder)) for folder in given]

    def make() -> Source:
        flags = translate(words)
        tree = files.Tree(read(), path, [*folders, *flags.folders], texts, disk)
        flags = tile.with_dialect(flags, tree.reach([tree.main]))
        return Source(tree, flags, flags.macros | macros, origin)

    unit = SourceUnit(make)
    with contextlib.suppress(CompileError):  # Like all compile errors, it is raised on first use.
        _ = unit.source
    return unit


class SourceUnit(Unit):
    """The functions of a source. It is scanned when one is looked up, and compiled for each."""

    def __init__(self, make: Callable[[], Source]) -> None:
        self._make = make
        self._functions: dict[tuple[str, tuple[DType | str, ...]], SourceFunction] = {}

    @functools.cached_property
    def source(self) -> Source:
        return self._make()

    def _scans(self, name: str | None = None) -> Iterator[Scan]:
        """The scans in which to look for a name, or for all names."""
        source = self.source
        for arch in _LISTED_TARGETS:
            scan = build.scan_for(source, arch, name) if name else source.scan(arch).opening()
            yield scan
            if not depends_on_target(scan):
                return

    def names(self) -> Sequence[str]:
        return list(dict.fromkeys(name for scan in self._scans() for name in scan.functions))

    def function(self, name: str) -> SourceFunction | None:
        """Also takes a name without its namespaces if it is unique, or with template arguments."""
        if (known := self._functions.get((name, ()))) is not None:
            return known
        if match := re.fullmatch(r"\s*([\w:]+)\s*<(.+)>\s*", name):
            template = self.function(match[1])
            return template and template.instantiate(templates.split_arguments(match[2]))
        for scan in self._scans(name):
            if found := lookup(name, list(scan.functions), "functions"):
                return self._functions.setdefault((name, ()), self._function(scan, found, ()))
        scan = next(self._scans(name))
        return self._function(scan, name, ()) if scan.may_hide_kernel(name) else None

    def _function(
        self, scan: Scan, name: str, arguments: tuple[DType | str, ...]
    ) -> SourceFunction:
        key = (name, arguments)
        return self._functions.get(key) or self._functions.setdefault(
            key, SourceFunction(self, scan, name, arguments)
        )

    def define(self, macros: Mapping[str, object]) -> SourceUnit:
        more = checked_macros(macros)
        return self._variant(lambda s: replace(s, macros=s.macros | more))

    def surround(self, before: str = "", after: str = "") -> SourceUnit:
        """The unit with more text ahead of its source and behind it. Line numbers stay."""
        return self._variant(
            lambda s: replace(s, before=f"{before}\n{s.before}", after=f"{s.after}\n{after}")
        )

    def with_nvrtc_options(self, *options: str) -> SourceUnit:
        """The unit with options for NVRTC alone. Headers that they let it find are not scanned."""
        return self._variant(
            lambda s: replace(s, flags=s.flags._replace(nvrtc=(*s.flags.nvrtc, *options)))
        )

    def _variant(self, change: Callable[[Source], Source]) -> SourceUnit:
        return SourceUnit(lambda: change(self.source))

    def evaluate(self, expression: str, arch: str) -> bool | int | float:
        if not isinstance(expression, str) or not split(expression):
            raise ArgumentError(f'evaluate takes C++ text such as "sizeof(P)", got {expression!r}.')
        return build.evaluate(self.source, arch, expression)

    def lto_ir(self, arch: str) -> bytes:
        """Its device functions as LTO IR, for a library to link."""
        return build.lto_ir(self.source, arch)


class SourceFunction(Function):
    """A function of a source, with the template `arguments` that it has been given."""

    def __init__(
        self, unit: SourceUnit, scan: Scan, name: str, arguments: tuple[DType | str, ...]
    ) -> None:
        self.unit, self.name, self.arguments = unit, name, arguments
        self._scan = scan
        declarations = scan.functions.get(name, [])
        self.is_kernel = not declarations or any(d.is_kernel for d in declarations)
        self.is_tile = any("__tile_global__" in d.words for d in declarations)
        self._overloads = [d for d in scan.overloads(name) if d.is_kernel == self.is_kernel]
        self._compiled: dict[tuple[str, tuple[str, ...]], Compiled] = {}
        self._to_derive: dict[tuple[str, tuple[str, ...]], Compiled] = {}
        self._remembered: dict[object, Any] = {}
        self._lock = threading.Lock()

    def remembered(self, key: object, make: Callable[[], _T]) -> _T:
        """What `make` gave for `key` the first time. It lives as long as the function."""
        if key not in self._remembered:
            self._remembered.setdefault(key, make())
        return self._remembered[key]

    @property
    def declaration(self) -> Declaration:
        """That of a function that is not overloaded."""
        return self._overloads[0]

    def confirmed_scan(self, arch: str) -> Scan:
        """The scan whose text may be copied or counted: no `#if` in it is a guess."""
        ask = functools.partial(
            build.scan_for, self.unit.source, arch, self.name, is_relied_on=True
        )
        return self.remembered(("scan", arch), ask)

    def defaults(self, arch: str) -> dict[int, Head]:
        """The parameters of a kernel that have a default, each with the head that gives it."""
        scan = self.confirmed_scan(arch)
        kernels = [found for found in scan.overloads(self.name) if found.is_kernel]
        return defaults.declared(scan, kernels[0]) if len(kernels) == 1 else {}

    @property
    def spelled(self) -> list[str]:
        """Its template arguments as C++ text."""
        return [templates.spell(self._scan, argument) for argument in self.arguments]

    @functools.cached_property
    def head(self) -> Head | None:
        """Its parameters as they are written, unless it is overloaded."""
        return self._scan.head(self._overloads[0]) if len(self._overloads) == 1 else None

    @property
    def is_only_declared(self) -> bool:
        declarations = self._scan.functions.get(self.name, [])
        return bool(declarations) and all(found.body is None for found in declarations)

    @property
    def expression(self) -> str:
        """Its name and template arguments as C++ text."""
        if not self.arguments and not (self.head and self.head.template):
            return self.name
        return f"{self.name}<{', '.join(self.spelled)}>"

    def instantiate(self, arguments: Sequence[DType | str]) -> SourceFunction:
        combined = (*self.arguments, *arguments)
        if self.head and combined:
            templates.check_explicit(self.name, self.head, combined)
        return self.unit._function(self._scan, self.name, combined)

    def deduce(self, args: Sequence[Hint], kwargs: Mapping[str, Hint]) -> Function:
        if self.is_kernel and len(self._overloads) > 1 and not self.is_tile:
            from jaxkern._compile.overloads import Overloaded

            return Overloaded(self, tuple(args), tuple(kwargs.items()))
        function = self.with_deduced(args, kwargs)
        return defaults.completed(function, len(args), kwargs) if self.is_kernel else function

    def with_deduced(self, args: Sequence[Hint], kwargs: Mapping[str, Hint]) -> SourceFunction:
        """The function with the template arguments that a call's arguments give."""
        if self.head is None or len(self.head.template or ()) <= len(self.arguments):
            return self
        arguments = templates.deduce(self._scan, self.name, self.head, self.arguments, args, kwargs)
        return self.unit._function(self._scan, self.name, arguments)

    def compile(self, arch: str, variables: tuple[str, ...] = ()) -> Compiled:
        with self._lock:
            if (arch, variables) not in self._compiled:
                self._check()
                self._compiled[arch, variables] = self._build(arch, variables)
            return self._compiled[arch, variables]

    def compile_to_derive(self, arch: str, variables: tuple[str, ...], more: str) -> Compiled:
        with self._lock:
            if (arch, variables) not in self._to_derive:
                source = self.unit.source
                names = {name: _variable(source.scan(arch), name) for name in variables}
                found = build.to_derive(source, arch, self.expression, names, more)
                self._to_derive[arch, variables] = found
            return self._to_derive[arch, variables]

    def _build(self, arch: str, variables: tuple[str, ...]) -> Compiled:
        source = self.unit.source
        if self.is_tile:
            if variables:
                raise ArgumentError(
                    f"{self.name} is a Tile kernel, which takes no `symbols`.\n"
                    f"  Pass `{variables[0]}` through a pointer parameter."
                )
            if self.is_only_declared:
                raise undefined.kernel(self.name)
            return build.tile_kernel(source, arch, self.name, self.expression)
        full_names = [_variable(source.scan(arch), name) for name in variables]
        return build.kernel(
            source, arch, self.name, self.expression, dict(zip(variables, full_names, strict=True))
        )

    def prototype(self, arch: str) -> tuple[CType, tuple[Parameter, ...]]:
        """Its result type and parameters, as the compiler sees them. A reference is OPAQUE."""
        self._check()
        return build.prototype(self.unit.source, arch, self.name, self.expression)

    def _check(self) -> None:
        if self.head:
            templates.check_complete(self.name, self.head, len(self.arguments))
        elif len(self._overloads) > 1 and not self.arguments and self._scan.outline.balanced:
            raise CompileError(
                f"{self.name} is overloaded or defined twice, so its name does not say which is "
                "meant:\n"
                + "".join(f"  {self._scan.quote(d)}\n" for d in self._overloads[:10])
                + "A launch chooses a kernel by its arguments. For any other use, give each its "
                "own name, or make them one template."
            )


def _variable(scan: Scan, name: str) -> str:
    found = lookup(name.partition("<")[0], scan.variables, "variables")
    if found is None:
        known = ", ".join(dict.fromkeys(scan.variables)) or "none"
        raise ArgumentError(
            f"The source has no __constant__ or __device__ variable `{name}`. It has: {known}."
        )
    return found + "".join(name.partition("<")[1:])
