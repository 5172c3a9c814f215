"""Ties a program to a device: compiles its kernels, uploads its tables, and runs its launches."""

from collections.abc import Callable
from typing import Any

from cuperm._ops.op import Op
from cuperm._planning.program import Launch, Program, Ref, X, Y
from cuperm._runtime import source
from cuperm._runtime.protocols import Device, Library, Size
from cuperm._runtime.tables import DeviceTable, captured, table_on

# Takes the sizes, the stream, and the addresses of x, y, the operand, and its copy or else
# itself again. A launcher takes as many, so a program of one launch needs nothing around that.
Run = Callable[[Any, int, int, int, int, int], None]

_ARRAYS = ("x", "y", "operand", "kept")


class RefusedError(Exception):
    """The device found a fault in the indices. An `out` has not been written."""


class NoClusterError(Exception):
    """The stream has too few SMs for the program's clusters. Nothing has been written."""


def bind(
    program: Program, op: Op, library: Library, device: Device, is_fresh: bool
) -> tuple[Run, Any]:
    """What runs the program, and apart from that its sizes, which may follow the batch size."""
    run, sizes = _launching(program, op, library, device)
    if (blocks := max((each.config.cluster for each in program.launches), default=1)) > 1:
        run = _if_clusters_fit(run, device, blocks)
    if not program.check:
        return run, sizes
    check, check_sizes = _launching(program.check, op, library, device)

    def run_checked(sizes: Any, stream: int, x: int, y: int, indices: int, kept: int) -> None:
        if device.is_capturing(stream):
            raise RuntimeError(
                "checking the indices waits for the GPU, which a CUDA graph cannot capture; pass "
                'check="assert" or check=False'
            )
        error_flag = device.error_flag()
        check(sizes[0], stream, indices, error_flag.address, 0, 0)
        error_flag.mark(stream)
        # Wrong indices can spoil only the result, so a fresh one is started before the wait.
        if not is_fresh and error_flag.is_set():
            raise RefusedError
        try:
            run(sizes[1], stream, x, y, indices, kept)
        finally:  # so that the word is used again
            if is_fresh and error_flag.is_set():
                raise RefusedError

    return run_checked, (check_sizes, sizes)


def _if_clusters_fit(run: Run, device: Device, blocks: int) -> Run:
    def run_if_they_fit(sizes: Any, stream: int, x: int, y: int, operand: int, kept: int) -> None:
        if not device.runs_clusters(blocks, stream):
            raise NoClusterError
        run(sizes, stream, x, y, operand, kept)

    return run_if_they_fit


def _launching(program: Program, op: Op, library: Library, device: Device) -> tuple[Run, Any]:
    launchers = [device.launcher(kernel) for kernel in source.kernels(program, op.applied)]
    tables: dict[int, DeviceTable] = {}
    for number, table in enumerate(program.tables):
        if not (indices := source.TableSource.of(op.applied, table)).are_compiled_in:
            tables[number] = table_on(device, indices, library, op.is_warm)

    if _is_one_launch(program):
        launcher, size = launchers[0], _size(program.launches[0])
        if not tables:
            return launcher, size
        address, note_use = tables[0].address, tables[0].note_use

        def run_with_table(size: Size, stream: int, x: int, y: int, _: int, operand: int) -> None:
            launcher(size, stream, x, y, address, operand)
            note_use(stream)

        return run_with_table, size

    def place(ref: Ref | None) -> int:
        """In the list of addresses that `run` makes."""
        if ref is None:
            return 0
        first = {"table": 5, "scratch": 5 + len(program.tables)}.get(ref.space)
        return first + ref.number if first else 1 + _ARRAYS.index(ref.space)

    lasting = [tables[n].address if n in tables else 0 for n in range(len(program.tables))]
    zeroed = [scratch.is_zeroed for scratch in program.scratch]
    steps: list[Any] = [
        (launcher, *map(place, (each.x, each.y, each.indices, each.extra)))
        for launcher, each in zip(launchers, program.launches, strict=True)
    ]

    def run(sizes: Any, stream: int, x: int, y: int, operand: int, kept: int) -> None:
        at, held = [0, x, y, operand, kept, *lasting], []
        if sizes[2]:
            device.zero(y, sizes[2], stream)
        for nbytes, is_zeroed in zip(sizes[0], zeroed):  # noqa: B905
            memory, address = library.allocate(nbytes, device.index)
            held.append(memory)
            at.append(address)
            if is_zeroed:
                device.zero(address, nbytes, stream)
        for (launcher, a, b, c, d), (size, a_offset, b_offset) in zip(steps, sizes[1]):  # noqa: B905
            launcher(size, stream, at[a] + a_offset, at[b] + b_offset, at[c], at[d])
        for table in tables.values():
            table.note_use(stream)
        if held and not library.reserves_captured_memory and device.is_capturing(stream):
            captured.append(held)

    launches = tuple((_size(each), each.x.offset, each.y.offset) for each in program.launches)
    return run, (tuple(scratch.nbytes for scratch in program.scratch), launches, program.cleared)


def _is_one_launch(program: Program) -> bool:
    arrays = [(launch.x, launch.y) for launch in program.launches]
    return arrays == [(X, Y)] and not (program.scratch or program.cleared)


def _size(launch: Launch) -> Size:
    return (
        *launch.config.grid,
        *launch.config.block,
        launch.config.shared_bytes,
        launch.config.params,
    )
