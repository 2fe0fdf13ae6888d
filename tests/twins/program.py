"""Compares the values and derivatives of a random kernel with those of its twin."""

import contextlib
import copy
import itertools
import random
import traceback

import jax
import numpy as np
from derived_support import jit

import jaxkern as jk

from .kernel import Kernel
from .reals import as_jax_function
from .text import smaller
from .threads import Unfit
from .writer import Writer

MODES = ["plain"] * 7 + ["vmap outside", "vmap inside", "forward over reverse"]
# Errors are measured against the size of the element, plus the typical size in its array.
TOLERANCES = {"float64": 1e-10, "float32": 1e-4, "float16": 3e-3, "bfloat16": 2.4e-2}
DRAWS = 30
STEEPEST = 100


def derivatives(function, primals, tangents, cotangents, is_second_order):
    """What is compared, for a function that gives float results and integer ones."""

    def reverse(primals):
        values, pull_back, integers = jax.vjp(function, primals, has_aux=True)
        return pull_back(cotangents)[0], values | integers

    values, pushed, integers = jax.jvp(function, (primals,), (tangents,), has_aux=True)
    found = {"value under jvp": values | integers, "jvp": pushed}
    if is_second_order:
        pulled, second, values = jax.jvp(reverse, (primals,), (tangents,), has_aux=True)
        return found | {"value under vjp": values, "vjp": pulled, "jvp of vjp": second}
    pulled, values = reverse(primals)
    return found | {"value under vjp": values, "vjp": pulled}


