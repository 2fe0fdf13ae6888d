"""A snapshot of a source and the headers of its own that it may include.

Files, as people save them, become plain text. The compiler gets these texts and no folder to
search, so it sees exactly what the cache key holds. Only the toolkit's own folders are searched,
and `fingerprints` stands for what is found there.
"""

from __future__ import annotations

import bisect
import functools
import json
import os
import re
import threading
from collections.abc import Mapping, Sequence

from jaxkern._errors import CompileError
from jaxkern._source import standins
from jaxkern._source.disk import Disk
from jaxkern._source.tokens import SourceTokens, directives, tokenize

MAX_SOURCE_BYTES = 64 << 20
"""For a source and its own headers together."""

MAX_INCLUDE_DEPTH = 200

INLINE_NAME = "source.cu"
# Unless they are beside their includer, these and the standard headers are not the source's own.
_CUDA_NAMES = ("mma.h", "math_constants.h", "math_functions.h", "vector_types.h", "cuda_fp16.h")
_OF_A_TOOLKIT = r"""(?x) (cccl|crt|cub|cuda|nv|thrust|cooperative_groups)/.*
    | (cuda\w*|curand\w*|cuComplex|cooperative_groups|mma|sm_\w+|channel_descriptor
      | host_(config|defines)|math_constants|\w+_(functions|types)|device_launch\w+)\.(h|hpp)"""
_IN_PYTORCHS_FOLDER = ("torch/all.h", "torch/extension.h", "ATen/ATen.h", "c10/macros/Macros.h")
_LIBRARY_BYTES = 256 << 10
_NVRTC_MARKS = ("__CUDACC_RTC__", "cuda/std/")

# Each starts with a literal, which makes a search through megabytes quick.
_HEADER = r'(?:[ \t]|\\\n|/\*[^*\n]{0,80}\*/)*+(?P<header>"[^"\n]{1,1024}+"|<[^>\n]{1,1024}+>)'
_REQUEST, _TEST = rf"\#[ \t]*+include{_HEADER}", rf"__has_include[ \t]*+\({_HEADER}"

_GAP = r"(?:[ \t]|\\\n|/\*(?s:.{0,999}?)\*/)*+"
_INCLUDE = rf"\#{_GAP}include\b"
_COMPUTED_TEST = rf'__has_include(?<!define __has_include){_GAP}\((?!{_GAP}["<])'
# The ways to a file that the compiler follows by itself, and so to files that no key holds.
_UNFOLLOWED = (
    r"include_next\b",
    rf"%:{_GAP}include",
    rf"\#{_GAP}(?:embed\b|i[nclud]{{0,5}}\\\n)",
)


def check_size(size: int, what: str) -> None:
    """Refuses a source that has grown to `size` bytes with `what`."""
    if size > MAX_SOURCE_BYTES:
        raise CompileError(
            f"With {what} the source is {size / 2**20:.1f} MiB, over the limit of "
            f"{MAX_SOURCE_BYTES >> 20} MiB. Pass large tables as arrays, or split the source."
        )


def decode(data: bytes) -> str:
    """The text of a file in any form of Unicode. Of other encodings, the ASCII is kept.

    Like JSON, C++ and PTX start with ASCII, whose first four bytes tell those forms apart for sure.
    Only comments hold anything else, so the encodings that take statistics need not be told apart.
    """
    return data.decode(json.detect_encoding(data), "replace")


def with_unix_lines(text: str) -> str:
    """`text` with each kind of line end as a line feed."""
    if "\r" not in text:
        return text
    return text.replace("\r\r\n", "\n").replace("\r\n", "\n").replace("\r", "\n")


def normalize(text: str) -> str:
    """`text` with Unix line ends, a final newline, and no marks that would end it early."""
    text = with_unix_lines(text)
    text = text.rstrip("\x1a\0").replace("\0", "\\000")  # As a "\0" in a Python string meant.
    if "\ufffd" in text:
        # A CJK character may end in a backslash's byte, and its comment would take the next line.
        text = re.sub(r"\\(?<=[^\0-\x7f]\\)(?=[ \t]*+\n)", "", text)
    if not text.isascii():
        text = text.replace("\ufeff", "").replace("\xa0", " ").encode(errors="replace").decode()
    return text if text.endswith("\n") else text + "\n"


