"""Replaces a call through a pointer, or of a virtual function, by a choice among direct calls.

    mov.u64 %f, twice;                  mov.u64 %f, 16;
    call (out), %f, (in), type;         setp.eq.u64 %p, %f, 16;     @%p call (out), twice, (in);
                                        setp.eq.u64 %q, %f, 32;     @%q call (out), half, (in);

Each function whose address is taken gets a number for an address, in initialisers too.
"""

from collections.abc import Iterator

from jaxkern._ptx import ir, opcodes
from jaxkern._ptx.builder import Builder, rebuilt

_STEP = 16  # The low bit of a pointer to a member says that it is virtual.


def direct(module: ir.Module, is_guarded: bool = False) -> ir.Module:
    """A call stays as it is if no function of the module could be its target."""
    functions = [function for function in module.functions.values() if function.blocks]
    if not any(isinstance(t, ir.Prototype) for function in functions for t in function.tables):
        return module
    taken = dict.fromkeys(name for name in _named(module) if name in module.functions)
    numbers = {name: _STEP * index for index, name in enumerate(taken, 1)}

    def numbered(value: ir.Value) -> ir.Value:
        if not isinstance(value, ir.Reference) or value.name not in numbers:
            return value
        number = numbers[value.name]
        return number if value.byte is None else number >> 8 * value.byte & 255

    module = module.with_items(
        x._replace(initializer=tuple(map(numbered, x.initializer)))
        if isinstance(x, ir.Variable)
        else x
        for x in module.items
    )
    return module.with_functions(*(_rewritten(module, f, numbers, is_guarded) for f in functions))


def _named(module: ir.Module) -> Iterator[str]:
    for variable in module.variables.values():
        yield from (x.name for x in variable.initializer if isinstance(x, ir.Reference))
    for function in module.functions.values():
        moves = (each for each in function.instructions if each.opcode == "mov")
        yield from (x.name for each in moves for x in each.operands if isinstance(x, ir.Name))


def _sizes(head: ir.Function | ir.Prototype) -> tuple[list[int], list[int]]:
    return [x.size for x in head.results], [x.size for x in head.parameters]


def _rewritten(
    module: ir.Module, function: ir.Function, numbers: dict[str, int], is_guarded: bool
) -> ir.Function:
    defined = [name for name in numbers if module.functions[name].blocks]
    candidates = {
        ir.Name(table.name): [f for f in defined if _sizes(module.functions[f]) == _sizes(table)]
        for table in function.tables
        if isinstance(table, ir.Prototype)
    }

    def replace(code: Builder, each: ir.Instruction) -> None:
        last = each.operands[-1] if each.operands else None
        if each.opcode == "mov" and isinstance(last, ir.Name) and last.name in numbers:
            code.add(each._replace(operands=(each.operands[0], numbers[last.name])))
        elif each.opcode == "call" and isinstance(last, ir.Name) and candidates.get(last):
            with code.only_if(each.guard):
                _choose(code, each, {name: numbers[name] for name in candidates[last]}, is_guarded)
        else:
            code.add(each)

    return rebuilt(function, replace)


def _choose(code: Builder, call: ir.Instruction, numbers: dict[str, int], is_guarded: bool) -> None:
    at, end = int(opcodes.has_result(call)), ir.fresh("$called")
    results, (pointer, *arguments, _) = call.operands[:at], call.operands[at:]
    for name, number in numbers.items():
        with code.only_if(code.value(1, "setp.eq.u64", pointer, number)):
            code.emit("call", *results, ir.Name(name), *arguments)
            code.emit("bra", ir.Name(end))
    if is_guarded:
        code.emit("jk.fault.call", pointer)
    code.emit("trap")
    code.label(end)
