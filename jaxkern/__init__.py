"""Run your own CUDA inside JAX, under jit, vmap and grad."""

from jaxkern._errors import ArgumentError as ArgumentError
from jaxkern._errors import CompileError as CompileError
from jaxkern._errors import Error as Error
from jaxkern._errors import LaunchError as LaunchError
from jaxkern._errors import ToolchainError as ToolchainError
from jaxkern._op.op import Op as Op
from jaxkern._op.op import op as op
from jaxkern._options import options as options
