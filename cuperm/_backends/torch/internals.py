"""torch's private interface. Where a name is missing, a slower public way stands in for it.

tests/torch/test_internals.py pins what each use does, with the names and without them.
"""

import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from functools import cache
from pkgutil import resolve_name
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling


def _private(name: str, stand_in: Any = None) -> Any:
    """`name` is a module of torch, a colon, and an attribute."""
    try:
        return resolve_name(f"torch.{name}")
    except (ImportError, AttributeError):
        return stand_in


def public_current_stream(device: int) -> int:
    return int(torch.cuda.current_stream(device).cuda_stream)


def _shows_storage(x: Tensor) -> bool:
    try:
        x.untyped_storage()
    except RuntimeError:
        return False
    return True


def _hides_address(x: Tensor) -> bool:
    if type(x) not in PLAIN_TYPES or not _shows_storage(x):
        return False
    try:
        x.untyped_storage().data_ptr()
    except RuntimeError:
        return True
    return False


@contextmanager
def _public_forward_mode(is_on: bool) -> Iterator[None]:
    """Turns forward mode on by leaving inference mode, which enables both kinds of derivative."""
    backward = torch.is_grad_enabled()
    with torch.inference_mode(False) if is_on else nullcontext(), torch.set_grad_enabled(backward):
        yield


def _perhaps(*_: object) -> bool:
    """Stands in for a predicate whose safe answer is yes."""
    return True


# The public way builds a Stream object, which costs as much as a launch.
current_stream: Callable[[int], int] = _private(
    "_C:_cuda_getCurrentRawStream", public_current_stream
)

# Such a gradient, from `is_grads_batched`, passes `is_plain` but has no memory.
is_batched_gradient = _private("_C:_functorch.is_legacy_batchedtensor", _perhaps)

# Autograd's stand-in for zeros, which has no memory either
is_zero_tensor = _private("_tensor:Tensor._is_zerotensor", _hides_address)

has_storage = _private("_C:_has_storage", _shows_storage)  # torch.func's wrappers have none

# It takes a tuple of tensors.
increment_version = _private("_C:_increment_version", torch.autograd.graph.increment_version)

is_autocasting = _private("_C:_is_any_autocast_enabled", _perhaps)
share_storage = _private("_C:_is_alias_of", _perhaps)
assert_on_device = _private("_C:_VariableFunctions._assert_async", _perhaps)
outside_modes = _private("utils._python_dispatch:_disable_current_modes", nullcontext)
without_torch_function = _private("_C:DisableTorchFunction", nullcontext)
is_deterministic = _private(
    "_C:_get_deterministic_algorithms", torch.are_deterministic_algorithms_enabled
)
has_names = getattr(Tensor, "has_names", lambda _: False)  # named tensors are gone in torch 2.13
_saving_hooks = _private("_C:_autograd._top_saved_tensors_default_hooks", _perhaps)
_FunctionalTensor = _private("_subclasses.functional_tensor:FunctionalTensor", Tensor)


def has_saving_hooks() -> bool:
    """Whether something, such as a checkpoint, may be told of each tensor that autograd saves."""
    return _saving_hooks(False) is not None


def version(x: Tensor) -> int:
    """The version counter. Without it, a write that changes no value goes unseen."""
    return getattr(x, "_version", 0)


within_operator = _private("_functorch.utils:enable_single_level_autograd_function")
unwrapped = _private("_C:_functorch.unwrap_if_dead")  # for a tensor that outlived its transform
_single_level = _private("autograd.function:_SingleLevelFunction")
_skipping_autograd = _private("_C:_AutoDispatchBelowAutograd")
_is_forward_mode_on = _private("_C:_is_fwd_grad_enabled")
_set_forward_mode = _private("autograd.forward_ad:_set_fwd_grad_enabled", _public_forward_mode)

