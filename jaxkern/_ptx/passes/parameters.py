"""Makes a kernel see new values in some bytes of its parameters, however it reads them.

ld.param.v2.u64 {%a, %b}, [s];      mov.b64 %a, %new;           // bytes 0 to 7 are patched
                                    ld.param.u64 %b, [s+8];
"""

from collections.abc import Iterator
from typing import NamedTuple

from jaxkern._ptx.builder import Builder, rebuilt
from jaxkern._ptx.flow import Flow, Use, reachable
from jaxkern._ptx.ir import (
    SINK,
    Address,
    Function,
    Instruction,
    Modified,
    Module,
    Name,
    Operand,
    Register,
    Variable,
    Vector,
    fresh,
    lanes,
    leaves,
)
from jaxkern._ptx.opcodes import access, space
from jaxkern._ptx.passes.kernel import Unrewritable

_OFFSETS = frozenset(("mov", "add", "sub", "mad", "or", "selp"))
# A parameter with a generic address is copied to each thread's local memory. Past this size the
# copy is slow, and it may hold a tensor map, which cannot live there.
_MAX_COPY = 64


class Patch(NamedTuple):
    """The parameter's bytes from `offset` on are the low `size` bytes of a 64-bit register."""

    parameter: Variable
    offset: int
    size: int
    register: Register

    def overlaps(self, offset: int, size: int) -> bool:
        return offset < self.offset + self.size and self.offset < offset + size


