"""The pieces of memory that a kernel may touch, and where each starts while it runs."""

from collections.abc import Iterator, Sequence
from typing import NamedTuple

from jaxkern._ptx import ir
from jaxkern._ptx.builder import Builder, register
from jaxkern._ptx.flow import reachable, references
from jaxkern._ptx.initializers import readable_name
from jaxkern._ptx.passes.parameters import read_parameter

GONE = -1
"""The size of a block that has been freed, or of a local variable whose function has returned."""

_KINDS = {
    "global": "a global variable",
    "const": "constant memory",
    "shared": "shared memory",
    "param": "a parameter",
}


class Passed(NamedTuple):
    """An array whose address is in a parameter."""

    parameter: int
    offset: int
    name: str
    dtype: str
    element_size: int
    size: int
    is_writable: bool


class Region(NamedTuple):
    """The first three fields are what an error calls it, as `Label` in csrc/faults.h."""

    name: str
    kind: str
    element_size: int
    space: str  # global, const, shared, local, param or heap
    size: int
    is_writable: bool
    variable: ir.Variable | None = None  # itself, or the parameter that holds its address
    slot: int | None = None  # where in that parameter, for an array that was passed
    start: ir.Register | None = None  # of a block from malloc
    present_size: ir.Register | None = None  # if it comes and goes

    def address(self, code: Builder, space: str | None) -> ir.Register:
        """Its start in 64 bits, as an instruction for `space` takes it. None is generic."""
        if self.variable is None:
            assert self.start is not None
            start = self.start
        elif self.slot is not None:
            start = read_parameter(code, self.variable, self.slot, 8)
        else:
            start = code.value(64, "mov.u64", ir.Name(self.variable.name))
            if space == self.space:
                return start
            start = code.value(64, f"cvta.{self.space}.u64", start)
        return code.value(64, "cvta.to.global.u64", start) if space == "global" else start

    @property
    def starts_with_addresses(self) -> bool:
        """Whether it may hold pointers that no instruction has stored."""
        return self.space == "param" or bool(self.variable and references(self.variable))

    def is_reached_by(self, space: str | None) -> bool:
        if space == "global":
            return self.space not in ("shared", "local")
        return space in (None, self.space)


class Regions:
    """Those of a kernel whose calls are inlined, by number."""

    def __init__(
        self, module: ir.Module, entry: ir.Function, passed: Sequence[Passed], shared: int
    ) -> None:
        self.all: list[Region] = []
        self.by_slot: dict[tuple[str, int], int] = {}
        self.by_name: dict[str, int] = {}
        self.by_block: dict[int, int] = {}  # by the id of the instruction that stands for a malloc
        for each in passed:
            parameter = entry.parameters[each.parameter]
            label = each.name, each.dtype, each.element_size
            region = Region(*label, "global", each.size, each.is_writable, parameter, each.offset)
            self.by_slot[parameter.name, each.offset] = self._add(region)
        variables = [*reachable(module, entry)[1], *entry.variables]
        leaving = {x.operands[0] for x in entry.instructions if x.spelling == "jk.leave"}
        for variable in variables:
            if own := _of_variable(variable, shared, ir.Name(variable.name) in leaving):
                self.by_name[variable.name] = self._add(own)
        for call in entry.instructions:
            if call.spelling == "jk.block":
                block = Region("", "a block from malloc", 16, "heap", 0, True)
                block = block._replace(start=register(64), present_size=register(64))
                self.by_block[id(call)] = self._add(block)
        casts = {x.modifiers[0] for x in entry.instructions if x.opcode == "cvta"}
        self._generic = {"global", "shared", "local"} | casts
        if any(map(references, variables)):
            self._generic.add("const")

    def _add(self, region: Region) -> int:
        self.all.append(region)
        return len(self.all) - 1

    def of_parameter(self, parameter: ir.Variable, index: int) -> int:
        """A parameter becomes a region only once the kernel gives it a generic address."""
        if parameter.name not in self.by_name:
            label = f"parameter {index + 1}", _KINDS["param"], min(parameter.align, 64)
            region = Region(*label, "param", parameter.size, False, parameter)
            self.by_name[parameter.name] = self._add(region)
        return self.by_name[parameter.name]

    def candidates(self, space: str | None) -> Iterator[int]:
        """Those that a pointer of unknown origin may reach."""
        for number, region in enumerate(self.all):
            if region.space == space or (space is None and region.space in self._generic):
                yield number


def _of_variable(variable: ir.Variable, shared: int, is_left: bool) -> Region | None:
    space, size = variable.space, variable.size
    if space == "local":
        present = register(64) if is_left else None
        return Region("", "local memory", 16, space, size, True, variable, present_size=present)
    is_dynamic = space == "shared" and not size
    if space in ("param", "reg") or variable.type.endswith("ref"):
        return None
    if variable.linkage == "extern" and not is_dynamic:
        return None
    kind = "dynamic shared memory" if is_dynamic else _KINDS[space]
    label = readable_name(ir.stem(variable.name)), kind, max(1, min(variable.align, 64))
    return Region(*label, space, shared if is_dynamic else size, space != "const", variable)
