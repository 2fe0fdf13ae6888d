"""Statements in two languages, and the ways to make a list of them smaller."""

import re
import textwrap
from dataclasses import dataclass, replace


@dataclass(frozen=True)
class Statement:
    """A line `@0` stands for the first body. Any statement can go, and leave a sound kernel."""

    cuda: str
    twin: str
    bodies: tuple = ()
    is_wrapper: bool = False  # Whether its bodies are sound without it.


def same(text):
    """An assignment or a call, which both languages spell alike."""
    return Statement(f"{text};", text)


def render(statements, language):
    def fill(statement):
        def body(match):
            return textwrap.indent(render(statement.bodies[int(match[2])], language), match[1])

        return re.sub(r"(?m)^( *)@(\d)$", body, getattr(statement, language))

    lines = "\n".join(map(fill, statements)).splitlines()
    return "\n".join(filter(str.strip, lines)) or {"cuda": "", "twin": "pass"}[language]


def smaller(statements):
    """The tuples of statements that lack one, at any depth."""
    for k, statement in enumerate(statements):
        before, after = statements[:k], statements[k + 1 :]
        yield before + after
        for j, body in enumerate(statement.bodies):
            if statement.is_wrapper:
                yield before + body + after
            for less in smaller(body):
                bodies = (*statement.bodies[:j], less, *statement.bodies[j + 1 :])
                yield (*before, replace(statement, bodies=bodies), *after)
