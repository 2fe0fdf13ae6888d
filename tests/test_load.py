"""`jk.load`: cubins, fatbins and PTX, from nvcc and from jaxkern."""

import functools
import random
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import cuda_hlo, gpu_launches, normal

import jaxkern as jk
from jaxkern._toolchain import toolkit

DECLARATIONS = r"""
struct Affine { const float* x; float a; double b; };
extern __constant__ float weights[2];
extern "C" __global__ void scale(const float* x, float a, float* y, int n);
__global__ void weigh(const float* x, float* y);
extern "C" {
__global__ void affine(Affine p, float* y);
}
namespace ns {
template <class T, int N = 2> __global__ void times(const T* x, T* y, long n = 4);
}
"""
SOURCE = (
    DECLARATIONS.replace("extern __constant__", "__constant__")
    + r"""
namespace ns { __device__ int offset = 1; }
extern "C" __global__ void __launch_bounds__(128) scale(const float* x, float a, float* y, int n) {
  __shared__ float staged[128];
  int i = blockIdx.x * blockDim.x + threadIdx.x;
  if (i < n) staged[threadIdx.x] = x[i];
  __syncthreads();
  if (i < n) y[i] = a * staged[threadIdx.x];
}
__global__ void weigh(const float* x, float* y) { y[0] = weights[0] * x[0] + ns::offset; }
extern "C" __global__ void affine(Affine p, float* y) { y[0] = p.a * p.x[0] + p.b; }
extern "C" __global__ void built_for(int* y) { *y = __CUDA_ARCH__; }
template <class T, int N> __global__ void ns::times(const T* x, T* y, long n) {
  if (threadIdx.x < n) y[threadIdx.x] = N * x[threadIdx.x];
}
template __global__ void ns::times<float, 2>(const float*, float*, long);
template __global__ void ns::times<float, 3>(const float*, float*, long);
template __global__ void ns::times<int, 2>(const int*, int*, long);
"""
)


def local_arch():
    return jk.device().arch.replace("compute", "sm")


@pytest.fixture(scope="module")
def build(tmp_path_factory):
    """Gives the path of the source as PTX or a cubin, or of a fatbin of such files."""
    if "cuda_nvcc" in toolkit.program("ptxas"):
        pytest.skip("CUDA 12's wheels have no nvcc")
    folder = tmp_path_factory.mktemp("binaries")
    (folder / "k.cu").write_text("#ifdef __CUDA_ARCH__\n" + SOURCE + "#endif\n")

    def run(program, *args):
        subprocess.run([toolkit.program(program), *map(str, args)], cwd=folder, check=True)

    @functools.cache
    def build(kind, arch=None, members=(), flags=()):
        arch = arch or local_arch()
        path = folder / f"{arch}{abs(hash((members, flags)))}.{kind}"
        if kind == "ptx":
            run("nvcc", "-ptx", "-w", f"-arch={arch}", "k.cu", "-o", path)
        elif kind == "cubin":
            run("ptxas", f"-arch={arch}", *flags, build("ptx", arch), "-o", path)
        else:
            images = [
                f"--image3=kind={k.replace('cubin', 'elf')},sm={a[3:]},file={build(k, a)}"
                for k, a in members or [("cubin", arch), ("ptx", arch)]
            ]
            run("fatbinary", f"--create={path}", *flags, *images)
        return path

    return build


each_kind = pytest.mark.parametrize(
    "kind", ["ptx", "fatbin", pytest.param("cubin", marks=pytest.mark.gpu)]
)


def scale(module, x, a=np.float32(2)):  # noqa: B008
    return module.scale(-(-x.size // 32), 32)(x, a, jk.out(x), np.int32(x.size))


@each_kind
@pytest.mark.parametrize("declarations", [None, DECLARATIONS], ids=["bare", "declared"])
def test_a_binary_runs_under_jit_and_vmap(build, kind, declarations):
    module, x = jk.load(build(kind), declarations=declarations), normal(3, 45)
    np.testing.assert_array_equal(scale(module, x[0]), 2 * x[0])
    np.testing.assert_array_equal(jax.jit(jax.vmap(lambda x: scale(module, x)))(x), 2 * x)


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "launches"), [("ptx", 1), ("fatbin", 1), ("cubin", 3)])
def test_vmap_is_one_launch_where_there_is_ptx(build, kind, launches):
    module = jk.load(build(kind))
    assert gpu_launches(jax.vmap(lambda x: scale(module, x)), normal(3, 45))[0] == launches


