"""Support for torch.compile, for modules that must not import torch when they are loaded."""

import sys
from collections.abc import Callable
from functools import wraps
from typing import Any, ParamSpec, TypeVar

Parameters = ParamSpec("Parameters")
Result = TypeVar("Result")
Function = TypeVar("Function")


def run_while_tracing(function: Function) -> Function:
    """Works like `torch.compiler.assume_constant_result`, which takes seconds to import Dynamo."""
    function._dynamo_marked_constant = True  # type: ignore[attr-defined]
    return function


@run_while_tracing
def is_imported(name: str) -> bool:
    """Checks whether a module is loaded, in a way that is safe under torch.compile.

    Traced code must not read `sys.modules`, because Dynamo iterates over it and fails if it
    changes.
    """
    return sys.modules.get(name) is not None


_is_dynamo_compiling: Any = None


@run_while_tracing
def _finds_torch() -> bool:
    """Looks torch up once, because an import statement would take 5% of a small call's time."""
    global _is_dynamo_compiling
    if _is_dynamo_compiling is None and is_imported("torch"):
        import torch

        _is_dynamo_compiling = torch.compiler.is_dynamo_compiling
    return _is_dynamo_compiling is not None


def is_compiling() -> bool:
    """Returns whether torch.compile is tracing the caller."""
    return _finds_torch() and _is_dynamo_compiling()


def untraced(function: Callable[Parameters, Result]) -> Callable[Parameters, Result]:
    """Makes torch.compile break its graph at `function`.

    Otherwise Dynamo would trace the function's NumPy calls as torch operations.
    """
    disabled: list[Callable[Parameters, Result]] = []

    @wraps(function)
    def call(*arguments: Parameters.args, **options: Parameters.kwargs) -> Result:
        # `is_compiling` is not enough, as Dynamo may skip this frame and still trace the next.
        if not disabled and is_imported("torch._dynamo.decorators"):
            import torch

            disabled.append(torch.compiler.disable(function))
        return (disabled[0] if disabled else function)(*arguments, **options)

    return call