class Program:
    """The kernel of a seed, with inputs that keep clear of its kinks."""

    def __init__(self, seed):
        self.seed, self.mode = seed, random.Random(seed).choice(MODES)
        for attempt in itertools.count():
            self.writer = Writer(f"{seed}/{attempt}")
            with contextlib.suppress(Unfit):
                self.prepare(self.writer.body, self.writer.functions)
                return

    def prepare(self, body, functions):
        self.body, self.functions = body, functions
        self.kernel = kernel = Kernel(self.writer, body, functions)
        names = [name for name, array in kernel.arrays.items() if array.role != "empty"]
        self.varied = [x for x in names if kernel.choice(f"vary {x}", 0, 1, 1)] or ["x"]
        self.batched = [x for x in names if kernel.choice(f"batch {x}", 0, 1)] or ["x"]
        self.rng = np.random.default_rng(self.seed)
        self.examples = [self.fit_inputs(names, {})]
        if "vmap" in self.mode:
            self.examples.append(self.fit_inputs(self.batched, self.examples[0]))
        else:
            self.batched = []
        shared = self.draw(self.varied)
        moving = [name for name in self.varied if name in self.batched]
        self.tangents = [shared | self.draw(moving) for _ in self.examples]
        self.cotangents = [self.draw(kernel.outputs) for _ in self.examples]

    def draw(self, names):
        arrays = self.kernel.arrays
        return {
            x: self.rng.uniform(-1.5, 1.5, arrays[x].size).astype(arrays[x].dtype) for x in names
        }

    def fit_inputs(self, names, others):
        """Inputs on which a small error, such as rounding, changes no path and grows little."""
        for _ in range(DRAWS):
            floats = others | self.draw(names)
            with contextlib.suppress(Unfit):
                nudged = {k: x + self.rng.normal(0, 1e-6, x.size) for k, x in floats.items()}
                here, near = (self.kernel.run_twin(x, ())[1] for x in (floats, nudged))
                if all(abs(here[k].value - near[k].value).max() < STEEPEST * 1e-6 for k in here):
                    return floats
        raise Unfit

    def __str__(self):
        kernel, writer = self.kernel, self.writer
        numbers = {name: int(x) for name, x in kernel.integers.items() if not np.ndim(x)}
        starts = {name: x.role for name, x in kernel.arrays.items() if x.role != "in"}
        return (
            f"// seed {self.seed}: {self.mode}, in {self.varied}, batched {self.batched}\n"
            f"// grid {writer.grid}, block {writer.block}, options {kernel.options}, {numbers}\n"
            f"// {starts}\n{kernel.source}"
        )

    def of_twin(self, floats, tangents, cotangents):
        arrays = self.kernel.arrays
        inputs, outputs, integers = self.kernel.run_twin(floats, self.varied)
        function = as_jax_function(inputs, outputs)
        padded = [
            {name: arrays[name].padded(x) for name, x in group.items()}
            for group in ({name: floats[name] for name in self.varied}, tangents, cotangents)
        ]
        # Operation by operation, which is quicker than to compile a function that runs once.
        with jax.enable_x64(True), jax.default_device(jax.devices("cpu")[0]):
            found = derivatives(lambda x: (function(x), {}), *padded, "over" in self.mode)
        found = {
            kind: {name: np.asarray(x)[: arrays[name].size] for name, x in group.items()}
            for kind, group in found.items()
        }
        values = found["value under jvp"] | integers
        return found | dict.fromkeys(["value", "value under jvp", "value under vjp"], values)

    def wanted(self):
        each = list(map(self.of_twin, self.examples, self.tangents, self.cotangents))
        if not self.batched:
            return each[0]
        wanted = jax.tree.map(lambda *xs: np.stack(xs), *each)
        if self.mode == "vmap inside":
            wanted["vjp"] = {
                k: x if k in self.batched else x.sum(0) for k, x in wanted["vjp"].items()
            }
        return wanted

    def found(self):
        module = jk.Module(self.kernel.source, options=self.kernel.options)

        def axes(group):
            return {name: 0 if name in self.batched else None for name in group}

        def stacked(groups, batched):
            return {
                k: np.stack([g[k] for g in groups]) if k in batched else x
                for k, x in groups[0].items()
            }

        def observe(floats, tangents, cotangents, steps):
            def launch(floats):
                return self.kernel.launch(module, floats, steps)

            if self.mode == "vmap inside":
                launch = jax.vmap(launch, (axes(floats),))
            values, integers = launch(floats)
            primals = {name: floats[name] for name in self.varied}
            return {"value": values | integers} | derivatives(
                lambda x: launch(floats | x), primals, tangents, cotangents, "over" in self.mode
            )

        floats, tangents = (
            stacked(self.examples, self.batched),
            stacked(self.tangents, self.batched),
        )
        cotangents = stacked(self.cotangents, self.kernel.outputs if self.batched else ())
        if self.mode == "vmap outside":
            observe = jax.vmap(observe, (axes(floats), axes(tangents), 0, None))
        with jax.enable_x64(self.writer.is_double):
            steps = self.kernel.integers.get("traced_steps")
            return jax.device_get(jit(observe)(floats, tangents, cotangents, steps))

    def allowance(self, kind, dtype, wanted):
        """The error that rounding can explain."""
        tolerance = TOLERANCES[self.kernel.dtype.name] * (5 if kind == "jvp of vjp" else 1)
        tolerance = max(tolerance, TOLERANCES.get(dtype.name, 0))
        typical = 1 + np.sqrt(np.mean(wanted**2))
        if "in 16 bits" in self.kernel.source and kind.endswith("vjp") and "value" not in kind:
            # Slopes come from rounded values, and every thread's may be summed in one place.
            return TOLERANCES[self.writer.half] * (np.abs(wanted) + 3 * typical)
        return tolerance * (np.abs(wanted) + typical)

    def fault(self):
        """What differs from the twin's answer, or None. A refusal is a fault."""
        try:
            found = self.found()
        except jk.Error as error:
            return f"{type(error).__name__}: {error}"
        except Exception as error:
            if jax.default_backend() == "gpu" and isinstance(error, jax.errors.JaxRuntimeError):
                raise  # The context may be ruined, so the process must end.
            return f"{type(error).__name__}:\n{traceback.format_exc(-4)}"
        faults = []
        for kind, group in self.wanted().items():
            for name, wanted in group.items():
                got = found[kind][name]
                assert got.shape == wanted.shape, (kind, name, got.shape, wanted.shape)
                is_right = abs(np.float64(got) - wanted) <= self.allowance(kind, got.dtype, wanted)
                if wrong := np.argwhere(~is_right).tolist():
                    at = tuple(wrong[0])
                    faults.append(
                        f"The {kind} has {len(wrong)} wrong elements in `{name}`. "
                        f"That at {wrong[0]} is {got[at]}, and should be {wanted[at]}."
                    )
        return "\n".join(faults) or None

    def simpler(self):
        """The programs that lack a statement, or a transformation."""
        choices = [("plain", self.body, self.functions)] * (self.mode != "plain")
        choices += [(self.mode, body, self.functions) for body in smaller(self.body)]
        for name, function in self.functions.items():
            if function in self.kernel.functions:
                lesser = [less[0] for less in smaller((function,)) if less]
                choices += [(self.mode, self.body, self.functions | {name: f}) for f in lesser]
        for mode, body, functions in choices:
            other = copy.copy(self)
            other.mode = mode
            with contextlib.suppress(Unfit):
                other.prepare(body, functions)
                yield other
