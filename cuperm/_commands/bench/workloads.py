"""The benchmark's workloads. A workload is a case, with a name and a way to time it."""

import json
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from cuperm._commands import cases

_OPERATIONS: dict[str, Callable[..., cases.Case]] = {
    "permutation": partial(cases.PermutationCase, indices="randperm", specialize=True),
    "index map": partial(cases.IndexMapCase, specialize=True),
    "device indices": cases.DeviceIndexCase,
    "scatter": cases.ScatterCase,
    "transpose": cases.TransposeCase,
    "add": cases.AddCase,
    "chain": partial(cases.ChainCase, fused=True),
}


@dataclass(frozen=True)
class Workload:
    group: str
    name: str
    case: cases.Case
    backward: bool = False  # Only autograd's backward pass is timed.
    after_kernel: bool = False  # Each call follows an elementwise kernel, as it would in a model.
    in_module: bool = False  # The case's device indices are the buffer of a Permute.
    # The fewest bytes that the forward pass moves and, if that is timed too, the backward pass. A
    # scatter must give them, and for any other case they follow from its arrays.
    moved_bytes: Sequence[int] = ()


def case_of(operation: str, shape: list[int], dtype: str, **fields: Any) -> cases.Case:
    """Makes a case with the benchmark's defaults. Its shapes and axes may be lists."""
    fields = {name: tuple(v) if isinstance(v, list) else v for name, v in fields.items()}
    return _OPERATIONS[operation](tuple(shape), dtype, seed=0, **fields)


def listed() -> list[Workload]:
    """Reads workloads.json, and repeats the unchecked device indices with an assertion."""
    entries = json.loads(Path(__file__).with_suffix(".json").read_text(encoding="utf-8"))
    workloads = [Workload(**entry | {"case": case_of(**entry["case"])}) for entry in entries]
    asserted = (
        replace(each, group="asserted", case=replace(each.case, check="assert"))
        for each in workloads
        if isinstance(each.case, cases.DeviceIndexCase) and not (each.case.check or each.in_module)
    )
    return [*with_gradients(workloads), *asserted]


def with_gradients(workloads: Iterable[Workload]) -> Iterator[Workload]:
    """Adds the backward pass of maps, chains, unchecked device indices and most scatters."""
    for each in workloads:
        yield each
        case = each.case
        is_unchecked = isinstance(case, cases.DeviceIndexCase) and not case.check
        is_map_or_chain = isinstance(case, cases.IndexMapCase | cases.ChainCase)
        is_wanted = is_unchecked or is_map_or_chain or len(each.moved_bytes) == 2
        if is_wanted and "float" in str(case.dtype):
            yield replace(each, name=f"{each.name}-grad", backward=True)