# Whether derivatives can be registered as those of torch's own operators are
HAS_NATIVE_AUTOGRAD = all(
    (within_operator, unwrapped, _single_level, _skipping_autograd, _is_forward_mode_on)
)

PLAIN_TYPES = (Tensor, torch.nn.Parameter)
_is_jit_tracing = _private("_C:_is_tracing", getattr(torch.jit, "is_tracing", bool))
_dispatch_modes = _private("_C:_len_torch_dispatch_stack", _perhaps)
_has_function_mode = _private("_C:_is_torch_function_mode_enabled", _perhaps)
_PRE_DISPATCH = _private("_C:DispatchKey.PreDispatch")  # where torch.export's tracer sits
_is_included = _private("_C:_dispatch_tls_is_dispatch_key_included", _perhaps)
are_transforms_active = _private("_C:_are_functorch_transforms_active", _perhaps)
_MAY_LAUNCH = HAS_NATIVE_AUTOGRAD and None not in (
    _PRE_DISPATCH,
    _private("autograd.forward_ad:_current_level"),
)
_LAUNCHED_TYPES = PLAIN_TYPES if _MAY_LAUNCH else ()


def is_plain(x: Tensor) -> bool:
    """Whether x is just memory, with no tracer or transform that would miss a direct launch."""
    return not (
        type(x) not in _LAUNCHED_TYPES
        or forward_ad._current_level >= 0
        or _is_jit_tracing()
        or _dispatch_modes()
        or (_has_function_mode() and _is_included(_PRE_DISPATCH))
        or are_transforms_active()
    )


_function_modes = _private("overrides:_get_current_function_mode_stack", lambda: [None])


def has_function_mode() -> bool:
    """Whether a mode may change what torch's functions do, beyond their default device."""
    return bool(_has_function_mode()) and any(
        type(mode).__name__ != "DeviceContext" for mode in _function_modes()
    )


@cache
def allocator(index: int) -> Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]:
    """A function that makes tensors on a GPU, if possible without the dispatcher."""

    def public(shape: tuple[int, ...], _: tuple[int, ...], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=torch.device("cuda", index))

    direct: Callable[..., Tensor] = _private("_C:_dynamo.guards._empty_strided_cuda", public)
    if torch.cuda.device_count() == 1:
        return direct
    current_device = _private("_C:_cuda_getDevice", torch.cuda.current_device)
    return lambda *how: (direct if current_device() == index else public)(*how)


is_profiling = _private("_C:_autograd._profiler_enabled", bool)
next_node_number = _private("_C:_autograd._get_sequence_nr", int)  # on this thread
running_node = _private("_C:_current_autograd_node", lambda: None)  # of a backward pass


def hidden_from_dynamo(function: Callable[..., Any]) -> Callable[..., Any]:
    """Dynamo would compile a function that torch calls from between two graphs.

    The public way imports Dynamo, which takes seconds, and adds a microsecond to each call.
    """
    names = "set_code_exec_strategy", "_FrameExecStrategy", "_FrameAction.SKIP"
    mark, strategy, skip = found = [_private(f"_C:_dynamo.eval_frame.{name}") for name in names]
    if any(each is None for each in found):
        disabled: Callable[..., Any] = torch.compiler.disable(function)
        return disabled
    mark(function.__code__, strategy(skip, skip))  # the function, and all that it calls
    return function


def process_groups() -> list[Any]:
    """Those that this rank is in, oldest first"""
    return [*_private("distributed.distributed_c10d:_world.pg_names", ())]


def real_object(x: Any) -> Any:
    """In torch 2.13, a function that runs while Dynamo traces gets a stand-in for a device mesh."""
    return getattr(x, "real_obj", x)


def may_be_warming_up_graph() -> bool:
    """False if torch.compile's reduce-overhead mode is not in use."""
    return "torch._inductor.cudagraph_trees" in sys.modules


