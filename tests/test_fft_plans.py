"""What jk.fft compiles for a GPU, when it runs unfused, and the life of its plans."""

import gc
import re
import time
from pathlib import Path

import jax
import jax.numpy as jnp
import jaxkern._native
import numpy as np
import pytest
from fft_support import assert_close, light, signal, wide
from support import cuda_hlo, run_python

import jaxkern as jk
from jaxkern.fft import Load, Store, _library
from jaxkern.fft._spec import Spec

READ = "__device__ float read(size_t i, const float* x) { return x[i]; }"


def power(x, a=2.0):
    shape = (*x.shape[:-1], x.shape[-1] // 2 + 1)
    return jk.fft.rfft(Load(light.scaled, x, a), store=Store(light.power, jk.out(shape)))


def exported(f, *args, platforms=("cuda",), arch=None):
    with jk.options(arch=arch or (None if jax.default_backend() == "gpu" else "sm_90a")):
        export = jax.export.export(
            jax.jit(f), platforms=platforms, disabled_checks=jk.export_checks()
        )
        return export(*args)


def test_a_vmapped_transform_is_one_custom_call_on_the_gpu():
    text = cuda_hlo(jax.vmap(power, (None, 0)), jnp.ones((3, 64)), jnp.ones(5))
    assert re.findall(r"custom_call @(\w+)", text) == ["jaxkern_fft_v1"]
    assert "stablehlo.fft" not in text and "5x3x64" not in text


def test_a_vmapped_transform_is_exported_for_any_batch():
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("b, 64"), np.float32)
    scales = jax.ShapeDtypeStruct(jax.export.symbolic_shape("c", scope=rows.shape[0].scope), "f4")
    nested = jax.vmap(jax.vmap(power, (None, 0)), (0, None))
    both = exported(nested, rows, scales, platforms=("cuda", "cpu"))
    assert "jaxkern_fft_v1" in both.mlir_module()
    for count, a in (1, np.float32([2, 3])), (5, np.float32([1, 2, 3])):
        x = signal(count, 64, dtype=np.float32)
        assert_close(both.call(x, a), np.abs(np.fft.rfft(wide(x)[:, None] * a[:, None])) ** 2)


def test_a_new_scalar_or_batch_size_compiles_nothing_new(tmp_path, monkeypatch):
    monkeypatch.setenv("JAXKERN_CACHE_DIR", str(tmp_path))
    cuda_hlo(lambda x: power(x, 3.0), jnp.ones((3, 64)))
    before = set(tmp_path.rglob("*"))
    cuda_hlo(lambda x: power(x, 4.0), jnp.ones((7, 64)))
    assert before and set(tmp_path.rglob("*")) == before


def test_one_export_serves_the_cpu_and_the_gpu():
    x = signal(3, 64, dtype=np.float32)
    f = exported(power, x, platforms=("cpu", "cuda"))
    assert "jaxkern_fft_v1" in f.mlir_module()
    assert_close(f.call(x), np.abs(np.fft.rfft(2 * wide(x))) ** 2)


def test_an_export_runs_awkward_lengths_unfused_and_warns_once():
    module = jk.Module(READ)
    with pytest.warns(UserWarning, match="unfused.*8198 has a prime factor above 127") as caught:
        for rows in (1, 2):
            f = exported(lambda x: jk.fft.rfft(Load(module.read, x)), jnp.ones((rows, 8198)))
    assert len(caught) == 1 and "jaxkern_fft_v1" not in f.mlir_module()


def test_a_store_that_cannot_be_linked_runs_unfused_and_warns():
    store = "struct float2;\n__device__ void store(size_t i, float2 v, float* y) { y[i] = v.x; }"
    module = jk.Module(READ + store)  # In a namespace, the declaration hides CUDA's float2.

    def f(x):
        return jk.fft.rfft(Load(module.read, x), store=Store(module.store, jk.out(5)))

    x = signal(8, dtype=np.float32)
    with pytest.warns(UserWarning, match="unfused.*does not compile in a namespace"):
        unfused = exported(f, x, platforms=("cpu", "cuda"))
    assert_close(unfused.call(x), np.fft.rfft(wide(x)).real)


