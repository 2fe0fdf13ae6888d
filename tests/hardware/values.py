"""Seeded operand values, as bits: every pair of edge values, then random ones near boundaries."""

import functools
import random
import struct

import numpy as np

CASES = 2048
EDGES = 32

# Bits of exponent and of mantissa.
FORMATS = {"f16": (5, 10), "bf16": (8, 7), "f32": (8, 23), "f64": (11, 52)}


def width(kind):
    """Of the register that holds an operand of this kind."""
    if kind.endswith("x2") or kind in ("pred", "count", "lane", "few", "tf32"):
        return 32
    return max(16, int(kind.lstrip("~bfsu")))


@functools.cache
def operand_values(kind, position, seed, half=""):
    """The values of the operand at `position`. `~` before a float type asks for small integers."""
    rng = random.Random(f"{kind} {position} {seed}{half}")
    if kind.endswith("x2"):
        low, high = (operand_values(kind[:-2], position, seed, half) for half in ("", "h"))
        return low | np.roll(high, 7 * position + 3) << np.uint64(16)
    if kind.startswith("~"):
        values = [encode(kind[1:], pick(rng, range(-8, 9))) for _ in range(CASES)]
    elif kind in ("pred", "lane", "few"):
        choices = range({"pred": 2, "lane": 32, "few": 4}[kind])
        values = [pick(rng, choices) for _ in range(CASES)]
    else:
        edges = edge_values(kind, seed)
        first = [
            edges[(i, i // EDGES, rng.getrandbits(5))[min(position, 2)] % EDGES]
            for i in range(EDGES**2)
        ]
        shared = random.Random(
            f"{kind} {seed}{half}"
        )  # So that operands are often close to each other.
        values = first + [random_value(kind, rng, shared) for _ in range(CASES - len(first))]
    return np.array(values, np.uint64)


def pick(rng, choices):
    return choices[rng.getrandbits(32) % len(choices)]


def encode(kind, number):
    """The bits of a number that the format holds exactly."""
    if kind == "bf16":
        return encode("f32", number) >> 16
    code = {"f16": "<e", "f32": "<f", "f64": "<d"}[kind]
    return int.from_bytes(struct.pack(code, number), "little")


def decode(kind, bits):
    """Floats from their bits, as float64."""
    if kind == "bf16":
        return decode("f32", bits << np.uint64(16))
    size = width(kind) // 8
    with np.errstate(invalid="ignore"):
        return bits.astype(f"u{size}").view(f"f{size}").astype(np.float64)


def edge_values(kind, seed):
    if kind == "count":
        near = [center + step for center in (8, 16, 24, 32, 64, 256) for step in (-1, 0, 1)]
        return [*range(7), *near, 12, 40, 48, 100, 0x1005, 2**31, 2**32 - 1]
    if kind in FORMATS:
        exponent, mantissa = FORMATS[kind]
        one, infinity = encode(kind, 1.0), 2**exponent - 1 << mantissa
        tiny = [0, 1, 2**mantissa - 1, 2**mantissa, 2**mantissa + 1]
        below_one = one - 1 - seed % 4  # Times a tiny value, it rounds to the least normal or not.
        ordinary = [
            encode(kind, 0.5),
            below_one,
            one,
            one + 1,
            encode(kind, 2.5),
            encode(kind, 3.0),
        ]
        half_ulp = one - (mantissa + 1 << mantissa)
        nans = [infinity + 1, infinity | 1 << mantissa - 1]
        positive = [*tiny, *ordinary, half_ulp, infinity - 1, infinity, *nans]
        return positive + [value | 1 << exponent + mantissa for value in positive]
    bits = width(kind)
    top = 2 ** (bits - 1)
    positive = [1, 2, 3, 7, 127, 128, 255, 256, 2 ** (bits // 2) - 1, 2 ** (bits // 2), 0x7FFFFF]
    positive += [top // 2, top // 3, top - 2, top - 1]
    return [value % 2**bits for value in (0, top, *positive, *(-value for value in positive))]


def random_value(kind, rng, shared):
    if kind == "count":
        return pick(rng, range(70))
    draw = random_float if kind in FORMATS else random_integer
    common, style = draw(kind, shared), rng.getrandbits(2)
    if style:
        return draw(kind, rng)
    sign = rng.getrandbits(1) << width(kind) - 1
    return (common + pick(rng, range(-2, 3)) ^ sign) % 2 ** width(kind)


def random_integer(kind, rng):
    bits = width(kind)
    value = sparse_bits(rng, 1 + pick(rng, range(bits)) if rng.getrandbits(1) else bits)
    return (-value if rng.getrandbits(2) == 0 else value) % 2**bits


def random_float(kind, rng):
    exponent, mantissa = FORMATS[kind]
    bias = 2 ** (exponent - 1) - 1
    # Where integers and narrower floats end, and where this format does.
    limits = [7, 8, 15, 16, 31, 32, 63, 64, -14, -24, 127, -126, -133, -149, bias, -bias]
    power = pick(
        rng,
        [
            pick(rng, range(-4, 5)),
            pick(rng, range(-26, 27)),
            pick(rng, limits) - rng.getrandbits(1),
            pick(rng, range(-bias, bias + 1)),
        ],
    )
    field = min(max(power + bias, 0), 2 * bias)
    return (rng.getrandbits(1) << exponent | field) << mantissa | sparse_bits(rng, mantissa)


def sparse_bits(rng, count):
    """Random bits that often end in a run of zeros or ones, which puts them at or near a tie."""
    value, run = rng.getrandbits(count), 2 ** pick(rng, range(count + 1)) - 1
    return pick(
        rng, [value, value, value & ~run, value | run, value & ~run | 1, 2**count - 1 - run]
    )
