"""What the compiler reads ahead of a source: the stand-ins for the names that it uses."""

from __future__ import annotations

import functools
import itertools
import re
from collections.abc import Iterator, Mapping
from typing import NamedTuple

from jaxkern._source import constants, standard, standins
from jaxkern._source.blanking import Edit, apply
from jaxkern._source.declarations import Category, Declaration
from jaxkern._source.files import SourceFile
from jaxkern._source.pruning import Pruner
from jaxkern._source.scan import Scan, word
from jaxkern._source.tokens import places, split, words

DTYPE_MACROS = {
    "long long": "__JK_DTYPE_INT64",
    "unsigned long long": "__JK_DTYPE_UINT64",
    "cuda::std::complex<float>": "__JK_DTYPE_COMPLEX64",
    "cuda::std::complex<double>": "__JK_DTYPE_COMPLEX128",
}
"""What a macro has for the dtypes whose spelling depends on the source."""

_NAMESPACES = words("std cuda cuda::std thrust cub at c10")


class Prelude(NamedTuple):
    """`first` precedes all headers, and `lines` follow the `headers`. `texts` are made to order."""

    first: str
    headers: list[str]
    lines: str
    texts: dict[str, str]


class Supplier:
    """Makes the preludes of a scan, for the names in the text `wanted`."""

    def __init__(self, scan: Scan, wanted: str) -> None:
        self.scan, self._stream = scan, scan.stream
        self._wanted = _names(split(wanted))
        self._of_files: dict[tuple[SourceFile, tuple[Edit, ...]], set[str]] = {}
        self.is_for_nvcc = constants.AS_NVRTC not in scan.stream.defined

    def prelude(
        self, pruner: Pruner, edits: Mapping[SourceFile, list[Edit]], is_long: bool
    ) -> Prelude:
        """What supplies the names that are left after `edits`. `is_long` is about `int64_t`."""
        used = self._used(edits)
        spelled = {m: self.scan.spell(ctype) for ctype, m in DTYPE_MACROS.items() if m in used}
        used |= _names(split(" ; ".join(spelled.values())))
        declared = self._declared | self._macros_left_to_the_source
        headers, lines = standins.supply(used, declared, self._stream.foreign, is_long)
        for name, header in standins.if_needed(used).items():
            headers += [header] * pruner.needs(name.rpartition(":")[2])
        lines += "".join(f"#define {macro} {ctype}\n" for macro, ctype in spelled.items())
        if self.scan.reading.names_host and self.is_for_nvcc:
            hosts = [name for name in constants.HOST if name in used]
            lines += "".join(f"#define {constants.private(n)} {constants.HOST[n]}\n" for n in hosts)
        math = standard.overloads(used - self._templates) if self.is_for_nvcc else ""
        texts = standins.macro_headers(used - self._declared, is_long)
        return Prelude(self._pow(used), headers, math + lines, texts)

    def more_overloads(self, edits: Mapping[SourceFile, list[Edit]]) -> str:
        """The overloads of <cmath> that `prelude` leaves out, for a call that proves ambiguous."""
        used = self._used(edits)
        lines = standard.overloads(used & self._templates if self.is_for_nvcc else used)
        return lines + standard.POW_OVERLOAD * ("pow" in used and not self._pow(used))

    def _pow(self, used: set[str]) -> str:
        if "pow" not in used or "pow" in self._wanted or not self.is_for_nvcc:
            return ""
        if "pow" in self._stream.defined:
            return ""
        # A parameter or a field keeps its name, which the caller may give, and so does the
        # argument of a macro, which may paste it into another name.
        is_name = any(map(self._names_pow, self.scan.outline.declarations)) or any(
            re.search(word("pow") + r"\s*[,)]", file.text) for file in self._stream.bases
        )
        macro = "pow(...) __jk_pow(__VA_ARGS__)" if is_name else "pow __jk_pow"
        return f"#include <jaxkern/std_pow.h>\n#define {macro}\n"

    def _names_pow(self, found: Declaration) -> bool:
        if found.is_kernel:
            return "pow" in self._stream.texts[found.parameters.start : found.parameters.stop]
        is_data = found.category is Category.OTHER and "using" not in found.words
        return (is_data and "pow" in found.names) or any(map(self._names_pow, found.members))

    def _used(self, edits: Mapping[SourceFile, list[Edit]]) -> set[str]:
        used = self._wanted | standard.plain_names(self._stream.texts)  # Macros may paste these.
        for file in self._stream.bases:
            key = (file, tuple(edits.get(file, ())))
            if key not in self._of_files:
                self._of_files[key] = self._names_in(*key)
            used |= self._of_files[key]
        if "using namespace std" in used:
            used |= {"std::" + name for name in standard.unqualified(used - self._declared)}
        return used

    def _names_in(self, file: SourceFile, edits: tuple[Edit, ...]) -> set[str]:
        if file.is_for_nvrtc and file.name not in self.scan.reading.opened:
            return set()
        if file not in self._stream.skimmed:
            if edits:
                return _names(split(apply(file.text, edits)))
            return _names([*_with_directives_split(file.tokens.texts)])
        text = "".join(file.text[span.start : span.stop] for span in self._stream.skimmed[file])
        text = re.sub(r"(?s)/(?:/[^\n]*+|\*.*?\*/)", " ", text)
        paths = set(re.findall(r"\w++(?:::\w++)*+", text))
        return _names([token for path in paths for token in (*re.split("(::)", path), ";")])

    @functools.cached_property
    def _templates(self) -> set[str]:
        """The source's own function templates, beside which one of ours could be ambiguous."""
        found = self.scan.outline.declarations
        return {
            d.name for d in found if d.template is not None and not d.scope
        } | self._stream.defined

    @functools.cached_property
    def _declared(self) -> set[str]:
        """The qualified names that the source declares itself, other than as macros."""
        texts = self._stream.texts
        # Code written for NVRTC has local constants such as M_PI.
        own = {a for a, b in itertools.pairwise(texts) if b == "=" and a[:2].isupper()}
        names: set[str] = set()
        for found in self.scan.outline.declarations:
            is_alias = "=" in texts[found.first : found.stop]
            borrows = "using" in found.words and not is_alias
            overloads = found.category is Category.FUNCTION and not found.scope
            if overloads and found.name in standins.WARP_FUNCTIONS:
                overloads = found.template is None and found.name != "WARP_BALLOT"
            if not (borrows or overloads or found.specialized):
                names.update("::".join((*found.scope, name)) for name in found.names)
            enums = (each for each in (found, *found.members) if "enum" in each.words)
            own.update(name for each in enums for name in each.names)
        return (names - self._redeclared) | standard.plain_names(own).difference(
            constants.types(True)
        )

    @functools.cached_property
    def _redeclared(self) -> set[str]:
        """The C library's types that the source uses before it declares them again."""
        texts, types = self._stream.texts, constants.types(True)
        firsts: dict[str, int] = {}
        for found in self.scan.outline.declarations if self._stream.foreign else ():
            for name in types.keys() & found.names:
                firsts.setdefault(name, found.first)
        return {name for name, first in firsts.items() if texts.index(name) < first}

    @functools.cached_property
    def _macros_left_to_the_source(self) -> set[str]:
        """The macros that it defines, and those that only an include of its own may define."""
        always, *others = constants.macros(True).values()
        names = self._stream.defined.difference(always if self.is_for_nvcc else ())
        return names | self._stream.consulted.intersection(itertools.chain(*others))

    @functools.cached_property
    def has_own_long_long(self) -> bool:
        """Whether the source declares `int64_t` itself, as code for NVRTC does."""
        return any(
            not found.scope
            and not {"int64_t", "uint64_t"}.isdisjoint(found.names)
            and self._stream.texts[found.first : found.stop].count("long") == 2
            for found in self.scan.outline.declarations
        )


def _with_directives_split(tokens: list[str]) -> Iterator[str]:
    for token in tokens:
        if token[0] == "#":
            yield from split(token)
        else:
            yield token


def _names(tokens: list[str]) -> set[str]:
    """The names among `tokens`, on their own and in the namespaces that have stand-ins."""
    names = set(filter(str.isidentifier, set(tokens)))
    paths: dict[int, str] = {}  # by the index of their last name
    for at in places("::", tokens[1:-1]):
        scope, name = paths.get(at, tokens[at]), tokens[at + 2]
        if scope in _NAMESPACES and name.isidentifier():
            paths[at + 2] = f"{scope}::{name}"
    if any(tokens[at : at + 3] == ["using", "namespace", "std"] for at in places("using", tokens)):
        names.add("using namespace std")
    return names.union(paths.values())
