"""Configures kernels/boxes.cu. The constants were measured on an H100 and an H200."""

from collections import Counter
from functools import lru_cache
from math import prod

from cuperm._layout import LINE, SECTOR, VECTOR_BYTES
from cuperm._planning import params
from cuperm._planning.hardware import BANKS, MAX_THREADS, WARP, Gpu, ceil_div, round_up
from cuperm._planning.kernels.boxes.box import Box, Cut, count, fitted, piece_offsets, pieces
from cuperm._planning.kernels.tiles.groups import split
from cuperm._planning.problem import Problem
from cuperm._planning.program import KernelConfig

MAX_STAGED_BYTES = 2**16  # offsets in shared memory have 16 bits
SWIZZLE_SHIFTS = range(3, 10)  # these select bits above a 128-byte line and within an offset
THREADS = 384
BYTES_IN_FLIGHT = 81920  # the most per SM


def plan(problem: Problem, gpu: Gpu) -> KernelConfig | None:
    """Configures a plain copy, or returns None if either array lacks long enough runs."""
    box_bytes, y_run_bytes = _tuning(problem)
    while box_bytes >= 4096:
        box = Box(problem, box_bytes, y_run_bytes)
        if min(box.words(box.x_run), box.words(box.y_run) // 2) * problem.word < SECTOR:
            break
        if config := _plan_with(box, gpu):
            return config
        box_bytes = box_bytes * 2 // 3
    return None


def _tuning(problem: Problem) -> tuple[int, int]:
    """The target bytes of a box, and of its run of y if both arrays have long runs."""
    groups = split(problem)
    shortest = groups.b_bytes if problem.word == 1 else min(groups.a_bytes, groups.b_bytes)
    if problem.slice_bytes > problem.word or shortest < 2 * SECTOR:
        return 32768, 512
    return 24576, 256


class _Staging:
    """The layout of a box and its halo in shared memory."""

    def __init__(self, box: Box, halo: int) -> None:
        problem, self.sizes = box.problem, [*box.sizes]
        self.sizes[box.y_run[-1]] += ceil_div(halo, box.words(box.y_run[:-1]))
        self.read_bytes = box.words(box.x_run) * problem.word
        self.slack = box.slack(VECTOR_BYTES, Box.X, box.x_run)
        self.run_vectors = ceil_div(self.read_bytes + self.slack, VECTOR_BYTES)
        self.strides = {a: int(box.axes[a].x_stride) for a in box.x_run}
        self.reads: list[Cut] = []
        span = self.read_bytes + self.slack  # so that no vector covers bytes of two runs
        for a, (axis, size) in enumerate(zip(box.axes, self.sizes, strict=True)):
            if size > 1 and a not in box.x_run:
                self.strides[a] = span + int((axis.x_stride - span) % VECTOR_BYTES)
                self.reads.append(Cut(size, 1, axis.x_stride, self.strides[a]))
                span += (size - 1) * self.strides[a]
        self.count = count(self.reads)
        if halo:  # only the first runs of the last step along the line are needed
            self.count = ceil_div(box.words(box.y_run) + halo, box.words(box.shared))
        last = piece_offsets(self.reads, self.count - 1)[1]
        self.nbytes = round_up(last + self.read_bytes + self.slack, LINE)

    def interior(self, begin: int, end: int) -> tuple[int, int]:
        """Given x's span, the span of the starts of those boxes whose vectors all lie in it."""
        reaches = [(cut.extent - 1) * cut.from_stride for cut in self.reads]
        before, after = sum(min(0, n) for n in reaches), sum(max(0, n) for n in reaches)
        first, last = begin - before + self.slack, end - after - self.read_bytes - VECTOR_BYTES
        return (first, last) if first <= last else (1, 0)  # a halo may reach far beyond x


def _plan_with(box: Box, gpu: Gpu) -> KernelConfig | None:
    problem, word, halo = box.problem, box.problem.word, box.halo
    staging, vector, spacing = _Staging(box, halo), min(8, VECTOR_BYTES // word), max(1, 4 // word)
    # To keep the table of offsets short, a long run without a halo is written as several runs.
    longest = MAX_STAGED_BYTES if halo else 1024 // ceil_div(word, 2)
    words, writes = _runs_of_y(box, staging, longest)
    own_words = box.words(box.y_run) if halo else count(words)
    length, spaced = own_words + halo, ceil_div(count(writes), spacing)
    shared_bytes = staging.nbytes + 2 * vector * round_up(length + 8, 8)
    if staging.nbytes > MAX_STAGED_BYTES or shared_bytes > gpu.shared_bytes or length < 2 * vector:
        return None
    resident = gpu.resident(BYTES_IN_FLIGHT, prod(box.sizes) * word)

    strip = next((n for n in (32, 16) if length >= 2 * n * vector), 8)
    rounds = max(1, round(spaced * spacing * strip / THREADS))
    height = min(round_up(ceil_div(spaced * spacing, rounds), WARP // strip), MAX_THREADS // strip)
    # Bank conflicts do not depend on the strides in y, so those stay out of the cache's key.
    staged_runs = tuple(cut._replace(to_stride=0) for cut in writes)
    swizzle = _best_swizzle(tuple(words), staged_runs, vector, strip, spacing)

    read_words, line = box.words(box.shared), box.y_run[-1]
    line_stride = box.words(box.y_run[:-1]) // read_words if halo else 0
    boxes = [
        Cut(axis.extent, box.sizes[a], axis.x_stride, axis.y_stride, line_stride * (a == line))
        for a, axis in ((a, box.axes[a]) for a in _order_of_boxes(box))
    ]
    blocks, ranks = count(boxes), dict(BOXES=boxes, READS=staging.reads, WRITES=writes, WORDS=words)
    bits = params.integer_bits(blocks, *problem.spans)
    return KernelConfig(
        family="boxes",
        reason="x and the result are contiguous along different axes, and rows are odd or short",
        word=word,
        template_args=dict(
            Int=f"i{bits}",
            **{name: max(1, len(each)) for name, each in ranks.items()},
            STRIP=strip,
            SWIZZLES=swizzle > 0,
        ),
        params=params.of(
            bits,
            boxes=pieces(boxes, blocks, bits),
            reads=pieces(staging.reads, staging.count, bits),
            writes=pieces(writes, count(writes), bits),
            words=pieces(words, length, bits),
            own_words=own_words,
            line_reads=box.axes[line].extent * line_stride if halo else staging.count,
            read_words=read_words if halo else length,
            vectors=params.fast_divmod(staging.run_vectors, bits),
            read_bytes=staging.read_bytes,
            staged_bytes=staging.nbytes,
            spaced=params.fast_divmod(spaced, bits),
            swizzle=swizzle,
            x_span=params.span(problem.spans[0]),
            interior=params.span(staging.interior(*problem.spans[0])),
        ),
        grid=(blocks, 1),
        block=(strip, height),
        shared_bytes=max(shared_bytes, gpu.smem_for(resident)),
    )


def _runs_of_y(box: Box, staging: _Staging, longest: int) -> tuple[list[Cut], list[Cut]]:
    """The cuts that enumerate the words of one run of y, and those that enumerate the runs."""
    words, writes = list[Cut](), list[Cut]()
    for a in sorted(staging.strides, key=lambda a: (a not in box.y_run, a)):
        steps, stride = staging.sizes[a], staging.strides[a]
        size = fitted(steps, longest // count(words)) if a in box.y_run and not writes else 1
        words += [Cut(size, 1, stride, 0)] * (size > 1)
        writes += [Cut(steps, size, stride, box.axes[a].y_stride)] * (size < steps)
    return words, sorted(writes, key=lambda cut: cut.size * cut.from_stride)


def _order_of_boxes(box: Box) -> list[int]:
    """The cut axes, in the order in which the grid goes along them.

    Boxes that are adjacent in either array share cache lines, so those two axes come first. Of the
    two, the one with fewer boxes leads.
    """

    def priority(a: int) -> tuple[int, int]:
        axis = box.axes[a]
        if a in (box.x_run[-1], box.y_run[-1]):
            return 0, ceil_div(axis.extent, box.sizes[a])
        return 1, min(abs(axis.x_stride), abs(axis.y_stride))

    return sorted(filter(box.is_cut, range(len(box.axes))), key=priority)


@lru_cache(256)
def _best_swizzle(
    words: tuple[Cut, ...], writes: tuple[Cut, ...], vector: int, strip: int, spacing: int
) -> int:
    """The shift that leaves one warp's gather the fewest bank conflicts, or 0 if none is needed."""
    lanes = ((lane % strip * vector, lane // strip * spacing) for lane in range(WARP))
    offsets = [piece_offsets(words, word)[0] + piece_offsets(writes, run)[0] for word, run in lanes]

    def conflicts(swizzle: int) -> int:
        cells = {(offset ^ (offset >> swizzle & 0x70 if swizzle else 0)) // 4 for offset in offsets}
        return max(Counter(cell % BANKS for cell in cells).values())

    return 0 if conflicts(0) * spacing <= 4 else min((0, *SWIZZLE_SHIFTS), key=conflicts)
