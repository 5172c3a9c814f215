"""What to run, as plain data. It is the planner's answer, and all that the executor is told."""

from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple

from cuperm._planning.params import Params
from cuperm._planning.tables import Format


@dataclass(frozen=True)
class KernelConfig:
    """One launch without its pointers. Every kernel has the form

    `family<Word, Lookup, template_args...>(x, y, indices, params, further_pointers...)`.
    """

    family: str  # the name of the kernel and of its file
    reason: str  # why it was chosen, for `explain`
    word: int  # the size of `Word` in bytes
    template_args: dict[str, Any]
    params: Params
    grid: tuple[int, int]
    block: tuple[int, int]
    shared_bytes: int = 0
    further_pointers: tuple[str, ...] = ()
    lookup: str = ""  # a type of kernels/lookups.cuh, unless a static table decides it
    compiled_in_args: dict[str, Any] = field(default_factory=dict)  # if the indices are compiled in
    cluster: int = 1  # blocks per cluster
    counters: int = 0  # how many zeroed u32 the pointer of that name needs
    scatters: bool = False  # it needs the inverse of the indices
    bitmap_bytes: int = 0  # with this much more shared memory, it can assert each row's permutation
    tables: Format | None = None  # it needs the indices in this format

    def with_lookup(self, lookup: str, arguments: Params = ()) -> "KernelConfig":
        """A lookup's `Arguments` are the base of the kernel's parameter struct."""
        return replace(self, lookup=lookup, params=arguments + self.params)


class Ref(NamedTuple):
    """An address that is known only when the program runs.

    `name` is that of an input or an output of the operation, or else "table", "derived",
    "prepared", "scratch" or "error_flag".
    """

    name: str
    number: int = 0  # which table or buffer
    offset: int = 0  # in bytes

    def past(self, nbytes: int) -> "Ref":
        return self._replace(offset=self.offset + nbytes)


X, Y, INDICES, ADDEND = Ref("x"), Ref("y"), Ref("indices"), Ref("addend")
SOURCE = Ref("source")
KEPT_INDICES, ERROR_FLAG = Ref("kept_indices"), Ref("error_flag")


class Buffer(NamedTuple):
    """Device memory for one call. Calls never share it, since they may run at the same time."""

    nbytes: int
    is_zeroed: bool = False


class Table(NamedTuple):
    """What the host makes from the operation's static indices, and keeps with them."""

    by_runs: bool = False  # one index for each run of neighbours
    inverse: bool = False
    format: Format | None = None


class Launch(NamedTuple):
    config: KernelConfig
    pointers: dict[str, Ref | None]  # in the order in which the kernel takes them


@dataclass
class Stage:
    """Launches that run in order on one stream, and the scratch memory that only they use."""

    launches: list[Launch] = field(default_factory=list)
    scratch: list[Buffer] = field(default_factory=list)
    cleared: int = 0  # bytes of y that are zeroed first

    def launch(
        self, config: KernelConfig, x: Ref, y: Ref, indices: Ref | None = None, **further: Any
    ) -> None:
        if config.counters:
            further["counters"] = self.new_scratch(4 * config.counters, is_zeroed=True)
        named = {name: further.pop(name, None) for name in config.further_pointers}
        assert not any(further.values()), f"{config.family} has no such pointer"
        self.launches.append(Launch(config, dict(x=x, y=y, indices=indices, **named)))

    def new_scratch(self, nbytes: int, is_zeroed: bool = False) -> Ref:
        self.scratch.append(Buffer(nbytes, is_zeroed))
        return Ref("scratch", len(self.scratch) - 1)


@dataclass
class Derived:
    """A buffer that the `Indices` which owns the call's indices keeps, and the stage that fills it.

    An `Indices` holds one buffer in each slot. Any program may use that buffer instead of running
    the stage, if its `form` is equal and, with `uses_source`, it was made with the same source.
    """

    slot: str
    form: tuple[Any, ...]  # of integers and strings
    nbytes: int
    uses_source: bool = False  # then the source is owned too
    is_zeroed: bool = False
    stage: Stage = field(default_factory=Stage)  # it may read earlier derived buffers


@dataclass
class Program:
    """Stages, of which any may be empty, in the order in which they run.

    check:   sets the error flag if an index is wrong. The host waits for this stage alone.
    derived: what owned indices keep from call to call.
    prepare: writes `prepared`, which lasts for the call: tables of device indices, and copies of
             inputs that `run` could not read where they are.
    run:     moves the data.
    """

    check: Stage = field(default_factory=Stage)
    derived: list[Derived] = field(default_factory=list)
    prepare: Stage = field(default_factory=Stage)
    run: Stage = field(default_factory=Stage)
    prepared: list[Buffer] = field(default_factory=list)
    tables: list[Table] = field(default_factory=list)

    @property
    def launches(self) -> list[Launch]:
        stages = self.check, *(each.stage for each in self.derived), self.prepare, self.run
        return [launch for stage in stages for launch in stage.launches]

    def new_derived(self, derived: Derived) -> Ref:
        self.derived.append(derived)
        return Ref("derived", len(self.derived) - 1)

    def new_prepared(self, nbytes: int, is_zeroed: bool = False) -> Ref:
        self.prepared.append(Buffer(nbytes, is_zeroed))
        return Ref("prepared", len(self.prepared) - 1)

    def new_table(self, table: Table) -> Ref:
        self.tables.append(table)
        return Ref("table", len(self.tables) - 1)
