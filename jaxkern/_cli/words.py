"""Reads the options of `compile` and `inspect`, in nvcc's spellings too.

A module ignores what nvcc's options say about outputs and targets, since it writes no file. Here
that would give another file than was asked for, so each is obeyed or refused.
"""

from __future__ import annotations

import itertools
import re
from collections.abc import Iterator, Sequence

from jaxkern._errors import ArgumentError
from jaxkern._target.device import local_arch
from jaxkern._toolchain import flags

_OWN = ("--kernel", "--output")
# These leave nvcc's own cubin and PTX as they are, or change nothing that jaxkern does not do.
_HARMLESS = """
    optimize debug profile m64 machine=64 x=cu library library-path threads compiler-bindir
    compiler-options linker-options cudart default-stream expt-relaxed-constexpr extended-lambda
    expt-extended-lambda device-as-default-execution-space allow-unsupported-compiler
    forward-unknown-to-host-compiler forward-unknown-to-host-linker Wno-deprecated-gpu-targets
    Wno-deprecated-declarations Wreorder Wall Wextra fPIC fopenmp display-error-number
    static-global-template-stub use-local-env enable-tile no-cache device-int128
    relocatable-device-code=false device-w
"""
_ONE_TARGET = (
    "jaxkern compiles for one target. Name it, as in --arch sm_90a, and run once for each."
)


def sort(words: Sequence[str]) -> tuple[list[str], list[str]]:
    """The words for our own parser, and the options for the compiler, in their order."""
    own, passed = [], []
    files: list[str] = []
    chosen: dict[str, str] = {}
    targets = []
    rest = iter(words)
    for word in rest:
        if word == "--":
            files += rest
        elif not word.startswith("-"):
            files.append(word)
        elif word in ("-h", "--help"):
            own.append(word)
        else:
            name, value = _take(word, rest)
            if name == "kernel":
                own.append(f"--kernel={value}")
            elif name in ("output", "output-file"):
                _choose(chosen, "output", value)
            elif name in ("ptx", "cubin"):
                _choose(chosen, "format", name)
            elif name in ("gpu-architecture", "gpu-code", "generate-code"):
                targets += _targets(word, name, value)
            else:
                passed += _for_compiler(word, name, value)
    own += [
        f"--{value}" if key == "format" else f"--{key}={value}" for key, value in chosen.items()
    ]
    own += [f"--arch={_one_target(targets)}"] if targets else []
    return [*own, "--", *files] if files else own, passed


def _take(word: str, rest: Iterator[str]) -> tuple[str, str]:
    name, equals, value = word.partition("=")
    if name in _OWN:
        if not (value := value if equals else next(rest, "")):
            raise ArgumentError(f"The option {name} takes a value.")
        return name[2:], value
    if re.fullmatch(r"-o[^=]*\.\w+", word):  # With no dot, it may be one such as -odir.
        return "output", word[2:]
    return flags.take(word, rest)


def _choose(chosen: dict[str, str], what: str, value: str) -> None:
    if chosen.setdefault(what, value) != value:
        raise ArgumentError(f"The {what} is given as both {chosen[what]} and {value}. Give one.")


def _for_compiler(word: str, name: str, value: str) -> list[str]:
    if flags.is_ignored(name) and not {name, f"{name}={value}"} & set(_HARMLESS.split()):
        raise ArgumentError(
            f"jaxkern cannot obey {word}: it writes one cubin or PTX of a whole program, and "
            "nothing else.\n  Leave the option out, or use nvcc."
        )
    return [f"--{name}", value] if value else [f"--{name}"]


def _targets(word: str, name: str, value: str) -> list[str]:
    if name == "gpu-architecture" and value == "native":
        if (local := local_arch()) is None:
            raise ArgumentError(f"{word} asks for this machine's GPU, but JAX finds none.")
        return [local]
    if name == "gpu-architecture":
        return [value]
    names = re.findall(r"\w+", re.sub(r"\b(arch|code)=", "", value))
    is_pair = name == "generate-code"
    if len(set(names[is_pair:])) != 1 or is_pair != ("arch=" in value):
        raise ArgumentError(f"Cannot obey {word} with {value}: {_ONE_TARGET}")
    return names


def _one_target(targets: Sequence[str]) -> str:
    """The real architecture, if it comes with its own virtual one, as in -gencode."""
    for first, second in itertools.pairwise(targets):
        if first.replace("compute_", "sm_") != second.replace("compute_", "sm_"):
            raise ArgumentError(f"Both {first} and {second} are asked for, but {_ONE_TARGET}")
    return max(targets)
