"""A `cupyx.jit.rawkernel`: CuPy translates the Python, and a wrapper hands it its arrays."""

from __future__ import annotations

import dataclasses
import inspect
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from jaxkern._compile import probe
from jaxkern._compile.base import ArrayHint, Compiled, DType, Function, Hint, ScalarHint
from jaxkern._cupy.raw import as_cupy_launches, source_unit
from jaxkern._errors import ArgumentError, CompileError
from jaxkern._ptx import analysis
from jaxkern._types import Parameter

_HEADERS = ("complex.cuh", "carray.cuh", "atomics.cuh", "math_constants.h")
_WRAPPER = "jaxkern_python_kernel"
_PYTHON_NUMBERS = {"b": True, "i": 0, "f": 0.0, "c": 0j}

TypedHint = ArrayHint | ScalarHint


class PythonFunction(Function):
    """The function before it has arguments."""

    def __init__(self, kernel: Any) -> None:
        self.kernel, self.name = kernel, kernel._func.__name__
        self.parameters = list(inspect.signature(kernel._func).parameters)
        self._instances: dict[tuple[TypedHint, ...], _TypedFunction] = {}
        if kernel._device:
            raise ArgumentError(
                f"{self.name} is a device function, which cannot be launched.\n"
                "  Pass the kernel that calls it."
            )

    def __reduce__(self) -> Any:
        from jaxkern._cupy.pickling import PickledKernel

        return PythonFunction, (PickledKernel(self.kernel),)

    def instantiate(self, arguments: Sequence[DType | str]) -> Function:
        raise ArgumentError(
            f"{self.name} is written in Python, so it takes no template arguments.\n"
            f"  Its types come from its arguments: write {self.name}(grid, block)(arguments)."
        )

    def deduce(self, args: Sequence[Hint], kwargs: Mapping[str, Hint]) -> Function:
        title = f"{self.name}({', '.join(self.parameters)})"
        try:
            hints = inspect.signature(self.kernel._func).bind(*args, **kwargs).arguments
        except TypeError as error:
            raise ArgumentError(f"{title}\n  {error}. An output is a jk.out(...).") from None
        for name, hint in hints.items():
            if not isinstance(hint, ArrayHint | ScalarHint):
                raise ArgumentError(
                    f"{title}\n  takes its types from its arguments, but `{name}` has no dtype.\n"
                    "  Pass an array, a number, or an output such as jk.out(shape, dtype)."
                )
        arguments = tuple(map(_scalar_if_bare, hints.values()))
        if arguments not in self._instances:
            self._instances.setdefault(arguments, _TypedFunction(self, arguments))
        return self._instances[arguments]

    def compile(self, arch: str, variables: tuple[str, ...] = ()) -> Compiled:
        raise CompileError(
            f"{self.name} is written in Python, and has no code until a launch gives it types."
        )


def _scalar_if_bare(hint: TypedHint) -> TypedHint:
    """Under jit, a Python number arrives as a 0-d array."""
    if isinstance(hint, ArrayHint) and not hint.shape and not hint.marked:
        return ScalarHint(hint.dtype, hint.weak)
    return hint


