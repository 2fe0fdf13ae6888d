"""Modules and kernels as values: copied, pickled, sent elsewhere, and read from packages."""

import copy
import gc
import importlib.resources
import io
import linecache
import pickle
import shutil
import sys
import warnings
import zipfile
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from support import run_python

import jaxkern as jk

X = np.arange(4, dtype=np.float32)
FILES = {
    "mine/__init__.py": "",
    "mine/cuda/main.cu": r"""
        #include "near.h"
        #include "../common/above.h"
        #include <listed.h>
        #define CHOSEN "chosen.h"
        #include CHOSEN
        #ifndef MORE
        #define MORE 0
        #endif
        extern "C" __global__ void total(int* y) { *y = NEAR + ABOVE + LISTED + BY_MACRO + MORE; }
        namespace ns {
        template <class T, int N> __global__ void add(const T* x, T* y) {
          y[threadIdx.x] = x[threadIdx.x] + N;
        }
        }
        template <class T> __device__ T twice(T x) { return 2 * x; }
    """,
    "mine/cuda/near.h": "#define NEAR 1",
    "mine/common/above.h": '#include "deeper.h"',
    "mine/common/deeper.h": "#define ABOVE 10",
    "mine/include/listed.h": "#define LISTED 100",
    "mine/cuda/chosen.h": "#define BY_MACRO 1000",
}
SEVEN = 'extern "C" __global__ void k(int* y) { *y = 7; }'


def write(folder):
    for name, text in FILES.items():
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)
    return folder / "mine"


