"""`Kernel` and `DeviceFunction`: the functions of a module."""

from __future__ import annotations

import dataclasses
import functools
import math
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple, Never, NoReturn, Protocol, SupportsIndex

import jax.numpy as jnp
import numpy as np

from jaxkern._arch import real_arch
from jaxkern._arguments import geometry
from jaxkern._arguments.arrays import describe
from jaxkern._compile.base import Compiled, DType, Function, Unit
from jaxkern._errors import ArgumentError, CompileError
from jaxkern._launch.call import MOST_PROGRAMS, Dispatcher, dispatcher_of
from jaxkern._target import attributes, driver, limits
from jaxkern._target.attributes import Attributes, Settings, resources
from jaxkern._target.device import device
from jaxkern._target.driver import LoadedKernel
from jaxkern._target.limits import Geometry
from jaxkern._types import Parameter

Sizes = SupportsIndex | Sequence[SupportsIndex]

if TYPE_CHECKING:
    import jax
    from typing_extensions import TypeVar  # Checkers know it. Python has `default` from 3.13.

    # What a launch returns depends on C++ that no checker reads. A union would be an error at each
    # use, so it is whichever of these the caller expects, and else an array, which unpacks too.
    # Write `Returned | Any`: mypy heeds what the caller expects only in a union, and still checks.
    Returned = TypeVar("Returned", bound=jax.Array | tuple[Any, ...] | None, default=jax.Array)

    class Launcher(Protocol):
        """A kernel with its grid."""

        def __call__(self, *args: Any, **kwargs: Any) -> Returned | Any:
            """Launches the kernel, and returns its outputs: one array, a tuple, or None."""


_INT = frozenset([int])


def ctype(dtype: Any) -> str:
    """The C++ spelling of a dtype, for source text or a macro.

    Args:
        dtype: A dtype of NumPy or JAX. Python's `float` and `int` mean those of C++.

    Raises:
        ArgumentError: If it is no dtype, or C++ has no type for it.

    Example:
        >>> jk.ctype(jnp.bfloat16), jk.ctype(float)
        ('__nv_bfloat16', 'float')
    """
    from jaxkern._compile.dtypes import spell

    return spell(_dtype_name(dtype))


def _dtype_name(dtype: Any) -> str:
    builtin = {bool: "bool", int: "int32", float: "float32", complex: "complex64"}
    try:
        if dtype is not None:
            return builtin.get(dtype) or jnp.dtype(dtype).name
    except TypeError:
        pass
    raise ArgumentError(f"Expected a dtype such as jnp.float32, but got {describe(dtype)}.")


class _Lookup(NamedTuple):
    """How a function was got from its module: by a name, and then by each subscript."""

    name: str
    subscripts: tuple[tuple[DType | str, ...], ...] = ()


def member(dispatch: Dispatcher, name: str) -> Kernel | DeviceFunction | None:
    """The function of that name in the dispatcher's module, or None if it has none."""
    assert dispatch.unit is not None
    function = dispatch.unit.function(name)
    if function is None:
        return None
    if function.is_kernel:
        return Kernel(function, dispatch, (), _Lookup(name))
    return DeviceFunction(function, dispatch, _Lookup(name))


def _instantiated(function: Function, lookup: _Lookup, given: Any) -> tuple[Function, _Lookup]:
    values = given if isinstance(given, tuple) else (given,)
    arguments = tuple(_template_argument(function.name, value) for value in values)
    return function.instantiate(arguments), _Lookup(lookup.name, (*lookup.subscripts, arguments))


def _spelled(function: Function, lookup: _Lookup) -> str:
    """Its name with its template arguments, which tell the rows of a tuning apart."""
    arguments = [a.name if isinstance(a, DType) else a for each in lookup.subscripts for a in each]
    name = lookup.name if "<" in lookup.name else function.name
    return f"{name}[{', '.join(arguments)}]" if arguments else name