def may_update_in_place(operator: Any) -> bool:
    """False if Inductor might run this update before an earlier read of its first argument."""
    return "torch._inductor.lowering" not in sys.modules or _order_reads_before(operator)


@cache
def _order_reads_before(operator: Any) -> bool:
    """Inductor defers elementwise work, and for a custom operator emits it just after the write."""
    names = "make_fallback", "constrain_to_fake_tensors", "lowerings", "V"
    found = [_private(f"_inductor.lowering:{name}") for name in names]
    if any(each is None for each in found):
        return False
    make_fallback, exact_strides, lowerings, state = found
    make_fallback(operator, exact_strides, warn=False)
    fallback = lowerings[operator]

    def lowered(into: Any, *rest: Any, **options: Any) -> Any:
        into.realize()
        state.graph.mark_buffer_mutated(into.get_name())
        return fallback(into, *rest, **options)

    lowerings[operator] = lowered
    return True


class SingleLevelFunction(_single_level or torch.autograd.Function):  # type: ignore[misc]
    """An autograd function without the Python around `apply`, which costs more than a launch.

    Like a native kernel it serves one level of torch.func's transforms, and passes the call on to
    those below. Under a transform it must be called `within_operator`.
    """

    _compiled_autograd_key = vars(torch.autograd.Function).get("_compiled_autograd_key")


class GradModes(NamedTuple):
    backward: bool
    forward: bool


def grad_modes() -> GradModes:
    return GradModes(torch.is_grad_enabled(), _is_forward_mode_on())


def may_need_derivative(x: Tensor) -> bool:
    return not is_plain(x) or has_derivative(x)


def has_derivative(x: Tensor) -> bool:
    if x.requires_grad and torch.is_grad_enabled():
        return True
    # A compiled graph enters a dual level without telling `forward_ad`.
    return forward_ad.unpack_dual(x, level=0).tangent is not None


def shows_derivative(x: Tensor) -> bool:
    """`has_derivative`, for where a tracer's graph must not get the node that looks for a tangent.

    Only AOTAutograd traces a compiled graph's dual level, and it removes dead nodes.
    """
    is_traced = _MAY_LAUNCH and _dispatch_modes() and not isinstance(x, _FunctionalTensor)
    if is_traced and forward_ad._current_level < 0:
        return x.requires_grad and torch.is_grad_enabled()
    return has_derivative(x)


def primal(x: Tensor) -> Any:
    """x without its tangent at the current level."""
    return forward_ad.unpack_dual(x, level=0).primal


def is_final(gradient: Tensor) -> bool:
    """Whether nothing differentiates or transforms the backward pass that has this gradient."""
    return not (
        is_dynamo_compiling()
        or torch.is_grad_enabled()
        or not _MAY_LAUNCH
        or forward_ad._current_level >= 0
        or are_transforms_active()
        or is_batched_gradient(gradient)
    )


_creation = _private("_C:_autograd._get_creation_meta")


def refuse_update(into: Tensor) -> None:
    """Raises where autograd would raise only once `into` has been written."""
    base = into if into._base is None else into._base
    if into.requires_grad and (into.is_leaf or base.is_leaf):
        raise RuntimeError(
            "into is a leaf that requires grad, or a view of one, so an in-place operation cannot "
            "update it; clone it, or call scatter under torch.no_grad()"
        )
    if base is not into and _creation and _creation(into).name != "DEFAULT":
        raise RuntimeError(
            "into is a view that autograd does not allow to be modified in place, such as one of "
            "several from one call, or one that was made under no_grad; make it by plain indexing"
        )


def forward_mode_enabled() -> Any:
    return _set_forward_mode(True)


@contextmanager
def below_autograd(modes: GradModes) -> Iterator[None]:
    """Skips this level's autograd. The levels below need the modes that `forward` switches off."""
    with (
        torch.set_grad_enabled(modes.backward),
        _set_forward_mode(modes.forward),
        _skipping_autograd(),
    ):
        yield
