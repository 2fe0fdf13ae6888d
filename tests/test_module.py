"""Modules, kernels and targets, as objects."""

import copy

import jax
import jax.numpy as jnp
import pytest
from support import cuda_hlo, run_python

import jaxkern as jk

cu = jk.Module(r"""
#ifndef VALUE
#define VALUE 1
#endif
extern "C" __global__ void plain(int* y) { *y = VALUE; }
__global__ void _private(int* y) { *y = __CUDA_ARCH__; }
namespace ns {
template <class T, int N, bool negate = false>
__global__ void sized(const T* x, int* y) { *y = (negate ? -N : N) * int(sizeof(T)); }
}
__device__ float twice(float x) { return 2 * x; }
""")


def test_a_module_hides_no_kernel_names():
    unused = jk.Module("")  # One that is in use keeps its kernels as attributes.
    public = {name for name in vars(jk.Module) | vars(unused) if not name.startswith("_")}
    assert public == {"from_file", "define", "evaluate"}
    assert {"plain", "ns::sized", "twice"} <= set(dir(cu))
    assert isinstance(cu._private, jk.Kernel) and isinstance(cu.twice, jk.DeviceFunction)
    assert copy.copy(cu).plain == cu["plain"]


def test_making_a_module_starts_no_backend_and_loads_no_compiler():
    run_python("""
        import sys, jax, jaxkern as jk
        jk.Module("__global__ void k() {}").define(N=1).k
        jax.config.update("jax_num_cpu_devices", 2)  # raises once a backend is up
        assert not {"cuda.bindings.nvrtc", "cuda.bindings.driver"} & set(sys.modules)
    """)


def test_define_is_memoised_and_leaves_its_module_alone():
    assert cu.define(VALUE=7) is cu.define(VALUE=7)
    modules = (cu.define(VALUE=7), cu.define(VALUE=7).define(VALUE=8), cu)
    assert [module.plain(1, 1)(jk.out(())) for module in modules] == [7, 8, 1]


def test_template_arguments_are_dtypes_ints_bools_or_text():
    sized = cu["ns::sized"]
    kernels = (sized[jnp.bfloat16, 3], sized["double2", "2 + 2", True], sized[float, -1])
    assert [kernel(1, 1)(None, jk.out(())) for kernel in kernels] == [6, -64, -4]


def test_an_eager_launch_is_traced_once():
    def launch():
        return cu["ns::sized"][jnp.int8, 5](1, 1)(None, jk.out(()))

    assert launch() == 5
    with jax.no_tracing():
        assert int(launch()) == 5


def test_a_kernel_can_be_inspected_without_a_gpu():
    kernel = cu["ns::sized"][jnp.float32, 2]
    assert [(p.name, p.type) for p in kernel.signature] == [("x", "const float*"), ("y", "int*")]
    assert f".entry {kernel.symbol}(" in kernel.ptx
    assert kernel.cubin.startswith(b"\x7fELF") and kernel.symbol.encode() in kernel.cubin
    assert (cu.plain.symbol, cu.plain.log) == ("plain", "")
    with pytest.raises(jk.Error, match="template"):
        _ = cu["ns::sized"].ptx


def test_the_arch_option_names_the_target():
    with jk.options(arch="sm_120a"), jk.options(use_reference=True):
        assert (jk.device().arch, jk.device().max_shared) == ("sm_120a", 99 * 1024)
        assert jk.device().multiprocessors > 0
        assert ".target sm_120a" in cu.plain.ptx


def test_the_arch_is_part_of_the_trace_cache_key():
    f = jax.jit(lambda: cu._private(1, 1)(jk.out(())))
    assert cuda_hlo(f, arch="sm_90a") != cuda_hlo(f, arch="sm_80")


def test_the_arch_is_captured_when_tracing():
    def inside():
        with jk.options(arch="sm_89"):
            return cu._private(1, 1)(jk.out(()))

    assert cuda_hlo(inside, arch="sm_80") == cuda_hlo(inside, arch="sm_90a")


@pytest.mark.cpu
def test_without_a_gpu_the_target_is_the_interpreter():
    assert (jk.device().arch, jk.device().max_shared) == ("compute_80", 163 * 1024)


def test_the_cpu_runs_what_was_traced_for_a_gpu():
    with jk.options(arch="sm_90a"), jax.default_device(jax.devices("cpu")[0]):
        assert cu._private(1, 1)(jk.out(())) == 800


@pytest.mark.gpu
def test_the_local_gpu_is_the_target():
    gpu = jax.devices()[0]
    assert cu._private(1, 1)(jk.out(())) == round(float(gpu.compute_capability) * 100)
    assert jk.device().multiprocessors == gpu.core_count


def test_ctype_spells_a_dtype():
    assert [jk.ctype(t) for t in (jnp.float32, "int32", jnp.bfloat16, bool)] == [
        "float",
        "int",
        "__nv_bfloat16",
        "bool",
    ]


def test_a_model_that_holds_a_module_or_its_functions_can_be_deep_copied():
    module = jk.Module("__device__ int f() { return 7; } __global__ void k(int* y) { *y = f(); }")
    model = {"module": module, "kernel": module.k, "function": module.f}
    copied = copy.deepcopy(model)
    assert copied == model
    assert copied["kernel"](1, 1)(jk.out(())) == 7


def test_a_first_result_is_traced_once_and_leaves_pathfinder_unrun_and_whole(tmp_path):
    code = """
        import sys, jax, jaxkern as jk
        jax.config.update("jax_platforms", "cpu")
        cu, traces = jk.Module("__global__ void k(int* y) { *y = 7; }"), []
        seven = jax.jit(lambda: traces.append(1) or cu.k(1, 1)(jk.out(())))
        assert seven() == seven() == 7 and len(traces) == 1
        assert not [name for name in sys.modules if name.startswith("cuda.pathfinder.")]
        from cuda.pathfinder import load_nvidia_dynamic_lib
        assert "nvrtc" in load_nvidia_dynamic_lib("nvrtc").abs_path
        import cuda.pathfinder
        assert cuda.pathfinder.__version__ and "LoadedDL" in dir(cuda.pathfinder)
        assert not hasattr(cuda.pathfinder, "missing")
    """
    run_python(code, env={"JAXKERN_CACHE_DIR": str(tmp_path)})
