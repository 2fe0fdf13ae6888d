"""Puts a writer's statements into a kernel with just the parameters that they use, and a twin."""

import math
import random
import re
from dataclasses import dataclass
from types import SimpleNamespace

import jax.numpy as jnp
import numpy as np
from jax import lax

import jaxkern as jk

from .expressions import THREAD
from .reals import LANES, Real
from .text import Statement, render, same
from .threads import Threads
from .writer import HELPERS


@dataclass(frozen=True)
class Array:
    """A float argument. `role` is "in", or how a buffer starts: "inout", "fill" or "empty"."""

    declaration: str
    dtype: np.dtype
    size: int
    role: str = "in"

    def padded(self, values):
        return np.pad(
            np.float64(values), (0, (LANES if self.size <= LANES else 4 * LANES) - self.size)
        )


def _declared(declaration, name, value):
    return Statement(f"{declaration} {name} = {value};", f"{name} = {value}")


class Kernel:
    def __init__(self, writer, body, functions):
        self.writer = writer
        self.dtype = np.dtype(np.float64 if writer.is_double else np.float32)
        self.statements = (*body, same("out[i] = v0 + v1 * squash(v2)"))
        self.functions = ()
        for name in reversed(functions):
            if self.uses(name):
                self.functions = (functions[name], *self.functions)
        for name, statement in reversed(self.preludes().items()):
            if self.uses(name):
                self.statements = (statement, *self.statements)
        self.arrays = {name: x for name, x in self.all_arrays().items() if self.uses(name)}
        self.integers = {name: x for name, x in self.all_integers().items() if self.uses(name)}
        self.twin = render((*self.functions, *self.statements), "twin")
        self.source = self.write_source()
        self.options = ["--use_fast_math"] * writer.fast_math

    def uses(self, name):
        text = render((*self.functions, *self.statements), "cuda")
        return re.search(rf"(?<![.\w]){name}\b", text) is not None

    def choice(self, subject, *choices):
        """A random choice that stays the same while a program shrinks."""
        return random.Random(f"{self.writer.seed}/{subject}").choice(choices)

    def preludes(self):
        """What must come first if a name is used."""
        size, is_guarded = self.writer.block_size, self.writer.leaving == THREAD
        block = "(i - t)"
        return {
            "out": Statement("if (i >= n) return;" * is_guarded, "leave(i >= n)" * is_guarded),
            "m": _declared("int", "m", f"max(1, min({size}, n - {block}))"),
            "v0": _declared("F", "v0", "x[i]"),
            "v1": _declared("F", "v1", f"w[{self.choice('v1', 'i', 't', 'index[i]')}]"),
            "v2": _declared("F", "v2", self.choice("v2", "F(0.4321)", "v0 * v1", "a")),
            "p": _declared("const F*", "p", "x"),
            "l": Statement(
                "F l[4] = {v0, v1, F(0.6123), w[b]};",
                f"l = array(size={4 * LANES}) + 4 * i\n"
                "l[0], l[1], l[2], l[3] = v0, v1, F(0.6123), w[b]",
            ),
            "yb": _declared("F*", "yb", f"y + {block}"),
            "tmpb": Statement(
                f"F* tmpb = tmp + {block};\ntmpb[t] {self.choice('tmp', '+', '')}= v0;",
                f"tmpb = tmp + {block}\ntmpb[t] {self.choice('tmp', '+', '')}= v0",
            ),
            "tile": Statement(
                f"__shared__ F tile[{size}];\ntile[t] = v1;",
                f"tile = array() + {block}\ntile[t] = v1",
            ),
            "dynamic": Statement(
                "extern __shared__ F dynamic[];\ndynamic[t] = v0;",
                f"dynamic = array() + {block}\ndynamic[t] = v0",
            ),
        }

    def all_arrays(self):
        writer, f = self.writer, self.dtype
        threads, h = writer.threads, jnp.dtype(writer.half or "float16")

        def output(name, kind, dtype, size):
            return Array(f"{kind}* {name}", dtype, size, self.choice(name, "inout", "fill"))

        is_all_written = not self.uses("return")
        out = self.choice("out", "inout", "fill", *["empty"] * 4 * is_all_written)
        return {
            "x": Array("const F* x", f, LANES),
            "w": Array("const F* __restrict__ w", f, LANES),
            "a": Array("F a", f, 1),
            "table": Array("", f, 8),
            "args": Array("Args args", f, LANES),
            "points": Array("const Point* points", f, 3 * LANES),
            "h": Array("const H* h", h, LANES),
            "pairs": Array("const H2* pairs", h, 2 * LANES),
            "vectors": Array("const V* vectors", f, writer.width * LANES),
            "z": Array("const C* z", f, 2 * LANES),
            "out": Array("F* out", f, threads, out),
            "y": output("y", "F", f, threads),
            "tmp": Array("F* tmp", f, threads, self.choice("tmp", "fill", "empty")),
            "total": output("total", "F", f, LANES),
            "scattered": output("scattered", "F", f, LANES),
            "strided": output("strided", "F", f, LANES),
            "h_out": output("h_out", "H", h, threads),
            "pairs_out": output("pairs_out", "H2", h, 2 * threads),
            "vectors_out": output("vectors_out", "V", f, writer.width * threads),
            "z_out": output("z_out", "C", f, 2 * threads),
        }

    def all_integers(self):
        writer = self.writer
        rng = np.random.default_rng(self.choice("integers", *range(1000)))
        missing = int(rng.integers(writer.block_size)) if writer.leaving == THREAD else 0
        return {
            "index": rng.integers(self.choice("index", 6, LANES), size=LANES, dtype=np.int32),
            "order": np.int32(rng.permutation(LANES)),
            "n": writer.threads - missing,
            "size": LANES,
            "threads": writer.threads,
            "length": min(LANES, 5 * writer.threads // 2),
            "steps": self.choice("steps", 0, 1, 2, 3, 3, 4, 5),
            "traced_steps": np.int32(self.choice("traced_steps", 0, 2, 3, 4)),
        }

    def write_source(self):
        writer = self.writer
        parameters = [x.declaration for x in self.arrays.values() if x.declaration]
        parameters += [
            f"{'const int*' if np.ndim(x) else 'int'} {k}" for k, x in self.integers.items()
        ]
        parameters += ["int* marks"] * self.uses("marks")
        flat = ["{0}.x", "{0}.x + {1}.x * {0}.y", "{0}.x + {1}.x * ({0}.y + {1}.y * {0}.z)"]
        t = flat[len(writer.block) - 1].format("threadIdx", "blockDim")
        b = flat[len(writer.grid) - 1].format("blockIdx", "gridDim")
        size = "blockDim.x" if len(writer.block) == 1 else writer.block_size
        head = f"__global__ void kernel({', '.join(parameters)}) {{"
        whole = f"{head}\n  int t = {t}, b = {b}, i = b * {size} + t;\n  @0\n}}"
        text = render((*self.functions, Statement(whole, "", (self.statements,))), "cuda")
        number = "double" if writer.is_double else "float"
        half, header = ("__half", "fp16") if writer.half == "float16" else ("__nv_bfloat16", "bf16")
        needs = {
            "cub": "#include <cub/block/block_reduce.cuh>\n#include <cub/block/block_scan.cuh>",
            "H2?": f"#include <cuda_{header}.h>\nusing H = {half};\nusing H2 = {half}2;",
            "C": f"#include <cuComplex.h>\nusing C = {number}2;",
            "F": f"using F = {number};",
            "V": f"using V = {number}{writer.width};",
            "Args": "struct Args { int unused; const F* data; };",
            "Point": "struct Point { F u, v, w; };",
            "table": "__constant__ F table[8];",
        }
        for name, definition in reversed((needs | HELPERS).items()):
            if re.search(rf"\b{name}\b", text):
                text = f"{definition}\n{text}"
        return text

    def launch(self, module, floats, traced_steps):
        """The float outputs by name, and the integer ones. Complex numbers go as pairs."""
        arguments = dict(self.integers)
        if "traced_steps" in arguments:
            arguments["traced_steps"] = traced_steps
        for name, array in self.arrays.items():
            arguments[name] = _argument(name, array, floats.get(name))
        if self.uses("marks"):
            arguments["marks"] = jk.out(LANES, fill=0)
        symbols = {"table": arguments.pop("table")} if "table" in arguments else None
        shared = self.writer.block_size * self.dtype.itemsize * self.uses("dynamic")
        results = module.kernel(self.writer.grid, self.writer.block, shared, symbols=symbols)(
            **arguments
        )
        names = [*self.outputs, *["marks"] * self.uses("marks")]
        found = dict(zip(names, results if len(names) > 1 else [results], strict=True))
        if "z_out" in found:
            found["z_out"] = jnp.stack([found["z_out"].real, found["z_out"].imag], 1).ravel()
        return {name: found.pop(name) for name in self.outputs}, found

    @property
    def outputs(self):
        return [name for name, x in self.arrays.items() if x.role != "in" and name != "tmp"]

    def run_twin(self, floats, varied):
        """The Reals that went in, those that came out, and the integer outputs."""
        threads = Threads(math.prod(self.writer.grid), self.writer.block_size)
        inputs = {
            name: Real(array.padded(floats.get(name, np.zeros(array.size))), name in varied)
            for name, array in self.arrays.items()
        }
        pointers = {name: threads.array(x) for name, x in inputs.items()}
        names = pointers | self.integers | {"marks": threads.array()}
        if "a" in names:
            names["a"] = names["a"][0]
        if "args" in names:
            names["args"] = SimpleNamespace(data=names["args"])
        if "points" in names:
            names["points"] = _Points(names["points"])
        threads.words |= names
        threads.run(self.twin)
        marks = {"marks": threads.contents(names["marks"]).value} if "marks" in self.twin else {}
        return inputs, {name: threads.contents(pointers[name]) for name in self.outputs}, marks


class _Points:
    def __init__(self, pointer):
        self.pointer = pointer

    def __getitem__(self, at):
        return SimpleNamespace(**{name: self.pointer[3 * at + k] for k, name in enumerate("uvw")})


def _argument(name, array, x):
    if name in ("z", "z_out"):
        x = lax.complex(*x.reshape(-1, 2).T)
    if array.role == "in":
        return x[0] if name == "a" else {"data": x} if name == "args" else x
    if array.role == "inout":
        return jk.inout(x)
    marker = jk.scratch if name == "tmp" else jk.out
    return marker(x, fill=x) if array.role == "fill" else marker(array.size)
