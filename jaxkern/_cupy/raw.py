"""A `RawKernel` or a `RawModule`: source or a binary, with CuPy's headers and habits."""

from __future__ import annotations

import contextlib
import dataclasses
import os
from collections.abc import Mapping, Sequence
from typing import Any

from jaxkern._binary import cubin
from jaxkern._binary.images import ImageFile
from jaxkern._binary.unit import BinaryUnit
from jaxkern._compile.base import Compiled, DType, Function, Hint, Unit
from jaxkern._compile.unit import SourceUnit, from_text
from jaxkern._errors import ArgumentError
from jaxkern._ptx import analysis
from jaxkern._source.constants import AS_NVRTC
from jaxkern._source.mangling import demangle, is_internal
from jaxkern._target import driver
from jaxkern._target.device import device

# Thrust would put the architecture into the name of CuPy's complex type.
_PLAIN_THRUST = {"THRUST_DISABLE_ABI_NAMESPACE": 1, "THRUST_IGNORE_ABI_NAMESPACE_ERROR": 1}
_BRIDGE = "#include <cupy/complex.cuh>\n#include <cupy/cuComplex_bridge.h>\n"


def source_unit(code: str, options: Sequence[str], translates: bool = False) -> Unit:
    """The source as CuPy compiles it: with its headers, and with denormals flushed to zero."""
    import cupy

    folder = os.path.join(os.path.dirname(cupy.__file__), "_core", "include")
    flush = ["-ftz=true"] * (not any("ftz" in option for option in options))
    headers = {"cuComplex.h": _BRIDGE} if translates else {}
    defines = {AS_NVRTC: 1, **_PLAIN_THRUST}
    unit = from_text(code, defines=defines, options=[*options, *flush], headers=headers)
    if "cupy/complex" in code or translates:  # A name that is declared gets no stand-in.
        unit = unit.surround(before="namespace thrust { template <class T> struct complex; }")
    # The version keeps the cache from serving what other headers gave.
    return unit.with_nvrtc_options(f"-I{folder}", f"-DJAXKERN_CUPY={cupy.__version__}")


def _translates(owner: Any) -> bool:
    """Its `translate_cucomplex`, which CuPy shows only to pickle."""
    state = owner.__getstate__()
    if state is not None:
        return bool(state["translate_cucomplex"])
    return owner.__reduce__()[2][-1] is True  # A RawModule lists its fields in alphabetical order.


def as_cupy_launches(compiled: Compiled, cooperative_groups: bool) -> Compiled:
    """CuPy launches cooperatively when it has the groups enabled. Most kernels do not need it."""
    ptx = compiled.ptx
    if cooperative_groups and (ptx is None or analysis.bounds(ptx, compiled.symbol).uses_grid_sync):
        return dataclasses.replace(compiled, cooperative=True)
    return compiled


@dataclasses.dataclass(frozen=True, eq=False)
class RawUnit(Unit):
    """The functions of `unit`, which holds the code of CuPy's `owner`."""

    unit: Unit
    owner: Any

    @classmethod
    def of(cls, owner: Any) -> RawUnit:
        if owner.code is not None:
            return cls(source_unit(owner.code, owner.options, _translates(owner)), owner)
        path = getattr(owner, "file_path", None) or owner.__getstate__()["file_path"]
        return cls(BinaryUnit(ImageFile(path), None), owner)

    def __reduce__(self) -> Any:
        from jaxkern._pickling import Pickled

        unit = self.unit
        if isinstance(unit, SourceUnit):  # The receiver has CuPy's headers in another folder.
            return _restored, (self.owner, unit.source.macros)
        return RawUnit, (Pickled(unit), self.owner)

    def names(self) -> Sequence[str]:
        return self.unit.names()

    def function(self, name: str) -> Function | None:
        found = self.unit.function(name)
        return RawFunction(found, self.owner, found.name) if found and found.is_kernel else found

    def define(self, macros: Mapping[str, object]) -> Unit:
        return RawUnit(self.unit.define(macros), self.owner)

    def evaluate(self, expression: str, arch: str) -> bool | int | float:
        return self.unit.evaluate(expression, arch)


def _restored(owner: Any, macros: Mapping[str, str | None]) -> Unit:
    """Pickles name this function."""
    return RawUnit.of(owner).define({k: text for k, text in macros.items() if text is not None})


@dataclasses.dataclass(frozen=True)
class RawFunction(Function):
    function: Function
    owner: Any
    name: str

    def instantiate(self, arguments: Sequence[DType | str]) -> Function:
        return dataclasses.replace(self, function=self.function.instantiate(arguments))

    def deduce(self, args: Sequence[Hint], kwargs: Mapping[str, Hint]) -> Function:
        return dataclasses.replace(self, function=self.function.deduce(args, kwargs))

    def compile(self, arch: str, variables: tuple[str, ...] = ()) -> Compiled:
        compiled = self.function.compile(arch, variables)
        return as_cupy_launches(compiled, self.owner.enable_cooperative_groups)

    def compile_to_derive(self, arch: str, variables: tuple[str, ...], more: str) -> Compiled:
        return self.function.compile_to_derive(arch, variables, more)

    def check_launch(self, compiled: Compiled) -> None:
        """What was stored through `get_global` is in CuPy's copy of the module, not in ours."""
        if not (device().is_local and compiled.cubin):
            return
        given = {variable.symbol for variable in compiled.variables}
        for symbol in sorted(set(_input_variables(compiled)) - given):
            initial = driver.LoadedKernel(compiled).variable(symbol)
            # In a cubin, a variable with an initial value may hold addresses, which always differ.
            if (compiled.ptx or not any(initial)) and self._stored(symbol, initial) != initial:
                name = demangle(symbol)
                raise ArgumentError(
                    f"{compiled!r}\n  can read `{name}`, which was filled in CuPy's copy of the "
                    f'module only.\n  Pass its value to each launch: symbols={{"{name}": array}}.'
                )

    def _stored(self, symbol: str, initial: bytes) -> bytes:
        with contextlib.suppress(Exception):  # What CuPy cannot build or find, it has not filled.
            module = getattr(self.owner, "kernel", self.owner).module
            return driver.read_memory(module.get_global_var(symbol), len(initial))
        return initial


def _input_variables(compiled: Compiled) -> Sequence[str]:
    if compiled.ptx is not None:
        return analysis.input_variables(compiled.ptx, compiled.symbol)
    assert compiled.cubin is not None
    symbols = cubin.read(compiled.cubin, compiled.name).variables
    return [symbol for symbol in symbols if not is_internal(symbol)]
