"""Checks a launch against the limits of its kernel and its target, when tracing."""

from __future__ import annotations

import dataclasses
import math
from typing import TYPE_CHECKING, NoReturn

from jaxkern._arch import (
    ALWAYS_FITS,
    DEFAULT_SHARED,
    HOPPER,
    MAX_BLOCK,
    MAX_GRID,
    MAX_THREADS,
    MOST_SHARED,
    REGISTERS,
)
from jaxkern._compile.base import Compiled
from jaxkern._errors import LaunchError
from jaxkern._target import attributes
from jaxkern._target.attributes import (
    CLUSTER_SETTINGS,
    CLUSTER_SIZES,
    Settings,
    registers,
    resources,
)
from jaxkern._target.device import Device, device
from jaxkern._target.driver import LoadedKernel

if TYPE_CHECKING:  # A first launch imports the IR while NVRTC runs.
    from jaxkern._ptx.analysis import Bounds

Dim3 = tuple[int, int, int]


@dataclasses.dataclass(frozen=True)
class Geometry:
    """`block` is None where the user gave only a grid, as a Tile kernel wants."""

    grid: Dim3
    block: Dim3 | None
    shared: int
    cluster: Dim3 | None
    cooperative: bool
    tape: int | None = None  # the bytes that a thread may keep for a derived gradient
    totals: Dim3 | None = None  # from `threads=`, until `checked` has fitted the grid to the kernel
    block_is_default: bool = False

    @property
    def threads(self) -> int:
        """The threads of a block."""
        return math.prod(self.block or ())


