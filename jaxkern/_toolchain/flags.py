"""Translates nvcc's command line for NVRTC."""

from __future__ import annotations

import itertools
import os
import re
import shlex
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from jaxkern._errors import CompileError

# Each option by its short name, with its long one. `=` marks those that take a value.
_PASSED = """
    use_fast_math G:device-debug lineinfo:generate-line-info restrict w:disable-warnings ftz=
    extra-device-vectorization prec-div= prec-sqrt= fmad= maxrregcount= dopt= Ofc:Ofast-compile=
    diag-suppress= diag-warn= diag-error= opt-info:optimization-info= split-compile=
    device-float128 builtin-move-forward= builtin-initializer-list=
    jtd:jump-table-density= device-stack-protector= no-err-no:no-display-error-number
"""
_IGNORED = """
    O:optimize= g:debug pg:profile c:compile dc:device-c dw:device-w shared cubin ptx fatbin m64
    m:machine= x= o:output-file= l:library= L:library-path= t:threads= v:verbose keep keep-dir=
    arch:gpu-architecture= code:gpu-code= gencode:generate-code= rdc:relocatable-device-code=
    ccbin:compiler-bindir= Xcompiler:compiler-options= Xlinker:linker-options= Xcudafe= Xfatbin=
    Xnvlink:nvlink-options= cudart= cudadevrt= default-stream= expt-relaxed-constexpr
    extended-lambda expt-extended-lambda default-device:device-as-default-execution-space
    allow-unsupported-compiler forward-unknown-to-host-compiler forward-unknown-to-host-linker
    Wno-deprecated-gpu-targets Wno-deprecated-declarations Wreorder Wall Wextra fPIC fopenmp
    src-in-ptx:source-in-ptx err-no:display-error-number dlto:dlink-time-opt compress-mode=
    ftemplate-backtrace-limit= ftemplate-depth= static-global-template-stub= Werror= use-local-env
    MD:generate-dependencies-with-compile MMD MF:dependency-output= pch frandom-seed=
    enable-tile tile-only tilecubin tilefatbin no-cache device-int128 minimal
"""
_TRANSLATED = """
    D:define-macro= U:undefine-macro= I:include-path= isystem:system-include= include:pre-include=
    std= Xptxas:ptxas-options= res-usage:resource-usage
"""
# Options that touch their value. A mistake such as -lineinf is not taken for a library.
_ATTACHED = r"(?s)-([DUIL].+|[Ot]\d+|Ofast|l(m|dl|rt|pthread|(cu|nv|nccl|mpi|gomp).*))"
_TYPE = r"(bool|char|short|int|long|unsigned|float|double|half|true|false|\w+_t)[1-4]?"
_FOR_PTXAS = {"maxrregcount", "fmad", "Ofast-compile"}


class _Option(NamedTuple):
    name: str
    takes_value: bool
    group: str


def _table() -> dict[str, _Option]:
    table: dict[str, _Option] = {}
    for group in (_PASSED, _IGNORED, _TRANSLATED):
        for item in group.split():
            names = item.rstrip("=").split(":")
            table |= dict.fromkeys(names, _Option(names[-1], item[-1] == "=", group))
    return table | {"use-fast-math": table["use_fast_math"]}


_OPTIONS = _table()


class Flags(NamedTuple):
    """What a command line asks for. `macros` maps a name to its text, or to None for `-U`."""

    nvrtc: tuple[str, ...]
    ptxas: tuple[str, ...]
    macros: dict[str, str | None]
    folders: tuple[str, ...]
    includes: tuple[str, ...]
    is_relocatable: bool  # so that `extern` means another file


