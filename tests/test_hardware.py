"""Varied kernels match NumPy, and instructions match what a GPU gave for them."""

import json

import jax
import numpy as np
import pytest
from hardware import instructions
from hardware.corpus import CORPUS
from hardware.forms import FAMILIES
from support import gpu_launches

from jaxkern._launch import batching

SEEDS = range(3)


@pytest.mark.parametrize("name", CORPUS)
def test_a_kernel_matches_numpy_and_its_batches_match_a_loop(name, x64, monkeypatch):
    monkeypatch.setattr(batching, "BUSY_BLOCKS", 1)  # Packs those that can be packed.
    case = CORPUS[name]
    examples = [case.operands(seed) for seed in SEEDS]
    loop = [case.run(*operands) for operands in examples]
    for seed, results in zip(SEEDS, loop, strict=True):
        case.check(results, seed)
    stacked = [np.stack(arrays) for arrays in zip(*examples, strict=True)]
    expected = [np.stack(arrays) for arrays in zip(*loop, strict=True)]
    launches, results = gpu_launches(jax.vmap(case.run), *stacked)
    case.compare(results, expected)
    assert launches == 1


@pytest.mark.cpu
def test_an_asynchronous_copy_reads_only_the_bytes_that_it_is_asked_for():
    case, x = CORPUS["zero_filled_copy"], np.arange(1, 102, dtype=np.int32)
    case.compare(case.run(x), [np.pad(x, (0, 27))[::-1]])
    with pytest.raises(jax.errors.JaxRuntimeError, match="`x`"):
        jax.block_until_ready(case.run(x[:-1]))


@pytest.mark.parametrize("family", [name for name in FAMILIES if name != "approximations"])
def test_the_interpreter_gives_the_bits_that_a_gpu_gave(family):
    """`python -m tests.hardware`, on a GPU, shows the inputs of a case that differs."""
    forms = list(FAMILIES[family]())
    recorded = json.loads(instructions.RECORD.read_text())
    results = instructions.runner(forms)(0, jax.devices("cpu")[0])
    digests = instructions.digests(forms, results)
    assert [name for name, digest in digests.items() if digest != recorded[name]] == []