@pytest.mark.parametrize("kind", ["ptx", "fatbin"])
def test_ptx_takes_traced_scalars(build, kind):
    module, x, a = jk.load(build(kind)), normal(45), normal(3)
    np.testing.assert_array_equal(jax.vmap(lambda a: scale(module, x, a))(a), a[:, None] * x)


@each_kind
def test_declarations_give_names_structs_and_python_numbers(build, kind):
    module, x = jk.load(build(kind).read_bytes(), declarations=DECLARATIONS), normal(1)
    assert repr(module.scale.signature) == "(const float* x, float a, float* y, int n)"
    np.testing.assert_array_equal(module.scale(1, 1)(x, n=1, y=jk.out(1), a=2), 2 * x)
    y = module.affine(1, 1)({"x": x, "a": 2, "b": 0.5}, jk.out(1))
    np.testing.assert_allclose(y, 2 * x + 0.5, rtol=1e-6)
    assert module.evaluate("sizeof(Affine)") == 24
    with pytest.raises(jk.ArgumentError, match="`y`, is not const"):
        module.scale(1, 1)(x, 2, x, 1)


@each_kind
@pytest.mark.parametrize("declarations", [None, DECLARATIONS], ids=["bare", "declared"])
def test_template_instances_are_found_by_arguments_names_and_symbols(build, kind, declarations):
    module, x = jk.load(build(kind), declarations=declarations), np.arange(4, dtype=np.float32)

    def run(kernel, x):
        return kernel(1, 4)(x, jk.out(x), np.int64(4))

    thrice = module["ns::times"][jnp.float32, 3]
    for kernel in thrice, module["ns::times<float, 3>"], module[thrice.symbol]:
        np.testing.assert_array_equal(run(kernel, x), 3 * x)
    np.testing.assert_array_equal(run(module.times, x.astype(np.int32)), 2 * x)
    with pytest.raises(jk.CompileError, match=r"(?s)has:.*ns::times<float, 3>\(const float\*"):
        run(module.times[jnp.float32, 5], x)


@each_kind
@pytest.mark.parametrize("declarations", [None, DECLARATIONS], ids=["bare", "declared"])
def test_symbols_are_filled_and_checked(build, kind, declarations):
    module, x = jk.load(build(kind), declarations=declarations), np.float32([2])

    def weigh(**symbols):
        return module.weigh(1, 1, symbols=symbols)(x, jk.out(x))

    assert weigh(weights=np.float32([3, 0])) == 7
    assert weigh(weights=np.float32([3, 0]), offset=np.int32(4)) == 10
    with pytest.raises(jk.ArgumentError, match=r"of 8 bytes, but got float32.3., of 12"):
        weigh(weights=normal(3))
    with pytest.raises(jk.ArgumentError, match=r"`wieghts`.* It has: ns::offset, weights"):
        weigh(wieghts=x)


def test_jaxkern_s_own_ptx_loads_as_text_or_bytes():
    ptx, x = jk.Module(SOURCE).scale.ptx, normal(45)
    for image in ptx, ptx.encode() + b"\0", memoryview(ptx.replace("\n", "\r\n").encode()):
        np.testing.assert_array_equal(scale(jk.load(image, declarations=SOURCE), x), 2 * x)


def test_jaxkern_s_own_cubin_loads_and_is_the_image_that_runs():
    with jk.options(arch="sm_90a"):
        cubin = jk.Module(SOURCE).scale.cubin
        module = jk.load(cubin)
        assert module.scale.cubin == cubin
    assert "jaxkern_launch" in cuda_hlo(lambda x: scale(module, x), normal(45))


@pytest.mark.cpu
def test_a_cubin_is_inspected_without_a_gpu_and_points_to_the_reference(build):
    path = build("cubin", "sm_90a")
    module = jk.load(path, declarations=DECLARATIONS)
    assert (module.weigh.symbol, module.weigh.signature[1].name) == ("_Z5weighPKfPf", "y")
    assert module.weigh.cubin == path.read_bytes()
    with pytest.raises(jk.LaunchError, match=r"(?s)needs a GPU.*reference.*use_reference"):
        scale(module, normal(4))
    with pytest.raises(jk.CompileError, match="no PTX"):
        _ = module.scale.ptx


