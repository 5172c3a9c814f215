"""Comparisons of extents that a compiler may know only once the data are there."""

from collections.abc import Sequence
from typing import Any

from cuperm._dynamo import is_compiling


def is_known(condition: Any) -> bool:
    """False if it depends on the data."""
    if not _may_be_symbolic(condition):
        return bool(condition)
    from torch.fx.experimental.symbolic_shapes import guard_or_false

    return guard_or_false(condition)


def must_equal(a: Any, b: Any) -> bool:
    """False if they are known to differ. If only the data can tell, the compiled code checks."""
    if not _may_be_symbolic(differ := a != b):
        return not differ
    if is_known(differ):
        return False
    import torch

    torch._check(a == b)
    return True


def must_be_alike(a: Sequence[Any], b: Sequence[Any]) -> bool:
    return len(a) == len(b) and all(must_equal(m, n) for m, n in zip(a, b, strict=True))


def must_broadcast(n: Any, extent: Any) -> bool:
    """As in torch, an `n` that depends on the data is taken not to be 1."""
    return is_known(n == 1) or must_equal(n, extent)


def _may_be_symbolic(condition: Any) -> bool:
    return is_compiling() or type(condition).__name__ == "SymBool"
