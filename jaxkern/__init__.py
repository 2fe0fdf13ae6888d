"""Run your own CUDA inside JAX, under jit, vmap and grad."""

from jaxkern import fft as fft
from jaxkern._cupy.convert import from_cupy as from_cupy
from jaxkern._elementwise import elementwise as elementwise
from jaxkern._errors import ArgumentError as ArgumentError
from jaxkern._errors import CompileError as CompileError
from jaxkern._errors import Error as Error
from jaxkern._errors import LaunchError as LaunchError
from jaxkern._errors import ToolchainError as ToolchainError
from jaxkern._kernel import DeviceFunction as DeviceFunction
from jaxkern._kernel import Kernel as Kernel
from jaxkern._kernel import ctype as ctype
from jaxkern._launch.arguments import const as const
from jaxkern._launch.arguments import inout as inout
from jaxkern._launch.arguments import out as out
from jaxkern._launch.arguments import scratch as scratch
from jaxkern._launch.arguments import tensor_map as tensor_map
from jaxkern._launch.device import device as device
from jaxkern._launch.registry import export_checks as export_checks
from jaxkern._launch.registry import register as register
from jaxkern._module import Module as Module
from jaxkern._module import load as load
from jaxkern._op.op import Op as Op
from jaxkern._op.op import op as op
from jaxkern._options import options as options
from jaxkern._tune.results import Tuning as Tuning
from jaxkern._tune.tune import tune as tune
