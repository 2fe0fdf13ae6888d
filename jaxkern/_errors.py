"""The errors that jaxkern raises."""


class Error(Exception):
    """The base class of all that jaxkern raises, and the error of a refused derivative.

    These are raised when tracing or lowering. A fault while a kernel runs arrives as
    `jax.errors.JaxRuntimeError`.

    Example:
        >>> try:
        ...     jk.Module("__global__ void scale() {}").scael
        ... except jk.Error as error:
        ...     print(error)
        The module has no function `scael`. Did you mean `scale`?
          It has: scale.
    """

    __module__ = "jaxkern"


class CompileError(Error):
    """The source or binary does not give a kernel that can run on the target.

    Example:
        >>> jk.Module("__global__ void put(int* y) { *y = N; }").put.ptx
        Traceback (most recent call last):
        jaxkern.CompileError: ...identifier "N" is undefined...
    """

    __module__ = "jaxkern"


class MissingFileError(CompileError, FileNotFoundError):
    """A source or a binary is not where its path says."""


class ArgumentError(Error, TypeError):
    """An argument or a symbol does not fit its declaration. It is also a `TypeError`.

    Example:
        >>> cu = jk.Module("__global__ void twice(const float* x, float* y) { *y = 2 * *x; }")
        >>> cu.twice(1, 1)(np.ones(1, np.int32), jk.out(1))
        Traceback (most recent call last):
        jaxkern.ArgumentError: twice(const float* x, float* y)...int32...
    """

    __module__ = "jaxkern"


class LaunchError(Error, ValueError):
    """The grid, the block or a resource is outside what the target allows. Also a `ValueError`.

    Example:
        >>> cu = jk.Module("__global__ void twice(const float* x, float* y) { *y = 2 * *x; }")
        >>> cu.twice(1, 2048)(jnp.ones(1), jk.out(1))
        Traceback (most recent call last):
        jaxkern.LaunchError: twice...1024...
    """

    __module__ = "jaxkern"


class ToolchainError(Error):
    """A compiler, a header, a library or the driver is missing or has the wrong version.

    The message says what to install, and the command `jaxkern doctor` lists what was found.

    Example:
        >>> cu = jk.Module("__global__ void twice(const float* x, float* y) { *y = 2 * *x; }")
        >>> try:
        ...     blocks = cu.twice.occupancy(256)
        ... except jk.ToolchainError:  # There is no GPU to ask.
        ...     blocks = 1
    """

    __module__ = "jaxkern"
