"""The one rule for when cuperm takes a call. It depends on no timing and on no earlier call."""

import torch

from cuperm._accelerate import costs
from cuperm._accelerate.work import Copy, Fusion, Indexing, Work
from cuperm._planning.hardware import Gpu

TORCH_VERSION = (int(torch.__version__.split(".")[0]), int(torch.__version__.split(".")[1]))

# The estimates err, so torch's must exceed cuperm's by these factors.
COPY_MARGIN, INDEXING_MARGIN = 1.15, 1.25
# The host's microseconds for a declined call, and what cuperm adds to those
DECLINED_HOST = 20.0
MOVE_HOST, LAST_HOST, SUM_HOST = 10.0, 30.0, 55.0
COMPILED_HOST = 30.0  # for a custom operator, where Inductor would launch its own kernel directly
TIE = 1.05  # Inductor gathers by ascending indices as fast as cuperm does.

# A 16-bit sum is taken from this many indices on, or from fewer where torch sorts them too. On a
# longer axis than LONG_AXIS it also needs LEAST_TERMS for each position, since such an axis is most
# likely a flattened array.
LEAST_INDICES, LEAST_SORTED_INDICES, LONG_AXIS, LEAST_TERMS = 2**15, 2**10, 2**19, 4
EXACT_COUNT = 256  # the largest that bfloat16 reaches by adding ones


def pays(work: Work, gpu: Gpu, is_deterministic: bool) -> bool:
    if isinstance(work, Copy):
        return _saves(work, gpu, is_deterministic)
    if rounds_each_term(work):
        return _takes_16_bit_sum(work, is_deterministic)
    if not _saves(work, gpu, is_deterministic):
        return False
    ordered = work._replace(is_ordered=True)  # which torch's kernels gain more from
    theirs = costs.torch_time(ordered, gpu, TORCH_VERSION, is_deterministic)
    return theirs >= costs.our_time(ordered, gpu)


def pays_compiled(work: Indexing, fusion: Fusion, gpu: Gpu, is_deterministic: bool) -> bool:
    """The same rule against Inductor's kernel, with the cost of splitting that."""
    if rounds_each_term(work, fusion.may_grow):
        return _takes_16_bit_sum(work, is_deterministic)
    (theirs, ours), (theirs_ordered, ours_ordered) = (
        (
            costs.inductor_time(each, fusion, gpu, TORCH_VERSION, is_deterministic),
            costs.our_compiled_time(each, fusion, gpu),
        )
        for each in (work, work._replace(is_ordered=True))
    )
    added = COMPILED_HOST + _host_time(work, is_deterministic and fusion.is_fallback)
    return _is_enough(theirs, ours, added, INDEXING_MARGIN) and TIE * theirs_ordered >= ours_ordered


def would_pay_if_sorted(work: Work, gpu: Gpu) -> bool:
    """Whether a sum would gain from an `Indices`."""
    is_sum = isinstance(work, Indexing) and work.reduce not in ("take", "last") and work.groups == 1
    return is_sum and _saves(work, gpu, False, keeps_sort=True)


def rounds_each_term(work: Work, may_grow: bool = False) -> bool:
    """Whether torch's sum may be so far from the true one that the two must not be mixed."""
    if isinstance(work, Copy) or work.operator == "embedding":
        return False
    is_16_bit_sum = work.is_float and work.itemsize == 2 and work.reduce in ("sum", "mean")
    return is_16_bit_sum and (may_grow or work.length > EXACT_COUNT)


def _takes_16_bit_sum(work: Indexing, is_deterministic: bool) -> bool:
    """A mean divides a wide sum by a narrow count, so nothing here may depend on the width."""
    if is_deterministic:
        return work.outer_groups * work.length >= LEAST_SORTED_INDICES
    if work.size > LONG_AXIS and work.length < LEAST_TERMS * work.size:
        return False
    # Axes before the indexed one could be features too, so they count only if no mean is likely.
    rows = work.outer_groups if work.length <= work.size <= LEAST_TERMS * work.length else 1
    return rows * work.length >= LEAST_INDICES


def _saves(work: Work, gpu: Gpu, is_deterministic: bool, keeps_sort: bool = False) -> bool:
    theirs = costs.torch_time(work, gpu, TORCH_VERSION, is_deterministic)
    ours, added = costs.our_time(work, gpu, keeps_sort), _host_time(work, is_deterministic)
    margin = COPY_MARGIN if isinstance(work, Copy) else INDEXING_MARGIN
    return _is_enough(theirs, ours, added, margin)


def _is_enough(theirs: float, ours: float, added: float, margin: float) -> bool:
    # The last bound keeps the host from setting the pace where the GPU did before.
    return theirs >= max(margin * ours, ours + added, DECLINED_HOST + added)


def _host_time(work: Work, is_deterministic: bool) -> float:
    if isinstance(work, Copy) or work.reduce == "take":
        return MOVE_HOST
    if costs.torch_sorts(work, is_deterministic):  # which takes the host longer than cuperm does
        return 0.0
    if work.reduce == "last":
        return LAST_HOST
    return SUM_HOST * (2 if work.reduce == "mean" else 1) + LAST_HOST * work.excludes_self
