"""The tuning rules for kernels/tiles.cu, measured with some thousand random shapes on H100s."""

from dataclasses import dataclass, replace

from cuperm._layout import LINE, SECTOR, VECTOR_BYTES
from cuperm._planning.hardware import Gpu, gcd
from cuperm._planning.kernels.tiles.groups import Groups, extent
from cuperm._planning.problem import Problem

# If a row of x takes this many narrow loads, loading the aligned vectors that cover it is faster.
UNALIGNED_LOADS = 64


@dataclass(frozen=True)
class Tuning:
    tile_bytes: int = 8192
    threads: int = 256
    y_run_bytes: int = 128  # a tile's extent along B, if A and B are both long
    patch_tiles: int = 8
    bytes_in_flight: int | None = None  # the most per SM
    is_unaligned: bool = False  # UNALIGNED in the kernel


def is_large(problem: Problem, gpu: Gpu) -> bool:
    return problem.rows * problem.row_bytes > gpu.multiprocessors * 2**17


def tuning(problem: Problem, groups: Groups, gpu: Gpu) -> Tuning:
    if not is_large(problem, gpu):
        return Tuning()
    tuned = _for_large(problem, groups)
    # Half as many threads do half as much setup, and more of their blocks fit on an SM.
    is_halved = gpu.has_fast_memory and not problem.adds
    return replace(tuned, threads=tuned.threads // 2) if is_halved else tuned


def _for_large(problem: Problem, groups: Groups) -> Tuning:
    a_bytes, b_bytes = groups.a_bytes, groups.b_bytes
    has_slices = problem.slice_bytes > problem.word
    if problem.adds:
        is_long = min(2 * a_bytes, b_bytes) >= 256 and not has_slices
        return _for_sums(groups) if is_long else Tuning()
    if _streams(problem, groups):
        return Tuning(4096, 256, 128, patch_tiles=1 if has_slices and b_bytes < 2**21 else 64)

    is_run = groups.a[0].x_stride == problem.slice_bytes
    load_bytes = gcd(VECTOR_BYTES, groups.x_alignment, a_bytes) if is_run else problem.word
    is_narrow = load_bytes < VECTOR_BYTES
    if has_slices:
        is_unaligned = is_run and is_narrow and (problem.word < 4 or extent(groups.a) >= 32)
        in_flight = 40960 if is_unaligned and problem.word >= 4 else None
        return Tuning(bytes_in_flight=in_flight, is_unaligned=is_unaligned)
    has_narrow_stores = problem.word < 4 and groups.y_alignment < VECTOR_BYTES
    if a_bytes < 64 or b_bytes < (256 if is_narrow or has_narrow_stores else 64):
        return Tuning()
    if is_narrow and not (is_run and a_bytes >= UNALIGNED_LOADS * load_bytes):
        return _for_narrow_loads(problem, groups)
    # Blocks follow y, unless they would then return to the cache lines and pages of x too late.
    is_tall = extent(groups.b) > 65536 and groups.x_alignment >= LINE
    patch_tiles = 8 if a_bytes < 2048 or is_tall else 1
    return replace(_for_dram(problem, groups, is_narrow), patch_tiles=patch_tiles)


def _streams(problem: Problem, groups: Groups) -> bool:
    """Whether even a small tile consists of long runs of 16-byte accesses on both sides."""
    if problem.slice_bytes > problem.word:
        return problem.word == VECTOR_BYTES and problem.slice_bytes % LINE == 0
    return problem.word > 1 and any(
        extent(short) * problem.word <= VECTOR_BYTES <= alignment
        for short, alignment in ((groups.a, groups.y_alignment), (groups.b, groups.x_alignment))
    )


def _for_dram(problem: Problem, groups: Groups, is_unaligned: bool) -> Tuning:
    """For when DRAM is the bottleneck. It is fastest with few rows open at once.

    That gains 2% if the runs of y are whole sectors, and 20% if each run ends in a sector that
    another block completes.
    """
    if problem.word == 1 and is_unaligned:
        return Tuning(bytes_in_flight=40960, is_unaligned=True)
    if groups.y_alignment < (VECTOR_BYTES if is_unaligned and problem.word < 4 else SECTOR):
        return Tuning(32768, 512, 512, bytes_in_flight=65536, is_unaligned=is_unaligned)
    if problem.word == 1:
        return Tuning(32768, 512, 256, bytes_in_flight=65536)
    return Tuning(16384, 512, 256, bytes_in_flight=49152, is_unaligned=is_unaligned)


def _for_narrow_loads(problem: Problem, groups: Groups) -> Tuning:
    """Narrow loads go through L1, so reserving shared memory, which shrinks L1, seldom pays off."""
    if LINE <= groups.a_bytes < 2 * LINE and groups.y_alignment < SECTOR:
        return Tuning(32768, 512, 512, bytes_in_flight=65536)
    threads = 512 if problem.word >= 4 else 256
    return Tuning(32 * threads, threads, 512 if groups.a_bytes >= LINE else 128)


def _for_sums(groups: Groups) -> Tuning:
    is_aligned = min(groups.x_alignment, groups.y_alignment) >= SECTOR
    return Tuning(16384, 512, 256, patch_tiles=1, bytes_in_flight=32768 if is_aligned else 49152)
