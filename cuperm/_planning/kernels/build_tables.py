"""Plans for kernels/build_cluster.cu and build_two_pass.cu."""

from cuperm._layout import VECTOR_BYTES
from cuperm._planning import params
from cuperm._planning.hardware import BANKS, MAX_THREADS, WARP
from cuperm._planning.program import KernelConfig
from cuperm._planning.tables import Format
from cuperm._planning.tables.cluster import ClusterTables
from cuperm._planning.tables.two_pass import TwoPassTables

RUNS_BYTES = 16 * (BANKS + 3) * 4  # as in the first kernel


def plan(tables: Format) -> tuple[KernelConfig, int]:
    """The launch, and the bytes of zeroed memory in which it builds."""
    if isinstance(tables, ClusterTables):
        return _exchange(tables)
    assert isinstance(tables, TwoPassTables)
    return _deal(tables)


def _exchange(tables: ClusterTables) -> tuple[KernelConfig, int]:
    fields = [*params.divisor(tables.chunk, 32), tables.blocks, tables.pieces, tables.piece]
    fields += [tables.vectors, tables.inbox_bytes // VECTOR_BYTES, *tables.starts[1:]]
    built = KernelConfig(
        family="build_cluster",
        reason="the indices are on the device",
        word=tables.word,
        constants=(),
        grid=(tables.blocks * tables.pieces, 1),
        block=(MAX_THREADS, 1),
        shared_bytes=RUNS_BYTES,
        params=params.packed(32, fields),
    )
    return built, tables.starts[-1] + 4 * tables.blocks


def _deal(tables: TwoPassTables) -> tuple[KernelConfig, int]:
    filled_at = tables.starts[-1] + 4 * tables.chunks * tables.chunks
    fields = [*tables.starts[1:], filled_at]
    built = KernelConfig(
        family="build_two_pass",
        reason="the indices are on the device",
        word=2,
        constants=(tables.chunk,),
        grid=(tables.chunks, 1),
        block=(MAX_THREADS, 1),
        shared_bytes=4 * (WARP + tables.chunk // 32 + 2 * tables.chunks),
        params=params.packed(64, fields) + params.packed(32, [tables.chunks]),
    )
    return built, filled_at + 4 * tables.chunks
