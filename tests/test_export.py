"""Programs leave the process: through jax.export, and through JAX's persistent cache."""

import importlib.util
import re
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from numpy.testing import assert_array_equal
from support import cuda_hlo, run_python

import jaxkern as jk

SOURCE = r"""
struct Shift { const float* by; int n; };
__constant__ float sign[1];
__global__ void affine(const float* x, float a, Shift shift, float* y) {
  __shared__ float row[32];
  int i = threadIdx.x;
  if (i < shift.n) row[i] = a * x[i];
  __syncthreads();
  if (i < shift.n) y[i] += sign[0] * row[shift.n - 1 - i] + *shift.by;
}
"""
cu = jk.Module(SOURCE)
X = np.arange(15, dtype=np.float32).reshape(3, 5)
EXPECTED = 100 - 2 * X[:, ::-1] + X[:, :1]

RUN = """
    import sys, jax, numpy as np, jaxkern as jk
    jk.register()
    exported = jax.export.deserialize(bytearray(open(sys.argv[1], "rb").read()))
    print(exported.call(np.arange(15, dtype="f").reshape(3, 5), np.float32(2)).tolist())
    assert "jaxkern._compile.unit" not in sys.modules
"""


def program(xs, a):
    def one(x):
        launch = cu.affine(1, 32, symbols={"sign": -jnp.ones(1)})
        return launch(x, a, {"by": x[0], "n": x.size}, jk.out(x, fill=100))

    return jax.vmap(one)(xs)


def export(function, *args, **kwargs):
    return jax.export.export(jax.jit(function), disabled_checks=jk.export_checks(), **kwargs)(*args)


def for_both_platforms():
    arch = jk.device().arch if jax.default_backend() == "gpu" else "sm_90a"
    with jk.options(arch=arch):
        return export(program, X, np.float32(2), platforms=("cuda", "cpu"))


@pytest.mark.parametrize("both", [False, True])
def test_an_export_runs_in_a_process_that_never_sees_the_source(both, tmp_path):
    exported = for_both_platforms() if both else export(program, X, np.float32(2))
    (tmp_path / "export").write_bytes(exported.serialize())
    assert run_python(RUN, tmp_path / "export").stdout.strip() == str(EXPECTED.tolist())


