"""Builds one kernel of a source: its images, its signature and its variables."""

from __future__ import annotations

import json
import re
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence

from jaxkern._arch import INTERPRETER_ARCH
from jaxkern._compile import lanes, probe, signature, storage
from jaxkern._compile.base import Compiled
from jaxkern._compile.diagnostics import Diagnostic
from jaxkern._compile.program import DIFFERENCE, SourceProgram, errors_in, is_in_request
from jaxkern._compile.source import Source, depends_on_target
from jaxkern._source.scan import Scan, word
from jaxkern._source.tokens import split
from jaxkern._toolchain import nvrtc, tile, toolkit, undefined
from jaxkern._types import CType, DeviceVariable, Kind, Parameter

_UNOPTIMISED = ("--device-debug", "--Ofast-compile", "--dopt")
_UNTYPED = CType("void", Kind.VOID)
_NEWER_TARGETS = ("90a", "100a")
# Complaints about what only a newer target has mention one of these, which CUB's namespace
# `_V_300500_SM_800` does not.
_NEWER_FEATURES = r"(?i)cluster|(?<!\d_)sm_?\d\d|compute_\d\d|ptx|barrier|atomic|cuda::(?!std)"
_MISSING = r'identifier "(\w+)" is undefined|has no member "(\w+)"'


def kernel(
    source: Source, arch: str, name: str, expression: str, variables: Mapping[str, str]
) -> Compiled:
    """The kernel `name`, whose `expression` adds the template arguments, from the cache or anew.

    `variables` maps the names that the caller knows variables by to their qualified names.
    """
    epilogue = f'#include "{lanes.HEADER}"\n' if lanes.is_worth_asking(source.scan(arch)) else ""
    program = SourceProgram(source, arch, " ".join((expression, *variables.values())), epilogue)

    def make() -> bytes:
        return storage.dumps(_build(program, name, expression, variables))

    data = program.cached(expression, "kernel", make, expression, dict(variables))
    return _with_warnings(storage.loads(data))


def _with_warnings(compiled: Compiled) -> Compiled:
    for line in compiled.log.splitlines():
        if line.startswith(DIFFERENCE):
            warnings.warn(f"{compiled.name} {line}", stacklevel=1)
    return compiled


def scan_for(source: Source, arch: str, name: str, *, is_relied_on: bool = False) -> Scan:
    """The scan in which to look for a function, whose head decides what the compiler is asked.

    If a condition that may have been misjudged hides the name, the compiler is asked first.
    Where the text itself `is_relied_on`, for defaults and overloads, it is asked about any.
    """
    scan, last = source.scan(arch), name.rpartition(":")[2]
    found = [d for group in scan.functions.values() for d in group if d.name == last]
    is_plain = bool(found) and all(d.template is None and d.is_kernel for d in found)
    if scan.stream.has_doubts and (is_relied_on or (last in scan.stream.skipped and not is_plain)):
        program = SourceProgram(source, arch, "")

        def ask() -> bytes:
            program.run([], [])
            return json.dumps([*program.scan.reading.verdicts.items()]).encode()

        verdicts = {
            (f, at): v for (f, at), v in json.loads(program.cached("conditions", "json", ask))
        }
        if verdicts != source.scan(arch).reading.verdicts:
            source.correct(arch, scan.reread(verdicts=verdicts))
        scan = source.scan(arch)
    return scan if found and not is_relied_on else scan.opening(word(last))


def _build(
    program: SourceProgram, name: str, expression: str, variables: Mapping[str, str]
) -> Compiled:
    is_virtual = program.arch.startswith("compute")
    outputs = ["PTX"] if is_virtual else ["PTX", "CUBIN"]
    extra = [q for name in variables.values() for q in (f"&{name}", probe.variable_type(name))]
    asks_for_lanes = lanes.HEADER in program.epilogue

    def questions(own: str) -> list[str]:
        last = [lanes.question(own)] if asks_for_lanes else []
        return [own, probe.function_types(own), *extra, *last]

    target, result = _run_for_kernel(program, expression, questions, outputs)
    symbol, described, *answers = result.names
    types = probe.read_types(described)[1:]
    known = lanes.parameters(program.scan, name, types, answers.pop()) if asks_for_lanes else None
    ptx, sources = _relocated(program, probe.strip(result.ptx))
    check_defined(program, ptx, {target: symbol}, filled=answers[::2])
    return Compiled(
        name=expression,
        symbol=symbol,
        arch=program.arch,
        signature=known or signature.parameters(program, name, target, types),
        ptx=ptx,
        cubin=result.outputs.get("CUBIN"),
        log=program.log(result),
        sources=sources,
        variables=tuple(
            DeviceVariable(
                variable, address, signature.variable_type(program, variables[variable], answer)
            )
            for variable, address, answer in zip(
                variables, answers[::2], answers[1::2], strict=True
            )
        ),
        ptxas_options=program.source.flags.ptxas,
        assumes_aligned=any("assume_aligned" in file.text for file in program.includes.files),
    )