@pytest.mark.gpu
def test_a_length_that_cufft_refuses_warns_once():
    if jaxkern._native.cufft_version() >= 12400:
        pytest.skip("this cuFFT takes the length")
    module, x = jk.Module(READ), signal(2, 8198, dtype=np.float32)
    with pytest.warns(UserWarning, match=r"rfft\(load=read\).*8198.*unfused") as caught:
        for rows in (x, x[:1]):
            assert_close(jk.fft.rfft(Load(module.read, rows)), np.fft.rfft(wide(rows)))
    assert len(caught) == 1


@pytest.mark.parametrize(
    ("name", "n", "dtype", "ends", "version", "is_wrong"),
    [
        ("rfft", 8198, "f4", (True, False), 12300, True),
        ("irfft", 4192, "c16", (False, True), 12301, True),
        ("rfft", 4192, "f4", (True, True), 12300, False),
        ("rfft", 8198, "f4", (False, True), 12300, False),
        ("rfft", 8192, "f4", (True, True), 12300, False),
        ("rfft", 8198, "f4", (True, True), 12400, False),
    ],
)
def test_what_cufft_12_3_gets_wrong_is_never_fused(name, n, dtype, ends, version, is_wrong):
    try:
        _library.check_lengths(Spec(name, (n,), np.dtype(dtype), (n,), "backward"), *ends, version)
    except _library.Unfusable as reason:
        assert is_wrong and "wrong values" in str(reason)
    else:
        assert not is_wrong


@pytest.mark.parametrize("linker", [(13, 0), (12, 9), None])
def test_a_linker_older_than_the_compiler_is_named(linker):
    _library.check_linker((13, 2), (13, 5))
    with pytest.raises(jk.ToolchainError, match=r"(?s)NVRTC 13.2.*nvJitLink.*nvjitlink>=13.2"):
        _library.check_linker((13, 2), linker)


@pytest.mark.gpu
def test_the_linker_that_cufft_uses_is_found():
    assert _library.linker_version()[0] == jaxkern._native.cufft_version() // 1000 + 1


@pytest.mark.gpu
def test_a_short_transform_between_callbacks_needs_no_temporary_memory():
    compiled = jax.jit(power).lower(jnp.ones((4096, 1024))).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 4096


@pytest.mark.gpu
@pytest.mark.parametrize("stored", sorted(Path(__file__).parent.glob("fixtures/fft_v*.export")))
def test_the_export_of_every_release_still_runs(stored):
    """Each is `exported(power, x, a, arch="sm_75")`, made by the oldest JAX and NVRTC 13.0.

    The second maps `power` over a symbolic number of rows.
    """
    x = signal(3, 64, dtype=np.float32)
    jk.register()
    got = jax.export.deserialize(bytearray(stored.read_bytes())).call(x, np.float32(3))
    assert_close(got, np.abs(np.fft.rfft(3 * wide(x))) ** 2)


@pytest.mark.gpu
def test_an_export_whose_estimate_falls_short_still_runs():
    x = signal(64, 254, dtype=np.float32)  # Its half is prime, which takes a work area.
    assert_close(exported(power, x).call(x), np.abs(np.fft.rfft(2 * wide(x))) ** 2)


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("old", "new"), [('plan = "', 'plan = "x'), ("9xf32", "8xf32"), ("768xui8", "8xui8")]
)
def test_a_damaged_program_is_an_error(old, new):
    text = jax.jit(lambda: power(jnp.ones((2, 16)))).lower().as_text()
    assert old in text
    device = jax.devices()[0]
    with pytest.raises(jax.errors.JaxRuntimeError, match="damaged"):
        damaged = device.client.compile_and_load(text.replace(old, new), [device])
        jax.block_until_ready(damaged.execute([]))


@pytest.mark.gpu
def test_a_plan_is_made_once_and_freed_with_its_module():
    def live():
        gc.collect()
        time.sleep(0.1)
        return jaxkern._native.live_fft_plans()

    before, module = live(), jk.Module(READ)
    for _ in range(3):
        jk.fft.rfft(Load(module.read, jnp.ones((2, 64)))).block_until_ready()
        assert live() == before + 1
    del module
    assert live() == before


@pytest.mark.cpu
def test_importing_and_transforming_on_the_cpu_load_no_cufft():
    run_python(f"""
        import sys, jaxkern as jk, numpy as np
        assert "jaxkern.fft._call" not in sys.modules
        jk.fft.rfft(jk.fft.Load(jk.Module({READ!r}).read, np.ones(8, "f4")))
        assert "libcufft" not in open("/proc/self/maps").read()
    """)
