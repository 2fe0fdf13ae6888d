"""The toolchain of CUDA Tile C++: NVRTC makes Tile IR, and tileiras makes machine code of that.

The driver could do the second step, but only one as new as the compiler.
"""

from __future__ import annotations

import contextlib
import glob
import os
import re
from collections.abc import Iterable

from jaxkern._errors import CompileError, ToolchainError
from jaxkern._source.files import SourceFile
from jaxkern._source.scan import Scan
from jaxkern._toolchain import fingerprints, nvrtc, toolkit
from jaxkern._toolchain.flags import Flags

HEADER = "cuda_tile.h"

_OLDEST = (13, 3)
_OPTION = "--enable-tile"
_INSTALL = (
    "Install jaxkern's extra `tile`, or run: pip install --upgrade 'cuda-bindings>=13,<14' "
    "'cuda-toolkit[nvrtc,tileiras,nvcc,nvvm,nvjitlink,cudart,crt,cccl]>=13.3,<14'\n"
    "  That does not go with the extra `cuda12`, or with a PyTorch that pins an older CUDA. Then "
    "compile in another environment, and run the result here through jk.load or jax.export, on a "
    "driver for CUDA 13."
)
_TRIVIAL = "__tile_global__ void trivial(float* x) { *x = 1; }"

# Enough for the ordinary kernels of a source to compile where its Tile kernels cannot.
_STAND_IN = """
#undef __tile__
#define __tile__ __device__
#undef __tile_global__
#define __tile_global__ __global__
namespace cuda { namespace tiles { inline namespace literals {} } }
"""


def with_dialect(flags: Flags, files: Iterable[SourceFile]) -> Flags:
    """The flags with C++20 in place of the default, for a source that mentions Tile."""
    mentions = any(HEADER in file.text or "__tile_global__" in file.text for file in files)
    if mentions and flags.nvrtc[0] == "--std=c++17":
        return flags._replace(nvrtc=("--std=c++20", *flags.nvrtc[1:]))
    return flags


def is_used(scan: Scan) -> bool:
    return HEADER in scan.stream.foreign or "__tile_global__" in scan.stream.texts


def support() -> tuple[tuple[str, ...], dict[str, str]]:
    """The options and headers with which NVRTC reads a source that has Tile code."""
    return ((), {HEADER: _STAND_IN}) if too_old() else ((_OPTION,), {})


def too_old() -> str | None:
    """Which of the parts that read Tile C++ is too old for it, if any."""
    versions = {
        f"NVRTC at {toolkit.nvrtc().path}": toolkit.nvrtc().version,
        # Older ones crash the compiler, and this process with it.
        "the runtime's headers": toolkit.headers().version or _OLDEST,
    }
    old = [f"{part}: {_spell(version)}" for part, version in versions.items() if version < _OLDEST]
    return "; ".join(old) or None


def unusable(subject: str, problem: str) -> ToolchainError:
    return ToolchainError(
        f"{subject} needs NVRTC and tileiras of one CUDA version, {_spell(_OLDEST)} or later, but "
        f"{problem}\n  {_INSTALL}"
    )


def assembler(subject: str = "CUDA Tile C++") -> str:
    """The path of tileiras. Raises unless all else that a Tile kernel needs is there too."""
    if old := too_old():
        raise unusable(subject, f"found {old}.")
    try:
        return toolkit.program("tileiras")
    except ToolchainError:
        raise unusable(subject, "tileiras is not in the wheels, the toolkit or on PATH.") from None


def identity(program: str) -> list[str]:
    """Tells apart the builds of tileiras, and of the ptxas and the libraries that it uses."""
    root = glob.escape(os.path.dirname(os.path.dirname(os.path.realpath(program))))
    patterns = ("lib*/libnvvm.so*", "nvvm/lib*/libnvvm.so*", "lib*/libnvJitLink.so*")
    libraries = [path for each in patterns for path in sorted(glob.glob(f"{root}/{each}"))]
    return [fingerprints.of_binary(path) for path in (program, _ptxas_of(program), *libraries)]


def assemble(program: str, ir: bytes, arch: str, name: str) -> tuple[bytes, str]:
    """The cubin of the kernel `name` for an `arch` such as "sm_90a", and the warnings."""
    cubin, log = _run(program, ir, arch)
    if cubin is not None:
        return cubin, log
    _check_health(program, f"The Tile kernel {name}")
    raise _rejected(name, arch, log)


def _run(program: str, ir: bytes, arch: str) -> tuple[bytes | None, str]:
    from jaxkern._toolchain.ptxas import make_cubin  # Every compilation imports this module.

    target = f"--gpu-name={arch.rstrip('af')}"  # It always uses all that an architecture has.
    cubin, log = make_cubin([program, target], "kernel.tilebc", ir)
    return cubin, log.replace(f'"{os.getcwd()}/', '"')


def _check_health(program: str, subject: str) -> None:
    """Raises if the fault may be the toolchain's, since tileiras seldom says whose it is."""
    parts = {path: _version_of(path) for path in (program, _ptxas_of(program))}
    result = nvrtc.run(_TRIVIAL, {}, ["--std=c++20", _OPTION], [], ["TileIR"])
    cubin, log = _run(program, result.outputs.get("TileIR", b""), "sm_90")
    own, ptxas = parts.values()
    if cubin is None or (own != ptxas and ptxas is not None):
        parts = {toolkit.nvrtc().path: toolkit.nvrtc().version, **parts}
        found = "".join(f"\n    {_spell(version)}: {path}" for path, version in parts.items())
        said = f'\n  Of a trivial kernel, tileiras says "{log}".' if cubin is None else ""
        raise unusable(subject, f"these, with their NVVM, do not work together:{found}{said}")


def _rejected(name: str, arch: str, log: str) -> CompileError:
    advice = (
        "The usual cause, which it does not report, is tiles that need more shared memory than a "
        "block can have. Use smaller tiles."
    )
    if "--gpu-name" in log:
        advice = "Tile kernels need sm_80 or later, and a tileiras that knows the target."
    return CompileError(f"tileiras cannot compile {name} for {arch}.\n{log}\n{advice}")


def _ptxas_of(program: str) -> str:
    return os.path.join(os.path.dirname(os.path.realpath(program)), "ptxas")


def _version_of(program: str) -> tuple[int, ...] | None:
    from jaxkern._toolchain.ptxas import run_program

    with contextlib.suppress(OSError):
        return _version(run_program([program, "--version"])[1].partition("release ")[2]) or None
    return None


def _version(text: str) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", text)[:2]))


def _spell(version: tuple[int, ...] | None) -> str:
    return ".".join(map(str, version)) if version else "unknown"
