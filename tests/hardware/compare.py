"""Compares the interpreter with a GPU.

It prints each mismatch with its inputs, and fails if there is one.
"""

import argparse
import json
import multiprocessing
import os
import sys
from concurrent.futures import ProcessPoolExecutor

import jax

from . import instructions
from .corpus import CORPUS
from .forms import FAMILIES
from .values import CASES

FORMS_A_KERNEL = 64


def all_forms():
    return [form for family in FAMILIES.values() for form in family()]


def compare_forms(first, seeds, shown):
    """A report on each form of a group that differs, and the digests of the GPU's results."""
    forms = all_forms()[first : first + FORMS_A_KERNEL]
    run, reports = instructions.runner(forms), {}
    answers = [run(seed, jax.devices("gpu")[0]) for seed in range(seeds)]
    for seed, expected in enumerate(answers):
        results = run(seed, jax.devices("cpu")[0])
        for form, result, answer in zip(forms, results, expected, strict=True):
            cases = instructions.mismatches(form, seed, result, answer)
            if len(cases):
                lines = [
                    instructions.describe(form, seed, i, result, answer) for i in cases[:shown]
                ]
                heading = f"{form.text}: {len(cases)} of {CASES}"
                reports.setdefault(form, "\n    ".join([heading, *lines]))
    return list(reports.values()), instructions.digests(forms, answers[0])


def compare_kernel(name):
    """A report if the backends differ from NumPy or from each other."""
    case, results = CORPUS[name], {}
    with jax.enable_x64(True):
        for platform in ("gpu", "cpu"):
            operands = jax.device_put(case.operands(0), jax.devices(platform)[0])
            results[platform] = jax.jit(case.run)(*operands)
    try:
        case.check(results["gpu"], 0)
        case.compare(results["cpu"], results["gpu"], case.tolerance if case.approximate else 0)
    except AssertionError as error:
        return [f"{name}: {error}"], {}
    return [], {}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--seeds", type=int, default=8, help="sets of operands")
    parser.add_argument("--show", type=int, default=3, help="mismatches to print for each form")
    parser.add_argument("--record", action="store_true", help=f"rewrite {instructions.RECORD.name}")
    options = parser.parse_args()
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    if jax.default_backend() != "gpu":
        sys.exit("This comparison needs a GPU, and JAX found none.")
    forms, record, differing = all_forms(), {}, 0
    # Processes, since NVRTC hardly gains from threads.
    workers = min(len(os.sched_getaffinity(0)), 10)
    with ProcessPoolExecutor(workers, multiprocessing.get_context("spawn")) as pool:
        jobs = [pool.submit(compare_kernel, name) for name in CORPUS]
        for first in range(0, len(forms), FORMS_A_KERNEL):
            jobs.append(pool.submit(compare_forms, first, options.seeds, options.show))
        for job in jobs:
            reports, digests = ([job.exception()], {}) if job.exception() else job.result()
            for report in reports:
                print(report, flush=True)
            differing += len(reports)
            record |= digests
    if options.record:
        instructions.RECORD.write_text(json.dumps(record, indent=0) + "\n")
    approximate = sum(form.error is not None for form in forms)
    print(
        f"{jax.devices()[0].device_kind}: {len(CORPUS)} kernels, and {len(forms) - approximate} "
        f"exact and {approximate} approximate instruction forms on {options.seeds * CASES} cases "
        f"each. {differing} differ."
    )
    sys.exit(bool(differing))
