"""DTensors, reordered shard by shard."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from cuperm._dynamo import is_imported
from cuperm._ops import rules


def is_dtensor(x: object) -> bool:
    if not is_imported("torch.distributed.tensor"):
        return False
    from torch.distributed.tensor import DTensor

    return isinstance(x, DTensor)


def on_shards(x: Any, axis: int, shape: Any, reorder: Callable[[Tensor], Tensor]) -> Tensor:
    """Applies `reorder` to shards that hold all of `axis`. The result is placed as x is."""
    from torch.distributed.tensor import DTensor, Replicate

    axis = rules.axis_within(x.ndim, axis)
    whole = [Replicate() if getattr(p, "dim", None) == axis else p for p in x.placements]
    # Each term of a pending sum gets the whole gradient.
    of_gradient = [Replicate() if p.is_partial() else p for p in whole]
    local = reorder(x.redistribute(placements=whole).to_local(grad_placements=of_gradient))
    strides = torch.empty(shape, device="meta").stride()
    y = DTensor.from_local(local, x.device_mesh, whole, shape=torch.Size(shape), stride=strides)
    return y.redistribute(placements=x.placements)
