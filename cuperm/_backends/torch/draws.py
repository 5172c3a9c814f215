"""Stops this thread's random draws before they touch a generator."""

from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from cuperm._backends.examples import RefusedError, UnvouchedError


class RefusingDraws(TorchDispatchMode):
    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        """Or its first use would take seconds to import the compiler."""
        return False

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if torch.Tag.nondeterministic_seeded in func.tags:
            sizes = (getattr(each, "shape", each) for each in args)
            is_empty = any(isinstance(size, list | tuple) and 0 in size for size in sizes)
            if is_empty or ("randperm" in func.__name__ and args[0] < 2):
                raise UnvouchedError(f"calls {func.__name__}, though there is nothing to draw")
            raise RefusedError("draws from torch's global random generator")
        return func(*args, **kwargs or {})
