"""Estimates the microseconds of a call on the GPU, in torch and in cuperm.

A kernel is bound by DRAM, by the elements that its SMs handle, or by its scattered accesses. The
estimate is the Euclidean norm of those bounds, since they overlap only in part. The constants were
fitted to groups `accelerate` and `accelerate-compiled` of the benchmark, on an H100 with torch
2.11.
"""

from math import exp, gcd, hypot

from cuperm._accelerate.work import Copy, Fusion, Indexing, Work
from cuperm._layout import LINE, SECTOR, VECTOR_BYTES
from cuperm._planning.hardware import H100, WARP, Gpu, round_up

COPY_SHARE = 0.9  # of DRAM's peak bandwidth, which a plain copy reaches
BURST = 64  # the bytes that DRAM moves at once
L1_BYTES = 2**16
L1_DISTANCE = 192  # in elements. A transposing copy that comes back sooner may find a sector there.
OVERLAP = 0.9  # The two bounds of a copy overlap more than the norm allows for.
LAUNCH = 3.0  # microseconds

# Picoseconds for each item, on a whole H100. These hold for both sides.
READ_SECTOR = 8.0  # a scattered read that misses L1
WRITE_SECTOR = 19.0  # a scattered write or atomic

# torch's picoseconds for each item
ELEMENT = 2.5  # of a kernel that computes each element's offsets
BROADCAST_ELEMENT = 1.6  # of a copy that finds most of its input in L1
INDEX_ELEMENT = 4.3  # in `index` and `index_put`
ROLL_ELEMENT = 4.3  # for each rolled axis
SCATTER_ATOMIC = 3.8
INDEX_ADD_ATOMIC = 7.8
EXTREMUM_ATOMIC = 5.5
BLOCK = 600.0  # its gather of aligned rows launches one block for each index
SORTED_INDEX = 200.0
SEGMENT = 1200.0  # the embedding's backward pass has this much work for each distinct index
# Its microseconds for each term that waits for another of the same position
QUEUED_ATOMIC = 0.03
QUEUED_SORTED = 0.3
# Its microseconds for the launches of a sort
SORT_LAUNCHES = 70.0
EMBEDDING_LAUNCHES = 100.0
UNSORTED_WORDS = 3072  # the embedding's backward pass sorts no fewer
# From this version on it transposes in tiles, with up to these shares of a copy's speed.
TILED_VERSION, TILED_SHARE, TILED_NARROW_SHARE = (2, 16), 0.85, 0.65

# Inductor's picoseconds for each element that it gathers, and for each byte that it adds
FUSED_ELEMENT = 0.5
FUSED_ATOMIC_BYTE = 0.36
ATOMIC_SHARE = 0.8  # of a copy's speed, which its atomics reach in DRAM
FUSED_L1_BYTES = 2**14  # for each of the rows that an SM gathers from at once

# cuperm's shares of a copy's speed
MOVE_SHARE = 0.95
SUM_SHARE = 0.95
STAGED_SHARE = 0.75  # of a scatter whose rows pass through shared memory
# Its picoseconds for each item
OUR_WORD = 2.0  # of a kernel that cannot use vectors
OUR_SUMMED_WORD = 1.8
OUR_POSITION = 2.0  # of a staged row
OUR_CLAIM = 40.0
OUR_SORTED_INDEX = 28.0
OUR_SORTED_OPERAND = 10.0  # a source or a weight, which is put in the order of the terms
OUR_CACHED_BYTE = 0.15  # of the terms, if their source is in L2
OUR_GROUP_INDEX = 35.0  # if each row has its own indices to sort
OUR_ROW_INDEX = 13.0  # if it needs no sort for those
# Its microseconds for the launches of a sort by one block, and by several
OUR_SMALL_SORT = 19.0
OUR_SORT = 31.0
ORDERED_SORT_SHARE = 0.3  # of that time, which it takes to find that the indices ascend
ONE_BLOCK_INDICES = 8192
SPARSEST_STAGED = 4  # positions for each term


def copy_time(nbytes: float, gpu: Gpu) -> float:
    return LAUNCH + _dram(nbytes, gpu)


def torch_time(work: Work, gpu: Gpu, version: tuple[int, int], is_deterministic: bool) -> float:
    if isinstance(work, Copy):
        return _torch_copy(work, gpu, version)
    if work.reduce == "take":
        return _torch_take(work, gpu)
    if work.operator == "embedding":
        return _torch_embedding(work, gpu)
    sorts = torch_sorts(work, is_deterministic)
    time = _torch_sorted(work, gpu) if sorts else _torch_write(work, gpu)
    if work.reduce == "mean":  # It counts every element, and then masks the counts and divides.
        nbytes = (work.elements + 8 * work.indexed) * work.itemsize
        time = 2 * time + 4 * LAUNCH + _dram(nbytes, gpu)
    if work.is_transposed:
        time += _on_sms(work.elements * READ_SECTOR, gpu)
    if work.excludes_self:
        time += _torch_write(work._replace(reduce="last"), gpu)
    return time + _copying_first(work, gpu)


