"""What the planners of the kernels that stage whole rows share; see kernels/staging.cuh."""

from math import prod

from cuperm._layout import VECTOR_BYTES
from cuperm._planning import params
from cuperm._planning.hardware import MAX_BLOCKS, Gpu, ceil_div, round_up
from cuperm._planning.problem import Axis, Problem
from cuperm._planning.program import KernelConfig

MAX_ROW_BYTES = 2**20  # the longest row of y, all of which one block writes


def suits(problem: Problem, gpu: Gpu) -> bool:
    """Whether rows are contiguous, and short enough to stage."""
    is_contiguous = problem.permuted.x_stride == problem.permuted.y_stride == problem.slice_bytes
    fits = 0 < problem.x_row_bytes <= gpu.shared_bytes and problem.row_bytes <= MAX_ROW_BYTES
    return is_contiguous and fits


def if_fits(config: KernelConfig, gpu: Gpu) -> KernelConfig | None:
    fits = config.shared_bytes <= gpu.shared_bytes and config.grid[0] <= MAX_BLOCKS
    return config if fits else None


def stacked(problem: Problem) -> Axis:
    """The axis along which a tile's rows are stacked."""
    return problem.batch[0] if problem.batch else Axis(1, problem.x_row_bytes, problem.row_bytes)


def stacks_picks(problem: Problem) -> bool:
    """Whether a tile holds several rows that a table picks, which takes more work per vector."""
    return bool(problem.pick_stride) and problem.x_row_bytes < (4096 if problem.word < 4 else 2048)


def at_most(problem: Problem, rows: int) -> int:
    """Limits a tile's rows for a short axis, to a power of two so that few kernels are compiled."""
    if len(problem.batch) > 1:
        return min(rows, 1 << (stacked(problem).extent - 1).bit_length())
    return rows


def pitch(problem: Problem) -> int:
    """Bytes from one row of a tile to the next in shared memory."""
    stride = stacked(problem).x_stride
    if stacks_picks(problem):  # each row is shifted to start on a 16-byte boundary
        return round_up(problem.x_row_bytes, VECTOR_BYTES)
    if stride == problem.x_row_bytes:
        return stride
    # Rows are far enough apart that no 16-byte vector covers bytes of two of them.
    least = problem.x_row_bytes + _slack(problem)
    return least + (stride - least) % VECTOR_BYTES


def _slack(problem: Problem) -> int:
    """How many bytes past a multiple of 16 a row of x may start."""
    return VECTOR_BYTES - problem.x_alignment(problem.pick_stride, stacked(problem).x_stride)


class Staging:
    """Tiles of `rows` rows, in bands of `band` rows, each for one block of the given dimensions.

    If `piece` is given, only that many bytes of a row are staged at a time.
    """

    def __init__(
        self, problem: Problem, rows: int, block: tuple[int, int], band: int = 1, piece: int = 0
    ) -> None:
        word, row_bytes, axis = problem.word, problem.x_row_bytes, stacked(problem)
        row_pitch, slack, is_dense = pitch(problem), _slack(problem), axis.x_stride == row_bytes
        run_bytes = piece or (rows if is_dense else 1) * row_bytes
        run_vectors = ceil_div(slack + run_bytes, VECTOR_BYTES)
        if stacks_picks(problem):
            is_dense, run_vectors = False, row_pitch // VECTOR_BYTES
        self.tile = dict(
            width=block[0],
            height=block[1],
            rows=rows,
            row_words=problem.row_bytes // word,
            pitch=row_pitch,
            band_rows=band,
            x_is_dense=int(is_dense),
            x_is_unaligned=int(slack > 0 or row_bytes % VECTOR_BYTES > 0),
            run_vectors=params.fast_divmod(run_vectors),
            length=params.fast_divmod(problem.permuted.extent),
            slice_words=params.fast_divmod(problem.slice_bytes // word),
            x_row_words=row_bytes // word,
        )
        first = Axis(ceil_div(axis.extent, rows), *(rows * stride for stride in axis.strides))
        self.tiles = (first, *problem.batch[1:])
        self.blocks = prod(each.extent for each in self.tiles)
        staged_bytes = slack + (rows - 1) * row_pitch + (piece or row_bytes)
        self.shared_bytes = round_up(staged_bytes, VECTOR_BYTES)
        self.reason = f"a row of {row_bytes:,} bytes fits in shared memory, {rows:,} to a block"
        self.params = params.of(  # the members of a RowsParams
            64,
            tiles=params.axes(self.tiles, 64),
            rows=axis.extent,
            x_row_stride=axis.x_stride,
            y_row_stride=axis.y_stride,
            x_span=params.span(problem.spans[0]),
            tile=params.of(32, **self.tile),
        )