def read_parameter(code: Builder, parameter: Variable, offset: int, size: int) -> Register:
    """Up to 8 bytes of a parameter as it was passed, at any alignment."""
    if parameter.align % size == 0 and offset % size == 0:
        return code.value(64, f"ld.param.u{8 * size}", Address(Name(parameter.name), offset))
    low, high = (read_parameter(code, parameter, offset + at, size // 2) for at in (0, size // 2))
    return code.value(64, "bfi.b64", high, low, 4 * size, 4 * size)


def patched(module: Module, entry: Function, prologue: Builder, patches: list[Patch]) -> Function:
    """The entry after the `prologue` that computes the patches' registers."""
    flow = Flow(entry)
    readers: dict[int, list[Patch]] = {}  # By identity, since two instructions may be equal.
    copies: dict[str, Variable] = {}
    for parameter in entry.parameters:
        own = [patch for patch in patches if patch.parameter is parameter]
        for instruction in _readers(flow, parameter) if own else ():
            readers.setdefault(id(instruction), []).extend(own)
            if instruction.opcode == "cvta":
                _check_single_source(flow, entry, instruction, parameter)
                if parameter.name not in copies:
                    copies[parameter.name] = _local_copy(prologue, parameter, own)
    if copies:
        _check_generic_uses(module, entry)

    def replace(code: Builder, instruction: Instruction) -> None:
        seen = readers.get(id(instruction))
        if seen is None or _misses(instruction, seen):
            code.add(instruction)
            return
        with code.only_if(instruction.guard):
            if instruction.opcode == "cvta":
                _point_to_copy(code, instruction, seen[0].parameter, copies[seen[0].parameter.name])
            else:
                _patch_load(code, instruction, seen)

    entry = entry._replace(variables=(*entry.variables, *copies.values()))
    return rebuilt(entry, replace, prologue)


def _offsets(use: Use) -> bool:
    return not use.is_address and use.instruction.opcode in _OFFSETS


def _readers(flow: Flow, parameter: Variable) -> Iterator[Instruction]:
    """The loads from the parameter, and the instructions that give it a generic address."""
    for use in flow.follow([parameter.name], _offsets):
        instruction = use.instruction
        if _is_reader(instruction):
            yield instruction
        elif not (_offsets(use) or instruction.opcode == "setp"):
            raise Unrewritable(f"the address of `{parameter.name}` goes to `{instruction.opcode}`")


def _is_reader(instruction: Instruction) -> bool:
    match instruction.opcode, space(instruction), instruction.operands:
        case "ld", "param", (result, Address(base)) if base:
            return all(isinstance(item, Register | Modified | Name) for item in lanes(result))
        case "cvta", "param", (Register(), Register() | Name()):
            return instruction.modifiers[1:] == ("u64",)
    return False


def _misses(reader: Instruction, patches: list[Patch]) -> bool:
    """Whether it is plain that it reads none of the patched bytes."""
    address = reader.operands[1]
    if not isinstance(address, Address) or address.base != Name(patches[0].parameter.name):
        return False
    size, count = access(reader)
    return not any(patch.overlaps(address.offset, size * count) for patch in patches)


def _patch_load(code: Builder, load: Instruction, patches: list[Patch]) -> None:
    result, address = load.operands
    assert isinstance(address, Address)
    size, count = access(load)
    if len(lanes(result)) != count:
        raise Unrewritable(f"`{patches[0].parameter.name}` is loaded into a vector register")
    is_direct = address.base == Name(patches[0].parameter.name)
    read = _read_at_offset if is_direct else _read_at_register
    step = min(size, 8)
    parts = [
        read(code, address._replace(offset=address.offset + at), step, patches)
        for at in range(0, size * count, step)
    ]
    for lane, item in enumerate(lanes(result)):
        if size == 16:
            code.emit("mov.b128", item, Vector((parts[2 * lane], parts[2 * lane + 1])))
        elif item != SINK:
            _assign(code, load, item, parts[lane])


def _read_at_offset(code: Builder, address: Address, size: int, patches: list[Patch]) -> Register:
    """The patched bytes, in the low end of a register whose other bits are unspecified."""
    start, value = address.offset, None
    for patch in patches:
        if not patch.overlaps(start, size):
            continue
        first, last = max(start, patch.offset), min(start + size, patch.offset + patch.size)
        part = patch.register
        if first > patch.offset:
            part = code.value(64, "shr.u64", part, 8 * (first - patch.offset))
        if last - first == size:
            return part
        value = value or read_parameter(code, patch.parameter, start, size)
        value = code.value(64, "bfi.b64", part, value, 8 * (first - start), 8 * (last - first))
    return value or read_parameter(code, patches[0].parameter, start, size)


def _read_at_register(code: Builder, address: Address, size: int, patches: list[Patch]) -> Register:
    """As `_read_at_offset`, where only the running kernel knows which bytes it reads."""
    assert address.base is not None
    at = code.value(64, "add.s64", address.base, address.offset)
    value = code.value(64, f"ld.param.u{8 * size}", Address(at))
    for patch in patches:
        if patch.offset % size or patch.size % size or patch.parameter.align % size:
            raise Unrewritable(f"a load from `{patch.parameter.name}` may span several fields")
        start = code.value(
            64, "add.s64", code.value(64, "mov.b64", Name(patch.parameter.name)), patch.offset
        )
        distance = code.value(64, "sub.s64", at, start)
        part = patch.register
        if size < patch.size:
            shift = code.value(32, "shl.b32", code.value(32, "cvt.u32.u64", distance), 3)
            part = code.value(64, "shr.u64", part, shift)
        is_inside = code.value(1, "setp.lt.u64", distance, patch.size)
        value = code.value(64, "selp.b64", part, value, is_inside)
    return value


def _assign(code: Builder, load: Instruction, register: Operand, value: Register) -> None:
    """Extends the value to the register's width, as the load would have."""
    (found,) = leaves(register)
    if not isinstance(found, Register):
        raise Unrewritable(f"the register `{found.name}` is not declared")
    bits, width = 8 * access(load)[0], found.bits
    sign = "s" if f"s{bits}" in load.modifiers else "u"
    if bits < width:
        value = code.value(64, f"bfe.{sign}64", value, 0, bits)
    if width == 8:
        code.emit("cvt.u8.u64", register, value)
    elif width > 64:
        raise Unrewritable(f"a parameter is widened into the 128-bit register `{found.name}`")
    else:
        value = code.value(width, f"cvt.u{width}.u64", value) if width < 64 else value
        code.emit(f"mov.b{width}", register, value)


def _check_single_source(
    flow: Flow, entry: Function, cast: Instruction, parameter: Variable
) -> None:
    others = [other.name for other in entry.parameters if other is not parameter]
    if any(use.instruction is cast for use in flow.follow(others, _offsets)):
        raise Unrewritable(f"the address of `{parameter.name}` is mixed with another parameter's")


def _check_generic_uses(module: Module, entry: Function) -> None:
    """A copy in local memory can stand in for a parameter only while nothing asks where it is."""
    for function in reachable(module, entry)[0]:
        for each in function.instructions:
            if space(each) == "param" and (each.opcode == "isspacep" or "to" in each.modifiers):
                raise Unrewritable("the kernel needs a parameter to stay in parameter memory")


def _local_copy(code: Builder, parameter: Variable, patches: list[Patch]) -> Variable:
    if parameter.size > _MAX_COPY:
        raise Unrewritable(f"the kernel takes the address of `{parameter.name}`")
    copy = Variable(fresh("copy"), "local", "b8", shape=(parameter.size,), align=parameter.align)
    step = min(parameter.align, parameter.size & -parameter.size, 8)
    for offset in range(0, parameter.size, step):
        value = _read_at_offset(code, Address(Name(parameter.name), offset), step, patches)
        code.emit(f"st.local.u{8 * step}", Address(Name(copy.name), offset), value)
    return copy


def _point_to_copy(code: Builder, cast: Instruction, parameter: Variable, copy: Variable) -> None:
    result, source = cast.operands
    at, start = (code.value(64, "mov.b64", each) for each in (source, Name(parameter.name)))
    distance = code.value(64, "sub.s64", at, start)
    local = code.value(64, "add.s64", code.value(64, "mov.b64", Name(copy.name)), distance)
    code.emit("cvta.local.u64", result, local)
