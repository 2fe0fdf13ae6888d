"""Compares the interpreter with a GPU: `python -m tests.hardware`.

It prints each mismatch with its inputs, and fails if there is one.
"""

import argparse
import concurrent.futures
import json
import os
import sys

import jax
import numpy as np

from . import instructions
from .corpus import CORPUS
from .forms import FAMILIES
from .values import CASES

FORMS_A_KERNEL = 64


def compare_forms(forms, seeds, shown):
    """A report on each form that differs, and the digests of the GPU's exact results."""
    run, reports, digests = instructions.runner(forms), {}, {}
    for seed in range(seeds):
        expected = run(seed, jax.devices("gpu")[0])
        if seed == 0:
            digests = instructions.digests(forms, expected)
        try:
            results = run(seed, jax.devices("cpu")[0])
        except Exception as error:
            return [f"{forms[0].text} and those after it: {error}"], digests
        for form, result, answer in zip(forms, results, expected, strict=True):
            cases = instructions.mismatches(form, seed, result, answer)
            if len(cases) and form not in reports:
                lines = [
                    instructions.describe(form, seed, i, result, answer) for i in cases[:shown]
                ]
                reports[form] = "\n    ".join([f"{form.text}: {len(cases)} of {CASES}", *lines])
    return list(reports.values()), digests


def compare_kernel(case):
    """A report if the backends differ from NumPy or from each other."""
    results = []
    try:
        with jax.enable_x64(True):
            for platform in ("gpu", "cpu"):
                operands = jax.device_put(case.operands(0), jax.devices(platform)[0])
                results.append(jax.tree.map(np.asarray, jax.jit(case.run)(*operands)))
                case.check(results[-1], 0)
        platform = "two backends"
        case.compare(*results, case.tolerance if case.approximate else 0)
    except Exception as error:
        return [f"{case.name} on the {platform}: {error}"]
    return []


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=4, help="sets of random operands")
    parser.add_argument("--show", type=int, default=3, help="mismatches to print for each form")
    parser.add_argument("--record", action="store_true", help=f"rewrite {instructions.RECORD.name}")
    options = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if jax.default_backend() != "gpu":
        sys.exit("This comparison needs a GPU, and JAX found none.")
    forms = [form for family in FAMILIES.values() for form in family()]
    groups = [forms[i : i + FORMS_A_KERNEL] for i in range(0, len(forms), FORMS_A_KERNEL)]
    reports, record = [], {}
    with concurrent.futures.ThreadPoolExecutor() as pool:
        kernels = pool.map(compare_kernel, CORPUS.values())
        for found, digests in pool.map(
            lambda g: compare_forms(g, options.seeds, options.show), groups
        ):
            reports += found
            record |= digests
        reports += [report for found in kernels for report in found]
    if options.record:
        instructions.RECORD.write_text(json.dumps(record, indent=0) + "\n")
    approximate = sum(form.error is not None for form in forms)
    print(*reports, sep="\n")
    print(
        f"{jax.devices()[0].device_kind}: {len(CORPUS)} kernels, and {len(forms) - approximate} "
        f"exact and {approximate} approximate instruction forms on {options.seeds * CASES} cases "
        f"each. {len(reports)} differ."
    )
    sys.exit(bool(reports))


if __name__ == "__main__":
    main()
