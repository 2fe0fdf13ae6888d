"""Makes a kernel see new values in some bytes of its parameters, however it reads them."""

from collections.abc import Iterator
from typing import NamedTuple

from jaxkern._ptx.code import Code, Unrewritable
from jaxkern._ptx.flow import Flow, Use, access, reachable, space
from jaxkern._ptx.syntax import (
    TYPE_SIZES,
    Address,
    Function,
    Instruction,
    Module,
    Name,
    Span,
    Variable,
    Vector,
)

Edit = tuple[Span, str]

_OFFSETS = frozenset(("mov", "add", "sub", "mad", "or", "selp"))
# A parameter with a generic address is copied to each thread's local memory. Past this size the
# copy is slow, and it may hold a tensor map, which cannot live there.
_MAX_COPY = 64


class Patch(NamedTuple):
    """The parameter's bytes from `offset` on are the low `size` bytes of a 64-bit register."""

    parameter: Variable
    offset: int
    size: int
    register: str

    def overlaps(self, offset: int, size: int) -> bool:
        return offset < self.offset + self.size and self.offset < offset + size


def read_parameter(code: Code, parameter: Variable, offset: int, size: int) -> str:
    """Up to 8 bytes of a parameter as it was passed, at any alignment."""
    if parameter.align % size == 0 and offset % size == 0:
        return code.value(64, f"ld.param.u{8 * size}", f"[{parameter.name}+{offset}]")
    low, high = (read_parameter(code, parameter, offset + at, size // 2) for at in (0, size // 2))
    return code.value(64, "bfi.b64", high, low, 4 * size, 4 * size)


def apply_patches(
    code: Code, module: Module, entry: Function, patches: list[Patch]
) -> tuple[str, list[Edit]]:
    """Ends the prologue that `code` holds. Gives it, and the edits to the entry's instructions."""
    flow = Flow(entry)
    readers: dict[int, tuple[Instruction, list[Patch]]] = {}
    copies: dict[str, str] = {}
    for parameter in entry.parameters:
        own = [patch for patch in patches if patch.parameter is parameter]
        for instruction in _readers(flow, parameter) if own else ():
            readers.setdefault(instruction.start, (instruction, []))[1].extend(own)
            if instruction.opcode == "cvta":
                _check_single_source(flow, entry, instruction, parameter)
                if parameter.name not in copies:
                    copies[parameter.name] = _local_copy(code, parameter, own)
    if copies:
        _check_generic_uses(module, entry)
    prologue = code.take()
    edits = []
    for instruction, seen in readers.values():
        if instruction.opcode == "cvta":
            _point_to_copy(code, instruction, seen[0].parameter, copies[seen[0].parameter.name])
        else:
            _patch_load(code, instruction, seen)
        if text := code.take():
            edits.append(((instruction.start, instruction.end), _guarded(code, instruction, text)))
    return prologue, edits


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
        case "ld", "param", (Name(), Address()):
            return True
        case "ld", "param", (Vector(items), Address()):
            return all(isinstance(item, Name) for item in items)
        case "cvta", "param", (Name(), Name()):
            return instruction.modifiers[1:] == ("u64",)
    return False


def _guarded(code: Code, instruction: Instruction, text: str) -> str:
    guard = instruction.guard
    if guard is None:
        return text.strip()
    label = f"${code.prefix}skip{instruction.start}"
    return f"@{'' if guard.prefix else '!'}{guard.name} bra {label};\n{text}{label}:"


def _patch_load(code: Code, load: Instruction, patches: list[Patch]) -> None:
    result, address = load.operands
    assert isinstance(address, Address)
    size, lanes = access(load)
    is_direct = address.base == patches[0].parameter.name
    if is_direct and not any(patch.overlaps(address.offset, size * lanes) for patch in patches):
        return
    items = result.items if isinstance(result, Vector) else (result,)
    if len(items) != lanes:
        raise Unrewritable(f"`{patches[0].parameter.name}` is loaded into a vector register")
    read = _read_at_offset if is_direct else _read_at_register
    step = min(size, 8)
    parts = [
        read(code, address._replace(offset=address.offset + at), step, patches)
        for at in range(0, size * lanes, step)
    ]
    for lane, item in enumerate(items):
        assert isinstance(item, Name)
        if size == 16:
            code.emit("mov.b128", item.name, f"{{{parts[2 * lane]}, {parts[2 * lane + 1]}}}")
        elif item.name != "_":
            _assign(code, load, item.name, parts[lane])


def _read_at_offset(code: Code, address: Address, size: int, patches: list[Patch]) -> str:
    """The patched bytes, in the low end of a register whose other bits are unspecified."""
    start, value = address.offset, ""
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


def _read_at_register(code: Code, address: Address, size: int, patches: list[Patch]) -> str:
    """As `_read_at_offset`, where only the running kernel knows which bytes it reads."""
    at = code.value(64, "add.s64", address.base, address.offset)
    value = code.value(64, f"ld.param.u{8 * size}", f"[{at}]")
    for patch in patches:
        if patch.offset % size or patch.size % size or patch.parameter.align % size:
            raise Unrewritable(f"a load from `{patch.parameter.name}` may span several fields")
        start = code.value(
            64, "add.s64", code.value(64, "mov.b64", patch.parameter.name), patch.offset
        )
        distance = code.value(64, "sub.s64", at, start)
        part = patch.register
        if size < patch.size:
            shift = code.value(32, "shl.b32", code.value(32, "cvt.u32.u64", distance), 3)
            part = code.value(64, "shr.u64", part, shift)
        is_inside = code.value(1, "setp.lt.u64", distance, patch.size)
        value = code.value(64, "selp.b64", part, value, is_inside)
    return value


def _assign(code: Code, load: Instruction, register: str, value: str) -> None:
    """Extends the value to the register's width, as the load would have."""
    found = load.scope.find(register.partition(".")[0])
    if not (found and isinstance(found[1], Variable)):
        raise Unrewritable(f"the register `{register}` is not declared")
    bits, width = 8 * access(load)[0], 8 * TYPE_SIZES[found[1].type]
    sign = "s" if f"s{bits}" in load.modifiers else "u"
    if bits < width:
        value = code.value(64, f"bfe.{sign}64", value, 0, bits)
    if width == 8:
        code.emit("cvt.u8.u64", register, value)
    elif width > 64:
        raise Unrewritable(f"a parameter is widened into the 128-bit register `{register}`")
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


def _local_copy(code: Code, parameter: Variable, patches: list[Patch]) -> str:
    if parameter.size > _MAX_COPY:
        raise Unrewritable(f"the kernel takes the address of `{parameter.name}`")
    name = f"{code.prefix}copy_{parameter.name.lstrip('%')}"
    code.emit(f".local .align {parameter.align} .b8", f"{name}[{parameter.size}]")
    step = min(parameter.align, parameter.size & -parameter.size, 8)
    for offset in range(0, parameter.size, step):
        value = _read_at_offset(code, Address(parameter.name, offset), step, patches)
        code.emit(f"st.local.u{8 * step}", f"[{name}+{offset}]", value)
    return name


def _point_to_copy(code: Code, cast: Instruction, parameter: Variable, copy: str) -> None:
    result, source = cast.operands
    assert isinstance(result, Name)
    assert isinstance(source, Name)
    at = code.value(64, "add.s64", code.value(64, "mov.b64", source.name), source.offset)
    distance = code.value(64, "sub.s64", at, code.value(64, "mov.b64", parameter.name))
    local = code.value(64, "add.s64", code.value(64, "mov.b64", copy), distance)
    code.emit("cvta.local.u64", result.name, local)
