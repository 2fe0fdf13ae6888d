"""A snapshot of a source and the headers of its own that it may include.

Files, as people save them, become plain text. The compiler gets these texts and no folder to
search, so it sees exactly what the cache key holds. Only the toolkit's own folders are searched,
and `fingerprints` stands for what is found there.
"""

from __future__ import annotations

import bisect
import codecs
import contextlib
import functools
import os
import re
import threading
from collections.abc import Mapping, Sequence

from jaxkern._errors import CompileError
from jaxkern._source import standins
from jaxkern._source.disk import Disk
from jaxkern._source.tokens import SourceTokens, tokenize

MAX_SOURCE_BYTES = 64 << 20
"""For a source and its own headers together."""

MAX_INCLUDE_DEPTH = 200

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
)

INLINE_NAME = "source.cu"
# In angle brackets, these and the standard headers do not mean a file beside the source.
_CUDA_NAMES = ("mma.h", "math_constants.h", "math_functions.h", "vector_types.h", "cuda_fp16.h")

_REQUEST = (
    r"(?:\#[ \t]*+include|(?P<test>__has_include)[ \t]*+\()(?:[ \t]|\\\n|/\*[^*\n]{0,80}\*/)*+"
    r'(?P<header>"[^"\n]{1,1024}+"|<[^>\n]{1,1024}+>)'
)

_GAP = r"(?:[ \t]|\\\n|/\*(?s:.{0,999}?)\*/)*+"
_INCLUDE = rf"\#{_GAP}include\b"
# The ways to a file that the compiler follows by itself, and so to files that no key holds.
_UNFOLLOWED = (
    r"include_next\b",
    rf"%:{_GAP}include",
    rf"\#{_GAP}(?:embed\b|i[nclud]{{0,5}}\\\n)",
    rf'__has_include(?<!define __has_include){_GAP}\((?!{_GAP}["<])',
)


def check_size(size: int, what: str) -> None:
    """Refuses a source that has grown to `size` bytes with `what`."""
    if size > MAX_SOURCE_BYTES:
        raise CompileError(
            f"With {what} the source is {size / 2**20:.1f} MiB, over the limit of "
            f"{MAX_SOURCE_BYTES >> 20} MiB. Pass large tables as arrays, or split the source."
        )


def decode(data: bytes) -> str:
    """The text of a file in any Unicode encoding. Other encodings keep their ASCII part."""
    for mark, encoding in _BYTE_ORDER_MARKS:
        if data.startswith(mark):
            return data.decode(encoding, "replace")
    head = data[:4096]
    even, odd = head[::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) // 8:
        return data.decode("utf-16-be" if even > odd else "utf-16-le", "replace")
    with contextlib.suppress(UnicodeDecodeError):
        return data.decode()
    data = data.removeprefix(codecs.BOM_UTF8)
    # A two-byte character may end in a backslash's byte, which would continue its comment.
    if re.search(rb"[\x81-\xfe]\\[ \t]*[\r\n]", data):
        for encoding in ("cp932", "gb18030", "big5"):
            with contextlib.suppress(UnicodeDecodeError):
                if not re.search(r"[^\0-\x7f]\\[ \t]*[\r\n]", text := data.decode(encoding)):
                    return text
    return data.decode("cp1252", "replace")


def normalize(text: str) -> str:
    """`text` with Unix line ends, a final newline, and no marks that would end it early."""
    text = text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")
    text = text.rstrip("\x1a\0").replace("\0", "\\000")  # As a "\0" in a Python string meant.
    if not text.isascii():
        text = text.replace("\ufeff", "").replace("\xa0", " ").encode(errors="replace").decode()
    return text if text.endswith("\n") else text + "\n"


class SourceFile:
    """One text. Its `name` is the same on every machine, and the user knows it by `label`."""

    def __init__(self, name: str, text: str, label: str, folder: str | None = None) -> None:
        self.name, self.text, self.label, self.folder = name, text, label, folder
        self.alias = "./" + name  # For the compiler, where a bare name would hide CUDA's header.

    @functools.cached_property
    def tokens(self) -> SourceTokens:
        return tokenize(self.text)

    @functools.cached_property
    def requests(self) -> list[re.Match[str]]:
        """Every literal `#include` and `__has_include`, whether or not an `#if` selects it."""
        return list(re.finditer(_REQUEST, self.text)) if "include" in self.text else []

    @functools.cached_property
    def computed(self) -> list[tuple[int, str, str]]:
        """The offset, the text and the operand of every other `#include`, selected or not."""
        literal = {request.start() for request in self.requests}
        if all(match.start() in literal for match in re.finditer(_INCLUDE, self.text)):
            return []
        return [
            (start, token, token[match.end() :])
            for token, start in zip(*self.tokens, strict=True)
            if token[0] == "#" and (match := re.match(_INCLUDE, token)) and start not in literal
        ]

    @functools.cached_property
    def has_unfollowed_requests(self) -> bool:
        return any(re.search(pattern, self.text) for pattern in _UNFOLLOWED)

    @functools.cached_property
    def _line_starts(self) -> list[int]:
        return [0, *(match.end() for match in re.finditer("\n", self.text))]

    def line_number(self, offset: int) -> int:
        return bisect.bisect_right(self._line_starts, offset)

    def line_span(self, number: int) -> tuple[int, int]:
        """The offsets of a line, which is empty if there is no such line."""
        starts = self._line_starts
        return (starts[number - 1], starts[number] - 1) if 0 < number < len(starts) else (0, 0)