def torch_sorts(work: Work, is_deterministic: bool) -> bool:
    if isinstance(work, Copy) or work.reduce in ("take", "max", "min"):
        return False
    if work.operator == "embedding":
        return work.length > UNSORTED_WORDS
    if work.operator == "index_put" and work.reduce == "sum":
        return True
    return is_deterministic and (work.is_float or work.reduce == "last")


def our_time(work: Work, gpu: Gpu, keeps_sort: bool = False) -> float:
    if isinstance(work, Copy):
        return _our_copy(work, gpu)
    if work.reduce == "take":
        return _our_take(work, gpu)
    time, terms_bytes = _our_write(work, gpu, keeps_sort), work.elements * work.itemsize
    if work.is_transposed:
        time += copy_time(2 * terms_bytes, gpu)
    if work.reduce == "mean":  # It counts each index once, and then selects or divides.
        time += _our_write(work._replace(elements=work.indices, run=1, itemsize=4), gpu, keeps_sort)
        time += 2 * LAUNCH + _on_sms(work.indexed * INDEX_ELEMENT, gpu)
    elif work.excludes_self:
        time += LAUNCH + _our_write(work._replace(reduce="last"), gpu, keeps_sort)
    return time + _copying_first(work, gpu)


def inductor_time(
    work: Indexing, fusion: Fusion, gpu: Gpu, version: tuple[int, int], is_deterministic: bool
) -> float:
    terms_bytes = work.elements * work.itemsize
    if fusion.is_fallback:
        is_fused = fusion.source_bytes or fusion.is_weighted
        storing = copy_time(2 * terms_bytes, gpu) if is_fused else _splitting(fusion, gpu)
        return storing + torch_time(work, gpu, version, is_deterministic)
    if work.reduce == "take":
        bounds = _traffic(work, gpu), _scattered(work, gpu, FUSED_L1_BYTES)
        return LAUNCH + hypot(*bounds, _on_sms(work.elements * FUSED_ELEMENT, gpu))
    saved = terms_bytes - _fetched(terms_bytes, fusion, gpu) if fusion.source_bytes else 0
    dram = (_traffic(work, gpu) - _dram(saved, gpu)) / ATOMIC_SHARE
    adding = hypot(dram, _scattered(work, gpu), _on_sms(terms_bytes * FUSED_ATOMIC_BYTE, gpu))
    return copy_time(work.indexed * work.itemsize, gpu) + LAUNCH + adding  # after the zeros


def our_compiled_time(work: Indexing, fusion: Fusion, gpu: Gpu) -> float:
    summing = our_time(work, gpu, keeps_sort=True)
    sorting = our_time(work, gpu) - summing
    operands = bool(fusion.source_bytes) + fusion.is_weighted
    sorting = sorting / fusion.sharers + _on_sms(work.indices * operands * OUR_SORTED_OPERAND, gpu)
    if fusion.source_bytes:
        terms_bytes = work.slices * round_up(work.slice_bytes, SECTOR)
        has_slabs = fusion.source_bytes / work.slice_bytes * LINE <= gpu.l2_bytes / 2
        fetched = fusion.source_bytes if has_slabs else _fetched(terms_bytes, fusion, gpu)
        dram = _dram(min(fetched, terms_bytes) + work.indexed * work.itemsize, gpu) / SUM_SHARE
        cached = _on_sms(terms_bytes * OUR_CACHED_BYTE, gpu)
        summing = 2 * LAUNCH + hypot(dram, cached) + _scattered(work, gpu)
    share = ORDERED_SORT_SHARE if work.is_ordered else 1
    return summing + share * sorting + _splitting(fusion, gpu)


def _fetched(terms_bytes: int, fusion: Fusion, gpu: Gpu) -> float:
    """The bytes that a gather of the terms reads from DRAM."""
    missed = terms_bytes * max(0, 1 - gpu.l2_bytes / 2 / fusion.source_bytes)
    return max(missed, min(terms_bytes, fusion.source_bytes))


def _splitting(fusion: Fusion, gpu: Gpu) -> float:
    return copy_time(2 * fusion.split_bytes, gpu) if fusion.split_bytes else 0.0


def _dram(nbytes: float, gpu: Gpu) -> float:
    return 1e6 * nbytes / (COPY_SHARE * gpu.bandwidth)


