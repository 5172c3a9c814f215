"""The benchmark's workloads. A workload is a case, with a name and a way to time it."""

import json
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from cuperm._commands import cases

_OPERATIONS: dict[str, Callable[..., cases.Case]] = {
    "permutation": partial(cases.PermutationCase, indices="randperm", specialize=True),
    "index map": partial(cases.IndexMapCase, specialize=True),
    "device indices": cases.DeviceIndexCase,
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


def case_of(operation: str, shape: list[int], dtype: str, **fields: Any) -> cases.Case:
    """Makes a case with the benchmark's defaults. Its shapes and axes may be lists."""
    fields = {name: tuple(v) if isinstance(v, list) else v for name, v in fields.items()}
    return _OPERATIONS[operation](tuple(shape), dtype, seed=0, **fields)


def listed() -> list[Workload]:
    """Reads workloads.json, and repeats the unchecked device indices with an assertion."""
    entries = json.loads(Path(__file__).with_suffix(".json").read_text(encoding="utf-8"))
    workloads = [Workload(**entry | {"case": case_of(**entry["case"])}) for entry in entries]
    asserted = (
        Workload("asserted", each.name, replace(each.case, check="assert"))
        for each in workloads
        if isinstance(each.case, cases.DeviceIndexCase) and not (each.case.check or each.in_module)
    )
    return [*with_gradients(workloads), *asserted]


def with_gradients(workloads: Iterable[Workload]) -> Iterator[Workload]:
    """Adds the backward pass of each map, chain, and call with unchecked device indices."""
    for each in workloads:
        yield each
        case = each.case
        is_unchecked = isinstance(case, cases.DeviceIndexCase) and not case.check
        is_map_or_chain = isinstance(case, cases.IndexMapCase | cases.ChainCase)
        if (is_unchecked or is_map_or_chain) and "float" in str(case.dtype):
            yield replace(each, name=f"{each.name}-grad", backward=True)
