"""A module's buffer of indices, as checkpoints and loaders leave it."""

from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from cuperm._backends.torch.internals import PLAIN_TYPES, has_storage
from cuperm._backends.torch.sharding import is_dtensor
from cuperm._backends.torch.threads import in_new_thread
from cuperm._dynamo import run_while_tracing
from cuperm._indices.validation import checked_indices, from_floats, has_values

UNFILLED = 2**62  # what it holds until its permutation is known


def checked_checkpoint(loaded: Any, key: str) -> Any:
    """The loaded permutation as int64. Averaging checkpoints turns their indices into floats."""
    whole = values = loaded.full_tensor() if is_dtensor(loaded) else loaded
    if whole.is_floating_point():
        eps = torch.finfo(whole.dtype).eps
        values = from_floats(whole.cpu().double().numpy(force=True), key, whole.dtype, eps)
    indices = checked_indices(values, key)
    return torch.tensor(indices, device=loaded.device) if whole is loaded else loaded.long()


def placed_like(buffer: Any, indices: NDArray[np.int64]) -> Tensor:
    """The indices on the buffer's device, and with its placements if it is a DTensor."""
    values = torch.tensor(indices, device=buffer.device)
    if not is_dtensor(buffer):
        return values
    from torch.distributed.tensor import distribute_tensor

    return distribute_tensor(values, buffer.device_mesh, buffer.placements, src_data_rank=None)


@run_while_tracing
def holds_permutation(buffer: Any) -> bool | None:
    """None if it only stands for a buffer, as a fake or batched tensor does."""
    if is_dtensor(buffer):
        buffer = buffer.full_tensor()
    if not (type(buffer) in PLAIN_TYPES and has_storage(buffer) and has_values(buffer)):
        return None
    if buffer.is_cuda and torch.cuda.is_current_stream_capturing():
        raise RuntimeError(
            "a Permute that was built without values checks its buffer at its first call, which "
            "cannot be captured in a CUDA graph; call it once before the capture"
        )
    if not buffer.is_cpu:
        torch.accelerator.synchronize(buffer.device)
    try:
        in_new_thread(lambda: checked_indices(buffer))  # which no tracer records
    except ValueError:
        return False
    return True
