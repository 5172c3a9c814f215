"""The ONNX exporter knows none of cuperm's operators, so it is shown torch's own functions."""

import inspect
from functools import cache, partial
from traceback import walk_stack
from typing import Any

import numpy as np
import torch
from torch import Tensor

from cuperm._backends.torch import buffers, checks, primitives
from cuperm._dynamo import is_imported
from cuperm._ops.op import Op, Operands


def is_exporting() -> bool:
    """Whether this thread is exporting. torch's own flag holds for the whole process."""
    if not (is_imported("torch.onnx") and torch.onnx.is_in_onnx_export()):
        return False
    modules = (
        frame.f_globals.get("__name__", "") for frame, _ in walk_stack(inspect.currentframe())
    )
    return any(name.startswith("torch.onnx.") for name in modules)


def guarded(op: Op, x: Tensor, operands: Operands) -> Operands:
    """The operands, made to depend on a check of the indices if the operation has one.

    ONNX has no assertion, but a Gather that is out of range fails.
    """
    if not op.check or (op.check == "buffer" and buffers.holds_permutation(*operands)):
        return operands
    is_wrong = (~checks.are_right(op, x, *operands)).long()[None]
    return op.map_indices(lambda each, _: each[None].index_select(0, is_wrong).squeeze(0), operands)


class LatePrimitives:
    """Primitives for a program that torch.export made before the ONNX exporter got it.

    No tensor can be added to such a program's constants, so static indices become nodes.
    """

    xp = torch

    def __getattr__(self, name: str) -> Any:
        return partial(_with_constants, getattr(primitives, name))


def _with_constants(primitive: Any, x: Tensor, *rest: Any) -> Any:
    def node(indices: Any) -> Any:
        return _constant_operator()(value_ints=indices.tolist()).to(x.device)

    return primitive(x, *(node(each) if isinstance(each, np.ndarray) else each for each in rest))


@cache
def _constant_operator() -> Any:
    """The exporter turns an operator of the namespace `onnx` into the node of that name. Unlike a
    node from `torch.onnx.ops.symbolic`, which gives zeros, it also has its values in torch."""

    def values(*, value_ints: list[int]) -> Tensor:
        return torch.tensor(value_ints, dtype=torch.int64, device="cpu")

    def fake(*, value_ints: list[int]) -> Tensor:
        return torch.empty(len(value_ints), dtype=torch.int64, device="cpu")

    schema = "(*, int[] value_ints) -> Tensor"
    operator = torch.library.custom_op("onnx::Constant.opset18", mutates_args=(), schema=schema)
    (constant := operator(values)).register_fake(fake)
    return constant
