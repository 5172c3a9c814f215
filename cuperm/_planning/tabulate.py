"""Plans for kernels/tabulate.cu."""

from cuperm._planning import arguments
from cuperm._planning.plan import Plan, ceil_div

THREADS = 256


def plans(length: int, index_bytes: int, inverse: bool) -> list[Plan]:
    """The launches that make a table from a buffer."""
    return [
        Plan(
            family="tabulate",
            reason="the indices are a buffer on the device",
            word=index_bytes,
            constants=(scatters,),
            grid=(ceil_div(length, THREADS), 1),
            block=(THREADS, 1),
            shared_bytes=0,
            shape=arguments.packed(64, [length]),
        )
        for scatters in ([False, True] if inverse else [False])
    ]
