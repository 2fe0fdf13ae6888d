"""`jaxkern compile`: all the kernels of a file in one image."""

from __future__ import annotations

import sys
from collections.abc import Sequence
from pathlib import Path

from jaxkern._arch import real_arch
from jaxkern._compile import build, probe
from jaxkern._compile.program import SourceProgram
from jaxkern._compile.unit import SourceFunction, SourceUnit, from_file
from jaxkern._errors import CompileError
from jaxkern._module import module_of
from jaxkern._target.device import device
from jaxkern._target.options import current
from jaxkern._toolchain import tile, undefined


def run(
    path: str, output: str | None, kind: str | None, names: Sequence[str], flags: Sequence[str]
) -> None:
    suffix = Path(output or "").suffix
    if suffix == ".fatbin":
        raise CompileError("jaxkern writes a cubin or PTX. NVIDIA's fatbinary bundles several.")
    is_virtual = (current().arch or "").startswith("compute")
    is_implied = suffix == ".ptx" or (is_virtual and suffix != ".cubin")
    as_ptx = kind == "ptx" if kind else is_implied
    target = Path(output or Path(path).stem + (".ptx" if as_ptx else ".cubin"))
    unit, arch = from_file(path, options=flags), target_arch()
    if target.exists() and target.samefile(path):
        raise CompileError(f"The output {target} would overwrite the source. Name another.")
    functions, templates = kernels(unit, arch, names)
    for name in templates:
        note = f"{name} is a template or overloaded: only what the file instantiates is compiled."
        print(f"{note} Choose others with --kernel '{name}<...>'.", file=sys.stderr)
    image = whole(unit, arch, functions, templates, as_ptx)
    target.write_bytes(image)
    print(f"Wrote {target}: {'PTX' if as_ptx else 'a cubin'} for {arch}, {len(image):,} bytes")


def target_arch() -> str:
    """A named architecture starts no backend."""
    return real_arch(current().arch or device().arch)


def kernels(
    unit: SourceUnit, arch: str, names: Sequence[str]
) -> tuple[list[SourceFunction], list[str]]:
    """The kernels of those names, or else all; and apart, the names of templates and overloads."""
    functions, open_ended = [], []
    for name in names or unit.source.scan(arch).functions:
        module_of(unit)[name]  # It explains an unknown name.
        function = unit.function(name)
        assert function is not None
        if names and not function.is_kernel:
            raise CompileError(f"{name} is a __device__ function, not a kernel.")
        if function.is_kernel and function.is_only_declared:
            if names:
                raise undefined.kernel(name)
            continue  # as a header declares the kernels of other files
        open_slots = ((function.head and function.head.template) or ())[len(function.arguments) :]
        if names and any(slot.default is None and not slot.is_pack for slot in open_slots):
            example = f"--kernel '{function.name}<...>'"
            raise CompileError(f"{name} is a template. Give all its arguments, as in {example}.")
        if names or (function.is_kernel and function.head and not function.head.template):
            functions.append(function)
        elif function.is_kernel:
            open_ended.append(name)
    if not functions and not open_ended:
        whole(unit, arch, [], [], as_ptx=True)  # A faulty file has more to say.
    return functions, open_ended


def whole(
    unit: SourceUnit,
    arch: str,
    functions: Sequence[SourceFunction],
    others: Sequence[str],
    as_ptx: bool,
) -> bytes:
    """The image of `functions`, and of what the source itself instantiates of `others`."""
    tiled = [function.name for function in functions if function.is_tile]
    if tiled and (as_ptx or len(tiled) < len(functions)):
        raise CompileError(
            f"{tiled[0]} is a Tile kernel, which has no PTX and shares a cubin only with its like."
            "\n  Write a cubin, and choose its kernels with --kernel."
        )
    if tiled and (flags := unit.source.flags.ptxas):
        raise CompileError(
            f"{tiled[0]} is a Tile kernel, whose assembler does not take {flags[0]}."
        )
    assembler = tile.assembler() if tiled else None
    expressions = [function.expression for function in functions]
    variables = unit.source.scan(arch).variables
    program = SourceProgram(unit.source, arch, " ".join((*expressions, *others, *variables)))
    for found in list(program.pruner.dropped):
        if found.is_instantiation and found.is_kernel and found.name in map(_last, others):
            del program.pruner.dropped[found]
    outputs = ["TileIR"] if tiled else ["PTX", "CUBIN"]
    result = program.require(f"compile {unit.source.tree.main.label}", expressions, outputs)
    if log := program.log(result):
        print(log, file=sys.stderr)
    if assembler:
        return tile.assemble(assembler, result.outputs["TileIR"], arch, tiled[0])[0]
    ptx = probe.strip(result.ptx)
    if ".entry" not in ptx:
        raise CompileError(
            f"{unit.source.tree.main.label} gives no kernel.\n"
            "  It needs a __global__ function, or an instance of one that is a template."
        )
    build.check_defined(program, ptx, dict(zip(expressions, result.names, strict=True)))
    return ptx.encode() if as_ptx else result.outputs["CUBIN"]


def _last(name: str) -> str:
    return name.rpartition("::")[2]
