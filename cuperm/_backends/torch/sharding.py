"""DTensors, reordered shard by shard."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cuperm._dynamo import is_imported
from cuperm._ops import rules
from cuperm._ops.op import Op


def is_dtensor(x: object) -> bool:
    if not is_imported("torch.distributed.tensor"):
        return False
    from torch.distributed.tensor import DTensor

    return isinstance(x, DTensor)


def on_shards(op: Op, x: Any, shape: Any, reorder: Callable[[Tensor], Tensor]) -> Tensor:
    """Applies `reorder` to shards that hold all of the axis. The result is placed as x is."""
    from torch.distributed.tensor import DTensor, Partial, Replicate

    def may_wait(p: Any) -> bool:
        # Sums do not commute with a maximum, and a subclass may hold an unpermuted mask.
        return type(p) is Partial and (not op.sums or p.reduce_op in ("sum", "avg"))

    axis = rules.axis_within(x.ndim, op.axis)
    placed = [Replicate() if p.is_partial() and not may_wait(p) else p for p in x.placements]
    whole = [Replicate() if getattr(p, "dim", None) == axis else p for p in placed]
    # Each term of a pending sum gets the whole gradient.
    of_gradient = [Replicate() if p.is_partial() else p for p in whole]
    local = reorder(x.redistribute(placements=whole).to_local(grad_placements=of_gradient))
    strides = torch.empty(shape, device="meta").stride()
    y = DTensor.from_local(local, x.device_mesh, whole, shape=torch.Size(shape), stride=strides)
    return y.redistribute(placements=placed)
