"""Bytes kept on disk, and the latest in memory, under the hash of all that decided them.

Using it never raises: an entry that is corrupt or cannot be read or written is a miss. Writers
rename whole files into place, so processes need no lock.
"""

from __future__ import annotations

import contextlib
import hashlib
import os
import re
import threading
import time
import warnings
from collections import OrderedDict
from collections.abc import Callable
from typing import NamedTuple

from jaxkern._errors import ArgumentError

DEFAULT_MAX_BYTES = 1 << 30
_MEMORY_BYTES = 8 << 20
_ABANDONED_SECONDS = 3600
_ENTRY = r"[\w.-]+-[0-9a-f]{32}\.\w+(?P<partial>\.[0-9a-f]{16}\.part)?"

_lock = threading.Lock()
_memory: OrderedDict[str, bytes] = OrderedDict()
_memory_bytes = 0


class CacheEntry(NamedTuple):
    """A file of the cache. `used` is a time stamp."""

    path: str
    size: int
    used: float


def directory() -> str:
    """`JAXKERN_CACHE_DIR`, or jaxkern's folder in the user's cache."""
    home = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = os.environ.get("JAXKERN_CACHE_DIR") or os.path.join(home, "jaxkern")
    return os.path.expanduser(folder)


def max_bytes() -> int:
    """The bound on the cache's size: `JAXKERN_CACHE_MAX_BYTES`, or 1 GiB."""
    value = os.environ.get("JAXKERN_CACHE_MAX_BYTES", "").strip()
    if not value:
        return DEFAULT_MAX_BYTES
    match = re.fullmatch(r"(\d{1,30}(?:\.\d+)?) ?(?:([KMGT])(IB|I|B)?|B)?", value.upper())
    if not match:
        raise ArgumentError(
            f"JAXKERN_CACHE_MAX_BYTES must be a size such as 1000000, 100M or 2GiB, got {value!r}."
        )
    unit = 1000 if match[3] == "B" else 1024
    return int(float(match[1]) * unit ** " KMGT".index(match[2] or " "))


def entry_name(label: str, kind: str, *facts: object) -> str:
    """A file name `label-hash.kind`. Facts are bytes, text, or values with a stable `repr`."""
    digest = hashlib.sha256()
    for fact in facts:
        text = fact if isinstance(fact, str | bytes) else repr(fact)
        data = text if isinstance(text, bytes) else text.encode(errors="backslashreplace")
        digest.update(b"%s %d:" % (type(fact).__name__.encode(), len(data)))
        digest.update(data)
    label = re.sub(r"[^\w.-]+", "_", label, flags=re.ASCII).strip("_.-") or "entry"
    label = label if len(label) <= 120 else f"{label[:100]}..{label[-18:]}"
    return f"{label}-{digest.hexdigest()[:32]}.{kind}"


def fetch(name: str, make: Callable[[], bytes]) -> bytes:
    """The entry of that `entry_name`, which `make` gives if it is not there."""
    data = load(name)
    if data is None:
        store(name, data := make())
    return data


def load(name: str) -> bytes | None:
    """The entry, or None."""
    path = os.path.join(directory(), name)
    with _lock:
        if path in _memory:
            _memory.move_to_end(path)
            return _memory[path]
    try:
        with open(path, "rb") as stream:
            checksum, data = stream.read(32), stream.read()
    except OSError:
        return None
    if checksum != _checksum(name, data):
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    _remember(path, data)
    return data


def store(name: str, data: bytes) -> None:
    """Keeps `data`, if it can, and evicts the entries used longest ago."""
    path = os.path.join(directory(), name)
    _remember(path, data)
    try:
        limit = max_bytes()
    except ArgumentError as error:
        warnings.warn(f"{error} The cache keeps up to 1 GiB.", stacklevel=1)
        limit = DEFAULT_MAX_BYTES
    if len(data) > limit:
        return
    partial = f"{path}.{os.urandom(8).hex()}.part"
    try:
        os.makedirs(os.path.dirname(path), exist_ok=True)
        with open(partial, "xb") as stream:
            stream.write(_checksum(name, data) + data)
        os.replace(partial, path)
    except OSError:
        _remove(partial)
    _evict(len(data), limit)


def entries() -> list[CacheEntry]:
    """The files on disk, the one used longest ago first. Other files in the folder are not ours."""
    found = []
    with contextlib.suppress(OSError), os.scandir(directory()) as listing:
        for item in listing:
            if match := re.fullmatch(_ENTRY, item.name):
                with contextlib.suppress(OSError):
                    status = item.stat()
                    if not match["partial"]:
                        found.append(CacheEntry(item.path, status.st_size, status.st_mtime))
                    elif time.time() - status.st_mtime > _ABANDONED_SECONDS:
                        _remove(item.path)
    return sorted(found, key=lambda entry: entry.used)


def clear() -> int:
    """Removes every entry, and returns how many there were on disk."""
    global _memory_bytes
    with _lock:
        _memory.clear()
        _memory_bytes = 0
    return sum(_remove(entry.path) for entry in entries())


def _checksum(name: str, data: bytes) -> bytes:
    return hashlib.sha256(name.encode() + data).digest()


def _remember(path: str, data: bytes) -> None:
    global _memory_bytes
    with _lock:
        _memory_bytes += len(data) - len(_memory.pop(path, b""))
        _memory[path] = data
        while _memory_bytes > _MEMORY_BYTES:
            _memory_bytes -= len(_memory.popitem(last=False)[1])


def _evict(written: int, limit: int) -> None:
    # Listing a large cache takes longer than a compilation, so writers take turns at random,
    # about once for each 1/256 of the bound that they write.
    if int.from_bytes(os.urandom(4)) * limit >= written * 256 << 32:
        return
    found = entries()
    excess = sum(entry.size for entry in found) - limit
    for entry in found:
        if excess > 0:
            _remove(entry.path)
            excess -= entry.size


def _remove(path: str) -> bool:
    try:
        os.remove(path)
    except OSError:
        return False
    return True
