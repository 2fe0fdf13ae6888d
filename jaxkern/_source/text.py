"""Turns files, as people save them, into plain text, and states how much of it is accepted."""

from __future__ import annotations

import codecs
import contextlib
import re

from jaxkern._errors import CompileError

MAX_SOURCE_BYTES = 64 << 20
"""For a source and its own headers together."""

MAX_INCLUDE_DEPTH = 200

_BYTE_ORDER_MARKS = (
    (codecs.BOM_UTF32_LE, "utf-32"),
    (codecs.BOM_UTF32_BE, "utf-32"),
    (codecs.BOM_UTF16_LE, "utf-16"),
    (codecs.BOM_UTF16_BE, "utf-16"),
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
