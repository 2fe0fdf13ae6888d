"""What a symbol says of its C++ name and types."""

from __future__ import annotations

import ctypes
import functools
import re
from typing import Any, NamedTuple

from jaxkern._source.tokens import join, nesting, split, split_list

# Anonymous namespaces, and those that hold a library's version.
_NAMELESS = r"(\(anonymous namespace\)|\b_INTERNAL_\w+|(?<=::)(__\d+|(THRUST|_V)_\d+_SM\w+))::"
_SYNONYMS = {
    "(long long|int64_t)": "long",
    "(uint64_t|size_t)": "unsigned long",
    "int32_t": "int",
    "(unsigned int|uint32_t)": "unsigned",
    "half": "__half",
    "nv_bfloat16": "__nv_bfloat16",
    "thrust::complex": "cuda::std::complex",
}


class CppName(NamedTuple):
    """`parameters` is None for a variable and for an `extern "C"` function."""

    base: str  # with its namespaces
    arguments: tuple[str, ...] = ()  # of a template
    parameters: tuple[str, ...] | None = None

    def __str__(self) -> str:
        return self.base + (f"<{', '.join(self.arguments)}>" if self.arguments else "")


def demangle(symbol: str) -> CppName:
    """The name of a symbol. One that is not mangled is its own name."""
    text = _demangled(symbol) if symbol.startswith("_Z") else None
    if text is None:
        return CppName(symbol)
    return parse(re.sub(_NAMELESS, "", text).removeprefix("void "))


def parse(text: str) -> CppName:
    """Reads `ns::name<arguments>(parameters)`, whose lists are optional."""
    base: list[str] = []
    lists: dict[str, list[str]] = {}
    inside = base
    for depth, token in nesting(split(text)):
        if depth:
            inside.append(token)
        elif token in ("<", "("):
            inside = lists[token] = []
        elif token not in (">", ")"):
            base.append(token)
    items = {opener: tuple(map(_text, split_list(tokens))) for opener, tokens in lists.items()}
    return CppName(join(base), items.get("<", ()), items.get("("))


def _text(tokens: list[str]) -> str:
    return re.sub(r"(?<=[-)]) (?=[-\d])", "", join(tokens))


def is_internal(symbol: str) -> bool:
    """Whether a variable is the compiler's or a library's, and so not the user's."""
    return demangle(symbol).base.startswith(("$", "__", "cuda::", "thrust::", "vtable"))


def canonical(text: str) -> str:
    """A type or a template argument, without the differences that make none to a launch."""
    text = re.sub(r"\b(\d+)[ul]+\b|\([\w ]+\) ?(?=-?\d)", r"\1", text, flags=re.IGNORECASE)
    for spelling, usual in _SYNONYMS.items():
        text = re.sub(rf"\b{spelling}\b", usual, text)
    return text.replace(" ", "")


def _demangled(symbol: str) -> str | None:
    runtime = _runtime()
    address = runtime["__cxa_demangle"](symbol.encode(errors="replace"), None, None, None)
    if not address:
        return None
    text = ctypes.string_at(address).decode(errors="replace")
    runtime["free"](ctypes.c_void_p(address))
    return text


@functools.cache
def _runtime() -> dict[str, Any]:
    """Two functions of the C++ runtime, which jaxlib needs too."""
    demangler = ctypes.CDLL("libstdc++.so.6")["__cxa_demangle"]
    demangler.restype = ctypes.c_void_p
    return {"__cxa_demangle": demangler, "free": ctypes.CDLL(None).free}