def zipped(target, more=()):
    with zipfile.ZipFile(target, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, text in (*FILES.items(), *more):
            archive.writestr(name, text)
    return target


def module_in(package):
    folders = [package / "common", package / "include"]
    return jk.Module.from_file(package / "cuda" / "main.cu", include_dirs=folders)


def total(module):
    return int(module.total(1, 1)(jk.out(())))


def anew(make):
    """What `make` gives, loaded from its pickle once the original is gone."""
    data = pickle.dumps(make())
    gc.collect()
    return pickle.loads(data)


def test_every_kind_reaches_a_process_that_lacks_its_files(tmp_path):
    cloudpickle = pytest.importorskip("cloudpickle")
    cu = module_in(write(tmp_path))
    (tmp_path / "mine/k.ptx").write_text(cu.total.ptx)
    declarations = 'extern "C" __global__ void total(int* y);'
    binary = jk.load(tmp_path / "mine/k.ptx", declarations=declarations)
    launch = cu.add[jnp.float32][3](1, 4)
    sent = [cu, cu.define(MORE=5).total, binary, cu.twice[float], lambda x: launch(x, jk.out(x))]
    (tmp_path / "sent").write_bytes(cloudpickle.dumps(sent))
    shutil.rmtree(tmp_path / "mine")
    code = """
        import pickle, sys, numpy as np, jaxkern as jk
        cu, kernel, binary, twice, add = pickle.load(open(sys.argv[1], "rb"))
        kernels = cu.total, kernel, cu.define(MORE=2).total, binary.total
        assert [int(k(1, 1)(jk.out(()))) for k in kernels] == [1111, 1116, 1113, 1111]
        assert binary.total.signature[0].name == "y"
        x = np.float32([1, 2, 3, 4])
        assert (jk.elementwise(twice)(x) == 2 * x).all() and (add(x) == x + 3).all()
    """
    run_python(code, tmp_path / "sent")


def test_a_pickle_holds_the_files_as_its_module_read_them(tmp_path):
    package = write(tmp_path)
    data = pickle.dumps(module_in(package))
    (package / "cuda/near.h").write_text("#define NEAR 2")
    (package / "common/listed.h").write_text("#define LISTED 200")  # It would be found first.
    gc.collect()
    assert total(pickle.loads(data)) == 1111
    assert total(module_in(package)) == 1212


def test_a_pickle_keeps_headers_options_and_attributes():
    def make():
        text = '#include "a.h"\n__global__ void k(int* y) { *y = A + B + C; }'
        module = jk.Module(text, headers={"a.h": "#define A 1"}, options="-DB=20", defines={"C": 3})
        return module.k.with_attributes(max_dynamic_shared_size_bytes=64)

    kernel = anew(make)
    assert kernel(1, 1)(jk.out(())) == 24
    with pytest.raises(jk.LaunchError, match="max_dynamic_shared_size_bytes of 64"):
        kernel(1, 1, 128)(jk.out(()))


def test_a_cubin_is_pickled_with_its_bytes():
    cubin = jk.Module(SEVEN).k.cubin
    with jk.options(arch=jk.device().arch.replace("compute", "sm")):
        assert anew(lambda: jk.load(cubin).k).cubin == cubin


def test_copies_equal_their_original_and_compile_nothing_again(tmp_path):
    cu = module_in(write(tmp_path))
    model = {"module": cu, "kernel": cu.add[jnp.float32, 2], "function": cu.twice}
    model["kernel"](1, 4)(X, jk.out(X))
    for clone in (copy.copy, copy.deepcopy, lambda value: pickle.loads(pickle.dumps(value))):
        copied = {name: clone(value) for name, value in model.items()}
        assert copied == model and set(copied.values()) == set(model.values())
        with jax.no_tracing():
            assert copied["kernel"](1, 4)(X, jk.out(X)).tolist() == [2, 3, 4, 5]


def test_a_faulty_source_fails_where_it_is_used_with_its_line():
    module = anew(lambda: jk.Module("__global__ void k(int* y) {\n *y = missing; }"))
    with pytest.raises(jk.CompileError, match=r'"missing" is undefined'):
        module.k(1, 1)(jk.out(()))


def test_a_pickle_of_the_first_format_still_loads():
    module, kernel, binary = pickle.loads(
        (Path(__file__).parent / "modules_v1.pickle").read_bytes()
    )
    assert total(module) == 1111
    assert kernel(1, 4)(X, jk.out(X)).tolist() == [3, 4, 5, 6]
    assert binary.k(1, 1)(jk.out(())) == 7


@pytest.mark.gpu
def test_a_function_pointer_says_why_it_cannot_be_pickled():
    kernel = jk.Kernel.from_pointer(jk.Module(SEVEN).k.ptr)
    assert copy.copy(kernel) == copy.deepcopy(kernel) == kernel
    with pytest.raises(jk.ArgumentError, match="function pointer of this process"):
        pickle.dumps(kernel)


def test_cupy_s_kernels_are_pickled(tmp_path):
    cupy = pytest.importorskip("cupy")
    source, path = SEVEN.replace("7", "A + B"), tmp_path / "k.ptx"
    path.write_text(jk.Module(SEVEN).k.ptx)
    kernels = anew(
        lambda: [
            jk.from_cupy(cupy.RawKernel(SEVEN, "k")),
            jk.from_cupy(cupy.RawModule(code=source, options=("-DA=3",))).define(B=4).k,
            jk.from_cupy(cupy.RawModule(path=str(path))).k,
        ]
    )
    path.unlink()
    assert [kernel(1, 1)(jk.out((), jnp.int32)) for kernel in kernels] == [7, 7, 7]


def test_a_python_kernel_of_cupy_s_takes_its_source_along(tmp_path):
    pytest.importorskip("cupy"), pytest.importorskip("cloudpickle")
    script = tmp_path / "script.py"
    script.write_text("""if True:
        import cloudpickle, jaxkern as jk
        from cupyx import jit
        @jit.rawkernel(device=True)
        def times(a, b):
            return a * b
        @jit.rawkernel()
        def square(x, y):
            y[jit.threadIdx.x] = times(x[jit.threadIdx.x], x[jit.threadIdx.x])
        data = cloudpickle.dumps(jk.from_cupy(square))
    """)
    with warnings.catch_warnings(action="ignore", category=FutureWarning):  # "is experimental"
        exec(compile(script.read_text(), script, "exec"), names := {"__name__": "script"})
    script.unlink()
    linecache.clearcache()
    assert pickle.loads(names["data"])(1, 4)(X, jk.out(X)).tolist() == [0, 1, 4, 9]


@pytest.mark.parametrize("kind", ["folder", "zip"])
def test_from_file_takes_package_data_with_its_includes(tmp_path, monkeypatch, kind):
    monkeypatch.syspath_prepend(
        write(tmp_path).parent if kind == "folder" else zipped(tmp_path / "mine.zip")
    )
    package = importlib.resources.files("mine")
    del sys.modules["mine"]
    assert total(module_in(package)) == total(anew(lambda: module_in(package))) == 1111
    with pytest.raises(FileNotFoundError, match=r"mine/absent\.cu does not exist"):
        jk.Module.from_file(package / "absent.cu")
    with pytest.raises(FileNotFoundError, match="is a folder"):
        jk.Module.from_file(package / "cuda")


def test_an_archive_in_memory_gives_sources_and_binaries():
    more = [("mine/k.ptx", jk.Module(SEVEN).k.ptx)]
    package = zipfile.Path(zipped(io.BytesIO(), more)) / "mine"
    assert total(module_in(package)) == 1111
    assert jk.load(package / "k.ptx").k(1, 1)(jk.out((), jnp.int32)) == 7
    with pytest.raises(jk.CompileError, match="is PTX"):
        jk.Module.from_file(package / "k.ptx").k(1, 1)(jk.out(()))
