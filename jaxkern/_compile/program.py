"""Compiles a scanned source for one purpose, leaving out what NVRTC cannot take."""

from __future__ import annotations

import copy
import functools
import itertools
import re
from collections import Counter
from collections.abc import Callable, Iterator, Sequence

from jaxkern._compile import diagnostics, lanes, probe
from jaxkern._compile.aids import AIDS, ALL_BUILT_INS, MORE_MATH, UNMARKED_CODE, Aid
from jaxkern._compile.diagnostics import Diagnostic, Teller
from jaxkern._compile.source import Source, configures_headers
from jaxkern._errors import CompileError
from jaxkern._source import constants, includes, repairs, standard, standins, verdicts
from jaxkern._source.blanking import Edit
from jaxkern._source.files import SourceFile
from jaxkern._source.prelude import Prelude, Supplier
from jaxkern._source.preprocess import DirectiveSite
from jaxkern._source.pruning import Pruner
from jaxkern._source.scan import PLAIN_LONG, Scan
from jaxkern._toolchain import cache, fingerprints, nvrtc, precompiled, tile, toolkit, undefined

_MAX_ROUNDS = 50
# Those whose code shapes a compilation.
_OWN_FOLDERS = ("", "_compile", "_source", "_source/include", "_toolchain")
_MAX_OVERTURNS = 3  # A condition that is overturned so often varies between inclusions.
# Under NVRTC these define int64_t as long long.
_WITH_INTEGER_TYPES = ("cuda/std/cstdint", "cuda_pipeline_helpers.h", "cuda_awbarrier_helpers.h")
DIFFERENCE = "differs from nvcc: "
"""How a line of the log starts that the user is warned of."""
_QUIET = "--disable-warnings"  # Applied to the log, since a warning shows an overridden macro.


