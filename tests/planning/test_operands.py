"""Named operands, the stages of a program, and what `explain` says of them."""

import re

import pytest
import torch

from cuperm import take
from cuperm._backends.torch import routing
from cuperm._commands.check.quick_cases import quick_cases
from cuperm._ops.copy import Add
from cuperm._ops.device import Take
from cuperm._ops.op import Operand
from cuperm._ops.static import StaticPermute
from tests.gpus import H100
from tests.helpers import assert_same_bits, numbered, shuffled


class AddSecond(Add):
    """x + addend, with another operand before the addend and one after it."""

    operands = (Operand("before", "b"), Operand("addend", "c"), Operand("after", "d"))

    def result(self, x, before, addend, after):
        return super().result(x, addend)

    def lower(self, dtypes, x, before, addend, after, y):
        return super().lower(dtypes, x, addend, y)


@pytest.mark.usefixtures("simulated")
def test_each_operand_reaches_the_pointer_of_its_name():
    for rows in (3, 5, 7, 9):  # the later ones are served by symbolic sizes
        x, *others = (numbered(rows, 20) * 10**k for k in range(4))
        assert_same_bits(routing.apply(AddSecond(), x, tuple(others), None), x + others[1])


@pytest.mark.usefixtures("simulated")
def test_out_may_overlap_any_operand():
    x, memory = numbered(2000), numbered(2001)
    wanted = x + memory[:-1]
    assert_same_bits(routing.apply(AddSecond(), x, (x, memory[:-1], x), memory[1:]), wanted)


@pytest.mark.usefixtures("simulated")
@pytest.mark.parametrize(("which", "name"), list(enumerate("bcd")))
def test_the_storage_of_each_operand_is_checked(which, name):
    x, *others = (numbered(50) for _ in range(4))
    routing.apply(AddSecond(), x, tuple(others), None)
    others[which].untyped_storage().resize_(8)
    with pytest.raises(ValueError, match=f"^{name} "):
        routing.apply(AddSecond(), x, tuple(others), None)


def test_the_prepare_stage_makes_the_tables_and_leaves_y_alone():
    prepared = set()
    for case in quick_cases():
        program = case.program(H100)
        for config, pointers in program.prepare.launches:
            prepared.add(config.family)
            assert "y" not in {ref.name for ref in pointers.values() if ref}
        for config, pointers in program.run.launches:
            assert config.family != "sort"
            assert not config.family.startswith("build_")
            assert pointers["y"].name != "prepared"
    assert {"sort", "build_plain", "build_cluster", "build_two_pass"} <= prepared


@pytest.mark.usefixtures("simulated")
@pytest.mark.parametrize("kind", [StaticPermute, Take])
def test_an_adjoint_is_made_once(kind, monkeypatch):
    made, adjoint = [], kind.adjoint
    monkeypatch.setattr(kind, "adjoint", lambda *how: made.append(None) or adjoint(*how))
    x, p = numbered(3, 37).requires_grad_(), shuffled(37, seed=21)
    counts = []
    for _ in range(3):
        y = p(x) if kind is StaticPermute else take(x, torch.tensor(p.indices), 1)
        assert_same_bits(torch.autograd.grad(y, x, y.detach())[0], x)
        counts.append(len(made))
    assert 0 < counts[0] == counts[-1]  # The first call's plan may need one too.


@pytest.mark.usefixtures("simulated")
def test_explain_names_template_arguments_and_parameters():
    text = shuffled(6, specialize=False).explain(numbered(5, 6))
    assert "kernel: gather" in text
    assert "template arguments: Word=u32 Lookup=RunTime<u16> Epilogue=Identity" in text
    assert re.search(r"parameters: vectors=\d+ stride=4 axes\[0\]\.extent=", text)
