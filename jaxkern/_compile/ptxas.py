"""Assembles PTX with ptxas, which gives the machine code that NVRTC itself would."""

from __future__ import annotations

import os
import re
from collections.abc import Sequence

from jaxkern._compile import cache, toolchain, tools
from jaxkern._errors import CompileError, ToolchainError


def assemble(ptx: str, arch: str, options: Sequence[str] = ()) -> bytes:
    """The cubin of `ptx` for an `arch` such as "sm_90a"."""
    program = toolchain.program("ptxas")
    entry = re.search(r"\.entry\s+([\w$]+)", ptx)
    label = f"{entry[1] if entry else 'ptx'}-{arch}"
    name = cache.entry_name(label, "cubin", ptx, arch, tuple(options), os.path.getsize(program))
    return cache.fetch(name, lambda: _run(program, ptx, arch, options))


def _run(program: str, ptx: str, arch: str, options: Sequence[str]) -> bytes:
    cubin, log = tools.make_cubin([program, f"-arch={arch}", *options], "kernel.ptx", ptx.encode())
    if cubin is not None:
        return cubin
    if "Unsupported .version" in log or "is not defined for option 'gpu-name'" in log:
        raise ToolchainError(
            f"{program} is too old for this PTX or for {arch}:\n{log}\n"
            f"Run: pip install --upgrade {toolchain.wheel('nvcc')}"
        )
    raise CompileError(f"ptxas could not assemble the PTX for {arch}:\n{log}")
