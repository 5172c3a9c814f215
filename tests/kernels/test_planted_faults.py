"""The CPU tests catch an off-by-one or a missing barrier in each family, and executor faults."""

from dataclasses import replace

import pytest
import torch

from cuperm._commands.cases import (
    ChainCase,
    DeviceIndexCase,
    IndexMapCase,
    PermutationCase,
    ScatterCase,
    ScatterGradientCase,
    TransposeCase,
)
from cuperm._ops.op import Calls, Op
from cuperm._planning.builders import build_program
from cuperm._runtime import executor, source
from tests.cpu_cuda import fault
from tests.cpu_cuda.device import KernelError
from tests.gpus import CRAMPED, CRAMPED_CLUSTERS, H100, TINY
from tests.helpers import shuffled

ROWS = PermutationCase((301, 63), 4), TINY
TILES = TransposeCase((2, 72, 80), 4, axes=(0, 2, 1)), TINY
PACKED = (
    TransposeCase((2, 256, 141), 1, axes=(0, 2, 1), view="padded"),
    replace(H100, multiprocessors=4),
)
MANY_AXES = TransposeCase((5, 6, 7, 90), 4, axes=(3, 2, 1, 0)), TINY
UNALIGNED = TransposeCase((3, 131, 135), 4, axes=(0, 2, 1)), TINY
BOXES = TransposeCase((3, 1001, 77), 1, axes=(0, 2, 1)), TINY
SLICES = PermutationCase((5, 515), 4, axis=0), TINY
MIRRORED = PermutationCase((2, 70_001), 2, indices="reverse"), TINY
GATHER = PermutationCase((3, 255), 4, view="stepped"), TINY
TABULATE = PermutationCase((100, 256), 2, function="Permute.inverse"), TINY
CLUSTER = PermutationCase((5, 5251), 4), CRAMPED_CLUSTERS
TWO_INBOXES = PermutationCase((5, 120_001), 2), TINY
PAIRS = PermutationCase((5, 21_001), 1), CRAMPED_CLUSTERS
LONG_CHUNKS = PermutationCase((3, 100_000), 4), TINY
# With this L2, a local sort starts early.
TWO_PASS = PermutationCase((5, 5251), 4), replace(CRAMPED, l2_bytes=2**20)
COLUMNS = IndexMapCase((3, 70_001), 4, -1, "sorted 60001", out="offset"), TINY
SPARSE = IndexMapCase((2, 70_000), 4, -1, "sorted 999", adjoint=True), TINY
SUMS = IndexMapCase((5, 128), "float32", 0, "skewed 90", adjoint=True), TINY
STAGED_SUMS = IndexMapCase((21, 100), "float32", -1, "skewed 400", adjoint=True), TINY

PER_ROW = DeviceIndexCase((2, 12_289), 4, -1, "permute", (2, 12_289), out="x"), TINY
IN_PIECES = DeviceIndexCase((2, 6000), 4, -1, "permute", (2, 6000)), CRAMPED
SCATTERED = DeviceIndexCase((2, 6000), 4, -1, "inverse", (2, 6000)), CRAMPED
SLABS = DeviceIndexCase((40, 600), 4, 0, "take", (400,)), TINY
SAMPLED = DeviceIndexCase((900, 64), 4, 0, "take", (7300,), indices="stretched", check=True), TINY
BUILT_CLUSTER = DeviceIndexCase((8, 5251), 4, -1, "permute", (5251,)), CRAMPED_CLUSTERS
BUILT_TWO_PASS = DeviceIndexCase((16, 5251), 4, -1, "permute", (5251,)), CRAMPED
TAKEN = (
    DeviceIndexCase((41, 50), "float32", -1, "take", (90,), indices="skewed", adjoint=True),
    TINY,
)
CHECKED = DeviceIndexCase((3, 100), 4, -1, "permute", (3, 100), check=True), TINY
ASSERTED, ASSERTED_ROWS, ASSERTED_SCATTER = (
    (DeviceIndexCase((3, n), 4, -1, function, index_shape, check="assert"), TINY)
    for n, function, index_shape in [
        (300, "permute", (300,)),
        (1001, "permute", (3, 1001)),
        (1001, "inverse", (3, 1001)),
    ]
)
SORTED_WHOLE, SORTED_IN_PASSES, SORTED_ALREADY = (
    (ScatterCase((n,), "float32", 0, (n,), 300, indices=kind, weights="float32"), H100)
    for n, kind in ((2200, "skewed"), (36_000, "skewed"), (9000, "sorted skewed"))
)
MESSAGES = ScatterCase((50, 8), "float32", 0, (300,), 40, source=True), TINY
OWN_ROWS, OWN_LONG_ROWS = (
    (
        ScatterCase(
            (7, n), "float32", 1, (7, n), size, function="scatter_along_axis", indices=kind
        ),
        TINY,
    )
    for n, size, kind in ((300, 300, "random"), (2200, 9, "skewed"))
)
CLAIMING, CLAIMED = (
    (
        ScatterCase((n, 4), "float32", 0, (n,), 9000, reduce="last", into=True, indices="skewed"),
        TINY,
    )
    for n in (600, 1500)
)
DOTS = ScatterGradientCase((3, 1024), "float32", 0, (3,), 2, weights="float32", of="weights"), TINY

