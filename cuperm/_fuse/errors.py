"""The two ways in which learning a function can fail."""

from typing import NoReturn


class RefusedError(ValueError):
    """The function was seen to do more than move elements.

    The first argument completes a sentence that starts with "it". The second names the function.
    """

    def __str__(self) -> str:
        cause, name = (*self.args, "the function")[:2]
        return f"{name} cannot be fused: it {cause}"


class UnprovenError(Exception):
    """The function cannot be proven to only move elements, so it must run unfused.

    The message completes a sentence that starts with "it".
    """


def refuse_result(y: object) -> NoReturn:
    what = "None" if y is None else f"a {type(y).__name__}"
    if isinstance(y, tuple | list):
        what = f"{len(y)} results"
    raise RefusedError(f"returns {what}; it must return one array like its input, on its device")