class SourceProgram:
    """`source` for `arch`, with all that the C++ text `wanted` needs, and then `epilogue`."""

    def __init__(self, source: Source, arch: str, wanted: str, epilogue: str = "") -> None:
        self.source, self.arch, self.wanted, self.epilogue = source, arch, wanted, epilogue
        self._overturns: Counter[DirectiveSite] = Counter()
        self._forgone: frozenset[str] = frozenset()  # what had to go for it to compile
        self._repairs: frozenset[tuple[SourceFile, Edit]] = frozenset()
        self._read(source.scan(arch))

    def _read(self, scan: Scan) -> None:
        """Starts afresh from a scan."""
        self.scan, self.includes = scan, scan.includes
        vars(self).pop("pruner", None)
        self._supplier = Supplier(scan, self.wanted)

    @functools.cached_property
    def pruner(self) -> Pruner:
        return self.scan.pruner(self.wanted)

    @functools.cached_property
    def _aids(self) -> list[Aid]:
        stream = self.scan.stream
        is_bare = len(self.scan.files) == len(self.scan.roots) and not stream.foreign
        is_unmarked = self.pruner.keeps_unmarked_functions() or bool(stream.skimmed)
        aids = [UNMARKED_CODE] * is_unmarked
        return aids if is_bare and not stream.consulted else [*aids, ALL_BUILT_INS]

    @property
    def _has_long_int64(self) -> bool:
        supplier = self._supplier
        is_possible = supplier.is_for_nvcc and not supplier.has_own_long_long
        return is_possible and "long" not in self._forgone and not tile.is_used(self.scan)

    def cached(self, label: str, kind: str, make: Callable[[], bytes], *facts: object) -> bytes:
        """What `make` gives of this program. It is kept only if its key holds all that was read."""
        links = self.includes.links()
        name = cache.entry_name(f"{label}-{self.arch}", kind, *facts, *self._facts(links))
        data = cache.load(name)
        if data is None:
            data = make()
            if self.includes.is_known and self.includes.links() == links:
                cache.store(name, data)
        return data

    def _facts(self, links: list[str]) -> list[object]:
        flags = self.source.flags
        folders = [
            *(o[2:] for o in flags.nvrtc if o.startswith("-I")),
            *toolkit.headers().folders,
        ]
        return [
            (self.arch, self.wanted, self.epilogue, flags.nvrtc, flags.is_relocatable, links),
            (toolkit.nvrtc().identity, toolkit.headers().identity),
            fingerprints.of_package(*_OWN_FOLDERS),
            fingerprints.of_headers([link[1:-1] for link in links if link[0] == "<"], folders),
            *fingerprints.of_options(flags.ptxas),
            *(text for file in self.scan.files for text in (file.name, file.text)),
        ]

    def run(
        self, expressions: Sequence[str], outputs: Sequence[str], options: Sequence[str] = ()
    ) -> nvrtc.Attempt:
        """The result of the last attempt, which failed if nothing more could be dropped."""
        result, logs = self._persist(expressions, outputs, options)
        for other in () if result.ok else self._retreats(result, logs):
            attempt = other._persist(expressions, outputs, options)[0]
            if "code" in other._forgone:  # Only success shows that none of it was needed.
                is_better = attempt.ok and not other._calls_lost_function(attempt)
            else:
                is_better = len(errors_in(attempt.log)) < len(errors_in(result.log))
            if is_better:
                vars(self).update(vars(other))
                result = attempt
            if result.ok:
                break
        if match := re.search(r'redefinition of macro "(\w+)".* of \./jaxkern/defines', result.log):
            raise CompileError(
                f"{match[1]} is given in defines or options, but the source defines it again, and "
                f"its own value would hold. Put its #define between #ifndef {match[1]} and #endif."
            )
        return result

    def _persist(self, *request: Sequence[str]) -> tuple[nvrtc.Attempt, str]:
        """The last attempt, and the logs of all."""
        logs = ""
        for _ in range(_MAX_ROUNDS):
            result = self._attempt(*request)
            logs += result.log
            if result.ok or not self._learn(result.log):
                break
        return result, logs

    def _retreats(self, last: nvrtc.Attempt, logs: str) -> Iterator[SourceProgram]:
        """The program with less of nvcc's meaning, where that may be what NVRTC could not take."""
        remaining = [error for error in errors_in(last.log) if not is_in_request(error)]
        if self.pruner.blames_host(error.message for error in remaining):
            other = copy.copy(self)
            other._forgone, other.pruner = self._forgone | {"code"}, self.pruner.copy()
            yield other
        lines = (line for e in errors_in(logs) for line in (e.message, *_notes(e)))
        # What follows from another error is no reason to compile again.
        errors = "\n".join(line for line in lines if "<error-type>" not in line)
        if self._has_long_int64 and re.search(r"int(64|ptr|max|_fast\d+)_t|\blong\b", errors):
            yield self._variant(self.scan, "long")
        if "__jk_pow" in errors or 'no member "pow"' in errors:
            yield self._variant(self.scan, "pow")
        if self.scan.stream.asks_for_host:
            scan, names = self.scan.reread(names_host=False), re.findall(r'"(\w+)"', errors)
            counts = [
                [each.stream.texts.count(n) for n in names[:20]] for each in (scan, self.scan)
            ]
            if not names or counts[0] != counts[1]:  # It is no mere misspelling.
                yield self._variant(scan, "host")

    def _calls_lost_function(self, result: nvrtc.Attempt) -> bool:
        if "PTX" not in result.outputs or ".extern" not in result.ptx:
            return False
        try:
            undefined.check(result.ptx, result.names, "", filled=result.names)
        except CompileError:
            return True
        return False

    def _variant(self, scan: Scan, forgone: str) -> SourceProgram:
        other = copy.copy(self)
        other._read(scan)
        other._forgone, other._aids = self._forgone | {forgone}, list(self._aids)
        return other

    def require(self, what: str, *request: Sequence[str]) -> nvrtc.Attempt:
        """As `run`, but a failure raises, saying that it cannot do `what`."""
        if not (result := self.run(*request)).ok:
            raise self.failure(result, what)
        return result

    def _learn(self, log: str) -> bool:
        """Changes what the next attempt gets, in answer to a failure. Says whether it could."""
        errors = errors_in(log)
        if self._correct(errors):
            self._aids += [aid for aid in (ALL_BUILT_INS,) if aid not in self._aids]
            return True
        if more := self.includes.after(log):
            self.includes = more
            return True
        aids = [
            aid
            for aid in AIDS
            if aid not in self._aids
            and aid.needs_pytorch <= self.scan.uses_pytorch
            and re.search(aid.symptom, log)
        ]
        self._aids += aids
        if aids:
            return True
        if self._open_libraries(errors):
            return True
        is_repaired = self._repair(errors)
        if self.pruner.drop_rejected(self._culprits(errors)) or is_repaired:
            return True
        return "code" in self._forgone and self.pruner.disable_rejected(self._own_places(errors))

    def _open_libraries(self, errors: Sequence[Diagnostic]) -> bool:
        """Reads in full what was skimmed, if it has host code or needs stand-ins."""
        skimmed = self.scan.stream.skimmed
        places = {error.places[-1][0] for error in errors}
        faulty = [file for file in skimmed if file.name in places or "" in places]
        if faulty:  # Few files of a library for NVRTC are not ready for it.
            more = faulty if all(file.is_for_nvrtc for file in faulty) else skimmed
            self._read(self.scan.reread(opened=self.scan.reading.opened | {f.name for f in more}))
        return bool(faulty)

    def _repair(self, errors: Sequence[Diagnostic]) -> bool:
        files, before = {file.name: file for file in self.scan.files}, self._repairs
        for error in errors:
            if file := files.get(error.file):
                edits = repairs.for_error(self.scan, file, error.line, error.message)
                self._repairs |= {(file, edit) for edit in edits}
        return self._repairs != before

    def _correct(self, errors: Sequence[Diagnostic]) -> bool:
        """Reads the source again if the compiler has overturned a condition."""
        places = {(e.file, e.line) for e in errors if verdicts.SYMPTOM in e.message}
        found = verdicts.overturned(self.scan.stream, places) if places else {}
        found = {site: holds for site, holds in found.items() if site not in self._exempt}
        if found:
            self._overturns.update(found.keys())
            self._read(self.scan.reread(verdicts={**self.scan.reading.verdicts, **found}))
            if "host" not in self._forgone:
                self.source.correct(self.arch, self.scan)
        return bool(found)

    @property
    def _exempt(self) -> set[DirectiveSite]:
        return {site for site, count in self._overturns.items() if count >= _MAX_OVERTURNS}

    def _attempt(
        self, expressions: Sequence[str], outputs: Sequence[str], options: Sequence[str]
    ) -> nvrtc.Attempt:
        edits = self.pruner.edits()
        prelude = self._supplier.prelude(self.pruner, edits, self._has_long_int64)
        if "pow" in self._forgone:
            prelude = prelude._replace(first="", lines=standard.POW_OVERLOAD + prelude.lines)
        if MORE_MATH in self._aids:
            prelude = prelude._replace(lines=self._supplier.more_overloads(edits) + prelude.lines)
        prefix, heavy, rest = self._main(prelude)
        main = prefix + _includes(heavy) + "#pragma nv_hdrstop\n" * bool(heavy) + rest
        for file, checks in verdicts.checks(self.scan.stream, self._exempt).items():
            edits[file] = [*edits.get(file, ()), *checks]
        for file, edit in self._repairs:
            edits.setdefault(file, []).append(edit)
        headers = self.includes.texts(edits) | prelude.texts
        headers.update(standins.closure([main, *headers.values()]))
        if self._has_long_int64 and (prelude.headers or self.scan.stream.foreign):
            headers = _linux_headers() | headers
        if heavy and not options and [*outputs] == ["PTX"]:
            # An unwanted cubin costs less than precompiling again, for the virtual target.
            options = self._options(["PTX", "CUBIN"])
        else:
            options = [*self._options(outputs), *options]
        options += ["--minimal"] * (ALL_BUILT_INS not in self._aids and not heavy)
        if tile.is_used(self.scan):
            tile_options, tile_headers = tile.support()
            options, headers = [*options, *tile_options], tile_headers | headers

        key = (prefix, self._has_long_int64, *heavy, *options)

        def compile_with(more: list[str]) -> nvrtc.Attempt:
            return nvrtc.run(main, headers, [*options, *more], expressions, outputs)

        return precompiled.run(key, compile_with) if heavy else compile_with([])

    def _main(self, prelude: Prelude) -> tuple[str, list[str], str]:
        """The main text: the settings, the headers to precompile, and what follows them."""
        stream = self.scan.stream
        settings, *files = self.scan.roots
        prefix = "".join(f"#define __CUDA_NO_{m}__\n" for aid in self._aids for m in aid.macros)
        is_configured = any(map(configures_headers, stream.defined.difference(self.source.macros)))
        heavy = (
            [] if is_configured else precompiled.heavy_headers([*stream.foreign, *prelude.headers])
        )
        helpers = [aid.header for aid in self._aids if aid.header]
        helpers += [standins.FOLDER + "repairs.h"] * bool(self._repairs)
        helpers += [standins.FOLDER + "assert.h"] * ("NDEBUG" in self.source.macros)
        rest = f"#define __JK_INT64 {'long' if self._has_long_int64 else 'long long'}\n"
        rest += _includes(helpers + prelude.headers) + prelude.lines
        rest += _includes([file.alias for file in files]) + "#undef pow\n" * bool(prelude.first)
        return (
            prefix + settings.text + prelude.first,
            heavy,
            includes.DEFINITION + rest + probe.INCLUDE + self.epilogue,
        )

    def _options(self, outputs: Sequence[str]) -> list[str]:
        """Compilations with equal options share precompiled headers, so few depend on `outputs`."""
        is_virtual = bool(outputs) and "CUBIN" not in outputs
        has_lines = self.arch.startswith("compute") and "LTOIR" not in outputs
        # Without the seed, the names of anonymous namespaces hold the process's id. NVRTC's own
        # cache would start the CUDA driver.
        return [
            "--gpu-architecture="
            + (self.arch.replace("sm_", "compute_") if is_virtual else self.arch),
            "--device-int128",
            *["--generate-line-info"] * has_lines,
            *["--frandom-seed=0", "--no-cache"] * (toolkit.nvrtc().version >= (12, 9)),
            *(option for aid in self._aids for option in aid.options),
            *(option for option in self.source.flags.nvrtc if option != _QUIET),
            *(f"-I{folder}" for folder in toolkit.headers().folders),
        ]

    def _culprits(self, errors: Sequence[Diagnostic]) -> list[tuple[SourceFile, int, str]]:
        """For each error, the outermost of the user's lines that led to it."""
        files = {file.name: file for file in self.scan.files}  # Only these can be pruned.
        culprits = []
        for error in errors:
            name, line = error.places[-1]
            if name in files:
                culprits.append((files[name], line, error.message.partition(": ")[2]))
        return culprits

    def _own_places(self, errors: Sequence[Diagnostic]) -> list[tuple[SourceFile, int, str]]:
        """As `_culprits`, but for each error its own line."""
        return self._culprits([error._replace(details=[]) for error in errors])

    def log(self, result: nvrtc.Attempt) -> str:
        """The compiler's warnings about the user's files, and the list of what was dropped."""
        # Folders and Python files are left out, so that the cache can serve any copy of the source.
        names = [SourceFile(file.name, file.text, "") for file in self.includes.files]
        teller = Teller(names, None, None)
        lines = [
            teller.tell(diagnostic)
            for diagnostic in diagnostics.parse(result.log)
            if (not diagnostic.file or diagnostic.file in teller.files)
            and not self._is_our_doing(diagnostic)
            and not (diagnostic.severity == "warning" and _QUIET in self.source.flags.nvrtc)
        ]
        skipped = sorted(filter(standins.is_host_only, self.scan.stream.foreign))
        lines += [f"dropped host-only includes: {', '.join(skipped)}"] * bool(skipped)
        lines += [f"{file.name}:{line}: {what}" for file, line, what in self.pruner.report()]
        return "\n".join([*lines, *(DIFFERENCE + text for text in self._differences())])

    def _differences(self) -> Iterator[str]:
        """Where the source had to be given another meaning than it has under nvcc."""
        if not self._supplier.is_for_nvcc:
            return
        is_forced = not self._has_long_int64 and not self._supplier.has_own_long_long
        is_named = self.scan.spell("long long") != "long long"
        if is_forced and is_named and re.search(rf"{PLAIN_LONG}|size_t >", self.scan.selectors):
            yield (
                "this source compiles only if int64_t is `long long`, and not `long`, so it does "
                "not select what is written for `long`. Write that for int64_t and uint64_t, and "
                "cast where a `long long*` is needed."
            )
        if "pow" in self._forgone:
            yield "pow(float, int) is computed as a float. To compute it as a double, cast to that."
        if "host" in self._forgone:
            yield (
                "the code that this source selects by __GNUC__, __linux__ or the host's processor "
                "does not compile with NVRTC, so those macros were left undefined. Add "
                "`&& !defined(__CUDACC_RTC__)` to its condition."
            )

    def _is_our_doing(self, diagnostic: Diagnostic) -> bool:
        """Whether it calls something unused that what we dropped may have used."""
        if (
            "redefinition of macro" in diagnostic.message
            and f"of {nvrtc.MAIN_NAME}" in diagnostic.message
        ):
            return True
        if "extra text" in diagnostic.message and includes.MACRO in "".join(diagnostic.details):
            return True  # The `>` of a computed `<a.h>` comes before ours.
        match = re.search(r'(\w+)(<.*>)?(\(.*)?" was (declared|set) but never', diagnostic.message)
        return bool(match and self.pruner.dropped and self.pruner.declares(match[1]))

    def failure(self, result: nvrtc.Attempt, what: str, advice: Sequence[str] = ()) -> Exception:
        """The error to raise for a failed `result`."""
        if unresolved := undefined.in_log(result.log, self.how_to_define()):
            return unresolved
        log = re.sub(f'(?<="){includes.PREFIX}|__jk_(?=pow\\b)', "", result.log)
        errors = errors_in(log) or diagnostics.parse(log)
        header = diagnostics.missing_include(errors)
        if header and (missing := toolkit.missing_header(header)):
            return missing
        if "cuda::tiles" in result.log and (old := tile.too_old()):
            return tile.unusable("Code that uses cuda::tiles", f"found {old}.")
        # What follows the source fails whenever the source does, and says nothing more.
        errors = [e for e in errors if not is_in_request(e)] or errors[:1]
        main = self.scan.tree.main
        teller = Teller(self.includes.files, None if main.label else main, self.source.origin)
        advice = [*diagnostics.advise(errors, self.scan, self.pruner, teller, self.arch), *advice]
        return CompileError(
            "\n".join([f"Cannot {what} for {self.arch}.", teller.tell_errors(errors), *advice])
        )

    def how_to_define(self) -> str:
        """The advice for a name without a definition, which may be among what was dropped."""
        declared = {found.name for found in self.scan.outline.declarations if found.body is None}
        dropped = [
            f"\n  The definition of `{found.name}` was dropped: {reason}."
            for found, reason in self.pruner.dropped.items()
            if reason and found.on_device and found.body is not None and found.name in declared
        ]
        return undefined.IN_SOURCE + "".join(dropped[:5])


