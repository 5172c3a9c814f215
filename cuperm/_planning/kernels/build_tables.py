"""Plans for kernels/build_cluster.cu and build_two_pass.cu."""

from cuperm._layout import SLOT
from cuperm._planning import params
from cuperm._planning.hardware import BANKS, MAX_THREADS, WARP
from cuperm._planning.program import Plan
from cuperm._planning.tables import Format
from cuperm._planning.tables.cluster import Exchange
from cuperm._planning.tables.two_pass import Deal

RUNS_BYTES = 16 * (BANKS + 3) * 4  # as in the first kernel


def plan(tables: Format) -> tuple[Plan, int]:
    """The launch, and the bytes of zeroed memory in which it builds."""
    if isinstance(tables, Exchange):
        return _exchange(tables)
    assert isinstance(tables, Deal)
    return _deal(tables)


def _exchange(tables: Exchange) -> tuple[Plan, int]:
    fields = [*params.divisor(tables.chunk, 32), tables.blocks, tables.pieces, tables.piece]
    fields += [tables.packs, tables.inbox_bytes // SLOT, *tables.starts[1:]]
    built = Plan(
        family="build_cluster",
        reason="the indices are on the device",
        word=tables.word,
        constants=(),
        grid=(tables.blocks * tables.pieces, 1),
        block=(MAX_THREADS, 1),
        shared_bytes=RUNS_BYTES,
        shape=params.packed(32, fields),
    )
    return built, tables.starts[-1] + 4 * tables.blocks


def _deal(tables: Deal) -> tuple[Plan, int]:
    filled_at = tables.starts[-1] + 4 * tables.chunks * tables.chunks
    fields = [*tables.starts[1:], filled_at]
    built = Plan(
        family="build_two_pass",
        reason="the indices are on the device",
        word=2,
        constants=(tables.chunk,),
        grid=(tables.chunks, 1),
        block=(MAX_THREADS, 1),
        shared_bytes=4 * (WARP + tables.chunk // 32 + 2 * tables.chunks),
        shape=params.packed(64, fields) + params.packed(32, [tables.chunks]),
    )
    return built, filled_at + 4 * tables.chunks