class SourceFile:
    """One text. Its `name` is the same on every machine, and the user knows it by `label`."""

    def __init__(self, name: str, text: str, label: str, folder: str | None = None) -> None:
        self.name, self.text, self.label, self.folder = name, text, label, folder
        self.alias = "./" + name  # For the compiler, where a bare name would hide CUDA's header.
        self.may_be_skimmed = False  # In a large library, only the directives are read at first.
        self.is_for_nvrtc = False  # Its library provides for NVRTC, and needs no help.

    @functools.cached_property
    def tokens(self) -> SourceTokens:
        return tokenize(self.text)

    @functools.cached_property
    def directives(self) -> SourceTokens:
        return directives(self.text)

    @functools.cached_property
    def requests(self) -> list[re.Match[str]]:
        """Every literal `#include` and `__has_include`, whether or not an `#if` selects it."""
        patterns = (_REQUEST, _TEST) if self._has_tests else (_REQUEST,)
        return [match for pattern in patterns for match in re.finditer(pattern, self.text)]

    @functools.cached_property
    def _has_tests(self) -> bool:
        return "__has_include" in self.text  # This is quicker than any pattern.

    @property
    def has_computed_tests(self) -> bool:
        """Whether it has `__has_include` of a macro."""
        return self._has_tests and bool(re.search(_COMPUTED_TEST, self.text))

    @functools.cached_property
    def computed(self) -> list[tuple[int, str, str]]:
        """The offset, the text and the operand of every other `#include`, selected or not."""
        literal = {request.start() for request in self.requests}
        if all(match.start() in literal for match in re.finditer(_INCLUDE, self.text)):
            return []
        return [
            (start, token, token[match.end() :])
            for token, start in zip(
                *(self.directives if self.may_be_skimmed else self.tokens), strict=True
            )
            if token[0] == "#" and (match := re.match(_INCLUDE, token)) and start not in literal
        ]

    @functools.cached_property
    def has_unfollowed_requests(self) -> bool:
        return self.has_computed_tests or any(re.search(p, self.text) for p in _UNFOLLOWED)

    @functools.cached_property
    def _line_starts(self) -> list[int]:
        return [0, *(match.end() for match in re.finditer("\n", self.text))]

    def token_at(self, offset: int) -> str:
        return self.tokens.texts[bisect.bisect_left(self.tokens.starts, offset)]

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
        self.folders = home + [f for f in folders if f not in home]
        self._given_folders = list(folders)
        self._headers = {os.path.normpath(name): value for name, value in headers.items()}
        self._files: dict[str, SourceFile] = {}
        self._names: set[str] = set()
        self._resolved: dict[tuple[str | None, str], SourceFile | str | None] = {}
        self._size = 0
        self._lock = threading.RLock()
        self.main = self._add_path(path, text) if path else self._add("", INLINE_NAME, text, "")
        self._mark_libraries(self.reach([self.main]))

    def _mark_libraries(self, files: Sequence[SourceFile]) -> None:
        """Marks the files of each large library, such as `cute/`."""
        found: dict[str, list[SourceFile]] = {}
        for file in files:
            for folder in self._given_folders:
                top, slash, _ = file.label.removeprefix(folder + "/").partition("/")
                if top and slash and file.label.startswith(folder + "/"):
                    found.setdefault(f"{folder}/{top}", []).append(file)
                    break
        for group in found.values():
            if self.main not in group and sum(len(file.text) for file in group) > _LIBRARY_BYTES:
                is_for_nvrtc = all(any(m in file.text for file in group) for m in _NVRTC_MARKS)
                for file in group:
                    file.is_for_nvrtc = is_for_nvrtc
                    file.may_be_skimmed = is_for_nvrtc or not _is_of_a_program(file)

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
        for folder in self._places(beside, name, substitute is not None):
            path = os.path.join(folder, name)
            if os.path.isabs(path) and (real := self.disk.find(path)):
                return self._files.get(real) or self._add_path(path, read(path, self.disk))
        return substitute

    def _places(self, beside: str | None, name: str, is_replaced: bool) -> list[str]:
        """The folders to search, in nvcc's order, and then the source's own as a courtesy."""
        if name.startswith(("pybind11/", "Python.h")):
            return []
        folders = self._given_folders
        if is_replaced:  # The C library's own headers are for the host.
            folders = [f for f in folders if not self.disk.find(f + "/features.h")]
        if self.toolkits and (is_replaced or re.fullmatch(_OF_A_TOOLKIT, name)):
            folders = [f for f in folders if f not in self.toolkits]
        folders = [beside or "", *folders]
        is_known = is_replaced or name in _CUDA_NAMES
        if self.main.folder and (not is_known or beside == ""):
            folders.append(self.main.folder)
        if standins.is_pytorch(name):
            return [
                folder
                for folder in folders
                if not any(self.disk.find(f"{folder}/{mark}") for mark in _IN_PYTORCHS_FOLDER)
            ]
        return folders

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


def _is_of_a_program(file: SourceFile) -> bool:
    headers = (request["header"][1:-1] for request in file.requests)
    return any(map(standins.is_pytorch, headers)) or "__global__" in file.text


def check_depth(depth: int, file: SourceFile) -> None:
    """Refuses a chain of includes that has reached `file` at `depth`."""
    if depth > MAX_INCLUDE_DEPTH:
        raise CompileError(
            f"Includes nest deeper than the limit of {MAX_INCLUDE_DEPTH} at "
            f"{file.label or file.name}. If headers include each other, add `#pragma once`."
        )
