"""`Module`: CUDA source or a binary, whose attributes are its functions."""

from __future__ import annotations

import os
import sys
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any

from jaxkern._arguments.arrays import describe
from jaxkern._compile.base import Unit
from jaxkern._errors import ArgumentError, CompileError, MissingFileError
from jaxkern._kernel import member
from jaxkern._launch.call import dispatcher_of
from jaxkern._source.disk import is_resource
from jaxkern._target.device import device

if TYPE_CHECKING:
    from importlib.resources.abc import Traversable

    from jaxkern._kernel import ModuleFunction

    Path = str | os.PathLike[str] | Traversable


class UnknownFunction(CompileError, AttributeError, KeyError):
    """A module has no function of that name. `hasattr` and `except KeyError` work with it."""

    __str__ = Exception.__str__  # KeyError's would quote the message.


class Module:
    """CUDA C++ text. `cu.name` and `cu["ns::name"]` give its functions, which compile when used.

    Host code and host-only includes are ignored. Making a module starts no JAX backend. Printing
    it shows its declarations, and compiles nothing.

    Args:
        source: The text.
        defines: Macros by name, each a number, a bool, a dtype or C++ text.
        options: Flags for the compiler, which may be nvcc's.
        include_dirs: Folders to search for includes: paths, or package data.
        headers: The text of includes, by their names.

    Raises:
        ArgumentError: If an argument has the wrong type, or `source` is a file's name. A fault in
            the text is a `CompileError` when a function is used.

    Example:
        >>> cu = jk.Module("__global__ void twice(const float* x, float* y) { *y = 2 * *x; }")
        >>> print(cu)
        jaxkern.Module with
          __global__ void twice(const float* x, float* y)
        >>> print(jax.grad(lambda x: cu.twice(1, 1)(x, jk.out(x)))(3.0))
        2.0
    """

    __module__ = "jaxkern"

    def __init__(
        self,
        source: str,
        *,
        defines: Mapping[str, object] | None = None,
        options: Sequence[str] = (),
        include_dirs: Sequence[Path] = (),
        headers: Mapping[str, str] | None = None,
    ) -> None:
        from jaxkern._compile.unit import from_text

        caller = sys._getframe(1)
        unit = from_text(
            source,
            defines=defines,
            options=options,
            include_dirs=include_dirs,
            headers=headers,
            origin=(caller.f_code.co_filename, caller.f_lineno),
        )
        _adopt(self, unit)

    @classmethod
    def from_file(
        cls,
        path: Path,
        *,
        defines: Mapping[str, object] | None = None,
        options: Sequence[str] = (),
        include_dirs: Sequence[Path] = (),
        headers: Mapping[str, str] | None = None,
    ) -> Module:
        """The module of a .cu or .cuh file, whose folder is searched for includes.

        Args:
            path: A path, or package data such as `importlib.resources.files("mine") / "a.cu"`.
            defines: Macros by name, each a number, a bool, a dtype or C++ text.
            options: Flags for the compiler, which may be nvcc's.
            include_dirs: More folders to search for includes: paths, or package data.
            headers: The text of includes, by their names.

        Raises:
            CompileError: If there is no such file. It is then also a `FileNotFoundError`.
            ArgumentError: If an argument has the wrong type.

        Example:
            >>> with open("put.cu", "w") as file:
            ...     print("__global__ void put(int* y) { *y = N; }", file=file)
            >>> print(jk.Module.from_file("put.cu", defines={"N": 7}).put(1, 1)(jk.out(1)))
            [7]
        """
        from jaxkern._compile.unit import from_file

        return module_of(
            from_file(
                path, defines=defines, options=options, include_dirs=include_dirs, headers=headers
            )
        )

    def define(self, /, **macros: object) -> Module:
        """The module with more macros. Equal macros give the same module.

        Args:
            **macros: Each a number, a bool, a dtype or C++ text.

        Raises:
            ArgumentError: If a value is anything else or is traced, or the module is a binary.

        Example:
            >>> cu = jk.Module("__global__ void put(int* y) { *y = N; }")
            >>> print(cu.define(N=7).put(1, 1)(jk.out(1)))
            [7]
        """
        from jaxkern._compile.source import checked_macros

        state = self._jaxkern
        key = tuple(checked_macros(macros).items())
        if key not in state.variants:
            state.variants.setdefault(key, module_of(state.unit.define(macros)))
        return state.variants[key]

    def evaluate(self, expression: str) -> bool | int | float:
        """The value of a constant C++ expression. It needs no GPU.

        Args:
            expression: C++ text, which may use what the source declares.

        Raises:
            CompileError: If it is not a constant number, or a binary has no declarations.
            ArgumentError: If it is not text.

        Example:
            >>> jk.Module("struct Params { double scale; int n; };").evaluate("sizeof(Params)")
            16
        """
        if not isinstance(expression, str):
            raise ArgumentError(f"evaluate takes C++ text, but got {describe(expression)}.")
        return self._jaxkern.unit.evaluate(expression, device().arch)

    __iter__ = None  # Subscripts are names, not positions.

    def __getitem__(self, name: str) -> ModuleFunction:
        """The `Kernel` or `DeviceFunction` of a name. `cu.name` is the same as `cu["name"]`.

        Args:
            name: A function's name. Its namespaces may be left out if it is unique.

        Raises:
            CompileError: If there is none. It is then also an `AttributeError` and a `KeyError`.
            ArgumentError: If several namespaces have the name.

        Example:
            >>> jk.Module("namespace ns { __global__ void idle() {} }")["ns::idle"]
            <jaxkern.Kernel ns::idle>
        """
        if not isinstance(name, str):
            raise ArgumentError(f"A module takes a function's name, but got {describe(name)}.")
        state = self._jaxkern
        if name not in state.functions:
            if (function := member(state.dispatch, name)) is None:
                raise UnknownFunction(_unknown(name, state.unit.names()))
            state.functions.setdefault(name, function)
        return state.functions[name]

    def __getattr__(self, name: str) -> ModuleFunction:
        # Python and notebooks probe for such names, and that must compile nothing.
        is_probe = name.startswith("_") and name.endswith("_")
        if name == "_jaxkern" or (is_probe and name not in self._jaxkern.functions):
            raise AttributeError(name)
        function = vars(self)[name] = self[name]  # An eager launch then need not come by here.
        return function

    def __dir__(self) -> list[str]:
        return sorted({"define", "evaluate", "from_file", *self._jaxkern.unit.names()})

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Module) and self._jaxkern.unit is other._jaxkern.unit

    def __hash__(self) -> int:
        return id(self._jaxkern.unit)

    def __copy__(self) -> Module:
        return self

    def __deepcopy__(self, memo: object) -> Module:
        return self

    def __reduce__(self) -> Any:
        from jaxkern._pickling import Pickled

        return module_of, (Pickled(self._jaxkern.unit),)

    def __repr__(self) -> str:
        from jaxkern._printing import summary

        return summary(self._jaxkern.unit)

    def __str__(self) -> str:
        from jaxkern._printing import listing

        return listing(self._jaxkern.unit)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def _ipython_key_completions_(self) -> Sequence[str]:
        from jaxkern._printing import declarations

        return list(declarations(self._jaxkern.unit))

    _jaxkern: _State


