"""What code that must not import torch needs to know of torch.compile."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
Function = TypeVar("Function")


def run_while_tracing(function: Function) -> Function:
    """torch.compiler.assume_constant_result, without the seconds of importing the compiler."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@run_while_tracing
def is_imported(name: str) -> bool:
    """Traced code must not read `sys.modules`: the compiler walks it, and fails if it changes."""
    return sys.modules.get(name) is not None


_is_dynamo_compiling: Any = None


@run_while_tracing
def _finds_torch() -> bool:
    """Keeps what it finds, since an import statement would be 5% of a small call."""
    global _is_dynamo_compiling
    if _is_dynamo_compiling is None and is_imported("torch"):
        import torch

        _is_dynamo_compiling = torch.compiler.is_dynamo_compiling
    return _is_dynamo_compiling is not None


def is_compiling() -> bool:
    """Whether torch.compile is tracing the caller."""
    return _finds_torch() and _is_dynamo_compiling()


def untraced(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Makes torch.compile break its graph here, rather than mistake NumPy calls for torch's."""
    disabled: list[Callable[Parameters, Result]] = []

    @wraps(function)
    def call(*arguments: Parameters.args, **options: Parameters.kwargs) -> Result:
        # Not `is_compiling`: the compiler may skip this frame and still take up the next.
        if not disabled and is_imported("torch._dynamo.decorators"):
            import torch

            disabled.append(torch.compiler.disable(function))
        return (disabled[0] if disabled else function)(*arguments, **options)

    return call
