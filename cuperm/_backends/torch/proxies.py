"""torch.fx.symbolic_trace, whose proxies have neither shape nor device. Each call is one node."""

from collections.abc import Callable
from typing import Any

import torch
from torch.fx import Proxy

from cuperm._backends.torch import checks
from cuperm._backends.torch.linear import call_operator
from cuperm._indices.validation import on_host
from cuperm._ops import rules
from cuperm._ops.op import Op, Operands


def apply(op: Op, x: Any, operands: Operands, out: Any) -> Any:
    operands = op.map_indices(lambda each, name: _as_argument(op.as_meant(each), name), operands)
    y = call_operator(op, x, operands, op.constant.serialize() if op.constant else "")
    if out is None:
        return y
    return (y if isinstance(y, Proxy) else out).tracer.create_proxy(
        "call_function", _copied, (y, out), {}
    )


@torch.fx.node.has_side_effect
def _copied(y: Any, out: Any) -> Any:
    checks.check_tensor(out, "out")
    rules.check_like(y, tuple(y.shape), out, "out")
    return out.copy_(y)


def record(function: Callable[..., Any], x: Any, *indices: Any, **options: Any) -> Any:
    """For a call of a public function whose meaning depends on the rank of x."""
    arguments = (x, *(_as_argument(each, "indices") for each in indices))
    return x.tracer.create_proxy("call_function", function, arguments, options)


def _as_argument(indices: Any, name: str) -> Any:
    if isinstance(indices, torch.Tensor | Proxy):
        return indices
    return torch.from_numpy(on_host(indices, name).copy())
