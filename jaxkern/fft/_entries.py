"""The entry points that cuFFT links, and the block from which they take their arguments."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from jaxkern._call import partition
from jaxkern._call.layout import Layout
from jaxkern._compile.unit import SourceFunction, from_text
from jaxkern._source.declarations import Category
from jaxkern._types import Kind
from jaxkern.fft import _source
from jaxkern.fft._source import INLINE, spell
from jaxkern.fft._spec import Spec
from jaxkern.fft._transform import Callback

_KINDS = {
    "float32": "Real",
    "float64": "DoubleReal",
    "complex64": "Complex",
    "complex128": "DoubleComplex",
}
_WORDS = {1: "unsigned char", 2: "unsigned short", 4: "unsigned", 8: "jk_u64", 16: "ulonglong2"}


@dataclass(frozen=True)
class End:
    """A callback whose buffers are those from `first` on, among the buffers of the call.

    cuFFT's own pointer carries the buffer `carried`, which saves a read of the block.
    """

    callback: Callback
    first: int
    carried: int | None


class ArgumentBlock:
    """The words that both ends read. Those at `slots` receive the address of a buffer.

    The handler also fills in what it finds of an open batch: `sizes` and `strides`.
    """

    def __init__(self) -> None:
        self.data = b""
        self.slots: list[tuple[int, int]] = []
        self.sizes: list[tuple[int, int, bool]] = []
        self.strides: list[tuple[int, int, int]] = []

    def word(self, value: bytes) -> str:
        self.data += value.ljust(8, b"\0")
        return f"jk_word(jk_block, {len(self.data) // 8 - 1})"

    def address(self, buffer: int) -> str:
        self.slots.append((len(self.data), buffer))
        return self.word(b"")

    def size(self, level: int, is_real: bool) -> str:
        """The examples of a level: those that exist, or those that the buffers have room for."""
        self.sizes.append((len(self.data), level, is_real))
        return self.word(b"")

    def stride(self, buffer: int, level: int) -> str:
        self.strides.append((len(self.data), buffer, level))
        return self.word(b"")


@dataclass(frozen=True)
class EntryPoint:
    """A function for cuFFT, and the `definitions` that it needs after the user's source."""

    function: SourceFunction | None
    definitions: str
    exported: str


def load_entry(end: End, spec: Spec, places: Layout, block: ArgumentBlock) -> EntryPoint:
    lines, arguments = _arguments(end, spec.input.size, places, block, "return {};")
    body = [*lines, f"return jk_load(jk_i{arguments});"]
    element = _source.load_element(spec, end.callback)
    return _entry(end, "Load", spec.input.dtype, element, body)


def store_entry(end: End, spec: Spec, places: Layout, block: ArgumentBlock) -> EntryPoint:
    lines, arguments = _arguments(end, spec.output.size, places, block, "return;")
    factor = f"{spell(spec.real_dtype)}({spec.scale!r})"
    if spec.scale != 1:
        lines += [f"jk_v{lane} *= {factor};" for lane in ([""] if spec.to_real else [".x", ".y"])]
    body = [*lines, f"jk_store(jk_i, jk_v{arguments});"]
    element = _source.store_element(spec, end.callback)
    return _entry(end, "Store", spec.output.dtype, element, body)


def _entry(end: End, role: str, dtype: np.dtype, element: str, body: list[str]) -> EntryPoint:
    name = f"cufftJITCallback{role}{_KINDS[dtype.name]}"
    result, value = (spell(dtype), "") if role == "Load" else ("void", f"{spell(dtype)} jk_v, ")
    parameters = f"void* jk_data, jk_u64 jk_offset, {value}void* jk_block"
    passed = f"jk_data, jk_offset, {value and 'jk_v, '}jk_block"
    lines = "".join(f"  {line}\n" for line in body)
    return EntryPoint(
        end.callback.function,
        f"{_source.support()}{element}\n{INLINE} {result} jk_entry({parameters}) {{\n{lines}}}\n",
        f"__device__ {result} {name}({parameters}, void*) {{ return jk_entry({passed}); }}",
    )


def _arguments(
    end: End, size: int, places: Layout, block: ArgumentBlock, on_padding: str
) -> tuple[list[str], str]:
    """Statements that find `jk_i` and fetch the further arguments, and the text to pass them."""
    index = _source.index_type(2**63 if places.is_symbolic else size * math.prod(places.batch))
    lines = [f"{index} jk_i = jk_offset;"]
    if places.examples > 1:
        lines += [f"const {index} jk_example = jk_i / {size}u;", f"jk_i %= {size}u;"]
    if places.open:
        lines += _positions(index, places, block, on_padding)
    types = _source.parameter_types(end.callback)
    for k, text in enumerate(types):
        lines.append(f"jk_box<{text}> jk_a{k};")
        lines += [f"jk_a{k}.jk_put<{at}>({part});" for at, part in _parts(end, k, places, block)]
    return lines, "".join(f", jk_a{k}.jk_value" for k in range(len(types)))


