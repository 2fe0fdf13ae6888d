"""Compiles a source with nvcc and with jaxkern, and compares what the two kernels compute.

The random sources are about what jaxkern decides or supplies itself. For a long run:

    PYTHONPATH=tests python -m against_nvcc 0 200
"""

import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import NamedTuple

import jax
import numpy as np
from source_support import write

import jaxkern as jk
from jaxkern._toolchain import toolkit


class Case(NamedTuple):
    """`text` precedes a kernel that stores each of `expressions`. `files` lie beside it."""

    text: str
    expressions: list[str]
    options: tuple[str, ...] = ()
    files: dict[str, str] = {}  # noqa: RUF012

    def source(self):
        stores = "".join(f"  out[{i}] = double({e});\n" for i, e in enumerate(self.expressions))
        return (
            f'{self.text}\nextern "C" __global__ void k(double* out) {{\n'
            "  volatile float vf = 1.7f; float f = vf; double d = f + 0.1; int i = f + 1;\n"
            f"  long l = i + 1; unsigned u = i * 20; short s = i;\n{stores}}}\n"
            "int main() { k<<<1, 1>>>(nullptr); }\n"
        )


def differences(case, folder):
    """The expressions whose values differ, each with nvcc's and with jaxkern's."""
    path = write(folder, {"main.cu": case.source(), **case.files})
    options = [option.replace("FOLDER", str(folder)) for option in case.options]
    command = [toolkit.program("nvcc"), "-ptx", "-w", "-std=c++17", "--expt-relaxed-constexpr"]
    done = subprocess.run(
        [*command, *options, path, "-o", folder / "main.ptx"], capture_output=True, text=True
    )
    assert done.returncode == 0, done.stderr
    kernels = jk.load(folder / "main.ptx").k, jk.Module.from_file(path, options=options).k
    with jax.enable_x64(True):
        out = jk.out(len(case.expressions), np.float64)
        theirs, ours = (np.asarray(kernel(1, 1)(out)) for kernel in kernels)
    is_same = np.isclose(theirs, ours, rtol=1e-14, atol=0, equal_nan=True)
    return {case.expressions[i]: (theirs[i], ours[i]) for i in np.flatnonzero(~is_same)}


HEADERS = ["cfloat", "climits", "cmath", "stdint.h", "stdlib.h", "cstdio", "vector", "cuda_fp16.h"]
TESTS = [
    *map("defined({})".format, ["__GNUC__", "__linux__", "_WIN32", "__clang__", "__NVCC__"]),
    *map("defined({})".format, ["M_PI", "FLT_MAX", "INT_MAX", "INFINITY", "EOF", "offsetof"]),
    *map("defined({})".format, ["__CUDA_FP16_H__", "__DRIVER_TYPES_H__", "cudaStreamDefault"]),
    *map("defined({})".format, ["__cpp_fold_expressions", "__cpp_concepts", "NDEBUG", "GIVEN"]),
    *["defined(__x86_64__) || defined(__aarch64__)", "__GNUC__ >= 7", "__WORDSIZE == 64"],
    *["INT_MAX > 32767", "ULONG_MAX > 0xffffffff", "BYTE_ORDER == LITTLE_ENDIAN", "-1 < 0u"],
    *["__has_include(<cstdint>)", '__has_include("absent.h")', "__has_include(<cuda_fp16.h>)"],
    *["__has_cpp_attribute(nodiscard)", "'\\n' == 10", "__LINE__ % 2", "FIRST == 1", "CHAR_BIT"],
    *["cudaHostAllocMapped == 2", "__cplusplus >= 201703L", "CUDART_VERSION >= 12000"],
]
INTEGERS = ["int", "long", "long long", "unsigned", "unsigned long", "unsigned long long", "short"]
ALIASES = ["int64_t", "uint64_t", "size_t", "ptrdiff_t", "intptr_t", "uintptr_t", "int32_t"]
ALIASES += ["int_fast16_t", "uint_fast32_t", "intmax_t", "std::int64_t", "decltype(INT64_MAX)"]
ALIASES += ["decltype(UINT64_C(1))", "decltype(SIZE_MAX)", "ssize_t", "decltype(LLONG_MIN)"]
UNARY = ["sqrt", "exp", "log", "floor", "fabs", "cbrt", "lround", "ilogb", "tanh"]
BINARY = ["pow", "fmax", "fmin", "fmod", "atan2", "hypot", "copysign", "fdim", "remainder"]
CONSTANTS = ["M_PI", "M_SQRT2", "INT_MIN", "UINT_MAX", "LONG_MAX", "RAND_MAX", "-INFINITY"]
CONSTANTS += ["HUGE_VAL", "SCHAR_MIN", "USHRT_MAX", "__FLT_MAX__", "__DBL_EPSILON__", "EOF"]
BITS = ["ctz", "clz", "popcount", "ffs", "parity", "ctzll", "clzll", "clzl", "bswap32", "bswap16"]


