"""What a type checker sees of modules and kernels, and what a notebook shows of them."""

import contextlib
import re
from pathlib import Path
from types import SimpleNamespace

import jax.numpy as jnp
import pytest

import jaxkern as jk

ROOT = Path(__file__).parent.parent
TYPED = """
from typing import Any, assert_type
import jax, jax.numpy as jnp, numpy as np
import jaxkern as jk
cu, x = jk.Module(""), jnp.ones(4)
kernel: jk.Kernel = cu.k[jnp.float32, 4].with_attributes(required_cluster_width=2)
function: jk.DeviceFunction = cu["ns::f"][3]
assert_type(cu.k.ptx, str)
assert_type(cu.k.signature[0].name, str)
assert_type(jk.elementwise(cu.f[3])(x), jax.Array)
y = cu.k(np.int32(1), x.shape, shared=np.int64(16))(x, jk.out(x), n=4)
assert_type(y, jax.Array | Any)
y = jnp.tanh(cu.k(threads=[4, 2])(y)) + jnp.stack([cu.k(1, 1)(y), cu.k(1, 1)(y)[::-1]])
first, second = cu.k(1, 1)(x)
def pair() -> tuple[jax.Array, jax.Array]: return cu.k(1, 1)(x)
jax.lax.scan(lambda carry, row: cu.k(1, 1)(carry, row), x, x)
spectrum = jk.fft.rfft(jk.fft.Load(cu.f, x))
assert_type(spectrum, jax.Array | Any)
both: tuple[jax.Array, jax.Array] = jk.fft.fft(x, store=jk.fft.Store(cu.f))
cu.k.cubn  # wrong
cu.k(thread=4)  # wrong
cu.k(4 / 2, 32)  # wrong
cu.k(x, jk.out(x))  # wrong
cu.k(1, 1, 0, 1)  # wrong
cu.k(1, 1).shape  # wrong
cu.k(1, 1)(x).shap  # wrong
text: str = cu.k(1, 1)(x)  # wrong
cu[0]  # wrong
jk.elementwise(kernel)  # wrong
"""


def programs():
    yield from ((f"example_{path.stem}", path.read_text()) for path in ROOT.glob("examples/*.py"))
    for page in [ROOT / "README.md", *ROOT.glob("docs/*.md")]:
        blocks = re.findall(r"^```python\n(.*?)^```$", page.read_text(), re.M | re.S)
        yield f"page_{page.stem.replace('-', '_')}", "".join(blocks)


def type_errors(folder):
    """The lines that mypy rejects in each program, and in its twin to which `jk` is `Any`."""
    api = pytest.importorskip("mypy.api")
    texts = {"typed": TYPED}
    for name, text in programs():
        blind = text.replace("import jaxkern as jk", "import typing; jk: typing.Any")
        texts |= {name: text, f"{name}_blind": blind}
    for name, text in texts.items():
        settings = "# mypy: allow-untyped-defs, check-untyped-defs, ignore-missing-imports"
        (folder / f"{name}.py").write_text(f"{text}\n{settings}\n")
    with contextlib.chdir(
        ROOT
    ):  # With the settings of `make lint`, its cache spares reading JAX again.
        report, crash, status = api.run([str(folder)])
    assert status < 2, report + crash
    errors = {name: {} for name in texts}
    # A cached error keeps the folder of an earlier run. Those of the package are for `make lint`.
    for name, line, message in re.findall(r"/(\w+)\.py:(\d+): error: (.*)", report):
        if name in texts:
            errors[name][texts[name].splitlines()[int(line) - 1]] = message
    return errors


def test_a_type_checker_finds_misused_kernels_and_no_fault_in_the_manual_or_examples(tmp_path):
    errors = type_errors(tmp_path)
    wrong = {line for line in TYPED.splitlines() if line.endswith("# wrong")}
    assert set(errors["typed"]) == wrong, errors["typed"]
    added = [
        f"{name}: {line.strip()}: {message}"
        for name, _ in programs()
        for line, message in errors[name].items()
        if line not in errors[f"{name}_blind"]
    ]
    assert not added, "\n".join(added)


