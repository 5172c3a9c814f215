"""The ONNX exporter knows none of cuperm's operators, so it is shown torch's own functions."""

from functools import partial
from typing import Any

import numpy as np
import torch

from cuperm._dynamo import is_imported
from cuperm._libraries.torch import primitives


def is_exporting() -> bool:
    return is_imported("torch.onnx") and torch.onnx.is_in_onnx_export()


class LatePrimitives:
    """For a program that was exported before. No tensor can join its constants, so fixed indices
    become nodes."""

    def __getattr__(self, name: str) -> Any:
        return partial(_with_constants, getattr(primitives, name))


def _with_constants(primitive: Any, x: torch.Tensor, *rest: Any) -> Any:
    def node(indices: Any) -> torch.Tensor:
        values = {"value_ints": indices.tolist()}
        return torch.onnx.ops.symbolic(
            "Constant", (), values, dtype=torch.int64, shape=indices.shape
        ).to(x.device)

    return primitive(x, *(node(each) if isinstance(each, np.ndarray) else each for each in rest))
