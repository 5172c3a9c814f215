"""The extents of a tile for kernels/tiles.cu, the width of its accesses, and its padding."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from math import isqrt, prod

from cuperm._layout import LINE, SECTOR, VECTOR_BYTES
from cuperm._planning.hardware import WARP, gcd, round_up
from cuperm._planning.kernels.tiles.groups import Groups, extent, nearness
from cuperm._planning.kernels.tiles.tuning import UNALIGNED_LOADS, Tuning
from cuperm._planning.problem import Axis, Problem

# A tile's extents come from a fixed list, so that changing shapes compile few kernels.
FEW_EXTENTS = sorted({*range(1, 9), *(2**k for k in range(15))})
MANY_EXTENTS = sorted({*FEW_EXTENTS, *(3 * 2**k for k in range(13))})

MAX_ITEMS = 32  # the most accesses per thread, since each takes registers and unrolled code


@dataclass(frozen=True)
class Walk:
    vector: int
    m_first: bool

    def __str__(self) -> str:
        return f"Walk<{self.vector}, {str(self.m_first).lower()}>"


@dataclass(frozen=True)
class TileShape:
    extents: tuple[int, int, int]  # along A, B and M
    loads: Walk
    stores: Walk
    threads: int
    pad: int
    shared_bytes: int


def tile_shape(problem: Problem, groups: Groups, tuned: Tuning, is_large: bool) -> TileShape:
    tile = _shaped(problem, groups, tuned, MANY_EXTENTS if is_large else FEW_EXTENTS)
    length = extent(groups.a)
    if is_large and length < UNALIGNED_LOADS and tile.loads.vector * problem.word <= 4:
        # Short adjacent rows can be loaded in wide vectors, if the tile has exactly their length.
        exact = _shaped(problem, groups, tuned, sorted({*MANY_EXTENTS, length}))
        return exact if exact.loads.vector > tile.loads.vector else tile
    return tile


def _shaped(problem: Problem, groups: Groups, tuned: Tuning, extents: list[int]) -> TileShape:
    word, run = problem.word, problem.slice_bytes // problem.word
    capacity = max(4, tuned.tile_bytes // problem.slice_bytes)
    while True:
        side = isqrt(capacity) if run > 1 else min(tuned.y_run_bytes // word, 2 * isqrt(capacity))
        a, b, m = box = _box(groups, capacity, side, extents)
        loads, stores = _walks(problem, groups, box)
        if tuned.is_unaligned:
            loads = replace(loads, vector=VECTOR_BYTES // word)
        elif run == 1 and stores.vector * word < 4 and b >= WARP and groups.x_alignment >= LINE:
            # Rows staged 16 bytes at a time would start in only 8 of the 32 banks.
            loads = replace(loads, vector=min(loads.vector, 4 // word))
        accesses = prod(box) * run // min(loads.vector, stores.vector)
        if accesses <= tuned.threads * MAX_ITEMS or capacity < 8:
            break
        capacity //= 2
    pitch = a * problem.slice_bytes
    if tuned.is_unaligned:
        pitch = round_up(pitch + VECTOR_BYTES - word, VECTOR_BYTES)
    rows_in_set = stores.vector if run == 1 and b % stores.vector == 0 else 1
    set_bytes = rows_in_set * pitch
    # Gaps within a line slow 16-byte copies by 12%. Only narrow words lose more than that to bank
    # conflicts, and only if they are not stored in strips.
    is_wide = loads.vector * word == stores.vector * word == VECTOR_BYTES
    stays_dense = is_wide and set_bytes < LINE and (word >= 4 or groups.y_alignment >= SECTOR)
    pad = 0
    if b * run % stores.vector == 0 and not stays_dense:
        pad = _pad(set_bytes, loads.vector * word, problem.slice_bytes)
    shared_bytes = round_up(b * m * pitch + b * m // rows_in_set * pad, VECTOR_BYTES)
    threads = min(tuned.threads, round_up(accesses, WARP))
    return TileShape(box, loads, stores, threads, pad, shared_bytes)


def _box(groups: Groups, capacity: int, side: int, extents: list[int]) -> tuple[int, int, int]:
    """The tile's extents. Capacity that a short group leaves goes to the other, and then to M."""
    b = _fitted(extent(groups.b), side, extents)
    a = _fitted(extent(groups.a), capacity // b, extents)
    if b < extent(groups.b):  # a tile that covers all of B stays so, even if A has overshot
        b = _fitted(extent(groups.b), capacity // a, extents)
    m = 1 if extent(groups.m) == 1 else max(1, capacity // (a * b))
    return a, b, 1 << m.bit_length() - 1


def _fitted(length: int, room: int, extents: list[int]) -> int:
    """An extent near `room` that leaves few threads idle in the last tile."""
    wholes = [n for n in extents if n <= room * 3 // 2]
    if wholes and length <= wholes[-1]:
        return next(n for n in wholes if n >= length)
    usual = 1 << max(1, room).bit_length() - 1
    choices = [n for n in (usual, usual * 3 // 2, usual * 3 // 4) if n in extents]
    good = (n for n in choices if round_up(length, n) * 4 <= length * 5)
    return next(good, usual)


def _walks(problem: Problem, groups: Groups, tile: tuple[int, int, int]) -> tuple[Walk, Walk]:
    def walk(is_load: bool, stride: Callable[[Axis], int], misalignment: int) -> Walk:
        own, other = (groups.a, groups.b) if is_load else (groups.b, groups.a)
        own_tile, other_tile = tile[:2] if is_load else tile[1::-1]
        m_first = tile[2] > 1 and nearness(stride(groups.m[0])) < nearness(stride(other[0]))
        if stride(own[0]) != problem.slice_bytes:
            return Walk(1, m_first)
        row = extent(own) * problem.slice_bytes
        rest = gcd(VECTOR_BYTES, misalignment, *map(stride, (*other[1:], *groups.m)))
        vector_bytes = gcd(rest, row, own_tile * problem.slice_bytes, stride(other[0]))
        rows_adjoin = stride(other[0]) == row and other[0] is not problem.permuted
        if rows_adjoin and own_tile == extent(own) and not m_first:
            vector_bytes = gcd(rest, other[0].extent * row, other_tile * row)
        return Walk(vector_bytes // problem.word, m_first)

    loads = walk(True, lambda axis: axis.x_stride, problem.x_misalignment)
    stores = walk(False, lambda axis: axis.y_stride, problem.y_misalignment)
    if not problem.adds:
        return loads, stores
    addend = walk(groups.z_is_staged, lambda axis: axis.z_stride, problem.z_misalignment)
    shared = loads if groups.z_is_staged else stores
    vector = min(shared.vector, addend.vector) if addend.m_first == shared.m_first else 1
    joint = Walk(vector, shared.m_first)
    return (joint, stores) if groups.z_is_staged else (loads, joint)


def _pad(set_bytes: int, load_bytes: int, element_bytes: int) -> int:
    """The bytes of padding after each set of rows that start the next set in the next banks."""
    unit = max(4, load_bytes)
    if set_bytes % unit:  # one load would span two sets
        return 0
    if element_bytes <= unit:
        pad = 0 if set_bytes // unit % 2 else unit
    else:
        pad = (round_up(element_bytes, unit) - set_bytes) % LINE
    return pad if 2 * pad <= set_bytes else 0  # short rows would be mostly padding
