"""The example kernels against NumPy, at the sizes and values where kernels go wrong."""

import functools
import itertools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import normal

from examples import (
    farthest_points,
    hash_grid,
    histogram,
    langevin,
    recurrence,
    rms_norm,
    spiking,
    wave_equation,
)


def with_cotangents(function):
    """Takes the arguments and then a cotangent. Gives the value and then their cotangents."""

    def run(*args):
        value, back = jax.vjp(function, *args[:-1])
        return value, *back(args[-1])

    return run


def assert_close(found, expected, tolerance=1e-5):
    for a, b in zip(found, expected, strict=True):
        assert a.shape == b.shape
        scale = np.abs(b).mean() if b.size else 0
        np.testing.assert_allclose(np.asarray(a, float), b, tolerance, tolerance * scale)


def looped(function, *args):
    return [np.stack(results) for results in zip(*map(function, *args), strict=True)]


@pytest.mark.parametrize(
    ("example", "says"),
    [
        (recurrence, "Loss"),
        (histogram, "commonest level"),
        (farthest_points, "three clouds"),
        (spiking, "of neurons spike"),
        (rms_norm, "first values"),
        (langevin, "in the other well"),
        (hash_grid, "  99  0.0"),
    ],
)
def test_each_example_runs_and_agrees_with_its_reference(example, says, capsys):
    example.main()
    assert says in capsys.readouterr().out


def recurrence_in_numpy(a, b, dh):
    h, db = b.astype(float), dh.astype(float)
    for t in range(1, a.shape[1]):
        h[:, t] += a[:, t] * h[:, t - 1]
        db[:, -t - 1] += a[:, -t] * db[:, -t]
    da = np.zeros_like(h)
    da[:, 1:] = db[:, 1:] * h[:, :-1]
    return h, da, db


def recurrence_inputs(*shape):
    return np.tanh(normal(*shape)), normal(*shape, seed=1), normal(*shape, seed=2)


@pytest.mark.parametrize(
    "shape", [(1, 1, 1), (2, 32, 64), (3, 37, 201), (0, 5, 3), (2, 0, 3), (2, 5, 0)]
)
def test_recurrence_and_its_gradients_are_right_for_any_shape(shape):
    args = recurrence_inputs(*shape)
    found = jax.jit(with_cotangents(recurrence.recurrence))(*args)
    assert_close(found, recurrence_in_numpy(*args))


def test_recurrence_and_its_gradients_are_right_under_vmap():
    args = recurrence_inputs(3, 2, 19, 5)
    found = jax.jit(jax.vmap(with_cotangents(recurrence.recurrence)))(*args)
    assert_close(found, looped(recurrence_in_numpy, *args))


def count_in_numpy(values):
    return np.bincount(values[(values >= 0) & (values < 256)], minlength=256)


@pytest.mark.parametrize("shape", [(), (0,), (3,), (4,), (45, 91), (1_500_003,)])
def test_histogram_counts_each_value_in_range_once(shape):
    values = np.asarray(np.random.default_rng(0).integers(-20, 280, shape, np.int32))
    np.testing.assert_array_equal(histogram.histogram(values), count_in_numpy(values))


def test_histogram_takes_extreme_and_equal_values_in_unaligned_rows_under_vmap():
    extremes = np.resize(np.int32([-(2**31), -256, -1, 0, 255, 256, 2**31 - 1]), 1001)
    rows = np.stack([extremes, np.full_like(extremes, 7), np.arange(1001, dtype=np.int32)])
    for function in (histogram.histogram, histogram.reference):
        np.testing.assert_array_equal(jax.vmap(function)(rows), list(map(count_in_numpy, rows)))


def sample_in_numpy(points, count):
    chosen, nearest = [], np.full(len(points), np.inf)
    for _ in range(count):
        chosen.append(np.argmax(nearest))
        nearest = np.fmin(nearest, ((points - points[chosen[-1]]) ** 2).sum(axis=1))
    return chosen


def lattice(*shape):
    """Points whose distances are exact, and often equal."""
    return np.round(4 * normal(*shape, 3))


@pytest.mark.parametrize(("n", "count"), [(0, 0), (5, 0), (1, 3), (7, 9), (8192, 12), (30_001, 12)])
def test_farthest_points_chooses_as_argmax_does(n, count):
    points = lattice(n)
    found = farthest_points.farthest_points(points, count)
    np.testing.assert_array_equal(found, sample_in_numpy(points, count))