def _positions(index: str, places: Layout, block: ArgumentBlock, on_padding: str) -> Iterator[str]:
    """Finds the example's place on each level of an open batch. cuFFT also transforms padding."""
    yield f"{index} jk_at0 = jk_example;"
    for level in reversed(range(1, len(places.batch))):
        yield f"const {index} jk_room{level} = {block.size(level, is_real=False)};"
        yield f"const {index} jk_at{level} = jk_at0 % jk_room{level};"
        yield f"jk_at0 /= jk_room{level};"
    for level in range(len(places.batch)) if partition.is_uneven(places) else ():
        yield f"if (jk_at{level} >= {block.size(level, is_real=True)}) {on_padding}"


def _parts(end: End, k: int, places: Layout, block: ArgumentBlock) -> Iterator[tuple[int, str]]:
    """The offsets and the expressions that make up the further parameter `k`."""
    binding, signature = end.callback.binding, end.callback.signature
    data = binding.parameters[k]
    slots = [slot for slot in binding.slots if slot.parameter == k]
    scalar = next((scalar for scalar in binding.scalars if scalar.parameter == k), None)
    if scalar:
        address = _address(end, scalar.buffer, places, block)
        yield 0, f"__ldg((const {_WORDS[len(data)]}*)({address}))"
    elif signature and signature.parameters[signature.further[k]].ctype.kind is not Kind.POINTER:
        yield from ((at, block.word(data[at : at + 8])) for at in range(0, len(data), 8))
    elif not slots:
        yield 0, "(char*)nullptr"
    yield from ((slot.offset, _address(end, slot.buffer, places, block)) for slot in slots)


def _address(end: End, own: int, places: Layout, block: ArgumentBlock) -> str:
    """The address of one of the end's buffers, for the example `jk_example`."""
    buffer = end.first + own
    base = "jk_u64(jk_data)" if buffer == end.carried else block.address(buffer)
    terms = [f"jk_global({base})"]
    for level, stride in enumerate(places.strides[buffer]):
        position = f"jk_example / {math.prod(places.batch[level + 1 :])}u"
        if stride and places.open:
            is_known = level == len(places.batch) - 1
            step = f"{stride}ull" if is_known else block.stride(buffer, level)
            terms.append(f"jk_at{level} * {step}")
        elif stride:
            terms.append(f"{position}{f' % {places.batch[level]}u' * bool(level)} * {stride}ull")
    return " + ".join(terms)


def images(load: EntryPoint | None, store: EntryPoint | None, arch: str) -> tuple[bytes, bytes]:
    """The LTO IR of both ends, each complete: cuFFT may link them apart, or together."""
    both = bool(load and load.function and store and store.function)
    return _image(load, arch, is_private=False), _image(store, arch, is_private=both)


def _image(entry: EntryPoint | None, arch: str, is_private: bool) -> bytes:
    if entry is None:
        return b""
    unit = entry.function.unit if entry.function else from_text("")
    # The user's own callbacks may have the names of cuFFT's entry points.
    names = [
        f"cufftJITCallback{role}{kind}" for role in ("Load", "Store") for kind in _KINDS.values()
    ]
    before = "".join(f"#define {name} jk_users_{name}\n" for name in names)
    after = entry.definitions + "".join(f"#undef {name}\n" for name in names)
    if entry.function and is_private:
        before, after = before + _open_namespace(entry.function, arch), after + "}\n"
    return unit.surround(before, after + entry.exported).lto_ir(arch)


def _open_namespace(function: SourceFunction, arch: str) -> str:
    """Gives a source symbols of its own, since the linker takes equal ones for the same thing."""
    scan = function.unit.source.scan(arch)
    unmangled: set[str] = set()
    overloads: set[str] = set()
    for found in scan.outline.declarations:
        is_function = found.category is Category.FUNCTION
        if "extern" in found.words:
            is_defined = found.body is not None if is_function else found.on_device
            unmangled.update(found.names if is_defined else ())
        elif is_function and not found.is_kernel and found.qualified_name == found.name:
            overloads.add(found.name)
    shared = sorted(overloads - unmangled - {"operator", function.name})
    return "\n".join(
        [
            *(f"#include <{header}>" for header in sorted(scan.stream.foreign)),
            *(f"#define {name} jk_private_{name}" for name in sorted(unmangled - {"operator"})),
            # The user's overloads must not hide CUDA's, which may or may not exist.
            "struct jk_none;",
            *(f"__device__ void {name}(jk_none&);" for name in shared),
            "inline namespace jk_private {",
            *(f"using ::{name};" for name in shared),
        ]
    )