def _on_sms(picoseconds: float, gpu: Gpu) -> float:
    return 1e-6 * picoseconds * H100.multiprocessors / gpu.multiprocessors


def _copying_first(work: Indexing, gpu: Gpu) -> float:
    is_copied = work.is_new and work.operator != "embedding"
    return copy_time(2 * work.indexed * work.itemsize, gpu) if is_copied else 0.0


def _traffic(work: Indexing, gpu: Gpu) -> float:
    """The time in DRAM of a kernel that goes through the terms in order."""
    whole, slice_bytes = work.indexed * work.itemsize, work.slice_bytes
    fetched = work.slices * (round_up(slice_bytes, BURST) + SECTOR * bool(slice_bytes % SECTOR))
    reached = whole * (1 - exp(-fetched / whole))
    missed = 0 if work.is_ordered else fetched * max(0, 1 - gpu.l2_bytes / 2 / work.span_bytes)
    only_writes = work.reduce == "last" and slice_bytes % SECTOR == 0
    passes = 1 if work.reduce == "take" or only_writes else 2
    terms_bytes = work.elements * work.itemsize + 8 * work.indices
    return _dram(terms_bytes + passes * max(reached, missed), gpu)


def _scattered(work: Indexing, gpu: Gpu, l1_bytes: int = L1_BYTES) -> float:
    """The time of the accesses to L2 that neighbouring threads do not share."""
    accesses: float = work.slices
    if work.is_ordered:
        accesses *= min(1, work.span_bytes / work.length / SECTOR)
    elif work.reduce == "take":
        accesses *= max(0, 1 - l1_bytes / work.span_bytes)
    else:
        accesses *= min(1, work.span_bytes / WARP / SECTOR)
    return _on_sms(accesses * (READ_SECTOR if work.reduce == "take" else WRITE_SECTOR), gpu)


def _torch_copy(work: Copy, gpu: Gpu, version: tuple[int, int]) -> float:
    dram = _dram(work.moved_bytes, gpu)
    if work.operator == "roll":
        one_pass = LAUNCH + hypot(dram, _on_sms(work.elements * ROLL_ELEMENT, gpu))
        return max(1, work.axes) * one_pass
    if work.run == work.elements and work.operator == "clone":
        return LAUNCH + dram
    each = ELEMENT if work.elements < 4 * work.read else BROADCAST_ELEMENT
    bounds = [dram, _on_sms(work.elements * each, gpu)]
    if work.distance > 1:  # Each lane reads another sector, whose rest waits in L1 or in L2.
        sectors = work.elements * min(1, work.lane_step * work.itemsize / SECTOR)
        bounds.append(_on_sms(sectors * READ_SECTOR * min(1, work.distance / L1_DISTANCE), gpu))
        if version >= TILED_VERSION and work.operator == "clone":
            share = TILED_SHARE if work.itemsize >= 4 else TILED_NARROW_SHARE
            return LAUNCH + min(max(bounds), dram / share)
    return LAUNCH + max(*bounds, hypot(*bounds[:2]) * OVERLAP)


def _torch_take(work: Indexing, gpu: Gpu) -> float:
    if work.groups == 1 and work.run == work.width and work.slice_bytes % VECTOR_BYTES == 0:
        return LAUNCH + max(_traffic(work, gpu), _on_sms(work.indices * BLOCK, gpu))
    each = INDEX_ELEMENT if work.operator == "index" else ELEMENT
    bounds = _traffic(work, gpu), _scattered(work, gpu), _on_sms(work.elements * each, gpu)
    return LAUNCH + hypot(*bounds)


def _torch_write(work: Indexing, gpu: Gpu) -> float:
    if work.reduce == "last":
        each = INDEX_ELEMENT if work.operator == "index_put" else ELEMENT
    elif work.reduce in ("max", "min"):
        each = EXTREMUM_ATOMIC
    else:
        each = INDEX_ADD_ATOMIC if work.operator == "index_add" else SCATTER_ATOMIC
    queued = 0 if work.reduce == "last" else work.length / work.size * QUEUED_ATOMIC
    bounds = _traffic(work, gpu), _scattered(work, gpu), _on_sms(work.elements * each, gpu)
    return LAUNCH + hypot(*bounds, queued)


def _torch_sorted(work: Indexing, gpu: Gpu) -> float:
    queued = work.length / work.size * QUEUED_SORTED
    moving = hypot(_traffic(work, gpu), _on_sms(work.elements * ELEMENT, gpu), queued)
    return SORT_LAUNCHES + _on_sms(work.slices * SORTED_INDEX, gpu) + moving


