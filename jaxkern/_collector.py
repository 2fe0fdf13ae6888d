"""Keeps Python's cyclic collector out of work that builds many objects and frees few."""

import contextlib
import gc
from collections.abc import Iterator


@contextlib.contextmanager
def uncollected() -> Iterator[None]:
    """Also a decorator. Tokens and instructions hold no cycles, yet the collector would walk them
    all each time that their number grew by a quarter: a third of the time for large PTX."""
    if not gc.isenabled():  # Another thread may be about to enable it, so it is not touched.
        yield
        return
    try:
        gc.disable()
        yield
    finally:
        gc.enable()
