"""Builds the instructions and blocks that a pass inserts."""

import contextlib
import struct
from collections.abc import Callable, Iterable, Iterator

from jaxkern._ptx import ir
from jaxkern._ptx.opcodes import Effect, effect


def register(bits: int) -> ir.Register:
    """A new one, untyped so that any instruction of that width takes it. A predicate has 1 bit."""
    return ir.Register(ir.fresh("%t"), "pred" if bits == 1 else f"b{bits}")


def literal(value: float, bits: int = 32) -> ir.Float:
    packed = struct.pack("<f" if bits == 32 else "<d", value)
    return ir.Float(int.from_bytes(packed, "little"), bits)


class Builder:
    """Gathers instructions into basic blocks. Those that it makes are given `location`."""

    def __init__(self) -> None:
        self.location: ir.Location | None = None
        self._blocks: list[tuple[str, list[ir.Instruction], tuple[str, ...]]] = []
        self._is_open = False

    def add(self, instruction: ir.Instruction) -> None:
        if not self._is_open:
            self.label("")
        self._blocks[-1][1].append(instruction)
        self._is_open = Effect.JUMPS not in effect(instruction)

    def emit(self, spelling: str, *operands: ir.Operand, guard: ir.Guard | None = None) -> None:
        opcode, *modifiers = spelling.split(".")
        self.add(ir.Instruction(opcode, tuple(modifiers), operands, guard, self.location))

    def value(self, bits: int, spelling: str, *operands: ir.Operand) -> ir.Register:
        """A new register that holds the instruction's result."""
        result = register(bits)
        self.emit(spelling, result, *operands)
        return result

    def label(self, name: str, pragmas: tuple[str, ...] = ()) -> None:
        """Starts a block."""
        self._blocks.append((name, [], pragmas))
        self._is_open = True

    def extend(self, blocks: Iterable[ir.Block]) -> None:
        for block in blocks:
            self.label(block.label, block.pragmas)
            for instruction in block.instructions:
                self.add(instruction)

    @contextlib.contextmanager
    def only_if(self, guard: ir.Guard | None) -> Iterator[None]:
        """What is built inside runs only where `guard` holds."""
        if guard is None:
            yield
            return
        end = ir.fresh("$end")
        self.emit("bra", ir.Name(end), guard=ir.negated(guard))
        yield
        self.label(end)

    def blocks(self) -> tuple[ir.Block, ...]:
        return tuple(ir.Block(name, tuple(body), pragmas) for name, body, pragmas in self._blocks)


def rebuilt(
    function: ir.Function,
    replace: Callable[[Builder, ir.Instruction], None],
    prologue: Builder | None = None,
) -> ir.Function:
    """The function with what `replace` builds for each instruction, after a prologue."""
    code = prologue or Builder()
    for block in function.blocks:
        code.label(block.label, block.pragmas)
        for instruction in block.instructions:
            code.location = instruction.location
            replace(code, instruction)
    return function._replace(blocks=code.blocks())
