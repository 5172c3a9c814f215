"""Compares the tables for long rows that are built on the device with those that NumPy builds.

Atomics decide the order of the runs and of the words in them, so the bytes may differ. The
permutation that a table represents must not differ, nor the properties that its speed depends on.
"""

import numpy as np
import pytest
import torch

from cuperm._backends.torch import tensors
from cuperm._commands.cases import DeviceIndexCase, PermutationCase
from cuperm._ops.copy import Transpose
from cuperm._planning.kernels import build_tables
from cuperm._planning.kernels.device_indices import IndexReader
from cuperm._planning.program import Program, X, Y
from cuperm._planning.tables.cluster import NOT_SENT, RECEIVER, SOURCE
from cuperm._planning.tables.two_pass import ITEMS_PER_LOAD
from cuperm._runtime.binding import Binder
from tests.gpus import CRAMPED, CRAMPED_CLUSTERS, H100
from tests.helpers import WILD

pytestmark = pytest.mark.parametrize(
    "device", [pytest.param("cuda", marks=pytest.mark.gpu), "simulated"], indirect=True
)


def built(tables, targets, device):
    config, nbytes = build_tables.for_long_rows(tables, H100)
    program, library = Program(), tensors.library
    reader = IndexReader("PermuteIndices", "i64", 8, len(targets))
    program.run.launch(reader.as_lookup_of(config), X, Y)
    arrays = torch.tensor(targets, device=device), torch.zeros(nbytes, device=device).byte()
    ((*_, index, _), x, _), (_, y, _) = map(library.describe, arrays)
    binder = Binder(program, Transpose(()), library, library.device(index))
    run, sizes = binder.bind(["x", "y"], is_fresh=True)
    run(sizes, 0, (x, y))
    return arrays[1].cpu().numpy()


def planned(device, word, length, small):
    gpu, length = (H100, length) if device == "cuda" else (small, 21_003 // word)
    case = DeviceIndexCase((1000, length), word, -1, "permute", (length,))
    return case.program(gpu).launches[-1].config.tables


def sections(table, tables, *dtypes):
    starts = (0, *tables.sections.values())
    ends = (*starts[1:], len(table))
    return [table[a:b].view(dtype) for a, b, dtype in zip(starts, ends, dtypes, strict=True)]


def decode_cluster(tables, table):
    """Each word's source, the banks that each warp gathers from, and the bytes per receiver."""
    gathers, sends, addresses, totals = sections(table, tables, "u2", "u2", "u4", "u4")
    vector, addresses = (
        16 // tables.word,
        addresses[: tables.blocks * tables.pieces * tables.vectors],
    )
    sends = sends[: len(addresses) * vector] if vector > 1 else addresses % RECEIVER // SOURCE
    sent = np.flatnonzero(addresses != NOT_SENT)
    sends = sends.reshape(-1, vector)[sent].astype(np.int64)
    sender, piece = np.divmod(sent // tables.vectors, tables.pieces)
    inboxes = np.full((tables.blocks, tables.inbox_bytes // 16, vector), -1)
    in_inbox = addresses[sent] // RECEIVER, addresses[sent] % SOURCE // 16
    inboxes[in_inbox] = (sender * tables.chunk + piece * tables.piece)[:, None] + sends
    receivers = np.arange(tables.length) // tables.chunk
    sources = inboxes.reshape(tables.blocks, -1)[receivers, gathers[: tables.length]]
    banks = sends * (tables.word // tables.rows) // 4 % 32
    return sources, np.sort((sent - sent % 32)[:, None] + banks, 0), totals


def decode_two_pass(tables, table):
    """The source of each word of y, and the head flags of the runs."""
    gathers, sends, heads, bases, shifts = sections(table, tables, "u2", "u2", "u1", "i4", "i4")
    at, span = np.arange(tables.length), ITEMS_PER_LOAD * 32
    starts_run = np.unpackbits(heads, bitorder="little")[: tables.chunks * tables.chunk]
    runs = bases[at // span] + starts_run.reshape(-1, span).cumsum(1, np.int64).ravel()[at]
    sends = sends[: len(starts_run)].reshape(-1, 32, ITEMS_PER_LOAD).swapaxes(1, 2).ravel()
    origins, intermediate = at - at % tables.chunk, np.full(tables.length, -1)
    intermediate[at - origins + shifts[runs]] = origins + sends[at]
    return intermediate[origins + gathers[at]], starts_run


@pytest.mark.parametrize("kind", ["random", "nearly roll"])
@pytest.mark.parametrize(
    ("word", "length", "small", "decode"),
    [
        *((word, 600_001 // word, CRAMPED_CLUSTERS, decode_cluster) for word in (1, 2, 4, 8, 16)),
        *((word, 3_000_001, CRAMPED, decode_two_pass) for word in (1, 4)),
    ],
)
def test_the_device_builds_what_numpy_does(device, word, length, small, decode, kind):
    tables = planned(device, word, length, small)
    indices = PermutationCase((tables.length,), word, indices=kind).reordering().indices
    ours = decode(tables, built(tables, indices.argsort(), device))
    assert np.array_equal(ours[0], indices)
    for got, wanted in zip(ours, decode(tables, tables.build(indices)), strict=True):
        assert np.array_equal(got, wanted)


@pytest.mark.parametrize("wild", [WILD, [0], [5, -5]], ids=len)
def test_invalid_indices_never_overfill_an_inbox(device, wild):
    tables = planned(device, 4, 150_001, CRAMPED_CLUSTERS)
    table = built(tables, np.resize(wild, tables.length), device)
    gathers, _, addresses, totals = sections(table, tables, "u2", "u2", "u4", "u4")
    sent = addresses[addresses != NOT_SENT]
    assert np.array_equal(16 * np.bincount(sent // RECEIVER, minlength=tables.blocks), totals)
    assert max(4 * int(gathers.max()), (sent % SOURCE).max()) < tables.inbox_bytes
