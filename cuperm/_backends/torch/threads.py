"""A way out of torch's thread-local state: its modes, tracers, transforms and memory pools."""

from collections.abc import Callable
from concurrent.futures import Future
from threading import Thread
from typing import TypeVar

Result = TypeVar("Result")


def in_new_thread(work: Callable[[], Result]) -> Result:
    """An executor would refuse this once the main thread has returned."""
    outcome = Future[Result]()

    def run() -> None:
        try:
            outcome.set_result(work())
        except BaseException as error:
            outcome.set_exception(error)

    Thread(target=run).start()
    return outcome.result()
