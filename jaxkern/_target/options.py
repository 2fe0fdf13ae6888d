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


def _checked_arch(arch: object, origin: str) -> str:
    if not isinstance(arch, str) or not re.fullmatch(r"(sm|compute)_\d{2,3}[af]?", arch):
        raise ArgumentError(f'{origin} must name an architecture such as "sm_90a", got {arch!r}.')
    return arch


def _flag(name: str) -> bool:
    value = os.environ.get(name, "").strip().lower()
    if value in ("1", "true", "yes", "on"):
        return True
    if value in ("", "0", "false", "no", "off"):
        return False
    raise ArgumentError(f"{name} must be 1 or 0, got {os.environ[name]!r}.")


_overrides = jax.make_user_context(default_value=(None, None))


def current() -> Options:
    """The innermost `options`, and the environment for what they leave open."""
    arch, use_reference = _overrides.value
    if arch is None and os.environ.get("JAXKERN_ARCH"):
        arch = _checked_arch(os.environ["JAXKERN_ARCH"], "JAXKERN_ARCH")
    if use_reference is None:
        use_reference = _flag("JAXKERN_USE_REFERENCE")
    return Options(arch, use_reference)


def capture() -> Callable[[], contextlib.AbstractContextManager[object]]:
    """Gives a context that puts the present `options` back in force, for what is traced later."""
    return functools.partial(_overrides, _overrides.value)


@contextlib.contextmanager
def options(arch: str | None = None, use_reference: bool | None = None) -> Iterator[None]:
    """Sets the target, or makes ops run their `reference`, for what is traced inside.

    An argument left at None keeps its value from the enclosing `options`, or else from
    `JAXKERN_ARCH` or `JAXKERN_USE_REFERENCE`.
    """
    if use_reference not in (None, True, False):
        raise ArgumentError(f"use_reference must be True or False, got {use_reference!r}.")
    outer_arch, outer_use_reference = _overrides.value
    arch = outer_arch if arch is None else _checked_arch(arch, "arch")
    with _overrides((arch, outer_use_reference if use_reference is None else use_reference)):
        yield
