"""`accelerate` and `profile`, for programs that nobody edits. Only calling them imports torch."""

import warnings
from collections import Counter
from contextlib import AbstractContextManager
from functools import cache
from typing import Self

from cuperm._accelerate.profiler.report import Report


class Switch:
    """Keeps `accelerate` on until `off` is called, or until its `with` block ends."""

    def __init__(self, force: bool) -> None:
        from cuperm._accelerate import overrides

        self._opened = overrides.Opened(Counter(), force)
        overrides.switch(self._opened, True)

    @property
    def taken(self) -> Counter[str]:
        """The calls that cuperm ran while this switch was open, by names like "aten::gather"."""
        return self._opened.taken

    def off(self) -> None:
        """Closes this switch. torch's kernels run again once all switches are closed."""
        from cuperm._accelerate import overrides

        overrides.switch(self._opened, False)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.off()


def accelerate(*, force: bool = False) -> Switch:
    """Makes torch's own operators run cuperm's kernels wherever those are faster.

    It covers eager code on all threads, forward and backward, and code that torch.compile compiles
    while it is on. Results have torch's shapes, dtypes and strides, moves have its bits, and sums
    follow cuperm's rule for sums. The first call in a process must come before other threads use
    torch. Without an NVIDIA GPU it only warns, once.

    Args:
        force: Take every call that cuperm can run, however small. This is for tests.

    Returns:
        An open switch. It has the method `off` and the Counter `taken`, and is a context manager.

    Raises:
        RuntimeError: There is a GPU, but CuPy cannot run kernels on it.

    Examples:
        >>> import torch
        >>> x = torch.arange(6, device="cuda" if torch.cuda.is_available() else "cpu")
        >>> with accelerate() as switch:
        ...     x.flip(0).tolist()
        [5, 4, 3, 2, 1, 0]
        >>> switch.taken  # so small a call is left to torch
        Counter()
    """
    if not isinstance(force, bool):
        raise TypeError(f"force is {force!r:.60}; it must be True or False")
    if message := _install():
        _warn_once(message)
    return Switch(force)


def profile() -> AbstractContextManager[Report]:
    """Finds the source lines that only move data, and says whether cuperm would help.

    It watches this thread and its backward passes. Without a GPU it counts calls, with no times.

    Returns:
        A context manager, whose report is complete once the block has ended. The report prints as
        a table. Its `rows` are the same as dicts, and its `summary` has the totals.

    Raises:
        RuntimeError: Another profiler is running, or there is a GPU that CuPy cannot use.

    Examples:
        >>> import torch
        >>> x = torch.ones(3, 4)
        >>> with profile() as report:
        ...     y = x.t().contiguous()
        >>> [(row["operator"], row["shapes"], row["calls"]) for row in report.rows]
        [('aten::clone', [[4, 3]], 1)]
    """
    from cuperm._accelerate.profiler.watcher import watching

    return watching()


def _install() -> str | None:
    """Registers the kernels, and gives anything that the user should know."""
    from cuperm._accelerate import overrides, support
    from cuperm._accelerate.inductor import hook

    if absence := support.why_no_gpu():
        return f"cuperm.accelerate does nothing, because {absence}"
    overrides.install(support.DISPATCH_KEY)
    hook.install()
    if foreign := sorted(overrides.find_foreign(support.DISPATCH_KEY)):
        names = ", ".join(f"aten::{name}" for name in foreign)
        return f"cuperm.accelerate leaves alone what has an override already: {names}"
    return None


@cache
def _warn_once(message: str) -> None:
    warnings.warn(message, stacklevel=3)
