"""Helpers for the tests of compiling."""

import textwrap

import numpy as np

import jaxkern as jk


def values(kernel, count=1, dtype=None):
    """What one thread of a kernel writes through its only parameter."""
    return np.asarray(kernel(1, 1)(jk.out((count,), dtype, fill=0))).tolist()


def compute(expressions, before="", ctype="float", **settings):
    """The values of C++ expressions in a kernel that follows the text `before`."""
    lines = "".join(f"  out[{i}] = ({text});\n" for i, text in enumerate(expressions))
    cu = jk.Module(f"{before}\n__global__ void k({ctype}* out) {{\n{lines}}}", **settings)
    return values(cu.k, len(expressions))


def write(folder, files):
    """Writes texts by their relative paths, and returns the path of the first."""
    for name, text in files.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(textwrap.dedent(text))
    return folder / next(iter(files))


def declared(kernel):
    return ", ".join(map(repr, kernel.signature))
