"""Refuses a kernel that needs a definition from another file, since nothing is linked.

ptxas would make an undefined variable zero, and PTX for the CPU never reaches it.
"""

from __future__ import annotations

import re
from collections.abc import Sequence

from jaxkern._errors import CompileError
from jaxkern._source.mangling import demangle

IN_SOURCE = "Put its definition in the source, or #include the file that has it."
IN_IMAGE = (
    "Build it from one source that includes both files, or link them with nvcc -dlink -cubin."
)

# The driver supplies these, and those that start with two underscores.
_SUPPLIED = ("vprintf", "malloc", "free")


def check(ptx: str, symbols: Sequence[str], advice: str, filled: Sequence[str] = ()) -> None:
    """Raises if one of the kernels `symbols` uses what is only declared, and is not `filled`."""
    if ".extern" not in ptx:
        return
    for name, is_function in _externals(ptx, symbols):
        if is_function:
            raise _function(name, advice)
        if name not in filled:
            raise _variable(name, advice)


def _variable(symbol: str, advice: str) -> CompileError:
    return CompileError(
        f"The variable `{demangle(symbol)}` is declared extern but not defined, and jaxkern links "
        f"no other file.\n  {advice}"
    )


def _function(symbol: str, advice: str) -> CompileError:
    name = demangle(symbol).base
    if re.match(r"(__)?cuda[A-Z]", name):
        return CompileError(
            f"The kernel calls `{name}`, of CUDA's device runtime, which jaxkern does not link.\n"
            "  Launch each kernel from JAX, and not from another kernel."
        )
    return CompileError(
        f"Unresolved extern function: the code calls `{name}`, which has no definition, and "
        f"jaxkern links no other file.\n  {advice}"
    )


def in_log(log: str, advice: str) -> CompileError | None:
    """The error for what ptxas has missed, if its log tells of anything."""
    match = re.search(r"(?:fatal|error) *: Unresolved extern (function|variable) '(.*?)'", log)
    if match is None:
        return None
    return (_function if match[1] == "function" else _variable)(match[2], advice)


def kernel(name: str) -> CompileError:
    return CompileError(f"The kernel `{name}` is declared but not defined.\n  {IN_SOURCE}")


def _externals(ptx: str, symbols: Sequence[str]) -> list[tuple[str, bool]]:
    """The undefined names that the kernels reach, and whether each is a function."""
    named = r"(?:\s+\.\w+|\s+\d+|\s*\([^()]*\))*\s*([\w$]+)"  # after attributes or results
    text = re.sub(r"(?s)//[^\n]*|/\*.*?\*/", "", ptx)
    found = [
        (name, kind == "func")
        for kind, name in re.findall(rf"\.extern\s+\.(func|global|const)\b{named}", text)
        if kind != "func" or not (name in _SUPPLIED or re.match(r"__(?!cuda[A-Z])", name))
    ]
    if not found:
        return []
    # What each function or variable mentions, up to the next one that is outside all brackets.
    uses: dict[str, set[str]] = {}
    mentions: set[str] = set()
    depth = 0
    for match in re.finditer(rf"\B\.(?:entry|func|global|const)\b{named}|[\w$]+|[(){{}}]", text):
        if match[1] and not depth:
            mentions = uses.setdefault(match[1], set())
        depth += (match[0] in "({") - (match[0] in ")}")
        mentions.add(match[1] or match[0])
    reached = list(symbols)
    for name in reached:
        reached += uses.pop(name, ())
    return [pair for pair in found if pair[0] in reached]