MANY = (("cubin", "sm_80"), ("cubin", "sm_90a"), ("ptx", "sm_75"), ("ptx", "sm_80"))


@pytest.mark.parametrize(
    "flags",
    [("--compress=false",), ("--compress-all",), ("--compress-all", "--compress-mode=speed")],
    ids=["plain", "zstd", "lz4"],
)
def test_a_fatbin_gives_each_gpu_what_the_driver_would(build, flags):
    kernel = jk.load(build("fatbin", members=MANY, flags=flags)).built_for
    for arch, built in ("sm_80", "sm_80"), ("sm_89", "sm_80"), ("sm_90", "sm_90a"):
        with jk.options(arch=arch):
            assert kernel.cubin.rstrip(b"\0") == build("cubin", built).read_bytes().rstrip(b"\0")
    for arch, built in ("sm_75", "sm_75"), ("sm_89", "sm_80"), ("sm_120", "sm_80"):
        with jk.options(arch=arch):
            assert f".target {built}" in kernel.ptx


def test_a_tegra_s_cubin_is_chosen_for_that_tegra_alone(build):
    kernel = jk.load(build("fatbin", members=(("cubin", "sm_80"), ("cubin", "sm_87")))).built_for
    for arch, built in ("sm_87", "sm_87"), ("sm_89", "sm_80"):
        with jk.options(arch=arch):
            assert kernel.cubin.rstrip(b"\0") == build("cubin", built).read_bytes().rstrip(b"\0")


def test_vmap_never_swaps_a_cubin_for_the_ptx_of_another_architecture(build):
    kernel = jk.load(build("fatbin", members=MANY)).built_for
    with jk.options(arch="sm_90a"), pytest.raises(jk.CompileError, match="no PTX"):
        _ = kernel.ptx


@pytest.mark.parametrize(
    ("kind", "built", "target"),
    [
        ("cubin", "sm_80", "sm_90a"),
        ("cubin", "sm_80", "sm_75"),
        ("cubin", "sm_87", "sm_89"),
        ("ptx", "sm_80", "sm_75"),
        ("ptx", "sm_90a", "sm_100a"),
    ],
)
def test_a_wrong_architecture_names_both(build, kind, built, target):
    module = jk.load(build(kind, built))
    with pytest.raises(jk.CompileError, match=f"{built[2:]}, which cannot run on {target}"):
        cuda_hlo(lambda x: scale(module, x), normal(4), arch=target)


@pytest.mark.parametrize("kind", ["ptx", "cubin"])
@pytest.mark.parametrize(
    ("launch", "message"),
    [
        (lambda m, x: m.scale(1, 1)(x, jk.out(x)), "takes 4 arguments, but got 2"),
        (lambda m, x: scale(m, x, 2.0), "carries no dtype"),
        (lambda m, x: scale(m, x, np.float16(2)), "4 bytes, but got the float16|is float32"),
        (lambda m, x: scale(m, x, x), "is no pointer|but got an array"),
        (lambda m, x: m.weigh(1, 1)(x.astype("f2"), jk.out(x)), "float32, but got an array of fl"),
        (lambda m, x: m.times(1, 1)(x, jk.out(x), np.int64(1)), "any of several kernels"),
        (lambda m, x: m.scale(1, 256)(x, x[0], jk.out(x), np.int32(1)), "bounds__ allow 128"),
        (lambda m, x: m.scale(1, 1, 10**6)(x, x[0], jk.out(x), np.int32(1)), "and 512 static"),
        (lambda m, x: m.scail, "It has: affine, built_for, ns::times, scale, weigh"),
        (lambda m, x: m.define(N=1), "already compiled"),
    ],
)
def test_a_launch_is_checked_against_the_image(build, kind, launch, message):
    module = jk.load(build(kind, "sm_90a"))
    with jk.options(arch="sm_90a"), pytest.raises(jk.Error, match=message):
        jax.eval_shape(lambda: launch(module, normal(4)))


