"""torch.fx.symbolic_trace, whose proxies have neither shape nor device. Each call is one node."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Proxy

from cuperm._backends.torch import checks
from cuperm._backends.torch.linear import call_operator
from cuperm._backends.torch.scatter_operators import call_update
from cuperm._indices.validation import on_host
from cuperm._ops import rules
from cuperm._ops.op import Op, Operands
from cuperm._ops.scatter import ScatterInto


def apply(op: Op, x: Any, operands: Operands, out: Any) -> Any:
    operands = op.map_indices(lambda each, name: as_argument(op.as_meant(each), name), operands)
    if isinstance(op, ScatterInto):
        return call_update(op, x, operands, out)
    y = call_operator(op, x, operands, op.constant.serialize() if op.constant else "")
    return y if out is None else _copied(y, out)


@torch.fx.node.has_side_effect
def _copied(y: Any, out: Any) -> Any:
    """Pickled graphs name this function, and unpickling one traces it again."""
    if isinstance(y, Proxy) or isinstance(out, Proxy):
        return record(_copied, y, out)
    checks.check_tensor(out, "out")
    rules.check_like(y, tuple(y.shape), out, "out")
    return out.copy_(y)


def record(function: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """For a call of a public function whose meaning depends on a shape, or on an `Indices`."""
    given = [each._array if _is_indices(each) else each for each in (*arguments, *options.values())]
    tracer = next(each.tracer for each in given if isinstance(each, Proxy))
    if options.get("into") is not None or options.get("out") is not None:
        torch.fx.node.has_side_effect(function)
    return tracer.create_proxy("call_function", function, arguments, options)


def as_argument(indices: Any, name: str) -> Any:
    if isinstance(indices, torch.Tensor | Proxy) or _is_indices(indices):
        return indices
    return torch.from_numpy(on_host(indices, name).copy())


def _is_indices(value: object) -> bool:
    return hasattr(type(value), "__fx_create_arg__")
