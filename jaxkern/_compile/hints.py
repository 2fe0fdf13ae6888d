"""What to do about the compiler's commonest complaints."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence

from jaxkern._compile import nvrtc, toolchain
from jaxkern._compile.diagnostics import Diagnostic, Teller
from jaxkern._source.pruning import Pruner
from jaxkern._source.scan import Scan


def missing_include(errors: Sequence[Diagnostic]) -> str | None:
    """The header that could not be found, if that is among the errors."""
    matches = (
        re.search(r'(?:cannot|could not) open source file "(.*?)"', e.message) for e in errors
    )
    return next((match[1] for match in matches if match), None)


def advise(
    errors: Sequence[Diagnostic], scan: Scan, pruner: Pruner, teller: Teller
) -> Iterator[str]:
    """A sentence or two for each likely cause."""
    messages = "\n".join(error.message for error in errors)
    header = missing_include(errors)
    if header == "curand_kernel.h":
        yield "It is cuRAND's. Run: pip install nvidia-curand"
    elif header:
        folders = ", ".join([*scan.tree.folders, *toolchain.headers().folders])
        yield (
            f"The header {header} is not in {folders}. Add its folder to include_dirs, or give its "
            f'text in headers. If only host code needs it, pass headers={{"{header}": ""}}.'
        )
    if not scan.tree.main.label and re.search("missing closing quote|quoted string", messages):
        yield (
            'If a "\\n" in the source became a real line break, make the Python string raw: '
            'r"""...""".'
        )
    if (
        any(ord(character) > 127 for e in errors for character in "".join(e.details[:1]))
        and "token" in messages
    ):
        yield "The line has characters outside ASCII, such as curly quotes or a dash. Retype them."
    macro = re.search(r'identifier "([A-Z\d_]+|[A-Z][a-z]{0,3})" is undefined', messages)
    if macro and not pruner.declares(macro[1]):
        yield f'If {macro[1]} is a macro from the build, pass defines={{"{macro[1]}": ...}}.'
    if "--gpu-architecture" in messages:
        known = ", ".join(f"sm_{number}" for number in nvrtc.supported_architectures())
        yield "NVRTC {}.{} compiles for {}.".format(*toolchain.nvrtc().version, known)
    for declaration, reason in pruner.dropped.items():
        if reason and f'"{declaration.name}"' in messages:
            file, line = scan.stream.line_of(declaration.first)
            place = teller.place(file.name, line)
            yield f"`{declaration.name}`, at {place}, was dropped: {reason}."
