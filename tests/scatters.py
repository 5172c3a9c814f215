"""The forms that a scatter can take, and a reference that follows docs/scatter.md term by term."""

import functools
from itertools import product

import numpy as np
import pytest
import torch

import cuperm
from tests.helpers import assert_same_bits

REDUCTIONS = ["sum", "mean", "max", "min", "last"]
TORCH_NAMES = {"sum": "sum", "mean": "mean", "max": "amax", "min": "amin"}


def summed(terms, chunk):
    """The rule for sums. Each total starts at +0."""
    parts = terms.split(chunk)
    totals = [functools.reduce(torch.add, part, torch.zeros_like(part[0])) for part in parts]
    return totals[0] if len(totals) == 1 else summed(torch.stack(totals), chunk)


def reduced(terms, own, reduce, chunk):
    """Reduces the terms of one position. `own` is empty, or holds that position of `into`."""
    if reduce == "last":
        return terms[-1]
    if reduce in ("max", "min"):
        return getattr(torch.cat([terms, own]), TORCH_NAMES[reduce])(0)
    total = functools.reduce(torch.add, own, summed(terms, chunk))
    return total / torch.full_like(total, len(terms)) if reduce == "mean" else total


def reference(
    values, indices, axis=0, *, size=None, into=None, reduce="sum", weights=None, source=None,
    pad_index=None, chunk=32,
):  # fmt: skip
    """`scatter` with check=False, in differentiable steps on the CPU. It leaves `into` as it is."""
    axis = axis % (values.ndim if source is not None else values.ndim - indices.ndim + 1)
    wide = torch.float32 if values.dtype in (torch.float16, torch.bfloat16) else values.dtype
    rows = values.cpu().to(wide)
    if source is None:
        rows = rows.flatten(axis, axis + indices.ndim - 1) if indices.ndim else rows.unsqueeze(axis)
    rows = rows.movedim(axis, 0)
    size = size if into is None else into.shape[axis]
    origins = range(len(rows)) if source is None else source.flatten().tolist()

    def counts(index, length):
        return -length <= index < length and index != pad_index

    segments = [[] for _ in range(size)]
    for n, (index, origin) in enumerate(zip(indices.flatten().tolist(), origins, strict=True)):
        if counts(index, size) and (source is None or counts(origin, len(rows))):
            segments[index].append((n, origin))

    start = rows.new_zeros(size, *rows.shape[1:]) if into is None else into.cpu().movedim(axis, 0)
    result = list(start)
    for position, segment in enumerate(segments):
        if not segment:
            continue
        numbers, picked = map(list, zip(*segment, strict=True))
        terms, own = rows[picked], start[position : position + (into is not None)].to(wide)
        if weights is not None:
            factors = weights.cpu().flatten()[numbers].to(wide)
            terms = terms * factors.view(-1, *[1] * (terms.ndim - 1))
        result[position] = reduced(terms, own, reduce, chunk)
    return torch.stack([row.to(values.dtype) for row in result], axis).to(values.device)


def reference_along(values, indices, axis=-1, *, into=None, **options):
    """`scatter_along_axis`, one row at a time."""
    rows, indices = values.movedim(axis, -1), indices.expand(values.shape).movedim(axis, -1)
    results = []
    for at in product(*map(range, rows.shape[:-1])):
        own = None if into is None else into.movedim(axis, -1)[at]
        results.append(reference(rows[at], indices[at], into=own, **options))
    return torch.stack(results).view(*rows.shape[:-1], -1).movedim(-1, axis)


def assert_same_numbers(got, wanted):
    """The bits are equal, except for those of a NaN."""
    assert torch.equal(got.isnan(), wanted.isnan())
    assert_same_bits(*(each.masked_fill(each.isnan(), 0) for each in (got, wanted)))


def in_both_libraries(function, *arguments, **options):
    """The result as a tensor, once CuPy's or NumPy's has been found equal."""
    xp = pytest.importorskip("cupy") if arguments[0].is_cuda else np

    def converted(value):
        return xp.from_dlpack(value.clone()) if isinstance(value, torch.Tensor) else value

    other = function(*map(converted, arguments), **{k: converted(v) for k, v in options.items()})
    y = function(*arguments, **options)
    assert isinstance(other, xp.ndarray)
    assert "into" in options or (y.is_contiguous() and other.flags.c_contiguous)
    compare = assert_same_numbers if y.is_floating_point() else assert_same_bits
    compare(torch.from_dlpack(other), y)
    return y


