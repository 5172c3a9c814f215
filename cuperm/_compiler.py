"""What code that must not import torch needs to know of torch.compile."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")


def is_compiling() -> bool:
    """Whether torch.compile is tracing the caller."""
    torch = sys.modules.get("torch")
    return torch is not None and bool(torch.compiler.is_dynamo_compiling())


def untraced(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Makes torch.compile break its graph here, rather than mistake NumPy calls for torch's."""
    disabled: list[Callable[Parameters, Result]] = []

    @wraps(function)
    def call(*arguments: Parameters.args, **options: Parameters.kwargs) -> Result:
        # Not `is_compiling`: the compiler may skip this frame and still take up the next.
        if not disabled and "torch._dynamo.decorators" in sys.modules:
            disabled.append(sys.modules["torch"].compiler.disable(function))
        return (disabled[0] if disabled else function)(*arguments, **options)

    return call
