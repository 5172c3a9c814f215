"""Configures kernels/tiles.cu."""

from dataclasses import replace
from math import prod

from cuperm._layout import LINE, SECTOR, VECTOR_BYTES
from cuperm._planning import params
from cuperm._planning.hardware import Gpu, ceil_div
from cuperm._planning.kernels.tiles.groups import Groups, extent, is_transposition, split
from cuperm._planning.kernels.tiles.shape import TileShape, tile_shape
from cuperm._planning.kernels.tiles.tuning import Tuning, is_large, tuning
from cuperm._planning.problem import Problem
from cuperm._planning.program import KernelConfig

TABLE_LIMIT = 256  # the limit in Group::ENTRIES of the kernel


def suits(problem: Problem) -> bool:
    """Whether this transposes short slices. Longer ones are already long runs on both sides."""
    return problem.slice_bytes <= 512 and is_transposition(problem)


def are_narrow(problem: Problem, gpu: Gpu) -> bool:
    """Whether this is a large copy whose tiles would be slowed by narrow or unaligned accesses."""
    if problem.permutes or problem.adds or problem.word > 2 or not is_large(problem, gpu):
        return False
    groups = split(problem)
    tuned = tuning(problem, groups, gpu)
    tile = tile_shape(problem, groups, tuned, is_large=True)
    load_bytes, store_bytes = (walk.vector * problem.word for walk in (tile.loads, tile.stores))
    if problem.word == 1 and groups.a_bytes <= VECTOR_BYTES <= 2 * load_bytes:
        return False  # x is a few interleaved streams, which tiles read well
    runs = groups.a_bytes, groups.b_bytes
    if problem.word == 1 and groups.y_alignment < SECTOR and VECTOR_BYTES <= min(runs) < LINE:
        return True  # the runs are short, and end in the middle of a sector
    return tuned.is_unaligned or min(2 * load_bytes, store_bytes) < VECTOR_BYTES


def plan(problem: Problem, gpu: Gpu) -> KernelConfig:
    groups = split(problem)
    tuned = tuning(problem, groups, gpu)
    while (config := _plan_with(problem, groups, gpu, tuned)).shared_bytes > gpu.shared_bytes:
        tuned = replace(tuned, tile_bytes=tuned.tile_bytes // 2)
    return config


def _pack(problem: Problem, tile: TileShape, tuned: Tuning) -> int:
    """PACK in the kernel."""
    (a, b, _), word, vector = tile.extents, problem.word, tile.stores.vector
    if word >= 4 or problem.adds or tuned.is_unaligned:
        return 1
    are_columns = problem.slice_bytes == word and b % vector == 0 and vector * word >= 4
    # A warp writes only every PACK-th row at a time, which splits lines unless rows fill them.
    return 4 // word if are_columns and a * word % 4 == 0 and b * word >= LINE else 1


def _plan_with(problem: Problem, groups: Groups, gpu: Gpu, tuned: Tuning) -> KernelConfig:
    tile = tile_shape(problem, groups, tuned, is_large(problem, gpu))
    edges = list(zip((groups.a, groups.b, groups.m), tile.extents, strict=True))

    a_tiles, b_tiles, m_tiles = (ceil_div(extent(group), length) for group, length in edges)
    patches = ceil_div(a_tiles, tuned.patch_tiles)
    patch_tiles = ceil_div(a_tiles, patches)
    blocks = patch_tiles * b_tiles * patches * m_tiles
    # A partial tile also computes offsets that it does not use, and those must not overflow.
    linear = ((group[0], length) for group, length in edges if len(group) == 1)
    overhang = sum((length - 1) * max(map(abs, axis.strides)) for axis, length in linear)
    bits = params.integer_bits(blocks, *((a, b + overhang) for a, b in problem.spans))

    permuted = problem.permuted
    scatters = any(axis is permuted for axis in groups.a)
    looked_up = replace(permuted, y_stride=0) if scatters else replace(permuted, x_stride=0)
    shared_bytes, types, members = tile.shared_bytes * (1 + groups.z_is_staged), {}, {}
    for name, (group, length) in zip("abm", edges, strict=True):
        position = next((at for at, axis in enumerate(group) if axis is permuted), -1)
        axes = [looked_up if axis is permuted else axis for axis in group]
        types[name.upper()] = f"Group<{len(group)}, {position}, {length}>"
        members[name] = dict(extent=extent(group), axes=params.axes(axes, bits))
        if (len(group) > 1 or position >= 0) and length <= TABLE_LIMIT:
            shared_bytes += length * 3 * bits // 8
    if tuned.bytes_in_flight:
        tile_bytes = int(prod(tile.extents) * problem.slice_bytes)
        shared_bytes = max(
            shared_bytes, gpu.smem_for(gpu.resident(tuned.bytes_in_flight, tile_bytes))
        )

    # Strips avoid bank conflicts, but if DRAM is the bottleneck, longer runs gain more.
    in_strips = groups.y_alignment >= SECTOR and not tuned.bytes_in_flight
    # Prefetching is up to 6% faster, provided that the lines which rows only straddle stay in L2
    # until the next tile along A.
    sweep_bytes = extent(groups.b) * tile.extents[0] * problem.slice_bytes
    keeps_lines = groups.x_alignment >= LINE or patch_tiles > 1 or 8 * sweep_bytes <= gpu.l2_bytes
    prefetches = bool(tuned.bytes_in_flight) and keeps_lines
    return KernelConfig(
        family="tiles",
        reason="x and the result are contiguous along different axes",
        word=problem.word,
        template_args=dict(
            Epilogue=problem.epilogue,
            Int=f"i{bits}",
            **types,
            RUN=problem.slice_bytes // problem.word,
            In=tile.loads,
            Out=tile.stores,
            PAD=tile.pad,
            PACK=_pack(problem, tile, tuned),
            UNALIGNED=tuned.is_unaligned,
            IN_STRIPS=in_strips,
            PREFETCH=prefetches,
            Z_STAGED=groups.z_is_staged,
            THREADS=tile.threads,
        ),
        params=params.of(
            bits,
            patch_tiles=params.fast_divmod(patch_tiles, bits),
            b_tiles=params.fast_divmod(b_tiles, bits),
            a_patches=params.fast_divmod(patches, bits),
            step=permuted.y_stride if scatters else permuted.x_stride,
            **members,
            x_span=params.span(problem.spans[0]),
        ),
        grid=(blocks, 1),
        block=(tile.threads, 1),
        shared_bytes=shared_bytes,
        scatters=scatters,
        further_pointers=("addend",),
    )
