"""Ties a program to a device: compiles its kernels, uploads its tables, and runs its launches."""

from collections.abc import Callable, Sequence
from operator import add, itemgetter
from typing import Any

from cuperm._ops.op import Op
from cuperm._planning import params
from cuperm._planning.program import ERROR_FLAG, Buffer, Launch, Program, Ref, Stage
from cuperm._runtime import owners, source
from cuperm._runtime.lasting import captured
from cuperm._runtime.protocols import Device, DeviceArrays, Size
from cuperm._runtime.tables import DeviceTable, table_on

Addresses = tuple[int, ...]
# Takes the sizes, the stream, and the addresses of the call's arrays. A Launcher has the same form,
# so a program that is one launch on those very arrays needs no Python frame around it.
Run = Callable[[Any, int, Addresses], None]
# The sizes stand apart from the function, since they may be symbolic.
Bound = tuple[Run, Any]


class BadIndexError(Exception):
    """The check stage has found an invalid index. Any `out` is still untouched."""


class NoClusterError(Exception):
    """The stream has too few SMs for the program's clusters. Nothing has been written."""


class Binder:
    def __init__(self, program: Program, op: Op, library: DeviceArrays, device: Device) -> None:
        self._program, self._op, self._library, self._device = program, op, library, device

    def bind(self, names: Sequence[str], is_fresh: bool) -> Bound:
        """`names` are those of the arrays whose addresses a call passes, starting with x and y."""
        program, arrays = self._program, [Ref(name) for name in names]
        derived = [*arrays, *(Ref("derived", n) for n in range(len(program.derived)))]
        prepared = [*derived, *(Ref("prepared", n) for n in range(len(program.prepared)))]
        bound = self._stage(program.run, prepared)
        if program.prepare.launches:
            bound = self._after_preparing(self._stage(program.prepare, prepared), bound)
        readings = zip(self._op.indexed, self._op.readings, strict=False)
        if owned := [names.index(name) for name, reading in readings if reading.is_owned]:
            bound = self._with_owners(bound, owned, derived)
        if (blocks := max((each.config.cluster for each in program.launches), default=1)) > 1:
            bound = _if_clusters_fit(bound, self._device, blocks)
        if program.check.launches:
            check = self._stage(program.check, [*arrays, ERROR_FLAG])
            bound = _after_checking(check, bound, self._device, is_fresh)
        return bound

    def _stage(self, stage: Stage, passed: list[Ref]) -> Bound:
        tables, device = self._tables(stage), self._device
        scratch = [Ref("scratch", n) for n in range(len(stage.scratch))]
        refs: list[Ref | None] = [*passed, None, *tables, *scratch]  # as `run` lists them
        steps, sizes = [], []
        for launch in stage.launches:
            bases = (ref and ref._replace(offset=0) for ref in launch.pointers.values())
            pointers = [None if r and r.name == "table" and r not in tables else r for r in bases]
            while not pointers[-1]:
                pointers.pop()
            kernel, size = source.kernel_for(launch, self._program, self._op.applied), _size(launch)
            launcher = device.launcher(kernel, len(pointers), len(size[-1]))
            steps.append((launcher, itemgetter(*map(refs.index, pointers))))
            offsets = tuple(ref.offset if ref else 0 for ref in launch.pointers.values())
            sizes.append((size, offsets if any(offsets) else ()))
        lasting, used = (0, *(table.address for table in tables.values())), [*tables.values()]

        if len(steps) == 1 and not (scratch or stage.cleared or sizes[0][1]):
            ((launcher, select),) = steps

            def run_one(size: Size, stream: int, addresses: Addresses) -> None:
                launcher(size, stream, select(addresses + lasting))
                for table in used:
                    table.note_use(stream)

            return launcher if pointers == passed else run_one, size

        allocate = self._allocator(stage.scratch)

        def run(sizes: Any, stream: int, addresses: Addresses) -> None:
            launches, scratch_bytes, cleared = sizes
            addresses += lasting
            if cleared:
                device.zero(addresses[1], cleared, stream)
            if scratch_bytes:
                _held, addresses = allocate(scratch_bytes, stream, addresses)
            for (launcher, select), (size, offsets) in zip(steps, launches):  # noqa: B905
                pointers = select(addresses)
                launcher(size, stream, (*map(add, pointers, offsets),) if offsets else pointers)
            for table in used:
                table.note_use(stream)

        return run, (tuple(sizes), tuple(each.nbytes for each in stage.scratch), stage.cleared)

    def _tables(self, stage: Stage) -> dict[Ref, DeviceTable]:
        """Uploads the tables that the stage reads from memory. The others are compiled in."""
        tables, op = {}, self._op
        for ref in (launch.pointers["indices"] for launch in stage.launches):
            if ref and ref.name == "table":
                table = source.TableSource.of(op.applied, self._program.tables[ref.number])
                if not table.are_compiled_in:
                    tables[ref] = table_on(self._device, table, self._library, op.is_warm)
        return tables

    def _allocator(self, buffers: list[Buffer]) -> Callable[..., tuple[object, Addresses]]:
        """Gives a function that allocates the buffers, and appends their addresses to a call's."""
        library, device, zeroed = self._library, self._device, [b.is_zeroed for b in buffers]

        def allocate(sizes: Any, stream: int, addresses: Addresses) -> tuple[object, Addresses]:
            held = []
            for nbytes, is_zeroed in zip(sizes, zeroed):  # noqa: B905
                memory, address = library.allocate(nbytes, device.index)
                held.append(memory)
                addresses += (address,)
                if is_zeroed:
                    device.zero(address, nbytes, stream)
            if not library.reserves_captured_memory and device.is_capturing(stream):
                captured.append(held)
            return held, addresses

        return allocate

    def _after_preparing(self, first: Bound, second: Bound) -> Bound:
        prepare, run, allocate = first[0], second[0], self._allocator(self._program.prepared)

        def prepare_and_run(sizes: Any, stream: int, addresses: Addresses) -> None:
            _held, addresses = allocate(sizes[0], stream, addresses)
            prepare(sizes[1], stream, addresses)
            run(sizes[2], stream, addresses)

        nbytes = tuple(each.nbytes for each in self._program.prepared)
        return prepare_and_run, (nbytes, first[1], second[1])

    def _with_owners(self, bound: Bound, owned: list[int], refs: list[Ref]) -> Bound:
        """Waits for what the owners of the addresses at `owned` keep, and builds what they lack."""
        run, library, device, owner_at = (
            bound[0],
            self._library,
            self._device,
            owners.by_address.get,
        )
        steps, sizes = [], []
        for number, each in enumerate(self._program.derived):
            fill, size = self._stage(each.stage, refs[: refs.index(Ref("derived", number)) + 1])
            steps.append((each.slot, each.uses_source, each.is_zeroed, fill))
            sizes.append((each.form, each.nbytes, size))

        def run_with_owners(sizes: Any, stream: int, addresses: Addresses) -> None:
            capture, found = device.capture_id(stream), [owner_at(addresses[at]) for at in owned]
            used = [owner.copy for owner in found if owner]
            for copy in used:
                copy.wait(stream, capture)
            try:
                for step, (form, nbytes, size) in zip(steps, sizes[0]):  # noqa: B905
                    slot, uses_source, is_zeroed, fill = step
                    # An array has no owner if a hook, say, has saved it for autograd as a copy.
                    owner = found[0]
                    if uses_source:
                        owner, form = found[1] and owner, (form, found[1] and found[1].identity)
                    if owner and (kept := owner.find(slot, form, capture)):
                        kept.wait(stream, capture)
                    else:
                        lasts = owner is not None and capture is None
                        memory, address = library.allocate(nbytes, device.index, lasting=lasts)
                        if is_zeroed:
                            device.zero(address, nbytes, stream)
                        fill(size, stream, (*addresses, address))
                        kept = owners.Filled(device, stream, memory, address, form)
                        if owner:
                            owner.keep(slot, capture, kept)
                    used.append(kept)
                    addresses += (kept.address,)
                run(sizes[1], stream, addresses)
            finally:
                for each in used:
                    each.note_use(stream)

        return run_with_owners, (tuple(sizes), bound[1])


