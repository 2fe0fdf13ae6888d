"""The training example learns, and its kernel layer follows the plain JAX one."""

import runpy
from pathlib import Path

import jax
import numpy as np


def test_the_loss_curve_falls_and_matches_the_plain_jax_layer():
    example = runpy.run_path(str(Path(__file__).parents[1] / "examples" / "train.py"))
    with jax.default_matmul_precision("float32"):
        ours, plain = (example["train"](example[norm]) for norm in ("rms_norm", "plain_rms_norm"))
    np.testing.assert_allclose(ours, plain, rtol=1e-3)
    assert ours[-10:].mean() < ours[:10].mean() / 3