def read(path: str, disk: Disk | None = None) -> str:
    """The text of the file at `path`."""
    disk = disk or Disk()
    real = disk.find(path) or path
    if real not in disk.texts:
        try:
            with disk.open(path) as stream:
                check_size(stream.seek(0, os.SEEK_END), path)
                stream.seek(0)
                disk.texts[real] = decode(stream.read())
        except OSError as error:
            raise CompileError(f"Cannot read {path}: {error.strerror}.") from None
    return disk.texts[real]


class Tree:
    """The `main` file, and all that it includes from `headers` and from the user's folders."""

    def __init__(
        self,
        text: str,
        path: str | None,
        folders: Sequence[str],
        headers: Mapping[str, str],
        disk: Disk | None = None,
    ) -> None:
        self.disk = disk or Disk()  # Ask only this for files: a pickled module has its answers.
        self.given = (text, path, list(folders), dict(headers))
        home = [os.path.dirname(path)] if path else []
        # A second CUDA toolkit's headers must not mix with those that match the compiler.
        self.toolkits = [f for f in folders if self.disk.find(f + "/cuda_runtime.h")]
        self.folders = home + [f for f in folders if f not in self.toolkits]
        self._headers = {os.path.normpath(name): value for name, value in headers.items()}
        self._files: dict[str, SourceFile] = {}
        self._names: set[str] = set()
        self._resolved: dict[tuple[str | None, str], SourceFile | str | None] = {}
        self._size = 0
        self._lock = threading.RLock()
        self.main = self._add_path(path, text) if path else self._add("", INLINE_NAME, text, "")
        self.reach([self.main])

    def reach(self, roots: Sequence[SourceFile]) -> list[SourceFile]:
        """The `roots` and every file that they may include, at any depth."""
        depths = dict.fromkeys(roots, 0)
        queue = list(depths)
        for file in queue:
            check_depth(depths[file], file)
            for request in file.requests:
                found = self.resolve(file, request["header"])
                if isinstance(found, SourceFile) and found not in depths:
                    depths[found] = depths[file] + 1
                    queue.append(found)
        return queue

    def resolve(self, includer: SourceFile, header: str) -> SourceFile | str | None:
        """What `"a.h"` or `<a.h>` means: a file, a stand-in's name ("" if empty), or CUDA's own."""
        key = (includer.folder, header)
        with self._lock:
            if key not in self._resolved:
                self._resolved[key] = self._search(
                    (includer.folder or "") if header[0] == '"' else None, header[1:-1]
                )
            return self._resolved[key]

    def _search(self, beside: str | None, name: str) -> SourceFile | str | None:
        name = name.replace("\\", "/")
        relative = [os.path.join(beside, name)] if beside else []
        for key in map(os.path.normpath, [*relative, name]):
            if key in self._headers:
                return self._files.get(key) or self._add(
                    key, key, self._headers[key], key, os.path.dirname(key)
                )
        substitute = standins.substitute(name)
        if standins.is_pytorch(name) or name.startswith(("pybind11/", "Python.h")):
            return ""
        folders = self.folders
        if substitute is not None:  # The C library's own headers are for the host.
            folders = [f for f in folders if not self.disk.find(f + "/features.h")]
        if beside is None and (substitute is not None or name in _CUDA_NAMES):
            folders = [f for f in folders if f != self.main.folder]
        paths = [*relative, name, *(os.path.join(folder, name) for folder in folders)]
        for path in paths:
            if os.path.isabs(path) and (real := self.disk.find(path)):
                return self._files.get(real) or self._add_path(path, read(path, self.disk))
        return substitute

    def _add_path(self, path: str, text: str) -> SourceFile:
        label = os.path.normpath(path)
        inside = [f for f in self.folders if label.startswith(f.rstrip("/") + "/")]
        name = os.path.relpath(label, inside[0]) if inside else os.path.basename(label)
        return self._add(self.disk.find(path) or path, name, text, label, os.path.dirname(path))

    def _add(
        self, key: str, name: str, text: str, label: str, folder: str | None = None
    ) -> SourceFile:
        self._size += len(text)
        check_size(self._size, label or "this text")
        name = re.sub(r"[^\w.+/-]|\.\.|^/", "_", name, flags=re.ASCII)
        while name in self._names or name.startswith(standins.FOLDER):
            name = "_" + name
        self._names.add(name)
        file = self._files[key] = SourceFile(name, normalize(text), label, folder)
        return file


def check_depth(depth: int, file: SourceFile) -> None:
    """Refuses a chain of includes that has reached `file` at `depth`."""
    if depth > MAX_INCLUDE_DEPTH:
        raise CompileError(
            f"Includes nest deeper than the limit of {MAX_INCLUDE_DEPTH} at "
            f"{file.label or file.name}. If headers include each other, add `#pragma once`."
        )