def translate(options: Iterable[str]) -> Flags:
    """Sorts nvcc's or NVRTC's options by who needs them. Unknown ones are refused."""
    standard, nvrtc, ptxas, includes = "c++17", [], [], []
    folders: dict[str, list[str]] = {"include-path": [], "system-include": []}  # in this order
    macros: dict[str, str | None] = {}
    is_relocatable = False
    for option, value in _parse(options):
        if option.group is _PASSED:
            nvrtc.append(f"--{option.name}={value}" if option.takes_value else f"--{option.name}")
            ptxas += nvrtc[-1:] * (option.name in _FOR_PTXAS)
        elif option.name == "define-macro":
            macros |= _definitions(value)
        elif option.name == "compiler-options":  # The host's compiler preprocesses device code too.
            for word in re.findall(r"(?<![^\s,\"'])-D([^\s,\"']+)", value):
                macros |= _definitions(word)
        elif option.name == "undefine-macro":
            macros |= dict.fromkeys(value.split(","))
        elif option.name in folders:
            folders[option.name] += [os.path.abspath(os.path.expanduser(p)) for p in _paths(value)]
        elif option.name == "pre-include":
            includes += [os.path.abspath(p) if os.path.isfile(p) else p for p in _paths(value)]
        elif option.name in ("relocatable-device-code", "device-c", "dlink-time-opt"):
            is_relocatable = value != "false"
        elif option.name == "std":
            # CUDA's own library needs C++17, which accepts the code of the older dialects.
            standard = re.sub(r"\+\+(03|11|14|1z)$", "++17", value.replace("gnu", "c"))
        elif option.name in ("ptxas-options", "resource-usage"):
            words = re.findall(r"[^\s,\"']+", value or "-v")
            nvrtc += [f"--ptxas-options={word}" for word in words]
            ptxas += words
    nvrtc.insert(0, f"--std={standard}")
    searched = tuple(itertools.chain(*folders.values()))
    return Flags(tuple(nvrtc), tuple(ptxas), macros, searched, tuple(includes), is_relocatable)


def _paths(value: str) -> list[str]:
    """The paths of one option, which for nvcc may be a list."""
    return [value] if os.path.exists(value) else [path for path in value.split(",") if path]


def _definitions(value: str) -> dict[str, str]:
    """The macros of one `-D`, which for nvcc may be a list such as `A=1,B=2`."""
    first, *others = re.split(r"(?<!\\),", value)
    # nvcc would split `T=char,int` too, and then fail. Whoever writes that means one macro.
    is_list = all(re.fullmatch(rf"(?!{_TYPE}$)[A-Za-z_]\w*(=.*)?", item) for item in others)
    items = (
        item.replace("\\,", ",").partition("=")
        for item in ([first, *others] if is_list else [value])
    )
    return {name: text if equals else "1" for name, equals, text in items}


def is_ignored(name: str) -> bool:
    """Whether the option of that long name leaves a kernel's code as it is."""
    return _OPTIONS[name].group is _IGNORED


def take(word: str, following: Iterator[str]) -> tuple[str, str]:
    """The long name of the option `word`, and its value, which may be the `following` word."""
    name, equals, value = word.lstrip("-").partition("=")
    if name not in _OPTIONS and re.fullmatch(_ATTACHED, word):
        name, equals, value = word[1], "=", word[2:]
    option = _OPTIONS.get(name) if word[:1] == "-" else None
    if option is None:
        raise CompileError(_unknown(word, name))
    if option.takes_value and not equals:
        value = next(following, "")
    if option.takes_value != bool(value):
        raise CompileError(f"The option {word!r} takes {'a' if not value else 'no'} value.")
    return option.name, value


def _parse(options: Iterable[str]) -> Iterator[tuple[_Option, str]]:
    items = (item for item in options if item.strip())
    for item in items:
        words = iter(_split(item))
        for word in words:  # A value in an item of its own is whole, as is "-v -O1" for -Xptxas.
            name, value = take(word, itertools.chain(words, items))
            yield _OPTIONS[name], value


def _split(option: str) -> list[str]:
    """An item may hold several words, unless it is one option with spaces in its value."""
    is_last = not re.search(r"\s--?[A-Za-z]\S", option)
    if not option.lstrip().startswith("-") or (re.match(r"-[DI]\S", option) and is_last):
        return [option]
    if re.match(r"(-Xptxas|--ptxas-options|-Xcompiler|--compiler-options)=", option):
        return [option]
    try:
        return shlex.split(option)
    except ValueError as error:
        raise CompileError(f"Cannot read the option {option!r}: {error}.") from None


def _unknown(word: str, name: str) -> str:
    import difflib

    close = difflib.get_close_matches(name, _OPTIONS, n=1)
    advice = f"Did you mean -{close[0]}?" if close else "Remove it."
    return f"The option {word!r} is not one of nvcc's or NVRTC's that jaxkern knows. {advice}"