def _torch_embedding(work: Indexing, gpu: Gpu) -> float:
    time = LAUNCH + _dram(work.indexed * work.itemsize, gpu)  # for the zeros
    time += hypot(_traffic(work, gpu), _on_sms(work.elements * ELEMENT, gpu))
    if work.length <= UNSORTED_WORDS:
        return time + work.length * QUEUED_ATOMIC
    sorting = work.length * SORTED_INDEX + min(work.length, work.size) * SEGMENT
    return time + EMBEDDING_LAUNCHES + _on_sms(sorting, gpu)


def _our_copy(work: Copy, gpu: Gpu) -> float:
    dram, run_bytes = _dram(work.moved_bytes, gpu) / MOVE_SHARE, work.run * work.itemsize
    if work.operator == "roll":  # The blocks of a short period share their bursts.
        dram *= 1 + min(1, 2 * BURST / (work.period * work.itemsize))
    # It has no vectors between the edges of a roll, or for a short run that is repeated.
    is_split = work.operator == "roll" or (work.read < work.elements and BURST % run_bytes)
    is_wordwise = (is_split and run_bytes < BURST) or (not work.lane_step and work.distance >= 4)
    launches = 2**work.axes if work.operator == "roll" else 1
    return launches * LAUNCH + hypot(dram, _on_sms(work.elements * OUR_WORD * is_wordwise, gpu))


def _words(work: Indexing) -> float:
    return work.elements * work.itemsize / gcd(VECTOR_BYTES, work.slice_bytes)


def _is_staged(work: Indexing, gpu: Gpu) -> bool:
    """Whether rows share their indices, and pass through shared memory."""
    # A scatter also keeps its partial sums there.
    row_bytes = (work.size if work.reduce == "take" else 2 * work.length) * work.slice_bytes
    is_shared = work.width >= 4 * work.run and work.step == work.run
    return is_shared and work.slice_bytes < LINE and row_bytes <= gpu.shared_bytes


def _our_take(work: Indexing, gpu: Gpu) -> float:
    if _is_staged(work, gpu):
        nbytes = (work.elements + work.indexed) * work.itemsize
        staged = 2 * LAUNCH + _dram(nbytes, gpu) / MOVE_SHARE
        return min(staged, _our_direct_take(work, gpu))
    return _our_direct_take(work, gpu)


def _our_direct_take(work: Indexing, gpu: Gpu) -> float:
    words = _on_sms(_words(work) * OUR_WORD, gpu)
    if work.slice_bytes >= 3 * BURST:  # then unaligned vectors are shifted, not split
        words = min(words, _on_sms(work.elements * work.itemsize / 4 * OUR_WORD, gpu))
    time = LAUNCH + hypot(_traffic(work, gpu) / MOVE_SHARE, _scattered(work, gpu), words)
    return time + work.is_transposed * copy_time(2 * work.elements * work.itemsize, gpu)


def _our_write(work: Indexing, gpu: Gpu, keeps_sort: bool) -> float:
    whole = _dram((work.elements + 2 * work.indexed) * work.itemsize + 8 * work.indices, gpu)
    is_dense = work.size <= SPARSEST_STAGED * work.length
    fits_a_warp = 16 * work.size <= gpu.shared_bytes and work.length <= 2**15
    has_rows = work.run == 1 and work.elements >= 6 * gpu.multiprocessors * work.length
    if has_rows and is_dense and fits_a_warp and not _is_staged(work, gpu):
        return LAUNCH + hypot(whole / STAGED_SHARE, _on_sms(work.elements * OUR_ROW_INDEX, gpu))
    launches = OUR_SORT if work.length > ONE_BLOCK_INDICES else OUR_SMALL_SORT
    each = OUR_SORTED_INDEX if work.groups == 1 else OUR_GROUP_INDEX
    sorting = LAUNCH if keeps_sort else launches + _on_sms(work.indices * each, gpu)
    if is_dense and _is_staged(work, gpu):
        visits = _on_sms(work.indexed / work.run * OUR_POSITION, gpu)
        return sorting + hypot(whole / STAGED_SHARE, visits)
    words = _on_sms(_words(work) * OUR_SUMMED_WORD, gpu)
    if work.reduce == "last":
        claiming = 2 * LAUNCH + _on_sms(work.indices * OUR_CLAIM, gpu)
        return claiming + hypot(_traffic(work, gpu) / MOVE_SHARE, _scattered(work, gpu), words)
    # In sorted order, each position is visited once, and it is the terms that are scattered.
    reached = work.indexed * (1 - exp(-work.length / work.size))
    reached = work.indexed / 2 if work.operator == "embedding" else reached
    burst = round_up(work.slice_bytes, BURST) if work.run == work.width else work.slice_bytes
    dram = _dram((work.slices + 2 * reached / work.run) * burst, gpu) / SUM_SHARE
    return sorting + hypot(dram, _scattered(work, gpu), words)
