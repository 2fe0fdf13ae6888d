"""Runs the toolkit's programs."""

from __future__ import annotations

import os
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from jaxkern._errors import ToolchainError


def call(command: Sequence[str], folder: str | None = None) -> tuple[int, str]:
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
            status, log = call([*command, name, "-o", "kernel.cubin"], folder)
            if status:
                return None, log or f"{Path(command[0]).name} ended with status {status}."
            return Path(folder, "kernel.cubin").read_bytes(), log
    except OSError as error:
        raise ToolchainError(
            f"Cannot run {command[0]}: {error}. It needs a temporary folder with space; set TMPDIR."
        ) from error