def covering(totals: Dim3, block: Dim3, cluster: Dim3 | None) -> Dim3:
    """The least grid of whole clusters that has so many threads along each axis."""
    steps = zip(totals, block, cluster or (1, 1, 1), strict=True)
    x, y, z = (-(-total // (size * group)) * group for total, size, group in steps)
    return x, y, z


def needs_gpu(name: str, feature: str) -> NoReturn:
    raise LaunchError(
        f"{name}: {feature} needs a GPU, and cannot run on the CPU.\n"
        "  Wrap the launch in @jk.op(reference=...) and run under "
        "jk.options(use_reference=True).\n"
        "  To compile or export for a GPU without one, set jk.options(arch=...)."
    )


def check_interpretable(name: str, shape: Geometry, uses_tma: bool) -> None:
    if shape.cooperative:
        needs_gpu(name, "a cooperative launch")
    if shape.cluster:
        needs_gpu(name, "a cluster")
    if uses_tma:
        needs_gpu(name, "a tensor map")


def checked(
    compiled: Compiled, shape: Geometry, settings: Settings, target: Device
) -> tuple[Geometry, Settings]:
    """The geometry with its block and cluster settled, and the settings that it needs."""
    name, shape = compiled.name, _with_block(compiled, shape)
    if shape.totals is not None:
        shape = _fitted(name, shape, resources(compiled), settings)
    _check_sizes(name, "grid", shape.grid, MAX_GRID)
    if compiled.tile:
        _check_tiles_fit(compiled, target)
        return shape, settings
    if compiled.cooperative:
        shape = dataclasses.replace(shape, cooperative=True)
    needs = resources(compiled)
    _check_block(compiled, shape, needs, target)
    shape = _with_cluster(name, shape, needs, settings, target)
    settings = with_shared(name, shape.shared, needs.static_shared, settings, target)
    if needs.uses_grid_sync and not shape.cooperative:
        if target.is_interpreter:
            needs_gpu(name, "grid-wide synchronisation")
        raise LaunchError(f"{name} synchronises its whole grid: launch it with cooperative=True.")
    # The launch carries the cluster's size, which the driver may refuse as an attribute.
    settings = attributes.without(settings, CLUSTER_SIZES if shape.cluster else CLUSTER_SETTINGS)
    if shape.cooperative and target.is_local and compiled.has_machine_code:
        _check_resident(compiled, shape, settings, target)
    return shape, settings


def check_settings(name: str, settings: Settings) -> None:
    """Refuses at once what no launch can have. Without a GPU, a target may yet be named."""
    asked = attributes.get(settings, "max_dynamic_shared_size_bytes") or 0
    if asked <= DEFAULT_SHARED:
        return
    target = device()
    most = MOST_SHARED if target.is_interpreter else target.max_shared
    if asked > most:
        raise LaunchError(
            f"{name}: max_dynamic_shared_size_bytes is {asked}, but {target.arch} allows "
            f"{target.max_shared} bytes of shared memory a block, static and dynamic together."
        )


def check_inspectable(compiled: Compiled, settings: Settings, target: Device) -> None:
    """Refuses the settings that the driver would, with more to say."""
    if settings and not compiled.tile:
        needs = resources(compiled)
        with_shared(compiled.name, 0, needs.static_shared, settings, target)
        _one_cluster(compiled.name, None, needs, settings)


def with_shared(
    name: str, shared: int, static: int, settings: Settings, target: Device
) -> Settings:
    """The settings with the opt-in that `shared` dynamic bytes need."""
    allowed = attributes.get(settings, "max_dynamic_shared_size_bytes")
    if allowed is not None and shared > allowed:
        raise LaunchError(
            f"{name}: shared={shared} bytes is more than its max_dynamic_shared_size_bytes of "
            f"{allowed}.\n  Raise that attribute, or leave it unset."
        )
    dynamic = shared if allowed is None else allowed
    if dynamic + static <= DEFAULT_SHARED:
        return settings
    if dynamic + static > target.max_shared:
        raise LaunchError(
            f"{name} asks for {dynamic + static} bytes of shared memory ({dynamic} dynamic and "
            f"{static} static), but {target.arch} allows {target.max_shared} a block.\n"
            "  Use smaller tiles; jk.device().max_shared gives the limit."
        )
    return attributes.updated(settings, {"max_dynamic_shared_size_bytes": dynamic})


def _with_block(compiled: Compiled, shape: Geometry) -> Geometry:
    name = compiled.name
    if not compiled.tile:
        if shape.block is None:
            raise LaunchError(
                f"{name} got a grid but no block.\n"
                f"  Write {name}(grid, block), or {name}(threads=n) for blocks of 256 threads."
            )
        return shape
    if shape.block or shape.shared or shape.cluster or shape.cooperative:
        raise LaunchError(
            f"{name} is a Tile kernel, which takes a grid alone: its compiler chooses the block, "
            f"the shared memory and the cluster.\n  Write {name}(grid)(arguments)."
        )
    return dataclasses.replace(shape, block=(1, 1, 1))


def _fitted(name: str, shape: Geometry, needs: Bounds, settings: Settings) -> Geometry:
    """A launch by `threads=`, in the blocks and clusters that the kernel's declaration allows."""
    assert shape.totals is not None and shape.block is not None
    block = shape.block
    if shape.block_is_default:
        block = needs.required_block or _within(block, needs.max_threads or MAX_THREADS)
    grid = covering(shape.totals, block, _one_cluster(name, shape.cluster, needs, settings))
    return dataclasses.replace(shape, grid=grid, block=block, totals=None, block_is_default=False)


def _within(block: Dim3, most: int) -> Dim3:
    """The block with at most so many threads. It keeps x the longest, since warps lie along it."""
    x, y, z = block
    while x * y * z > most and y * z > 1:
        if z > 1:
            z //= 2
        elif y == x:
            y //= 2
        else:
            x //= 2
    return min(x, most), y, z


def _check_tiles_fit(compiled: Compiled, target: Device) -> None:
    needed = resources(compiled).static_shared if compiled.has_machine_code else 0
    if needed > target.max_shared:
        raise LaunchError(
            f"{compiled.name}: its tiles need {needed} bytes of shared memory, but {target.arch} "
            f"allows {target.max_shared} a block.\n  Use smaller tiles."
        )


def _check_sizes(name: str, what: str, sizes: Dim3, limits: Dim3) -> None:
    for axis, size, limit in zip("xyz", sizes, limits, strict=True):
        if size > limit:
            raise LaunchError(
                f"{name}: {what} {sizes} has {size} in {axis}, but at most {limit} are allowed.\n"
                "  Move the work to another dimension, or loop over it in the kernel."
            )


def _check_block(compiled: Compiled, shape: Geometry, needs: Bounds, target: Device) -> None:
    assert shape.block is not None
    asked = f"{compiled.name}: block {shape.block} has {shape.threads} threads"
    if shape.threads > MAX_THREADS:
        raise LaunchError(f"{asked}, but at most {MAX_THREADS} are allowed.\n  Use more blocks.")
    _check_sizes(compiled.name, "block", shape.block, MAX_BLOCK)
    if needs.required_block not in (None, shape.block):
        raise LaunchError(f"{asked}, but the kernel requires the block {needs.required_block}.")
    bound = needs.max_threads or MAX_THREADS
    if shape.threads > ALWAYS_FITS and (each := registers(compiled, target)):
        # Warps get registers in steps of 8 a thread, from four equal parts of the file.
        most = REGISTERS // 4 // (-(-each // 8) * 8 * 32) * 4 * 32
        if shape.threads > most and most <= bound:
            raise LaunchError(
                f"{asked} of {each} registers each, but the {REGISTERS} registers of a block "
                f"allow {most} threads.\n"
                f"  Use a smaller block, or declare __launch_bounds__({shape.threads})."
            )
    if shape.threads > bound:
        raise LaunchError(
            f"{asked}, but the kernel's __launch_bounds__ allow {bound}.\n"
            f"  Pass a block of at most {bound} threads."
        )


def _with_cluster(
    name: str, shape: Geometry, needs: Bounds, settings: Settings, target: Device
) -> Geometry:
    cluster = _one_cluster(name, shape.cluster, needs, settings)
    if cluster is None:
        return shape
    if target.is_interpreter:
        needs_gpu(name, "a cluster")
    if target.capability < HOPPER:
        raise LaunchError(f"{name}: clusters need sm_90 or later, but the target is {target.arch}.")
    if needs.grid_counts_clusters and math.prod(cluster) > 1:
        raise LaunchError(
            f"{name}: the cluster in its __block_size__ would make the grid count clusters, but "
            "here a grid counts blocks.\n  Declare __launch_bounds__ and __cluster_dims__ instead."
        )
    most = 16 if attributes.get(settings, "non_portable_cluster_size_allowed") else 8
    if math.prod(cluster) > most:
        advice = "Use a smaller one."
        if math.prod(cluster) <= 16:
            advice = "with_attributes(non_portable_cluster_size_allowed=1) allows up to 16."
        raise LaunchError(
            f"{name}: cluster {cluster} has {math.prod(cluster)} blocks, but at most {most} are "
            f"allowed.\n  {advice}"
        )
    if any(blocks % size for blocks, size in zip(shape.grid, cluster, strict=True)):
        raise LaunchError(
            f"{name}: grid {shape.grid} is not a multiple of the cluster {cluster}.\n"
            "  Round the grid up to whole clusters."
        )
    return dataclasses.replace(shape, cluster=cluster)


def _one_cluster(name: str, asked: Dim3 | None, needs: Bounds, settings: Settings) -> Dim3 | None:
    x, y, z = (attributes.get(settings, size) for size in CLUSTER_SIZES)
    sources = {
        "cluster=": asked,
        "__cluster_dims__": needs.required_cluster,
        "with_attributes": (x, y, z) if x and y and z else None,
    }
    given = {source: sizes for source, sizes in sources.items() if sizes}
    if len(set(given.values())) > 1:
        both = " and ".join(f"{sizes} from {source}" for source, sizes in given.items())
        raise LaunchError(f"{name} got the clusters {both}.\n  Give one size.")
    return next(iter(given.values()), None)


def _check_resident(compiled: Compiled, shape: Geometry, settings: Settings, gpu: Device) -> None:
    each = LoadedKernel(compiled, settings).occupancy(shape.threads, shape.shared)
    if math.prod(shape.grid) > each * gpu.multiprocessors:
        raise LaunchError(
            f"{compiled.name}: a cooperative grid must be resident at once, so it can have at "
            f"most {each * gpu.multiprocessors} blocks ({each} on each of {gpu.multiprocessors} "
            f"multiprocessors), but got {math.prod(shape.grid)}.\n"
            "  Size it with kernel.occupancy(block, shared) * jk.device().multiprocessors."
        )
