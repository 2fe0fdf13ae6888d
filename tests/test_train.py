"""Models learn on an automatic mesh through a derived gradient, as they do in plain JAX."""

import runpy
import types
from pathlib import Path

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import jaxkern as jk

example = types.SimpleNamespace(
    **runpy.run_path(str(Path(__file__).parents[1] / "examples" / "train.py"))
)
optimizer = optax.adam(2e-2)
STEPS = 10


@pytest.fixture(autouse=True)
def exact_products():
    with jax.default_matmul_precision("float32"):
        yield


@pytest.fixture(scope="module")
def plain():
    with jax.default_matmul_precision("float32"):
        return example.train(example.plain_rms_norm)


def replicated(tree):
    return jax.device_put(tree, jax.NamedSharding(example.data_mesh(), jax.P()))


def batches(steps=STEPS):
    return example.batches(example.data_mesh(), steps)


def assert_gathers_nothing(text):
    assert "jaxkern" in text and "all-gather" not in text


def test_the_example_learns_as_plain_jax_does_and_gathers_nothing(plain):
    ours = example.train(example.rms_norm)
    np.testing.assert_allclose(ours, plain, rtol=1e-3)
    assert ours[-10:].mean() < ours[:10].mean() / 3
    weights = example.initial_weights()
    state = replicated((weights, optimizer.init(weights)))
    step = example.make_step(example.rms_norm, optimizer)
    assert_gathers_nothing(step.lower(*state, *next(batches())).compile().as_text())


def test_an_equinox_model_that_holds_an_op_learns_the_same(plain):
    class Model(eqx.Module):
        weights: dict
        norm: jk.Op

        def __call__(self, x):
            return example.predict(self.norm, self.weights, x)

    @eqx.filter_jit
    def step(model, state, x, target):
        loss = eqx.filter_value_and_grad(lambda m: jnp.mean((jax.vmap(m)(x) - target) ** 2))
        value, gradients = loss(model)
        updates, state = optimizer.update(gradients, state)
        return eqx.apply_updates(model, updates), state, value

    model = Model(replicated(example.initial_weights()), jk.op(example.rms_norm))
    state, losses = replicated(optimizer.init(eqx.filter(model, eqx.is_array))), []
    assert_gathers_nothing(step.lower(model, state, *next(batches())).compile().compiled.as_text())
    for batch in batches():
        model, state, loss = step(model, state, *batch)
        losses.append(float(loss))
    np.testing.assert_allclose(losses, plain[:STEPS], rtol=1e-3)


def test_a_flax_model_that_passes_its_params_as_they_are_learns_the_same(plain):
    # Flax uses JAX's private modules, and so fails to import for a while after a release of JAX.
    nnx = pytest.importorskip("flax.nnx", exc_type=ImportError)

    class Model(nnx.Module):
        def __init__(self, weights):
            self.weights = nnx.Dict({name: nnx.Param(w) for name, w in weights.items()})

        def __call__(self, x):
            return example.predict(example.rms_norm, self.weights, x)

    @nnx.jit
    def step(model, state, x, target):
        value, gradients = nnx.value_and_grad(lambda m: jnp.mean((jax.vmap(m)(x) - target) ** 2))(
            model
        )
        state.update(model, gradients)
        return value

    model = Model(replicated(example.initial_weights()))
    state = nnx.Optimizer(model, optimizer, wrt=nnx.Param)
    nnx.update(state, replicated(nnx.state(state)))
    assert_gathers_nothing(step.lower(model, state, *next(batches())).compile().as_text())
    losses = [float(step(model, state, *batch)) for batch in batches()]
    np.testing.assert_allclose(losses, plain[:STEPS], rtol=1e-3)