class _State:
    """All of a module's data, under one attribute, since each would hide a kernel's name."""

    def __init__(self, unit: Unit) -> None:
        self.unit = unit
        self.dispatch = dispatcher_of(unit)
        self.functions: dict[str, Any] = {}  # each a Kernel or a DeviceFunction
        self.variants: dict[object, Module] = {}


def _adopt(module: Module, unit: Unit) -> Module:
    module._jaxkern = _State(unit)
    return module


def module_of(unit: Unit) -> Module:
    """Pickles name this function, so it keeps its name and its parameter."""
    return _adopt(Module.__new__(Module), unit)


def load(path_or_bytes: Path | bytes, *, declarations: str | None = None) -> Module:
    """The module of a cubin, a fatbin or PTX.

    Args:
        path_or_bytes: A path, package data, the file's bytes, or PTX as text.
        declarations: C++ text that declares its kernels, which then get the checks of source.
            Without it, scalars must carry a dtype and bare arrays are inputs.

    Raises:
        CompileError: If the file is missing or is none of these, or the declarations name none of
            its kernels.
        ArgumentError: If an argument has the wrong type.

    Example:
        >>> cu = jk.Module("__global__ void twice(const float* x, float* y) { *y = 2 * *x; }")
        >>> print(jk.load(cu.twice.ptx).twice(1, 1)(jnp.ones(1), jk.out(1, float)))
        [2.]
    """
    from jaxkern._binary.images import ImageFile
    from jaxkern._binary.unit import BinaryUnit

    source: Any = path_or_bytes
    if not is_resource(source):
        return module_of(BinaryUnit(ImageFile(source), declarations))
    if not source.is_file():
        raise MissingFileError(
            f"The package has no file {source.name}. Give a cubin, a fatbin or PTX."
        )
    return module_of(BinaryUnit(ImageFile(source.read_bytes(), source.name), declarations))


def _unknown(name: str, names: Sequence[str]) -> str:
    import difflib

    text = f"The module has no function `{name}`."
    if close := difflib.get_close_matches(name, names, n=1):
        text += f" Did you mean `{close[0]}`?"
    if not names:
        return f"{text}\n  It has no __global__ or __device__ function at all."
    more = f", and {len(names) - 50} more" if len(names) > 50 else ""
    return f"{text}\n  It has: {', '.join(names[:50])}{more}."
