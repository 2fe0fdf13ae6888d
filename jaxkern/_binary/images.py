"""The cubins and the PTX of a file, and the choice among them that the driver would make."""

from __future__ import annotations

import os
import re
from collections.abc import Mapping, Sequence
from typing import NamedTuple

from jaxkern._arch import architecture, capability_of
from jaxkern._binary import cubin, fatbin
from jaxkern._binary.unit import BinaryCode, undeclared
from jaxkern._compile.base import Compiled
from jaxkern._errors import ArgumentError, CompileError, MissingFileError
from jaxkern._ptx import ir
from jaxkern._ptx.parser import parse
from jaxkern._source.files import decode, with_unix_lines
from jaxkern._toolchain import toolkit, undefined
from jaxkern._toolchain.ptxas import assemble
from jaxkern._types import Parameter

_HOSTS = {"x86_64": "x64", "aarch64": "AArch64"}  # as pyelftools names them
_PTX_DTYPES = {"f32": "float32", "f64": "float64"} | {
    f"{sign}{bits}": f"int{bits}" for sign in "su" for bits in (32, 64)
}


class Image(NamedTuple):
    """Machine code or PTX. Kernels and variables go by their symbols; variables have a size."""

    arch: str  # "sm_90a" or, for PTX, "compute_90a"
    kernels: dict[str, tuple[Parameter, ...]]
    variables: dict[str, int]
    machine_code: cubin.Cubin | None = None
    ptx: str | None = None
    ptx_version: tuple[int, int] = (0, 0)
    ptxas_options: tuple[str, ...] = ()

    @property
    def capability(self) -> int:
        return capability_of(self.arch)

    def runs_on(self, gpu: int) -> bool:
        if self.arch.endswith("a"):
            return gpu == self.capability
        if self.ptx is None and architecture(self.capability).is_tegra:
            return gpu == self.capability
        is_portable = self.ptx is not None and not self.arch.endswith("f")
        return gpu >= self.capability and (is_portable or gpu // 10 == self.capability // 10)


class ImageFile(BinaryCode):
    """A cubin, a fatbin or PTX, read and checked at once. Errors call it `label`, if given."""

    def __init__(self, source: object, label: str | None = None) -> None:
        own_label, data = _contents(source)
        self.label, self.data = label or own_label, data
        if data.startswith(fatbin.MAGIC):
            members = fatbin.members(data, self.label)
            images = [_image(f"A member of {self.label}", *member) for member in members]
        else:
            images = [_image(self.label, data)]
        if not images:
            raise CompileError(
                f"{self.label} is a fatbin with neither a cubin nor PTX.\n"
                "  Build it with -gencode arch=compute_90,code=sm_90 or the like."
            )
        self.images = sorted(images, key=lambda image: (image.capability, image.arch))
        # PTX comes last, since it shows more of the parameters' types.
        by_detail = sorted(self.images, key=lambda image: image.ptx is not None)
        self.kernels = {name: each for image in by_detail for name, each in image.kernels.items()}

    def build(self, symbol: str, arch: str) -> tuple[Compiled, Mapping[str, int]]:
        images = [image for image in self.images if symbol in image.kernels]
        if arch.startswith("compute"):
            image, with_ptx = _for_interpreter(images)
            arch = max(arch, image.arch.replace("sm", "compute"), key=capability_of)
        else:
            image, with_ptx = self._for_gpu(images, arch)
            if not image.arch[-1].isdigit():  # Such PTX assembles only for a specific target.
                arch = f"sm_{capability_of(arch)}a"
        if image.ptx:
            undefined.check(image.ptx, [symbol], undefined.IN_IMAGE)
        code = image.machine_code
        data = code.data if code else None
        if image.ptx and arch.startswith("sm"):
            data = assemble(image.ptx, arch, image.ptxas_options)
        compiled = Compiled(
            name=symbol,
            symbol=symbol,
            arch=arch,
            signature=(with_ptx or image).kernels[symbol],
            ptx=with_ptx.ptx if with_ptx else None,
            cubin=data,
            ptxas_options=(with_ptx or image).ptxas_options,
            assumes_aligned=True,  # Its source may have, which PTX would not show.
            tile=code is not None and code.kernels[symbol].tile,
        )
        return compiled, image.variables

    def _for_gpu(self, images: Sequence[Image], arch: str) -> tuple[Image, Image | None]:
        """The image to launch, and the PTX that is the same program, for rewriting."""
        fitting = [image for image in images if image.runs_on(capability_of(arch))]
        if not fitting:
            raise CompileError(
                f"{self.label} holds this kernel for {', '.join(i.arch for i in images)}, which "
                f"cannot run on {arch}.\n  Build it with nvcc -arch={arch}, or name its own target "
                "with jk.options(arch=...) to export it."
            )
        # Only newer drivers run another GPU's cubin on a Tegra, so there PTX comes before it.
        gpu = capability_of(arch)
        is_tegra = architecture(gpu).is_tegra
        sure = [i for i in fitting if i.ptx or not is_tegra or i.capability == gpu]
        best = max(reversed(sure or fitting), key=lambda image: image.ptx is None)
        if (code := best.machine_code) is None:
            return best, best
        if code.host_machine not in (None, _HOSTS.get(os.uname().machine)):
            raise CompileError(
                f"{self.label} holds host code for {code.host_machine}, but this machine is "
                f"{os.uname().machine}.\n  Build it on a machine of this kind."
            )
        return best, next((image for image in fitting if _is_origin(image, code)), None)


def _for_interpreter(images: Sequence[Image]) -> tuple[Image, Image | None]:
    """The oldest PTX, which has the fewest special instructions. A cubin can only be inspected."""
    with_ptx = next((image for image in images if image.ptx), None)
    return with_ptx or images[-1], with_ptx


def _is_origin(image: Image, code: cubin.Cubin) -> bool:
    """PTX for another architecture may have taken other branches on `__CUDA_ARCH__`."""
    if image.arch != f"compute_{code.virtual}{'a' * code.arch.endswith('a')}":
        return False
    major, minor = toolkit.nvrtc().version  # CUDA 13.2 assembles PTX up to 9.2.
    return image.ptx_version <= (major - 4, minor)


def _contents(source: object) -> tuple[str, bytes]:
    """A name for errors, and the bytes."""
    if isinstance(source, bytes | bytearray | memoryview):
        return "The image", bytes(source)
    if isinstance(source, str) and re.search(r"[\n{]", source):
        return "The text", source.encode(errors="replace")
    if not isinstance(source, str | os.PathLike):
        raise ArgumentError(
            "jk.load takes the path or the bytes of a cubin, a fatbin or PTX, but got "
            f"{type(source).__name__}."
        )
    path = os.path.expanduser(os.fsdecode(source))
    try:
        with open(path, "rb") as stream:
            return path, stream.read()
    except (OSError, ValueError) as error:
        kind = MissingFileError if isinstance(error, FileNotFoundError) else CompileError
        raise kind(
            f"Cannot read {path:.300}: {getattr(error, 'strerror', error)}.\n"
            "  Give the path of a cubin, a fatbin or PTX."
        ) from None


def _image(label: str, data: bytes, ptxas_options: tuple[str, ...] = ()) -> Image:
    if data.startswith(cubin.MAGIC):
        code = cubin.read(data, label)
        kernels = {s: undeclared(s, entry.parameter_sizes) for s, entry in code.kernels.items()}
        return Image(code.arch, kernels, code.variables, code)
    text = with_unix_lines(decode(data)).strip("\0\ufeff")
    if "\0" in text or not re.search(r"^[ \t]*\.version\s", text, re.MULTILINE):
        if "__global__" in text:
            problem = "It looks like CUDA C++, which jk.Module and jk.Module.from_file take."
        else:
            problem = f"It starts with {data[:16]!r}." if data else "It is empty."
        raise CompileError(f"{label} is not a cubin, a fatbin or PTX.\n  {problem}")
    try:
        return _ptx_image(text, parse(text), ptxas_options)
    except CompileError as error:
        raise CompileError(f"{label} is truncated or faulty PTX. {error}") from None


def _ptx_image(text: str, module: ir.Module, options: tuple[str, ...]) -> Image:
    targets = [name for name in module.target if re.fullmatch(r"(sm|compute)_\d+[af]?", name)]
    if not targets or module.address_size != 64:
        raise CompileError("It needs a .target such as sm_80, and .address_size 64.")
    kernels = {
        symbol: undeclared(
            symbol,
            [parameter.size for parameter in entry.parameters],
            [None if p.shape else _PTX_DTYPES.get(p.type) for p in entry.parameters],
        )
        for symbol, entry in module.functions.items()
        if entry.is_entry and entry.blocks
    }
    variables = {
        symbol: variable.size
        for symbol, variable in module.variables.items()
        if variable.space in ("global", "const") and variable.linkage != "extern"
    }
    arch = targets[0].replace("sm", "compute")
    return Image(arch, kernels, variables, None, text, module.version, options)
