"""Runs the toolkit's assemblers. ptxas gives the machine code that NVRTC itself would."""

from __future__ import annotations

import os
import re
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from jaxkern._arch import capability_of
from jaxkern._errors import CompileError, ToolchainError
from jaxkern._toolchain import cache, fingerprints, nvrtc, toolkit, undefined


def assemble(ptx: str, arch: str, options: Sequence[str] = ()) -> bytes:
    """The cubin of `ptx` for an `arch` such as "sm_90a"."""
    program = toolkit.program("ptxas")
    entry = re.search(r"\.entry\s+([\w$]+)", ptx)
    label = f"{entry[1] if entry else 'ptx'}-{arch}"
    files = (fingerprints.of_binary(program), *fingerprints.of_options(options))
    name = cache.entry_name(label, "cubin", ptx, arch, tuple(options), *files)
    return cache.fetch(name, lambda: _run(program, ptx, arch, options))


def _run(program: str, ptx: str, arch: str, options: Sequence[str]) -> bytes:
    cubin, log = make_cubin([program, f"-arch={arch}", *options], "kernel.ptx", ptx.encode())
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


def run_program(command: Sequence[str], folder: str | None = None) -> tuple[int, str]:
    """The exit status of a command, and all that it printed."""
    # These would send tileiras to another toolkit for its ptxas and NVVM.
    misleading = ("CUDA_HOME", "CUDA_PATH", "CUDA_ROOT")
    env = {name: value for name, value in os.environ.items() if name not in misleading}
    result = subprocess.run(command, cwd=folder, env=env, capture_output=True, check=False)
    return result.returncode, (result.stderr + result.stdout).decode(errors="replace").strip()


def make_cubin(command: Sequence[str], name: str, code: bytes) -> tuple[bytes | None, str]:
    """What an assembler makes of `code` in a file of that name, or None; and its log."""
    try:
        with tempfile.TemporaryDirectory(prefix="jaxkern-") as folder:
            Path(folder, name).write_bytes(code)
            status, log = run_program([*command, name, "-o", "kernel.cubin"], folder)
            if status:
                return None, log or f"{Path(command[0]).name} ended with status {status}."
            return Path(folder, "kernel.cubin").read_bytes(), log
    except OSError as error:
        raise ToolchainError(
            f"Cannot run {command[0]}: {error}. It needs a temporary folder with space; set TMPDIR."
        ) from error
