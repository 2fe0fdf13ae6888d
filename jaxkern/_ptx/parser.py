"""The PTX parser. It takes linear time, and any text gives a `Module` or a `CompileError`."""

import functools
import re

from jaxkern._collector import uncollected
from jaxkern._ptx import declarations
from jaxkern._ptx.bodies import BodyReader
from jaxkern._ptx.ir import Alias, File, Function, Item, Module, Verbatim
from jaxkern._ptx.tokens import Tokens, blank_comments

_DECLARES = declarations.SPACES.union(declarations.LINKAGES)
_VERSION = re.compile(r"(\d{1,4})\.(\d{1,4})")


@functools.lru_cache(maxsize=4)
def parse(text: str) -> Module:
    """The module that `text` spells."""
    return _ModuleReader(text, skims=False).read()


@functools.lru_cache(maxsize=4)
def outline(text: str) -> Module:
    """The module's declarations alone. Instructions are skipped unread, so bodies are empty."""
    return _ModuleReader(text, skims=True).read()


class _ModuleReader:
    def __init__(self, text: str, skims: bool) -> None:
        self.tokens = Tokens(blank_comments(text))
        self.skims = skims
        self.items: list[Item] = []
        self.names: set[str] = set()
        self.defined: set[str] = set()

    @uncollected()
    def read(self) -> Module:
        tokens = self.tokens
        tokens.expect(".version")
        version = _VERSION.fullmatch(tokens.token) or tokens.expected("a version such as 8.0")
        tokens.take()
        tokens.expect(".target")
        target = tokens.separated(tokens.identifier)
        address_size = tokens.integer() if tokens.accept(".address_size") else 32
        while tokens.token:
            self._statement()
        return Module((int(version[1]), int(version[2])), target, address_size, tuple(self.items))

    def _statement(self) -> None:
        tokens = self.tokens
        start = tokens.start
        if tokens.token in _DECLARES:
            self._declaration()
        elif tokens.accept(".file"):
            number, path = tokens.integer(), _unescape(tokens.string())
            while tokens.accept(","):
                tokens.integer()
            self.items.append(File(number, path, tokens.since(start)))
        elif tokens.accept(".section"):
            name = tokens.take()
            tokens.skip_past("}")
            self.items.append(Verbatim(name, tokens.since(start)))
        elif tokens.accept(".alias"):
            name = tokens.identifier()
            tokens.expect(",")
            self.items.append(Alias(name, tokens.identifier()))
            tokens.expect(";")
        elif declarations.read_pragma(tokens):
            self.items.append(Verbatim(".pragma", tokens.since(start)))
        elif not tokens.accept(";"):
            self._declaration()

    def _declaration(self) -> None:
        tokens = self.tokens
        linkage = declarations.read_linkage(tokens)
        if tokens.token in (".entry", ".func"):
            self.items.append(self._function(linkage))
            return
        if not declarations.starts_variable(tokens):
            tokens.expected("a function or a variable")
        for variable, family in declarations.read_variables(tokens, linkage):
            if family is not None:
                tokens.fail("only a function may declare a family such as `%r<10>`")
            self.items.append(variable)
            self.names.add(variable.name)

    def _function(self, linkage: str) -> Function:
        tokens = self.tokens
        start = tokens.start
        is_entry = tokens.take() == ".entry"
        attribute = declarations.read_attribute(tokens)
        results = declarations.read_parameters(tokens)
        name = tokens.identifier()
        parameters = declarations.read_parameters(tokens)
        directives = declarations.read_directives(tokens)
        head = Function(
            name, is_entry, linkage, results, parameters, directives, attribute=attribute
        )
        self.names.add(name)
        if tokens.token == "{":
            if name in self.defined:
                tokens.seek(start)
                tokens.fail(f"`{name[:80]}` is defined twice")
            self.defined.add(name)
            return BodyReader(tokens, head, self.names).read(self.skims)
        if tokens.token and tokens.token not in (*declarations.LINKAGES, ".entry", ".func"):
            tokens.expect(";")
        return head


def _unescape(path: str) -> str:
    """Compilers write quotes, backslashes and the bytes beyond ASCII as C does."""

    def byte(match: re.Match[bytes]) -> bytes:
        return bytes([int(match[1], 8)]) if match[1] else match[2]

    data = re.sub(rb"\\(?:([0-3][0-7]{2})|(.))", byte, path.encode(errors="replace"))
    return data.decode(errors="replace")