@pytest.mark.parametrize("n", [77, 9001])
def test_farthest_points_samples_each_cloud_under_vmap_also_past_a_nan(n):
    clouds = lattice(3, n)
    clouds[1, -1, 0] = np.nan
    expected = [sample_in_numpy(cloud, 10) for cloud in clouds]
    for function in (farthest_points.farthest_points, farthest_points.reference):
        found = jax.vmap(function, (0, None))(clouds, 10)
        np.testing.assert_array_equal(found, expected)


def ragged_network(n):
    """Empty and long rows, repeated targets, targets out of range, and padding at both ends."""
    random = np.random.default_rng(n)
    starts = np.cumsum([2, *random.choice([0, 1, 9, 40, 1100], n)], dtype=np.int32)
    targets = random.integers(-2, n + 2, starts[-1] + 3, np.int32)
    return normal(len(targets)), (starts, targets)


def deliver_in_numpy(spikes, weights, g, wiring):
    starts, targets = wiring
    currents, dspikes, dweights = (np.zeros(x.shape) for x in (spikes, spikes, weights))
    for row, spike in enumerate(spikes):
        k = np.arange(starts[row], starts[row + 1])
        k = k[(targets[k] >= 0) & (targets[k] < len(spikes))]
        np.add.at(currents, targets[k], spike * weights[k])
        dspikes[row] = weights[k].astype(float) @ g[targets[k]]
        dweights[k] = spike * g[targets[k]]
    return currents, dspikes, dweights


@pytest.mark.parametrize(
    ("function", "n"), [*((spiking.deliver, n) for n in (0, 1, 32, 101)), (spiking.reference, 101)]
)
def test_spike_delivery_and_its_gradients_are_right_for_any_wiring_under_vmap(function, n):
    weights, wiring = ragged_network(n)
    spikes, g = normal(3, n) * (normal(3, n, seed=1) > [[9], [1], [-9]]), normal(3, n, seed=2)
    run = with_cotangents(lambda spikes, weights: function(spikes, weights, wiring))
    found = jax.jit(jax.vmap(run, (0, None, 0)))(spikes, weights, g)
    expected = looped(lambda s, g: deliver_in_numpy(s, weights, g, wiring), spikes, g)
    assert_close(found, expected, 1e-4)


def test_spike_delivery_stays_inside_the_synapses_whatever_the_row_starts():
    wiring = np.int32([-5, 2, 2**31 - 1]), np.int32([1, 0, 1])
    for function in (spiking.deliver, spiking.reference):
        found = function(np.float32([1, 10]), np.float32([1, 2, 4]), wiring)
        np.testing.assert_array_equal(found, [2, 41])


def test_a_batch_of_spiking_networks_has_the_spikes_and_the_gradient_of_dense_ones():
    n, fan_out = 50, 8
    targets = np.random.default_rng(0).integers(n, size=n * fan_out, dtype=np.int32)
    wiring = np.arange(n + 1, dtype=np.int32) * fan_out, targets

    def dense(weights, _, inputs):
        matrix = jnp.zeros((n, n)).at[np.arange(n).repeat(fan_out), targets].add(weights)
        return spiking.simulate(lambda s, _: ((s[:, None] * matrix).sum(axis=0), None), inputs)

    def run(network):
        batched = jax.vmap(lambda weights, inputs: network(weights, wiring, inputs), (None, 0))
        args = 0.2 * normal(n * fan_out), 0.5 * normal(3, 12, n), normal(3, 12, n, seed=1)
        return jax.jit(with_cotangents(batched))(*args)

    expected = run(dense)
    assert all(array.any() for array in expected)
    assert_close(run(spiking.network), expected, 1e-4)


def test_a_second_derivative_of_the_spiking_network_counts_the_silent_neurons_too():
    weights, wiring = ragged_network(12)
    inputs = 1.5 * normal(5, 12) ** 2

    def plain(weights, wiring, inputs):
        return spiking.simulate(lambda s, _: (spiking.reference(s, weights, wiring), None), inputs)

    def curvature(network):
        gradient = jax.grad(lambda weights: network(weights, wiring, inputs).sum())
        return jax.jit(jax.grad(lambda weights: jnp.sum(gradient(weights) ** 2)))(weights)

    expected = curvature(plain)
    assert abs(expected).max() > 0.01
    np.testing.assert_allclose(curvature(spiking.network), expected, rtol=1e-3, atol=1e-4)