class _TypedFunction(Function):
    """The function for arguments of these types and shapes, which become constants in its code."""

    def __init__(self, function: PythonFunction, arguments: tuple[TypedHint, ...]) -> None:
        self.name, self._names, self._arguments = function.name, function.parameters, arguments
        self._compiled: dict[str, Compiled] = {}
        types, result = _translated(function.kernel, arguments)
        headers = _HEADERS + ("bfloat16.cuh",) * any(a.dtype == "bfloat16" for a in arguments)
        code = "".join(f"#include <cupy/{header}>\n" for header in headers) + result.code
        unit = source_unit(code + _wrapper(result.func_name, types, arguments), result.options)
        wrapper = unit.function(_WRAPPER)
        assert wrapper is not None
        self._wrapper, self._cooperative_groups = wrapper, result.enable_cooperative_groups

    def instantiate(self, arguments: Sequence[DType | str]) -> Function:
        return self

    def compile(self, arch: str, variables: tuple[str, ...] = ()) -> Compiled:
        if variables:
            raise ArgumentError(f"{self.name} is written in Python, so it has no symbols.")
        if arch not in self._compiled:
            built = as_cupy_launches(self._wrapper.compile(arch), self._cooperative_groups)
            signature = tuple(self._parameter(built, i) for i in range(len(self._names)))
            self._compiled[arch] = dataclasses.replace(built, name=self.name, signature=signature)
        return self._compiled[arch]

    def compile_to_derive(self, arch: str, variables: tuple[str, ...], more: str) -> Compiled:
        return self._wrapper.compile_to_derive(arch, variables, more)

    def _parameter(self, built: Compiled, index: int) -> Parameter:
        """Python has no `const`, so a bare array is taken only where the code is seen to read."""
        ctype, argument = built.signature[index].ctype, self._arguments[index]
        assert built.ptx is not None
        is_bare = isinstance(argument, ArrayHint) and not argument.marked
        if is_bare and ctype.element and not analysis.may_write(built.ptx, built.symbol, index):
            ctype = probe.pointer_to(probe.const(ctype.element))
        return Parameter(self._names[index], ctype)


def _translated(kernel: Any, arguments: Sequence[TypedHint]) -> tuple[list[Any], Any]:
    """CuPy's types of the arguments, and its translation of the kernel as a device function."""
    from cupyx.jit import _compile, _cuda_typerules, _cuda_types

    def cupy_type(hint: TypedHint) -> Any:
        dtype = np.dtype(hint.dtype)
        if isinstance(hint, ArrayHint):
            is_small = math.prod(hint.shape) * dtype.itemsize <= 2**31
            return _cuda_types.CArray(dtype, len(hint.shape), True, is_small)
        example = _PYTHON_NUMBERS[dtype.kind] if hint.weak else dtype.type(0)
        return _cuda_typerules.get_ctype_from_scalar(kernel._mode, example)

    qualifiers = ["__device__", "__forceinline__"]
    try:
        types = [cupy_type(hint) for hint in arguments]
        result = _compile.transpile(kernel._func, qualifiers, kernel._mode, types, _cuda_types.void)
    except Exception as error:  # CuPy raises what Python would for the faulty line.
        raise CompileError(
            f"CuPy cannot translate {kernel._func.__name__}: {type(error).__name__}: {error}"
        ) from error
    if result.backend != "nvrtc":
        raise CompileError(
            f"{kernel._func.__name__} uses cupyx.jit.thrust, which only nvcc can compile.\n"
            "  Use cupyx.jit.cub or a loop, or write it in C++, build it with nvcc, and jk.load it."
        )
    return types, result


def _wrapper(function: str, types: Sequence[Any], arguments: Sequence[TypedHint]) -> str:
    """A kernel of pointers and numbers, which vmap can rewrite and the binder can check."""
    from cupy._core._scalar import get_typename

    parameters, lines, values = [], [], []
    for index, (ctype, hint) in enumerate(zip(types, arguments, strict=True)):
        name = f"jaxkern_{index}"
        if isinstance(hint, ScalarHint):
            parameters.append(f"{ctype} {name}")
            values.append(name)
            continue
        parameters.append(f"{get_typename(ctype.dtype)}* {name}")
        lines.append(f"const ptrdiff_t {name}_shape[] = {{{str(hint.shape or (1,))[1:-1]}}};")
        values.append(f"{ctype}({name}, {f'{name}_shape' if hint.shape else 1})")
    body = "\n  ".join([*lines, f"{function}({', '.join(values)});"])
    return f'\nextern "C" __global__ void {_WRAPPER}({", ".join(parameters)}) {{\n  {body}\n}}\n'
