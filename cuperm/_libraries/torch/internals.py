"""torch's private interface. tests/test_torch_internals.py pins what each use of it does."""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import cache
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._functorch.utils import enable_single_level_autograd_function
from torch.autograd import forward_ad


def public_current_stream(device: int) -> int:
    return int(torch.cuda.current_stream(device).cuda_stream)


# The public way builds a Stream object, which costs as much as a launch.
current_stream: Callable[[int], int] = getattr(
    torch._C, "_cuda_getCurrentRawStream", public_current_stream
)

# Such a gradient, from `is_grads_batched`, passes `is_plain` but has no memory.
is_batched_gradient = torch._C._functorch.is_legacy_batchedtensor

# Autograd's stand-in for zeros, which has no memory either
is_zero_tensor = Tensor._is_zerotensor

has_storage = torch._C._has_storage  # which torch.func's wrappers have not

increment_version = torch._C._increment_version  # of each tensor in a tuple

is_autocasting = torch._C._is_any_autocast_enabled
share_storage = torch._C._is_alias_of  # type: ignore[attr-defined]


def has_saving_hooks() -> bool:
    """Whether something, such as a checkpoint, is told of each tensor that autograd saves."""
    return torch._C._autograd._top_saved_tensors_default_hooks(False) is not None


PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_is_jit_tracing = torch._C._is_tracing
_dispatch_modes = torch._C._len_torch_dispatch_stack
_has_function_mode = torch._C._is_torch_function_mode_enabled
_is_included = torch._C._dispatch_tls_is_dispatch_key_included
_PRE_DISPATCH = torch._C.DispatchKey.PreDispatch  # where torch.export's tracer sits
_transforms_are_active = torch._C._are_functorch_transforms_active


def is_plain(x: Tensor) -> bool:
    """Whether x is just memory, with nothing watching that would miss a direct launch."""
    return not (
        type(x) not in PLAIN_TYPES
        or forward_ad._current_level >= 0
        or _is_jit_tracing()
        or _dispatch_modes()
        or (_has_function_mode() and _is_included(_PRE_DISPATCH))
        or _transforms_are_active()
    )


@cache
def allocator(index: int) -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]:
    """What makes tensors on a GPU, if it can as compiled code does: without the dispatcher."""

    def public(shape: tuple[int, ...], _: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=torch.device("cuda", index))

    direct = getattr(torch._C._dynamo.guards, "_empty_strided_cuda", public)
    if torch.cuda.device_count() == 1:
        return direct
    current_device = torch._C._cuda_getDevice
    return lambda *how: (direct if current_device() == index else public)(*how)


def may_be_warming_up_graph() -> bool:
    """False if torch.compile's reduce-overhead mode is not in use."""
    return "torch._inductor.cudagraph_trees" in sys.modules


def single_level_apply(function: Any) -> Callable[..., Tensor]:
    """An autograd function's `apply`, less the Python around it, which costs more than a launch.

    Like a native kernel it serves one level of torch.func's transforms, and passes the call on to
    those below. Under a transform it must be called `within_operator`.
    """
    return super(torch.autograd.Function, function).apply  # type: ignore[no-any-return]


within_operator = enable_single_level_autograd_function
unwrapped = torch._C._functorch.unwrap_if_dead  # for a tensor that has outlived its transform


class GradModes(NamedTuple):
    backward: bool
    forward: bool


def grad_modes() -> GradModes:
    return GradModes(torch.is_grad_enabled(), torch._C._is_fwd_grad_enabled())


def may_need_derivative(x: Tensor) -> bool:
    if (x.requires_grad and torch.is_grad_enabled()) or not is_plain(x):
        return True
    # A compiled graph enters a dual level without telling `forward_ad`.
    return forward_ad.unpack_dual(x, level=0).tangent is not None


def forward_mode_enabled() -> Any:
    return forward_ad._set_fwd_grad_enabled(True)


@contextmanager
def below_autograd(modes: GradModes) -> Iterator[None]:
    """Skips this level's autograd. The levels below need the modes that `forward` switches off."""
    with (
        torch.set_grad_enabled(modes.backward),
        forward_ad._set_fwd_grad_enabled(modes.forward),
        torch._C._AutoDispatchBelowAutograd(),
    ):
        yield
