"""Turns a permutation with structure into a problem that needs no table, or a shorter one."""

from collections import Counter
from collections.abc import Iterator, Sequence

from cuperm._indices.structure import Strided, Structure
from cuperm._layout import VECTOR_BYTES, Layout
from cuperm._planning.hardware import BANKS, WARP
from cuperm._planning.problem import Problem, simplify


def as_copies(
    x: Layout, y: Layout, axis: int, views: Sequence[Strided]
) -> Iterator[tuple[Problem, int, int]]:
    """A copy for each view, and the bytes past x's and y's addresses at which it starts."""
    done = 0
    for view in views:
        dense, stride = [], 1
        for extent, _ in view.axes:
            dense.append((extent, stride))
            stride *= extent
        copy = simplify(_viewed(x, axis, view), _viewed(y, axis, Strided(done, (*dense,))), None)
        yield copy, view.first * x.strides[axis], done * y.strides[axis]
        done += view.length


def in_runs(x: Layout, y: Layout, axis: int, run: int) -> Problem:
    """The problem of permuting whole runs of consecutive elements."""
    split = Strided(0, ((x.shape[axis] // run, run), (run, 1)))
    return simplify(_viewed(x, axis, split), _viewed(y, axis, split), axis)


def crowds_banks(structure: Structure, problem: Problem) -> bool:
    """Whether bank conflicts would hold up a staged row, as a bit reversal's do.

    On an H100, shared memory keeps up with DRAM as long as a warp's gather takes fewer than four
    wavefronts for each byte of a word.
    """
    word = problem.word
    if len(structure.views) != 1 or problem.slice_bytes != word:
        return False
    addresses = {
        structure.views[0].index_at(lane * VECTOR_BYTES // word) * word // 4 for lane in range(WARP)
    }
    return max(Counter(each % BANKS for each in addresses).values()) >= 4 * word


def _viewed(array: Layout, axis: int, view: Strided) -> Layout:
    """The array with `axis` replaced by the view's axes, in their order."""
    step = array.strides[axis]
    extents, strides = zip(*((extent, stride * step) for extent, stride in view.axes), strict=True)
    return Layout(
        (*array.shape[:axis], *extents, *array.shape[axis + 1 :]),
        (*array.strides[:axis], *strides, *array.strides[axis + 1 :]),
        array.itemsize,
        (array.misalignment + view.first * step) % VECTOR_BYTES,
    )
