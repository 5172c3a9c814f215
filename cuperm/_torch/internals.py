"""Every use of torch's private interface. tests/test_torch_internals.py pins what each one does."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.autograd import forward_ad


def public_current_stream(device: int) -> int:
    return int(torch.cuda.current_stream(device).cuda_stream)


# The public way builds a Stream object, which costs as much as a launch.
current_stream: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", public_current_stream
)

_PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_is_jit_tracing = torch._C._is_tracing
_dispatch_modes = torch._C._len_torch_dispatch_stack
_has_function_mode = torch._C._is_torch_function_mode_enabled
_is_included = torch._C._dispatch_tls_is_dispatch_key_included
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch  # where torch.export's tracer sits
_transforms_are_active = torch._C._are_functorch_transforms_active


def is_plain(x: Tensor) -> bool:
    """Whether x is just memory, with nothing watching that would miss a direct launch."""
    return not (
        type(x) not in _PLAIN_TYPES
        or forward_ad._current_level >= 0
        or _is_jit_tracing()
        or _dispatch_modes()
        or (_has_function_mode() and _is_included(_PRE_DISPATCH))
        or _transforms_are_active()
    )
