"""Errors that give cuperm's spelling for a call that is spelled as in torch."""

import inspect
from collections.abc import Callable, Iterable
from typing import Any, NoReturn, TypeVar

Function = TypeVar("Function", bound=Callable[..., Any])

# Only optional parameters are here, because Python itself refuses a call that lacks any other.
_FOR_TORCH_NAMES = dict(dim="axis", dims="axes", dim0="axes", dim1="axes", dim_size="size")


def hides_catch_alls(function: Function) -> Function:
    """Removes `*` and `**` parameters from the signature that `help` and `inspect` show.

    They only catch calls that are spelled as in torch. A wrapper would slow every call.
    """
    signature = inspect.signature(function)
    shown = [
        p for p in signature.parameters.values() if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)
    ]
    vars(function)["__signature__"] = signature.replace(parameters=shown)
    return function


def refuse_keywords(function: Callable[..., Any], unknown: Iterable[str]) -> NoReturn:
    """Raises Python's own error, with the right name if the caller used torch's."""
    name, parameters = next(iter(unknown)), inspect.signature(function).parameters
    meant = _FOR_TORCH_NAMES.get(name)
    hint = f"; in cuperm, it is called {meant!r}" if meant in parameters else ""
    raise TypeError(f"{function.__qualname__}() got an unexpected keyword argument {name!r}{hint}")