PICKED = ChainCase((2, 131, 129), 4, (("shuffle", 1), ("shuffle", 2))), TINY
SECTIONS = ChainCase((2, 90, 200), "float32", (("cat", 1, (("shuffle", 2),)),)), TINY
PADDED = ChainCase((3, 301), "float32", (("pad", 1, 3, 3, "edge"),), adjoint=True), TINY
FRAGMENTS = replace(SECTIONS[0], adjoint=True), TINY

OFF_BY_ONE = [
    ("segment_sum_runs", PADDED, "first + k < params.size) to", "first + k <= params.size) to"),
    ("rows", PICKED, "picked[k] >= 0) loaded", "picked[k] > 0) loaded"),
    ("rows", SECTIONS, "(length + TABLE_PADDING)", "(length + TABLE_PADDING + 8)"),
    (
        "segment_sum_rows",
        FRAGMENTS,
        "i < rows * tile.run_vectors.value; i += tile.width",
        "i + 1 < rows * tile.run_vectors.value; i += tile.width",
    ),
    ("columns", COLUMNS, "first + k < params.row_words) to", "first + k <= params.row_words) to"),
    ("columns", SPARSE, "((1u << k) - 1)", "((2u << k) - 1)"),
    ("segment_sum", SUMS, "unit < end;", "unit + 1 < end;"),
    ("segment_sum_rows", STAGED_SUMS, "word + VECTOR <= words", "word + VECTOR < words"),
    ("rows", ROWS, "if (thread < ends", "if (thread + 1 < ends"),
    ("rows", ROWS, "offset + bytes <= end", "offset + bytes <= end + 16"),
    ("tiles", TILES, "(Int)i < group", "(Int)i <= group"),
    ("tiles", UNALIGNED, "(within < row_bytes)", "(within + WORD < row_bytes)"),
    ("tiles", UNALIGNED, "x_span.contains(from, 16)", "x_span.contains(from, WORD)"),
    ("boxes", BOXES, "if (word < stop)", "if (word + 1 < stop)"),
    ("boxes", BOXES, "params.line_reads - box.in_line", "params.line_reads - box.in_line + 1"),
    ("boxes", BOXES, "params.interior.contains(box.from, 0)", "true"),
    ("boxes", BOXES, "next(params.own_words, SECTOR)", "next(params.own_words - 1, SECTOR)"),
    ("scatter_rows", TAKEN, "(u32)(at + k) < count", "(u32)(at + k) < count - 1"),
    ("scatter_rows", TAKEN, "store_if(row + k < rows", "store_if(row + k <= rows"),
    ("slices", SLICES, "{0, params.slice_bytes}", "{0, params.slice_bytes + WORD}"),
    ("slices", MIRRORED, "misalignment + MIRRORED - 16", "misalignment - 16"),
    ("gather", GATHER, "threads, params.vectors - 1)", "threads, params.vectors - 2)"),
    ("build_plain", TABULATE, "thread >= params.count)", "thread >= params.count - 1)"),
    ("per_row", PER_ROW, "first + round < end", "first + round + 1 < end"),
    ("per_row", IN_PIECES, "items[k] < start +", "items[k] <= start +"),
    ("per_row", SCATTERED, "target < end - begin)", "target < end - begin - 1)"),
    ("slices", SLABS, "within[item] >= params.slice_bytes", "within[item] > params.slice_bytes"),
    ("slices", SAMPLED, "+ slice - part)", "+ slice - part + (part > 9))"),
    ("build_cluster", BUILT_CLUSTER, "(b < bank_of(word))", "(b <= bank_of(word))"),
    ("build_two_pass", BUILT_TWO_PASS, "runs_before - 1", "runs_before"),
    ("sort", SORTED_WHOLE, "(1u << lane) - 1", "(2u << lane) - 1"),
    ("sort", SORTED_IN_PASSES, "back <= block % BAND", "back < block % BAND"),
    ("sort", SORTED_IN_PASSES, "band < block / BAND", "band <= block / BAND"),
    ("sort", SORTED_ALREADY, "begin + before >= 0", "begin + before >= -1"),
    ("segments", SORTED_WHOLE, "key_at(middle) < key", "key_at(middle) <= key"),
    ("segments", SORTED_WHOLE, "chunk.number + 1 == whole", "chunk.number == whole"),
    ("scatter", SORTED_WHOLE, "min(first + CHUNK,", "min(first + CHUNK - 1,"),
    ("scatter", SORTED_WHOLE, "column(c))] = 0;", "column(c))] = -1;"),
    ("scatter_finish", SORTED_WHOLE, "column)) + 1 < count", "column)) < count"),
    (
        "sorted_terms",
        MESSAGES,
        "first + k * WARP < params.terms",
        "first + k * WARP + 1 < params.terms",
    ),
    ("scatter_per_row", OWN_LONG_ROWS, "rank >= CHUNK", "rank + 1 >= CHUNK"),
    ("scatter_per_row", OWN_LONG_ROWS, "chunks % CHUNK == 0", "chunks % CHUNK == 1"),
    ("claim", CLAIMED, "term < params.begin", "term <= params.begin - 2"),
    ("pairs", CLAIMING, "term < params.claims.terms;", "term < params.claims.terms - 1;"),
    ("products", DOTS, "w < team / WARP", "w + 1 < team / WARP"),
    ("validate", CHECKED, "count - 1), params.axes)", "count), params.axes)"),
    ("gather", ASSERTED, "first + k * threads < length)", "first + k * threads <= length)"),
    (
        "per_row",
        ASSERTED_ROWS,
        ".row * tile.row_words, params",
        ".row * (tile.row_words - 1), params",
    ),
    ("cluster", CLUSTER, "params.length - start)", "params.length - start + 1)"),
    ("cluster", LONG_CHUNKS, "__syncthreads();", ""),
    ("cluster", PAIRS, "words) == head;", "words) >= head;"),
    ("tiles", PACKED, "a.has(cell.other + row)", "a.has(cell.other)"),
    ("two_pass", TWO_PASS, "first + word < words", "first + word <= words"),
    (
        "two_pass",
        TWO_PASS,
        "partitioned, params.chunks.value)",
        "partitioned, params.chunks.value - 1)",
    ),
]

