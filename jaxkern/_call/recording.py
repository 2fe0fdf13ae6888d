"""Decides whether to use XLA's record stage, in which a launch is a node of a CUDA graph.

Its interface is experimental, and changes with each release. A misread one could lose the order of
two kernels, so it is used only in releases on which the tests and the fuzzers have run on a GPU.
"""

from __future__ import annotations

import sys
from typing import Any

import jax
import jaxlib

from jaxkern._target.options import flag

RELEASES = ("0.11.2", "0.12.1")
FILLER = "jaxkern_filler"

_PLUGINS = ("jax_cuda13_plugin.version", "jax_cuda12_plugin.version")  # jaxlib has loaded these.
_started = False


def start(native: Any, target: str) -> bool:
    """Registers `target` with its record stage, and `FILLER`. False if XLA has no such stage."""
    global _started
    jax.ffi.register_ffi_target("jaxkern_introduction", native.introduce, "CUDA")
    _started = native.register_recording(target, FILLER)
    return _started


def is_on() -> bool:
    """Once the handlers are registered."""
    return _started


def obstacle() -> str | None:
    """What rules the record stage out, once JAX's GPU backend is up."""
    if flag("JAXKERN_RECORD") is False:
        return "JAXKERN_RECORD is 0"
    # XLA's GPU runtime is in the plugin, which JAX also loads beside another release's jaxlib.
    plugins = {sys.modules[name].__version__ for name in _PLUGINS if name in sys.modules}
    if jaxlib.__version__ not in RELEASES or plugins != {jaxlib.__version__}:
        return f"the record stage takes jaxlib and its GPU plugin at {' or '.join(RELEASES)}"
    return None
