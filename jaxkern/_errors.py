"""The errors that jaxkern raises."""


class Error(Exception):
    """The base class of all that jaxkern raises."""

    __module__ = "jaxkern"


class CompileError(Error):
    """The source or binary does not give a kernel that can run on the target."""

    __module__ = "jaxkern"


class MissingFileError(CompileError, FileNotFoundError):
    """A source or a binary is not where its path says."""


class ArgumentError(Error, TypeError):
    """An argument or a symbol does not fit its declaration."""

    __module__ = "jaxkern"


class LaunchError(Error, ValueError):
    """The grid, the block or a resource is outside what the target allows."""

    __module__ = "jaxkern"


class ToolchainError(Error):
    """A compiler, a header, a library or the driver is missing or has the wrong version."""

    __module__ = "jaxkern"