def noise(*shape, device="cpu", dtype=torch.float32, seed=0):
    """Returns numbers whose sum depends on the order of its terms."""
    generator = torch.Generator().manual_seed(seed)
    return torch.randn(shape, generator=generator, dtype=torch.float64).to(dtype).to(device)


class Form(torch.nn.Module):
    """A scatter along axis 0 with the pad -1, whose name lists its reduction and its options.

    It takes the arrays that `inputs` draws. `target` gives the size, and with "into" a copy of it
    is updated. With "Indices", the call wraps its indices in those.
    """

    def __init__(self, name, check=False):
        super().__init__()
        self.reduce, *self.options = name.split()
        self.check = check
        optional = [each for each in ("weights", "source") if each in self.options]
        self.names = ["values", "indices", "target", *optional]

    def inputs(self, device="cpu", count=9, size=5, width=4, dtype=torch.float32, seed=0):
        generator = torch.Generator().manual_seed(seed)
        rows = size + 1 if "source" in self.options else count
        index_shape = (count, width) if "along" in self.options else (count,)
        arrays = {
            "values": torch.randn(rows, width, generator=generator).to(dtype),
            "indices": torch.randint(-size, size, index_shape, generator=generator),
            "target": torch.randn(size, width, generator=generator).to(dtype),
            "weights": torch.randn(count, generator=generator).to(dtype),
            "source": torch.randint(-rows, rows, index_shape, generator=generator),
        }
        # There is always a repeat, a pad in each kind of index, and a position with no term.
        arrays["indices"][arrays["indices"] % size == 1] = 0
        arrays["indices"][:2], arrays["indices"][2], arrays["source"][3] = 2, -1, -1
        return tuple(arrays[name].to(device) for name in self.names)

    def _keywords(self, target, rest):
        keywords = dict(zip(self.names[3:], rest))  # noqa: B905
        if "into" in self.options:
            return {"reduce": self.reduce, "into": target.clone(), **keywords}
        return {"reduce": self.reduce, "size": target.shape[0], **keywords}

    def forward(self, values, indices, target, *rest):
        keywords, checking = self._keywords(target, rest), {"pad_index": -1, "check": self.check}
        if "along" in self.options:
            return cuperm.scatter_along_axis(values, indices, 0, **keywords, **checking)
        if "Indices" not in self.options:
            return cuperm.scatter(values, indices, 0, **keywords, **checking)
        if "source" in keywords:
            keywords["source"] = cuperm.Indices(keywords["source"], values.shape[0], **checking)
        indices = cuperm.Indices(indices, target.shape[0], **checking)
        return cuperm.scatter(values, indices, 0, **keywords)

    def reference(self, values, indices, target, *rest):
        function = reference_along if "along" in self.options else reference
        return function(values, indices, 0, pad_index=-1, **self._keywords(target, rest))

    def differentiable(self):
        """The positions of the inputs that get a gradient."""
        wanted = ["values", "weights", *["target"] * ("into" in self.options)]
        return [n for n, name in enumerate(self.names) if name in wanted]

    def gradients(self, call, inputs):
        """The result of a call, followed by the gradients of the sum of its squares."""
        inputs, chosen = [each.detach() for each in inputs], self.differentiable()
        leaves = [inputs[n].requires_grad_() for n in chosen]
        y = call(*inputs)
        return y.detach(), *torch.autograd.grad(y, leaves, 2 * y.detach())


# Between them, these have each reduction and each option.
MAIN_FORMS = [
    "sum weights source into",
    "mean weights source Indices",
    "max source into",
    "min along",
    "last into",
]
FORMS = [
    *REDUCTIONS,
    *MAIN_FORMS,
    "sum weights",
    "sum along into",
    "mean along",
    "min source Indices",
    "last source",
    "last along into",
    "last Indices",
]
