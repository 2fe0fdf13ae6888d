"""Runs a twin: Python text that reads like its kernel, on arrays with an element for each thread.

All threads take each statement together, under a mask of those that have come that way. For a
kernel without races that is one of the orders that a GPU may take, so barriers need no twin.
"""

import functools
from dataclasses import dataclass
from types import SimpleNamespace

import numpy as np

from .reals import LANES, SMOOTH, Real, add_at, real, take, where

# A comparison that is closer than this could come out otherwise in float32.
MARGIN = 1e-4
LARGEST = 60
EACH = np.arange(LANES)


class Unfit(Exception):
    """These inputs lie too close to a kink, or make values so large that rounding would show."""


@dataclass
class Pointer:
    """For each thread, an index into `threads.arrays` and an offset in that array."""

    threads: "Threads"
    array: np.ndarray
    offset: np.ndarray

    def __add__(self, offset):
        return Pointer(self.threads, self.array, self.offset + offset)

    def targets(self, index):
        """Each array that is meant, with the threads that mean it and their places in it."""
        active = self.threads.active
        for array in np.unique(self.array[active]):
            mask = active & (self.array == array)
            yield array, mask, np.where(mask, self.offset + index, EACH)

    def __getitem__(self, index):
        found = None
        for array, mask, at in self.targets(index):
            loaded = take(self.threads.arrays[array], at)
            found = loaded if found is None else where(mask, loaded, found)
        return real(0) if found is None else found

    def __setitem__(self, index, values):
        values = self.threads.bounded(real(values))
        for array, mask, at in self.targets(index):
            old = self.threads.arrays[array]
            is_written = np.zeros(old.value.size, bool)
            writer = np.arange(old.value.size) % LANES
            is_written[at[mask]], writer[at[mask]] = True, EACH[mask]
            self.threads.arrays[array] = where(is_written, take(values, writer), old)

    def atomic_add(self, values):
        for array, mask, at in self.targets(0):
            arrays = self.threads.arrays
            arrays[array] = add_at(arrays[array], at, where(mask, values, real(0)))


def select(holds, a, b):
    holds = np.broadcast_to(holds, LANES)
    if isinstance(a, Pointer):
        array, offset = np.where(holds, a.array, b.array), np.where(holds, a.offset, b.offset)
        return Pointer(a.threads, array, offset)
    return where(holds, a, b) if isinstance(a, Real) else np.where(holds, a, b)


class Variables(dict):
    """A function's locals. An assignment changes them only for the active threads."""

    def __init__(self, threads, **values):
        super().__init__(values)
        self.threads = threads

    def __setitem__(self, name, value):
        threads = self.threads
        if isinstance(value, Real):
            threads.bounded(value)
        is_shared_by_all = name in ("_", "side", "case") or isinstance(value, SimpleNamespace)
        if name in self and not is_shared_by_all and (threads.alive & ~threads.active).any():
            value = select(threads.active, value, self[name])
        super().__setitem__(name, value)


