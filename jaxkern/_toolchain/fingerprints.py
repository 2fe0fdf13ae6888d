"""Stands, in the cache's keys, for the files that decide a result besides the user's sources."""

from __future__ import annotations

import contextlib
import functools
import hashlib
import os
import re
from collections.abc import Iterable, Sequence

_END_BYTES = 1 << 16
# What these include in turn is covered by the toolkit's version, and runs to a thousand files.
_VERSIONED = r"(cuda|cub|thrust|crt|nv|cooperative_groups)[/_.]|mma\.h"
_INCLUDE = rb'(?:#\s*include|__has_include\s*\()\s*["<]([^">\n]+)'


def of_binary(path: str) -> str:
    """Tells builds apart without reading them: the ends hold the build's id and its sections."""
    try:
        with open(path, "rb") as stream:
            head = stream.read(_END_BYTES)
            size = stream.seek(0, os.SEEK_END)
            stream.seek(max(size - _END_BYTES, 0))
            return f"{size} {hashlib.sha256(head + stream.read()).hexdigest()}"
    except OSError:
        return "absent"


def of_headers(names: Iterable[str], folders: Sequence[str]) -> str:
    """A hash of the headers that the compiler finds in its own `folders`, or fails to.

    A toolkit may share its folder with other libraries, as in conda, which change by themselves.
    """
    digest, seen = hashlib.sha256(), set()
    queue = [(name, folders) for name in dict.fromkeys(names)]
    for name, places in queue:
        paths = (os.path.realpath(os.path.join(place, name)) for place in places)
        path = next(filter(os.path.isfile, paths), "")
        if path in seen:
            digest.update(b"seen" if path else b"absent")
            continue
        seen.add(path)
        digest.update(hashlib.sha256(text := _contents(path)).digest())
        if not re.match(_VERSIONED, name):
            nearby = [os.path.dirname(path), *folders]
            queue += [(os.fsdecode(inner), nearby) for inner in re.findall(_INCLUDE, text)]
    return digest.hexdigest()


def of_options(options: Iterable[str]) -> list[bytes]:
    """The contents of the files that ptxas's options name, as `--options-file` does."""
    words = (word for option in options for word in re.split("[=,]", option))
    return [_contents(word) for word in words if os.path.isfile(word)]


@functools.cache
def of_package(*folders: str) -> str:
    """A hash of the code in those folders of jaxkern, so that no upgrade reads stale entries."""
    digest = hashlib.sha256()
    package = os.path.dirname(os.path.dirname(__file__))
    for folder in folders:
        for name in sorted(os.listdir(os.path.join(package, folder))):
            if name.endswith((".py", ".h")):
                digest.update(_contents(os.path.join(package, folder, name)))
    return digest.hexdigest()


def _contents(path: str) -> bytes:
    with contextlib.suppress(OSError), open(path, "rb") as stream:
        return stream.read()
    return b""
