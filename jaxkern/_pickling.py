"""A source or a binary as plain data, with every file that it has read, for pickle.

Checkpoints hold this, so it is a stored format: `restore` keeps its name and reads every version.
Nothing compiled goes along, since the receiver may have another GPU.
"""

from __future__ import annotations

import contextlib
import hashlib
import weakref
from typing import Any

from jaxkern._compile.base import Unit
from jaxkern._compile.source import Source
from jaxkern._compile.unit import SourceUnit
from jaxkern._errors import CompileError, Error
from jaxkern._source.disk import Disk
from jaxkern._source.files import Tree
from jaxkern._toolchain.flags import Flags

VERSION = 1

# What is unpickled again and again, as a worker's tasks are, is one unit and compiles once.
_live: weakref.WeakValueDictionary[bytes, Unit] = weakref.WeakValueDictionary()


class Pickled:
    """Stands for a unit in what is being pickled, and is that unit when it is loaded."""

    def __init__(self, unit: Unit) -> None:
        self._unit = unit

    def __reduce__(self) -> Any:
        unit = self._unit
        state = _of_source(unit) if isinstance(unit, SourceUnit) else _of_binary(unit)
        if state is None:  # CuPy's units pickle themselves.
            return unit.__reduce__()
        _live[_digest(state)] = unit
        return restore, (VERSION, state)


def restore(version: int, state: dict[str, Any]) -> Unit:
    """The unit that was pickled."""
    if version > VERSION:
        raise Error(
            f"This pickle holds a module in format {version}, but this jaxkern reads up to "
            f"{VERSION}.\n  Upgrade jaxkern to the version that wrote it."
        )
    digest = _digest(state)
    if (unit := _live.get(digest)) is None:
        unit = _live.setdefault(digest, _binary(state) if "image" in state else _source(state))
    return unit


def _digest(state: dict[str, Any]) -> bytes:
    return hashlib.sha256(ascii(state).encode()).digest()


def _of_source(unit: SourceUnit) -> dict[str, Any]:
    source = unit.source
    with contextlib.suppress(CompileError):  # It is raised again where the module is used.
        unit.names()  # Preprocessing reads the headers that macros and options name.
    text, path, folders, headers = source.tree.given
    return {
        "text": text,
        "path": path,
        "folders": folders,
        "headers": headers,
        "found": dict(source.tree.disk.found),
        "texts": dict(source.tree.disk.texts),
        "flags": source.flags._asdict(),
        "macros": source.macros,
        "origin": source.origin,
        "before": source.before,
        "after": source.after,
    }


def _source(state: dict[str, Any]) -> SourceUnit:
    def make() -> Source:
        disk = Disk(state["found"], state["texts"])
        tree = Tree(state["text"], state["path"], state["folders"], state["headers"], disk)
        rest = {name: state[name] for name in ("macros", "origin", "before", "after")}
        return Source(tree, Flags(**state["flags"]), **rest)

    return SourceUnit(make)


def _of_binary(unit: Unit) -> dict[str, Any] | None:
    from jaxkern._binary.images import ImageFile  # A source need not pay for these.
    from jaxkern._binary.unit import BinaryUnit

    if not (isinstance(unit, BinaryUnit) and isinstance(unit.code, ImageFile)):
        return None
    declarations = unit.declarations and _of_source(unit.declarations)
    return {"image": unit.code.data, "label": unit.code.label, "declarations": declarations}


def _binary(state: dict[str, Any]) -> Unit:
    from jaxkern._binary.images import ImageFile
    from jaxkern._binary.unit import BinaryUnit

    unit = BinaryUnit(ImageFile(state["image"], state["label"]), None)
    unit.declarations = state["declarations"] and _source(state["declarations"])
    return unit
