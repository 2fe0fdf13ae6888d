"""How each pointer that a kernel is given must be aligned."""

from collections.abc import Iterator

from jaxkern._ptx.flow import Flow, Key, Use, derives, keys, reachable
from jaxkern._ptx.ir import Address, Function, Instruction, Variable, Vector, lanes
from jaxkern._ptx.opcodes import access, space
from jaxkern._ptx.parser import parse

_UNTRACKED = 16  # For a pointer that is masked or escapes.
_LARGEST = 256  # No allocation promises more.
_MOVES = frozenset(("mov", "cvta", "add", "sub", "selp", "shfl"))
_MASKS = frozenset(("and", "or", "xor", "rem"))
_ACCESSES = frozenset(("ld", "ldu", "st", "atom", "red", "multimem"))


def alignments(ptx: str, symbol: str, pointers: tuple[tuple[int, int], ...]) -> tuple[int, ...]:
    """The bytes of alignment with which each pointer behaves as the start of an allocation does.

    A pointer is given as the index of a parameter and a byte offset in it.
    """
    module = parse(ptx)
    entry = module.entry(symbol)
    flow = Flow(entry)
    untracked = max(_UNTRACKED, *map(_widest_access, reachable(module, entry)[0]))
    return tuple(
        min(max(_needs(flow, entry.parameters[index], offset, untracked)), _LARGEST)
        for index, offset in pointers
    )


def _needs(flow: Flow, parameter: Variable, offset: int, untracked: int) -> Iterator[int]:
    yield parameter.pointee_align
    registers: list[Key] = []
    for use in flow.uses.get(parameter.name, ()):
        instruction, address = use.instruction, use.operand
        if not (instruction.opcode == "ld" and isinstance(address, Address)):
            yield untracked
            continue
        size, result = access(instruction)[0], instruction.operands[0]
        for lane, item in enumerate(lanes(result)):
            start = address.offset + lane * size
            if offset - size < start < offset + 8:
                registers += keys(item)
                yield 1 if (start, size) == (offset, 8) else untracked
    for use in flow.follow(registers, derives):
        instruction = use.instruction
        if use.is_address:
            yield _access_alignment(instruction)
        elif instruction.opcode in _MASKS:
            yield max(untracked, _mask_alignment(instruction))
        elif not _keeps_low_bits(use):
            yield untracked


def _keeps_low_bits(use: Use) -> bool:
    """Whether the use only offsets, copies or compares the whole address."""
    instruction = use.instruction
    if any(isinstance(operand, Vector) for operand in instruction.operands):
        return False
    if instruction.opcode == "mad":
        return use.position == 3
    return instruction.opcode in _MOVES or instruction.opcode in ("setp", "isspacep")


def _mask_alignment(instruction: Instruction) -> int:
    """The alignment that settles all the bits which `p & 31`, `p & ~31` or `p % 32` looks at."""
    constants = [operand for operand in instruction.operands if isinstance(operand, int)]
    if not constants:
        return 1
    bits = 8 * access(instruction)[0]
    mask = constants[0] % 2**bits
    if instruction.opcode == "rem" or mask >= _LARGEST:
        return mask & -mask if mask + 1 & mask else _LARGEST
    return 1 << mask.bit_length()


def _access_alignment(instruction: Instruction) -> int:
    opcode, modifiers = instruction.opcode, instruction.modifiers
    if opcode in _ACCESSES:
        size, count = access(instruction)
        return size * count
    if opcode == "cp" and "bulk" not in modifiers:
        sizes = [operand for operand in instruction.operands if isinstance(operand, int)]
        return sizes[0] if sizes else 1
    if opcode in ("discard", "applypriority", "tensormap") or {"tensor", "tensormap"} & {
        *modifiers
    }:
        return 128
    if opcode in ("prefetch", "prefetchu"):
        return 1
    return 32 if opcode == "wmma" else _UNTRACKED


def _widest_access(function: Function) -> int:
    """Among those that an untracked pointer could reach, tensor maps apart."""
    return max(
        (
            _access_alignment(instruction)
            for instruction in function.instructions
            if (instruction.opcode in _ACCESSES or instruction.opcode == "wmma")
            and space(instruction) in ("global", None)
            and any(isinstance(operand, Address) for operand in instruction.operands)
        ),
        default=1,
    )