@pytest.mark.parametrize("platform", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("stored", sorted(Path(__file__).parent.glob("fixtures/launch_v*.export")))
def test_the_export_of_every_release_still_runs(stored, platform):
    """Each fixture is `for_both_platforms().serialize()`, made with the oldest JAX and no GPU."""
    device = jax.devices(platform)[0]
    if platform == "gpu" and device.compute_capability != "9.0":
        pytest.skip("the fixture holds machine code for sm_90a")
    jk.register()
    exported = jax.export.deserialize(bytearray(stored.read_bytes()))
    assert_array_equal(exported.call(*jax.device_put((X, np.float32(2)), device)), EXPECTED)


def with_any_batch(devices):
    """For both platforms. With four devices, it holds both targets that XLA may split."""
    (rows,) = jax.export.symbolic_shape("b")
    mesh = jax.sharding.AbstractMesh((devices,), ("d",), (jax.sharding.AxisType.Auto,))
    xs = jax.ShapeDtypeStruct(
        (devices * rows, 5), "float32", sharding=jax.NamedSharding(mesh, jax.P("d"))
    )

    def both(xs, a):
        return program(xs[:-1], a).sum(0), program(xs[:4], a) if devices == 4 else None

    with jk.options(arch=jk.device().arch if jax.default_backend() == "gpu" else "sm_90a"):
        return export(both, xs, np.float32(2), platforms=("cuda", "cpu"))


@pytest.mark.parametrize("platform", ["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def test_a_stored_export_with_a_symbolic_batch_runs_at_any_size(platform):
    """The fixture is `with_any_batch(1).serialize()`, made as the others were."""
    device = jax.devices(platform)[0]
    if platform == "gpu" and device.compute_capability != "9.0":
        pytest.skip("the fixture holds machine code for sm_90a")
    exported = stored_export("symbolic_v2")
    for rows in (1, 2, 300):  # The last row is left out, so the first of these launches nothing.
        xs = np.resize(X, (rows, 5))
        found, _ = exported.call(*jax.device_put((xs, np.float32(2)), device))
        assert_array_equal(found, np.resize(EXPECTED, (rows - 1, 5)).sum(0))


@pytest.mark.cpu
@pytest.mark.parametrize("make", [lambda: stored_export("split_v2"), lambda: with_any_batch(4)])
def test_an_export_for_an_automatic_mesh_is_split_at_any_size(make):
    """The fixture is `with_any_batch(4).serialize()`."""
    mesh = jax.make_mesh((4,), ("d",), (jax.sharding.AxisType.Auto,))
    xs = jax.device_put(np.resize(X, (8, 5)), jax.NamedSharding(mesh, jax.P("d")))
    compiled = jax.jit(make().call).lower(xs, np.float32(2)).compile()
    assert "f32[1,2,5]" in compiled.as_text() and "f32[1,7,5]" not in compiled.as_text()
    total, first = compiled(xs, np.float32(2))
    assert_array_equal(total, np.resize(EXPECTED, (7, 5)).sum(0))
    assert_array_equal(first, np.resize(EXPECTED, (4, 5)))


def stored_export(name):
    jk.register()
    path = Path(__file__).parent / "fixtures" / f"{name}.export"
    return jax.export.deserialize(bytearray(path.read_bytes()))


def test_symbolic_batches_may_be_nested_derived_and_elementwise(both_plans):
    own = jk.Module("""
        __global__ void times(const float* x, const float* w, float* y) {
          y[threadIdx.x] = x[threadIdx.x] * w[threadIdx.x];
        }
        __device__ float square(float x) { return x * x; }""")
    square = jk.elementwise(own.square)
    times = jax.vmap(lambda x, w: own.times(1, 3)(x, w, jk.out(x)), (None, 0))
    loss = jax.value_and_grad(lambda x, w: square(jax.vmap(times, (0, None))(x, w)).sum(), (0, 1))
    sizes = jax.export.symbolic_shape("b, c")
    exported = export(loss, *(jax.ShapeDtypeStruct((n, 3), "float32") for n in sizes))
    for rows, columns in (1, 4), (5, 1), (3, 2):
        x, w = X.T[:rows], X.T[-columns:]
        value, (dx, dw) = exported.call(x, w)
        assert value == ((x[:, None] * w) ** 2).sum()
        assert_array_equal(dx, 2 * x * (w * w).sum(0))
        assert_array_equal(dw, 2 * w * (x * x).sum(0))


def test_equal_programs_hit_the_persistent_cache_from_any_process(tmp_path):
    code = f"""
        import sys, jax, numpy as np, jaxkern as jk
        jax.config.update("jax_compilation_cache_dir", sys.argv[1])
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0)
        jax.config.update("jax_persistent_cache_min_entry_size_bytes", -1)
        jax.monitoring.register_event_listener(lambda event, **_: print(event))
        cu = jk.Module({with_table(2) + with_table(20_000).replace("look_up", "large")!r})
        f = lambda i: cu.look_up(1, 1)(i, jk.out(())) + cu.large(1, 1)(i, jk.out(()))
        assert jax.jit(jax.vmap(f))(np.arange(3, dtype="i")).tolist() == [0, 6, 6]
    """
    runs = [
        run_python(code, tmp_path, env={"JAXKERN_CACHE_DIR": str(tmp_path / name)}).stdout
        for name in "ab"
    ]
    assert "cache_misses" in runs[0] and "cache_hits" not in runs[0]
    assert "cache_hits" in runs[1] and "cache_misses" not in runs[1]


def with_table(size):
    return f"""
        __device__ const int table{size}[] = {{{",".join(str(3 * i) for i in range(size))}}};
        __global__ void look_up(int i, int* y) {{ *y = table{size}[i % {size}]; }}
    """


def test_a_large_image_goes_by_its_hash_except_in_an_export(tmp_path):
    look_up = jk.Module(with_table(20_000)).look_up

    def f(xs, a):
        return look_up(1, 1)(a.astype(jnp.int32) + 19_000, jk.out(()))

    assert len(cuda_hlo(f, X, np.float32(2))) < 10_000
    assert jax.jit(f)(X, np.float32(2)) == 3 * 19_002
    (tmp_path / "export").write_bytes(export(f, X, np.float32(2)).serialize())
    assert int(run_python(RUN, tmp_path / "export").stdout) == 3 * 19_002


def test_a_gradient_is_exported():
    scale = jk.Module("__global__ void f(const float* x, float* y) { *y = 3 * *x; }").f
    triple = jk.op(lambda x: scale(1, 1)(x, jk.out(x)))
    triple.defvjp(lambda x: (triple(x), None), lambda _, g: (triple(g),))
    restored = jax.export.deserialize(export(triple, 1.0).serialize(vjp_order=1))
    assert jax.value_and_grad(restored.call)(2.0) == (6, 3)


@pytest.mark.parametrize(
    "function",
    [
        lambda x: cu.affine(threads=x.size),
        lambda x: cu.affine(x.shape[0], 1),
        lambda x: cu.affine(1, 1)(x, 1.0, {}, None),
        lambda x: jk.out(x),
        lambda x: jk.out((x.size, 2)),
        lambda x: program(x.T, 1.0),
    ],
)
def test_a_symbolic_shape_gets_a_clear_error(function):
    spec = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 5"), jnp.float32)
    with pytest.raises(jk.Error, match=r"(?si)symbolic.*export once for each"):
        export(function, spec)


def damage(attribute):
    def change(text):
        start = text.index(f'{attribute} = "') + len(attribute) + 4
        at = text.index("\\00", start + 60)
        return text[:at] + "\\01" + text[at + 3 :]

    return change


@pytest.mark.parametrize(
    "change",
    [
        damage("plan"),
        damage("image"),
        lambda text: re.sub(r'plan = "(\\..|[^"\\])*"', 'plan = "abc"', text),
        lambda text: text.replace("tensor<4xf32>", "tensor<2xf32>"),
    ],
    ids=["plan", "image", "truncated", "buffer"],
)
def test_a_damaged_program_is_an_error(change, request):
    name = request.node.callspec.id  # An intact image of the same key would be found instead.
    kernel = jk.Module(f"__global__ void {name}(float* y) {{ y[3] = 1; }}")[name]
    text = jax.jit(lambda: kernel(1, 1)(jk.out(4))).lower().as_text()
    assert change(text) != text
    with pytest.raises(jax.errors.JaxRuntimeError, match="damaged"):
        device = jax.devices()[0]
        jax.block_until_ready(device.client.compile_and_load(change(text), [device]).execute([]))


TOPOLOGY = r'''
    import jax, jaxkern as jk
    from jax.experimental import topologies

    h100 = """
        platform_name: "CUDA" device_description_str: "NVIDIA H100 80GB HBM3"
        gpu_device_info {
          threads_per_block_limit: 1024 threads_per_warp: 32 threads_per_core_limit: 2048
          shared_memory_per_block: 49152 core_count: 132 cuda_compute_capability { major: 9 }
          block_dim_limit_x: 2147483647 block_dim_limit_y: 65535 block_dim_limit_z: 65535
          shared_memory_per_block_optin: 232448 shared_memory_per_core: 233472
          registers_per_core_limit: 65536 registers_per_block_limit: 65536 fpus_per_core: 128
          memory_bandwidth: 3000000000000 l2_cache_size: 50000000 clock_rate_ghz: 1.9
          device_memory_size: 80000000000
        }"""
    topology = topologies.get_topology_desc("", "cuda", target_config=h100, topology="1x1x4")
    place = jax.NamedSharding(jax.sharding.Mesh(topology.devices, "gpus"), jax.P(None, "gpus"))
    cu = jk.Module("""
        __global__ void copy(const float* x, float* y) { y[threadIdx.x] = x[threadIdx.x]; }
        __device__ float load(size_t i, const float* x) { return x[i]; }""")
    both = lambda x: jk.fft.rfft(jk.fft.Load(cu.load, cu.copy(1, 64)(x, jk.out(x))))
    steps = jax.jit(lambda xs: jax.lax.map(jax.vmap(both), xs))
    with jk.options(arch="sm_90a"):
        lowered = steps.lower(jax.ShapeDtypeStruct((3, 32, 64), "float32", sharding=place))
    print(lowered.compile().as_text())
'''


@pytest.mark.skipif(not importlib.util.find_spec("jax_plugins"), reason="needs JAX's GPU plugin")
def test_a_program_compiles_for_four_gpus_without_a_gpu_backend():
    text = run_python(TOPOLOGY, env={"JAX_PLATFORMS": "cpu"}).stdout
    calls = re.findall(r'= \(?(\w+\[.*?\]).*custom_call_target="(jaxkern\w+)', text)
    assert calls == [
        ("f32[1,8,64]", "jaxkern_launch_split_v1"),
        ("c64[1,8,33]", "jaxkern_fft_split_v1"),
    ]
    assert "all-gather" not in text
    assert "kind=kCustom" not in text  # No slice of the loop is fused into a call.
