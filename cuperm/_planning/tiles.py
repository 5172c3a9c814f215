"""Plans for kernels/tiles.cu. The constants were measured on an H100 and an H200."""

from dataclasses import dataclass, replace
from math import prod

from cuperm._planning import arguments
from cuperm._planning.groups import Groups, extent, is_transposition, split
from cuperm._planning.layout import LINE, SLOT
from cuperm._planning.plan import Gpu, Plan
from cuperm._planning.problem import Problem
from cuperm._planning.sizes import RESERVED_BYTES, ceil_div
from cuperm._planning.tile_shape import FEW_EXTENTS, MANY_EXTENTS, tile_shape

TABLE_LIMIT = 256  # as Group::ENTRIES in the kernel
SECTOR = 32  # bytes


@dataclass(frozen=True)
class Tuning:
    tile_bytes: int
    threads: int
    y_run_bytes: int  # a tile's extent along B, if A and B are both long
    patch_tiles: int = 1
    bytes_in_flight: int | None = None  # on one SM, at most


def suits(problem: Problem) -> bool:
    """Longer slices are runs on both sides as they are."""
    return problem.slice_bytes <= 512 and is_transposition(problem)


def _is_large(problem: Problem, gpu: Gpu) -> bool:
    return problem.rows * problem.row_bytes > gpu.multiprocessors * 2**17


def _streams(problem: Problem, groups: Groups) -> bool:
    """Whether even a small tile is long runs of 16-byte accesses on both sides."""
    if problem.slice_bytes > problem.word:
        return problem.word == SLOT and problem.slice_bytes % LINE == 0
    return problem.word > 1 and any(
        extent(short) * problem.word <= SLOT <= alignment
        for short, alignment in ((groups.a, groups.y_alignment), (groups.b, groups.x_alignment))
    )


def _tuning(problem: Problem, groups: Groups, gpu: Gpu) -> Tuning:
    if _is_large(problem, gpu) and _streams(problem, groups) and not problem.adds:
        return Tuning(4096, 256, 128, patch_tiles=64)
    is_long = min(2 * extent(groups.a), extent(groups.b)) * problem.slice_bytes >= 256
    if not (_is_large(problem, gpu) and is_long) or problem.slice_bytes > problem.word:
        return Tuning(8192, 256, 128, patch_tiles=8)
    # From here on DRAM is the limit, and it is quickest with few rows open at once: 2% where runs
    # of y are whole sectors, and 20% where each ends in one that another block completes.
    if problem.adds:
        is_aligned = min(groups.x_alignment, groups.y_alignment) >= SECTOR
        return Tuning(16384, 512, 256, bytes_in_flight=32768 if is_aligned else 49152)
    if groups.y_alignment >= SECTOR and problem.word > 1:
        return Tuning(16384, 512, 256, bytes_in_flight=49152)
    if groups.y_alignment >= SECTOR:
        return Tuning(32768, 512, 256, bytes_in_flight=65536)
    if groups.x_alignment >= SLOT or extent(groups.a) * problem.word < 256:
        return Tuning(32768, 512, 512, bytes_in_flight=65536)
    # Narrow loads pass through L1, which a claim on shared memory would shrink.
    threads = 512 if problem.word >= 4 else 256
    return Tuning(32 * threads, threads, 512)


def plan(problem: Problem, gpu: Gpu) -> Plan:
    groups = split(problem)
    tuned = _tuning(problem, groups, gpu)
    while (planned := _plan_with(problem, groups, gpu, tuned)).shared_bytes > gpu.shared_bytes:
        tuned = replace(tuned, tile_bytes=tuned.tile_bytes // 2)
    return planned


def _plan_with(problem: Problem, groups: Groups, gpu: Gpu, tuned: Tuning) -> Plan:
    extents = MANY_EXTENTS if _is_large(problem, gpu) else FEW_EXTENTS
    tile = tile_shape(problem, groups, tuned.tile_bytes, tuned.threads, tuned.y_run_bytes, extents)
    edges = list(zip((groups.a, groups.b, groups.m), tile.extents, strict=True))

    a_tiles, b_tiles, m_tiles = (ceil_div(extent(group), length) for group, length in edges)
    patches = ceil_div(a_tiles, tuned.patch_tiles)
    patch_tiles = ceil_div(a_tiles, patches)
    blocks = patch_tiles * b_tiles * patches * m_tiles
    # A partial tile works out offsets that it does not use.
    overhang = sum(
        (n - 1) * max(map(abs, group[0].strides)) for group, n in edges if len(group) == 1
    )
    bits = arguments.integer_bits(blocks, *((a, b + overhang) for a, b in problem.spans))

    permuted = problem.permuted
    scatters = any(axis is permuted for axis in groups.a)
    looked_up = replace(permuted, y_stride=0) if scatters else replace(permuted, x_stride=0)
    fields = [f for n in (patch_tiles, b_tiles, patches) for f in arguments.divisor(n, bits)]
    fields.append(permuted.y_stride if scatters else permuted.x_stride)
    shared_bytes, types = tile.shared_bytes * (1 + groups.z_is_staged), []
    for group, length in edges:
        position = next((at for at, axis in enumerate(group) if axis is permuted), -1)
        axes = [looked_up if axis is permuted else axis for axis in group]
        fields += [extent(group), *arguments.axes(axes, bits)]
        types.append(f"Group<{len(group)}, {position}, {length}>")
        if (len(group) > 1 or position >= 0) and length <= TABLE_LIMIT:
            shared_bytes += length * 3 * bits // 8
    if tuned.bytes_in_flight:  # asking for more shared memory is the way to limit resident blocks
        resident = max(2, round(tuned.bytes_in_flight / (prod(tile.extents) * problem.slice_bytes)))
        shared_bytes = max(shared_bytes, gpu.shared_bytes // resident - RESERVED_BYTES)

    walks = problem.slice_bytes // problem.word, str(tile.loads), str(tile.stores), tile.pad
    # Strips spare bank conflicts, but where DRAM is the limit it gains more from longer runs.
    in_strips = groups.y_alignment >= SECTOR and not tuned.bytes_in_flight
    # Up to 6% faster. Lines that rows only straddle must stay in L2 until the next tile along A.
    sweep_bytes = extent(groups.b) * tile.extents[0] * problem.slice_bytes
    keeps_lines = groups.x_alignment >= LINE or 8 * sweep_bytes <= gpu.l2_bytes
    prefetches = bool(tuned.bytes_in_flight) and keeps_lines
    switches = in_strips, prefetches, groups.z_is_staged
    return Plan(
        family="tiles",
        reason="x and the result are contiguous along different axes",
        word=problem.word,
        constants=(f"i{bits}", *types, *walks, *switches, tile.threads),
        grid=(blocks, 1),
        block=(tile.threads, 1),
        shared_bytes=shared_bytes,
        shape=arguments.packed(bits, fields),
        scatters=scatters,
    )
