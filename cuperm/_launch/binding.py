"""Ties a program to a device: compiles its kernels, uploads its tables, and runs its launches."""

from collections.abc import Callable
from typing import Any

from cuperm._launch import source
from cuperm._launch.protocols import Device, Library, Size
from cuperm._launch.tables import DeviceTable, captured, table_on
from cuperm._ops.op import Op
from cuperm._planning.program import Launch, Program, Ref

# Takes the sizes, the stream, and the addresses of x, y and the operand. The last comes twice, as
# it does for a launcher, so that a program of one launch needs nothing around that launcher.
Run = Callable[[Any, int, int, int, int, int], None]

_ARRAYS = ("x", "y", "operand")


def bind(program: Program, op: Op, library: Library, device: Device) -> tuple[Run, Any]:
    """What runs the program, and apart from that its sizes, which may follow the batch size."""
    launchers = [device.launcher(kernel) for kernel in source.kernels(program, op.applied)]
    is_warm = op.order is not None and any(calls for calls, _ in [*op.order.caches.values()])
    tables: dict[int, DeviceTable] = {}
    for number, table in enumerate(program.tables):
        if not (indices := source.Indices.of(op.applied, table)).are_compiled_in:
            tables[number] = table_on(device, indices, library, is_warm)

    if len(launchers) == 1 and not program.scratch and _takes_arrays(program.launches[0]):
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
        first = {"table": 4, "scratch": 4 + len(program.tables)}.get(ref.space)
        return first + ref.number if first else 1 + _ARRAYS.index(ref.space)

    lasting = [tables[n].address if n in tables else 0 for n in range(len(program.tables))]
    zeroed = [scratch.is_zeroed for scratch in program.scratch]
    steps: list[Any] = [
        (launcher, *map(place, (each.x, each.y, each.indices, each.extra)))
        for launcher, each in zip(launchers, program.launches, strict=True)
    ]

    def run(sizes: Any, stream: int, x: int, y: int, operand: int, _: int) -> None:
        at, held = [0, x, y, operand, *lasting], []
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
    return run, (tuple(scratch.nbytes for scratch in program.scratch), launches)


def _takes_arrays(launch: Launch) -> bool:
    return (launch.x, launch.y) == (Ref("x"), Ref("y"))


def _size(launch: Launch) -> Size:
    return (*launch.plan.grid, *launch.plan.block, launch.plan.shared_bytes, launch.plan.shape)
