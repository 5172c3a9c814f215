"""Configures kernels/rows.cu for device indices that differ along some axes and not along others.

per_row.cu would read and check a wide index for every word. Here, build_plain.cu narrows each row
of indices once, to a section of a table, and a tile stacks rows that share a section. The constants
are estimates from the bytes that each way moves.
"""

from dataclasses import replace
from math import prod
from typing import NamedTuple

from cuperm._layout import SECTOR, VECTOR_BYTES
from cuperm._planning.hardware import Gpu
from cuperm._planning.kernels import build_tables, rows
from cuperm._planning.problem import Axis, Problem
from cuperm._planning.program import KernelConfig
from cuperm._planning.select import fills_gpu
from cuperm._planning.tables import index_type

# By the size of a word, the rows that must share a section. With wider words, per_row.cu is bound
# by the data and not by the indices.
SHARING_ROWS = {1: 8, 2: 8, 4: 16}
WORDS_PER_SM = 24_576  # with fewer, the table's launch costs more than it saves
TILE_BYTES = 2048  # the least that a tile must be able to stack
RUN_BYTES = 256  # the shortest rows that DRAM serves well when a tile's rows lie far apart
TABLE_BYTES_PER_INDEX = 16  # a short section is mostly padding


class Plan(NamedTuple):
    building: KernelConfig
    table_bytes: int
    moving: KernelConfig


def plan(problem: Problem, gpu: Gpu) -> Plan | None:
    """Returns None unless a table pays. The problem's z strides lead to the rows of indices."""
    stacked = _stacked(problem) if _pays(problem, gpu) else None
    if not stacked:
        return None
    batch, sections = [stacked], 1
    for axis in problem.batch:  # the z offset of a row becomes the number of its section
        if axis.z_stride:
            batch.append(replace(axis, z_stride=sections))
            sections *= axis.extent
        elif axis is not stacked:
            batch.append(axis)
    moving = rows.plan(replace(problem, batch=tuple(batch)), gpu)
    if not (moving and fills_gpu(moving, gpu)):
        return None
    length, entry = problem.permuted.extent, index_type(problem.x_extent, bool(problem.stats))
    varying = [axis for axis in problem.batch if axis.z_stride]
    building, nbytes = build_tables.sectioned(length, entry.itemsize, varying)
    if nbytes > TABLE_BYTES_PER_INDEX * length * sections:
        return None
    lookup = f"Sectioned<{entry.kind}{8 * entry.itemsize}>"
    return Plan(building, nbytes, moving.with_lookup(lookup))


def _pays(problem: Problem, gpu: Gpu) -> bool:
    sharing = prod(axis.extent for axis in problem.batch if not axis.z_stride)
    return (
        not problem.scatters
        and problem.word in SHARING_ROWS
        and sharing >= SHARING_ROWS[problem.word]
        # If a take drops most of a row, loading that row is the cost either way.
        and 2 * problem.row_bytes >= problem.x_row_bytes >= 2 * VECTOR_BYTES
        and problem.rows * problem.row_bytes >= gpu.multiprocessors * WORDS_PER_SM * problem.word
    )


def _stacked(problem: Problem) -> Axis | None:
    """The innermost axis along which rows share their indices and make a good tile."""
    run = RUN_BYTES if problem.row_bytes % SECTOR == 0 else 2 * RUN_BYTES
    axes = problem.batch if problem.row_bytes >= run else problem.batch[:1]
    suited = (a for a in axes if not a.z_stride and a.extent * problem.row_bytes >= TILE_BYTES)
    return next(suited, None)
