"""From a kernel's PTX and one launch's facts to the PTX of a derivative of any order."""

from __future__ import annotations

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

from jaxkern._arch import capability_of
from jaxkern._autodiff import emit, forward, order, reading, reverse
from jaxkern._autodiff.activity import DTYPES, Activity
from jaxkern._autodiff.reading import Facts
from jaxkern._autodiff.simplify import simplify
from jaxkern._autodiff.tape import Capacity
from jaxkern._autodiff.threads import Threads
from jaxkern._autodiff.tree import Memory, Routine, Underivable
from jaxkern._errors import Error
from jaxkern._ptx import ir
from jaxkern._ptx.builder import Builder, rebuilt
from jaxkern._ptx.lines import SourceLines
from jaxkern._ptx.parser import parse
from jaxkern._ptx.passes.inline import inline
from jaxkern._ptx.passes.kernel import Unrewritable, fit_registers
from jaxkern._ptx.passes.scalars import TracedScalar, load_scalars
from jaxkern._ptx.printer import to_text
from jaxkern._ptx.verify import verified

WAY_OUT = "give the op a rule with defvjp, or a reference"


class Step(NamedTuple):
    """What is made of a function, whose operands and results the two tuples count.

    - "forward" takes the tangents of `inputs` too, and gives those of `outputs`.
    - "reverse" takes the cotangents of `outputs` too, and gives those of `inputs`. Those of
      `summed` are only added to, where the kernel allows, so that examples can share them.
    - "record" also gives a log of `words` for each thread, and a flag. "replay" takes the two.
    - "seeded" settles each `jk.slope` of the numbers in `inputs`.
    """

    mode: str
    inputs: tuple[int, ...] = ()
    outputs: tuple[int, ...] = ()
    words: int = 0
    summed: tuple[int, ...] = ()


@dataclasses.dataclass(frozen=True)
class Derivation:
    """A kernel whose PTX has an instruction for each math function, and the steps from it."""

    title: str
    ptx: str
    symbol: str
    sources: tuple[tuple[str, str], ...]
    scalars: tuple[TracedScalar, ...]
    facts: Facts
    tape: int | None
    max_shared: int
    steps: tuple[Step, ...]


class Survey(NamedTuple):
    """The results that depend on some operands, and the words of the log that they need."""

    outputs: tuple[int, ...]
    log: int | None


class Derived(NamedTuple):
    """A kernel that takes the old parameters, and then a pointer for each of the buffers."""

    ptx: str
    symbol: str
    buffers: list[Memory]
    copies: dict[str, int]
    shared: int
    sums: list[str]
    operands: tuple[str, ...]
    results: tuple[str, ...]


def survey(request: Derivation, inputs: tuple[int, ...]) -> Survey:
    """Raises if there is no derivative in those operands."""
    with _explained(request):
        routine = _routine(request)
        threads = Threads(routine)
        activity = Activity(threads, [routine.operands[index] for index in inputs])
        memories = routine.memories
        floats = [
            name
            for name in routine.results
            if "float" in memories[name].dtype or activity.is_typed(name)
        ]
        activity.check(floats)
        found = [name for name in floats if activity.has_derivative(name)]
        for name in found:
            if memories[name].dtype not in DTYPES:
                raise Underivable(None, f"There is no rule for {memories[name].dtype}.")
        size = None
        if found and all(step.mode == "seeded" for step in request.steps):
            order.check(activity)
            size = order.log_size(threads, request.tape)
        return Survey(tuple(map(routine.results.index, found)), size and size.words)


def derive(request: Derivation, compile_function: Callable[[str], str]) -> Derived:
    """`compile_function` gives the PTX of a small C++ source."""

    def message(size: int) -> str:
        return (
            f"jaxkern: the derivative of {request.title} is NaN: a thread needs more than {size} "
            "bytes of tape.\n  Give the launch more, as in kernel(..., tape="
            f"{max(4 * size, 1024)}).\n"
        )

    with _explained(request):
        routine, (module, entry) = _routine(request), _inlined(_base(request))
        head = entry._replace(name=f"{request.symbol}_{request.steps[-1].mode}", linkage="visible")
        found = emit.emit(
            routine, module, head, request.max_shared, lambda s: parse(compile_function(s)), message
        )
    threads = routine.block[0] * routine.block[1] * routine.block[2]
    ptx = to_text(_located(fit_registers(verified(found.module), head.name, threads), request))
    return Derived(ptx, head.name, *found[1:], routine.operands, routine.results)


def _base(request: Derivation) -> Derivation:
    return dataclasses.replace(request, steps=())


@functools.lru_cache(maxsize=4)
def _inlined(request: Derivation) -> tuple[ir.Module, ir.Function]:
    module = parse(request.ptx)
    if request.scalars:
        module = load_scalars(module, request.symbol, request.scalars)
    module = inline(module, request.symbol)
    if capability_of(module.target[0]) < 70:  # for its barriers and shuffles
        module = dataclasses.replace(module, version=max(module.version, (6, 3)), target=("sm_70",))
    return module, module.entry(request.symbol)


@functools.lru_cache(maxsize=16)
def _routine(request: Derivation) -> Routine:
    if not request.steps:
        routine, refusals = reading.read(*_inlined(request), request.facts)
        routine = simplify(routine)
        refusals.check(routine)
        return routine
    *earlier, step = request.steps
    routine = _routine(dataclasses.replace(request, steps=tuple(earlier)))
    if step.mode == "seeded":
        return simplify(functools.reduce(forward.seeded, step.inputs, routine))
    if step.mode in ("record", "replay"):
        logged = order.record if step.mode == "record" else order.replay
        return simplify(logged(routine, Capacity(step.words, False)))
    inputs = [routine.operands[index] for index in step.inputs]
    outputs = [routine.results[index] for index in step.outputs]
    mark = f"'{len(request.steps)}"
    if step.mode == "forward":
        return simplify(forward.forward(routine, inputs, outputs, mark))
    summed = [routine.operands[index] for index in step.summed]
    return simplify(reverse.reverse(routine, inputs, outputs, mark, request.tape, summed))


def _located(module: ir.Module, request: Derivation) -> ir.Module:
    """With only the user's own line for each instruction: the debug sections are gone."""
    lines = SourceLines(module, dict(request.sources))
    own = functools.cache(lines.innermost)

    def relocate(code: Builder, instruction: ir.Instruction) -> None:
        code.add(instruction._replace(location=own(instruction.location)))

    return module.with_functions(
        *(rebuilt(f, relocate) for f in module.functions.values() if f.blocks)
    )


@contextlib.contextmanager
def _explained(request: Derivation) -> Iterator[None]:
    try:
        yield
    except Unrewritable as problem:
        raise refusal(request.title, f"It cannot be rewritten: {problem}.") from None
    except Underivable as problem:
        lines = SourceLines(parse(request.ptx), dict(request.sources))
        line = lines.find(problem.location)
        where = ""
        if line is not None:
            file = "" if line.file == "source.cu" else f"{line.file}, "
            where = f"    {file}line {line.number} | {line.text}\n"
        raise refusal(request.title, problem.reason, problem.advice, where) from None


def refusal(title: str, reason: str, advice: str = "", where: str = "") -> Error:
    way_out = f"{advice}, or {WAY_OUT}" if advice else WAY_OUT[0].upper() + WAY_OUT[1:]
    return Error(f"{title} cannot be differentiated.\n{where}  {reason}\n  {way_out}.")
