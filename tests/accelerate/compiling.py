"""Compiles functions as torch.compile does, and shows what the pass has made of them."""

from collections import Counter
from functools import partial
from typing import NamedTuple
from unittest.mock import patch

import torch
from torch._functorch.aot_autograd import make_boxed_func
from torch._inductor import compile_fx

import cuperm
from tests.accelerate.helpers import like


class Compiled:
    """On a CPU, the graphs are interpreted unless `generates`, since C++ is slow to build."""

    def __init__(self, function, device, generates=False, force=True, **options):
        torch.compiler.reset()
        self.nodes, self.graphs, self._force = [], 0, force
        self._inductor = compile_fx.compile_fx
        if device == "cpu" and not generates:
            self._inductor = partial(self._inductor, inner_compile=self._interpreted)
        own = {"post_grad_custom_pre_pass": self._record}  # which also turns the caches off
        self.function = torch.compile(function, fullgraph=True, options=own, **options)

    def _record(self, graph):
        self.graphs += 1
        self.nodes += [Seen.of(node) for node in graph.nodes if node.op == "call_function"]

    def _interpreted(self, module, *_, **__):
        self._record(module.graph)
        return make_boxed_func(module)

    def __call__(self, *inputs):
        with (
            patch.object(compile_fx, "compile_fx", self._inductor),
            cuperm.accelerate(force=self._force) as switch,
        ):
            results = with_gradients(self.function, *inputs)
        self.taken = switch.taken
        return results

    @property
    def calls(self):
        """Of cuperm's operators. A sum is named by its optional operands."""
        return Counter(each.call for each in self.nodes if each.call)

    @property
    def largest(self):
        """The most elements in an array that one of cuperm's operators reads or writes."""
        return max(each.elements for each in self.nodes if each.call)


class Seen(NamedTuple):
    target: object
    call: str | None
    elements: int

    @classmethod
    def of(cls, node):
        is_wrapped = "auto_functionalized" in str(node.target)
        target = node.args[0] if is_wrapped else node.target
        if getattr(target, "namespace", None) != "cuperm":
            return cls(target, None, 0)
        given = dict(zip((a.name for a in target._schema.arguments), node.args, strict=False))
        given = node.kwargs if is_wrapped else given
        parts = [name for name in ("source", "weights", "rounds_terms") if given.get(name)]
        name = target._opname.removeprefix("compiled_")
        arrays = [each.meta["val"] for each in (node, *node.all_input_nodes)]
        sizes = [a.numel() for a in arrays if torch.is_tensor(a) and a.is_floating_point()]
        return cls(target, " ".join([name, *parts]), max(map(_hint, sizes), default=0))


def _hint(size):
    return size if isinstance(size, int) else size.node.hint or 0


def with_gradients(function, *inputs):
    """The results, the gradients, and the inputs as the call has left them. It works on copies."""
    inputs = [like(each) for each in inputs]
    results = function(*inputs)
    results = list(results) if isinstance(results, tuple) else [results]
    leaves = [each for each in inputs if torch.is_tensor(each) and each.requires_grad]
    losses = [(y * _ramp(y)).sum() for y in results if y.requires_grad]
    gradients = torch.autograd.grad(losses, leaves) if losses else ()
    return results, gradients, inputs


def _ramp(y):
    return (torch.arange(y.numel(), device=y.device) % 3 - 1).view(y.shape).to(y.dtype)


def assert_as_eager(compiled, function, *inputs):
    """The inputs must be small integers, so that every order of a sum gives the same bits."""
    got, wanted = compiled(*inputs), with_gradients(function, *inputs)
    torch.testing.assert_close(got, wanted, rtol=0, atol=0)
    assert [each.stride() for each in got[0]] == [each.stride() for each in wanted[0]]


def numbers(device, *shape, dtype=torch.float32, grad=True):
    x = torch.randint(-2, 3, shape, device=device).to(dtype)
    return x.requires_grad_(grad and dtype.is_floating_point)