class Threads:
    """The state of a launch. Its public methods are the words of a twin."""

    def __init__(self, blocks, block_size):
        self.block_size = block_size
        self.alive = self.active = blocks * block_size > EACH
        self.lane = EACH % block_size % 32
        self.arrays, self.loops, self.results = [], [], []
        self.words = _library(self.above) | {
            name: getattr(self, name) for name in vars(Threads) if not name.startswith("_")
        }
        self.words |= {"i": EACH, "t": EACH % block_size, "b": EACH // block_size}

    def run(self, text, **values):
        exec(_compiled(text), self.words, Variables(self, **values))

    def array(self, contents=None, size=LANES):
        self.arrays.append(Real(np.zeros(size)) if contents is None else contents)
        return Pointer(self, np.full(LANES, len(self.arrays) - 1), np.zeros(LANES, int))

    def contents(self, pointer):
        return self.arrays[pointer.array[0]]

    def bounded(self, x):
        if not (np.abs(x.value[self.active]) < LARGEST).all():
            raise Unfit
        return x

    # Decisions

    def above(self, x, y):
        x, y = real(x).value, real(y).value
        if (np.abs(x - y) < MARGIN * (1 + np.abs(x)))[self.active].any():
            raise Unfit
        return x > y

    def floor(self, x):
        self.above(x, np.rint(x.value))
        return real(np.floor(x.value))

    floorf = floor

    def bucket(self, x):
        return self.floor(x).value.astype(int) & 3

    # Control

    def switch(self, key):
        key, entered, left = np.broadcast_to(key, LANES), self.active, np.zeros(LANES, bool)
        for case in np.unique(key[entered]):
            self.active = entered & (key == case)
            yield case
            left = left | self.active
        self.active = left

    def loop(self):
        nobody = np.zeros(LANES, bool)
        self.loops.append(SimpleNamespace(stopped=nobody, skipping=nobody))
        while self.active.any():
            yield
        self.active = self.loops.pop().stopped

    def stop(self, holds):
        self.loops[-1].stopped = self.loops[-1].stopped | self.active & holds
        self.active = self.active & np.logical_not(holds)

    def stop_unless(self, holds):
        self.stop(np.logical_not(holds))

    def skip(self, holds):
        self.loops[-1].skipping = self.loops[-1].skipping | self.active & holds
        self.active = self.active & np.logical_not(holds)

    def rejoin(self):
        self.active = self.active | self.loops[-1].skipping
        self.loops[-1].skipping = np.zeros(LANES, bool)

    def leave(self, holds):
        self.alive = self.alive & ~(self.active & holds)
        self.active = self.active & self.alive

    def define(self, name, text):
        def call(v0, v1, i, p):
            entered = self.active
            self.results.append(real(0))
            self.run(text, v0=v0, v1=v1, i=i, p=p)
            self.active = entered
            return self.results.pop()

        self.words[name] = call

    def give(self, holds, value):
        self.results[-1] = where(self.active & holds, value, self.results[-1])
        self.active = self.active & np.logical_not(holds)

    # Teamwork

    def ballot(self, holds):
        first = EACH - self.lane
        return np.bincount(first, (self.active & holds) << self.lane).astype(int)[first]

    def shuffle(self, x, lane):
        return take(x, np.minimum(EACH - self.lane + lane, LANES - 1))

    def block_sum(self, x):
        block = EACH // self.block_size
        return take(add_at(real(0), block, where(self.active, x, real(0))), block)

    def block_scan(self, x):
        for step in 2 ** np.arange(self.block_size.bit_length()):
            x = where(EACH % self.block_size >= step, x + take(x, np.maximum(EACH - step, 0)), x)
        return x


@functools.lru_cache(16)
def _compiled(text):
    return compile(text, "twin", "exec")


def _library(above):
    """CUDA's functions, and those of `writer.HELPERS`. Each kink goes through `above`."""
    f = SimpleNamespace(**SMOOTH)
    math = SMOOTH | {
        "exp2": lambda x: f.exp(x * np.log(2)),
        "exp10": lambda x: f.exp(x * np.log(10)),
        "log2": lambda x: f.log(x) / np.log(2),
        "log10": lambda x: f.log(x) / np.log(10),
        "sinpi": lambda x: f.sin(x * np.pi),
        "cospi": lambda x: f.cos(x * np.pi),
        "rsqrt": lambda x: 1 / f.sqrt(x),
        "hypot": lambda x, y: f.sqrt(x * x + y * y),
        "normcdf": lambda x: f.erfc(x * -np.sqrt(0.5)) / 2,
        "fma": lambda x, y, z: x * y + z,
        "fabs": lambda x: where(above(x, 0), x, -x),
        "fmax": lambda x, y: where(above(x, y), x, y),
        "fmin": lambda x, y: where(above(x, y), y, x),
        "fdim": lambda x, y: where(above(x, y), x - y, real(0)),
        "copysign": lambda x, y: where(above(x, 0) == above(y, 0), x, -x),
        "saturate": lambda x: where(above(x, 1), real(1), where(above(x, 0), x, real(0))),
        "fdivide": lambda x, y: x / y,
    }

    def guarded(x, y):
        is_far = above(x, 0.2517)
        safe = where(is_far, x, real(1))
        return where(is_far, y * f.sqrt(safe) + f.log(safe), x * y)

    def vector(pointer, size):
        return SimpleNamespace(**{"xyzw"[k]: pointer[k] for k in range(size)})

    spellings = ("{}", "{}f", "__{}f")
    return {form.format(name): g for name, g in math.items() for form in spellings} | {
        "__fmul_rn": lambda x, y: x * y,
        "__fadd_rz": lambda x, y: x + y,
        "__frcp_rn": lambda x: 1 / x,
        "__fsqrt_rn": f.sqrt,
        **dict.fromkeys(["F", "wide", "narrow", "as_double"], real),
        "square": lambda x: x * x,
        "squash": lambda x: x / f.sqrt(1 + x * x),
        "guarded": guarded,
        "select": select,
        "both": np.logical_and,
        "either": np.logical_or,
        "min": np.minimum,
        "max": np.maximum,
        "vector": vector,
        "atomicAdd": Pointer.atomic_add,
        "from_idx": lambda lane, k, width: lane & -width | k & (width - 1),
        "from_up": lambda lane, k, width: np.where(lane % width >= k, lane - k, lane),
        "from_down": lambda lane, k, width: np.where(lane % width + k < width, lane + k, lane),
        "from_xor": lambda lane, k, width: np.where(lane ^ k <= lane | width - 1, lane ^ k, lane),
    }