def _declared(member: Kernel | DeviceFunction) -> str:
    """Its declarations, below its `repr` if that says more than they do."""
    from jaxkern._printing import declarations

    unit, name = member._dispatch.unit, member._function.name
    lines = [] if unit is None else declarations(unit).get(name, [])
    if lines and repr(member) == f"<jaxkern.{type(member).__name__} {name}>":
        return "\n".join(lines)
    return "\n  ".join([repr(member), *lines])


def _reduced(dispatch: Dispatcher, lookup: _Lookup, settings: Settings = ()) -> Any:
    from jaxkern._pickling import Pickled

    assert dispatch.unit is not None
    subscripts = [
        [np.dtype(each.name) if isinstance(each, DType) else each for each in arguments]
        for arguments in lookup.subscripts
    ]
    return _restored, (Pickled(dispatch.unit), lookup.name, subscripts, settings)


def _restored(unit: Unit, name: str, subscripts: Sequence[Any], settings: Settings) -> Any:
    """Pickles name this function and the next, so both keep their names and parameters."""
    found = member(dispatcher_of(unit), name)
    if found is None:
        raise CompileError(f"The pickled module has no function `{name}` with this toolkit.")
    for arguments in subscripts:
        found = found[tuple(arguments)]
    if isinstance(found, DeviceFunction):
        return found
    return Kernel(found._function, found._dispatch, settings, found._lookup)


def _restored_alone(function: Function, settings: Settings) -> Kernel:
    return Kernel(function, Dispatcher(), settings)


def _template_argument(name: str, value: Any) -> DType | str:
    if isinstance(value, str):
        return value
    if isinstance(value, bool | np.bool_):
        return "true" if value else "false"
    if isinstance(value, int | np.integer):
        return f"{int(value)}{'ull' if value >= 2**63 else ''}"
    if isinstance(value, type | np.dtype):
        return DType(_dtype_name(value))
    raise ArgumentError(
        f"{name}: a template argument is a dtype, an int, a bool or C++ text, but got "
        f"{describe(value)}.\n  It must be known when tracing. For an array's type, pass x.dtype."
    )


def _are_plain(sizes: tuple[Any, ...]) -> bool:
    """Whether equal sizes are sure to mean the same. 1.0 equals 1, and is refused."""
    for size in sizes:
        if size is None or type(size) is int:
            continue
        if type(size) is not tuple or not _INT.issuperset(map(type, size)):
            return False
    return True


def _shape(name: str, sizes: tuple[Any, ...], cooperative: Any) -> Geometry:
    grid, block, shared, threads, cluster, tape = sizes
    shape = geometry.geometry(name, grid, block, shared, threads, cluster, cooperative)
    if tape is not None:
        shape = dataclasses.replace(shape, tape=geometry.size(name, "tape", tape))
    return _interned(*vars(shape).values())


_known_shape = functools.lru_cache(MOST_PROGRAMS)(_shape)
_interned = functools.lru_cache(MOST_PROGRAMS)(Geometry)