def _includes(names: Sequence[str]) -> str:
    return "".join(f"#include <{name}>\n" for name in names)


def _notes(error: Diagnostic) -> list[str]:
    """The lines that the compiler adds to an error, without the one of the source."""
    lines = error.details
    return [
        line for line, after in zip(lines, [*lines[1:], ""], strict=False) if after.strip() != "^"
    ]


@functools.cache
def _linux_headers() -> dict[str, str]:
    texts = toolkit.header_texts(*_WITH_INTEGER_TYPES)
    return {name: constants.with_linux_types(text) for name, text in texts.items()}


def errors_in(log: str) -> list[Diagnostic]:
    """The errors among a log's messages, each with the instantiations that led to it."""
    found: list[Diagnostic] = []
    for diagnostic in diagnostics.parse(log):
        if diagnostic.severity != "note":
            found.append(diagnostic)
        elif found:  # The compiler lists them after the notes, as on a static assertion's values.
            trace = itertools.dropwhile(lambda d: "detected during" not in d, diagnostic.details)
            found[-1].details.extend(trace)
    return [diagnostic for diagnostic in found if diagnostic.is_error]


def is_in_request(error: Diagnostic) -> bool:
    """Whether an error is in what we appended to the source."""
    ours = ("__nv_name_map", standins.FOLDER + "probe.h", lanes.HEADER, nvrtc.MAIN_NAME)
    return error.file in ours
