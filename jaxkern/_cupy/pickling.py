"""Pickles a `cupyx.jit.rawkernel` with its Python source, which CuPy reads to translate it."""

from __future__ import annotations

import inspect
import linecache
import pkgutil
import sys
from collections.abc import Sequence
from types import FunctionType
from typing import Any


class PickledKernel:
    """Stands for CuPy's kernel in what is being pickled, and is that kernel when it is loaded."""

    def __init__(self, kernel: Any) -> None:
        self._kernel = kernel

    def __reduce__(self) -> Any:
        kernel, function = self._kernel, self._kernel._func
        home, name = function.__module__, function.__qualname__
        # The decorator took the function's name, so pickle would not find the function under it.
        if home != "__main__" and getattr(sys.modules.get(home), name, None) is kernel:
            return pkgutil.resolve_name, (f"{home}:{name}",)
        functions = [function]
        for each in functions:  # It grows by the device functions that are called.
            seen = inspect.getclosurevars(each)
            for value in (*seen.globals.values(), *seen.nonlocals.values()):
                if isinstance(value, type(kernel)) and value._func not in functions:
                    functions.append(value._func)
        sources = [(each, _lines(each)) for each in functions]
        return restore, (type(kernel), kernel._mode, sources)


def restore(kind: Any, mode: str, sources: Sequence[tuple[FunctionType, list[str]]]) -> Any:
    """The kernel of the first function. Pickles name this function."""
    for function, lines in sources:
        if not _lines(function):  # It came by value, and its file did not.
            text = "".join(lines)
            name = f"<pickled source {hash(text):x}>"
            linecache.cache[name] = (len(text), None, lines, name)
            function.__code__ = function.__code__.replace(co_filename=name)
    return kind(sources[0][0], mode, False)


def _lines(function: FunctionType) -> list[str]:
    return linecache.getlines(function.__code__.co_filename)