def to_derive(
    source: Source, arch: str, expression: str, variables: Mapping[str, str], more: str
) -> Compiled:
    """A kernel's PTX with its lines, and its symbols. Its types are left out."""
    options = tuple(o for o in source.flags.nvrtc if not o.startswith(_UNOPTIMISED))
    flags = source.flags._replace(nvrtc=options)
    source = Source(source.tree, flags, source.macros, source.origin, source.before, source.after)
    program = SourceProgram(source, arch, " ".join((expression, *variables.values())), more)
    # Only relocatable code may replace the library's functions. The lighter optimisation leaves
    # each loop whole, which lets its length and its addresses be worked out.
    extra = ["--relocatable-device-code=true"]
    if toolkit.nvrtc().version >= (12, 9):
        extra.append("--Ofast-compile=min")

    def make() -> bytes:
        addresses = [f"&{name}" for name in variables.values()]
        result = _run_for_kernel(
            program, expression, lambda own: [own, *addresses], ["PTX"], extra
        )[1]
        ptx, sources = _relocated(program, result.ptx)
        symbol, *symbols = result.names
        found = tuple(
            DeviceVariable(*pair, _UNTYPED) for pair in zip(variables, symbols, strict=True)
        )
        return storage.dumps(Compiled(expression, symbol, arch, (), ptx, None, "", sources, found))

    return storage.loads(program.cached(expression, "derivable", make, dict(variables)))


def _run_for_kernel(
    program: SourceProgram,
    expression: str,
    questions: Callable[[str], list[str]],
    outputs: Sequence[str],
    options: Sequence[str] = (),
) -> tuple[str, nvrtc.Attempt]:
    """The expression that names the kernel among its overloads, and the result for it."""
    for target in (expression, probe.pick(expression)):
        result = program.run(questions(target), outputs, options)
        if result.ok or "which instance of overloaded" not in result.log:
            break
    if not result.ok:
        raise program.failure(
            result, f"compile {expression}", [*_advise(program, result, expression)]
        )
    return target, result


def check_defined(
    program: SourceProgram, ptx: str, kernels: Mapping[str, str], filled: Sequence[str] = ()
) -> None:
    """Raises unless all of the `kernels` is defined. They map expressions to symbols."""
    for expression, symbol in kernels.items():
        if not re.search(rf"\.entry\s+{re.escape(symbol)}(?![\w$])", ptx):
            raise undefined.kernel(expression)
    if program.source.flags.is_relocatable and "extern" in program.scan.stream.texts:
        # Without this option, the compiler takes an extern variable for one that is zero.
        result = program.run(list(kernels), ["PTX"], ["--relocatable-device-code=true"])
        ptx = result.ptx if result.ok else ptx
    if ".extern" in ptx:
        undefined.check(ptx, list(kernels.values()), program.how_to_define(), filled)


def tile_kernel(source: Source, arch: str, name: str, expression: str) -> Compiled:
    """As `kernel`, for a `__tile_global__` function. It has no PTX."""
    assembler = tile.assembler(f"The Tile kernel {name}")
    program = SourceProgram(source, arch, expression)
    questions = [expression, probe.function_types(expression)]

    def make() -> bytes:
        result = program.require(f"compile {expression}", questions, ["TileIR"])
        symbol, answer = result.names
        cubin, remarks = None, ""
        if not arch.startswith("compute"):
            cubin, remarks = tile.assemble(assembler, result.outputs["TileIR"], arch, expression)
        parameters = _named(program, name, probe.read_types(answer)[1:])
        log = f"{program.log(result)}\n{remarks}".strip()
        return storage.dumps(
            Compiled(expression, symbol, arch, parameters, None, cubin, log, tile=True)
        )

    data = program.cached(expression, "kernel", make, tile.identity(assembler))
    return _with_warnings(storage.loads(data))


