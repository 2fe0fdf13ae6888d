"""`jk.options`: settings that are read while tracing and belong to JAX's trace cache key."""

from __future__ import annotations

import contextlib
import functools
import os
import re
from collections.abc import Callable, Iterator
from typing import NamedTuple

import jax

from jaxkern._errors import ArgumentError


class Options(NamedTuple):
    """The settings in force."""

    arch: str | None
    use_reference: bool
    checked: bool
    specialize: bool | None  # None is where it pays


def _checked_arch(arch: object, origin: str) -> str:
    if not isinstance(arch, str) or not re.fullmatch(r"(sm|compute)_\d{2,3}[af]?", arch):
        raise ArgumentError(f'{origin} must name an architecture such as "sm_90a", got {arch!r}.')
    return arch


def flag(name: str) -> bool | None:
    """A switch in the environment, or None if it is not set."""
    value = os.environ.get(name, "").strip().lower()
    if not value:
        return None
    if value in ("1", "true", "yes", "on"):
        return True
    if value in ("0", "false", "no", "off"):
        return False
    raise ArgumentError(f"{name} must be 1 or 0, got {os.environ[name]!r}.")


_overrides = jax.make_user_context(default_value=(None,) * len(Options._fields))


def current() -> Options:
    """The innermost `options`, and the environment for what they leave open."""
    arch, use_reference, checked, specialize = _overrides.value
    if arch is None and os.environ.get("JAXKERN_ARCH"):
        arch = _checked_arch(os.environ["JAXKERN_ARCH"], "JAXKERN_ARCH")
    if use_reference is None:
        use_reference = flag("JAXKERN_USE_REFERENCE")
    if checked is None:
        checked = flag("JAXKERN_CHECKED")
    if specialize is None:
        specialize = flag("JAXKERN_SPECIALIZE")
    return Options(arch, bool(use_reference), bool(checked), specialize)


def state() -> tuple[object, ...]:
    """The options that bear on a launch, unparsed. Every eager one looks itself up by them."""
    get = os.environ._data.get  # type: ignore[attr-defined]  # A public miss takes 0.7 µs.
    return (
        _overrides.value,
        get(b"JAXKERN_ARCH"),
        get(b"JAXKERN_CHECKED"),
        get(b"JAXKERN_SPECIALIZE"),
    )


def capture() -> Callable[[], contextlib.AbstractContextManager[object]]:
    """Gives a context that puts the present `options` back in force, for what is traced later."""
    return functools.partial(_overrides, _overrides.value)


@contextlib.contextmanager
def options(
    arch: str | None = None,
    use_reference: bool | None = None,
    *,
    checked: bool | None = None,
    specialize: bool | None = None,
) -> Iterator[None]:
    """A context that changes how the launches that are traced inside it are compiled.

    An argument left at None keeps its value from the enclosing `options`, or else from the
    environment: `JAXKERN_ARCH`, `JAXKERN_USE_REFERENCE`, `JAXKERN_CHECKED`, `JAXKERN_SPECIALIZE`.

    Args:
        arch: The GPU to compile for, such as "sm_90a". This machine need not have it.
        use_reference: Whether ops run their `reference` in place of their kernels.
        checked: Whether launches on a GPU check their accesses, and raise at the first fault
            as the interpreter does. On the CPU it changes nothing.
        specialize: Whether a launch's constants are folded into its machine code. If it is set
            nowhere, that is done where it pays.

    Raises:
        ArgumentError: On entering, if `arch` is not spelled as an architecture, or another
            argument is not a bool.

    Example:
        >>> cu = jk.Module("__global__ void twice(const float* x, float* y) { *y = 2 * *x; }")
        >>> with jk.options(arch="sm_90a"):
        ...     ".target sm_90a" in cu.twice.ptx
        True
    """
    flags = {"use_reference": use_reference, "checked": checked, "specialize": specialize}
    for name, value in flags.items():
        if value not in (None, True, False):
            raise ArgumentError(f"{name} must be True or False, got {value!r}.")
    given = (
        None if arch is None else _checked_arch(arch, "arch"),
        *(None if value is None else bool(value) for value in flags.values()),
    )
    pairs = zip(given, _overrides.value, strict=True)
    with _overrides(tuple(outer if own is None else own for own, outer in pairs)):
        yield