# The last line of each text is the barrier that is removed.
BARRIERS = [
    ("segment_sum_rows", STAGED_SUMS, "if (phase != 1) __syncthreads();"),
    ("segment_sum_rows", STAGED_SUMS, "if (phase == 0) wait_for_copies();"),
    ("segment_sum_rows", STAGED_SUMS, "tile.row_words);\n  }\n  __syncthreads();"),
    ("rows", ROWS, "__syncthreads();"),
    ("rows", ROWS, "  wait_for_copies();"),
    ("tiles", TILES, "wait_for_copies();\n  __syncthreads();"),
    ("boxes", BOXES, "wait_for_copies();\n  __syncthreads();"),
    ("scatter_rows", TAKEN, "wait_for_copies();\n  __syncthreads();"),
    ("scatter_per_row", OWN_ROWS, "u32 state = states[target];\n      __syncwarp();"),
    ("scatter_per_row", OWN_ROWS, "half = target % 2 * 16;\n      __syncwarp();"),
    ("segments", SORTED_IN_PASSES, ">> 16);\n  }\n  __syncthreads();"),
    ("pairs", CLAIMING, "table[slot] = 0;\n      __syncthreads();"),
    ("pairs", CLAIMING, "claims.claim(term);\n      __syncthreads();"),
    ("products", DOTS, "*of_warps = dot;\n      __syncthreads();"),
    ("tiles", MANY_AXES, "    __syncthreads();"),
    ("per_row", PER_ROW, "wait_for_copies();\n    __syncthreads();"),
    ("per_row", IN_PIECES, "if (start > 0) {\n        __syncthreads();"),
    ("per_row", IN_PIECES, "wait_for_copies();\n      __syncthreads();"),
    ("per_row", SCATTERED, "set(target);\n        }\n      }\n    }\n    __syncthreads();"),
    ("per_row", ASSERTED_SCATTER, "seen.clear(end - begin);\n      __syncthreads();"),
    ("gather", ASSERTED, "seen.clear(length);\n  __syncthreads();"),
    ("build_cluster", BUILT_CLUSTER, "% BANKS] = 0;\n  __syncthreads();"),
    ("build_cluster", BUILT_CLUSTER, "(u16)rank};\n  }\n  __syncthreads();"),
    ("build_cluster", BUILT_CLUSTER, "NOT_SENT;\n    }\n  }\n  __syncthreads();"),
    ("build_two_pass", BUILT_TWO_PASS, "heads[i] = 0;\n  __syncthreads();"),
    ("build_two_pass", BUILT_TWO_PASS, "/ CHUNK, 1);\n  __syncthreads();"),
    ("sort", SORTED_WHOLE, "ranks[k] + 1;\n    }\n    __syncthreads();"),
    ("sort", SORTED_WHOLE, "= run.start;\n    __syncthreads();"),
    ("sort", SORTED_WHOLE, "totals[warp] = sum;\n  __syncthreads();"),
    ("sort", SORTED_WHOLE, "sorter.sort(items, by);\n      __syncthreads();"),
    ("sort", SORTED_IN_PASSES, "ITEMS * threads);\n      __syncthreads();"),
    *(
        ("cluster", call, wait)
        for call in (CLUSTER, TWO_INBOXES)
        for wait in (
            "cluster_wait();  // until this round's inbox is free in every block",
            "if (received_bytes) received[round % INBOXES].wait(round / INBOXES);",
        )
    ),
    ("two_pass", TWO_PASS, "take_ticket(counters);\n  __syncthreads();"),
    ("two_pass", TWO_PASS, "params.chunks.value);\n    __syncthreads();"),
    ("two_pass", TWO_PASS, "wait_for_copies();\n    __syncthreads();"),
    ("two_pass", TWO_PASS, "if (done == 0) __syncthreads();"),
    ("two_pass", TWO_PASS, "vector.word[k]);\n        }\n      }\n    }\n  }\n  __syncthreads();"),
]