def _relocated(program: SourceProgram, ptx: str) -> tuple[str, tuple[tuple[str, str], ...]]:
    """The PTX without this machine's folders in its file names, and the user's files."""
    texts = {file.name: file.text for file in program.includes.files}
    used = []

    def rename(match: re.Match[str]) -> str:
        name = match[2].rpartition("./")[2]
        if name in texts and "./" in match[2]:
            used.append((name, texts[name]))
        else:
            name = "<cuda>/" + match[2].rpartition("/")[2]
        return f'{match[1]}"{name}"'

    ptx = re.sub(r'^(\s*\.file\s+\d+\s+)"(.*)".*', rename, ptx, flags=re.MULTILINE)
    # These show a launch whether other code fills a variable that its kernel reads.
    fillers = (
        (name, text) for name, text in texts.items() if "__global__" in text or "Symbol" in text
    )
    return ptx, tuple(dict([*used, *fillers]).items())


def _advise(program: SourceProgram, result: nvrtc.Attempt, expression: str) -> Iterator[str]:
    errors = errors_in(result.log)
    if len(program.scan.overloads(expression.partition("<")[0])) > 1:
        yield "The kernel is overloaded. Give each overload its own name."
    elif errors and all(map(is_in_request, errors)) and expression.endswith(">"):
        yield "Check the template arguments against the kernel's declaration."
    for target in _NEWER_TARGETS if errors and program.arch == INTERPRETER_ARCH else ():
        arch = f"compute_{target}"
        # The later errors may only follow from the first, and mention anything.
        if not _may_be_mended_by(arch, program, errors[0]):
            continue
        if SourceProgram(program.source, arch, program.wanted).run([expression], []).ok:
            yield (
                f"It compiles for sm_{target}, so it needs a newer GPU than the CPU backend "
                f'interprets. To compile or lower it here, use jk.options(arch="sm_{target}"). To '
                "run without a GPU, give its op a `reference` and set use_reference=True in "
                "jk.options."
            )
            return


def _may_be_mended_by(arch: str, program: SourceProgram, error: Diagnostic) -> bool:
    """Whether a newer target may lack the error. Finding out costs too much to do for each typo."""
    scan = program.scan
    if re.search(_NEWER_FEATURES, error.message):
        return True
    missing = None if is_in_request(error) else re.search(_MISSING, error.message)
    name = missing and (missing[1] or missing[2])
    if name and name.startswith("__") and _is_built_in(name, arch):
        return True
    if not depends_on_target(scan):
        return False
    if name:
        return name in scan.stream.skipped or scan.is_in_library(name)
    # Every large library asks for the target. What counts is that the source's own code changes.
    ours, theirs = scan.stream, program.source.scan(arch).stream
    return ours.texts != theirs.texts or [*ours.decisions.values()] != [*theirs.decisions.values()]


def _is_built_in(name: str, arch: str) -> bool:
    options = [f"--gpu-architecture={arch}", *["--no-cache"] * (toolkit.nvrtc().version >= (12, 9))]
    log = nvrtc.run(f"__device__ void f() {{ {name}; }}", {}, options, [], []).log
    return "is undefined" not in log


def prototype(
    source: Source, arch: str, name: str, expression: str
) -> tuple[CType, tuple[Parameter, ...]]:
    """The result type and the parameters of any function. Structs come without their fields."""
    program = SourceProgram(source, arch, expression)
    result, *types = probe.read_types(
        _ask(program, expression, probe.function_types(expression), f"compile {expression}")
    )
    return result, _named(program, name, types)


def _named(program: SourceProgram, name: str, types: list[CType]) -> tuple[Parameter, ...]:
    """The parameters, with their names if the text gives them beyond doubt."""
    names = program.scan.parameter_names(name) or []
    return tuple(map(Parameter, names if len(names) == len(types) else [""] * len(types), types))


def evaluate(source: Source, arch: str, expression: str) -> bool | int | float:
    """The value of a constant expression."""
    epilogue = f"static constexpr auto __jk_value = ({' '.join(split(expression))});\n"
    program = SourceProgram(source, arch, expression, epilogue)
    what = f"evaluate `{expression}` as a constant number"
    return probe.read_constant(_ask(program, "constant", probe.constant("__jk_value"), what))


def _ask(program: SourceProgram, label: str, question: str, what: str) -> str:
    def answer() -> bytes:
        return program.require(what, [question], []).names[0].encode()

    return program.cached(label, "answer", answer, question).decode()


def lto_ir(source: Source, arch: str) -> bytes:
    """The source's device functions as relocatable LTO IR, without its kernels."""
    program = SourceProgram(source, arch, source.after)

    def make() -> bytes:
        options = ["--dlink-time-opt", "--relocatable-device-code=true"]
        result = program.require("compile the device functions", [], ["LTOIR"], options)
        return result.outputs["LTOIR"]

    return program.cached("functions", "ltoir", make)
