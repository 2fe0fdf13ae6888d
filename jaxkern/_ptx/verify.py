"""Checks the invariants of the IR. The tests run it on what each pass gives."""

from collections.abc import Iterator

from jaxkern._ptx import control, flow, ir
from jaxkern._ptx.opcodes import Effect, effect, reads, writes
from jaxkern._ptx.printer import instruction_text

is_on = False  # The tests turn it on.


def verified(module: ir.Module) -> ir.Module:
    """What a pass gave, checked if `is_on`."""
    if is_on and (found := faults(module)):
        raise AssertionError("A pass gave faulty IR:\n  " + "\n  ".join(found[:20]))
    return module


def faults(module: ir.Module) -> list[str]:
    """What is wrong with the module, each with its function. ptxas judges types and modifiers."""
    known = {*module.functions, *module.variables, *module.aliases, ir.SINK.name}
    return [
        f"{function.name}: {fault}"
        for function in module.functions.values()
        for check in (_blocks, _registers, lambda f: _names(f, known))
        for fault in check(function)
    ]


def _blocks(function: ir.Function) -> Iterator[str]:
    labels = {block.label for block in function.blocks}
    for block in function.blocks:
        for instruction in block.instructions[:-1]:
            if Effect.JUMPS in effect(instruction):
                yield f"`{instruction_text(instruction)}` does not end its block"
        last = control.jump(block)
        for label in control.targets(function, last) if last else ():
            if label not in labels:
                yield f"`{label}` is no block"


def _names(function: ir.Function, known: set[str]) -> Iterator[str]:
    declared = [each.name for each in (*function.parameters, *function.variables, *function.tables)]
    seen = set()
    for name in declared + [block.label for block in function.blocks if block.label]:
        if name in seen and name != ir.SINK.name:
            yield f"`{name}` is declared twice"
        seen.add(name)
    for name in sorted(flow.names(function) - function.own_names()):
        is_special = name.startswith("%") and "?" not in name
        if name not in known and not is_special:
            yield f"`{name}` is not declared"


def _registers(function: ir.Function) -> Iterator[str]:
    types: dict[str, str] = {}
    written = {parameter.name for parameter in function.parameters}
    for instruction in function.instructions:
        written.update(register.name for register in writes(instruction))
        for register in (*reads(instruction), *writes(instruction)):
            if types.setdefault(register.name, register.type) != register.type:
                yield f"`{register.name}` is both {types[register.name]} and {register.type}"
        guards = list(ir.leaves(instruction.guard))
        if not all(isinstance(each, ir.Register) and each.type == "pred" for each in guards):
            yield f"the guard of `{instruction_text(instruction)}` is no predicate"
    # A compiler reads an unwritten register for a value that is undefined, but no pass should.
    for name in types:
        if name not in written and ir.stem(name) == "%t":
            yield f"`{name}` is read and never written"