def rms_norm_in_numpy(x, weight, dy, eps=1e-6):
    x, weight, dy = (array.astype(float) for array in (x, weight, dy))
    width = max(weight.size, 1)
    root = np.sqrt((x * x).sum(-1, keepdims=True) / width + eps)
    dx = dy * weight / root - x * (dy * weight * x).sum(-1, keepdims=True) / (width * root**3)
    return x / root * weight, dx, (dy * x / root).sum(tuple(range(x.ndim - 1)))


def rms_norm_inputs(*shape):
    shapes = shape, shape[-1:], shape
    return [normal(*s, dtype=jnp.bfloat16, seed=seed) for seed, s in enumerate(shapes)]


@pytest.mark.parametrize("shape", [(4096,), (2, 450, 12), (3, 9001), (0, 8), (3, 0)])
def test_rms_norm_and_its_gradients_are_right_for_any_shape(shape):
    args = rms_norm_inputs(*shape)
    found = jax.jit(with_cotangents(rms_norm.rms_norm))(*args)
    assert_close(found, rms_norm_in_numpy(*args), 2**-8)


def test_rms_norm_takes_eps_and_rows_of_zeros_under_vmap():
    x, weight, dy = rms_norm_inputs(3, 5, 12)
    x[1, 2] = 0
    run = with_cotangents(lambda x, weight: rms_norm.rms_norm(x, weight, eps=0.5))
    found = jax.jit(jax.vmap(run, (0, None, 0)))(x, weight, dy)
    assert_close(found, looped(lambda x, dy: rms_norm_in_numpy(x, weight, dy, 0.5), x, dy), 2**-8)


@functools.cache  # XLA is slow to compile JAX's generator, and would do so for each plan.
def keys_and_noise():
    """A key for each of three examples and two rounds, and what JAX draws in their three steps."""
    words = np.random.default_rng(0).integers(2**32, size=(6, 2), dtype=np.uint32)
    steps = [key for pair in words for key in jax.random.split(jax.random.wrap_key_data(pair), 3)]
    noise = np.array([jax.random.normal(key, (7, 43)) for key in steps])
    return jax.random.wrap_key_data(words.reshape(3, 2, 2)), noise.reshape(3, 2, 3, 7, 43)


def diffuse_in_numpy(noise, x, temperature, g):
    """The ends of all rounds, and the cotangents of the start and of the temperature."""
    kick, ends, dx, dtemperature = np.sqrt(2 * langevin.DT * temperature), [], 0, 0
    by_start, by_kick = 1, 0
    for steps, cotangent in zip(noise.astype(float), g, strict=True):
        for number in steps:
            slope = 1 + langevin.DT * (1 - 3 * x**2)
            x = x + langevin.DT * (x - x**3) + kick * number
            by_start, by_kick = slope * by_start, slope * by_kick + number
        ends.append(x)
        dx += cotangent * by_start
        dtemperature += np.sum(cotangent * by_kick) * langevin.DT / kick
    return np.stack(ends), dx, dtemperature


def test_a_kernel_draws_jax_s_own_numbers_under_vmap_scan_and_grad(both_plans):
    def rounds(keys, x, temperature, g):
        def scanned(x, temperature):
            return jax.lax.scan(lambda x, k: (langevin.diffuse(k, x, temperature, 3),) * 2, x, keys)

        return with_cotangents(lambda *args: scanned(*args)[1])(x, temperature, g)

    keys, noise = keys_and_noise()
    x, temperatures, g = normal(7, 43), np.float32([0.1, 0.4, 2]), normal(3, 2, 7, 43)
    found = jax.jit(jax.vmap(rounds, (0, None, 0, 0)))(keys, x, temperatures, g)
    assert_close(found, looped(diffuse_in_numpy, noise, [x] * 3, temperatures, g), 1e-4)


def ring_in_numpy(speed, pluck, g):
    """What the sensors hear, and the cotangents by complex steps, which lose no digits."""
    cells = len(speed)
    nudges = 1e-30j * np.eye(2 * cells)
    speed, u, velocity, heard = speed + nudges[:, :cells], pluck + nudges[:, cells:], 0, []
    for _ in g:
        velocity += speed**2 * np.diff(u, 2, prepend=0, append=0)
        u = u + velocity
        heard.append(u[:, :: wave_equation.SPACING])
    slopes = np.einsum("tns,ts->n", np.imag(heard), g) * 1e30
    return np.real(heard)[:, 0], slopes[:cells], slopes[cells:]