@pytest.mark.parametrize(
    ("kind", "name", "declaration", "message"),
    [
        ("cubin", "scale", "(const float*, float, float*)", "3 parameters, but the kernel has 4"),
        ("cubin", "scale", "(const float*, double a, float*, int)", "`double a`, has 8 bytes"),
        ("ptx", "scale", "(const float*, int n, float*, float)", "`int n`, is an integer"),
        ("cubin", "weigh", "(const int* x, float* y)", r"weigh\(const float\*, float\*\)"),
        ("cubin", "weigh", "(const float* x, const float* y)", "No kernel that is present agrees"),
        ("cubin", "weigh", "(const float*, float*, int)", "No kernel that is present agrees"),
        ("cubin", "other", "()", "(?s)Declared: other.*has: affine"),
    ],
)
def test_declarations_must_agree_with_the_image(build, kind, name, declaration, message):
    text = f"__global__ void {name}{declaration};"
    with jk.options(arch="sm_90a"), pytest.raises(jk.CompileError, match=message):
        _ = jk.load(build(kind, "sm_90a"), declarations=text)[name].signature


def test_a_c_declaration_of_a_cpp_kernel_is_still_compared_by_type(build):
    text = 'extern "C" __global__ void weigh(const int* x, float* y);'
    with pytest.raises(jk.CompileError, match=r"`const int\* x`, has another type"):
        _ = jk.load(build("ptx"), declarations=text).weigh.signature


def test_a_declared_variable_must_agree_with_the_image(build):
    module = jk.load(build("ptx"), declarations=DECLARATIONS.replace("[2]", "[3]"))
    with pytest.raises(jk.CompileError, match="has 12 bytes, but the variable has 8"):
        module.weigh(1, 1, symbols={"weights": normal(3)})(normal(1), jk.out(1))


@pytest.mark.parametrize("kind", ["cubin", "fatbin"])
def test_every_truncation_is_refused(build, kind):
    data = build(kind).read_bytes()
    for size in (*range(4, 100, 7), *range(100, len(data), 997), len(data) - 1):
        with pytest.raises(jk.CompileError, match="truncated or damaged"):
            jk.load(data[:size])


def test_truncated_ptx_is_refused_with_its_line(build):
    text = build("ptx").read_text()
    with pytest.raises(jk.CompileError, match=r"truncated or faulty PTX.*line \d+"):
        jk.load(text[: text.rindex("ret;")])


@pytest.mark.parametrize("kind", ["cubin", "fatbin"])
def test_damage_anywhere_gives_our_error_or_none(build, kind):
    data, rng, refused = build(kind).read_bytes(), random.Random(0), 0
    for _ in range(30):
        damaged, place = bytearray(data), rng.randrange(len(data))
        damaged[place : place + 200] = rng.randbytes(200)
        try:
            jk.load(damaged)
        except jk.CompileError:
            refused += 1
    assert refused


@pytest.mark.parametrize(
    ("image", "message"),
    [
        (b"", "It is empty"),
        (b"\x89PNG\r\n", "is not a cubin, a fatbin or PTX"),
        (SOURCE, "looks like CUDA C"),
        (sys.executable, "not a 64-bit cubin"),
        ("absent.cubin", "Cannot read absent.cubin: No such file"),
        (".", "Is a directory"),
        (3, "takes the path or the bytes"),
    ],
    ids=["empty", "picture", "source", "program", "absent", "folder", "number"],
)
def test_a_foreign_file_is_named_as_such(image, message):
    with pytest.raises(jk.Error, match=message):
        jk.load(image)


def test_relocatable_code_is_refused(build):
    with pytest.raises(jk.CompileError, match=r"(?s)relocatable.*-dlink"):
        jk.load(build("cubin", flags=("--compile-only",)))


@pytest.mark.no_sanitizer
def test_the_manual_s_driver_program_builds_and_runs_a_cubin_where_there_is_a_gpu(tmp_path):
    page = (Path(__file__).parent.parent / "docs/binaries.md").read_text()
    (tmp_path / "main.cc").write_text(page.split("```cpp\n")[1].split("```")[0])
    run = functools.partial(subprocess.run, cwd=tmp_path, check=True, text=True)
    folders = [f"-I{folder}" for folder in toolkit.headers().folders]
    run(["c++", "-c", "-Wall", "-Werror", *folders, "main.cc"])
    if jax.default_backend() == "gpu":
        kernel = jk.Module(SOURCE).scale
        (tmp_path / "k.cubin").write_bytes(kernel.cubin)
        maps = Path("/proc/self/maps").read_text().split()
        run(["c++", "main.o", next(path for path in maps if "/libcuda.so" in path)])
        assert (
            run(["./a.out", "k.cubin", kernel.symbol], stdout=subprocess.PIPE).stdout == "2 4 6\n"
        )
