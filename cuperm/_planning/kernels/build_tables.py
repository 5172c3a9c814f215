"""Configures kernels/build_*.cu, which build tables from device indices."""

from collections.abc import Sequence
from math import prod

from cuperm._layout import VECTOR_BYTES
from cuperm._planning import params
from cuperm._planning.hardware import BANKS, MAX_THREADS, WARP, Gpu, ceil_div, round_up
from cuperm._planning.problem import Axis, merged
from cuperm._planning.program import KernelConfig
from cuperm._planning.tables import TABLE_PADDING, Format
from cuperm._planning.tables.cluster import ClusterTables
from cuperm._planning.tables.two_pass import TwoPassTables

PLAIN_THREADS = 256
RUNS_BYTES = (16 * (BANKS + 3) + 1) * 4  # sizeof(Runs) in kernels/build_cluster.cu


def for_long_rows(tables: Format, gpu: Gpu) -> tuple[KernelConfig, int]:
    """The launch that builds these tables, and the bytes of zeroed memory that it needs."""
    assert isinstance(tables, ClusterTables | TwoPassTables)
    return _for_cluster(tables, gpu) if isinstance(tables, ClusterTables) else _for_two_pass(tables)


def _for_cluster(tables: ClusterTables, gpu: Gpu) -> tuple[KernelConfig, int]:
    pieces = tables.blocks * tables.pieces
    parts = next(n for n in (16, 8, 4, 2, 1) if n == 1 or n * pieces <= gpu.multiprocessors)
    config = KernelConfig(
        family="build_cluster",
        reason="the next kernel needs a table, and the indices are on the device",
        word=tables.word,
        template_args=dict(ROWS=tables.rows),
        params=params.of(
            32,
            chunk=params.fast_divmod(tables.chunk),
            blocks=tables.blocks,
            pieces=tables.pieces,
            piece=tables.piece,
            vectors=tables.vectors,
            inbox_vectors=tables.inbox_bytes // VECTOR_BYTES,
            **tables.sections,
        ),
        grid=(pieces, min(parts, tables.blocks)),
        block=(MAX_THREADS, 1),
        shared_bytes=RUNS_BYTES + 4 * tables.piece,
    )
    return config, tables.sections["totals_at"] + 4 * tables.blocks


def _for_two_pass(tables: TwoPassTables) -> tuple[KernelConfig, int]:
    filled_at = tables.sections["shifts_at"] + 4 * tables.chunks * tables.chunks
    config = KernelConfig(
        family="build_two_pass",
        reason="the next kernel needs a table, and the indices are on the device",
        word=2,
        template_args=dict(CHUNK=tables.chunk),
        params=params.of(64, **tables.sections, filled_at=filled_at)
        + params.of(32, chunks=tables.chunks),
        grid=(tables.chunks, 1),
        block=(MAX_THREADS, 1),
        shared_bytes=4 * (WARP + tables.chunk // 32 + 2 * tables.chunks),
    )
    return config, filled_at + 4 * tables.chunks


def plain(
    length: int, index_bytes: int, inverse: bool, threads: int = PLAIN_THREADS, bitmap_at: int = 0
) -> tuple[KernelConfig, int]:
    """The launch that builds a plain table, and the size of that table in bytes."""
    config = _plain([Axis(length, 0, 0)], index_bytes, inverse, threads, bitmap_at)
    return config, (length + TABLE_PADDING) * index_bytes


def sectioned(length: int, index_bytes: int, rows: Sequence[Axis]) -> tuple[KernelConfig, int]:
    """The same for a table with a section for each row of indices. The z strides lead to those."""
    axes, nbytes = [], round_up((length + TABLE_PADDING) * index_bytes, VECTOR_BYTES)
    for axis in rows:
        axes.append(Axis(axis.extent, axis.z_stride, nbytes))
        nbytes *= axis.extent
    return _plain([Axis(length, 0, 0), *merged(axes)], index_bytes, False, PLAIN_THREADS, 0), nbytes


def _plain(
    axes: Sequence[Axis], index_bytes: int, inverse: bool, threads: int, bitmap_at: int
) -> KernelConfig:
    count = prod(axis.extent for axis in axes)
    return KernelConfig(
        family="build_plain",
        reason="the next kernel needs a table, and the indices are on the device",
        word=index_bytes,
        template_args=dict(RANK=len(axes), INVERSE=inverse, HAS_BITMAP=bitmap_at > 0),
        params=params.of(64, count=count, bitmap_at=bitmap_at, axes=params.axes(axes, 64)),
        grid=(ceil_div(count, threads), 1),
        block=(threads, 1),
        further_pointers=("zeroed",),
    )
