"""Assembles PTX with ptxas, which gives the machine code that NVRTC itself would."""

from __future__ import annotations

import re
from collections.abc import Sequence

from jaxkern._arch import capability_of
from jaxkern._errors import CompileError, ToolchainError
from jaxkern._toolchain import cache, fingerprints, nvrtc, toolkit, tools, undefined


def assemble(ptx: str, arch: str, options: Sequence[str] = ()) -> bytes:
    """The cubin of `ptx` for an `arch` such as "sm_90a"."""
    program = toolkit.program("ptxas")
    entry = re.search(r"\.entry\s+([\w$]+)", ptx)
    label = f"{entry[1] if entry else 'ptx'}-{arch}"
    files = (fingerprints.of_binary(program), *fingerprints.of_options(options))
    name = cache.entry_name(label, "cubin", ptx, arch, tuple(options), *files)
    return cache.fetch(name, lambda: _run(program, ptx, arch, options))


def _run(program: str, ptx: str, arch: str, options: Sequence[str]) -> bytes:
    cubin, log = tools.make_cubin([program, f"-arch={arch}", *options], "kernel.ptx", ptx.encode())
    if cubin is not None:
        return cubin
    if "Unsupported .version" in log:
        raise ToolchainError(
            f"{program} is too old for this PTX:\n{log}\n{toolkit.advise_upgrade()}\n"
            "Or build the PTX with an older CUDA, or load a cubin."
        )
    if "is not defined for option 'gpu-name'" in log:
        advice = toolkit.advise_on_target(capability_of(arch), nvrtc.supported_architectures())
        raise ToolchainError(f"{program} does not know {arch}.\n{advice}")
    if unresolved := undefined.in_log(log, undefined.IN_IMAGE):
        raise unresolved
    raise CompileError(f"ptxas could not assemble the PTX for {arch}:\n{log}")
