"""The files that a source reads, from folders or from packages' archives, each read once.

What was found, and what was not, travels with a pickled module, so that it needs no files.
"""

from __future__ import annotations

import os
import posixpath
from collections.abc import Mapping
from typing import Any

Found = Mapping[str, str | None]
"""For each path that was asked for, the real path of its file, or None if there is none."""


def is_resource(value: object) -> bool:
    """Whether it is package data from `importlib.resources` that has no path of its own."""
    return not isinstance(value, os.PathLike) and all(
        hasattr(type(value), name) for name in ("joinpath", "is_file", "read_bytes")
    )


class Disk:
    """`found` and `texts` answer for the paths in them. The texts go by real paths."""

    def __init__(self, found: Found | None = None, texts: Mapping[str, str] | None = None) -> None:
        self.found, self.texts = dict(found or {}), dict(texts or {})
        self._mounts: dict[str, Any] = {}

    def mount(self, resource: Any) -> str:
        """A path for package data, from which its neighbours can be reached too."""
        top = resource
        names: list[str] = []
        while not _is_archive(top) and is_resource(getattr(top, "parent", None)) and top.name:
            top, names = top.parent, [top.name, *names]
        if _is_archive(top) and top.root.filename:
            start = os.path.abspath(top.root.filename)
        else:  # An archive in memory has no path, and nor have the folders of other loaders.
            start = f"/<package {len(self._mounts) + 1}>"
            start += "" if _is_archive(top) else f"/{top.name or '_'}"
        self._mounts[start] = top
        return os.path.join(start, *names)

    def resource(self, path: str) -> Any:
        """The package data at `path`, whether or not it exists, or None outside any package."""
        path = posixpath.normpath(path) if self._mounts else path
        for start, top in self._mounts.items():
            if path == start:
                return top
            if path.startswith(start + "/"):
                return top.joinpath(path[len(start) + 1 :])
        return None

    def find(self, path: str) -> str | None:
        """The real path of the file at `path`, or None if there is none."""
        if path not in self.found:
            if (resource := self.resource(path)) is not None:
                self.found[path] = posixpath.normpath(path) if resource.is_file() else None
            else:
                self.found[path] = os.path.realpath(path) if os.path.isfile(path) else None
        return self.found[path]

    def is_folder(self, path: str) -> bool:
        resource = self.resource(path)
        return os.path.isdir(path) if resource is None else resource.is_dir()

    def open(self, path: str) -> Any:
        """The file's bytes, as a stream."""
        resource = self.resource(path)
        return open(path, "rb") if resource is None else resource.open("rb")


def _is_archive(resource: Any) -> bool:
    """Whether it is the top of a zip file."""
    return getattr(resource, "at", None) == ""
