"""The package's public names, and the order of its layers."""

import ast
import gc
import graphlib
import re
from collections import Counter
from pathlib import Path

import pytest
from support import run_python

import jaxkern as jk

PACKAGE = Path(jk.__file__).parent
LAYERS = [
    {"_errors", "_types", "_record", "_arch", "_collector", "_native"},
    {"_source"},
    {"_ptx"},
    {"_autodiff"},
    {"_toolchain"},
    {"_compile"},
    {"_binary"},
    {"_pickling", "_printing"},
    {"_target"},  # the first that imports JAX
    {"_arguments"},
    {"_call"},
    {"_launch"},
    {"_kernel"},
    {"_module"},
]


def test_type_checkers_see_the_names_that_programs_do():
    stub = (PACKAGE / "__init__.pyi").read_text()
    assert sorted(re.findall(r" as (\w+)", stub)) == jk.__all__
    assert [name for name in dir(jk) if not name.startswith("_")] == jk.__all__
    assert all(getattr(jk, name) for name in jk.__all__)
    assert not hasattr(jk, "missing")


def test_importing_changes_nothing_in_the_process():
    run_python("""
        import os, jax
        before = dict(os.environ)
        from jaxkern import *
        assert dict(os.environ) == before
        jax.config.update("jax_num_cpu_devices", 2)  # raises once a backend is up
    """)


@pytest.mark.parametrize("is_enabled", [True, False])
def test_compiling_leaves_the_garbage_collector_as_it_was(is_enabled, request):
    request.addfinalizer(gc.enable)
    (gc.enable if is_enabled else gc.disable)()
    cu = jk.Module(f"__global__ void k(int* y) {{ *y = {int(is_enabled)}; }}")
    assert cu.k(1, 1)(jk.out((), "int32")) == is_enabled
    with pytest.raises(jk.CompileError):
        jk.load(b".version 8.0 .target sm_80 .entry k( {")
    assert gc.isenabled() == is_enabled


def test_a_plain_op_imports_no_code_for_rules():
    run_python("""
        import sys, jaxkern as jk
        assert jk.op(lambda x: 2 * x)(3.0) == 6
        assert not {"jaxkern._op.derivatives", "jaxkern._op.merging"} & set(sys.modules)
    """)


def imports(path):
    for node in ast.walk(ast.parse(path.read_text())):
        if isinstance(node, ast.Import):
            yield from (alias.name.split(".") for alias in node.names)
        elif isinstance(node, ast.ImportFrom):
            yield from ([*node.module.split("."), alias.name] for alias in node.names)


def layer(part):
    return next((i for i, parts in enumerate(LAYERS) if part in parts), len(LAYERS))


@pytest.mark.parametrize("part", sorted({path.stem for path in PACKAGE.glob("[_a-z][a-z]*")}))
def test_a_layer_imports_only_from_those_above_it(part):
    for path in [*PACKAGE.glob(f"{part}.py"), *PACKAGE.glob(f"{part}/**/*.py")]:
        for top, *rest in imports(path):
            if top == "jaxkern" and rest:
                assert layer(rest[0]) <= layer(part), f"{path} imports {'.'.join(rest)}"
            if top in ("jax", "jaxlib"):
                assert layer(part) >= layer("_target") and "_src" not in rest, path


def modules_imported_by(path):
    """The package's modules, without the folders' own, whether it imports them early or late."""
    for top, *rest in imports(path):
        names = (PACKAGE.joinpath(*parts).with_suffix(".py") for parts in (rest, rest[:-1]))
        if top == "jaxkern":
            yield from (name for name in names if name.exists())


@pytest.mark.parametrize("part", ["_call", "fft"])
def test_no_modules_import_each_other_in_a_circle(part):
    graph = {path: set(modules_imported_by(path)) for path in PACKAGE.glob(f"{part}/*.py")}
    assert len(list(graphlib.TopologicalSorter(graph).static_order())) > len(graph)


def types_defined_in(path):
    """The classes and the aliases that other modules may import."""
    for node in ast.parse(path.read_text()).body:
        target = node.targets[0] if isinstance(node, ast.Assign) else node
        name = target.name if isinstance(target, ast.ClassDef) else getattr(target, "id", "")
        if name[:1].isupper() and not name.isupper():
            yield name


def test_the_name_of_a_type_means_one_thing():
    counts = Counter(name for path in PACKAGE.rglob("*.py") for name in types_defined_in(path))
    counts.subtract(["Module", "Function"])  # The IR keeps these words of PTX's own.
    assert [name for name, count in counts.items() if count > 1] == []
