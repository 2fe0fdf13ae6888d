"""What a source declares for one target, and the texts that the compiler gets for one kernel."""

from __future__ import annotations

import functools
import itertools
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from jaxkern._collector import uncollected
from jaxkern._source import standins
from jaxkern._source.declarations import (
    ATTRIBUTES,
    KERNEL_QUALIFIERS,
    Category,
    Declaration,
    Outline,
)
from jaxkern._source.files import SourceFile, Tree
from jaxkern._source.heads import Head, head, parameter_names
from jaxkern._source.includes import Includes
from jaxkern._source.macros import Macros
from jaxkern._source.preprocess import Reading, preprocess
from jaxkern._source.pruning import Pruner
from jaxkern._source.tokens import is_name, join, split, tokenize

PLAIN_LONG = r"(?<!long )\blong\b(?! long| double)"
"""The pattern of that type in `Scan.selectors`."""


class Scan:
    """The declarations of `roots`, which are read in turn with the `predefined` macros."""

    @uncollected()
    def __init__(
        self,
        tree: Tree,
        roots: Sequence[SourceFile],
        predefined: Mapping[str, object],
        reading: Reading,
    ) -> None:
        self.tree, self.roots, self.predefined, self.reading = tree, roots, predefined, reading
        self.stream = preprocess(tree, roots, predefined, reading)
        self.outline = Outline(self.stream.texts)
        self.includes = Includes(tree, [*roots, *self.stream.bases], self.stream)
        self.files = self.includes.files
        self.functions: dict[str, list[Declaration]] = defaultdict(list)
        self.variables: list[str] = []
        self._classes: dict[str, list[Declaration]] = defaultdict(list)
        self._templates: dict[str, list[Declaration]] = defaultdict(list)
        self._opened: dict[str, Scan | None] = {}
        for declaration in self.outline.declarations:
            self._index(declaration)

    def _index(self, declaration: Declaration) -> None:
        if declaration.template is not None:
            self._templates[declaration.name].append(declaration)
        if declaration.category is Category.FUNCTION:
            if (
                declaration.on_device
                and declaration.name != "operator"
                and not declaration.is_instantiation
            ):
                self.functions[declaration.qualified_name].append(declaration)
        elif not declaration.words.isdisjoint(("__device__", "__constant__")):
            self.variables += ["::".join((*declaration.scope, name)) for name in declaration.names]
        elif declaration.category is Category.CLASS:
            self._classes[declaration.name].append(declaration)

    def reread(self, **changes: Any) -> Scan:
        """The same source, with these fields of its `Reading` changed."""
        return Scan(self.tree, self.roots, self.predefined, self.reading._replace(**changes))

    def opening(self, pattern: str = "") -> Scan:
        """The scan with those files of libraries read in full that match the pattern."""
        if pattern not in self._opened:
            names = {file.name for file in self.stream.skimmed if re.search(pattern, file.text)}
            self._opened[pattern] = (
                self.reread(opened=self.reading.opened | names) if names else None
            )
        return self._opened[pattern] or self

    def is_in_library(self, name: str) -> bool:
        """Whether a file that was only skimmed has the name."""
        return any(re.search(word(name), file.text) for file in self.stream.skimmed)

    @functools.cached_property
    def uses_pytorch(self) -> bool:
        return any(map(standins.is_pytorch, self.stream.foreign))

    def specializes_for(self, names: Iterable[str]) -> bool:
        """Whether the head of a specialisation has one of the names."""
        wanted = set(names)
        return any(
            not wanted.isdisjoint(self.stream.texts[d.first : d.body.start if d.body else d.stop])
            for d in self.outline.declarations
            if d.specialized
        )

    def overloads(self, name: str) -> list[Declaration]:
        """The definitions of a function, or else its prototypes, without specialisations."""
        found = [d for d in self.functions.get(name, ()) if not d.specialized]
        return [d for d in found if d.body is not None] or found[:1]

    def head(self, declaration: Declaration) -> Head:
        """The head of a function, with the default template arguments of its prototypes."""
        result = head(self.stream.texts, declaration)
        for other in self.functions.get(declaration.qualified_name, ()):
            earlier = head(self.stream.texts, other).template if other.body is None else None
            if earlier and result.template and len(earlier) == len(result.template):
                pairs = zip(result.template, earlier, strict=True)
                merged = (a._replace(default=a.default or b.default) for a, b in pairs)
                result = result._replace(template=tuple(merged))
        return result

    def may_hide_kernel(self, name: str) -> bool:
        """Whether faulty text may hide a kernel. The compiler will say."""
        texts = self.stream.texts
        return _declares_kernel(texts, name) or (not self.outline.balanced and name in texts)

    def quote(self, declaration: Declaration) -> str:
        """A function's place and head, for an error."""
        file, line = self.stream.line_of(declaration.first)
        tokens = self.stream.texts[declaration.first : declaration.parameters.stop + 1]
        place = f"{file.label}:" if file.label else "line "
        return f"{place}{line}: {join(tokens)}"

    def class_head(self, name: str) -> Head | None:
        """The head of the class of that name, unless there are several."""
        scan = self if name in self._classes else self.opening(rf"(struct|class)\s+{word(name)}")
        found = scan._classes.get(name, [])
        return head(scan.stream.texts, found[0]) if len(found) == 1 else None

    def alias_head(self, name: str) -> Head | None:
        """The head of the alias template of that name, unless anything else has the name."""
        scan = self if name in self._templates else self.opening(rf"using\s+{word(name)}\s*=")
        found = scan._templates.get(name, [])
        is_alias = len(found) == 1 and "using" in found[0].words and found[0].bases.start
        return head(scan.stream.texts, found[0]) if is_alias else None

    def qualify(self, name: str, scope: tuple[str, ...]) -> str:
        """The name with those of the namespaces in `scope` that it is found in from there."""
        while scope and (*scope, name) not in self._paths:
            scope = scope[:-1]
        return "::".join((*scope, name))

    @functools.cached_property
    def _paths(self) -> set[tuple[str, ...]]:
        """The qualified names of all that is in a namespace, inner namespaces included."""
        paths = set()
        for found in self.outline.declarations:
            is_scoped_enum = "enum" in found.words and found.words & {"class", "struct"}
            paths |= {(*found.scope, n) for n in found.names[: 1 if is_scoped_enum else None]}
            paths |= {found.scope[: i + 1] for i in range(len(found.scope))}
        return paths

    def parameter_names(self, name: str) -> list[str] | None:
        """The names in a function's only definition, if they stand there beyond doubt."""
        found = [d for d in self.functions.get(name, ()) if d.body is not None]
        if len(found) != 1 or found[0].name in self.stream.skipped:
            return None
        stream, span = self.stream, found[0].parameters
        if span.stop >= len(stream.texts):
            return None
        file, start = stream.locate(stream.starts[span.start - 1])
        written = tokenize(file.text[start : stream.ends[span.stop] - stream.bases[file]]).texts
        if written[:1] != ["("] or any(token[0] == "#" for token in written):
            return None
        names = parameter_names(stream.texts[span.start : span.stop])
        is_plain = all(names) and not any(map(self._is_macro, stream.skipped.intersection(names)))
        return names if is_plain and names == parameter_names(written[1:-1]) else None

    def _is_macro(self, name: str) -> bool:
        pattern = rf"define\s+{re.escape(name)}\b"
        return any(re.search(pattern, file.text) for file in self.files)

    @uncollected()
    def pruner(self, wanted: str) -> Pruner:
        """What to drop when compiling for the names in the text `wanted`."""
        names = {*Macros(self.stream.macros.table).expand(split(wanted))}
        return Pruner(self.stream, self.outline, filter(is_name, names), self.is_in_library)

    @functools.cached_property
    def selectors(self) -> str:
        """The types that specialisations, overloads and `is_same` select by, as one text."""
        texts, parts = self.stream.texts, []
        for found in self.outline.declarations:
            if found.specialized and found.category is not Category.FUNCTION:
                parts += texts[found.first : found.body.start if found.body else found.stop]
            elif found.specialized or len(self.overloads(found.qualified_name)) > 1:
                parts += texts[found.first : found.parameters.stop + 1]
        for at in (i for i, token in enumerate(texts) if token in ("is_same", "is_same_v")):
            parts += itertools.takewhile(lambda token: token != ">", texts[at : at + 16])
        return " ".join(parts)

    def spell(self, ctype: str) -> str:
        """The type of a dtype, which is given as CUDA's library has it, as this source has it."""
        if ctype.startswith("cuda::std::complex") and self._uses_std_complex:
            return ctype.removeprefix("cuda::")
        if ctype.endswith("long long") and self._uses_int64:
            return "uint64_t" if ctype.startswith("unsigned") else "int64_t"
        return ctype

    @functools.cached_property
    def _uses_std_complex(self) -> bool:
        if "complex" not in self.stream.texts:
            return False
        text = " ".join(self.stream.texts)
        pattern = r"(?<!cuda :: )std :: complex|using namespace std\b"
        return "cuda :: std :: complex" not in text and bool(re.search(pattern, text))

    @functools.cached_property
    def _uses_int64(self) -> bool:
        """A source that selects by `long long` alone is launched with that."""
        if re.search(rf"int64_t|{PLAIN_LONG}", self.selectors):
            return True
        is_named = not {"int64_t", "uint64_t"}.isdisjoint(self.stream.texts)
        return "long long" not in self.selectors and (is_named or self.uses_pytorch)


def word(name: str) -> str:
    """The pattern of a whole word. It starts with a literal, which makes the search quick."""
    return rf"{re.escape(name)}\b(?<!\w{re.escape(name)})"


def _declares_kernel(texts: list[str], name: str) -> bool:
    """Whether `name(` follows `__global__` within one statement."""
    is_kernel = False
    for token, following in itertools.pairwise(texts):
        is_kernel = token in KERNEL_QUALIFIERS or (is_kernel and token not in (";", "{"))
        if is_kernel and token == name and following == "(" and name not in ATTRIBUTES:
            return True
    return False
