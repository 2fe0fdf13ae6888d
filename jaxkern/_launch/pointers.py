"""The stand-in image of a kernel that is only a function pointer."""

from __future__ import annotations

import os
import struct

from jaxkern._compile.base import Compiled

_PROCESS = os.urandom(16)


def pointer_image(compiled: Compiled) -> bytes:
    """The address, and a mark of this process.

    Only its hash enters the HLO, so no other process can hit it in the persistent cache, and a
    serialised executable fails to find it elsewhere.
    """
    return struct.pack("<Q", compiled.pointer) + _PROCESS
