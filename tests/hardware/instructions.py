"""Runs many instruction forms in one kernel, and compares two sets of their results."""

import hashlib
import pathlib

import jax
import numpy as np

import jaxkern as jk

from .values import CASES, FORMATS, decode, operand_values, width

# Digests of what a GPU gave for seed 0, so that a machine without one is held to them too.
RECORD = pathlib.Path(__file__).with_name("recorded.json")
BLOCK = 128
_NAN = np.uint64(0x7FF8 << 48)
_KERNEL = r"""
extern "C" __global__ void cases(const uint2* operands, uint2* results, uint2* cells) {
  __shared__ __align__(8) uint2 near[%d];
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  asm volatile(
    "{ .reg .b64 in, out, cell; .reg .b32 near, t; .reg .pred p;\n"
    "mov.b64 in, %%0; mov.b64 out, %%1; mov.b64 cell, %%2; mov.b32 near, %%3;\n"
%s
    "}" :: "l"(__cvta_generic_to_global(operands + i)), "l"(__cvta_generic_to_global(results + i)),
    "l"(__cvta_generic_to_global(cells + i)),
    "r"(unsigned(__cvta_generic_to_shared(near + threadIdx.x))) : "memory");
}
"""


def operand_rows(forms):
    """The row of the kernel's input for each kind and position of operand."""
    keys = sorted({(kind, i) for form in forms for i, kind in enumerate(form.operands)})
    return {key: row for row, key in enumerate(keys)}


def source(forms):
    rows, lines, result_row = operand_rows(forms), [], 0
    for form in forms:
        loads, stores = [], []
        for i, kind in enumerate(form.operands):
            loads.append(_load(f"a{i}", kind, f"[in+{8 * CASES * rows[kind, i]}]"))
        for i, kind in enumerate(form.results):
            loads.append(f".reg .{_register_type(kind)} d{i}")
            stores.append(_store(f"d{i}", kind, f"[out+{8 * CASES * result_row}]"))
            result_row += 1
        statements = "; ".join([*loads, form.text.replace("%", "%%"), *stores])
        lines.append(f'    "{{ {statements}; }}\\n"')
    return _KERNEL % (BLOCK, "\n".join(lines))


def _register_type(kind):
    return "pred" if kind == "pred" else f"b{width(kind)}"


def _load(name, kind, address):
    declaration = f".reg .{_register_type(kind)} {name}"
    if kind == "pred":
        return f"{declaration}; ld.global.b32 t, {address}; setp.ne.b32 {name}, t, 0"
    return f"{declaration}; ld.global.b{width(kind)} {name}, {address}"


def _store(name, kind, address):
    if kind == "pred":
        return f"selp.b32 t, 1, 0, {name}; st.global.b32 {address}, t"
    return f"st.global.b{width(kind)} {address}, {name}"


def runner(forms):
    """A function from a seed and a device to the results' bits: an array for each form."""
    kernel = jk.Module(source(forms)).cases(CASES // BLOCK, BLOCK)
    counts = np.cumsum([len(form.results) for form in forms])
    results = jk.out((int(counts[-1]), CASES, 2), np.uint32, fill=0)
    launch = jax.jit(lambda x: kernel(x, results, jk.scratch((CASES, 2), np.uint32)))

    def run(seed, device):
        operands = np.stack([operand_values(*key, seed) for key in operand_rows(forms)])
        bits = np.asarray(launch(jax.device_put(operands.view(np.uint32), device)))
        return np.split(bits.view(np.uint64)[..., 0], counts[:-1])

    return run


def operands_of(form, seed):
    return [operand_values(kind, i, seed) for i, kind in enumerate(form.operands)]


def specified(form, seed, results):
    """The results, without what IEEE 754 or the manual leaves open."""
    operands = operands_of(form, seed)
    if set(form.results) == set(form.operands) == {"f64"}:
        # Which of several NaNs passes on its payload depends on the order that ptxas gives them.
        several = sum(np.isnan(decode("f64", operand)) for operand in operands) > 1
        results = np.where(several & np.isnan(decode("f64", results)), _NAN, results)
    return results * form.defined(*operands) if form.defined else results


def digests(forms, results):
    """Of the results of the exact forms for seed 0."""
    return {
        form.name: hashlib.sha256(specified(form, 0, bits).tobytes()).hexdigest()[:8]
        for form, bits in zip(forms, results, strict=True)
        if form.error is None
    }


def mismatches(form, seed, results, expected):
    """The indices of the cases in which `results` are not as `expected`."""
    if form.error is None:
        differs = specified(form, seed, results) != specified(form, seed, expected)
        return np.flatnonzero(differs.any(axis=0))
    kind = form.results[0].removesuffix("x2")
    wrong = np.zeros(CASES, bool)
    for shift in map(np.uint64, range(0, width(form.results[0]), width(kind))):
        bits = (results[0], expected[0], *operands_of(form, seed))
        wrong |= ~_is_within_bound(form, kind, *(decode(kind, x >> shift) for x in bits))
    return np.flatnonzero(wrong)


def _is_within_bound(form, kind, result, expected, *operands):
    """The bounds are on the distance from the true value, which a result can miss by rounding."""
    with np.errstate(all="ignore"):
        rounding = 2.0 ** -(FORMATS[kind][1] + 1) * abs(result)
        error = form.error(result, *operands)
        is_close = abs(result - expected) <= error + rounding
    is_close &= np.isfinite(result) & np.isfinite(expected)
    is_open = np.isinf(error) & np.isfinite(operands[0])
    return is_close | is_open | (result == expected) | (np.isnan(result) & np.isnan(expected))


def describe(form, seed, case, results, expected):
    """One mismatch, with its inputs."""

    def spell(kinds, rows):
        return " ".join(_spell(kind, row[case]) for kind, row in zip(kinds, rows, strict=True))

    return (
        f"{spell(form.operands, operands_of(form, seed))} gives {spell(form.results, results)},"
        f" but the GPU gives {spell(form.results, expected)} (seed {seed}, case {case})"
    )


def _spell(kind, bits):
    number = f"({decode(kind, np.array([bits]))[0]:.9g})" if kind in FORMATS else ""
    return f"{int(bits):#0{2 + width(kind) // 4}x}{number}"