class Writer:
    """Each `add_` method adds a piece of text, and the expressions that show what it meant."""

    def __init__(self, seed):
        self.rng, self.lines, self.expressions = random.Random(seed), [], []

    def condition(self):
        first, second = (f"({test})" for test in self.rng.sample(TESTS, 2))
        return self.rng.choice([first, f"!{first}", f"{first} && {second}", f"{first} || {second}"])

    def add_include(self, n):
        self.lines.append(f"#include <{self.rng.choice(HEADERS)}>")

    def add_overload_or_host_code(self, n):
        self.lines.append(f"""__device__ int f{n}(double) {{ return 1; }}
            #if {self.condition()}
            __device__ int f{n}(float) {{ return 2; }}
            #elif {self.condition()}
            void report{n}() {{ cudaDeviceSynchronize(); }}
            #else
            __device__ int f{n}(int) {{ return 3; }}
            #endif""")
        self.expressions += [f"f{n}(f)", f"f{n}(d)"]

    def add_macro_with_a_launcher(self, n):
        self.lines.append(f"""#if {self.condition()}
            #define V{n} 1
            #else
            #define V{n} 2
            #endif
            #define MAKE{n}(name) __device__ int name() {{ assert(V{n} > 0); return V{n}; }} \\
              void name##_on_host() {{ cudaDeviceSynchronize(); }}
            MAKE{n}(made{n})""")
        self.expressions.append(f"made{n}()")

    def add_fallback(self, n):
        name = self.rng.choice(["FLT_MAX", "FLT_EPSILON", "DBL_MIN", "M_E", "INT_MAX", "NAN"])
        self.lines.append(f"#ifndef {name}\n#define {name} {n}\n#endif")
        self.lines.append(f"__device__ double constant{n}() {{ return {name}; }}")
        self.expressions.append(f"constant{n}()")

    def add_specialisations(self, n):
        self.lines.append(f"#include <cstdint>\ntemplate <class> constexpr int which{n} = -1;")
        for index, ctype in enumerate(self.rng.sample(INTEGERS, 4)):
            self.lines.append(f"template <> constexpr int which{n}<{ctype}> = {index};")
        self.expressions += [f"which{n}<{alias}>" for alias in self.rng.sample(ALIASES, 4)]

    def add_packing(self, n):
        push = f"pack(push, {self.rng.choice([1, 2, 4])})"
        spell = self.rng.choice(["#pragma {}".format, '_Pragma("{}")'.format])
        host = f"void host{n}() {{ cudaDeviceSynchronize(); }}"
        self.lines += [spell(push), host, f"struct A{n} {{ char c; double d; }};"]
        self.lines += [spell("pack(pop)"), host.replace("()", "(int)", 1)]
        self.lines.append(f"struct B{n} {{ char c; double d; }};")
        self.expressions += [f"sizeof(A{n})", f"sizeof(B{n})"]

    def add_math(self, n):
        name, count = self.rng.choice(
            [*((f, 1) for f in UNARY), *((f, 2) for f in BINARY), ("fma", 3)]
        )
        space = self.rng.choice(["", "std::"])
        call = f"{space}{name}({', '.join(self.rng.choices('ffdilus', k=count))})"
        self.expressions += [call, f"sizeof({call})"]

    def add_constant(self, n):
        name = self.rng.choice(CONSTANTS)
        self.expressions += [name, f"sizeof({name})"]

    def add_bits(self, n):
        call = f"__builtin_{self.rng.choice(BITS)}({self.rng.randrange(1, 1 << 16)})"
        self.lines.append(f"constexpr auto bits{n} = {call};")
        self.expressions.append(f"bits{n}")


def random_case(seed, pieces=40):
    writer = Writer(seed)
    kinds = [getattr(writer, name) for name in dir(writer) if name.startswith("add_")]
    for n in range(pieces):
        writer.rng.choice([*kinds, writer.add_math, writer.add_math])(n)
    options = writer.rng.choice([(), ("-DFIRST=1,GIVEN",), ("-DNDEBUG", "-D", "FIRST=2")])
    text = "\n".join(["#include <cassert>", *writer.lines])
    return Case(text, writer.expressions, options)


if __name__ == "__main__":
    failures = 0
    for seed in range(*map(int, sys.argv[1:])):
        with tempfile.TemporaryDirectory() as folder:
            if found := differences(random_case(seed), Path(folder)):
                failures += 1
                print(f"seed {seed}: {found}", flush=True)
    sys.exit(failures > 0)
