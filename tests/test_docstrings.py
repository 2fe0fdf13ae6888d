"""Each public name says what it takes and raises, and has an example that runs."""

import contextlib
import doctest
import inspect
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import jaxkern as jk
from jaxkern._target.device import Device

OPERATORS = {"Module.__getitem__", "Kernel.__getitem__", "Kernel.__call__", "Op.__call__"}
OPERATORS |= {"DeviceFunction.__getitem__"}
# Users make only these. The other classes come from a function, and say which.
CONSTRUCTED = {"Module", "fft.Load", "fft.Store"}
RAISE_NOTHING = {"Op.clear_cache", "Tuning.best"}
RAISE_NOTHING |= {"Device.capability", "Device.max_shared", "Device.multiprocessors"}
NEED_A_GPU = {"Kernel.attributes", "Kernel.from_pointer", "Kernel.occupancy", "Kernel.ptr"}


def public_names():
    found = {name: getattr(jk, name) for name in jk.__all__}
    found |= {f"fft.{name}": value for name, value in vars(jk.fft).items() if name[0] != "_"}
    found |= {"jaxkern": jk, "Device": Device}
    for owner, kind in [pair for pair in found.items() if inspect.isclass(pair[1])]:
        for name in vars(kind):
            value = getattr(kind, name)
            is_public = name[0] != "_" or f"{owner}.{name}" in OPERATORS
            if is_public and (callable(value) or isinstance(value, property)):
                found[f"{owner}.{name}"] = value
    return found


PUBLIC = public_names()


def section(name, title):
    text = inspect.cleandoc(PUBLIC[name].__doc__ or "")
    return "".join(re.findall(rf"^{title}:\n((?:    .*\n?)+)", text, re.M))


def test_the_names_that_are_treated_apart_are_public():
    assert set(PUBLIC) >= OPERATORS | CONSTRUCTED | RAISE_NOTHING | NEED_A_GPU


@pytest.mark.parametrize(
    "name",
    [
        name
        for name, value in PUBLIC.items()
        if name in CONSTRUCTED or not (inspect.isclass(value) or inspect.ismodule(value))
    ],
)
def test_a_docstring_gives_the_arguments_and_what_is_raised(name):
    value = PUBLIC[name]
    parameters = inspect.signature(getattr(value, "fget", value)).parameters
    labels = " ".join(re.findall(r"^    (\S.*?):", section(name, "Args"), re.M))
    documented = re.findall(r"\w+", labels)
    assert sorted(documented) == sorted(set(parameters) - {"self", "misplaced"})
    raised = re.findall(r"^    (\w+):", section(name, "Raises"), re.M)
    assert bool(raised) != (name in RAISE_NOTHING)
    assert set(raised) <= {*jk.__all__, "AssertionError"}


@pytest.mark.parametrize("name", PUBLIC)
def test_a_docstring_has_an_example_that_prints_what_it_shows(name, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    text, imported = section(name, "Example"), {"jax": jax, "jnp": jnp, "np": np, "jk": jk}
    test = doctest.DocTestParser().get_doctest(text, imported, name, None, 0)
    assert len(test.examples) == PUBLIC[name].__doc__.count(">>>") > 0
    if "import cupy" in text:
        pytest.importorskip("cupy")
    lacks_gpu = name in NEED_A_GPU and jax.default_backend() != "gpu"
    with pytest.raises(jk.ToolchainError) if lacks_gpu else contextlib.nullcontext():
        try:
            doctest.DebugRunner(verbose=False, optionflags=doctest.ELLIPSIS).run(test)
        except doctest.UnexpectedException as failure:
            raise failure.exc_info[1] from None
        except doctest.DocTestFailure as failure:
            pytest.fail(f"{failure.example.source}shows\n{failure.example.want}got\n{failure.got}")
