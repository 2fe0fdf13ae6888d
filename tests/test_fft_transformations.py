"""jk.fft under jit, scan, vmap, shard_map, derivatives, ops, exports and threads."""

from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from fft_support import assert_close, light, signal, wide
from jax import P
from jax.sharding import NamedSharding
from support import run_python

import jaxkern as jk
from jaxkern.fft import Load, Store

N = 16


def chain(x, w, h):
    store = Store(light.filter, h, N, jk.out(x))
    return jk.fft.ifft(Load(light.weighted, x, w), store=store)


def chain_in_numpy(x, w, h):
    return np.fft.ifft(wide(x) * w) * h[..., None, :]


def arguments(*batches):
    shapes = [(3, N), (3, N), (N,)]
    pairs = enumerate(zip(batches or [()] * 3, shapes, strict=True))
    return [signal(*batch, *shape, seed=k) for k, (batch, shape) in pairs]


def test_arrays_change_on_every_call_of_one_executable():
    f = jax.jit(chain)
    calls = [[a * (k + 1) for a in arguments()] for k in range(20)]
    for got, args in zip([f(*args) for args in calls], calls, strict=True):
        assert_close(got, chain_in_numpy(*args))


def test_scan_passes_each_step_its_own_arguments():
    x, w, hs = arguments((), (), (4,))
    got, _ = jax.lax.scan(lambda y, h: (chain(y, w, h), None), x, hs)
    for h in hs:
        x = chain_in_numpy(x, w, h)
    assert_close(got, x)


def test_equal_transforms_in_one_program_keep_their_arguments_apart():
    x, w, hs = arguments((), (), (4,))
    f = jax.jit(lambda x, w, hs: [chain(x, w, h) for h in hs])
    for _ in range(3):
        assert_close(jnp.stack(f(x, w, list(hs))), chain_in_numpy(x, w, hs))


def test_threads_and_executables_never_mix_up_arguments():
    functions = [jax.jit(chain), jax.jit(lambda *args: chain(*args) + 0)]

    def work(k):
        args = [a * (k + 1) for a in arguments()]
        for got in [functions[k % 2](*args) for _ in range(25)]:
            assert_close(got, chain_in_numpy(*args))

    with ThreadPoolExecutor(6) as pool:
        list(pool.map(work, range(6)))


@pytest.mark.parametrize("axes", [(0, 0, 0), (0, None, None), (None, None, 0), (None, 0, None)])
def test_vmap_gives_each_example_its_own_indices_and_arguments(axes):
    args = arguments(*[() if axis is None else (5,) for axis in axes])
    assert_close(jax.vmap(chain, axes)(*args), chain_in_numpy(*args))


def test_nested_vmaps_share_different_arguments():
    x, w, h = arguments((4,), (2, 4), (2,))
    f = jax.vmap(jax.vmap(chain, (1, 0, None)), (None, 0, 0))
    assert_close(f(x.swapaxes(0, 1), w, h), chain_in_numpy(x, w, h[:, None]))


def test_vmap_shares_an_input_array_between_the_stores_of_all_examples():
    x, _, hs = arguments((), (), (4,))
    f = jax.vmap(lambda h: jk.fft.fft(x, store=Store(light.filter, h, N, jk.out(x))))
    assert_close(f(hs), np.fft.fft(wide(x)) * hs[:, None])


def test_vmap_over_a_scalar_with_padding():
    x, a = signal(2, 7, dtype=np.float32), np.float32([1, 2, -3])
    f = jax.vmap(lambda a: jk.fft.rfft(Load(light.scaled, x, a), 10))
    assert_close(f(a), np.fft.rfft(wide(x) * a[:, None, None], 10))


def test_vmap_gives_each_example_its_own_copy_of_a_shared_inout():
    x, y = signal(4, 2, 6, 5), signal(2, 6, 5, seed=1)
    f = jax.vmap(lambda x: jk.fft.fftn(x, axes=(1, 2), store=Store(light.add, jk.inout(y))))
    assert_close(f(x), np.fft.fftn(wide(x), axes=(2, 3)) + y)


def test_vmap_keeps_examples_aligned_for_wide_accesses():
    cu = jk.Module("""__device__ float load(size_t i, const float* x) {
      return x[i] + reinterpret_cast<const float4*>(x)->w;
    }""")
    x = signal(3, 7, dtype=np.float32)
    got = jax.vmap(lambda x: jk.fft.rfft(Load(cu.load, x)))(x)
    assert_close(got, np.fft.rfft(wide(x) + x[:, 3:4]))


def test_an_input_may_also_be_the_stores_inout():
    x = signal(3, N)
    f = jax.jit(lambda x: jk.fft.fft(x, store=Store(light.add, jk.inout(x))), donate_argnums=0)
    assert_close(f(jnp.asarray(x)), np.fft.fft(wide(x)) + x)


def mesh():
    return jax.make_mesh((jax.device_count(),), ("d",))