def test_the_wave_and_its_gradients_are_right_through_the_barriers_under_vmap(both_plans):
    # The string ends within a warp, and between two sensors.
    speed, plucks, g = 0.6 + 0.3 * np.tanh(normal(45)), normal(3, 45), normal(3, 25, 3)
    batch = jax.vmap(lambda speed, pluck: wave_equation.ring(speed, pluck, 25), (None, 0))
    heard, dspeed, dplucks = looped(ring_in_numpy, [speed] * 3, plucks, g)
    found = jax.jit(with_cotangents(batch))(speed, plucks, g)
    assert_close(found, (heard, dspeed.sum(axis=0), dplucks), 1e-4)


def test_the_wave_example_finds_the_speeds_and_plots_them(tmp_path, capsys):
    wave_equation.main(str(tmp_path / "wave.png"))
    assert float(re.search(r"within (\S+),", capsys.readouterr().out)[1]) < 0.02
    assert (tmp_path / "wave.png").read_bytes().startswith(b"\x89PNG")


def encode_in_numpy(points, tables, scales, g):
    features, dpoints, dtables = (np.zeros(x.shape) for x in (g, points, tables))
    for level, corner in itertools.product(range(len(scales)), np.ndindex(2, 2, 2)):
        cell, within = np.divmod(points.astype(float) * scales[level], 1)
        hashes = np.bitwise_xor.reduce((cell.astype(int) + corner) * hash_grid.PRIMES, axis=1)
        rows, parts = hashes % tables.shape[1], np.where(corner, within, 1 - within)
        weight = parts.prod(axis=1, keepdims=True)
        features[:, level] += weight * tables[level, rows]
        np.add.at(dtables[level], rows, weight * g[:, level])
        slopes = np.where(corner, 1, -1) * np.roll(parts, 1, axis=1) * np.roll(parts, 2, axis=1)
        dpoints += scales[level] * slopes * (tables[level, rows] * g[:, level]).sum(1)[:, None]
    return features, dpoints, dtables


def test_the_hash_grid_and_its_gradients_are_right_where_most_cells_collide(both_plans):
    clouds, tables, g = normal(2, 300, 3), normal(3, 16, 2), normal(2, 300, 3, 2)
    clouds[0, :20], scales = np.round(clouds[0, :20]), np.float32([1, 2.5, 8])  # on cells' edges
    batch = jax.vmap(lambda points, tables: hash_grid.encode(points, tables, scales), (0, None))
    features, dclouds, dtables = looped(encode_in_numpy, clouds, [tables] * 2, [scales] * 2, g)
    found = jax.jit(with_cotangents(batch))(clouds, tables, g)
    assert_close(found, (features, dclouds, dtables.sum(axis=0)), 1e-4)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: recurrence.recurrence(normal(2, 3, 4), normal(2, 3, 1)), r"got .*\(2, 3, 1\)"),
        (lambda: farthest_points.farthest_points(normal(9, 2), 4), r"\[n, 3\].*\(9, 2\)"),
        (lambda: farthest_points.farthest_points(normal(0, 3), 4), "n > 0"),
        (lambda: spiking.deliver(normal(5), *ragged_network(4)), "5 neurons need 6 row starts"),
        (lambda: rms_norm.rms_norm(normal(2, 8), normal(8)), r"bfloat16.*got float32\[2, 8\]"),
        (lambda: langevin.diffuse(jax.random.key(0, impl="rbg"), normal(2), 1, 1), "got rbg"),
        (lambda: wave_equation.ring(normal(8), normal(7), 1), r"got \(8,\), \(7,\)"),
        (lambda: wave_equation.ring(normal(1025), normal(1025), 1), "1 to 1024 cells"),
        (lambda: hash_grid.encode(normal(5, 4), normal(1, 8, 2), normal(1)), "1 to 3"),
        (lambda: hash_grid.encode(normal(5, 2), normal(1, 6, 2), normal(1)), "power of two"),
        (lambda: hash_grid.encode(normal(5, 2), normal(1, 8, 2), normal(3)), r"be \[3, "),
    ],
)
def test_examples_refuse_arrays_that_their_kernels_would_misread(call, message):
    with pytest.raises(ValueError, match=message):
        call()