def _size(launch: Launch) -> Size:
    config = launch.config
    return (*config.grid, *config.block, config.shared_bytes, params.packed(config.params))


def _if_clusters_fit(bound: Bound, device: Device, blocks: int) -> Bound:
    run = bound[0]

    def run_if_they_fit(sizes: Any, stream: int, addresses: Addresses) -> None:
        if not device.runs_clusters(blocks, stream):
            raise NoClusterError
        run(sizes, stream, addresses)

    return run_if_they_fit, bound[1]


def _after_checking(first: Bound, second: Bound, device: Device, is_fresh: bool) -> Bound:
    check, run = first[0], second[0]

    def check_and_run(sizes: Any, stream: int, addresses: Addresses) -> None:
        if device.is_capturing(stream):
            raise RuntimeError(
                "checking the indices waits for the GPU, which a CUDA graph cannot capture; pass "
                'check="assert" or check=False'
            )
        flag = device.error_flag()
        check(sizes[0], stream, (*addresses, flag.address))
        flag.record(stream)
        # Wrong indices can spoil only the result, so a fresh one is started before the wait.
        if not is_fresh and flag.is_set():
            raise BadIndexError
        try:
            run(sizes[1], stream, addresses)
        finally:  # so that the flag is used again
            if is_fresh and flag.is_set():
                raise BadIndexError

    return check_and_run, (first[1], second[1])
