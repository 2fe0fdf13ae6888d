"""`jaxkern inspect`: the kernels of a source or a binary, and what each needs."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from jaxkern._arch import capability_of, real_arch
from jaxkern._binary import cubin
from jaxkern._binary.images import Image, ImageFile
from jaxkern._cli import compiling
from jaxkern._compile.unit import from_file
from jaxkern._errors import ArgumentError, ToolchainError
from jaxkern._source.mangling import demangle, is_internal
from jaxkern._target.options import current
from jaxkern._toolchain import nvrtc
from jaxkern._toolchain.ptxas import assemble
from jaxkern._types import Parameter

_SOURCES = (".cu", ".cuh", ".h", ".hpp", ".cc", ".cpp")


def run(path: str, arch: str | None, names: Sequence[str], flags: Sequence[str]) -> None:
    if Path(path).suffix in _SOURCES:
        _show_source(path, names, flags)
    elif names or flags:
        raise ArgumentError(f"{path} is not source, so it takes no {(*flags, '--kernel')[0]}.")
    else:
        images = ImageFile(Path(path)).images
        if arch and not any(image.runs_on(capability_of(arch)) for image in images):
            held = ", ".join(image.arch for image in images)
            raise ArgumentError(f"{path} holds code for {held}, which cannot run on {arch}.")
        for image in images:
            _show_image(image)


def _show_source(path: str, names: Sequence[str], flags: Sequence[str]) -> None:
    unit, arch = from_file(path, options=flags), compiling.target_arch()
    functions, others = compiling.kernels(unit, arch, names)
    print(f"Source, compiled for {arch}")
    for function in functions:
        compiled = function.compile(arch)
        assert compiled.cubin is not None
        entry = cubin.read(compiled.cubin, compiled.name).kernels[compiled.symbol]
        _show_kernel(compiled.name, compiled.symbol, compiled.signature, entry)
    for name in others:
        print(f"  {name}: a template or overloaded; name an instance with --kernel '{name}<...>'")


def _show_image(image: Image) -> None:
    code = image.machine_code
    if image.ptx is None:
        print(f"Cubin for {image.arch}")
    else:
        oldest = min(nvrtc.supported_architectures())
        arch = current().arch or (image.arch if image.capability >= oldest else f"sm_{oldest}")
        if not image.runs_on(capability_of(arch)):  # Another member of the fatbin serves it.
            arch = image.arch
        title = "PTX {}.{} for {}".format(*image.ptx_version, image.arch)
        try:
            code = cubin.read(assemble(image.ptx, real_arch(arch), image.ptxas_options), title)
            print(f"{title}, assembled for {code.arch}")
        except ToolchainError as error:
            print(f"{title}, not assembled: {error}")
    for symbol, signature in sorted(image.kernels.items()):
        _show_kernel(str(demangle(symbol)), symbol, signature, code and code.kernels[symbol])
    for symbol, size in sorted(image.variables.items()):
        if not is_internal(symbol):
            print(f"  variable {demangle(symbol)}: {size} bytes")


def _show_kernel(
    name: str, symbol: str, signature: Sequence[Parameter], entry: cubin.CubinKernel | None
) -> None:
    print(f"  {name}({', '.join(map(repr, signature))})")
    facts: dict[str, object] = {"symbol": symbol if symbol != name else None}
    if entry:
        facts |= {
            "registers": entry.registers,
            "shared memory": f"{entry.bounds.static_shared} bytes",
            "most threads": entry.bounds.max_threads,
            "required block": None if entry.tile else entry.bounds.required_block,
            "required cluster": None if entry.tile else entry.bounds.required_cluster,
            "language": "CUDA Tile" if entry.tile else None,
        }
    for what, value in facts.items():
        if value is not None:
            print(f"    {what}: {value}")