def test_shard_map_gives_each_shard_its_own_indices():
    count = jax.device_count()
    x, w, h = arguments((count,), (), ())
    with jax.set_mesh(mesh()):
        f = jax.shard_map(chain, in_specs=(P("d"), P(), P()), out_specs=P("d"))
        got = jax.jit(f)(jax.device_put(x.reshape(-1, N), P("d")), w, h)
    assert_close(got, chain_in_numpy(x, w, h).reshape(-1, N))


def test_an_explicit_mesh_partitions_a_vmapped_axis():
    x, w, h = arguments((2 * jax.device_count(),), (), ())
    with jax.set_mesh(mesh()):
        f = jax.jit(jax.vmap(chain, (0, None, None)))
        args = jax.device_put(x, P("d")), w, h
        assert "all-gather" not in f.lower(*args).compile().as_text()
        assert_close(f(*args), chain_in_numpy(x, w, h))


def test_other_sharded_axes_need_shard_map_only_with_callbacks():
    x = signal(jax.device_count() * 256, 1024)
    sharded = jax.device_put(x, NamedSharding(mesh(), P("d")))
    with jax.set_mesh(mesh()):
        assert_close(jk.fft.ifft(sharded), np.fft.ifft(wide(x)))
        with pytest.raises(jk.ArgumentError, match=r"(?s)`x` is sharded.*shard_map"):
            jk.fft.ifft(Load(light.pair, sharded))


@pytest.mark.parametrize(
    ("name", "n", "rows"),
    [
        ("ifft", 500, 2),
        ("rfft", 1024, 2),
        ("irfft", 1024, 2),
        ("irfft", 256, 2048),
        pytest.param("ifft", 500, 4096, marks=pytest.mark.gpu),
        pytest.param("rfft", 1024, 4096, marks=pytest.mark.gpu),
    ],
)
def test_without_callbacks_derivatives_are_those_of_jax_numpy(name, n, rows):
    x = signal(rows, 512, dtype=np.float32 if name == "rfft" else np.complex64)

    @jax.jit(static_argnums=0)
    def derivatives(module, x):
        def f(x):
            return getattr(module, name)(x, n, norm="ortho")

        y, tangent = jax.jvp(f, (x,), (x[::-1],))
        y = y * (1 + 2j) if name == "rfft" else y
        return tangent, jax.vjp(f, x)[1](y)[0], jax.linear_transpose(f, x)(y)[0]

    with jax.default_device(jax.devices("cpu")[0]):  # On a GPU its irfft differs from NumPy's.
        answers = derivatives(jnp.fft, x)
    for got, expected in zip(derivatives(jk.fft, x), answers, strict=True):
        assert_close(got, wide(expected))


def test_differentiating_callbacks_says_to_use_an_op():
    def loss(x):
        return jk.fft.rfft(x, store=Store(light.power, jk.out(5))).sum()

    with pytest.raises(jk.Error, match=r"(?s)rfft\(store=power\) cannot be differentiated.*@jk.op"):
        jax.grad(loss)(jnp.ones(8))
    with pytest.raises(jk.Error, match=r"Give op `loss` a `reference` or a rule"):
        jax.grad(jk.op(loss))(jnp.ones(8))


def test_an_op_gives_callbacks_derivatives():
    @jk.op(reference=lambda x: jnp.abs(jnp.fft.rfft(x)) ** 2)
    def power(x):
        return jk.fft.rfft(x, store=Store(light.power, jk.out((*x.shape[:-1], N // 2 + 1))))

    x = signal(3, N, dtype=np.float32)
    power.check(x)
    spectrum = np.fft.fft(wide(x))
    spectrum[:, N // 2 + 1 :] = 0
    assert_close(jax.grad(lambda x: power(x).sum())(x), 2 * N * np.fft.ifft(spectrum).real)


def test_an_export_runs_in_a_process_that_only_registers(tmp_path):
    def f(x, w, h):
        planes = Store(light.keep_real, jk.out((3, 2 * N - 2)))
        return jk.fft.irfftn(chain(x, w, h), store=planes)

    args = arguments()
    exported = jax.export.export(jax.jit(f), disabled_checks=jk.export_checks())(*args)
    (tmp_path / "f").write_bytes(exported.serialize())
    np.savez(tmp_path / "args.npz", *args)
    run_python(
        """
        import pathlib, sys, jax, numpy as np, jaxkern as jk
        jk.register()
        folder = pathlib.Path(sys.argv[1])
        f = jax.export.deserialize(bytearray((folder / "f").read_bytes()))
        np.save(folder / "y.npy", f.call(*np.load(folder / "args.npz").values()))
        """,
        tmp_path,
    )
    assert_close(jnp.load(tmp_path / "y.npy"), np.fft.irfftn(chain_in_numpy(*args)))


def test_only_transforms_without_callbacks_take_symbolic_shapes():
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 9"), jnp.complex64)
    x = signal(3, 9)
    assert_close(jax.export.export(jax.jit(jk.fft.irfft))(rows).call(x), np.fft.irfft(wide(x)))
    with pytest.raises(jk.ArgumentError, match="export once for each shape"):
        jax.export.export(jax.jit(lambda x: jk.fft.fft(Load(light.pair, x))))(rows)
