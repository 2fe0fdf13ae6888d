"""A source with its macros and options, and what it declares for each target."""

from __future__ import annotations

import contextlib
import dataclasses
import math
import numbers
import os
import re
from collections.abc import Iterable, Mapping
from typing import Any

from jaxkern._compile import dtypes
from jaxkern._compile.diagnostics import PythonLine
from jaxkern._errors import ArgumentError
from jaxkern._source.constants import AS_NVRTC
from jaxkern._source.files import SourceFile, Tree, normalize
from jaxkern._source.prelude import DTYPE_MACROS
from jaxkern._source.preprocess import Reading
from jaxkern._source.scan import Scan
from jaxkern._toolchain import toolkit
from jaxkern._toolchain.flags import Flags

Defines = dict[str, str | None]
"""The text of each macro, or None to undefine it."""

# These configure CUDA's headers. Others, like T or N, would break the stand-ins if they came first.
_CONFIGURING = r"__CUDA|__NV|_?CCCL|_CG_|NDEBUG$|CUB_|THRUST_|_?LIBCUDACXX_|CUDA_NO_"


@dataclasses.dataclass(eq=False, repr=False)
class Source:
    """All that decides a compilation but the target. `before` and `after` surround the text."""

    tree: Tree
    flags: Flags
    macros: Defines
    origin: PythonLine | None
    before: str = ""
    after: str = ""
    _scans: dict[str, Scan] = dataclasses.field(default_factory=dict, init=False)

    def scan(self, arch: str) -> Scan:
        """The declarations for `arch`. A source that does not ask for the target is read once."""
        found = self._scans.get(arch) or self._scans.get("")
        if found is None:
            reading = Reading(names_host=AS_NVRTC not in self.macros)
            found = Scan(self.tree, self._roots(), self._predefined(arch), reading)
            found = self._scans.setdefault(arch if depends_on_target(found) else "", found)
        return found

    def correct(self, arch: str, scan: Scan) -> None:
        """Keeps a scan that has the compiler's verdicts, which spares later kernels an attempt."""
        self._scans[arch] = scan

    def _roots(self) -> list[SourceFile]:
        """The files to read in turn. The stand-ins go after the first."""
        lines: tuple[list[str], list[str]] = ([], [])
        for name, text in self.macros.items():
            bare = name.partition("(")[0]
            definition = "" if text is None else f"#define {name} {text}\n"
            lines[not configures_headers(name)].append(f"#undef {bare}\n{definition}\n")
        includes = "".join(f'#include "{header}"\n' for header in self.flags.includes)
        texts = {"settings": "".join(lines[0]), "defines": "".join(lines[1]) + includes}
        texts |= {"before": self.before, "after": self.after}
        own = [SourceFile(f"jaxkern/{n}", normalize(text), f"<{n}>") for n, text in texts.items()]
        return [*own[:3], self.tree.main, own[3]]

    def _predefined(self, arch: str) -> dict[str, object]:
        number, suffix = re.findall(r"_(\d+)([af]?)", arch)[0]
        major, minor = toolkit.nvrtc().version
        year = self.flags.nvrtc[0][-2:]
        macros: dict[str, object] = dict.fromkeys(("__CUDACC__", "__CUDACC_RTC__"), 1)
        macros["__cplusplus"] = {"17": 201703, "20": 202002}.get(year, 202302)
        macros |= {"__CUDACC_VER_MAJOR__": major, "__CUDACC_VER_MINOR__": minor}
        macros |= dict.fromkeys(("CUDA_VERSION", "CUDART_VERSION"), major * 1000 + minor * 10)
        macros["__CUDA_ARCH__"] = f"{number}0"
        if suffix:
            macros["__CUDA_ARCH_FAMILY_SPECIFIC__"] = f"{number}0"
        if suffix == "a":
            macros |= {
                f"__CUDA_ARCH_FEAT_SM{number}_ALL": 1,
                "__CUDA_ARCH_SPECIFIC__": f"{number}0",
            }
        return macros


def configures_headers(macro: str) -> bool:
    """Whether CUDA's headers may read this macro."""
    return bool(re.match(_CONFIGURING, macro))


def depends_on_target(scan: Scan) -> bool:
    """Whether the source mentions the macros that name the target."""
    return any("__CUDA_ARCH" in file.text for file in scan.stream.bases)


def checked_macros(defines: object) -> Defines:
    """The user's `defines` as C++ text."""
    if defines is None:
        return {}
    if not isinstance(defines, Mapping):
        raise ArgumentError(f'defines must be a dict such as {{"TILE": 64}}, got {defines!r}.')
    for name in defines:
        if not isinstance(name, str) or not re.fullmatch(r"[A-Za-z_]\w*(\([\w ,.]*\))?", name):
            raise ArgumentError(f"defines has the key {name!r}, which is not a macro's name.")
    return {name: _macro_text(name, value) for name, value in sorted(defines.items())}


def _macro_text(name: str, value: Any) -> str:
    if getattr(value, "shape", None) == () and hasattr(value, "item"):
        try:
            value = value.item()
        except TypeError:
            raise ArgumentError(
                f"The macro {name} must be known when tracing, but got a tracer. Name it in "
                "static_argnames, or pass it as a parameter of the kernel."
            ) from None
    if value is float or value is int:  # NumPy would make them 64 bits wide.
        return str(value.__name__)
    if value is None or isinstance(value, numbers.Integral):
        number = 1 if value is None else int(value)
        if number == -(2**63):  # Its digits alone would be unsigned, and so would their negation.
            return f"({number + 1} - 1)"
        return f"{number}u" if 2**63 <= number < 2**64 else str(number)
    if isinstance(value, float):
        if math.isfinite(value):
            return repr(value)
        return "NAN" if math.isnan(value) else "INFINITY" if value > 0 else "(-INFINITY)"
    if isinstance(value, str):
        # A line comment would swallow the lines that are joined to it.
        text = re.sub(
            r"""("(?:\\.|[^"\\\n])*"|'\\?.'|/\*(?s:.*?)\*/)|//.*""", r"\1", normalize(value)
        )
        return " \\\n".join(line.rstrip("\\") for line in text.splitlines())
    if isinstance(value, type) or (hasattr(value, "itemsize") and not hasattr(value, "dtype")):
        import numpy as np

        with contextlib.suppress(TypeError):  # as for the abstract np.floating
            dtype = np.dtype(np.complex64 if value is complex else value)
            if dtype.kind != "O":
                return DTYPE_MACROS.get(ctype := dtypes.spell(dtype.name), ctype)
    raise ArgumentError(
        f"The macro {name} must be a number, a bool, a dtype or C++ text, got {value!r}."
    )


def checked_strings(name: str, values: object) -> list[str]:
    """The user's `options` or `include_dirs`. One string or path stands for a list of one."""
    single = isinstance(values, str | os.PathLike)
    items = [values] if single else [] if values is None else values
    if isinstance(items, Iterable) and not isinstance(items, Mapping):
        texts = [os.fspath(item) if isinstance(item, os.PathLike) else item for item in items]
        if all(isinstance(text, str) and "\0" not in text for text in texts):
            return texts
    raise ArgumentError(f"{name} must be a list of strings, got {values!r}.")


def checked_headers(headers: object) -> dict[str, str]:
    """The user's `headers`."""
    if headers is None:
        return {}
    if isinstance(headers, Mapping) and all(
        isinstance(s, str) for item in headers.items() for s in item
    ):
        return dict(headers)
    raise ArgumentError(
        f"headers must map each include's name to its text, as strings, got {headers!r:.200}."
    )
