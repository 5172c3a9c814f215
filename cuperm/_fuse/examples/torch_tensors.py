"""The torch version of the array operations that `fuse` needs."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager, nullcontext
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from torch.utils._python_dispatch import TorchDispatchMode

from cuperm._backends.torch import checks, internals, tensors
from cuperm._backends.torch.linear import define_operator
from cuperm._fuse.chain import ChainOp
from cuperm._fuse.errors import RefusedError, UnprovenError, refuse_result
from cuperm._fuse.examples import Examples, UserCall

# Only compiled autograd uses this operator. Its key names a chain of the current process.
define_operator(ChainOp, "chain(Tensor x, str key, bool adjoint)")


def _autocast(kind: str) -> torch.dtype | bool:
    is_on = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return is_on and torch.get_autocast_dtype(kind)


def _versioned_copy(x: Tensor) -> Tensor:
    """Returns a contiguous copy that has a version counter, which an inference tensor lacks."""
    if not torch.is_inference_mode_enabled():
        return x.contiguous()
    with torch.inference_mode(False), torch.no_grad():
        return x.contiguous()


def _unhooked() -> Any:
    """Returns a context that hides saved tensors from saved-tensor hooks.

    Activation checkpointing must count as many saved tensors in its second run as in its first,
    although only one of the runs may learn or be fused. It is therefore shown none.
    """
    if not internals.has_saving_hooks():
        return nullcontext()
    return torch.autograd.graph.saved_tensors_hooks(Tensor.detach, lambda saved: saved)


class TorchExamples(Examples):
    xp = torch
    has_hooks = staticmethod(internals.has_saving_hooks)
    unhooked = staticmethod(_unhooked)

    def __init__(self, like: Tensor) -> None:
        checks.check_tensor(like, "x")
        super().__init__(like)
        self._device, self._on = like.device, {"device": like.device}
        self.has_kernels = tensors.library.has_kernels(like)

    @classmethod
    def signature(cls, x: Tensor) -> tuple[Any, ...] | None:
        """The key also includes torch's own state, such as autocast and the default dtype."""
        if not internals.is_plain(x) or x.is_meta or internals.has_function_mode():
            return None
        try:
            is_dense = x.is_contiguous() or x.is_conj() or x.is_neg() or internals.is_zero_tensor(x)
            autocast = internals.is_autocasting() and _autocast(x.device.type)
            key = x.shape, x.dtype, x.device, autocast, torch.get_default_dtype()
        except RuntimeError:
            checks.check_tensor(x, "x")
            raise
        return key, None if is_dense else x.stride(), x.requires_grad and torch.is_grad_enabled()

    @classmethod
    def run_unfused(
        cls, call: UserCall, x: Tensor, is_pure: bool, shows_saved: bool = False
    ) -> Any:
        """Saved-tensor hooks see what the function saves only if `shows_saved` is set."""
        function, args, kwargs = call
        if is_dynamo_compiling() or not internals.is_plain(x):
            y = function(x.contiguous(), *args, **kwargs)
            return y.clone(memory_format=torch.contiguous_format)
        argument = x if x.is_contiguous() else _versioned_copy(x)
        version = argument is not x and internals.version(argument)
        if x.requires_grad and not shows_saved:
            with _unhooked():
                y = function(argument, *args, **kwargs)
        else:
            y = function(argument, *args, **kwargs)
        # Anything that the function wrote to the copy belongs in x.
        if argument is not x and internals.version(argument) != version:
            (x.detach() if x.is_leaf else x).copy_(argument.reshape(x.shape))
        if not isinstance(y, Tensor):
            refuse_result(y)
        if y.is_contiguous() and not internals.share_storage(x, y) and is_pure:
            return y
        return y.clone(memory_format=torch.contiguous_format)

    def upload(self, values: NDArray[Any]) -> Tensor:
        return torch.tensor(values, device=self._device)

    def download(self, integers: Tensor) -> NDArray[np.int64]:
        return integers.cpu().numpy().astype(np.int64)

    @contextmanager
    def isolated(self) -> Iterator[None]:
        # Importing CuPy can keep arrays in the calling frames alive, so it must happen before any
        # example exists.
        if self._device.type == "cuda" and not torch.version.hip:
            tensors.library.device(self._device.index)
        with torch.inference_mode(False), torch.enable_grad(), _unhooked():
            yield

    def without_autocast(self) -> Any:
        kind = self._device.type
        return torch.autocast(kind, enabled=False) if _autocast(kind) else nullcontext()

    def call(self, function: Callable[[Any], Any], x: Tensor) -> Any:
        version, y = internals.version(x), function(x)
        if internals.version(x) != version:
            raise RefusedError("writes to its input")
        return y

    def is_like(self, y: Any) -> bool:
        return isinstance(y, Tensor) and checks.is_dense(y) and y.device == self._device

    def gradient(self, function: Callable[[Any], Any], x: Tensor, grad_y: Tensor) -> Tensor:
        y = function(leaf := x.detach().requires_grad_())
        if not y.requires_grad:
            return torch.zeros_like(x)
        return torch.autograd.grad(y, leaf, grad_y, materialize_grads=True)[0]

    def is_out_of_memory(self, error: Exception) -> bool:
        # Running out of host memory has no exception type of its own.
        is_on_host = "DefaultCPUAllocator" in str(error)
        return is_on_host or isinstance(error, MemoryError | torch.OutOfMemoryError)

    def is_capturing(self) -> bool:
        return self._device.type == "cuda" and torch.cuda.is_current_stream_capturing()

    def wait(self) -> None:
        if self._device.type != "cpu":
            torch.accelerator.current_stream(self._device).synchronize()

    def note_use(self, array: Tensor) -> None:
        if array.is_cuda:
            array.record_stream(torch.cuda.current_stream(self._device))


class RefusingDraws(TorchDispatchMode):
    """A dispatch mode that stops any operator from drawing random numbers."""

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Otherwise the first use of this mode would spend seconds importing Dynamo."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags:
            sizes = (getattr(each, "shape", each) for each in args)
            is_empty = any(isinstance(size, list | tuple) and 0 in size for size in sizes)
            if is_empty or ("randperm" in func.__name__ and args[0] < 2):
                raise UnprovenError(f"calls {func.__name__}, though there is nothing to draw")
            raise RefusedError("draws from torch's global random generator")
        return func(*args, **kwargs or {})