SOURCE = """
#include <cuda_fp16.h>
#define REAL float
__device__ REAL half_of(REAL x) { return x / 2; }
namespace ns {
template <class T, int N = 4>
__global__ void scale(const T* __restrict__ x, T* y) { *y = N * *x; }
}
__global__ void put(int* y) { *y = 1; }
__global__ void put(float* y) { does not compile }
#if __has_include(<cuda/barrier>) && defined(CUDA_HALF_VERSION)
__device__ void doubtful() {}
#endif
"""


@pytest.fixture
def no_compiler(tmp_path, monkeypatch):
    """Whatever is compiled is also stored, so an empty cache shows that nothing was."""
    monkeypatch.setenv("JAXKERN_CACHE_DIR", str(tmp_path))
    yield
    assert not list(tmp_path.iterdir())


def in_a_notebook(value):
    """What IPython shows, after it has asked for all else that it knows."""
    kinds = "html", "markdown", "svg", "png", "latex", "json", "mimebundle"
    probes = ["_ipython_canary_method_should_not_exist_", "_ipython_display_", "__wrapped__"]
    assert not any(hasattr(value, name) for name in [*probes, *(f"_repr_{k}_" for k in kinds)])
    shown = []
    value._repr_pretty_(SimpleNamespace(text=shown.append), False)
    assert shown == [str(value)]
    return str(value).splitlines()


def test_a_module_and_its_functions_show_their_declarations_without_compiling(no_compiler):
    cu = jk.Module(SOURCE)
    scale = "template<class T, int N = 4> __global__ void ns::scale(const T* __restrict__ x, T* y)"
    puts = ["__global__ void put(int* y)", "__global__ void put(float* y)"]
    half_of = "__device__ float half_of(float x)"
    assert repr(cu) == "<jaxkern.Module with half_of, ns::scale, put>"
    assert in_a_notebook(cu)[1:] == [f"  {line}" for line in (scale, *puts, half_of)]
    assert cu._ipython_key_completions_() == ["half_of", "ns::scale", "put"]
    assert in_a_notebook(cu.scale) == [scale]
    assert in_a_notebook(cu.put) == puts
    assert in_a_notebook(cu.half_of) == [half_of]
    chosen = "<jaxkern.Kernel ns::scale[bfloat16, 8]>"
    assert in_a_notebook(cu.scale[jnp.bfloat16][8]) == [chosen, f"  {scale}"]
    assert repr(cu["scale<int, 2>"]) == "<jaxkern.Kernel scale<int, 2>>"


@pytest.mark.parametrize(
    ("source", "says"),
    [
        ("", "with no functions"),
        ("__global__ void broken(int* y { (", "jaxkern.Module with"),
        ("namespace a {" * 300, "cannot be read: Scopes nest deeper"),
        ("".join(f"__global__ void k{i}() {{}}" for i in range(60)), "more"),
    ],
    ids=["empty", "unbalanced", "unreadable", "large"],
)
def test_any_module_prints_briefly_and_without_raising(source, says, no_compiler):
    cu = jk.Module(source)
    lines = in_a_notebook(cu)
    assert says in repr(cu) and len(repr(cu)) < 100
    assert says in "".join(lines) and len(lines) <= 52


def test_a_binary_shows_what_its_symbols_or_its_declarations_say():
    head = "__global__ void twice(const float* x, float* y)"
    ptx = jk.Module(f"{head} {{ *y = 2 * *x; }}").twice.ptx
    assert in_a_notebook(jk.load(ptx).twice) == ["__global__ void twice(const float*, float*)"]
    assert in_a_notebook(jk.load(ptx, declarations=f"{head};"))[1:] == [f"  {head}"]