class Kernel:
    """A `__global__` function. `kernel[T, 128](grid, block)(args...)` launches it.

    A `jk.Module` gives one. It is immutable, and compiles when it is first launched or inspected.
    Printing it shows its declaration, and compiles nothing.

    Example:
        >>> cu = jk.Module("__global__ void twice(const float* x, float* y) { *y = 2 * *x; }")
        >>> print(cu.twice)
        __global__ void twice(const float* x, float* y)
        >>> print(cu.twice(1, 1)(jnp.ones(1), jk.out(1)))
        [2.]
    """

    __module__ = "jaxkern"

    def __init__(
        self,
        function: Function,
        dispatch: Dispatcher,
        settings: Settings = (),
        lookup: _Lookup | None = None,
    ) -> None:
        self._function = function
        self._dispatch = dispatch
        self._settings = settings
        self._lookup = lookup or _Lookup(function.name)
        self._instances: dict[tuple[Any, ...], Kernel] = {}
        self._launchers: dict[tuple[Any, ...], Launcher] = {}  # by sizes, of those without symbols

    @staticmethod
    def from_pointer(ptr: Any, *, declarations: str | None = None) -> Kernel:
        """The kernel of a function that another library has loaded. It needs a GPU.

        It is launched as a cubin's is, and cannot be exported or pickled.

        Args:
            ptr: A `CUfunction` or `CUkernel`, as an int or as the handle of cuda.bindings, ctypes
                or CuPy. Its owner must keep it loaded while it is used.
            declarations: C++ text that declares it, which gives it the checks of source.

        Raises:
            ArgumentError: If `ptr` is not a function that this process has loaded.
            CompileError: If the declarations do not name it.
            ToolchainError: If there is no GPU, or its driver is older than CUDA 12.4.

        Example:
            >>> cu = jk.Module("__global__ void twice(const float* x, float* y) { *y = 2 * *x; }")
            >>> print(jk.Kernel.from_pointer(cu.twice.ptr)(1, 1)(jnp.ones(1), jk.out(1, float)))
            [2.]
        """
        from jaxkern._binary.unit import BinaryUnit
        from jaxkern._launch.pointers import Pointer

        unit = BinaryUnit(Pointer(ptr), declarations)
        function = unit.function(*unit.symbols)
        assert function is not None
        return Kernel(function, Dispatcher())

    def __repr__(self) -> str:
        names = list(attributes.NUMBERS)
        settings = ", ".join(f"{names[number]}={value}" for number, value in self._settings)
        name = _spelled(self._function, self._lookup)
        return (
            f"<jaxkern.Kernel {name} with {settings}>" if settings else f"<jaxkern.Kernel {name}>"
        )

    def __str__(self) -> str:
        return _declared(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Kernel) and self._identity() == other._identity()

    def __hash__(self) -> int:
        return hash(self._identity())

    def __copy__(self) -> Kernel:
        return self

    def __deepcopy__(self, memo: object) -> Kernel:
        return self

    def __reduce__(self) -> Any:
        if self._function.is_pointer:
            raise ArgumentError(
                f"{self._function.name} is a function pointer of this process, so it cannot be "
                "pickled.\n  Load its cubin or PTX with jk.load, or its source with jk.Module."
            )
        if self._dispatch.unit is None:
            return _restored_alone, (self._function, self._settings)
        return _reduced(self._dispatch, self._lookup, self._settings)

    def _identity(self) -> tuple[Function, Settings]:
        return self._function, self._settings

    __iter__ = None  # Subscripts are template arguments, not items.

    def __getitem__(self, arguments: Any) -> Kernel:
        """The kernel with leading template arguments. The rest are deduced from a launch's arrays.

        Args:
            arguments: Dtypes, ints, bools or C++ text. `float` and `int` mean those of C++.

        Raises:
            ArgumentError: If one is anything else, or the template does not take them.
            CompileError: If a binary was not built with them.

        Example:
            >>> cu = jk.Module("template <class T, int N> __global__ void put(T* y) { *y = N; }")
            >>> print(cu.put[jnp.int32, 7](1, 1)(jk.out(1)))
            [7]
        """
        values = arguments if isinstance(arguments, tuple) else (arguments,)
        key = (*map(type, values), *values)
        try:
            return self._instances[key]
        except (KeyError, TypeError):  # What has no hash is refused next.
            pass
        function, lookup = _instantiated(self._function, self._lookup, arguments)
        kernel = Kernel(function, self._dispatch, self._settings, lookup)
        return self._instances.setdefault(key, kernel)

    def __call__(
        self,
        grid: Sizes | None = None,
        block: Sizes | None = None,
        shared: SupportsIndex = 0,
        *misplaced: Never,
        threads: Sizes | None = None,
        cluster: Sizes | None = None,
        cooperative: bool = False,
        symbols: Mapping[str, Any] | None = None,
        tape: SupportsIndex | None = None,
    ) -> Launcher:
        """The launch: a function that takes the kernel's arguments, and returns its outputs.

        Sizes are an int or up to three, in x, y, z order, and must be known when tracing.

        The launch takes arguments by position or by their C++ names: an array for a `const T*`;
        `jk.out`, `jk.inout`, `jk.scratch` or `jk.const` for a `T*`; a number or a 0-d array for a
        scalar; a dict, a NamedTuple or a dataclass for a struct. It returns the outputs in their
        order: one array, a tuple of several, or None. It works under `jit`, `vmap` and `grad`.

        Args:
            grid: The blocks of the grid.
            block: The threads of a block. A Tile kernel takes none.
            shared: Dynamic shared memory in bytes.
            threads: In place of `grid`, the threads in all. They are rounded up to whole blocks,
                of 256 threads by default, so the kernel must check its bounds.
            cluster: The blocks of a cluster. It needs a GPU of sm_90 or later.
            cooperative: Whether the kernel may synchronise its grid. It needs a GPU.
            symbols: Values of `__constant__` or `__device__` variables, for this launch alone.
            tape: The bytes that a thread may keep for the reverse sweep of a derived gradient. It
                is needed only where data decides a loop's length, and that passes the default.

        Raises:
            LaunchError: If a size is no int, or there is not exactly one of `grid` and `threads`.
                From the launch, if a size is more than the target allows.
            ArgumentError: From the launch, if an argument or a symbol does not fit its type.
            CompileError: From the launch, if the kernel does not compile.

        Example:
            >>> cu = jk.Module('''__global__ void scale(const float* x, float a, float* y, int n) {
            ...   int i = blockIdx.x * blockDim.x + threadIdx.x;
            ...   if (i < n) y[i] = a * x[i];
            ... }''')
            >>> x = jnp.arange(3.0)
            >>> print(cu.scale(threads=x.size)(x, 2, jk.out(x), n=x.size))
            [0. 2. 4.]
        """
        sizes: tuple[Any, ...] = grid, block, shared, threads, cluster, tape
        is_plain = cooperative is False and symbols is None and not misplaced and _are_plain(sizes)
        if is_plain and (known := self._launchers.get(sizes)):
            return known
        name = self._function.name
        if misplaced:
            raise ArgumentError(
                f"{name} takes grid, block and shared by position, but got {3 + len(misplaced)} "
                f"values.\n  {geometry.second_call(name)}"
            )
        is_known = type(cooperative) is bool and _are_plain(sizes)
        shape = (_known_shape if is_known else _shape)(name, sizes, cooperative)
        if symbols is not None and not (
            isinstance(symbols, Mapping) and all(isinstance(key, str) for key in symbols)
        ):
            raise ArgumentError(
                f"{name}: symbols maps names of variables to arrays, but got {describe(symbols)}."
            )
        values = dict(symbols) if symbols else {}
        # A launch pickles by its kernel. `self` would make a cycle, which keeps device memory.
        k = Kernel(self._function, self._dispatch, self._settings, self._lookup)

        def launch(*args: Any, **kwargs: Any) -> Any:
            """Launches the kernel, and returns its outputs: one array, a tuple, or None."""
            return k._dispatch.call(k._function, shape, k._settings, values, args, kwargs)

        if is_plain:
            if len(self._launchers) >= MOST_PROGRAMS:
                self._launchers.clear()
            self._launchers[sizes] = launch
        return launch

    @property
    def signature(self) -> tuple[Parameter, ...]:
        """The parameters as the compiler sees them, each with `.name` and `.type`.

        Raises:
            CompileError: If the kernel does not compile.
            ArgumentError: If it lacks a template argument.

        Example:
            >>> cu = jk.Module("__global__ void twice(const float* x, float* y) { *y = 2 * *x; }")
            >>> [(parameter.name, parameter.type) for parameter in cu.twice.signature]
            [('x', 'const float*'), ('y', 'float*')]
        """
        return self._compiled().signature

    @property
    def symbol(self) -> str:
        """The kernel's name in its PTX and its cubin.

        Raises:
            CompileError: If the kernel does not compile.
            ArgumentError: If it lacks a template argument.

        Example:
            >>> cu = jk.Module("__global__ void twice(const float* x, float* y) { *y = 2 * *x; }")
            >>> cu.twice.symbol
            '_Z5twicePKfPf'
        """
        return self._compiled().symbol

    @property
    def log(self) -> str:
        """The compiler's warnings, and what was dropped from the source.

        Raises:
            CompileError: If the kernel does not compile.
            ArgumentError: If it lacks a template argument.

        Example:
            >>> "never referenced" in jk.Module("__global__ void idle() { int unused; }").idle.log
            True
        """
        return self._compiled().log

    @property
    def ptx(self) -> str:
        """The PTX for the target, which `jk.options(arch=...)` may name.

        Raises:
            CompileError: If the kernel does not compile, or has only machine code.
            ArgumentError: If it lacks a template argument.

        Example:
            >>> cu = jk.Module("__global__ void twice(const float* x, float* y) { *y = 2 * *x; }")
            >>> ".entry _Z5twicePKfPf" in cu.twice.ptx
            True
        """
        if (ptx := self._compiled().ptx) is None:
            raise CompileError(f"{self._function.name} has only machine code, and no PTX.")
        return ptx

    @property
    def cubin(self) -> bytes:
        """The machine code for the target; for sm_80 where there is no GPU and no `arch`.

        Raises:
            CompileError: If the kernel does not compile, or is a function pointer.
            ArgumentError: If it lacks a template argument.

        Example:
            >>> cu = jk.Module("__global__ void twice(const float* x, float* y) { *y = 2 * *x; }")
            >>> with jk.options(arch="sm_90a"):
            ...     jk.load(cu.twice.cubin)
            <jaxkern.Module with twice>
        """
        if (cubin := self._compiled().cubin or self._machine_code().cubin) is None:
            raise CompileError(f"{self._function.name} is a function pointer, and has no image.")
        return cubin

    @property
    def ptr(self) -> int:
        """The `CUfunction` on the default GPU, valid while this number or its module lives.

        Raises:
            ToolchainError: If there is no GPU.
            CompileError: If the kernel does not compile.

        Example:
            >>> cu = jk.Module("__global__ void twice(const float* x, float* y) { *y = 2 * *x; }")
            >>> function = cu.twice.ptr  # for cuLaunchKernel, in the primary context
        """
        return self._loaded().handle()

    @property
    def attributes(self) -> Attributes:
        """Every `CUfunction_attribute` as a field, as the driver reports it.

        Raises:
            ToolchainError: If there is no GPU.
            CompileError: If the kernel does not compile.

        Example:
            >>> cu = jk.Module("__global__ void twice(const float* x, float* y) { *y = 2 * *x; }")
            >>> cu.twice.attributes.shared_size_bytes
            0
        """
        return attributes.read(self._loaded())

    def with_attributes(self, **values: int) -> Kernel:
        """A new kernel with function attributes set. This one keeps its own.

        Args:
            **values: Any of `max_dynamic_shared_size_bytes`, `preferred_shared_memory_carveout`,
                `required_cluster_width`, `required_cluster_height`, `required_cluster_depth`,
                `non_portable_cluster_size_allowed` and `cluster_scheduling_policy_preference`.

        Raises:
            ArgumentError: For any other name, a value that is no int, or a function pointer.
            LaunchError: If a value is out of its range.

        Example:
            >>> cu = jk.Module("__global__ void twice(const float* x, float* y) { *y = 2 * *x; }")
            >>> cu.twice.with_attributes(preferred_shared_memory_carveout=100)
            <jaxkern.Kernel twice with preferred_shared_memory_carveout=100>
        """
        if self._function.is_pointer:
            raise ArgumentError(
                f"{self._function.name} is a function pointer, whose attributes belong to its "
                "owner.\n  Set them there, or load its cubin with jk.load."
            )
        settings = attributes.updated(self._settings, values)
        limits.check_settings(self._function.name, settings)
        return Kernel(self._function, self._dispatch, settings, self._lookup)

    def occupancy(self, block: Sizes, shared: SupportsIndex = 0) -> int:
        """The blocks of a size that a multiprocessor of the default GPU holds at once.

        Args:
            block: The threads of a block: an int or up to three.
            shared: Its dynamic shared memory in bytes.

        Raises:
            ToolchainError: If there is no GPU.
            LaunchError: If a size is not an int, or the shared memory does not fit.
            CompileError: If the kernel does not compile.

        Example:
            >>> cu = jk.Module("__global__ void twice(const float* x, float* y) { *y = 2 * *x; }")
            >>> resident_blocks = cu.twice.occupancy(256) * jk.device().multiprocessors
        """
        compiled = self._for_driver()
        threads = math.prod(geometry.dim3(compiled.name, "block", block, least=1))
        shared = geometry.size(compiled.name, "shared", shared)
        static = resources(compiled).static_shared
        settings = limits.with_shared(compiled.name, shared, static, self._settings, device())
        return LoadedKernel(compiled, settings).occupancy(threads, shared)

    def _compiled(self) -> Compiled:
        return self._function.compile(device().arch)

    def _machine_code(self) -> Compiled:
        return self._function.compile(real_arch(device().arch))

    def _for_driver(self) -> Compiled:
        driver.default_ordinal()  # Without a GPU, that is what to say.
        compiled = self._machine_code()
        limits.check_inspectable(compiled, self._settings, device())
        return compiled

    def _loaded(self) -> LoadedKernel:
        return self._dispatch.loaded(self._for_driver(), self._settings)


