"""Plans for kernels/tabulate.cu."""

from cuperm._planning import arguments
from cuperm._planning.hardware import MAX_THREADS, ceil_div
from cuperm._planning.program import Plan

THREADS = 256
ONE_BLOCK_LENGTH = 4 * MAX_THREADS  # up to here one block is enough, and saves a launch


def plans(length: int, index_bytes: int, inverse: bool) -> list[Plan]:
    """The launches that make a table from a buffer."""

    def plan(gathers: bool, scatters: bool) -> Plan:
        is_one_block = gathers and scatters
        return Plan(
            family="tabulate",
            reason="the indices are a buffer on the device",
            word=index_bytes,
            constants=(gathers, scatters),
            grid=(1 if is_one_block else ceil_div(length, THREADS), 1),
            block=(MAX_THREADS if is_one_block else THREADS, 1),
            shared_bytes=0,
            shape=arguments.packed(64, [length]),
        )

    if inverse and length > ONE_BLOCK_LENGTH:
        return [plan(True, False), plan(False, True)]
    return [plan(True, inverse)]