FAULTS = OFF_BY_ONE + [(*where, text, text.rpartition("\n")[0]) for *where, text in BARRIERS]


@pytest.mark.parametrize(("family", "call", "right", "wrong"), FAULTS)
def test_a_planted_fault_is_caught(programs, family, call, right, wrong):
    case, gpu = call
    sound = source.family_source(family)
    assert right in sound

    def plant(text):
        return text.replace(right, wrong) if text == sound else text

    assert fault(programs.edited(plant), case, gpu)


def test_without_a_fault_those_calls_are_right(programs):
    calls = list(dict.fromkeys(call for _, call, *_ in FAULTS))
    programs.build(kernel for case, gpu in calls for kernel in case.kernels(gpu))
    assert [fault(programs, *call) for call in calls] == [None] * len(calls)


@pytest.mark.usefixtures("simulated")
def test_a_cache_key_that_forgets_alignment_is_caught(monkeypatch):
    class Forgetful(Calls):
        def get(self, key):
            alike = (k for k in self if k[1][:-1] == key[1][:-1])
            return next((self[k] for k in alike), None)

    monkeypatch.setattr(Op, "calls", Forgetful())
    p, memory = shuffled(48), torch.zeros(900 * 48 + 1, dtype=torch.int16)
    p(memory[:-1].view(900, 48))
    with pytest.raises(KernelError, match="misaligned"):
        p(memory[1:].view(900, 48))


def test_a_forgotten_copy_back_is_caught(programs, monkeypatch):
    def forgetful(*how):
        program = build_program(*how)
        del program.run.launches[1:]
        return program

    case = PermutationCase((9, 64), 4, out="shifted")
    assert fault(programs, case, TINY) is None
    monkeypatch.setattr(executor, "build_program", forgetful)
    assert fault(programs, case, TINY)