class DeviceFunction:
    """A `__device__` function, for `jk.elementwise` and the callbacks of `jk.fft`.

    A `jk.Module` gives one. It cannot be launched.

    Example:
        >>> cu = jk.Module("__device__ float cube(float x) { return x * x * x; }")
        >>> print(cu.cube)
        __device__ float cube(float x)
        >>> cube = jk.elementwise(cu.cube)
    """

    __module__ = "jaxkern"

    def __init__(self, function: Function, dispatch: Dispatcher, lookup: _Lookup) -> None:
        self._function = function
        self._lookup = lookup
        self._dispatch = dispatch

    def __repr__(self) -> str:
        return f"<jaxkern.DeviceFunction {_spelled(self._function, self._lookup)}>"

    def __str__(self) -> str:
        return _declared(self)

    def _repr_pretty_(self, printer: Any, cycle: bool) -> None:
        printer.text(str(self))

    def __eq__(self, other: object) -> bool:
        return isinstance(other, DeviceFunction) and self._function == other._function

    def __hash__(self) -> int:
        return hash(self._function)

    def __copy__(self) -> DeviceFunction:
        return self

    def __deepcopy__(self, memo: object) -> DeviceFunction:
        return self

    def __reduce__(self) -> Any:
        return _reduced(self._dispatch, self._lookup)

    __iter__ = None

    def __getitem__(self, arguments: Any) -> DeviceFunction:
        """The function with leading template arguments.

        Args:
            arguments: Dtypes, ints, bools or C++ text. `float` and `int` mean those of C++.

        Raises:
            ArgumentError: If one is anything else, or the template does not take them.

        Example:
            >>> cu = jk.Module("template <int N> __device__ float times(float x) { return N * x; }")
            >>> cu.times[3]
            <jaxkern.DeviceFunction times[3]>
        """
        function, lookup = _instantiated(self._function, self._lookup, arguments)
        return DeviceFunction(function, self._dispatch, lookup)

    def __call__(self, *args: Any, **kwargs: Any) -> NoReturn:
        name = self._function.name
        raise ArgumentError(
            f"{name} is a __device__ function, which cannot be launched.\n"
            f"  Declare it __global__, or apply it to arrays with jk.elementwise(module.{name})."
        )


if TYPE_CHECKING:

    class ModuleFunction(Kernel, DeviceFunction):  # type: ignore[misc]
        """A module's `Kernel` or `DeviceFunction`. Only C++ says which, so it passes as both."""

        def __getitem__(self, arguments: Any) -> ModuleFunction:
            """The function with leading template arguments: dtypes, ints, bools or C++ text."""

        def with_attributes(self, **values: int) -> ModuleFunction:
            """A new kernel with function attributes set."""
