"""Compares what ptxas makes of PTX, and of the same PTX once it is parsed and printed."""

import io

from elftools.elf.elffile import ELFFile

from jaxkern._ptx import verify
from jaxkern._ptx.parser import parse
from jaxkern._ptx.printer import to_text
from jaxkern._toolchain.ptxas import assemble

ARCHES = ("sm_80", "sm_90a", "sm_100")
_KEPT = (".text", ".nv.constant", ".nv.global", ".nv.shared", ".nv.info")


def _sections(ptx, arch):
    """The instructions, the data and the resources. The rest holds names and debug information."""
    sections = ELFFile(io.BytesIO(assemble(ptx, arch))).iter_sections()
    return sorted((s.name, s.data()) for s in sections if s.name.startswith(_KEPT))


def differences(ptx, arch):
    """The faults that the verifier finds, and the names of the sections that differ."""
    module = parse(ptx)
    original, printed = _sections(ptx, arch), _sections(to_text(module), arch)
    return verify.faults(module) + sorted({name for name, _ in set(original) ^ set(printed)})
