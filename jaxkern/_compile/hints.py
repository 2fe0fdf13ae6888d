"""What to do about the compiler's commonest complaints."""

from __future__ import annotations

import os
import re
from collections.abc import Iterator, Sequence

from jaxkern._arch import capability_of
from jaxkern._compile.diagnostics import Diagnostic, Teller
from jaxkern._source.pruning import Pruner
from jaxkern._source.scan import Scan
from jaxkern._toolchain import nvrtc, toolkit


def missing_include(errors: Sequence[Diagnostic]) -> str | None:
    """The header that could not be found, if that is among the errors."""
    matches = (
        re.search(r'(?:cannot|could not) open source file "(.*?)"', e.message) for e in errors
    )
    return next((match[1] for match in matches if match), None)


def advise(
    errors: Sequence[Diagnostic], scan: Scan, pruner: Pruner, teller: Teller, arch: str
) -> Iterator[str]:
    """A sentence or two for each likely cause."""
    messages = "\n".join(error.message for error in errors)
    header = missing_include(errors)
    if header:
        yield _advise_on_header(header, scan)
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
        yield toolkit.advise_on_target(capability_of(arch), nvrtc.supported_architectures())
    for declaration, reason in pruner.dropped.items():
        if reason and f'"{declaration.name}"' in messages:
            file, line = scan.stream.line_of(declaration.first)
            place = teller.place(file.name, line)
            yield f"`{declaration.name}`, at {place}, was dropped: {reason}."


def _advise_on_header(header: str, scan: Scan) -> str:
    if header == "curand_kernel.h":
        wheel = "nvidia-curand-cu12" if toolkit.major_version() == 12 else "nvidia-curand"
        return f"It is cuRAND's. Run: pip install {wheel}"
    if os.path.isabs(header):
        return f"There is no file {header}. Correct its path, or give its text in headers."
    for folder in scan.tree.toolkits:
        if os.path.isfile(os.path.join(folder, header)):
            return (
                f"{folder} has it, but is not searched: it holds a CUDA toolkit, whose headers may "
                "not match the compiler. Copy or link what you need into another folder, and add "
                "that to include_dirs."
            )
    folders = ", ".join([*scan.tree.folders, *toolkit.headers().folders])
    return (
        f"The header {header} is not in {folders}. Add its folder to include_dirs, or give its "
        f'text in headers. If only host code needs it, pass headers={{"{header}": ""}}.'
    )
